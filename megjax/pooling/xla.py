"""The general pooling algorithms. They reshape no batch axis, so XLA can partition them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.algorithm import needs
from megjax.core.problem import Problem
from megjax.core.scalars import Value, all_of, beats, lowest, quotient
from megjax.core.tables import take_rows, update_rows
from megjax.pooling import reductions
from megjax.pooling.geometry import Covers, Sweep, Windows
from megjax.pooling.options import area, spatial_axes, windows_of

# Up to this many steps become one fusion. More would compile slowly, and run as a loop.
UNROLLED_STEPS = 16


def overflows_int32(problem: Problem) -> bool:
    return reductions.overflows_int32(windows_of(problem), problem.operands[0].dtype)


# A rule for the specialised algorithms. The general ones sum in 64 bits where it fails.
sums_fit = needs(lambda p: not overflows_int32(p), "the window is too large for 32-bit sums")


def reduction_of(kind: type[reductions.Reduction], problem: Problem) -> reductions.Reduction:
    return kind(windows_of(problem), problem.operands[0].dtype, problem.options.count_include_pad)


def along(axis: int, ndim: int, size: int) -> jax.Array:
    """The indices of an axis, shaped to broadcast against an array."""
    shape = [size if other == axis else 1 for other in range(ndim)]
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def output_positions(problem: Problem) -> list[jax.Array]:
    shape = problem.output.shape
    return [along(axis, len(shape), shape[axis]) for axis in spatial_axes(problem)]


def sweep(
    reduction: reductions.Reduction,
    arrays: Sequence[jax.Array],
    axes: Sequence[int],
    sweeps: Sequence[Sweep],
) -> list[jax.Array]:
    """Runs a reduction with one gather of the arrays for each step."""
    shape = list(jnp.broadcast_shapes(*(array.shape for array in arrays)))
    for axis, rule in zip(axes, sweeps, strict=True):
        shape[axis] = rule.count
    position = [along(axis, len(shape), shape[axis]) for axis in axes]

    def step(number: Value, state: Any) -> Any:
        inputs, sources, tap = list(arrays), [], 0
        period = math.prod(rule.reach for rule in sweeps)
        for axis, rule, index in zip(axes, sweeps, position, strict=True):
            period //= rule.reach
            own_step = quotient(number, period)
            number = number - own_step * period
            source = rule.source(index, own_step)
            cells = source.position.ravel()
            inputs = [jnp.take(array, cells, axis, mode="clip") for array in inputs]
            sources.append(source)
            tap = tap * rule.taps + source.tap
        valid = all_of(source.valid for source in sources)
        loaded = reduction.load([[array] for array in inputs], [s.position for s in sources], valid)
        return reduction.step(state, loaded, tap)

    state = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), reduction.start(position, 1))
    steps = math.prod(rule.reach for rule in sweeps)
    if steps <= UNROLLED_STEPS:
        for number in range(steps):
            state = step(number, state)
    else:
        state = lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, state)
    return [lanes[0] for lanes in reduction.finish(state, position)]


def _reduce_window(
    operand: Any, init: Any, combine: Any, axes: Sequence[int], windows: Sequence[Windows]
) -> Any:
    by_axis = dict(zip(axes, windows, strict=True))
    every = [
        by_axis.get(axis, Windows(1, 1, 1)) for axis in range(jax.tree.leaves(operand)[0].ndim)
    ]
    return lax.reduce_window(
        operand,
        init,
        combine,
        [w.taps for w in every],
        [w.stride for w in every],
        [(w.before, max(w.overhang, 0)) for w in every],
        window_dilation=[w.dilation for w in every],
    )


def _axis_groups(problem: Problem) -> list[tuple[Sequence[int], Sequence[Windows]]]:
    """Those that are reduced together. One axis at a time, a large window takes far fewer reads."""
    windows, axes = windows_of(problem), spatial_axes(problem)
    if area(windows) <= UNROLLED_STEPS and all(w.regular for w in windows):
        return [(axes, windows)]
    return [([axis], [w]) for axis, w in zip(axes, windows, strict=True)]


def _keeping_nan(problem: Problem, maximum: Callable[[jax.Array], Any], x: jax.Array) -> Any:
    """Before jax 0.12.1, XLA's CPU back end may skip NaN when it reduces a large array."""
    is_affected = jax.__version_info__ < (0, 12, 1) and problem.target.platform == "cpu"
    if not is_affected or jnp.issubdtype(x.dtype, jnp.integer):
        return maximum(x)
    return jnp.where(maximum(jnp.isnan(x).astype(x.dtype)) > 0, jnp.nan, maximum(x))


def max_pool(problem: Problem, x: jax.Array) -> Any:
    def maximum(x: jax.Array) -> jax.Array:
        for axes, windows in groups:
            x = _reduce_window(x, lowest(x.dtype), lax.max, axes, windows)
        return x

    windows = windows_of(problem)
    # XLA makes a plain reduction of a single window, which is fastest as one long one.
    is_single = all(w.count == 1 for w in windows)
    groups = [(spatial_axes(problem), windows)] if is_single else _axis_groups(problem)
    if all(w.regular for w in windows):
        return _keeping_nan(problem, maximum, x)
    return sweep(reduction_of(reductions.Max, problem), [x], spatial_axes(problem), windows)


def max_pool_with_offsets(problem: Problem, x: jax.Array) -> Any:
    windows, axes = windows_of(problem), spatial_axes(problem)
    if area(windows) <= UNROLLED_STEPS or not all(w.regular for w in windows):
        # The value and the offset may be computed apart, and must see the same bits.
        x = lax.optimization_barrier(x)
        return sweep(reduction_of(reductions.MaxWithOffsets, problem), [x], axes, windows)

    def earlier_maximum(
        a: tuple[jax.Array, ...], b: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, ...]:
        b_wins = jnp.where(a[1] < b[1], beats(b[0], a[0]), ~beats(a[0], b[0]))
        return tuple(jnp.where(b_wins, new, old) for old, new in zip(a, b, strict=True))

    # Last axis first, which finds the first maximum in row-major order. Ties go by index.
    nothing = (lowest(x.dtype), jnp.int32(2**31 - 1), jnp.int32(0))
    offsets, period = jnp.zeros(x.shape, jnp.int32), 1
    for axis, w in reversed(list(zip(axes, windows, strict=True))):
        cells = jnp.broadcast_to(along(axis, x.ndim, w.size), x.shape)
        x, cell, offsets = _reduce_window(
            (x, cells, offsets), nothing, earlier_maximum, [axis], [w]
        )
        offsets += quotient(cell - w.start(along(axis, x.ndim, w.count)), w.dilation) * period
        period *= w.taps
    return x, offsets


def avg_pool(problem: Problem, x: jax.Array) -> Any:
    average = reduction_of(reductions.Average, problem)
    total, zero = x.astype(average.wide), jnp.dtype(average.wide).type(0)
    for axes, windows in _axis_groups(problem):
        if windows[0].regular:
            total = _reduce_window(total, zero, lax.add, axes, windows)
        else:
            (total,) = sweep(reductions.Reduction(average.windows, x.dtype), [total], axes, windows)
    return average.finish([total], output_positions(problem))


def avg_pool_backward(problem: Problem, cotangent: jax.Array) -> Any:
    windows, axes = windows_of(problem), spatial_axes(problem)
    backward = reduction_of(reductions.AverageBackward, problem)
    if math.prod(w.overlap for w in windows) <= UNROLLED_STEPS:
        return sweep(backward, [cotangent], axes, [Covers(w) for w in windows])
    (total,) = backward.load([[cotangent]], output_positions(problem), True)
    for axis, w in zip(axes, windows, strict=True):
        (total,) = sweep(reductions.Reduction(windows, total.dtype), [total], [axis], [Covers(w)])
    return total


def max_pool_backward(problem: Problem, cotangent: jax.Array, offsets: jax.Array) -> Any:
    covers = [Covers(w) for w in windows_of(problem)]
    backward = reduction_of(reductions.MaxBackward, problem)
    return sweep(backward, [cotangent, offsets], spatial_axes(problem), covers)


def as_planes(problem: Problem, array: jax.Array) -> jax.Array:
    """`(*other axes, cells, 1)`: a table for each plane."""
    axes = spatial_axes(problem)
    moved = jnp.moveaxis(array, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]), 1)


def from_planes(problem: Problem, planes: jax.Array) -> jax.Array:
    axes = spatial_axes(problem)
    sizes = [problem.results[0].shape[axis] for axis in axes]
    return jnp.moveaxis(planes.reshape(*planes.shape[:-2], *sizes), range(-len(axes), 0), axes)


def _winners(problem: Problem, offsets: jax.Array) -> jax.Array:
    index = reductions.plane_index(windows_of(problem), output_positions(problem), offsets)
    return as_planes(problem, index)


def max_pool_select(problem: Problem, x: jax.Array, offsets: jax.Array) -> jax.Array:
    return from_planes(problem, take_rows(as_planes(problem, x), _winners(problem, offsets)))


def max_pool_backward_scatter(problem: Problem, cotangent: jax.Array, offsets: jax.Array) -> Any:
    wide = reduction_of(reductions.MaxBackward, problem).wide
    zeros = as_planes(problem, jnp.zeros(problem.results[0].shape, wide))
    total = update_rows(zeros, _winners(problem, offsets), as_planes(problem, cotangent))
    return from_planes(problem, total)
