"""Makes a scatter-add give the same bits in any order.

Each term is first rounded to a multiple of one power of two per image and channel. That unit is so
coarse that every partial sum is exact in float64, and exact addition is associative. Infinities and
NaN pass through the rounding, and combine the same way in any order too.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.scalars import is_finite
from megjax.core.tables import take_rows, update_rows

# Takes a term and its plane's anchor, and returns the float64 part of the term to add.
type Rounding = Callable[[jax.Array, jax.Array], jax.Array]


def anchors(cotangent: jax.Array, plane: jax.Array, planes: tuple[int, ...]) -> jax.Array:
    """For each item and channel, a number whose last bit is the unit.

    Args:
      cotangent: `(*batch, items, *sites, channels)`, where an item is a box or an output image.
      plane: `(*batch, items)`, the image that each item adds to.
      planes: `(*batch, images)`, with size 1 along the batch axes that are summed.
    """
    size = abs(cotangent).astype(jnp.float64)
    mass = jnp.where(is_finite(size), size, 0).sum(range(len(planes), cotangent.ndim - 1))
    peaks = jnp.zeros((*planes, mass.shape[-1]), jnp.float64)
    peaks = update_rows(peaks, plane[..., None], mass, lax.scatter_max)
    # No cell gets more than twice a cotangent's value, even from cubic weights.
    items = jnp.asarray(mass.size // mass.shape[-1], jnp.float64)
    bound = jnp.clip(4 * items * take_rows(peaks, plane[..., None]), 2.0**-900, 2.0**1020)
    return jnp.ldexp(1.5, jnp.frexp(bound)[1])


def round_to_unit(term: jax.Array, anchor: jax.Array) -> jax.Array:
    return (term.astype(jnp.float64) + anchor) - anchor


def _round_remainder(term: jax.Array, anchor: jax.Array) -> jax.Array:
    remainder = jnp.where(is_finite(term), term - round_to_unit(term, anchor), 0)
    # Remainders are below one unit, 2**-52 of the anchor, so there is room for 2**27 of them.
    return round_to_unit(remainder, anchor * 2.0**-26)


def exact_sum(scatter: Callable[[Rounding], Any], dtype: Any) -> Any:
    """Runs `scatter` with the rounding to use; for float64, again for what the first run lost."""
    totals = scatter(round_to_unit)
    if dtype == jnp.float64:
        totals = jax.tree.map(jnp.add, totals, scatter(_round_remainder))
    # Which NaN survives an addition depends on the order.
    return jax.tree.map(lambda total: jnp.where(total == total, total, jnp.nan), totals)
