"""The gradient of a map or matrix, from each corner's values dotted with the cotangent.

A *rise* is the gradient of one entry of a map, or of what one row of a matrix gives.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core import cpu
from megjax.core.cpu import Expand, materialize
from megjax.core.problem import Problem
from megjax.core.scalars import Value, total
from megjax.sampling import flat
from megjax.sampling.cpu.footprints import Footprint, Read, all_sites
from megjax.sampling.cpu.tables import Table, grid_shape, pixel_count

# Of the partial sums in one pass, which then stay in cache.
_PARTIAL_BYTES = 2**22

# A pixel's partial sums take the room of at most so many rows, which bounds the scratch memory.
_PARTIAL_ROWS = 6

# In one fusion. More would compile slowly.
_UNROLLED_GATHERS = 32


def gradient(
    by_rows: bool, problem: Problem, cotangent: jax.Array, x: jax.Array, *where: jax.Array
) -> jax.Array:
    table = Table(problem, by_rows)
    pixels = _Pixels(table, x, cotangent, where)
    if not by_rows:
        rises = pixels.along_planes()
    elif table.can_unroll:
        rises = pixels.along_columns()
    else:
        rises = pixels.along_rows()
    rises = cpu.reshaped(rises, (*pixels.shape, -1))
    if problem.options.has_matrix:
        rises = _sum_over_pixels(rises, table.extents.output_size)
    return flat.unfold_coordinates_gradient(problem, rises)


class _Pixels:
    """Three ways to every pixel's rises, which differ in how they go through the channels."""

    def __init__(
        self, table: Table, x: jax.Array, cotangent: jax.Array, where: Sequence[jax.Array]
    ) -> None:
        site, image = all_sites(table.problem, *where)
        self.table, self.site, self.shape = table, site, grid_shape(table.problem)
        self.footprint = Footprint.in_images(table, site, image)
        # Otherwise XLA would share these gathers with the forward's, and write them to memory.
        self.values, self.scales = materialize(table.of(x)), table.flatten(cotangent)
        self.fill = 0 if table.margin else site.border_fill
        self.entries = len(table.sizes) + (table.sampling.rule == "perspective")

    def along_columns(self) -> jax.Array:
        """A few interleaved channels, all in one fusion."""
        spread, _ = cpu.over_planes(self.shape, 1, 0)
        expand = self._for_each_entry(spread)
        footprint = self.footprint.stored(1)
        scales = self.scales.reshape(*self.shape, -1)
        channels = [(self.values[:, k], expand(scales[..., k])) for k in range(scales.shape[-1])]
        dots = self._dots(footprint.reader(expand), channels)
        slopes = _slopes(footprint.map_axes(expand), dots)
        rows = spread(footprint.first)
        slopes[0] = self.table.read_ahead(slopes[0], self.values, rows, one_column=True)
        return self._rises(slopes, spread)

    def along_planes(self) -> jax.Array:
        """A few planes make a block, and a pass does many blocks side by side."""
        channels, cells, (items, lines, width) = self.table.planes, self.table.cells, self.shape
        block = cpu.largest_divisor(channels, _UNROLLED_GATHERS // len(self.table.corners))
        size = items * lines * width * self.entries * self.table.extents.wide.itemsize
        blocks = cpu.largest_divisor(channels // block, _PARTIAL_BYTES // size)
        passes = channels // (block * blocks)
        spread, plane = cpu.over_planes(self.shape, blocks, block * cells)
        each_entry, expand = self._for_each_entry(lambda a: a), self._for_each_entry(spread)
        stored = self.footprint.stored(channels // block)
        scales = self.scales.reshape(items, passes, blocks, block, lines, width)
        span = len(self.values) - (block - 1) * cells

        def of_pass(number: Value) -> jax.Array:
            # Tied to the pass, or XLA would hoist the expanded weights out of the loop.
            footprint = stored.map(lambda a: materialize((a, number))[0]) if passes > 1 else stored
            own = materialize(lax.dynamic_index_in_dim(scales, number, 1, keepdims=False))
            planes = [
                (self.values[k * cells :][:span], each_entry(own[:, :, k].reshape(-1, width)))
                for k in range(block)
            ]
            start = jnp.asarray(plane + number * (blocks * block * cells))[..., None]
            slopes = _slopes(
                footprint.map_axes(expand), self._dots(footprint.reader(expand, start), planes)
            )
            if block == channels:
                for k in range(block):
                    rows = spread(footprint.first) + (plane + k * cells)
                    slopes[0] = self.table.read_ahead(slopes[0], self.values, rows)
                return self._rises(slopes, spread)
            partial = materialize(cpu.interleave(slopes + slopes[: self.entries - len(slopes)]))
            return cpu.sum_slices(partial.reshape(items, blocks, -1), 1)

        if block == channels:
            return of_pass(0)
        zeros = jnp.zeros((items, lines * width * self.entries), self.table.extents.wide)
        if passes > 1:
            sums = lax.fori_loop(0, passes, lambda number, sums: sums + of_pass(number), zeros)
        else:
            sums = of_pass(0)
        sums = materialize(sums).reshape(*self.shape, -1)
        return self._rises([sums[..., k : k + 1] for k in range(len(self.table.sizes))])

    def along_rows(self) -> jax.Array:
        """Many interleaved channels."""
        footprint, channels = self.footprint.stored(1), self.table.extents.channels
        scales, offsets = self.scales.reshape(*self.shape, channels), list(self.table.corners)
        if lanes := _lanes(self.table):
            # LLVM may not reorder a sum of floats, so a vector's lanes are added up afterwards.
            rows = footprint.first[..., None] + jnp.int32(offsets)
            partial = total(
                self._times(cpu.take(self.values[:, own], rows), scales[..., None, own])
                for own in (slice(k, k + lanes) for k in range(0, channels, lanes))
            )
            sums = cpu.sum_slices(cpu.vectorized(partial).reshape(-1, lanes), -1)
            dots = jnp.unstack(cpu.reshaped(sums, rows.shape), axis=-1)
        else:
            terms = tuple(self._dots(footprint.reader(lambda a: a), [(self.values, scales)]))
            zeros = (terms[0].dtype.type(0),) * len(terms)
            # One reduction with several results stays a single fusion, gathers and all.
            dots = lax.reduce(terms, zeros, lambda a, b: tuple(map(jnp.add, a, b)), [3])
        return self._rises([slope[..., None] for slope in _slopes(footprint, dots)])

    def _for_each_entry(self, spread: Expand) -> Expand:
        return lambda array: cpu.for_each(spread(array), self.entries)

    def _dots(self, read: Read, channels: Sequence[tuple[jax.Array, jax.Array]]) -> list[jax.Array]:
        """For each corner, the sum over `channels` of its value times the cotangent."""
        return [
            total(self._times(read(values, offset), scale) for values, scale in channels)
            for offset in self.table.corners
        ]

    def _times(self, value: jax.Array, scale: jax.Array) -> jax.Array:
        value, scale = (array.astype(self.table.extents.wide) for array in (value, scale))
        return (value - self.fill if self.fill else value) * scale

    def _rises(self, slopes: Sequence[jax.Array], spread: Expand = lambda a: a) -> jax.Array:
        def expand(value: Value) -> jax.Array:
            return spread(jnp.broadcast_to(value, self.shape))[..., None]

        rises = self.site.rises(slopes, expand)
        return cpu.interleave(rises)


def _lanes(table: Table) -> int | None:
    """How many partial sums to keep for each corner, if a row is whole vectors and they are few."""
    extents, channels = table.extents, table.extents.channels
    room = _PARTIAL_ROWS * channels * extents.dtype.itemsize // extents.wide.itemsize
    # Up to here, writing the partial sums and adding them up costs more than working them out.
    is_short = channels <= 2 * cpu.VECTOR_RUN
    if is_short:
        per_value = extents.wide.itemsize * pixel_count(table.problem)
        room = min(room, cpu.FRESH_PAGES_BYTES // per_value)
    for vector in (cpu.LANES, cpu.LANES // 2)[is_short:]:
        lanes = channels // cpu.largest_divisor(channels // vector, _UNROLLED_GATHERS)
        if channels % vector == 0 and len(table.corners) * lanes <= room:
            return lanes
    return None


def partial_sums(table: Table) -> int:
    """How many values `along_rows` keeps for each pixel."""
    lanes = _lanes(table)
    return len(table.corners) * (lanes + 1) if lanes and not table.can_unroll else 0


def _slopes(footprint: Footprint, dots: Sequence[jax.Array]) -> list[Any]:
    return [
        total(
            jnp.where(rate == 0, 0, rate * dot)
            for rate, dot in zip(footprint.slopes(axis), dots, strict=True)
        )
        for axis in range(len(footprint.axes))
    ]


def _sum_over_pixels(rises: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """Weighs `(items, lines, width, rows)` by each pixel's column, its other indices and 1."""
    items, lines, width, rows = len(rises), math.prod(sizes[:-1]), sizes[-1], rises.shape[-1]
    factors = np.r_[np.indices(sizes[:-1]).reshape(-1, lines)[::-1], np.ones((1, lines))]
    per_item = jnp.broadcast_to(factors.astype(rises.dtype), (items, *factors.shape))
    by_column = jnp.matmul(per_item, rises.reshape(items, lines, -1), precision="highest")
    by_column = by_column.reshape(items, -1, width, rows)
    across = (by_column[:, -1:] * jnp.arange(width, dtype=rises.dtype)[:, None]).sum(2)
    return jnp.concatenate([across, by_column.sum(2)], 1).swapaxes(1, 2)
