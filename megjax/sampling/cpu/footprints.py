"""Every output pixel's first cell and weights, as whole arrays.

They are lazy until `stored`. XLA then works them out once, in vectorized passes.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from megjax.core import scalars
from megjax.core.cpu import Expand, as_integers, materialize, reshaped, take, together, view_after
from megjax.core.problem import Problem
from megjax.core.scalars import Value, all_of, product, select
from megjax.core.stencil import Stencil, Tap
from megjax.core.tables import positions
from megjax.sampling import flat
from megjax.sampling.cpu.tables import Table, grid_shape
from megjax.sampling.geometry import (
    FAR,
    Site,
    border_cells,
    is_periodic,
    period_of,
    split_position,
    tap_slope,
    tap_weight,
)
from megjax.sampling.options import extents_of

# So far before the first cell that no tap has any weight.
SILENT = -2

# XLA writes an index to memory, in the gathers' whole shape, if more of them share it.
_GATHERS_PER_INDEX = 12

type Read = Callable[[jax.Array, int], jax.Array]


def _items(problem: Problem, coordinates: jax.Array, *image_index: jax.Array) -> flat.Items:
    """Stores a map in its own shape first, or the caller would divide to find each pixel's line."""
    items = flat.items_of(problem, reshaped(coordinates, coordinates.shape), *image_index)
    return items._replace(coordinates=materialize(items.coordinates))


def all_sites(problem: Problem, *where: jax.Array) -> tuple[Site, jax.Array]:
    """The pixels, and the image that each reads. Both broadcast to `(items, lines, width)`."""
    items, (_, lines, width) = _items(problem, *where), grid_shape(problem)
    coordinates = items.coordinates
    if items.coordinates_of is not None and len(coordinates) > 1:
        coordinates = take(coordinates, items.coordinates_of)
    item, line, column = positions(grid_shape(problem), trailing=0)
    if problem.options.has_matrix:
        if width != (real_width := extents_of(problem).output_size[-1]):
            line, column = materialize(_line_and_column(line * width + column, real_width))
        lines = width = 1
    entries = jnp.unstack(coordinates.reshape(len(coordinates), lines, width, -1), axis=-1)
    image = item if items.image_of is None else items.image_of[:, None, None]
    return _site(problem, entries, line, column, image)


def sites_at(
    problem: Problem, item: jax.Array, pixel: jax.Array, *where: jax.Array, in_order: bool = False
) -> tuple[Site, jax.Array]:
    """Some pixels, each given by its item and its number in that item.

    Args:
      in_order: whether they pass steadily through the whole output.
    """
    items, width = _items(problem, *where), extents_of(problem).output_size[-1]
    row = item if items.coordinates_of is None else take(items.coordinates_of, item)
    if not problem.options.has_matrix:
        row = row * items.coordinates.shape[1] + pixel
    coordinates = items.coordinates.reshape(-1, items.coordinates.shape[-1])
    entries = [take(column, row) for column in jnp.unstack(coordinates, axis=1)]
    if in_order and not problem.options.has_matrix:
        lines = entries[0].reshape(-1, row.shape[-1])
        lines = Table(problem, True).read_ahead(lines, coordinates, None, one_column=True)
        entries[0] = lines.reshape(row.shape)
    image = item if items.image_of is None else take(items.image_of, item)
    return _site(problem, entries, *_line_and_column(pixel, width), image)


def _line_and_column(pixel: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    line = scalars.quotient(pixel, width)
    return line, pixel - line * width


def _site(
    problem: Problem,
    entries: Sequence[jax.Array],
    line: jax.Array,
    column: jax.Array,
    image: jax.Array,
) -> tuple[Site, jax.Array]:
    extents, sampling, pixel = extents_of(problem), problem.options, [line, column]
    if len(extents.output_size) == 3:
        height = extents.output_size[1]
        pixel = [scalars.quotient(line, height), scalars.remainder(line, height), column]
    present = not sampling.indexed or image >= 0
    site = Site(
        sampling,
        extents.image_size,
        extents.dtype,
        entries,
        pixel,
        present,
        settle=scalars.round_here,
    )
    return site, jnp.maximum(image, 0) if sampling.indexed else image


class Axis(NamedTuple):
    """Where a pixel lies on one axis.

    Attributes:
      beyond: the position, counted from the cell at or before it, or from the nearest pair.
      direction: its derivative. None for 1.
    """

    beyond: jax.Array
    direction: jax.Array | None


@dataclass(frozen=True)
class Footprint:
    """The taps of many pixels. Each pixel's are at the same offsets from its `first` cell.

    Attributes:
      is_between: every pixel lies between its taps, or at NaN, so no weight needs clamping.
    """

    table: Table
    border: str
    first: jax.Array
    axes: Sequence[Axis]
    is_between: bool

    @classmethod
    def of(cls, table: Table, site: Site, start: jax.Array) -> Self:
        """`start` is the offset of each pixel's image. A dead pixel's weights mean nothing yet."""
        first, axes = jnp.int32(0), []
        for position, size, room in zip(site.positions, site.sizes, table.sizes, strict=True):
            cell, axis = _locate(position, size, table, site.border)
            first = first * room + cell
            axes.append(axis)
        first += start
        footprint = cls(table, site.border, first, axes, site.border != "constant")
        return footprint.map(lambda array: jnp.broadcast_to(array, first.shape))

    @classmethod
    def in_images(cls, table: Table, site: Site, image: jax.Array) -> Self:
        """With cells counted through the whole table."""
        return cls.of(table, site, image * table.planes * table.cells)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        first, axes = jax.tree.map(function, (self.first, self.axes))
        return replace(self, first=first, axes=axes)

    def map_axes(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        return replace(self, axes=jax.tree.map(function, self.axes))

    def only(self, live: Value, otherwise: Value = SILENT) -> Self:
        """Gives the other pixels weights of 0, or of NaN."""
        axes = [axis._replace(beyond=select(live, axis.beyond, otherwise)) for axis in self.axes]
        return replace(self, axes=axes, is_between=self.is_between and otherwise is math.nan)

    def stored(self, uses: int) -> Self:
        """Clamping a position again is cheaper than storing it, for a few `uses`."""
        if uses <= (1 if is_periodic(self.border) else 3):
            return replace(self, first=materialize(self.first))
        return self.stored_whole()

    def stored_whole(self) -> Self:
        first, axes = together((self.first, self.axes))
        return replace(self, first=first, axes=axes)

    @property
    def without_slopes(self) -> Self:
        return replace(self, axes=[axis._replace(direction=None) for axis in self.axes])

    def stored_weights(self) -> Self:
        return self.without_slopes.stored_whole()

    @cached_property
    def stencil(self) -> Stencil:
        """The weights. Cells count from `first`."""
        axes = [
            [Tap(tap, self.weight(axis, tap)) for tap in taps]
            for axis, taps in enumerate(self.table.taps)
        ]
        return Stencil(axes, self.table.sizes)

    def blend(self, read: Callable[[int], jax.Array], zero: Value) -> jax.Array:
        """Interpolates what `read` gives at each corner's offset. See `Table.zero_weight`."""
        table = self.table
        if table.sampling.interpolation != "cubic":
            sum_along = partial(self.stencil.sum_along, zero=None if table.is_finite else zero)
            return self.stencil.fold(read, sum_along)
        stencil = replace(self, is_between=True).stencil

        def interpolate(axis: int, values: list[jax.Array]) -> Value:
            # Weights are 0 only at a whole position, so one test serves all four.
            is_fraction = table.is_finite or self.axes[axis].beyond != zero
            return select(is_fraction, stencil.sum_along(axis, values), values[1])

        return jnp.where(self.axes[0].beyond < zero, 0, stencil.fold(read, interpolate))

    @property
    def unmasked(self) -> Stencil:
        """Like a linear `stencil`, for pixels with `claims`, but no weight is 0 and needs a test.

        Such a tap moves to a cell that counts anyway, and weighs too little to change a finite sum.
        """
        faint = jnp.finfo(self.table.extents.wide).tiny

        def moved(beyond: jax.Array, taps: Sequence[Tap]) -> Iterator[Tap]:
            for tap, is_second in zip(taps, (beyond >= 1, beyond > 0), strict=False):
                weight = jnp.where(tap.weight < faint, faint, tap.weight)
                yield Tap(is_second.astype(jnp.int32), weight)

        axes = zip(self.axes, self.stencil.axes, strict=True)
        return Stencil([list(moved(axis.beyond, taps)) for axis, taps in axes], self.table.sizes)

    @property
    def claims(self) -> jax.Array:
        """Each pixel's first cell, or -1 if no tap has any weight. One at NaN has some."""
        has_weight = all_of(~((axis.beyond <= -1) | (axis.beyond >= 2)) for axis in self.axes)
        return jnp.where(has_weight, self.first, -1)

    def reader(self, expand: Expand, plane: Value = 0, width: int = 1) -> Read:
        """Gathers a table's values at an offset from each first cell, in an expanded shape.

        A table of rows of some `width` may be flattened. Offsets then count values.
        """
        numbers, farthest = itertools.count(), (max(self.table.corners) + 1) * width - 1

        @cache
        def index(group: int) -> jax.Array:
            # The bound changes nothing, but gives each group of gathers an index of its own.
            first = jnp.minimum(self.first, 2**31 - 1 - group)
            return (expand(first.astype(jnp.uint32)) + jnp.uint32(plane)) * width

        def read(values: jax.Array, offset: int) -> jax.Array:
            view = view_after(values, offset, farthest)
            return take(view, index(next(numbers) // _GATHERS_PER_INDEX))

        return read

    def weight(self, axis: int, tap: int) -> Value:
        beyond = self.axes[axis].beyond
        interpolation = self.table.sampling.interpolation
        if interpolation == "cubic":
            weight = tap_weight(beyond, interpolation, tap)
            return weight if self.is_between else jnp.where(beyond < 0, 0, weight)
        if self.is_between:
            return beyond if tap else 1 - beyond
        weight = 1 - abs(1 - beyond if tap else beyond)
        return jnp.where(weight < 0, 0, weight)

    def slopes(self, axis: int) -> Iterator[Value]:
        """The derivative of each corner's weight along one axis."""
        beyond, direction = self.axes[axis]
        if direction is None:
            before, between, after = (
                ((beyond >= k) & (beyond < k + 1)).astype(beyond.dtype) for k in (-1, 0, 1)
            )
            slopes = [before - between, between - after]
        else:
            interpolation = self.table.sampling.interpolation
            slopes = [
                tap_slope(beyond, interpolation, k) * direction for k in self.table.taps[axis]
            ]
        for taps in itertools.product(*self.stencil.axes):
            yield product(
                slopes[tap.cell] if other == axis else tap.weight for other, tap in enumerate(taps)
            )


def _locate(position: jax.Array, size: int, table: Table, border: str) -> tuple[jax.Array, Axis]:
    """The first tap's cell along one axis of the table."""
    interpolation, margin = table.sampling.interpolation, table.margin
    last_pair = max(size - 2, 0)

    def as_float(value: Value) -> jax.Array:
        return jnp.asarray(value, position.dtype)

    if interpolation == "linear" and not is_periodic(border):
        whole = jnp.floor(scalars.clamp_float(position, 0, last_pair))
        if border == "constant":
            return as_integers(whole), Axis(position - whole, None)
        direction = as_float((position >= 0) & (position < size - 1))
        beyond = jnp.where(position < 0, 0, position)
        beyond = jnp.where(beyond > size - 1, size - 1, beyond) - whole
        return as_integers(whole), Axis(beyond, direction)

    if interpolation == "nearest":
        cell, inside = _nearest_cell(position, size, border)
        return cell, Axis(as_float(select(inside, 0, SILENT)), None)

    if not is_periodic(border):
        index, fraction = split_position(position, interpolation, border)
        cell = scalars.clip(index, 1 - margin, size + margin - 3)
        beyond, direction = fraction, as_float(cell == index)
    else:
        position = jnp.where(abs(position) < FAR, position, 0)
        fraction = position - jnp.floor(position)
        phase = _modulo(jnp.floor(position), period_of(size, border))
        # A mirrored run of taps is the same cells, read backwards.
        mirrored = 2 * size - (2 if border == "reflect" else 3) - phase
        is_mirrored = border != "wrap" and mirrored < phase
        cell = as_integers(jnp.where(is_mirrored, mirrored, phase))
        beyond = jnp.where(is_mirrored, 1 - fraction, fraction)
        direction = as_float(jnp.where(is_mirrored, -1, 1))
    if interpolation == "cubic":
        # A whole position is then always at its second tap.
        cell, beyond = cell + (beyond >= 1), jnp.where(beyond >= 1, 0, beyond)
    if margin:
        return cell + margin - (interpolation == "cubic"), Axis(beyond, direction)
    if border == "reflect" or size == 1:
        # Half a pixel beyond an edge, both taps read the edge.
        is_flat = (cell < 0) | (cell > size - 2)
        beyond = jnp.where(is_flat, as_float(cell > last_pair), beyond)
        cell, direction = scalars.clip(cell, 0, last_pair), jnp.where(is_flat, 0, direction)
    return cell, Axis(beyond, direction)


def _nearest_cell(position: jax.Array, size: int, border: str) -> tuple[jax.Array, Value]:
    """The cell, and whether the position is inside the image."""
    if is_periodic(border):
        index, _ = split_position(position, "nearest", border)
        return border_cells(index, 1, size, border)[0]
    rounded = scalars.round_half_even(position)
    whole = scalars.clamp_float(rounded, 0, size - 1)
    return as_integers(whole), border != "constant" or whole == rounded


def _modulo(whole: jax.Array, period: int) -> jax.Array:
    """Exact up to 2**31, and faster than with integers. Each step's product fits a float32."""
    room = min(24 - period.bit_length(), 20)
    for shift in reversed(range(0, 32 - period.bit_length(), room)):
        step = float(period << shift)
        whole -= scalars.round_half_even(whole * (1 / step)) * step
    return jnp.where(whole < 0, whole + period, whole)
