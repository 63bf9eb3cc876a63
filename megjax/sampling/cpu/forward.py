"""Sampling: a pass for the footprints, and one fusion of gathers."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.problem import Problem
from megjax.core.scalars import Value, select, to_pixel
from megjax.sampling.cpu import split_rows
from megjax.sampling.cpu.footprints import SILENT, Footprint, all_sites
from megjax.sampling.cpu.tables import Table, grid_shape
from megjax.sampling.cpu.words import has_words, word_reader
from megjax.sampling.geometry import Site

# Up to so many loads of a vector for each pixel, masking them is cheaper than steering them.
_MASKED_LOADS = 12


def sample(by_rows: bool, problem: Problem, x: jax.Array, *where: jax.Array) -> jax.Array:
    table, (site, image) = Table(problem, by_rows), all_sites(problem, *where)
    footprint = Footprint.in_images(table, site, image)
    run = _copy_nearest if table.sampling.interpolation == "nearest" else _interpolate
    return table.unflatten(run(footprint, site, table.of(x)))


def _interpolate(footprint: Footprint, site: Site, values: jax.Array) -> jax.Array:
    table, extents = footprint.table, footprint.table.extents
    footprint = footprint.only(site.live, _dead_position(site)).without_slopes
    is_split = split_rows.suit(table)
    blend = split_rows.blend if is_split else _blend_unmasked if _has_long_rows(table) else _blend
    y = blend(footprint, values)
    if site.border_fill != 0 or (site.fill != 0 and table.sampling.rule == "perspective"):
        spread, _ = table.over_output()
        y += table.expand_channels(spread(_share_of_fill(table, site)))
    is_short = table.by_rows and cpu.is_between_vectors(extents.channels)
    if is_short and table.margin and extents.dtype.itemsize == 2:
        # Rounding to half precision in the same loop would keep it from being vectorized.
        y = cpu.reshaped(y, [-1])
    y = _rounded(table, y) if table.is_finite else y
    return split_rows.joined(table, y) if is_split else y


def _rounded(table: Table, y: jax.Array) -> jax.Array:
    """`to_pixel`, but for the cast. Only cubic weights can leave the range of the dtype."""
    if table.sampling.interpolation == "cubic":
        limits = jnp.iinfo(table.extents.dtype)
        y = jnp.where(y < limits.min, limits.min, jnp.where(y > limits.max, limits.max, y))
    return lax.round(y, lax.RoundingMethod.AWAY_FROM_ZERO)


def _has_long_rows(table: Table) -> bool:
    loads = len(table.corners) * table.extents.channels // cpu.LANES
    masks_each_tap = table.sampling.interpolation == "linear" and not table.is_finite
    return table.by_rows and masks_each_tap and loads > _MASKED_LOADS


def _blend(footprint: Footprint, values: jax.Array) -> jax.Array:
    table = footprint.table
    footprint, (spread, plane) = footprint.stored(table.extents.channels), table.over_output()

    def expand(array: jax.Array) -> jax.Array:
        return table.expand_channels(spread(array))

    arrange = expand if table.by_columns else spread
    if has_words(table):
        read_word = word_reader(footprint, values, arrange, plane)
        reads = [partial(read_word, number) for number in range(math.prod(table.row))]
    else:
        read = footprint.reader(arrange, plane)
        reads = [partial(read, column) for column in table.columns(values)]
    expanded, zero = footprint.map_axes(expand), table.zero_weight()
    ys = [expanded.blend(read, zero) for read in reads]
    return table.join(ys, values, spread(footprint.first) + plane)


def _blend_unmasked(footprint: Footprint, values: jax.Array) -> jax.Array:
    """Spends more on each pixel, so that each tap of each vector is a single instruction."""
    table, (spread, _) = footprint.table, footprint.table.over_output()
    first = footprint.first if footprint.is_between else footprint.claims
    own = replace(footprint, first=first).stored_whole().map(spread)
    stencil = own.map_axes(table.expand_channels).unmasked
    y = stencil.fold(lambda offset: cpu.take(values, own.first + offset[..., 0]), stencil.sum_along)
    y = select(own.is_between or own.first[..., None] >= 0, y, 0)
    return table.join([y], values, own.first)


def _copy_nearest(footprint: Footprint, site: Site, values: jax.Array) -> jax.Array:
    """A pixel that reads no cell has a negative one, which says what it holds instead."""
    table = footprint.table
    spread, plane = table.over_output()
    other = jnp.where(site.live, site.border_fill, site.substitute)
    code = jnp.where(other == 0, -1, jnp.where(other == other, -2, -3)).astype(jnp.int32)
    cells = footprint.only(site.live).claims
    cells = spread(cpu.materialize(jnp.where(cells >= 0, cells, code)))
    own, rows = table.expand_channels(cells), cells + plane
    index = table.expand_channels(rows) if table.by_columns else rows
    fill, nan = (
        to_pixel(jnp.asarray(v, table.extents.wide), values.dtype) for v in (site.fill, math.nan)
    )
    other = jnp.where(own == -1, 0, jnp.where(own == -2, fill, nan))
    ys = [jnp.where(own >= 0, cpu.take(column, index), other) for column in table.columns(values)]
    return table.join(ys, values, rows)


def _dead_position(site: Site) -> Value:
    """A position of NaN gives a dead pixel that value for free. Any other starts from 0."""
    sampling = site.sampling
    if sampling.undefined_value == 0:
        return SILENT
    if sampling.indexed or sampling.rule == "perspective":
        return jnp.where(site.substitute != site.substitute, site.substitute, SILENT)
    return math.nan


def _share_of_fill(table: Table, site: Site) -> jax.Array:
    zero = jnp.zeros((), table.extents.wide)
    (share,) = [zero] if table.margin else site.stencil.blend(lambda _: [zero])
    share = jnp.where(site.live, share, site.substitute)
    return cpu.materialize(jnp.broadcast_to(share, grid_shape(table.problem)))
