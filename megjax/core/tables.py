"""Gathers and scatters that XLA can partition, for the general algorithms.

A table is `(*batch, rows, channels)`. Its index is `(*batch, *sites, 1)` to take whole rows, or
`(*batch, *sites, channels)` to take a different row in each channel. Batch axes broadcast, and a
table that is shared along one is not copied. Indices must be in bounds.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def take_rows(table: jax.Array, index: jax.Array) -> jax.Array:
    batch = jnp.broadcast_shapes(table.shape[:-2], index.shape[: table.ndim - 2])
    table, index, (window, rows, batched, paired) = _canonical(table, index, batch)
    numbers = lax.GatherDimensionNumbers(window, rows, rows, batched, paired)
    sizes = (1,) * (table.ndim - 1) + (table.shape[-1] if window else 1,)
    return lax.gather(table, index, numbers, sizes, mode=_IN_BOUNDS)


def update_rows(
    table: jax.Array,
    index: jax.Array,
    values: jax.Array,
    scatter: Callable[..., jax.Array] = lax.scatter_add,
) -> jax.Array:
    shape = jnp.broadcast_shapes(index.shape, values.shape)
    index = jnp.broadcast_to(index, (*shape[:-1], index.shape[-1]))
    own, index, (window, rows, batched, paired) = _canonical(table, index, shape[: table.ndim - 2])
    numbers = lax.ScatterDimensionNumbers(window, rows, rows, batched, paired)
    values = jnp.broadcast_to(values, shape).astype(table.dtype)
    return scatter(own, index, values, numbers, mode=_IN_BOUNDS).reshape(table.shape)


def _canonical(table: jax.Array, index: jax.Array, batch: Any) -> tuple[jax.Array, jax.Array, Any]:
    """Drops the table's shared axes, and numbers the dimensions for `gather` or `scatter`."""
    index = jnp.broadcast_to(index, (*batch, *index.shape[len(batch) :]))
    paired = tuple(axis for axis, size in enumerate(table.shape[:-2]) if size != 1)
    table = table.squeeze([axis for axis in range(len(batch)) if axis not in paired])
    rows, batched, last = (len(paired),), tuple(range(len(paired))), index.ndim - 1
    if index.shape[-1] == 1:
        return table, index, ((last,), rows, batched, paired)
    return table, index[..., None], ((), rows, (*batched, table.ndim - 1), (*paired, last))


def positions(sizes: tuple[int, ...], trailing: int = 1) -> list[jax.Array]:
    """Each axis's indices, shaped to broadcast against `(..., *sizes)` and `trailing` more axes."""
    return [
        jnp.arange(size, dtype=jnp.int32).reshape(size, *[1] * (len(sizes) - 1 - axis + trailing))
        for axis, size in enumerate(sizes)
    ]


def flat_index(shape: tuple[int, ...], full: tuple[int, ...]) -> jax.Array:
    """For each element of `full`, its flat index in an array of `shape` that broadcasts to it."""
    return jnp.broadcast_to(jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape), full)
