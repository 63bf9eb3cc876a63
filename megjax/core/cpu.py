"""Idioms that XLA's CPU back end compiles well."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.layouts import Layout
from megjax.core.problem import Problem, Spec
from megjax.core.scalars import Value

# From this many adjacent values on, LLVM vectorizes a loop along them rather than unroll it.
VECTOR_RUN = 16

# Ends a fusion: the value is computed once, into memory, in a loop of exactly its shape.
materialize = lax.optimization_barrier


def take(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table[rows]`. XLA clamps the rows, and an unsigned one needs only half of that check."""
    numbers = lax.GatherDimensionNumbers(
        tuple(range(rows.ndim, rows.ndim + table.ndim - 1)), (0,), (0,)
    )
    rows = rows.astype(jnp.uint32)[..., None]
    return lax.gather(table, rows, numbers, (1, *table.shape[1:]), mode="promise_in_bounds")


def scatter(
    table: jax.Array,
    rows: jax.Array,
    values: jax.Array,
    combine: Callable[..., jax.Array] = lax.scatter_add,
) -> jax.Array:
    """`table.at[rows].add(values, mode="drop")`, in the shapes that XLA does not first copy."""
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim + 1)), (), (0,))
    rows, values = (
        materialize(rows.astype(jnp.int32)).reshape(-1, 1),
        values.reshape(-1, 1, *table.shape[1:]),
    )
    return combine(table, rows, values, numbers, mode="drop")


def _swap_last_axes(array: jax.Array) -> jax.Array:
    """A transpose of `(images, a, b)` in a fusion of its own, which is several times faster."""
    if 1 in array.shape[1:]:
        return array.reshape(array.shape[0], array.shape[2], array.shape[1])
    return materialize(materialize(array).swapaxes(1, 2)[None])[0]


def as_rows(images: jax.Array, channels_last: bool) -> jax.Array:
    """`(images * pixels, channels)`, from three axes in either order."""
    images = images if channels_last else _swap_last_axes(images)
    return images.reshape(-1, images.shape[-1])


def from_rows(rows: jax.Array, like: Spec, layout: Layout) -> jax.Array:
    rows = materialize(rows.astype(like.dtype))
    if not layout.channels_last:
        pixels = math.prod(layout.spatial_shape(like.shape))
        rows = _swap_last_axes(rows.reshape(-1, pixels, rows.shape[-1]))
    return rows.reshape(like.shape)


def reaches(best: jax.Array, stored: bool = False) -> Callable[[jax.Array], jax.Array]:
    """A test for being the maximum, NaN included, in one comparison with the float just below it.

    With `stored`, that float is computed in a fusion of its own.
    """
    if jnp.issubdtype(best.dtype, jnp.integer):
        return lambda value: value == best
    bits, tiny = best.view(f"int{8 * best.dtype.itemsize}"), jnp.finfo(best.dtype).tiny
    # Below minus infinity this gives NaN, which everything reaches. Subnormals compare as zero.
    below = jnp.where(bits < 0, bits + 1, bits - 1).view(best.dtype)
    below = jnp.where(best != best, jnp.inf, jnp.where(abs(best) < tiny, -tiny, below))
    below = materialize(below) if stored else below
    return lambda value: ~(value <= below)


def read(array: jax.Array, *index: Value) -> jax.Array:
    """`array[index]` inside a compiled loop."""
    start = (*index, *[0] * (array.ndim - len(index)))
    sizes = (1,) * len(index) + array.shape[len(index) :]
    return lax.dynamic_slice(array, _unsigned(start), sizes).reshape(sizes[len(index) :])


def write(array: jax.Array, value: jax.Array, *index: Value) -> jax.Array:
    """`array.at[index].set(value)` inside a compiled loop, where it is done in place."""
    start = (*index, *[0] * (array.ndim - len(index)))
    value = jnp.expand_dims(value.astype(array.dtype), range(len(index)))
    return lax.dynamic_update_slice(array, value, _unsigned(start))


def add(array: jax.Array, value: jax.Array, row: Value) -> jax.Array:
    return write(array, read(array, row) + value, row)


def compiles_loops(_: Problem) -> str | None:
    """The rule of algorithms that walk rows in a loop, which XLA must turn into one kernel."""
    if jax.__version_info__ < (0, 12):
        return f"jax {jax.__version__} dispatches each step of a loop apart; 0.12 compiles it whole"
    return None


def _unsigned(index: tuple[Value, ...]) -> list[jax.Array]:
    return [jnp.asarray(value).astype(jnp.uint32) for value in index]
