"""Splits a sweep over folded arrays into passes, each a fusion that XLA vectorizes on a CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import numpy as np

from megjax.core.algorithm import float_copies
from megjax.core.cpu import (
    LANES,
    VECTOR_RUN,
    has_scalar_tail,
    is_ragged,
    vector_of,
)
from megjax.core.problem import Problem
from megjax.core.scalars import Value, compute_dtype, is_half, product
from megjax.pooling.cpu import reads
from megjax.pooling.cpu.chunks import Chunks, cut_all
from megjax.pooling.cpu.reads import Pass
from megjax.pooling.folding import inner_size
from megjax.pooling.geometry import Covers, Sweep, Windows, windows_behind
from megjax.pooling.options import area, offset_dtype, overlap, sweeps_of, windows_of

# A pass is unrolled, so a longer one compiles slowly and runs out of registers.
MAX_REACH = 64

# Above this many reads per result, one pass per axis is cheaper than one for all. Windows that
# hardly overlap save no reads that way, and have the higher limit.
_FUSED_STEPS, _SPARSE_STEPS = 9, 40

type Goal = Literal["sums", "maxima", "offsets"]

# Takes the arguments of `plan`.
type Planner = Callable[..., list[Pass]]


def is_global(windows: Sequence[Windows]) -> bool:
    return all(w.taps == w.size and w.count == 1 and not w.padded for w in windows)


def swept(windows: tuple[Windows, ...]) -> tuple[Windows, ...]:
    """A window over the whole input needs no more than one axis."""
    cells = area(windows)
    return (Windows(cells, 1, cells, cells),) if is_global(windows) else windows


def swept_by(problem: Problem) -> Sequence[Sweep]:
    return sweeps_of(problem) if problem.call.like else swept(windows_of(problem))


def shape_of(array: jax.Array, sweeps: Sequence[Any]) -> tuple[int, ...]:
    return (array.shape[0], *(sweep.count for sweep in sweeps), array.shape[-1])


def share(problem: Problem, windows: Sequence[Windows], where: Sequence[Value]) -> Value:
    include = problem.options.count_include_pad
    wide = compute_dtype(problem.output.dtype)
    divisors = (w.divisor(index, include) for w, index in zip(windows, where, strict=True))
    return product(
        1 / (d.astype(wide) if isinstance(d, jax.Array) else np.asarray(d, wide)) for d in divisors
    )


def is_wide(sweeps: Sequence[Sweep], inner: int, dtype: Any) -> bool:
    """Whether a loop along the channels repays working out each pixel's sources."""
    windows = [windows_behind(sweep) for sweep in sweeps]
    is_light = math.prod(sweep.reach for sweep in sweeps) <= _FUSED_STEPS and (
        overlap(windows) <= (4 if all(map(_is_forward, sweeps)) else 1)
    )
    # Narrower values need a longer loop before LLVM vectorizes it.
    if is_light and inner > LANES and dtype.itemsize >= 4:
        return True
    hardly_overlaps = is_light and all(map(_is_forward, sweeps)) and overlap(windows) <= 2
    if hardly_overlaps or all(_is_plain(w) and w.overlap == 1 for w in windows):
        return inner in (LANES // 2, LANES) or inner >= VECTOR_RUN
    is_dense = len(windows) > 1 and overlap(windows) == _FUSED_STEPS
    return inner >= (3 * VECTOR_RUN if is_dense else VECTOR_RUN)


def _as_one_channel(sweeps: Sequence[Sweep], inner: int) -> tuple[Sequence[Sweep], int]:
    """At a stride of 1, a row's channels end to end are one long row under dilated windows."""
    *others, last = sweeps
    is_shift = isinstance(last, Windows) and _is_plain(last) and last.stride == 1
    if not is_shift or inner % VECTOR_RUN == 0 or cut_all([last], inner)[0][0]:
        return sweeps, inner
    lengths = {name: getattr(last, name) * inner for name in ("size", "count", "dilation")}
    return [*others, replace(last, **lengths)], 1


def is_one_pass(sweeps: Sequence[Sweep], inner: int, dtype: Any) -> bool:
    sweeps, inner = _as_one_channel(sweeps, inner)
    return math.prod(sweep.reach for sweep in sweeps) <= _most_steps(sweeps, inner, dtype)


def _most_steps(sweeps: Sequence[Sweep], inner: int, dtype: Any) -> int:
    """Of one pass for all axes. It gets fewer the worse it is vectorized."""
    windows, wide = [windows_behind(sweep) for sweep in sweeps], is_wide(sweeps, inner, dtype)
    if not all(map(_is_plain, sweeps)):
        return _FUSED_STEPS if wide else 0
    sparse = min(3 * math.prod(w.stride for w in windows), _SPARSE_STEPS)
    most = max(sparse, _FUSED_STEPS) if wide or windows[-1].stride <= 4 else _FUSED_STEPS
    if len(sweeps) == 1:
        return most
    if inner == 1 and _joins_rows(sweeps[-1]):
        return 0
    # A pass along an outer axis would be vectorized whatever the rows are like.
    run, is_narrow = inner if inner > 1 else sweeps[-1].count, dtype.itemsize < 4
    is_short = run < VECTOR_RUN and not vector_of(run)
    if is_short and is_narrow:
        return 0 if run > LANES else _FUSED_STEPS - 1
    suffers = inner == 1 or (is_narrow and (inner < LANES or has_scalar_tail(inner)))
    return _FUSED_STEPS if suffers and (is_short or overlap(windows) > 1) else most


def plan(
    shape: Sequence[int], sweeps: Sequence[Sweep], dtype: Any, goal: Goal = "sums"
) -> list[Pass]:
    """The passes, outermost axis first. Each takes the last one's results as they are."""
    sweeps, inner = _as_one_channel(sweeps, shape[-1])
    shape, wide = [shape[0], *(s.size for s in sweeps), inner], is_wide(sweeps, inner, dtype)
    gathered = functools.partial(reads.gathered, repeats=goal != "sums")
    if is_one_pass(sweeps, shape[-1], dtype):
        reader = gathered if wide and not all(map(_is_plain, sweeps)) else reads.sliced
        return [reader(tuple(shape), 1, sweeps)]

    passes, stages = [], cut_all(sweeps, shape[-1])
    shifts = not wide and len(sweeps) > 1 and _can_shift(stages[-1][1])
    for axis, (shortening, sweep) in enumerate(stages, 1):
        for chunks in shortening:
            passes.append(reads.chunked(tuple(shape), axis, chunks))
            shape[axis] = chunks.count
        if shifts and axis == len(sweeps) - 1:
            passes.append(gathered(tuple(shape), axis, [sweep], reads.margin_of(sweeps[-1])))
        elif shifts and axis == len(sweeps):
            passes.append(reads.shifted(tuple(shape), sweep))
        elif axis == len(sweeps) and shape[-1] == 1 and _joins_rows(sweep):
            passes.append(reads.joined(math.prod(shape[:axis]), sweep))
        elif axis == len(sweeps) and not wide and _repays_padding(sweep, inner, dtype, goal):
            passes.append(reads.padded(tuple(shape), sweep))
        elif _is_plain(sweep) or (_is_forward(sweep) and math.prod(shape[axis + 1 :]) < VECTOR_RUN):
            passes.append(reads.sliced(tuple(shape), axis, [sweep]))
        else:
            passes.append(gathered(tuple(shape), axis, [sweep]))
        shape[axis] = sweep.count
    return passes


def stages(problem: Problem) -> list[tuple[list[Chunks], Any]]:
    return cut_all(swept(windows_of(problem)), inner_size(problem))


def _takes_one_pass(problem: Problem) -> bool:
    return is_one_pass(swept_by(problem), inner_size(problem), problem.output.dtype)


def workspace(problem: Problem) -> int:
    """What lies between two passes: the input, after the first."""
    windows, image = windows_of(problem), problem.primals[0]
    if _takes_one_pass(problem):
        # The threshold that the offsets are found by.
        return float_copies(of_output=len(problem.results) - 1)(problem)
    sweeps, inner = swept_by(problem), inner_size(problem)
    shortening, last = cut_all(sweeps, inner)[0]
    first: Any = shortening[0] if shortening else windows_behind(last)
    kept = max(image.size * first.count // first.size, problem.output.size)
    wide = is_wide(sweeps, inner, image.dtype)
    if len(sweeps) == 1 and not shortening and first.padded and not wide:
        # A padded copy.
        kept = image.size
    return int(kept * (max(image.dtype.itemsize, 4) + offset_dtype(windows).itemsize))


def bytes_between(problem: Problem) -> int:
    return 0 if _takes_one_pass(problem) else workspace(problem)


def _is_forward(sweep: Sweep) -> bool:
    return isinstance(sweep, Windows) and sweep.regular


def _is_plain(sweep: Sweep) -> bool:
    return isinstance(sweep, Windows) and sweep.regular and not sweep.padded


def _joins_rows(sweep: Sweep) -> bool:
    """Whether rows are too short to vectorize, but their windows carry on from one to the next."""
    if not isinstance(sweep, Windows) or not _is_plain(sweep):
        return False
    return is_ragged(sweep.count) and sweep.count > 1 and sweep.size == sweep.count * sweep.stride


def _can_shift(sweep: Sweep) -> bool:
    """Whether each step is one shift of all rows laid end to end."""
    windows = windows_behind(sweep)
    if not sweep.regular or _is_plain(sweep):
        return False
    if isinstance(sweep, Covers):
        return windows.stride == 1 and windows.size == windows.count
    return (windows.count - 1) * windows.stride < windows.size


def _repays_padding(sweep: Sweep, inner: int, dtype: Any, goal: Goal) -> bool:
    """Whether a padded copy costs less than a branch or a gather at each step."""
    windows = windows_behind(sweep)
    if not sweep.regular or _is_plain(sweep) or windows.extent > windows.size:
        return False
    if windows.stride == 1 or not _is_forward(sweep):
        return windows.stride == 1
    # LLVM peels off padding at one end, except in a search for offsets. With some at both ends,
    # it vectorizes only sums, and not those of half precision.
    has_both = inner == 1 and windows.before > 0 and windows.overhang > 0
    is_scalar = has_both if is_half(dtype) else inner == 1 and goal == "offsets"
    if is_scalar and windows.size >= reads.COPIED_ROW:
        return True
    return windows.overlap >= (2 if has_both and goal != "sums" else 4)
