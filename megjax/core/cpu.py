"""Idioms that XLA's CPU back end compiles well."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core.layouts import Layout
from megjax.core.problem import Spec
from megjax.core.scalars import Value, round_half_even, sum_dtype, total

# From this many adjacent values on, LLVM vectorizes a loop along them, whatever their number.
VECTOR_RUN = 16

# The most that LLVM lets a loop grow to when it unrolls it completely.
_UNROLLED_INSTRUCTIONS = 300

# glibc maps a larger buffer afresh for each call, and its page faults outweigh the arithmetic.
FRESH_PAGES_BYTES = 2**25

# Up to this size, an array and its transpose stay in cache, and transposing is cheap.
TRANSPOSED_BYTES = 2**23

# Lines are what threads share out.
_MIN_LINES, _LONG_LINE = 8, 2**13

# XLA may leave a loop on one thread, rather than split an outermost axis of these sizes unevenly.
_UNSHARED = (3, 5, 7)

# Of float32 in one vector.
LANES = 8

# Brings an array with one value a pixel to the shape of a fusion's loop.
type Expand = Callable[[jax.Array], jax.Array]


def materialize[Arrays](arrays: Arrays) -> Arrays:
    """Ends a fusion: each array is computed once, into memory, in loops of its own shape."""
    stored = lax.optimization_barrier(jax.tree.map(_shared_out, arrays))
    restored: Arrays = jax.tree.map(lambda a, like: a.reshape(jnp.shape(like)), stored, arrays)
    return restored


def together[Arrays](arrays: Arrays) -> Arrays:
    """Like `materialize`, but in one fusion, for arrays of one shape that share their work.

    Only a reduction can have several results. This one merges two copies, which LLVM sees through.
    """
    leaves, structure = jax.tree.flatten(arrays)
    shape = long_axes(_shared_out(leaves[0]))
    # XLA would not fuse a gather into a broadcast, so the copies are gathered too.
    twice = lax.broadcasted_iota(jnp.uint32, (2, shape[0]), 1)
    copies = [take(leaf.reshape(shape), twice) for leaf in leaves]

    def merge(a: jax.Array, b: jax.Array) -> jax.Array:
        return (bits_of(a) | bits_of(b)).view(a.dtype)

    empty = [leaf.dtype.type(0) for leaf in leaves]
    merged = lax.reduce(copies, empty, lambda a, b: list(map(merge, a, b)), [0])
    stored = [array.reshape(leaves[0].shape) for array in lax.optimization_barrier(merged)]
    restored: Arrays = jax.tree.unflatten(structure, stored)
    return restored


def needs_sharing_out(like: jax.Array | Spec) -> bool:
    """Whether threads would share such an array's loops badly, unless it is `materialize`d."""
    shared = jax.eval_shape(_shared_out, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return bool(shared.shape != like.shape)


def _shared_out(array: jax.Array) -> jax.Array:
    """Reshapes an array whose outermost axis does not suit the threads that divide it.

    A flat one stays so, since it is often made flat to keep XLA from copying it.
    """
    outermost, *inner = long_axes(array)
    if jnp.size(array) < 2**16 or array.ndim == 1:
        return array
    if outermost in _UNSHARED and math.prod(inner[1:]) >= 2 * VECTOR_RUN:
        return array.reshape(-1, *inner[1:])
    if outermost % 2 and math.prod(inner) < VECTOR_RUN and _line_of(outermost) < outermost:
        # Two threads with unequal shares test their bounds at each step, in scalar code.
        return array.reshape(-1, _line_of(outermost), *inner)
    return array


def long_axes(array: jax.Array | Spec) -> list[int]:
    """The sizes of the loops that fill it."""
    return [size for size in np.shape(array) if size > 1] or [1]


def reshaped(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Computes `array` in its own shape. By way of one axis, or a size of 1 costs a copy."""
    return materialize(materialize(array).ravel()).reshape(shape)


def stored(images: jax.Array, layout: Layout) -> jax.Array:
    """Ends the fusion of the caller's arithmetic that gives `images`, such as a batch norm.

    Fused into an algorithm, it is done again for each read, and divides to find a value's channel.
    """
    is_short = layout.axes[-1] == "W" and images.shape[-1] < 4 * VECTOR_RUN
    loops = images.reshape(*images.shape[: -layout.rank], -1) if is_short else images
    return reshaped(loops, images.shape)


def zeros(shape: Sequence[int], dtype: Any) -> jax.Array:
    """Filled in one loop. LLVM would fill a short row value by value."""
    return materialize(jnp.zeros((1, math.prod(shape)), dtype)).reshape(shape)


def bits_of(array: jax.Array) -> jax.Array:
    return array.view(f"uint{8 * array.dtype.itemsize}")


def narrowed(values: jax.Array, dtype: Any) -> jax.Array:
    """`values.astype(dtype)`, as a fusion's last step, in far fewer instructions than XLA's.

    A NaN's low 16 bits must be 0. Arithmetic on bfloat16 values and finite weights leaves them so.
    An integer dtype gets the nearest value, which must be in its range, and 0 for such a NaN.
    """
    if jnp.issubdtype(values.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
        return as_integers(values).astype(dtype)
    if values.dtype == jnp.float32 and dtype == jnp.bfloat16:
        bits = values.view(jnp.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(jnp.uint16).view(dtype)
    return values.astype(dtype)


def as_integers(values: jax.Array) -> jax.Array:
    """Rounds floats below 2**22 in size to int32. XLA's own cast saturates, in five more steps."""
    if values.dtype != jnp.float32:
        return round_half_even(values).astype(jnp.int32)
    bias = np.float32(1.5 * 2**23)
    return (values + bias).view(jnp.int32) - bias.view(np.int32)


def take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[rows]`. XLA clamps the rows, and an unsigned one needs only half of that check."""
    numbers = lax.GatherDimensionNumbers(
        tuple(range(rows.ndim, rows.ndim + table.ndim - 1)), (0,), (0,)
    )
    rows = lax.expand_dims(rows.astype(jnp.uint32), [-1])
    return lax.gather(table, rows, numbers, (1, *table.shape[1:]), mode="promise_in_bounds")


def view_after(table: jax.Array, offset: int, farthest: int) -> jax.Array:
    """`table[offset:]`, equally long up to `farthest`, so that gathers share one bounds check."""
    return lax.slice_in_dim(table, offset, offset + len(table) - farthest)


def take_runs(table: jax.Array, starts: jax.Array, length: int, axis: int) -> jax.Array:
    """`table[start : start + length]` for each start, at `axis`. XLA clamps a run as a whole."""
    numbers = lax.GatherDimensionNumbers(tuple(range(axis, axis + table.ndim)), (), (0,))
    starts, sizes = lax.expand_dims(starts.astype(jnp.uint32), [-1]), (length, *table.shape[1:])
    return lax.gather(table, starts, numbers, sizes, mode="promise_in_bounds")


def scatter(
    table: jax.Array,
    rows: jax.Array,
    values: jax.Array,
    combine: Callable[..., jax.Array] = lax.scatter_add,
) -> jax.Array:
    """`table.at[rows].add(values, mode="drop")`, in the shapes that XLA does not first copy."""
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim + 1)), (), (0,))
    rows = materialize(rows.astype(jnp.int32)).reshape(-1, 1)
    return combine(table, rows, values.reshape(-1, 1, *table.shape[1:]), numbers, mode="drop")


def in_runs[State](count: int, runs: int, step: Callable[..., State], state: State) -> State:
    """Takes `count` items in about so many equal `runs`. The last may overlap the one before.

    Args:
      step: takes the state, the run's start, a function that cuts the run out of an array's first
        axis, and which of its items are new.
    """
    length = math.ceil(count / runs)

    def take_run(number: jax.Array, state: State) -> State:
        start = jnp.minimum(number * length, count - length)
        is_new = start + jnp.arange(length, dtype=jnp.int32) >= number * length
        return step(state, start, lambda a: lax.dynamic_slice_in_dim(a, start, length), is_new)

    return lax.fori_loop(jnp.int32(0), jnp.int32(math.ceil(count / length)), take_run, state)


def scatter_in_runs(
    table: jax.Array, count: int, runs: int, updates: Callable[..., tuple[jax.Array, jax.Array]]
) -> jax.Array:
    """`scatter`, with the updates of `count` items written out in `runs` that each stay in cache.

    Args:
      updates: gives a run's rows and values, from the last two arguments of a step of `in_runs`.
    """
    return in_runs(count, runs, lambda table, _, *run: scatter(table, *updates(*run)), table)


def largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, max(min(limit, number), 1) + 1) if number % n == 0)


def longer_lines(shape: tuple[int, int, int]) -> tuple[int, int, int]:
    """Recuts `(images, lines, width)`, since each line ends in a few steps of scalar code."""
    images, lines, width = shape
    longest = min(images * lines * width // _MIN_LINES, _LONG_LINE)
    longer = max(largest_divisor(lines * width, longest), width)
    return images, lines * width // longer, longer


def sum_slices(array: jax.Array, axis: int) -> jax.Array:
    """A sum in at least float32. XLA's own is several times slower on a short axis."""
    wide = sum_dtype(array.dtype)
    if array.shape[axis] > 32:
        return array.sum(axis, wide)
    summed: jax.Array = total(part.astype(wide) for part in jnp.unstack(array, axis=axis))
    return summed


def in_pairs(combine: Callable[..., jax.Array], values: Sequence[jax.Array]) -> jax.Array:
    """A balanced reduction. In scalar code, a chain of integer maxima would become branches."""
    half = len(values) // 2
    if not half:
        return values[0]
    return combine(in_pairs(combine, values[:half]), in_pairs(combine, values[half:]))


def is_vector_row(length: int) -> bool:
    return length == LANES // 2 or length >= LANES


def vector_of(length: int) -> int | None:
    """The lanes of a vector, if a row is half of one or a whole number of them."""
    return length if length == LANES // 2 else None if length % LANES else LANES


def is_ragged(length: int) -> bool:
    """Whether LLVM leaves a loop scalar, because it is short and no whole number of vectors."""
    return length < VECTOR_RUN and length % (LANES // 2) != 0


def is_between_vectors(length: int) -> bool:
    """Whether a row is longer than one vector, and shorter than two."""
    return LANES < length < VECTOR_RUN


def has_scalar_tail(length: int) -> bool:
    """Whether much of a loop along a row would be left to scalar code."""
    return length < 3 * VECTOR_RUN and not vector_of(length)


def keep_rolled(value: jax.Array, step: jax.Array | None = None) -> jax.Array:
    """Gives `value` back, in a fusion whose loop along a short last axis is vectorized.

    LLVM unrolls a loop into scalar code if that takes few instructions, and only then looks for
    loops to vectorize. So this adds ballast: a test that always passes, which LLVM drops later.

    Args:
      step: inside a compiled loop, an index that changes, or XLA would hoist the ballast.
    """
    length = value.shape[-1]
    if step is None and is_vector_row(length) and length <= _UNROLLED_INSTRUCTIONS // 4:
        return jnp.where(_shifts_out(length), value, jnp.zeros((), value.dtype))
    # Inlining simplifies the code once more, which would drop the lighter ballast too soon.
    if step is not None and vector_of(length) and length < 8 * LANES:
        return jnp.where(_hashes_to_odd(length, step), value, jnp.zeros((), value.dtype))
    return value


def _shifts_out(length: int) -> jax.Array:
    """Loses all bits of the lane's number. LLVM notices between unrolling and vectorizing."""
    zeros = lax.broadcast(materialize(jnp.uint32(0)), [length])
    ballast, shift = lax.iota(jnp.uint32, length), jnp.full(length, 4, jnp.uint32)
    for number in range(-(-_UNROLLED_INSTRUCTIONS // length)):
        ballast = (lax.add if number % 2 else lax.bitwise_xor)(ballast, zeros)
    for _ in range(8):
        ballast = lax.shift_left(ballast, shift)
        ballast = lax.bitwise_xor(ballast, lax.shift_left(ballast, shift))
    return ballast == 0


def _hashes_to_odd(length: int, step: jax.Array) -> jax.Array:
    """Folds only once the lanes' numbers are constants, so it needs a few whole vectors."""
    lane = lax.iota(jnp.uint32, length) + (step.astype(jnp.uint32) >> 31 >> 1)
    odd, even = (jnp.full(length, n, jnp.uint32) for n in (0x2545F491, 0x2545F490))
    # The unroller tries out a very short loop, and allows it more, but cannot count bits.
    instructions = _UNROLLED_INSTRUCTIONS * (4 if length <= LANES else 3) // 3
    ballast = lax.population_count(lane) | 1
    for _ in range(max(instructions // (2 * length), 3)):
        ballast = lax.bitwise_xor(lax.mul(ballast, odd), even)
    return ballast != 2 * lane


def vectorized(value: jax.Array) -> jax.Array:
    """Ends a fusion that runs along the last axis."""
    return materialize(keep_rolled(value))


def for_each(array: jax.Array, entries: int) -> jax.Array:
    """Broadcasts along a new last axis, so that a gather from it can be `interleave`d."""
    return lax.broadcast_in_dim(array, (*array.shape, entries), range(array.ndim))


def interleave(arrays: Sequence[jax.Array]) -> jax.Array:
    """Entry k of the last axis from array k, in one fusion, which a concatenation would end.

    If the arrays are constant along that axis, LLVM computes each once.
    """
    shape = (*arrays[0].shape[:-1], len(arrays))
    entry = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    return lax.select_n(entry, *(jnp.broadcast_to(array, shape) for array in arrays))


def over_planes(shape: tuple[int, ...], planes: int, step: int) -> tuple[Expand, Value]:
    """Repeats `(images, lines, width)` for each plane, and gives `step` times each one's number.

    XLA splits only the outermost axis among threads, so that one takes in all but the width.
    """
    full = (shape[0], planes, *shape[1:])

    def expand(array: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(array, full, (0, 2, 3)).reshape(-1, shape[-1])

    if planes == 1:
        return expand, 0
    return expand, lax.broadcasted_iota(jnp.int32, full, 1).reshape(-1, shape[-1]) * step


def swap_last_axes(array: jax.Array) -> jax.Array:
    """A transpose of `(images, a, b)` in a fusion of its own, which is several times faster."""
    images, a, b = array.shape
    if 1 in (a, b):
        return array.reshape(images, b, a)
    array = lax.optimization_barrier(array)
    # XLA's tiles are powers of two, and it moves a partial one value by value.
    is_untiled = min(a, b) in (3, 5, 6, 7) and max(a, b) >= 4 * VECTOR_RUN
    if is_untiled and a < b:
        planes = (plane.reshape(-1, _line_of(b)) for plane in jnp.unstack(array, axis=1))
        swapped = interleave([for_each(plane, a) for plane in planes])
    elif is_untiled:
        swapped = array.swapaxes(1, 2).reshape(-1, _line_of(a))
    elif images in _UNSHARED and b % min(b, LANES // 2) == 0:
        swapped = array.swapaxes(1, 2).reshape(-1, a)
    else:
        swapped = array.swapaxes(1, 2)[None]
    return lax.optimization_barrier(swapped).reshape(images, b, a)


def _line_of(pixels: int) -> int:
    """Cuts a plane into lines for the threads, unless those would be short."""
    *_, line = longer_lines((1, pixels, 1))
    return line if line >= 4 * VECTOR_RUN else pixels


def as_rows(images: jax.Array, layout: Layout) -> jax.Array:
    """`(images * pixels, channels)`."""
    images = layout.fold(images) if layout.channels_last else swap_last_axes(layout.fold(images))
    return images.reshape(-1, images.shape[-1])


def from_rows(rows: jax.Array, like: Spec, layout: Layout) -> jax.Array:
    rows = narrowed(rows, like.dtype)
    if not layout.channels_last:
        pixels = math.prod(layout.spatial_shape(like.shape))
        rows = swap_last_axes(reshaped(rows, (-1, pixels, rows.shape[-1])))
    return reshaped(rows, like.shape)


def reaches(
    best: jax.Array, settle: Callable[[jax.Array], jax.Array]
) -> Callable[[jax.Array], jax.Array]:
    """A test for being the maximum, NaN included, in one comparison with the float just below it.

    `settle` is applied to that float, to decide how it is compiled.
    """
    if jnp.issubdtype(best.dtype, jnp.integer):
        return lambda value: value == best
    bits, tiny = best.view(f"int{8 * best.dtype.itemsize}"), jnp.finfo(best.dtype).tiny
    # Below minus infinity this gives NaN, which everything reaches. Subnormals compare as zero.
    below = jnp.where(bits < 0, bits + 1, bits - 1).view(best.dtype)
    below = jnp.where(best != best, jnp.inf, jnp.where(abs(best) < tiny, -tiny, below))
    below = settle(below)
    return lambda value: ~(value <= below)
