"""Pooling's primitives: layout checks, algorithm lists and derivatives."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from megjax.core.algorithm import Algorithm, float_copies, without_atomics
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, defvjp, defvjp_linear
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.profiling import random_array
from megjax.pooling import cpu, gpu, reductions, xla
from megjax.pooling.options import Pooling, offset_dtype, overlap, windows_of


def _check(call: Call, operands: Sequence[Spec]) -> Signature:
    pooling: Pooling = call.options
    x, layout = operands[0], pooling.layout
    layout.check_image(Arguments(pooling.function), "x", x)
    counts = tuple(w.count for w in pooling.windows(x.shape))
    return Signature(
        (Spec(layout.resized(x.shape, counts), x.dtype),), (layout.labels,), (layout.labels,)
    )


def _check_with_offsets(call: Call, operands: Sequence[Spec]) -> Signature:
    (y,), axes, _ = _check(call, operands)
    offsets = Spec(y.shape, offset_dtype(call.options.windows(operands[0].shape)))
    return Signature((y, offsets), axes, axes * 2)


def _check_select(call: Call, operands: Sequence[Spec]) -> Signature:
    (y, offsets), axes, _ = _check_with_offsets(call, operands)
    if operands[1] != offsets:
        raise Arguments(call.options.function).invalid(
            "the saved offsets", repr(offsets), operands[1]
        )
    return Signature((y,), axes * 2, axes)


def _example_offsets(problem: Problem, rng: np.random.Generator) -> list[Any]:
    x = random_array(problem.operands[0], rng)
    spec = problem.operands[1]
    offsets = xla.max_pool_with_offsets(problem, jnp.asarray(x))[1]
    return [x, np.resize(offsets, spec.shape).astype(spec.dtype)]


def _is_disjoint(problem: Problem) -> bool:
    return overlap(windows_of(problem)) == 1


def _overlaps_a_lot(problem: Problem) -> bool:
    return overlap(windows_of(problem)) > xla.UNROLLED_STEPS


def _scratch_unless_fused(problem: Problem) -> int:
    windows = windows_of(problem)
    fused = math.prod(w.taps for w in windows) <= xla.UNROLLED_STEPS
    return 0 if fused else float_copies(of_input=1, of_output=1)(problem)


def _general(run: Any, **properties: Any) -> Algorithm:
    return Algorithm("xla", run, workspace=_scratch_unless_fused, **properties)


max_pool_p = Operator(
    "max_pool", _check, [*gpu.kernels(reductions.Max), *cpu.MAX, _general(xla.max_pool)]
)
max_pool_with_offsets_p = Operator(
    "max_pool_with_offsets",
    _check_with_offsets,
    [
        *gpu.kernels(reductions.MaxWithOffsets),
        *cpu.MAX_WITH_OFFSETS,
        _general(xla.max_pool_with_offsets),
    ],
)
# Max pooling with its winners fixed, which is linear: the forward-mode derivative.
max_pool_select_p = Operator(
    "max_pool_select",
    _check_select,
    [Algorithm("xla", xla.max_pool_select, workspace=float_copies(of_output=1))],
    example=_example_offsets,
)
max_pool_backward_p = Adjoint(
    "max_pool_backward",
    max_pool_select_p,
    [
        *gpu.kernels(reductions.MaxBackward),
        *cpu.MAX_BACKWARD,
        # Its time does not grow with the window, as the gather's does.
        Algorithm(
            "xla_scatter",
            xla.max_pool_backward_scatter,
            suits=_overlaps_a_lot,
            workspace=float_copies(of_input=1, of_output=2),
            reproducible=lambda problem: without_atomics(problem) or _is_disjoint(problem),
        ),
        _general(xla.max_pool_backward),
    ],
)


def _max_forward(call: Call, x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    y, offsets = max_pool_with_offsets_p(call, x)
    return [y], offsets


def _max_with_offsets_forward(call: Call, x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    y, offsets = max_pool_with_offsets_p(call, x)
    return [y, offsets], offsets


def _max_backward(
    call: Call, specs: Sequence[Spec], offsets: jax.Array, cotangent: jax.Array
) -> Any:
    return max_pool_backward_p(call, cotangent, offsets, like=specs)


defvjp(max_pool_p, _max_backward, _max_forward)
defvjp(max_pool_with_offsets_p, _max_backward, _max_with_offsets_forward)

avg_pool_p = Operator(
    "avg_pool",
    _check,
    [
        *gpu.kernels(reductions.Average),
        *cpu.AVERAGE,
        _general(xla.avg_pool, needs_x64=xla.overflows_int32),
    ],
)
avg_pool_backward_p = Adjoint(
    "avg_pool_backward",
    avg_pool_p,
    [
        *gpu.kernels(reductions.AverageBackward),
        *cpu.AVERAGE_BACKWARD,
        _general(xla.avg_pool_backward),
    ],
)
defvjp_linear(avg_pool_p, avg_pool_backward_p)
