"""The image's gradient. Adding in place is serial, so `by_gather` does little of it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu, cpu_loops
from megjax.core.cpu import materialize
from megjax.core.problem import Problem
from megjax.core.scalars import Value, product, quotient, total
from megjax.sampling.cpu.footprints import Footprint, all_sites
from megjax.sampling.cpu.tables import Table

# Of the shares that a scatter's run writes out, which then stay in cache.
_RUN_BYTES = 2**18

# The most planes that share one pass over the pixels. More would compile slowly, for no gain.
_PLANES = 4


def _footprints(table: Table, where: Sequence[jax.Array], lead: int | None = None) -> Footprint:
    """Of every pixel. With a `lead`, cells count through one plane an image, after so many more."""
    site, image = all_sites(table.problem, *where)
    if lead is None:
        start = image * table.planes * table.cells
    else:
        start = image * (lead + table.cells) + lead
    return Footprint.of(table, site, start).only(site.live)


def _stored_footprints(table: Table, where: Sequence[jax.Array]) -> Footprint:
    return _footprints(table, where).stored_weights().map(jnp.ravel)


def by_loop(problem: Problem, cotangent: jax.Array, *where: jax.Array) -> jax.Array:
    table = Table(problem, True)
    zeros, source = cpu.zeros(table.shape, table.extents.wide), table.flatten(cotangent)
    footprint = _stored_footprints(table, where)
    return table.to_gradient(_add_in_loop(zeros, source, footprint, len(source)))


def by_scatter(problem: Problem, cotangent: jax.Array, *where: jax.Array) -> jax.Array:
    """Needs no compiled loop, but has its shares written out first, unless the tap is single."""
    table = Table(problem, True)
    sums, source = cpu.zeros(table.shape, table.extents.wide), table.flatten(cotangent)
    if table.sampling.interpolation == "nearest":
        cells = _footprints(table, where).claims
        return table.to_gradient(cpu.scatter(sums, cells, source.astype(sums.dtype)))

    footprint, count = _stored_footprints(table, where), len(source)
    runs = math.ceil(source.size * len(table.corners) * sums.dtype.itemsize / _RUN_BYTES)
    length = math.ceil(count / runs)

    def add_run(number: jax.Array, sums: jax.Array) -> jax.Array:
        # The last run may overlap the one before.
        start = jnp.minimum(number * length, count - length)
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length)
        own = footprint.map(cut)
        offsets, weights, _ = zip(*own.stencil.corners(), strict=True)
        values = materialize(cut(source)).astype(sums.dtype)
        (shares,) = own.stencil.weigh(materialize(jnp.stack(weights))[..., None], [values])
        is_new = start + jnp.arange(length, dtype=jnp.int32) >= number * length
        cells = jnp.where(is_new, own.first + jnp.int32(offsets)[:, None], -1)
        return cpu.scatter(sums, cells, materialize(shares))

    stop = jnp.int32(math.ceil(count / length))
    return table.to_gradient(lax.fori_loop(jnp.int32(0), stop, add_run, sums))


def by_gather(
    by_rows: bool, problem: Problem, cotangent: jax.Array, *where: jax.Array
) -> jax.Array:
    """Each cell elects one of the pixels whose taps start there, and is then gathered from those.

    That runs on every core. The pixels that lost are added one by one; a smooth warp has few.
    """
    table = Table(problem, by_rows)
    source, footprint = table.flatten(cotangent), _stored_footprints(table, where)

    # Empty lines ahead of each image let every cell look back by the farthest tap.
    width = table.sizes[-1]
    lead = -(-max(table.corners) // width) * width
    claims = _footprints(table, where, lead).claims
    winners, losers, count = cpu_loops.elect(claims, table.images * (lead + table.cells))

    winners = winners.reshape(table.images, -1, width)
    elected = footprint.map_axes(lambda array: cpu.take(array, winners)).only(winners >= 0)
    sums = _gather(table, source, winners, elected.map_axes(materialize), lead)
    return table.to_gradient(_add_in_loop(sums, source, footprint, count, losers))


def _gather(
    table: Table, source: jax.Array, winners: jax.Array, elected: Footprint, lead: int
) -> jax.Array:
    """Each cell's sum over the pixels that were elected a tap's offset before it."""
    extents, width = table.extents, table.sizes[-1]
    shape = cpu.longer_lines((table.images, table.cells // width, width))
    spread, plane = cpu.over_planes(shape, table.planes, extents.output_pixels)
    item = lax.broadcasted_iota(jnp.int32, shape, 0)
    columns = table.columns(source)

    def terms(offset: int, taps: tuple[int, ...]) -> list[jax.Array]:
        def behind(array: jax.Array) -> jax.Array:
            array = array.reshape(table.images, -1)
            return array[:, lead - offset :][:, : table.cells].reshape(shape)

        own = elected.map_axes(lambda array: table.expand_channels(spread(behind(array))))
        weight = product(own.weight(axis, tap) for axis, tap in enumerate(taps))
        rows = spread(behind(winners) + item * _skip(table)) + plane
        rows = table.expand_channels(rows) if table.by_columns else rows
        values = [cpu.take(column, rows).astype(extents.wide) for column in columns]
        return [weight * jnp.where(weight != 0, value, 0) for value in values]

    corners = itertools.starmap(terms, table.corners.items())
    sums = table.join([total(column) for column in zip(*corners, strict=True)], source)
    return cpu.reshaped(sums, table.shape)


def _skip(table: Table) -> int:
    """What a pixel's number lacks of its row in the cotangent, for each item before it."""
    return (table.planes - 1) * table.extents.output_pixels


def _add_in_loop(
    sums: jax.Array,
    source: jax.Array,
    footprint: Footprint,
    count: Value,
    listed: jax.Array | None = None,
) -> Any:
    """Adds the first `count` pixels, or the first `count` that are `listed`, in place."""
    table = footprint.table
    is_cubic, per_item = table.sampling.interpolation == "cubic", table.extents.output_pixels
    block = cpu.largest_divisor(table.planes, 1 if is_cubic else _PLANES)

    def add_pixel(first_plane: jax.Array, number: jax.Array, sums: jax.Array) -> jax.Array:
        pixel = number if listed is None else cpu_loops.read(listed, number)
        own = footprint.map(lambda array: cpu_loops.read(array, pixel))
        row = pixel + quotient(pixel, per_item) * _skip(table)
        for plane in (first_plane + k for k in range(block)):
            value = cpu_loops.read(source, row + plane * per_item)
            for offset, _, (share,) in own.stencil.spread([value.astype(sums.dtype)]):
                sums = cpu_loops.add(sums, share, own.first + plane * table.cells + offset)
        return sums

    def add_block(number: jax.Array, sums: jax.Array) -> Any:
        return lax.fori_loop(0, count, functools.partial(add_pixel, number * block), sums)

    return lax.fori_loop(0, table.planes // block, add_block, sums)
