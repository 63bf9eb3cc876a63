"""Which cells each window covers, and which windows cover each cell, along one axis.

Both are *sweeps*: each of `count` positions reads up to `reach` of `size` sources. The rules are
elementwise, so they serve NumPy tables, XLA arrays and a kernel's scalars alike.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from megjax.core.scalars import Value, clip, maximum, minimum, quotient


class Source(NamedTuple):
    """`position` is in bounds even when not `valid`. `tap` is the cell's place in the window."""

    position: Value
    tap: Value
    valid: Value


class Tile(NamedTuple):
    """A run of positions that repeats along an axis.

    Attributes:
      advance: how far the sources move from one tile to the next.
      terms: for each position in the tile, the (relative source, tap) pairs that it reads.
    """

    advance: int
    terms: list[list[tuple[int, int]]]


@dataclass(frozen=True)
class Windows:
    """`count` evenly spaced windows of `taps` cells over an axis of `size` cells."""

    size: int
    count: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    regular = True

    @property
    def reach(self) -> int:
        return self.taps

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window ends beyond the last cell; negative if it ends before."""
        return (self.count - 1) * self.stride - self.before + self.extent - self.size

    @property
    def padded(self) -> bool:
        return self.before > 0 or self.overhang > 0

    @property
    def is_identity(self) -> bool:
        return self.taps == 1 and self.count == self.size and not self.padded

    @property
    def overlap(self) -> int:
        """The most windows over one cell."""
        return self.taps if self.dilation > 1 else min(-(-self.taps // self.stride), self.count)

    def start(self, window: Value) -> Value:
        return window * self.stride - self.before

    def stop(self, window: Value) -> Value:
        return self.start(window) + self.extent

    def source(self, window: Value, step: Value) -> Source:
        cell = self.start(window) + step * self.dilation
        if not self.padded:
            return Source(cell, step, True)
        return Source(clip(cell, 0, self.size - 1), step, (cell >= 0) & (cell < self.size))

    def cover(self, cell: Value, step: Value) -> Source:
        if self.dilation > 1:
            tap, start = step, cell + self.before - step * self.dilation
            window = quotient(maximum(start, 0), self.stride)
            valid = (window * self.stride == start) & (window < self.count)
        else:
            window = minimum(quotient(cell + self.before, self.stride), self.count - 1) - step
            tap = cell - self.start(window)
            valid = (window >= 0) & (tap < self.taps)
        return Source(clip(window, 0, self.count - 1), tap, valid)

    def first_tap(self, window: Value) -> Value:
        """The first tap that is not padding."""
        if self.before == 0:
            return 0
        return quotient(maximum(self.dilation - 1 - self.start(window), 0), self.dilation)

    def divisor(self, window: Value, count_include_pad: bool) -> Value:
        end = self.size + (self.after if count_include_pad else 0)
        stop = self.taps
        if self.size + self.overhang > end:
            stop = minimum(quotient(end - 1 - self.start(window), self.dilation) + 1, self.taps)
        return stop if count_include_pad else stop - self.first_tap(window)

    def tile(self, length: int) -> Tile:
        taps = range(self.taps)
        terms = [
            [(self.start(w) + tap * self.dilation, tap) for tap in taps] for w in range(length)
        ]
        return Tile(length * self.stride, terms)

    def has_empty_window(self) -> bool:
        if self.before >= self.extent or self.start(self.count - 1) >= self.size:
            return True
        # Otherwise a window can miss every cell only by stepping over the whole axis.
        if self.dilation <= self.size:
            return False
        return bool(np.any(self.divisor(np.arange(self.count), False) <= 0))


@dataclass(frozen=True)
class AdaptiveWindows(Windows):
    """Window i covers `floor(i * size / count)` up to `ceil((i + 1) * size / count)`."""

    regular = False

    @property
    def overlap(self) -> int:
        return _longest_bin(self.count, self.size)

    def start(self, window: Value) -> Value:
        return _scaled_floor(window, self.size, self.count)

    def stop(self, window: Value) -> Value:
        return self.size - self.start(self.count - 1 - window)

    def source(self, window: Value, step: Value) -> Source:
        cell, stop = self.start(window) + step, self.stop(window)
        return Source(minimum(cell, stop - 1), step, cell < stop)

    def cover(self, cell: Value, step: Value) -> Source:
        window = _scaled_floor(cell, self.count, self.size) + step
        exists = window < self.count
        window = minimum(window, self.count - 1)
        tap = cell - self.start(window)
        return Source(window, maximum(tap, 0), exists & (tap >= 0))

    def divisor(self, window: Value, count_include_pad: bool) -> Value:
        return self.stop(window) - self.start(window)


def adaptive_windows(size: int, count: int) -> Windows:
    stride = size // count
    # With a remainder of 1, every window is one cell longer than the step between them.
    if stride and size % count <= 1:
        return Windows(size, count, taps=stride + size % count, stride=stride)
    return AdaptiveWindows(size, count, taps=_longest_bin(size, count))


@dataclass(frozen=True)
class Covers:
    """The backward sweep: each input cell reads the windows over it."""

    windows: Windows

    @property
    def size(self) -> int:
        return self.windows.count

    @property
    def count(self) -> int:
        return self.windows.size

    @property
    def taps(self) -> int:
        return self.windows.taps

    @property
    def reach(self) -> int:
        return self.windows.overlap

    @property
    def regular(self) -> bool:
        return self.windows.regular

    def source(self, cell: Value, step: Value) -> Source:
        return self.windows.cover(cell, step)

    def tile(self, length: int) -> Tile:
        """The tile is lengthened to a whole number of strides."""
        w = self.windows
        advance = -(-length // w.stride)
        terms = [
            [
                (start // w.stride, tap)
                for tap in range(w.taps)
                if (start := cell + w.before - tap * w.dilation) % w.stride == 0
            ]
            for cell in range(advance * w.stride)
        ]
        return Tile(advance, terms)


type Sweep = Windows | Covers


def windows_behind(sweep: Sweep) -> Windows:
    return sweep.windows if isinstance(sweep, Covers) else sweep


def _longest_bin(size: int, count: int) -> int:
    return -(-(size + count - math.gcd(size, count)) // count)


def _scaled_floor(index: Value, numerator: int, denominator: int) -> Value:
    """`index * numerator // denominator` for `0 <= index <= denominator`, without overflow."""
    if numerator * denominator < 2**31 or isinstance(index, int | np.ndarray):
        return quotient(index * numerator, denominator)
    # A float estimate that is never too high leaves a remainder that int32 holds exactly.
    estimate = (index.astype(jnp.float32) * (numerator / denominator * (1 - 2**-22))).astype(
        jnp.int32
    )
    return estimate + quotient(index * numerator - estimate * denominator, denominator)
