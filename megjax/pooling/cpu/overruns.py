"""One pass for all axes, which reads padding from whatever lies beyond a row's ends, and masks it.

Nothing lies beyond the array's own ends. XLA moves such a read back inside, which spoils the first
and last plane, so those two are done again. Small planes count as one, a few at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from megjax.core.cpu import LANES, largest_divisor, materialize, take_runs, view_after
from megjax.core.problem import Problem
from megjax.core.scalars import Value, all_of, clip
from megjax.core.tables import positions
from megjax.pooling.cpu.passes import Goal, swept_by
from megjax.pooling.cpu.reads import Convert, Pass, Step, masked
from megjax.pooling.geometry import Source, Sweep, windows_behind

# With more, unaligned loads cost more than a pass for each axis.
_MAX_STEPS = 12

# Up to this many values, a plane is one run. Its tables then stay in cache.
_WHOLE_PLANE = 2**13

# Smaller planes are joined into runs of up to this length, so that few lanes are left over.
_JOINED_RUN = 512

# With fewer planes, doing two of them again costs too much.
MIN_PLANES = 32


def fits(sweeps: Sequence[Sweep]) -> bool:
    """Whether there are few steps, each a shift by less than a plane."""
    for sweep in sweeps:
        windows = windows_behind(sweep)
        is_shift = windows.regular and (windows is sweep or windows.stride == 1)
        if not is_shift or windows.extent > sweep.size:
            return False
    return math.prod(sweep.reach for sweep in sweeps) <= _MAX_STEPS


def joins_plane(sweeps: Sequence[Sweep], inner: int) -> bool:
    """Whether the inner loop goes along a whole plane, and not along one row."""
    is_small = math.prod(sweep.size for sweep in sweeps) * inner <= _WHOLE_PLANE
    return is_small and all(s.count == s.size and s.tile(1).advance == 1 for s in sweeps)


def planes_joined(sweeps: Sequence[Sweep], planes: int, inner: int) -> int:
    """How many make one run, if the windows carry on from each to the next."""
    first, *others = sweeps
    is_row = not others and first.size == first.count * first.tile(1).advance
    run = math.prod(sweep.count for sweep in sweeps) * inner
    if run % LANES == 0 or not (is_row or joins_plane(sweeps, inner)):
        return 1
    return largest_divisor(planes, min(_JOINED_RUN // run, planes // MIN_PLANES))


def patched(run: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a function of folded arrays that also takes a planner."""

    def adapted(problem: Problem, *operands: jax.Array) -> Any:
        planes, *_, inner = operands[0].shape
        if planes < 3:
            return run(problem, *operands)
        joined = planes_joined(swept_by(problem), planes, inner)

        def ends_of(array: jax.Array) -> jax.Array:
            runs = array.reshape(planes // joined, -1)
            return materialize(runs[:: len(runs) - 1]).reshape(-1, *array.shape[1:])

        def patch(result: jax.Array, ends: jax.Array) -> jax.Array:
            # Flat and apart, or XLA would copy the result to change its layout.
            flat, (first, last) = materialize(result.ravel()), materialize(ends.reshape(2, -1))
            for plane, start in (first, 0), (last, result.size - last.size):
                flat = materialize(lax.dynamic_update_slice_in_dim(flat, plane, start, 0))
            return flat.reshape(result.shape)

        return jax.tree.map(
            patch, run(problem, *operands, _plan), run(problem, *map(ends_of, operands))
        )

    return adapted


def _source(sweep: Sweep, index: Value, tested: Value, step: int) -> Source:
    """`tested` equals `index`. Only an end that some position reads beyond is tested for."""
    stride, (terms,) = sweep.tile(1)
    offset, tap = terms[step]
    cell, is_past = tested * stride + offset, (sweep.count - 1) * stride + offset >= sweep.size
    valid = all_of([offset >= 0 or cell >= 0, not is_past or cell < sweep.size])
    return Source(clip(index * stride + offset, 0, sweep.size - 1), tap, valid)


def _plan(shape: Sequence[int], sweeps: Sequence[Any], _: Any, goal: Goal = "sums") -> list[Pass]:
    inner, stride = shape[-1], sweeps[-1].tile(1).advance
    # The inner loop is one run, along the axes from this one on.
    split = 0 if joins_plane(sweeps, inner) else len(sweeps) - 1
    counts, sizes = [s.count for s in sweeps[split:]], [s.size for s in sweeps[split:]]
    joined = planes_joined(sweeps, shape[0], inner)
    plane, *outer = positions((shape[0] // joined, *(sweep.count for sweep in sweeps[:split])))
    _, *lanes, _ = np.indices((joined, *counts, inner), np.int32).reshape(len(counts) + 2, -1)
    # Comparing a table costs less than widening a constant mask, which XLA would make of it.
    where, tested = [*outer, *lanes], [*outer, *materialize(lanes)]

    def shift_of(numbers: Sequence[int]) -> int:
        shift = 0
        for sweep, number in zip(sweeps[split:], numbers[split:], strict=True):
            shift = shift * sweep.size + sweep.tile(1).terms[0][number][0]
        return shift

    shifts = {n: shift_of(n) for n in itertools.product(*(range(s.reach) for s in sweeps))}
    nearest, farthest = min(shifts.values()), max(shifts.values())
    span = (joined * math.prod(counts) - 1) * stride + 1

    def read(
        row: jax.Array, shift: int, valid: Value, array: jax.Array, fill: Value, convert: Convert
    ) -> jax.Array:
        view = view_after(array.reshape(-1, inner), shift - nearest, farthest - nearest).ravel()
        start = (row[..., 0] * (joined * math.prod(sizes)) + nearest) * inner
        runs = take_runs(view, start, span * inner, start.ndim).reshape(*start.shape, span, inner)
        runs = lax.slice_in_dim(runs, 0, span, stride, start.ndim)
        return masked(valid, runs.reshape(*start.shape, -1), fill, convert)

    # A clamped row is another of the same window, which a maximum may read again.
    unmasked = split if goal != "sums" and all(sweep.dilation == 1 for sweep in sweeps) else 0
    steps = []
    for numbers, shift in shifts.items():
        cells, taps, valid = zip(*map(_source, sweeps, where, tested, numbers), strict=True)
        row = plane
        for sweep, cell in zip(sweeps[:split], cells, strict=False):
            row = row * sweep.size + cell
        tap = int(np.ravel_multi_index(taps, [sweep.taps for sweep in sweeps]))
        reader = functools.partial(read, row, shift, all_of(valid[unmasked:]))
        steps.append(Step(reader, cells, tap, all_of(valid)))
    return [Pass(sweeps, where, steps)]
