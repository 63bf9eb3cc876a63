"""Sweeps whose steps read neighbouring sources, so that one index serves all their gathers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from megjax.core.scalars import Value, clip, minimum
from megjax.pooling.geometry import Covers, Source, Sweep, Windows, windows_behind

# Up to this many positions are tried while tracing, to find the steps that need no test.
_TRIED_POSITIONS = 2**16


@dataclass(frozen=True)
class Neighbours:
    """Near an end the whole run moves inwards, where the sweep itself would clamp each step."""

    sweep: Sweep

    @property
    def size(self) -> int:
        return self.sweep.size

    @property
    def taps(self) -> int:
        return self.sweep.taps

    @property
    def reach(self) -> int:
        return self.sweep.reach

    def source(self, index: Value, step: int) -> Source:
        source, count = self._source(index, step), self.sweep.count
        is_sure = count <= _TRIED_POSITIONS and self._source(np.arange(count), step).valid.all()
        return source._replace(valid=True) if is_sure else source

    def first(self, index: Value) -> Value:
        sweep, last = self.sweep, self.size - self.reach
        if isinstance(sweep, Windows):
            return clip(sweep.start(index), 0, last)
        return minimum(sweep.source(index, self.reach - 1 if sweep.regular else 0).position, last)

    def _source(self, index: Value, step: int) -> Source:
        sweep, position = self.sweep, self.first(index) + step
        if isinstance(sweep, Covers):
            windows, window, cell = sweep.windows, position, index
        else:
            windows, window, cell = sweep, index, position
        tap = cell - windows.start(window)
        return Source(position, tap, (tap >= 0) & (cell < windows.stop(window)))


def as_neighbours(sweep: Any) -> Any:
    """The sweep itself, if its sources are not a run that fits in the axis."""
    is_run = isinstance(sweep, Windows | Covers) and windows_behind(sweep).dilation == 1
    return Neighbours(sweep) if is_run and sweep.reach <= sweep.size else sweep
