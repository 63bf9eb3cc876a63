"""What a sweep computes from its sources, for XLA's arrays and a kernel's scalars alike.

Each reduction has four steps. `load` prepares one source, which several positions may share.
`start` and `step` fold sources into a state, and `finish` turns it into the results. Positions are
one index per swept axis, and a tap is the row-major place in the window.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from megjax.core.scalars import (
    Lanes,
    Value,
    beats,
    compute_dtype,
    lowest,
    product,
    quotient,
    select,
)
from megjax.pooling.geometry import Windows


@dataclass(frozen=True)
class Reduction:
    windows: tuple[Windows, ...]
    dtype: Any
    count_include_pad: bool = False

    @property
    def wide(self) -> Any:
        """The type to compute in."""
        if not jnp.issubdtype(self.dtype, jnp.integer):
            return compute_dtype(self.dtype)
        return jnp.int64 if overflows_int32(self.windows, self.dtype) else jnp.int32

    def divisor(self, position: Sequence[Value]) -> Value:
        pairs = zip(self.windows, position, strict=True)
        return product(w.divisor(window, self.count_include_pad) for w, window in pairs)

    def load(self, inputs: Sequence[Lanes], position: Sequence[Value], valid: Value) -> Any:
        return [select(valid, value.astype(self.wide), 0) for value in inputs[0]]

    def start(self, position: Sequence[Value], lanes: int) -> Any:
        return [jnp.zeros((), self.wide)] * lanes

    def step(self, state: Any, source: Any, tap: Value) -> Any:
        return [total + value for total, value in zip(state, source, strict=True)]

    def finish(self, state: Any, position: Sequence[Value]) -> list[Lanes]:
        return [state]


class Average(Reduction):
    def finish(self, state: Lanes, position: Sequence[Value]) -> list[Lanes]:
        divisor = jnp.asarray(self.divisor(position)).astype(self.wide)
        if jnp.issubdtype(self.dtype, jnp.integer):
            return [[_rounded_quotient(total, divisor) for total in state]]
        share = 1 / divisor
        return [[total * share for total in state]]


class AverageBackward(Reduction):
    def load(self, inputs: Sequence[Lanes], position: Sequence[Value], valid: Value) -> Lanes:
        share = 1 / jnp.asarray(self.divisor(position)).astype(self.wide)
        return [select(valid, value.astype(self.wide) * share, 0) for value in inputs[0]]


class Max(Reduction):
    def load(self, inputs: Sequence[Lanes], position: Sequence[Value], valid: Value) -> Lanes:
        return [select(valid, value.astype(self.wide), self._floor) for value in inputs[0]]

    def start(self, position: Sequence[Value], lanes: int) -> Any:
        return [jnp.asarray(self._floor)] * lanes

    def step(self, state: Any, source: Lanes, tap: Value) -> Any:
        return [jnp.maximum(best, value) for best, value in zip(state, source, strict=True)]

    @property
    def wide(self) -> Any:
        return jnp.int32 if jnp.issubdtype(self.dtype, jnp.integer) else compute_dtype(self.dtype)

    @property
    def _floor(self) -> Any:
        return lowest(self.wide)


class MaxWithOffsets(Max):
    def start(self, position: Sequence[Value], lanes: int) -> Any:
        # If nothing beats the floor, the first real cell wins.
        offset = jnp.asarray(first_real_offset(self.windows, position), jnp.int32)
        return [(jnp.asarray(self._floor), offset)] * lanes

    def step(self, state: Any, source: Lanes, tap: Value) -> Any:
        pairs = zip(state, source, strict=True)
        return [self.compete(leader, value, tap) for leader, value in pairs]

    @staticmethod
    def compete(leader: Any, value: jax.Array, offset: Value) -> tuple[jax.Array, jax.Array]:
        best, best_offset = leader
        wins = beats(value, best)
        return jnp.where(wins, value, best), jnp.where(wins, offset, best_offset)

    def finish(self, state: Any, position: Sequence[Value]) -> list[Lanes]:
        return [[best for best, _ in state], [offset for _, offset in state]]


class MaxBackward(Reduction):
    """Each cell asks the windows over it whether it won. The inputs are cotangents and offsets."""

    def load(self, inputs: Sequence[Lanes], position: Sequence[Value], valid: Value) -> Any:
        return [
            (value.astype(self.wide), select(valid, offset.astype(jnp.int32), -1))
            for value, offset in zip(*inputs, strict=True)
        ]

    def step(self, state: Lanes, source: Any, tap: Value) -> Lanes:
        return [
            total + jnp.where(offset == tap, value, 0)
            for total, (value, offset) in zip(state, source, strict=True)
        ]


def overflows_int32(windows: tuple[Windows, ...], dtype: Any) -> bool:
    """Whether rounding a window's 8-bit sum can."""
    cells = product(w.taps for w in windows)
    return bool(jnp.issubdtype(dtype, jnp.integer) and 511 * cells >= 2**31)


def first_real_offset(windows: tuple[Windows, ...], position: Sequence[Value]) -> Value:
    offset = 0
    for w, window in zip(windows, position, strict=True):
        offset = offset * w.taps + w.first_tap(window)
    return offset


def plane_index(
    windows: tuple[Windows, ...], position: Sequence[Value], offsets: jax.Array
) -> jax.Array:
    """Turns places in their windows into row-major indices in the input plane."""
    rest, index, stride = offsets.astype(jnp.int32), jnp.int32(0), 1
    for axis in reversed(range(len(windows))):
        w = windows[axis]
        outer = quotient(rest, w.taps) if axis else 0
        index = index + (w.start(position[axis]) + (rest - outer * w.taps) * w.dilation) * stride
        rest, stride = outer, stride * w.size  # type: ignore[assignment]
    return index


def _rounded_quotient(total: jax.Array, divisor: jax.Array) -> jax.Array:
    """Halves round away from zero."""
    size = quotient(2 * abs(total) + divisor, jnp.broadcast_to(2 * divisor, total.shape))
    return jnp.where(total < 0, -size, size)
