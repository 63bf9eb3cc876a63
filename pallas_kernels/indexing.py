"""Index arithmetic for one thread."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

MAX_RUN_BYTES = 16


def unravel(index: jax.Array, sizes: Sequence[int]) -> list[Any]:
    """Splits off one index for each of `sizes`; what is left over comes first.

    `lax.div` skips the sign correction of `//`.
    """
    parts: list[Any] = []
    for size in reversed(sizes):
        outer = index if size == 1 else lax.div(index, jnp.int32(size))
        parts.append(jnp.int32(0) if size == 1 else index - outer * size)
        index = outer
    return [index, *reversed(parts)]


def ravel(outer: Any, position: Sequence[Any], sizes: Sequence[int]) -> Any:
    for index, size in zip(position, sizes, strict=True):
        outer = outer * size + index
    return outer


def run_length(dtype: Any, *multiples: int, limit: int = MAX_RUN_BYTES) -> int:
    """The most elements that one aligned access can move, if it must divide all of `multiples`."""
    return math.gcd(max(limit // dtype.itemsize, 1), *multiples)


def when(condition: Any, action: Callable[[], None]) -> None:
    if condition is True:
        action()
    else:
        pl.when(condition)(action)


def both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else first & second


def repeat(count: int, body: Callable[[Any, Any], Any], state: Any) -> Any:
    if count == 1:
        return body(0, state)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, state)
