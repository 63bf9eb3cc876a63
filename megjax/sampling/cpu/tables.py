"""The images as one table, in which a pixel's taps are always neighbouring cells.

Cubic taps, and those that wrap round, are made neighbours by a margin that holds the border.
"""

import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from megjax.core import cpu
from megjax.core.prefetch import ahead_of_gather
from megjax.core.problem import Problem
from megjax.core.scalars import Value, all_of, select
from megjax.core.tables import positions
from megjax.sampling.geometry import border_cells, fill_of
from megjax.sampling.options import TAPS, Extents, Sampling, extents_of

# The most gathers that are unrolled over channels. More would compile slowly.
_UNROLLED = 48

# The fewest warps that repay a table of their pixels' indices, and the most pixels in it.
_SHARING_ITEMS, _TABULATED_PIXELS = 8, 2**14

# How far a typical warp strays from its course.
_WANDERED_LINES = 8


def pixel_count(problem: Problem) -> int:
    """Of all output images."""
    extents = extents_of(problem)
    return math.prod(extents.items) * extents.output_pixels


def grid_shape(problem: Problem) -> tuple[int, int, int]:
    """`(items, lines, width)` of the output, with longer lines than the real ones if that pays."""
    extents = extents_of(problem)
    shape = math.prod(extents.items), math.prod(extents.output_size[:-1]), extents.output_size[-1]
    # A matrix must then look up each pixel's own indices.
    is_shared = shape[0] >= _SHARING_ITEMS and extents.output_pixels <= _TABULATED_PIXELS
    is_joined = not problem.options.has_matrix or (cpu.has_scalar_tail(shape[-1]) and is_shared)
    return cpu.longer_lines(shape) if is_joined else shape


@dataclass(frozen=True)
class Table:
    """`(images * cells, channels)` if `by_rows`, and otherwise the planes end to end."""

    problem: Problem
    by_rows: bool

    @property
    def sampling(self) -> Sampling:
        options: Sampling = self.problem.options
        return options

    @property
    def extents(self) -> Extents:
        return extents_of(self.problem)

    @property
    def margin(self) -> int:
        taps = TAPS[self.sampling.interpolation]
        return taps if taps == 4 or (taps == 2 and self.sampling.border == "wrap") else 0

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size + 2 * self.margin for size in self.extents.image_size)

    @property
    def taps(self) -> list[range]:
        """Of each axis. One of a single cell has a single tap."""
        return [range(min(TAPS[self.sampling.interpolation], size)) for size in self.sizes]

    @property
    def corners(self) -> dict[int, tuple[int, ...]]:
        """Each combination of taps, by its offset from the first, in row-major order."""
        combinations = itertools.product(*self.taps)
        return {int(np.ravel_multi_index(taps, self.sizes)): taps for taps in combinations}

    @property
    def cells(self) -> int:
        return math.prod(self.sizes)

    @property
    def images(self) -> int:
        return math.prod(self.extents.images)

    @property
    def planes(self) -> int:
        return 1 if self.by_rows else self.extents.channels

    @property
    def can_unroll(self) -> bool:
        """Whether one fusion may gather each corner of each channel apart."""
        return self.extents.channels * len(self.corners) <= _UNROLLED

    @property
    def by_columns(self) -> bool:
        """Whether its rows are too short for a vector, so that each channel is read apart."""
        return self.by_rows and not cpu.is_vector_row(self.extents.channels) and self.can_unroll

    @property
    def row(self) -> tuple[int, ...]:
        return (self.extents.channels,) if self.by_rows else ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.images * self.planes * self.cells, *self.row)

    @property
    def is_finite(self) -> bool:
        return not jnp.issubdtype(self.extents.dtype, jnp.floating)

    def zero_weight(self) -> Value:
        """What weights are tested against. A test that is alike in all lanes becomes a branch."""
        return cpu.zeros(self.row, self.extents.wide) if self.by_rows and not self.by_columns else 0

    def over_output(self) -> tuple[cpu.Expand, Value]:
        """Repeats the output's pixels for each plane, and gives where that starts in the table."""
        return cpu.over_planes(grid_shape(self.problem), self.planes, self.cells)

    def expand_channels(self, array: jax.Array) -> jax.Array:
        """Gives an array with one value a pixel the axis of a row, if there is one."""
        if self.by_columns:
            return cpu.for_each(array, self.extents.channels)
        return array[..., None] if self.by_rows else array

    def columns(self, values: jax.Array) -> list[jax.Array]:
        """The tables that are read apart."""
        return list(jnp.unstack(values, axis=1)) if self.by_columns else [values]

    def join(
        self, results: list[jax.Array], values: jax.Array, rows: jax.Array | None = None
    ) -> jax.Array:
        """From one result for each of `columns(values)`, gathered at or near `rows`."""
        first = self.read_ahead(results[0], values, rows, self.by_columns)
        if self.by_columns:
            return cpu.interleave([first, *results[1:]])
        return cpu.keep_rolled(first) if self.by_rows else first

    def read_ahead(
        self,
        result: jax.Array,
        values: jax.Array,
        rows: jax.Array | None,
        one_column: bool = False,
    ) -> jax.Array:
        """`ahead_of_gather`, unless the warp zooms, and so does not keep step with `values`."""
        if not 1 / 2 <= self.images * self.cells / pixel_count(self.problem) <= 2:
            return result
        wandering = _WANDERED_LINES * math.prod(self.sizes[1:])
        return ahead_of_gather(result, values, rows, wandering, one_column)

    def flatten(self, images: jax.Array) -> jax.Array:
        """An input or output in this table's order, without margins."""
        layout = self.sampling.layout
        images = cpu.stored(images, layout) if self._repays_storing(images) else images
        return cpu.as_rows(images, layout) if self.by_rows else images.ravel()

    def unflatten(self, values: jax.Array) -> jax.Array:
        result = self.problem.results[0]
        values = cpu.narrowed(values, result.dtype)
        if self.by_rows:
            rows = cpu.reshaped(values, (-1, self.extents.channels))
            return cpu.from_rows(rows, result, self.sampling.layout)
        return cpu.reshaped(values, result.shape)

    def of(self, x: jax.Array) -> jax.Array:
        if not self.margin:
            return self.flatten(x)
        pixel, inside = self._sources(positions(self.sizes, trailing=0))
        # Stored, or each value would divide to find its cell.
        pixel = cpu.materialize(pixel).ravel()
        values = cpu.take(self.flatten(x), self._starts(self.extents.image_pixels) + pixel)
        if inside is not True:
            inside = cpu.materialize(inside).reshape(-1, *[1] * self.by_rows)
        values = select(inside, values.astype(self.extents.wide), self.fill)
        return cpu.reshaped(cpu.keep_rolled(values) if self.by_rows else values, self.shape)

    def to_gradient(self, sums: jax.Array) -> jax.Array:
        """The transpose of `of`."""
        if not self.margin:
            return self.unflatten(sums)
        core = tuple(slice(self.margin, -self.margin) for _ in self.sizes)
        pixels = sums.reshape(-1, *self.sizes, *self.row)[:, *core].reshape(-1, *self.row)
        if self.sampling.border != "constant":
            in_margin = np.ones(self.sizes, bool)
            in_margin[core] = False
            cells = np.flatnonzero(in_margin).astype(np.int32)
            pixel, _ = self._sources(list(jnp.int32(np.unravel_index(cells, self.sizes))))
            values = cpu.take(sums, self._starts(self.cells) + cells)
            pixels = cpu.scatter(pixels, self._starts(self.extents.image_pixels) + pixel, values)
        return self.unflatten(pixels)

    @property
    def fill(self) -> float:
        return fill_of(self.sampling, self.extents.dtype)

    def _repays_storing(self, images: jax.Array) -> bool:
        """Arithmetic that XLA fuses into a gather costs little only along vectors of channels."""
        extents = self.extents
        reads = len(self.corners) * pixel_count(self.problem) * extents.channels / images.size
        if not self.by_rows or extents.channels == 1:
            # A gradient needs whole planes in memory anyway.
            return reads > 1 / 2 or bool(self.problem.call.like)
        if not self.sampling.layout.channels_last:
            # The transpose stores them.
            return False
        is_cheap = cpu.is_vector_row(extents.channels) and extents.dtype.itemsize >= 4
        return reads > (4 if is_cheap else 1)

    def _starts(self, length: int) -> jax.Array:
        return jnp.arange(self.images * self.planes, dtype=jnp.int32)[:, None] * length

    def _sources(self, cell: list[jax.Array]) -> tuple[jax.Array, Value]:
        """The pixel that a cell holds, and whether it holds that and not the fill."""
        pixel, inside = jnp.int32(0), []
        for index, size in zip(cell, self.extents.image_size, strict=True):
            ((source, is_inside),) = border_cells(
                index - self.margin, 1, size, self.sampling.border
            )
            pixel = pixel * size + source
            inside.append(is_inside)
        return pixel, all_of(inside)
