"""Splits a reduction into one for each axis, which together take far fewer reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from megjax.core.problem import Problem
from megjax.core.scalars import Lanes, Value
from megjax.pooling import reductions
from megjax.pooling.geometry import Sweep, Windows
from megjax.pooling.options import area, offset_dtype, sweeps_of
from megjax.pooling.reductions import Reduction


class Stage(NamedTuple):
    """Sweeps one `axis` of the last stage's results, and copies along the others."""

    axis: int
    reduction: Reduction
    sweeps: list[Sweep]
    dtypes: list[Any]


@dataclass(frozen=True)
class _MaxOfLines(reductions.MaxWithOffsets):
    """Takes the maxima and offsets of the later axes, each of which stands for `period` cells."""

    period: int = 1

    def load(self, inputs: Sequence[Lanes], position: Sequence[Value], valid: Value) -> Any:
        return list(zip(super().load(inputs, position, valid), inputs[1], strict=True))

    def step(self, state: Any, source: Any, tap: Value) -> Any:
        return [
            self.compete(leader, value, tap * self.period + offset.astype(jnp.int32))
            for leader, (value, offset) in zip(state, source, strict=True)
        ]


@dataclass(frozen=True)
class _RouteToLines(reductions.MaxBackward):
    """Moves cotangents to their winner's line of `period` cells, along with its place in that.

    Windows that agree on the line agree on the place too, as each takes the first maximum in it.
    """

    period: int = 1

    def start(self, position: Sequence[Value], lanes: int) -> Any:
        return [(jnp.zeros((), self.wide), jnp.int32(0))] * lanes

    def step(self, state: Any, source: Any, tap: Value) -> Any:
        updated = []
        for (total, place), (value, offset) in zip(state, source, strict=True):
            own = offset - tap * self.period
            won = (own >= 0) & (own < self.period)
            updated.append((total + jnp.where(won, value, 0), jnp.where(won, own, place)))
        return updated

    def finish(self, state: Any, position: Sequence[Value]) -> list[Lanes]:
        return [[total for total, _ in state], [place for _, place in state]]


def stages(whole: Reduction, problem: Problem) -> Iterator[Stage]:
    """A forward starts on the last axis, which finds the first maximum in row-major order."""
    every, is_backward = sweeps_of(problem), bool(problem.call.like)
    sizes, order = [sweep.size for sweep in every], list(range(len(every)))
    for number, axis in enumerate(order if is_backward else order[::-1]):
        sweeps: list[Sweep] = [Windows(size, size, 1) for size in sizes]
        sweeps[axis], sizes[axis] = every[axis], every[axis].count
        is_last = number == len(every) - 1
        reduction, dtypes = _part(whole, axis, number == 0, is_last)
        yield Stage(
            axis, reduction, sweeps, [r.dtype for r in problem.results] if is_last else dtypes
        )


def _part(
    whole: Reduction, axis: int, is_first: bool, is_last: bool
) -> tuple[Reduction, list[Any]]:
    """The reduction along one axis, and the types in which it hands its results on."""
    windows, dtype = whole.windows, whole.dtype
    period, offsets = area(windows[axis + 1 :]), offset_dtype(windows)
    match whole:
        case reductions.MaxWithOffsets():
            # Only the axes so far count towards the first real cell.
            swept = (*(Windows(w.size, w.size, 1) for w in windows[:axis]), *windows[axis:])
            first = replace(whole, windows=swept)
            return first if is_first else _MaxOfLines(swept, dtype, period=period), [dtype, offsets]
        case reductions.Max():
            return whole, [dtype]
        case reductions.MaxBackward():
            route = _RouteToLines(windows, dtype, period=period)
            return whole if is_last else route, [whole.wide, offsets]
    divides = is_first if isinstance(whole, reductions.AverageBackward) else is_last
    return whole if divides else Reduction(windows, dtype), [whole.wide]
