"""One axis of one bin: where its samples are, and which cells each reads.

The rules are elementwise, so they serve XLA's arrays and a kernel's scalars alike.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp

from megjax.core import scalars
from megjax.core.scalars import Value, all_of, quotient
from megjax.core.stencil import Tap
from megjax.roi.options import Alignment

# Corners are kept within this, so that a box's length fits in an int32.
_FARTHEST = 2.0**30 - 128

# An adaptive bin has at most this many more samples near an axis than the axis has cells.
SPARE_SAMPLES = 8


@dataclass(frozen=True)
class Cells:
    """A `roi_pool` bin: its samples are the `count` cells from `first` on."""

    first: jax.Array
    count: jax.Array
    size: Value

    @classmethod
    def of_bin(
        cls, low: jax.Array, high: jax.Array, index: jax.Array, bins: int, size: Value, valid: Value
    ) -> Self:
        low, high = _whole_corners(low, high)
        length = jnp.maximum(high - low + 1, 1)
        each = quotient(length, bins)
        extra = length - each * bins
        start = low + index * each + quotient(index * extra, bins)
        stop = low + (index + 1) * each + quotient((index + 1) * extra + bins - 1, bins)
        start, stop = scalars.clip(start, 0, size), scalars.clip(stop, 0, size)
        return cls(start, jnp.where(valid, stop - start, 0), size)

    def divisor(self, dtype: Value) -> jax.Array:
        return jnp.maximum(self.count, 1).astype(dtype)

    def has(self, sample: Value) -> Value:
        return sample < self.count

    def taps(self, sample: Value, exists: Value) -> list[Tap]:
        return [Tap(scalars.clip(self.first + sample, 0, self.size - 1), 1.0, inside=exists)]

    @property
    def origin(self) -> Value:
        """The number that the saved choice gives to sample 0."""
        return self.first


@dataclass(frozen=True)
class Samples:
    """A `roi_align` bin: `total` evenly spaced samples, of which `count` are visited.

    Attributes:
      skipped: how many come before the first visited one.
      along: how far along the box the bin starts, from 0 to 1; `width` is its own part. Both are 0
        if the box was lengthened, since the far corner then moves nothing.
    """

    start: jax.Array
    step: jax.Array
    skipped: Value
    count: Value
    total: Value
    along: jax.Array
    width: jax.Array
    size: Value
    valid: Value
    zeros_outside: bool

    origin = 0

    @classmethod
    def of_bin(
        cls,
        low: jax.Array,
        high: jax.Array,
        index: jax.Array,
        bins: int,
        size: Value,
        valid: Value,
        alignment: Alignment,
        samples: int,
    ) -> Self:
        if alignment.aligned:
            low, high = low - 0.5, high - 0.5
        length, width = high - low, jnp.full_like(low, 1 / bins)
        if alignment.zeros_outside or not alignment.aligned:
            shortest = 0.0 if alignment.zeros_outside else 1.0
            width = jnp.where(length < shortest, 0, width)
            length = jnp.where(length < shortest, shortest, length)
        bin_length, place = scalars.divide(length, bins), index.astype(low.dtype)
        start = low + place * bin_length

        total: Value = samples or _ceil_quotient(length, bins)
        divisor = total if samples else jnp.maximum(total, 1)
        step = scalars.divide(bin_length, divisor)
        skipped, count = (0, samples) if samples else _near_axis(start, step, total, size, valid)
        return cls(
            start,
            step,
            skipped,
            count,
            divisor,
            place * width,
            width,
            size,
            valid,
            alignment.zeros_outside,
        )

    def divisor(self, dtype: Value) -> Value:
        return jnp.asarray(self.total, dtype)

    def has(self, sample: Value) -> Value:
        return self.valid if isinstance(self.count, int) else sample < self.count

    def _steps(self, sample: Value) -> jax.Array:
        return self.skipped + (jnp.asarray(sample).astype(self.step.dtype) + 0.5)

    def far_share(self, sample: Value) -> jax.Array:
        """The derivative of a sample's position with respect to the far corner."""
        return self.along + self.width * self._steps(sample) / self.total

    def taps(self, sample: Value, exists: Value) -> list[Tap]:
        position = scalars.pin(self.start + self._steps(sample) * self.step)
        size = jnp.asarray(self.size).astype(position.dtype)
        near = all_of([exists, position >= -1, position <= size])
        slope: Value = 1.0
        if self.zeros_outside:
            position = scalars.clamp_float(position, -1, size)
        else:
            slope = jnp.where((position >= 0) & (position < size - 1), 1, 0).astype(size.dtype)
            position = scalars.clamp_float(position, 0, size - 1)
        whole = scalars.floor(position)
        fraction, first = position - whole, whole.astype(jnp.int32)
        taps = []
        for tap, weight, rate in ((first, 1 - fraction, -slope), (first + 1, fraction, slope)):
            cell = scalars.clip(tap, 0, self.size - 1)
            taps.append(
                Tap(cell, weight, rate, near & (cell == tap) if self.zeros_outside else near)
            )
        return taps


type Span = Cells | Samples


def _whole_corners(low: jax.Array, high: jax.Array) -> list[jax.Array]:
    # Distant corners are drawn in together, which leaves the image in the same bin.
    shrink = _FARTHEST / jnp.maximum(jnp.maximum(abs(low), abs(high)), _FARTHEST)
    corners = []
    for corner in (low, high):
        size = jnp.maximum(abs(corner) * shrink, jnp.minimum(abs(corner), 2.0**24))
        size = scalars.round_half_away(
            jnp.where(abs(corner) <= 2.0**24, abs(corner), jnp.minimum(size, _FARTHEST))
        )
        corners.append(jnp.where(corner < 0, -size, size).astype(jnp.int32))
    return corners


def _ceil_quotient(length: jax.Array, bins: int) -> jax.Array:
    """Checked by multiplication, since division may be off in the last bit."""
    nearest = scalars.round_half_even(length / bins)
    return jnp.where(nearest * bins < length, nearest + 1, nearest)


def _near_axis(
    start: jax.Array, step: jax.Array, total: jax.Array, size: Value, valid: Value
) -> tuple[jax.Array, jax.Array]:
    """The first sample to visit and how many: those on the axis, and one more on each side.

    The outer two stand for all the zeros that a maximum would see there.
    """
    end = jnp.asarray(size).astype(start.dtype)
    first = scalars.clamp_float(scalars.floor((-1 - start) / step) - 2, 0, total - 1)
    last = scalars.clamp_float(scalars.floor((end - start) / step) + 1, 0, total - 1)
    count = scalars.clamp_float(last - first + 1, 1, end + SPARE_SAMPLES).astype(jnp.int32)
    return first, jnp.where(valid & (total > 0), count, 0)
