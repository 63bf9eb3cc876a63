"""Elementwise arithmetic that works on arrays under XLA and on scalars in a GPU kernel.

Mosaic GPU lowers neither `floor`, `ceil` nor `isfinite`, and float division is approximate there.
The integer helpers also take NumPy values, for tables that are known at trace time.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A JAX array, a NumPy array or a Python scalar.
type Value = Any

# One value for each channel that a GPU thread owns. Under XLA, one array that holds all channels.
type Lanes = list[jax.Array]


def _is_static(*values: Value) -> bool:
    return not any(isinstance(value, jax.Array) for value in values)


def quotient(a: Value, b: Value) -> Value:
    """`a // b` for `a >= 0`, without the sign correction."""
    if isinstance(b, int) and b == 1:
        return a
    return a // b if _is_static(a, b) else lax.div(a, jnp.asarray(b, a.dtype))


def remainder(a: jax.Array, b: Value) -> jax.Array:
    """Has the sign of `a`."""
    return lax.rem(a, jnp.asarray(b, a.dtype))


def minimum(a: Value, b: Value) -> Value:
    return np.minimum(a, b) if _is_static(a, b) else jnp.minimum(a, b)


def maximum(a: Value, b: Value) -> Value:
    return np.maximum(a, b) if _is_static(a, b) else jnp.maximum(a, b)


def clip(value: Value, low: Value, high: Value) -> Value:
    return minimum(maximum(value, low), high)


def clamp_float(value: jax.Array, low: Value, high: Value) -> jax.Array:
    """Sends NaN to `low`. The derivative is 1 from `low` up to, but not at, `high`."""
    value = jnp.where(value >= low, value, low)
    return jnp.where(value < high, value, high)


def all_of(conditions: Iterable[Value]) -> Value:
    """The conjunction; a Python `True` if nothing can fail, so that `select` costs nothing."""
    uncertain = [condition for condition in conditions if condition is not True]
    return functools.reduce(operator.and_, uncertain) if uncertain else True


def select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return chosen if condition is True else jnp.where(condition, chosen, otherwise)


def total(terms: Iterable[Value]) -> Value:
    """Unlike `sum`, adds no initial 0, which a compiler may not drop."""
    return functools.reduce(operator.add, terms)


def product(factors: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, factors)


def pin(value: jax.Array) -> jax.Array:
    """Makes XLA compute an array once.

    Two fusions may round one expression differently. If a position's cell came from one and its
    fraction from the other, a sample at a whole number could be off by a pixel.
    """
    return lax.optimization_barrier(value) if value.ndim else value


def round_here(value: jax.Array) -> jax.Array:
    """`pin` without the trip to memory: a select keeps a product out of a fused multiply-add."""
    return jnp.where(value == value, value, np.nan)


def is_finite(value: jax.Array) -> jax.Array:
    return abs(value) < np.inf


def round_half_even(value: jax.Array) -> jax.Array:
    return lax.round(value, lax.RoundingMethod.TO_NEAREST_EVEN)


def floor(value: jax.Array) -> jax.Array:
    nearest = round_half_even(value)
    return jnp.where(nearest > value, nearest - 1, nearest)


def ceil(value: jax.Array) -> jax.Array:
    return -floor(-value)


def round_half_away(value: jax.Array) -> jax.Array:
    """Compares and never adds to `value`, so a fused multiply-add cannot move a tie."""
    size = abs(value)
    nearest = round_half_even(size)
    nearest = jnp.where(size == nearest + 0.5, nearest + 1, nearest)
    return jnp.where(value < 0, -nearest, nearest)


def divide(a: jax.Array, b: Value) -> jax.Array:
    """`a / b`, exact where that is a multiple of 1/256, so that ties and whole numbers survive."""
    estimate = a / b
    snapped = round_half_even(estimate * 256) * (1 / 256)
    # The snapped value takes the estimate's derivative. Only arrays are ever differentiated.
    moving = estimate - lax.stop_gradient(estimate) if estimate.ndim else 0
    return jnp.where((snapped * b == a) & is_finite(estimate), snapped + moving, estimate)


def beats(value: jax.Array, best: jax.Array) -> jax.Array:
    """Whether `value` replaces an earlier maximum: ties do not, and the first NaN is final."""
    if jnp.issubdtype(value.dtype, jnp.integer):
        return value > best
    return ((value > best) | (value != value)) & (best == best)


def lowest(dtype: Any) -> Any:
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    return np.dtype(dtype).type(jnp.iinfo(dtype).min if is_integer else -np.inf)


def is_half(dtype: Any) -> bool:
    """Whether it is a float narrower than float32, and so is widened for arithmetic."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize < 4


def compute_dtype(*dtypes: Any) -> Any:
    """The float type of coordinates and sums."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def sum_dtype(dtype: Any) -> Any:
    return jnp.float32 if is_half(dtype) else dtype


def to_pixel(value: jax.Array, dtype: Any) -> jax.Array:
    """Casts to an image's dtype. Integers round halves away, saturate, and take NaN as 0."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        # The float below a half carries a tie over the next integer, and nothing smaller.
        half = np.nextafter(value.dtype.type(0.5), value.dtype.type(0))
        if limits.min == 0:
            value = clamp_float(value, 0, limits.max) + half
        else:
            value = clamp_float(jnp.where(value == value, value, 0), limits.min, limits.max)
            value += jnp.where(value < 0, -half, half)
        value = value.astype(jnp.int32)
    return value.astype(dtype)
