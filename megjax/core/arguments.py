"""Turns users' arguments into canonical values, or into errors that say what is allowed."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Integer = int | np.integer[Any]
type Sizes = Integer | Sequence[Integer]

IMAGE_DTYPES = ("float32", "bfloat16", "float16", "float64", "int8", "uint8")

# Indices are int32. The margin leaves room for a last, partly idle block of GPU threads.
MAX_ELEMENTS = 2**31 - 2**12


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0


@dataclass(frozen=True)
class Arguments:
    """Checks the arguments of the public function called `function`."""

    function: str

    def invalid(self, name: str, allowed: str, given: object, hint: str = "") -> ValueError:
        return ValueError(f"{self.function}: {name} must be {allowed}, got {given!r}.{hint}")

    def static(self, name: str, value: object) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([value])):
            raise TypeError(
                f"{self.function}: {name} must be a static Python value, got a traced one. "
                "Close over it, or list it in jax.jit's static_argnames."
            )

    def integer(self, name: str, value: Any, *, minimum: int | None = 1) -> int:
        self.static(name, value)
        if isinstance(value, bool) or not _is_integer(value):
            raise self.invalid(name, "an integer", value)
        if minimum is not None and value < minimum:
            raise self.invalid(name, f"at least {minimum}", value)
        return operator.index(value)

    def sizes(self, name: str, value: Any, rank: int, *, minimum: int = 1) -> tuple[int, ...]:
        """One integer for each of `rank` axes, from one integer or a sequence."""
        self.static(name, value)
        values = tuple(value) if is_sequence(value) else (value,) * rank
        if len(values) != rank or any(isinstance(v, bool) or not _is_integer(v) for v in values):
            raise self.invalid(name, f"an integer or {rank} of them, one per axis", value)
        if not all(minimum <= size <= MAX_ELEMENTS for size in values):
            raise self.invalid(name, f"at least {minimum} and below 2**31", value)
        return tuple(map(operator.index, values))

    def number(self, name: str, value: Any) -> float:
        self.static(name, value)
        if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
            raise self.invalid(name, "a number", value)
        # One NaN object, so that options that hold it compare equal.
        return math.nan if math.isnan(value) else float(value)

    def positive(self, name: str, value: Any) -> float:
        number = self.number(name, value)
        if not 0 < number < math.inf:
            raise self.invalid(name, "positive and finite", value)
        return number

    def flag(self, name: str, value: Any) -> bool:
        self.static(name, value)
        if is_sequence(value) or value not in (True, False):
            raise self.invalid(name, "True or False", value)
        return bool(value)

    def choice(
        self,
        name: str,
        value: object,
        choices: Sequence[str],
        aliases: Mapping[str, str] | None = None,
    ) -> str:
        """One of `choices`, spelt in any letter case or by one of the lower-case `aliases`."""
        spellings = {choice.lower(): choice for choice in choices} | dict(aliases or {})
        if not isinstance(value, str) or value.lower() not in spellings:
            raise self.invalid(name, "one of " + ", ".join(map(repr, choices)), value)
        return spellings[value.lower()]

    def array(self, name: str, value: Any) -> jax.Array:
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.function}: {name} must be an array, got {value!r}.") from error

    def dtype(self, name: str, dtype: Any, allowed: Sequence[str], hint: str = "") -> None:
        if str(dtype) not in allowed:
            raise TypeError(
                f"{self.function}: {name} must have dtype {' or '.join(allowed)}, "
                f"got {dtype}.{hint}"
            )

    def indices(self, name: str, value: Any) -> jax.Array:
        """An int32 array. Values too large for that stay out of range rather than wrap."""
        array = self.array(name, value)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{self.function}: {name} must hold integers, got {array.dtype}.")
        if jnp.iinfo(array.dtype).max > 2**31:
            array = jnp.clip(array, max(jnp.iinfo(array.dtype).min, -1), 2**31 - 1)
        return array.astype(jnp.int32)

    def coordinates(self, name: str, value: Any) -> jax.Array:
        """A float32 array, unless it is float64."""
        array = self.array(name, value)
        if not (
            jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
        ):
            raise TypeError(f"{self.function}: {name} must hold real numbers, got {array.dtype}.")
        return array if array.dtype == jnp.float64 else array.astype(jnp.float32)

    def shape(self, name: str, allowed: str, given: Sequence[int], hint: str = "") -> ValueError:
        return ValueError(
            f"{self.function}: {name} must have shape {allowed}, got {tuple(given)}.{hint}"
        )

    def indexable(self, name: str, shape: Sequence[int]) -> None:
        size = math.prod(size for size in shape if isinstance(size, int))
        if size > MAX_ELEMENTS:
            raise ValueError(
                f"{self.function}: {name} of shape {tuple(shape)} is too large: its size must be "
                f"below 2**31, got {size}. Check the sizes you asked for, or split the batch."
            )


def _is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True
