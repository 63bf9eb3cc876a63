"""Loops that XLA's CPU back end compiles whole, into one kernel on one core."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.cpu import keep_rolled, materialize, take
from megjax.core.problem import Problem
from megjax.core.scalars import Value


def read(array: jax.Array, *index: Value) -> jax.Array:
    """`array[index]` inside a compiled loop."""
    start = (*index, *[0] * (array.ndim - len(index)))
    sizes = (1,) * len(index) + array.shape[len(index) :]
    return lax.dynamic_slice(array, unsigned(*start), sizes).reshape(sizes[len(index) :])


def write(array: jax.Array, value: jax.Array, *index: Value) -> jax.Array:
    """`array.at[index].set(value)` inside a compiled loop, where it is done in place."""
    start = (*index, *[0] * (array.ndim - len(index)))
    value = lax.expand_dims(value.astype(array.dtype), range(len(index)))
    return lax.dynamic_update_slice(array, value, unsigned(*start))


def add(array: jax.Array, value: jax.Array, row: jax.Array) -> jax.Array:
    """`array.at[row].add(value)` inside a compiled loop."""
    # With a reshape between them, XLA would not fuse the read into the write.
    value, start = keep_rolled(value[None], row), unsigned(row, *[0] * value.ndim)
    sums = lax.dynamic_slice(array, start, value.shape) + value
    return lax.dynamic_update_slice(array, sums, start)


def bounded(index: jax.Array, stop: int) -> jax.Array:
    """Clamps below `stop`, so that LLVM drops the checks of all indices a known offset after it."""
    return jnp.minimum(index.astype(jnp.uint32), stop - 1)


def after(index: jax.Array, array: jax.Array) -> jax.Array:
    """Gives `index` back once `array` is written. Independent writes would break up a loop."""
    first = read(array, *[0] * array.ndim).astype(jnp.uint32)
    return index + (first >> 31 >> 1).astype(index.dtype)


def elect(claims: jax.Array, places: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives each place to the last that claims it. A negative claim is none.

    Returns each place's winner or -1, a list that starts with the losers, and their number.
    """
    claims = materialize(claims).ravel()
    # A spare last place takes the claims that are none. An odd length would be filled slowly.
    winners = lax.fori_loop(
        0,
        len(claims),
        lambda number, winners: write(winners, number, read(claims, number)),
        jnp.full(places + 2 - places % 2, -1, jnp.int32),
    )
    lost = (take(winners, claims) != jnp.arange(len(claims))) & (claims >= 0)
    return winners[:places], *_list_true(materialize(lost), into=claims)


def _list_true(flags: jax.Array, into: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Overwrites the start of `into` with where `flags` is set, and counts. Skips 32 at a time."""
    flags = jnp.pad(flags, (0, -len(flags) % 32)).reshape(-1, 32)
    bits = flags << jnp.arange(32, dtype=jnp.uint32)[::-1]
    words = lax.reduce(bits, jnp.uint32(0), lax.bitwise_or, [1])

    def list_word(number: jax.Array, listed: Any) -> Any:
        def list_bit(state: Any) -> Any:
            word, (places, count) = state
            bit = lax.clz(word)
            places = write(places, 32 * number + bit.astype(jnp.int32), count)
            return word ^ (jnp.uint32(2**31) >> bit), (places, count + 1)

        _, listed = lax.while_loop(lambda s: s[0] != 0, list_bit, (read(words, number), listed))
        return listed

    return lax.fori_loop(0, len(words), list_word, (into, jnp.int32(0)))


def compiles_loops(_: Problem) -> str | None:
    """The rule of algorithms that walk rows in a loop, which XLA must turn into one kernel."""
    if jax.__version_info__ < (0, 12):
        return f"jax {jax.__version__} dispatches each step of a loop apart; 0.12 compiles it whole"
    return None


def unsigned(*index: Value) -> list[jax.Array]:
    """A dynamic slice's start, which then needs no check for being negative."""
    return [lax.convert_element_type(value, jnp.uint32) for value in index]
