"""The image's gradient. Adding in place is serial, so `by_gather` does little of it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu, cpu_loops
from megjax.core.cpu import materialize
from megjax.core.problem import Problem
from megjax.core.scalars import Value, product, quotient, total
from megjax.sampling.cpu.footprints import Footprint, all_sites, sites_at
from megjax.sampling.cpu.tables import Table, pixel_count
from megjax.sampling.geometry import Site

# Of the shares that a scatter's run writes out, which then stay in cache.
_RUN_BYTES = 2**18

# Losers whose footprints are worked out together.
_RUN = 2048

# The most planes that share one pass over the pixels. More would compile slowly, for no gain.
_PLANES = 4


def _footprints(table: Table, site: Site, image: jax.Array) -> Footprint:
    return Footprint.in_images(table, site, image).only(site.live)


def by_loop(by_rows: bool, problem: Problem, cotangent: jax.Array, *where: jax.Array) -> jax.Array:
    table = Table(problem, by_rows)
    zeros, source = cpu.zeros(table.shape, table.extents.wide), table.flatten(cotangent)
    footprint = _footprints(table, *all_sites(problem, *where)).stored_weights().map(jnp.ravel)
    return table.to_gradient(_add_in_loop(zeros, source, footprint, pixel_count(problem)))


def by_scatter(problem: Problem, cotangent: jax.Array, *where: jax.Array) -> jax.Array:
    """Needs no compiled loop, but has its shares written out first, unless the tap is single."""
    table = Table(problem, True)
    sums, source = cpu.zeros(table.shape, table.extents.wide), table.flatten(cotangent)
    footprint = _footprints(table, *all_sites(problem, *where))
    if table.sampling.interpolation == "nearest":
        return table.to_gradient(cpu.scatter(sums, footprint.claims, source.astype(sums.dtype)))

    footprint = footprint.stored_weights().map(jnp.ravel)

    def updates(cut: Callable[..., jax.Array], is_new: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = footprint.map(cut)
        offsets, weights, _ = zip(*own.stencil.corners(), strict=True)
        values = materialize(cut(source)).astype(sums.dtype)
        (shares,) = own.stencil.weigh(materialize(jnp.stack(weights))[..., None], [values])
        return jnp.where(is_new, own.first + jnp.int32(offsets)[:, None], -1), materialize(shares)

    runs = math.ceil(source.size * len(table.corners) * sums.dtype.itemsize / _RUN_BYTES)
    return table.to_gradient(cpu.scatter_in_runs(sums, len(source), runs, updates))


def by_gather(
    by_rows: bool, problem: Problem, cotangent: jax.Array, *where: jax.Array
) -> jax.Array:
    """Each cell elects one of the pixels whose taps start there, and is then gathered from those.

    That runs on every core. The pixels that lost are added one by one; a smooth warp has few.
    Footprints are worked out again for both, since storing all of them would cause page faults.
    """
    table = Table(problem, by_rows)
    source, (site, image) = table.flatten(cotangent), all_sites(problem, *where)

    # Empty lines ahead of each image let every cell look back by the farthest tap.
    width = table.sizes[-1]
    lead = -(-max(table.corners) // width) * width
    claims = Footprint.of(table, site, image * (lead + table.cells) + lead).only(site.live).claims
    winners, losers, count = cpu_loops.elect(claims, table.images * (lead + table.cells))

    winners = winners.reshape(table.images, -1, width)
    pixels = winners - image * table.extents.output_pixels
    site, _ = sites_at(problem, image, pixels, *where, in_order=True)
    elected = Footprint.of(table, site, image).only(winners >= 0).stored_weights()
    sums = _gather(table, source, winners, elected, lead)
    return table.to_gradient(_add_losers(table, sums, source, where, losers, count))


def _gather(
    table: Table, source: jax.Array, winners: jax.Array, elected: Footprint, lead: int
) -> jax.Array:
    """Each cell's sum over the pixels that were elected a tap's offset before it."""
    extents, width = table.extents, table.sizes[-1]
    shape = cpu.longer_lines((table.images, table.cells // width, width))
    spread, plane = cpu.over_planes(shape, table.planes, extents.output_pixels)
    item = lax.broadcasted_iota(jnp.int32, shape, 0)
    columns, zero = table.columns(source), table.zero_weight()

    def terms(offset: int, taps: tuple[int, ...]) -> list[jax.Array]:
        def behind(array: jax.Array) -> jax.Array:
            array = array.reshape(table.images, -1)
            return array[:, lead - offset :][:, : table.cells].reshape(shape)

        own = elected.map_axes(lambda array: table.expand_channels(spread(behind(array))))
        weight = product(own.weight(axis, tap) for axis, tap in enumerate(taps))
        rows = spread(behind(winners) + item * _skip(table)) + plane
        rows = table.expand_channels(rows) if table.by_columns else rows
        values = [cpu.take(column, rows).astype(extents.wide) for column in columns]
        return [weight * jnp.where(weight != zero, value, 0) for value in values]

    corners = itertools.starmap(terms, table.corners.items())
    sums = table.join([total(column) for column in zip(*corners, strict=True)], source)
    return cpu.reshaped(sums, table.shape)


def _skip(table: Table) -> int:
    """What a pixel's number lacks of its row in the cotangent, for each item before it."""
    return (table.planes - 1) * table.extents.output_pixels


def _add_losers(
    table: Table,
    sums: jax.Array,
    source: jax.Array,
    where: Sequence[jax.Array],
    losers: jax.Array,
    count: jax.Array,
) -> Any:
    """Adds the first `count` of those pixels, a run at a time."""
    per_item, length = table.extents.output_pixels, min(_RUN, len(losers))

    def add_run(run: jax.Array, sums: jax.Array) -> Any:
        pixels = materialize(cpu.take(losers, run * length + jnp.arange(length, dtype=jnp.int32)))
        item = quotient(pixels, per_item)
        sites = sites_at(table.problem, item, pixels - item * per_item, *where)
        footprint = _footprints(table, *sites).stored_weights()
        return _add_in_loop(
            sums, source, footprint, jnp.minimum(count - run * length, length), pixels
        )

    return lax.fori_loop(0, quotient(count + (length - 1), length), add_run, sums)


def _add_in_loop(
    sums: jax.Array,
    source: jax.Array,
    footprint: Footprint,
    count: Value,
    pixels: jax.Array | None = None,
) -> Any:
    """Adds the first `count` footprints in place. Without `pixels`, they are all, in order."""
    table = footprint.table
    is_cubic, per_item = table.sampling.interpolation == "cubic", table.extents.output_pixels
    block = cpu.largest_divisor(table.planes, 1 if is_cubic else _PLANES)
    farthest, rows = (block - 1) * table.cells + max(table.corners), pixels
    if table.planes > 1:
        # Worked out ahead, since a compiled loop would divide by an unknown number.
        rows = jnp.arange(count, dtype=jnp.int32) if pixels is None else pixels
        rows = materialize(rows + quotient(rows, per_item) * _skip(table))

    def add_pixel(first_plane: jax.Array, number: jax.Array, sums: jax.Array) -> jax.Array:
        row = number if rows is None else cpu_loops.read(rows, number)
        own = footprint.map(lambda array: cpu_loops.read(array, number))
        row = cpu_loops.bounded(row + first_plane * per_item, len(source) - (block - 1) * per_item)
        first = cpu_loops.bounded(own.first + first_plane * table.cells, len(sums) - farthest)
        for plane in range(block):
            value = cpu_loops.read(source, row + plane * per_item)
            for offset, _, (share,) in own.stencil.spread([value.astype(sums.dtype)]):
                sums = cpu_loops.add(sums, share, first + (plane * table.cells + offset))
        return sums

    def add_block(number: jax.Array, sums: jax.Array) -> Any:
        return lax.fori_loop(0, count, functools.partial(add_pixel, number * block), sums)

    return lax.fori_loop(0, table.planes // block, add_block, sums)
