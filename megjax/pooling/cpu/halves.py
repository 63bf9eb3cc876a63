"""Maxima of half-precision floats, found from their bits.

A vector holds twice as many of those as of float32, and nothing is converted or rounded.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from megjax.core.cpu import in_pairs

_MAGNITUDE = np.int16(0x7FFF)


def bits(values: jax.Array) -> jax.Array:
    """Taken after each read. Of a whole array, XLA would make a copy."""
    return values.view(jnp.int16)


def greatest(values: Sequence[jax.Array], dtype: Any) -> jax.Array:
    """Takes and gives bits. Negative floats are ordered backwards, and NaN may have either sign."""
    if len(values) == 1:
        return values[0]
    most, least = (in_pairs(extreme, values) for extreme in (jnp.maximum, jnp.minimum))
    unsigned = in_pairs(jnp.maximum, [value.view(jnp.uint16) for value in values])
    has_negative_nan = unsigned > np.asarray(-math.inf, dtype).view(np.uint16)
    return jnp.where(has_negative_nan, _MAGNITUDE, jnp.where(most >= 0, most, least))


def equals(best: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A test of bits for being this maximum. All NaNs are alike to it, and so are both zeros."""
    own, first_nan = bits(best), np.asarray(math.inf, best.dtype).view(np.int16) + 1
    magnitude = own & _MAGNITUDE
    mask = jnp.where((magnitude == 0) | (magnitude >= first_nan), _MAGNITUDE, -1)
    target = jnp.minimum(own & mask, first_nan)
    return lambda value: jnp.minimum(value & mask, first_nan) == target
