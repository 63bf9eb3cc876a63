"""Cuts windows that are too long to unroll into two shorter sweeps along the same axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megjax.core.cpu import LANES, VECTOR_RUN
from megjax.core.scalars import Value, all_of, minimum, quotient
from megjax.pooling.geometry import Source, Sweep, Windows

# The most cells in a chunk, and the most in a window that is not worth cutting.
_CHUNK, _UNCUT = 16, 24

type Cuttable = Windows | Merge


@dataclass(frozen=True)
class Chunks:
    """Each of a window's `parts` chunks takes every `parts`-th cell. Taps are the window's."""

    windows: Cuttable
    parts: int

    regular = False

    @property
    def size(self) -> int:
        return self.windows.size

    @property
    def count(self) -> int:
        return self.windows.count * self.parts

    @property
    def taps(self) -> int:
        return self.windows.taps

    @property
    def reach(self) -> int:
        return -(-self.windows.reach // self.parts)

    @property
    def contiguous(self) -> bool:
        """Whether a step of a window's chunks reads neighbouring cells."""
        w = self.windows
        return isinstance(w, Merge) or not w.regular or (w.dilation == 1 and not w.padded)

    def source(self, chunk: Value, step: int) -> Source:
        window = quotient(chunk, self.parts)
        return self.source_in(window, chunk - window * self.parts, step)

    def source_in(self, window: Value, part: Value, step: int) -> Source:
        w, first = self.windows, step * self.parts
        is_even = isinstance(w, Merge) or w.regular
        # An adaptive window may be one cell short.
        if first + self.parts <= w.reach - (not is_even):
            source = w.source(window, first + part)
            return source if is_even else source._replace(valid=True)
        # The last step moves back to end with the window, and so repeats some cells.
        length = w.reach if is_even else w.divisor(window, False)
        own_step = minimum(first, length - self.parts) + part
        source = w.source(window, own_step)
        return source._replace(valid=all_of([source.valid, own_step >= first]))

    def divisor(self, chunk: Value, count_include_pad: bool) -> Value:
        return 1


@dataclass(frozen=True)
class Merge:
    """Each window reads its chunks, whose offsets already count this axis."""

    chunks: Chunks

    regular, taps = False, 1

    @property
    def size(self) -> int:
        return self.chunks.count

    @property
    def count(self) -> int:
        return self.chunks.windows.count

    @property
    def reach(self) -> int:
        return self.chunks.parts

    def source(self, window: Value, step: Value) -> Source:
        return Source(window * self.reach + step, 0, True)

    def divisor(self, window: Value, count_include_pad: bool) -> Value:
        return self.chunks.windows.divisor(window, count_include_pad)


def _cut(windows: Windows | Merge, run: int) -> tuple[list[Chunks], Windows | Merge]:
    # Where a cell has a short `run` of values, neighbouring chunks make up whole vectors.
    together = LANES // math.gcd(run, LANES) if run < VECTOR_RUN else 1
    chunks = Chunks(windows, -(-windows.reach // (_CHUNK * together)) * together)
    if windows.reach <= _UNCUT or 2 * chunks.count > windows.size:
        return [], windows
    later, last = _cut(Merge(chunks), run)
    return [chunks, *later], last


def cut_all(sweeps: Sequence[Sweep], inner: int) -> list[tuple[list[Chunks], Any]]:
    """For each axis, the sweeps that shorten its windows, and the one that finishes them."""
    return [
        _cut(sweep, inner * math.prod(later.size for later in sweeps[axis + 1 :]))
        if isinstance(sweep, Windows)
        else ([], sweep)
        for axis, sweep in enumerate(sweeps)
    ]
