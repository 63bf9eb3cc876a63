"""Repeating by a count per element: the primitives and their algorithms."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core import cpu, cpu_loops
from megjax.core.algorithm import Algorithm, float_copies, needs, on_cpu, without_atomics
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, defvjp_linear
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.profiling import random_array
from megjax.core.scalars import sum_dtype
from megjax.core.tables import update_rows


@dataclass(frozen=True)
class Counts:
    function: str
    axis: int
    length: int


def _check(call: Call, operands: Sequence[Spec]) -> Signature:
    options: Counts = call.options
    arguments, axis = Arguments(options.function), options.axis
    x, counts = operands
    arguments.dtype("repeats", counts.dtype, ("int32",))
    if counts.shape != (x.shape[axis],):
        allowed = f"() or ({x.shape[axis]},), one count for each element along axis {axis}"
        raise arguments.shape("repeats", allowed, counts.shape)
    if x.shape[axis] == 0 and options.length:
        raise arguments.invalid("total_repeat_length", "0 when x has no elements", options.length)
    shape = (*x.shape[:axis], options.length, *x.shape[axis + 1 :])
    axes = string.ascii_letters[:axis] + "." + string.ascii_letters[axis + 1 : x.ndim]
    return Signature((Spec(shape, x.dtype),), (axes, "."), (axes,))


def _example(problem: Problem, rng: np.random.Generator) -> list[Any]:
    x, counts = problem.operands
    mean = problem.options.length / counts.shape[-1]
    return [random_array(x, rng), rng.poisson(mean, counts.shape).astype(np.int32)]


def _axis(problem: Problem) -> int:
    return int(problem.batch_rank + problem.options.axis)


def _ends(problem: Problem, counts: jax.Array) -> jax.Array:
    """Where each element's run ends. The last element fills what is left."""
    length = problem.options.length
    counts = jnp.clip(counts, 0, length).astype(jnp.uint32)
    if isinstance(counts.shape[-1], int) and counts.shape[-1] * length < 2**32:
        ends = jnp.minimum(jnp.cumsum(counts, -1), length)
    else:
        ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, length), counts, axis=-1)
    return ends.astype(jnp.int32).at[..., -1].set(length)


def _sources(problem: Problem, ends: jax.Array) -> jax.Array:
    """For each output element, the element that it copies: the number of runs that have ended."""
    marks = jnp.zeros((*ends.shape[:-1], problem.options.length + 1, 1), jnp.int32)
    return jnp.cumsum(update_rows(marks, ends[..., None], jnp.int32(1))[..., :-1, 0], -1)


def _along_axis(problem: Problem, values: jax.Array) -> jax.Array:
    """Shapes `(*batch, n)` to broadcast against x."""
    others = [a for a in range(problem.batch_rank, problem.output.ndim) if a != _axis(problem)]
    return jnp.expand_dims(values, others)


def _take(problem: Problem, x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, _along_axis(problem, index), _axis(problem), mode="clip")


def _repeat(problem: Problem, x: jax.Array, counts: jax.Array) -> jax.Array:
    return _take(problem, x, _sources(problem, _ends(problem, counts)))


def _sum_by_scatter(problem: Problem, cotangent: jax.Array, counts: jax.Array) -> Any:
    sources = _sources(problem, _ends(problem, counts))
    like = jax.ShapeDtypeStruct(problem.results[0].shape, sum_dtype(cotangent.dtype))
    transposed = jax.linear_transpose(lambda x: _take(problem, x, sources), like)
    return transposed(cotangent.astype(like.dtype))


def _sum_by_scan(problem: Problem, cotangent: jax.Array, counts: jax.Array) -> jax.Array:
    """A running sum that restarts with each run, read at the run's end."""

    def join(left: tuple[jax.Array, ...], right: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return right[0], jnp.where(left[0] == right[0], left[1] + right[1], right[1])

    ends = _ends(problem, counts)
    runs = _along_axis(problem, _sources(problem, ends))
    wide = cotangent.astype(sum_dtype(cotangent.dtype))
    _, running = lax.associative_scan(join, (runs, wide), axis=_axis(problem))
    has_copies = _along_axis(problem, jnp.diff(ends, prepend=0) > 0)
    return jnp.where(has_copies, _take(problem, running, jnp.maximum(ends - 1, 0)), 0)


def _sources_in_loop(problem: Problem, counts: jax.Array) -> jax.Array:
    """Each element writes its number a vector at a time. The next overwrites what is too much."""
    length, is_last = problem.options.length, jnp.arange(counts.size) == counts.size - 1
    counts = jnp.where(is_last, length, jnp.clip(counts.ravel(), 0, length))
    counts = cpu.materialize(counts.astype(jnp.uint32))

    def write_run(number: jax.Array, state: Any) -> Any:
        def write_vector(state: Any) -> Any:
            start, sources = state
            vector = cpu.keep_rolled(lax.broadcast(number, [cpu.LANES]), start)
            return start + cpu.LANES, lax.dynamic_update_slice(sources, vector, [start])

        end = jnp.minimum(state[0] + cpu_loops.read(counts, number), length)
        return end, lax.while_loop(lambda state: state[0] < end, write_vector, state)[1]

    state = jnp.uint32(0), cpu.zeros([length + cpu.LANES], jnp.int32)
    sources: jax.Array = lax.fori_loop(jnp.int32(0), jnp.int32(len(counts)), write_run, state)[1]
    return sources[:length]


def _rows(problem: Problem, counts: jax.Array) -> tuple[jax.Array, int]:
    """With x as a table of what lies after the axis: each result's row, and the rows' length."""
    shape, axis = problem.output.shape, _axis(problem)
    starts = jnp.arange(math.prod(shape[:axis]), dtype=jnp.int32)[:, None] * counts.size
    return starts + _sources_in_loop(problem, counts), math.prod(shape[axis + 1 :])


def _repeat_on_cpu(problem: Problem, x: jax.Array, counts: jax.Array) -> jax.Array:
    rows, run = _rows(problem, counts)
    return cpu.reshaped(cpu.keep_rolled(cpu.take(x.reshape(-1, run), rows)), problem.output.shape)


def _sum_on_cpu(problem: Problem, cotangent: jax.Array, counts: jax.Array) -> jax.Array:
    (rows, run), like, wide = _rows(problem, counts), problem.results[0], sum_dtype(cotangent.dtype)
    if cpu.is_ragged(run) and run < cpu.LANES:
        # Adding to such a row twice in succession would stall.
        rows, run = rows[..., None] * run + jnp.arange(run, dtype=jnp.int32), 1
    sums = cpu.scatter(cpu.zeros((like.size // run, run), wide), rows, cotangent.astype(wide))
    return cpu.narrowed(sums, like.dtype).reshape(like.shape)


_IN_LOOPS = (
    on_cpu,
    cpu_loops.compiles_loops,
    needs(
        lambda p: (
            p.operands[1].size == p.operands[1].shape[-1]
            and max(spec.size for spec in p.arrays) < 2**31 - cpu.LANES
        ),
        "needs counts that vmap shares, and under 2**31 values",
    ),
)


def _index_bytes(problem: Problem) -> int:
    return 8 * int(problem.options.length)


repeat_counts_p = Operator(
    "repeat_counts",
    _check,
    [
        # XLA's running sums take several times as long as one compiled loop.
        Algorithm("cpu_counted", _repeat_on_cpu, _IN_LOOPS, workspace=_index_bytes),
        Algorithm("xla", _repeat, workspace=_index_bytes),
    ],
    example=_example,
)
repeat_counts_backward_p = Adjoint(
    "repeat_counts_backward",
    repeat_counts_p,
    [
        Algorithm("cpu_counted", _sum_on_cpu, _IN_LOOPS, workspace=float_copies(of_output=1)),
        Algorithm("xla", _sum_by_scatter, workspace=_index_bytes, reproducible=without_atomics),
        Algorithm("xla_scan", _sum_by_scan, workspace=float_copies(of_output=2)),
    ],
)
defvjp_linear(repeat_counts_p, repeat_counts_backward_p)
