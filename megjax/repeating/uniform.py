"""Repeating by one count per axis: the primitives of `repeat` and `tile`, and their algorithms."""

import itertools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, on_cpu
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, defvjp_linear
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.scalars import is_half, sum_dtype, total

_MAX_SLICES = 64

# The fewest values that repay working out where they come from.
_LINE = 256

# The longest loop that LLVM unrolls, if it only copies.
_UNROLLED = 128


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


def _merged(problem: Problem) -> tuple[list[int], list[int]]:
    """`_expanded` in as few axes as can be. XLA would give each a loop of its own."""
    shape, copies = _expanded(problem)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    groups = [list(group) for _, group in itertools.groupby(axes, lambda axis: axis in copies)]
    sizes = [math.prod(shape[axis] for axis in group) for group in groups]
    return sizes, [number for number, group in enumerate(groups) if group[0] in copies]


def _broadcast(x: jax.Array, shape: list[int], copies: list[int]) -> jax.Array:
    kept = [axis for axis in range(len(shape)) if axis not in copies]
    return lax.broadcast_in_dim(x.reshape([shape[axis] for axis in kept]), shape, kept)


def _repeat(problem: Problem, x: jax.Array) -> jax.Array:
    return _broadcast(x, *_expanded(problem)).reshape(problem.output.shape)


def _repeat_rows(problem: Problem, x: jax.Array) -> jax.Array:
    return cpu.keep_rolled(_repeat(problem, x)) if x.ndim else x


def _repeat_on_cpu(problem: Problem, x: jax.Array) -> jax.Array:
    (shape, copies), (count, run) = _merged(problem), _last_copies(problem)
    fills = _fills_few_bytes(problem)
    joins = _joins_last_axes(problem) and not fills
    loops = _in_lines([*shape[:-2], math.prod(shape[-2:])] if joins else shape)
    y = _broadcast(x, shape, copies).reshape(loops)
    if fills or (_rounds_slowly(problem) and run > 1 and not joins):
        # The bits are flipped by zeros that the compiler cannot see.
        y = cpu.bits_of(y)
        y ^= cpu.zeros([count] if fills else [], y.dtype)
    y = cpu.keep_rolled(y) if run > 1 and not joins else y
    # Random keys have no view.
    return cpu.reshaped(y if y.dtype == x.dtype else y.view(x.dtype), problem.output.shape)


def _fills_few_bytes(problem: Problem) -> bool:
    """Whether LLVM would make a scalar `memset` of each element's copies, if it saw them equal."""
    (shape, _), (count, run) = _merged(problem), _last_copies(problem)
    is_byte = problem.output.dtype in (jnp.bool, jnp.uint8, jnp.int8)
    is_long = len(shape) > 1 and shape[-2] >= 2 * cpu.VECTOR_RUN
    return is_byte and is_long and run == 1 and count in (2, 3, 5, 6, 7)


def _in_lines(shape: list[int]) -> list[int]:
    """Merges the outer axes, since threads share out only the first."""
    outer = max([1, *(axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _LINE)])
    return [math.prod(shape[:outer]), *shape[outer:]]


def _last_copies(problem: Problem) -> tuple[int, int]:
    """The innermost count, and the run of adjacent elements that each of its copies moves."""
    shape, copies = _merged(problem)
    if not copies:
        return 1, math.prod(shape)
    return shape[copies[-1]], math.prod(shape[copies[-1] + 1 :])


def _joins_last_axes(problem: Problem) -> bool:
    """One loop along both divides, which costs little as a shift, or if it is unrolled."""
    (count, run), itemsize = _last_copies(problem), problem.output.dtype.itemsize
    if run == 1:
        shape, _ = _merged(problem)
        is_short = len(shape) > 2 and cpu.is_ragged(shape[-2]) and shape[-2] * count <= _UNROLLED
        return is_short or (count.bit_count() == 1 and (itemsize == 1 or count >= cpu.LANES))
    is_ragged = cpu.is_between_vectors(run) and (itemsize < 4 or cpu.is_ragged(run))
    return count * run <= _UNROLLED and (run < cpu.LANES // 2 or is_ragged)


def _suits_rows(problem: Problem) -> bool:
    """Whether loops in the result's own shape copy rows about as fast as any others."""
    (_, run), row = _last_copies(problem), cpu.long_axes(problem.output)[-1]
    is_repeated = run == row >= cpu.VECTOR_RUN and not problem.options.whole
    is_long = is_repeated or run >= row >= _UNROLLED
    return is_long and not (_rounds_slowly(problem) or cpu.needs_sharing_out(problem.output))


def _rounds_slowly(problem: Problem) -> bool:
    """Whether LLVM would call a function to round each value that a select moves."""
    return jax.__version_info__ < (0, 12) and problem.output.dtype == jnp.bfloat16


def _shifts_along_rows(problem: Problem) -> bool:
    """Whether a loop along the result's rows finds each source by a shift, at little cost."""
    (count, run), (_, copies) = _last_copies(problem), _merged(problem)
    is_shift = run == 1 and count.bit_count() == 1 and not problem.options.whole
    row = cpu.long_axes(problem.output)[-1]
    # A short row becomes scalar code, but so do ragged lines that are repeated by a broadcast.
    is_long = row >= _UNROLLED // 2 or (len(copies) > 1 and cpu.is_ragged(row // count))
    return is_shift and is_long and (problem.output.dtype.itemsize >= 4 or count >= cpu.LANES)


def _suits_broadcast(problem: Problem) -> bool:
    """The general form can be fused, and its loop across the copies often vectorizes well enough.

    It also copies a run of about half a vector better, and in jax 0.11 any ragged one.
    """
    count, run = _last_copies(problem)
    if _shifts_along_rows(problem) and not cpu.needs_sharing_out(problem.output):
        return False
    if count % (cpu.LANES // 2) == 0 and 1 < run <= cpu.LANES and not problem.options.whole:
        return False
    shortest = cpu.LANES // 2 + (problem.output.dtype.itemsize >= 4)
    longest = cpu.VECTOR_RUN if jax.__version_info__ < (0, 12) else cpu.LANES
    return run == cpu.LANES or run not in range(shortest, longest)


def _sum(problem: Problem, cotangent: jax.Array) -> jax.Array:
    shape, copies = _expanded(problem)
    return cotangent.reshape(shape).astype(sum_dtype(cotangent.dtype)).sum(copies)


def _sum_slices(problem: Problem, cotangent: jax.Array) -> jax.Array:
    shape, copies = _expanded(problem)
    expanded, wide = cotangent.reshape(shape), sum_dtype(cotangent.dtype)
    # Of too many slices for one pass, the outermost axes take a pass each.
    while math.prod(shape[axis] for axis in copies) > _MAX_SLICES:
        count = shape.pop(copies[0])
        rows = expanded.reshape(math.prod(shape[: copies[0]]), count, -1)
        expanded = cpu.materialize(cpu.sum_slices(rows, 1)).reshape(shape)
        copies = [axis - 1 for axis in copies[1:]]

    def copy(which: tuple[int, ...]) -> jax.Array:
        chosen = dict(zip(copies, which, strict=True))
        index = tuple(chosen.get(axis, slice(None)) for axis in range(len(shape)))
        return expanded[index].astype(wide)

    sums = total(map(copy, itertools.product(*(range(shape[a]) for a in copies))))
    # AVX2 cannot mask the lanes of a narrow load, so such a row is better unrolled.
    if sums.ndim and not (is_half(cotangent.dtype) and cpu.is_between_vectors(sums.shape[-1])):
        sums = cpu.keep_rolled(sums)
    sums = cpu.narrowed(sums, cotangent.dtype)
    return cpu.materialize(sums) if cpu.needs_sharing_out(sums) else sums


repeat_p = Operator(
    "repeat",
    _check,
    [
        # Fused into what follows, such as a sum with a skip connection, it is never written out.
        Algorithm("cpu_fused", _repeat_rows, (on_cpu,), suits=_suits_rows, fusible=True),
        # Kept apart from the reshape, a broadcast runs in loops of our choice, with few divisions.
        Algorithm("cpu_broadcast", _repeat_on_cpu, (on_cpu,), suits=_suits_broadcast),
        Algorithm("xla", _repeat),
    ],
)
repeat_backward_p = Adjoint(
    "repeat_backward",
    repeat_p,
    [
        # One vectorized pass, where XLA's reduction over short axes is many times slower.
        Algorithm("cpu_slices", _sum_slices, (on_cpu,), fusible=True),
        Algorithm("xla", _sum),
    ],
)
defvjp_linear(repeat_p, repeat_backward_p)
