"""Repeating by one count per axis: the primitives of `repeat` and `tile`, and their algorithms."""

import itertools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, needs, on_cpu
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, defvjp_linear
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.scalars import total

_MAX_SLICES = 64
_LONG_RUN = 128


@dataclass(frozen=True)
class Uniform:
    """With `whole`, each axis is repeated as a whole, and otherwise element by element."""

    function: str
    times: tuple[int, ...]
    whole: bool


def _check(call: Call, operands: Sequence[Spec]) -> Signature:
    uniform: Uniform = call.options
    (x,) = operands
    if len(uniform.times) != x.ndim:
        allowed = f"one count for each of the {x.ndim} axes of x, which has shape {x.shape}"
        raise Arguments(uniform.function).invalid("times", allowed, uniform.times)
    shape = tuple(size * count for size, count in zip(x.shape, uniform.times, strict=True))
    # Repeated elements stay on their device, but a tile's copies do not.
    axes = "".join(
        "." if uniform.whole and count != 1 else letter
        for letter, count in zip(string.ascii_letters, uniform.times, strict=False)
    )
    return Signature((Spec(shape, x.dtype),), (axes,), (axes,))


def _expanded(problem: Problem) -> tuple[list[int], list[int]]:
    """The output's shape with each count as an axis of its own, and those axes."""
    uniform: Uniform = problem.options
    times = (1,) * problem.batch_rank + uniform.times
    shape: list[int] = []
    copies = []
    for size, count in zip(problem.primals[0].shape, times, strict=True):
        if count == 1:
            shape.append(size)
        else:
            copies.append(len(shape) + (not uniform.whole))
            shape += (count, size) if uniform.whole else (size, count)
    return shape, copies


def _broadcast(problem: Problem, x: jax.Array) -> jax.Array:
    shape, copies = _expanded(problem)
    return lax.broadcast_in_dim(x, shape, [a for a in range(len(shape)) if a not in copies])


def _repeat(problem: Problem, x: jax.Array) -> jax.Array:
    return _broadcast(problem, x).reshape(problem.output.shape)


def _repeat_on_cpu(problem: Problem, x: jax.Array) -> jax.Array:
    return cpu.reshaped(_along_runs(problem, _broadcast(problem, x)), problem.output.shape)


def _along_runs(problem: Problem, array: jax.Array) -> jax.Array:
    """Vectorizes the loop over adjacent elements, where they are copied together."""
    return cpu.keep_rolled(array) if _run(problem)[1] > 1 else array


def _suits_broadcast(problem: Problem) -> bool:
    run = _run(problem)[1]
    if run > 1:
        return cpu.is_vector_row(run)
    # The general form divides, which for a power of two is only a shift.
    count = _expanded(problem)[0][-1] if problem.output.ndim else 1
    return count.bit_count() > 1 or (count <= 4 and problem.output.dtype.itemsize > 1)


def _run(problem: Problem) -> tuple[int, int]:
    """The last axis that is repeated, and how many adjacent elements each copy then moves."""
    uniform: Uniform = problem.options
    last = max((a for a, count in enumerate(uniform.times) if count != 1), default=0)
    stop = problem.batch_rank + last + (not uniform.whole)
    return stop, math.prod(problem.operands[0].shape[stop:])


def _copy_rows(problem: Problem, x: jax.Array) -> jax.Array:
    stop, run = _run(problem)
    shape, copies = _expanded(problem)
    shape = shape[: len(shape) - (x.ndim - stop)]
    rows = jnp.arange(x.size // run, dtype=jnp.int32).reshape(x.shape[:stop])
    rows = lax.broadcast_in_dim(
        rows, shape, [axis for axis in range(len(shape)) if axis not in copies]
    )
    return cpu.reshaped(cpu.take(x.reshape(-1, run), rows.squeeze()), problem.output.shape)


def sum_dtype(dtype: Any) -> Any:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return jnp.float32 if is_narrow else dtype


def _sum(problem: Problem, cotangent: jax.Array) -> jax.Array:
    shape, copies = _expanded(problem)
    return cotangent.reshape(shape).astype(sum_dtype(cotangent.dtype)).sum(copies)


def _sum_slices(problem: Problem, cotangent: jax.Array) -> jax.Array:
    shape, copies = _expanded(problem)
    expanded = cotangent.reshape(shape)

    def copy(which: tuple[int, ...]) -> jax.Array:
        chosen = dict(zip(copies, which, strict=True))
        index = tuple(chosen.get(axis, slice(None)) for axis in range(len(shape)))
        return expanded[index].astype(sum_dtype(cotangent.dtype))

    sums = total(map(copy, itertools.product(*(range(shape[a]) for a in copies))))
    return _along_runs(problem, sums)


repeat_p = Operator(
    "repeat",
    _check,
    [
        # XLA's broadcast of long rows stores at half the speed of a gather of them.
        Algorithm("cpu_rows", _copy_rows, (on_cpu,), suits=lambda p: _run(p)[1] >= _LONG_RUN),
        # Kept apart from the reshape, a broadcast of single elements needs no division.
        Algorithm("cpu_broadcast", _repeat_on_cpu, (on_cpu,), suits=_suits_broadcast),
        Algorithm("xla", _repeat),
    ],
)
repeat_backward_p = Adjoint(
    "repeat_backward",
    repeat_p,
    [
        # One vectorized pass, where XLA's reduction over short axes is many times slower.
        Algorithm(
            "cpu_slices",
            _sum_slices,
            (
                on_cpu,
                needs(
                    lambda problem: math.prod(problem.options.times) <= _MAX_SLICES,
                    f"needs at most {_MAX_SLICES} copies of each element",
                ),
            ),
        ),
        Algorithm("xla", _sum),
    ],
)
defvjp_linear(repeat_p, repeat_backward_p)
