"""Where one output pixel reads, and with what weights. Elementwise, for XLA and for kernels.

Positions are listed outermost axis first, whereas maps and matrices put x first.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from megjax.core import scalars
from megjax.core.scalars import Lanes, Value, all_of, is_finite, pin, select, total
from megjax.core.stencil import Read, Stencil, Tap
from megjax.sampling.options import TAPS, Sampling

# The largest float32 that leaves room for a few more taps in an int32.
FAR = 2.0**31 - 128
_CUBIC_A = -0.75


def is_periodic(border: str) -> bool:
    return border not in ("constant", "replicate")


def period_of(size: int, border: str) -> int:
    return {"wrap": size, "reflect": 2 * size, "reflect_101": max(2 * size - 2, 1)}[border]


def fill_of(sampling: Sampling, dtype: Any) -> float:
    """The fill value, as an image of this dtype would hold it if that is an integer."""
    fill = sampling.fill_value
    if not jnp.issubdtype(dtype, jnp.integer):
        # `cpu.narrowed` could not round a NaN with other bits.
        return math.nan if math.isnan(fill) else fill
    limits = jnp.iinfo(dtype)
    fill = 0.0 if math.isnan(fill) else min(max(fill, limits.min), limits.max)
    return math.copysign(math.floor(abs(fill) + 0.5), fill)


def split_position(
    position: jax.Array, interpolation: str, border: str
) -> tuple[jax.Array, jax.Array]:
    """The integer that the taps are counted from, and the fraction beyond it."""
    if is_periodic(border):
        position = jnp.where(abs(position) < FAR, position, 0)
    else:
        position = scalars.clamp_float(position, -FAR, FAR)
    rounded = scalars.round_half_even if interpolation == "nearest" else scalars.floor
    whole = rounded(position)
    return whole.astype(jnp.int32), position - whole


def border_cells(
    first: jax.Array, count: int, size: int, border: str
) -> list[tuple[jax.Array, Value]]:
    """The cells that `count` neighbouring taps read, and whether each is inside the image."""
    if not is_periodic(border):
        taps = [first + k for k in range(count)]
        cells = [scalars.clip(tap, 0, size - 1) for tap in taps]
        return [
            (c, c == t if border == "constant" else True) for c, t in zip(cells, taps, strict=True)
        ]

    period = period_of(size, border)
    phase = scalars.remainder(first, period)
    phases = [jnp.where(phase < 0, phase + period, phase)]
    while len(phases) < count:
        phases.append(jnp.where(phases[-1] == period - 1, 0, phases[-1] + 1))
    if border == "wrap":
        return [(phase, True) for phase in phases]
    mirror = period - 1 if border == "reflect" else period
    return [(jnp.minimum(phase, mirror - phase), True) for phase in phases]


def tap_weight(fraction: jax.Array, interpolation: str, tap: int) -> Value:
    if interpolation != "cubic":
        return 1.0 if interpolation == "nearest" else fraction if tap else 1 - fraction
    # Factored, so that the weights at a whole position are exactly 0, 1, 0, 0.
    both = fraction * (1 - fraction)
    near, far = (fraction, 1 - fraction) if tap < 2 else (1 - fraction, fraction)
    return far + both * (1 - (_CUBIC_A + 2) * near) if tap in (1, 2) else _CUBIC_A * both * far


def tap_slope(fraction: jax.Array, interpolation: str, tap: int) -> Value:
    """The derivative of `tap_weight`."""
    if interpolation != "cubic":
        return 0.0 if interpolation == "nearest" else 1.0 if tap else -1.0
    a, (t, sign) = _CUBIC_A, (fraction, 1) if tap < 2 else (1 - fraction, -1)
    if tap in (1, 2):
        return sign * t * (3 * (a + 2) * t - 2 * (a + 3))
    return sign * a * (t - 1) * (3 * t - 1)


def axis_taps(position: jax.Array, size: int, interpolation: str, border: str) -> list[Tap]:
    whole, fraction = split_position(position, interpolation, border)
    first = whole - 1 if interpolation == "cubic" else whole
    cells = border_cells(first, TAPS[interpolation], size, border)
    return [
        Tap(
            cell,
            tap_weight(fraction, interpolation, k),
            tap_slope(fraction, interpolation, k),
            inside,
        )
        for k, (cell, inside) in enumerate(cells)
    ]


def pad_position(position: jax.Array, size: int, border: str) -> tuple[jax.Array, Value]:
    """PyTorch's padding of a position itself: the new position, and its derivative."""
    direction: Value = 1.0
    if is_periodic(border):
        edge = -0.5 if border == "reflect" else 0.0
        period = max(2 * (size - 1 - 2 * edge), 1.0)
        # Centred on the first edge, so that a position inside the image keeps all its bits.
        turns = scalars.round_half_even((position - edge) * (1 / period))
        position = position - turns * period
        mirrored = position < edge
        position = jnp.where(mirrored, 2 * edge - position, position)
        direction = jnp.where(mirrored, -1.0, 1.0).astype(position.dtype)
    below, above = position <= 0, position >= size - 1
    position = jnp.where(below, 0, jnp.where(above, size - 1, position))
    return position, jnp.where(below | above, 0, direction)


class Site:
    """One output pixel.

    Args:
      coordinates: its entry in the map, or its image's whole matrix, row by row.
      pixel: its own indices.
      present: whether its source image exists.
      smooth: see `Stencil`.
      settle: makes every use of a value see the same rounding.
    """

    def __init__(
        self,
        sampling: Sampling,
        sizes: Sequence[int],
        dtype: Any,
        coordinates: Sequence[jax.Array],
        pixel: Sequence[jax.Array],
        present: Value = True,
        smooth: bool = False,
        settle: Callable[[jax.Array], jax.Array] = pin,
    ) -> None:
        self.sampling, self.sizes, self.dtype = sampling, sizes, dtype
        self.present, self.smooth = present, smooth
        self.border, self.fill, self.settle = sampling.border, fill_of(sampling, dtype), settle
        self.has_denominator: Value = True
        # The derivative of each position with respect to its own coordinate.
        self.rates: list[Value] = [1.0] * len(sizes)
        if sampling.has_matrix:
            self.positions = self._transform(coordinates, pixel)
        elif sampling.is_normalized:
            self.positions = self._denormalize(coordinates[::-1])
        else:
            self.positions = list(coordinates[::-1])

    @cached_property
    def live(self) -> Value:
        """Whether the pixel reads the image at all."""
        periodic = is_periodic(self.border)
        defined = (is_finite(p) if periodic else p == p for p in self.positions)
        return all_of([self.present, self.has_denominator, *defined])

    @cached_property
    def substitute(self) -> Value:
        """The value of a pixel that is not live."""
        value = jnp.asarray(self.sampling.undefined_value, self.positions[0].dtype)
        return select(self.present, select(self.has_denominator, value, self.fill), 0)

    @cached_property
    def stencil(self) -> Stencil:
        axes = [
            axis_taps(position, size, self.sampling.interpolation, self.border)
            for position, size in zip(self.positions, self.sizes, strict=True)
        ]
        return Stencil(axes, self.sizes, self.border_fill, self.smooth)

    @property
    def border_fill(self) -> float:
        return self.fill if self.border == "constant" else 0.0

    def sample(self, read: Read) -> Lanes:
        return [
            scalars.to_pixel(jnp.where(self.live, value, self.substitute), self.dtype)
            for value in self.stencil.blend(read)
        ]

    def spread(self, cotangent: Lanes) -> Iterator[tuple[jax.Array, Value, Lanes]]:
        return self.stencil.spread(cotangent, self.live)

    def slopes(self, read: Read, cotangent: Lanes) -> list[jax.Array]:
        return self.stencil.slopes(read, cotangent)

    def pull_back(self, slopes: Sequence[jax.Array]) -> list[jax.Array]:
        """From the gradient of the positions to that of the coordinates."""
        rises = self.rises(slopes)
        if not self.sampling.has_matrix:
            return rises
        return [
            term for rise in rises for term in (*(rise * index for index in self._indices), rise)
        ]

    def rises(
        self, slopes: Sequence[jax.Array], expand: Callable[[Value], Value] = lambda value: value
    ) -> list[jax.Array]:
        """The gradient of a map's entries, or of what each row of a matrix gives.

        `expand` brings what belongs to the pixels to the shape of the slopes.
        """
        near = [abs(position) < FAR for position in self.positions]
        # Far outside on one axis, a replicated edge still varies along the others.
        if self.border != "replicate" or self.sampling.has_matrix:
            near = [all_of(near)] * len(near)
        moves = [all_of([self.live, flag]) for flag in near]
        rises = [
            jnp.where(expand(flag), slope * expand(rate), 0)
            for flag, slope, rate in zip(moves, slopes, self.rates, strict=True)
        ][::-1]
        if self.sampling.rule == "perspective":
            finite = [jnp.where(moves[0], position, 0) for position in self.positions[::-1]]
            rises.append(-total(rise * expand(p) for rise, p in zip(rises, finite, strict=True)))
        return rises

    def _transform(
        self, matrix: Sequence[jax.Array], pixel: Sequence[jax.Array]
    ) -> list[jax.Array]:
        self._indices = [index.astype(matrix[0].dtype) for index in pixel[::-1]]
        width = len(pixel) + 1
        rows = [matrix[start : start + width] for start in range(0, len(matrix), width)]
        mapped = [
            total([*map(self.settle, map(operator.mul, row, self._indices)), row[-1]])
            for row in rows
        ]
        if self.sampling.rule == "perspective":
            denominator = mapped.pop()
            self.has_denominator = denominator != 0
            if self.smooth:
                # A dead pixel's position is not used, but its derivative must be finite.
                denominator = jnp.where(self.has_denominator, denominator, 1)
            # XLA never repeats a division. Unpinned, each step around one gets a pass of its own.
            mapped = [pin(scalars.divide(numerator, denominator)) for numerator in mapped]
            self.rates = [1 / denominator] * len(mapped)
        return mapped[::-1]

    def _denormalize(self, grid: Sequence[jax.Array]) -> list[jax.Array]:
        positions = []
        pads_position = self.border != "constant" and self.sampling.interpolation != "cubic"
        for axis, (value, size) in enumerate(zip(grid, self.sizes, strict=True)):
            if self.sampling.rule == "corners":
                self.rates[axis] = (size - 1) / 2
                # On an axis of one pixel the scale is 0, which must not turn infinity into NaN.
                position = (value + 1) * ((size - 1) / 2)
                position = position if size > 1 else jnp.where(is_finite(value), position, value)
            else:
                self.rates[axis] = size / 2
                position = (value + 1) * (size / 2) - 0.5
            if pads_position:
                if is_periodic(self.border):
                    # A finite coordinate stays defined even if scaling it overflows.
                    position = jnp.where(abs(position) < FAR, position, value - value)
                position, direction = pad_position(position, size, self.border)
                self.rates[axis] *= direction
            positions.append(self.settle(position))
        self.border = "replicate" if pads_position else self.border
        return positions
