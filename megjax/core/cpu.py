"""Idioms that XLA's CPU back end compiles well."""

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.problem import Problem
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


def scatter_add(size: int, index: jax.Array, values: jax.Array) -> jax.Array:
    """Sums into zeros, and drops what is out of range. In another shape, XLA would copy the operands."""
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
    index, values = materialize(index.astype(jnp.int32)).reshape(-1, 1), values.reshape(-1, 1)
    return lax.scatter_add(jnp.zeros(size, values.dtype), index, values, numbers, mode="drop")


def swap_last_axes(array: jax.Array) -> jax.Array:
    """A transpose of `(images, a, b)` in a fusion of its own. Without the new axis it is 4x slower."""
    if 1 in array.shape[1:]:
        return array.reshape(array.shape[0], array.shape[2], array.shape[1])
    return materialize(materialize(array).swapaxes(1, 2)[None])[0]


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


def compiles_loops(_: Problem) -> str | None:
    """The rule of algorithms that walk rows in a loop, which XLA must turn into one kernel."""
    if jax.__version_info__ < (0, 12):
        return f"jax {jax.__version__} dispatches each step of a loop apart; 0.12 compiles it whole"
    return None


def _unsigned(index: tuple[Value, ...]) -> list[jax.Array]:
    return [jnp.asarray(value).astype(jnp.uint32) for value in index]
