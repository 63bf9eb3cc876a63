"""The forward passes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from megjax.core.cpu import (
    has_scalar_tail,
    in_pairs,
    is_between_vectors,
    is_ragged,
    keep_rolled,
    materialize,
    narrowed,
    reaches,
    together,
    vectorized,
)
from megjax.core.prefetch import ahead_of_windows
from megjax.core.problem import Problem
from megjax.core.scalars import compute_dtype, is_half, lowest, select, total
from megjax.core.tables import positions
from megjax.pooling.cpu import halves, passes
from megjax.pooling.cpu.chunks import Chunks
from megjax.pooling.cpu.passes import Goal, Planner, shape_of, share
from megjax.pooling.cpu.reads import Pass, widen
from megjax.pooling.options import area, offset_dtype, windows_of
from megjax.pooling.reductions import Average
from megjax.pooling.xla import reduction_of

# The bits of the largest float32, and the largest int16.
_TOP_SCORE: Any = np.int32(0x7F7FFFFF)
_TOP_SHORT_SCORE: Any = np.int16(0x7FFF)

# Up to this area, a float32 average of 8-bit values is close enough to be rounded exactly.
_ROUNDED_AREA = 256

# Each step reads twice. With many more, XLA stops fusing and writes every read to memory.
_STEPS_TOGETHER = 16


def _greatest(values: Sequence[jax.Array]) -> jax.Array:
    """Ignores NaN, in one instruction a value where `maximum` takes five."""
    return functools.reduce(lambda best, value: jnp.where(value > best, value, best), values)


def _pass_maximum(one: Pass, x: jax.Array) -> jax.Array:
    fill = None if one.clamps else lowest(x.dtype).item()
    if is_half(x.dtype):
        bits = [step.read(x, fill, halves.bits) for step in one.steps]
        return keep_rolled(halves.greatest(bits, x.dtype)).view(x.dtype)
    values = [step.read(x, fill) for step in one.steps]
    if one.branches or jnp.issubdtype(x.dtype, jnp.integer):
        return keep_rolled(functools.reduce(jnp.maximum, values))
    has_nan = functools.reduce(jnp.logical_or, (value != value for value in values))
    return keep_rolled(jnp.where(has_nan, jnp.nan, _greatest(values)))


def _passes(problem: Problem, x: jax.Array, plan: Planner, goal: Goal) -> list[Pass]:
    windows = passes.swept(windows_of(problem))
    return plan((x.shape[0], *(w.size for w in windows), x.shape[-1]), windows, x.dtype, goal)


def _reading_ahead(problem: Problem, x: jax.Array, first: Pass, result: jax.Array) -> jax.Array:
    """Gives back the result of the `first` pass, the one that may have to wait for memory."""
    windows = enumerate(windows_of(problem)[: len(first.sweeps)], 1)
    axes = [axis for axis, w in windows if w.taps > 1 and w.overlap <= 2 and w.size > 1.5 * w.count]
    return ahead_of_windows(result, x, axes)


def maximum(problem: Problem, x: jax.Array, plan: Planner = passes.plan) -> jax.Array:
    first, *others = _passes(problem, x, plan, "maxima")
    y = materialize(_reading_ahead(problem, x, first, _pass_maximum(first, x)))
    y = functools.reduce(lambda y, one: materialize(_pass_maximum(one, y)), others, y)
    return y.reshape(shape_of(x, windows_of(problem)))


def _run_of(result: jax.Array) -> int:
    return result.shape[-1] if result.shape[-1] > 1 else result.shape[-2]


def _is_apart(one: Pass, best: jax.Array) -> bool:
    """Whether a maximum is stored before its offsets are found, and not along with them.

    Together, half precision costs a copy, and the bytes of offsets make a short row scalar.
    """
    is_short = is_between_vectors(_run_of(best))
    return is_half(best.dtype) or is_short or len(one.steps) > _STEPS_TOGETHER


class _Scoring(NamedTuple):
    """How sources are compared with their maximum, and how their scores are with each other."""

    is_best: Callable[[jax.Array], jax.Array]
    convert: Callable[[jax.Array], jax.Array]
    top: Any
    kind: Any
    greatest: Callable[[Sequence[jax.Array]], jax.Array]


def _scoring(one: Pass, best: jax.Array, none: int, is_apart: bool) -> _Scoring:
    run = _run_of(best)
    if is_half(best.dtype) and none < 2**14 and not (one.branches or has_scalar_tail(run)):
        greatest = functools.partial(in_pairs, jnp.maximum)
        return _Scoring(halves.equals(best), halves.bits, _TOP_SHORT_SCORE, jnp.int16, greatest)
    # In scalar code, working out the threshold would take unpredictable branches.
    is_scalar = (one.branches or is_ragged(run)) and is_apart
    settle = materialize if is_scalar else lambda bound: bound
    # Scores are compared as floats, whose maximum never becomes a branch.
    return _Scoring(reaches(widen(best), settle), widen, _TOP_SCORE, jnp.float32, _greatest)


def _first_best(
    one: Pass, x: jax.Array, scoring: _Scoring, offsets: jax.Array | None, none: int
) -> jax.Array:
    """The smallest offset of a source equal to the maximum, given the offsets of earlier passes.

    Offsets count down from a top score, and the best source with the highest score wins.
    """
    is_best, convert, top, kind, greatest = scoring
    # LLVM would narrow known integers to bytes, and then repack each test to match.
    unknown_top, scores = materialize(jnp.asarray(top)), []
    # With the maximum's own fill, its padded copy serves again.
    fill = lowest(x.dtype).item() if one.copies else None
    for step in one.steps:
        score = unknown_top - jnp.asarray(select(step.valid, step.tap, none), top.dtype)
        if offsets is not None:
            score -= step.read(offsets).astype(top.dtype) * math.prod(w.taps for w in one.sweeps)
        scores.append(jnp.where(is_best(step.read(x, fill, convert)), score.view(kind), 0))
    if isinstance(one.sweeps[0], Chunks):
        # A chunk's maximum may be a cell that it only repeats, and its offset must still fit.
        scores.append(jnp.broadcast_to((unknown_top - none).view(kind), scores[0].shape))
    return top - greatest(scores).view(top.dtype)


def maximum_with_offsets(
    problem: Problem, x: jax.Array, plan: Planner = passes.plan
) -> list[jax.Array]:
    """Each pass finds its maximum, then where that came from."""
    windows = windows_of(problem)
    # Equality is safe only between values that are in memory, and so are not computed twice.
    y, offsets, none = materialize(x.ravel()), None, area(windows)
    for one in _passes(problem, x, plan, "offsets"):
        best = _pass_maximum(one, y)
        best = _reading_ahead(problem, y.reshape(x.shape), one, best) if offsets is None else best
        if is_apart := _is_apart(one, best):
            # A barrier also keeps the two fusions from sharing their reads.
            y, best = materialize((y, best))
        first = _first_best(one, y, _scoring(one, best, none, is_apart), offsets, none)
        first = keep_rolled(first.astype(offset_dtype(windows)))
        y, offsets = (best, materialize(first)) if is_apart else together((best, first))
    assert offsets is not None
    return [result.reshape(shape_of(x, windows)) for result in (y, offsets)]


def average(problem: Problem, x: jax.Array, plan: Planner = passes.plan) -> jax.Array:
    windows, reduction, y = windows_of(problem), reduction_of(Average, problem), x
    is_integer, shape = jnp.issubdtype(x.dtype, jnp.integer), shape_of(x, windows)
    divides_last = is_integer and area(windows) > _ROUNDED_AREA
    wide = reduction.wide if divides_last else compute_dtype(x.dtype)
    for number, one in enumerate(_passes(problem, x, plan, "sums")):
        y = vectorized(y) if number else y
        y = total(step.read(y, 0).astype(wide) for step in one.steps)
        # Sums along channels are light enough for a processor to run ahead by itself.
        y = y if number or x.shape[-1] > 1 else _reading_ahead(problem, x, one, y)
        y = y if divides_last else y * share(problem, one.sweeps, one.positions)
    if divides_last:
        ((y,),) = reduction.finish([vectorized(y).reshape(shape)], positions(shape[1:-1]))
    elif is_integer:
        # An average that is not a tie is at least 1 / (2 * area) from one.
        y += jnp.where(y < 0, -1, 1) * (0.25 / area(windows))
    return materialize(narrowed(keep_rolled(y), x.dtype)).reshape(shape)


def global_average(problem: Problem, x: jax.Array) -> jax.Array:
    windows = windows_of(problem)
    sums = x.reshape(x.shape[0], -1, x.shape[-1]).squeeze([2] * (x.shape[-1] == 1)).sum(1)
    return (sums * (1 / area(windows))).reshape(shape_of(x, windows))
