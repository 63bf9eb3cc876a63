"""Separable interpolation at one position, shared by the samplers and the box operators."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from megjax.core.scalars import Lanes, Value, all_of, is_finite, product, select, total

# Gives the channels of the pixel at a row-major offset in the image.
type Read = Callable[[jax.Array], Lanes]


class Tap(NamedTuple):
    """One cell of one axis.

    Attributes:
      cell: always in bounds.
      slope: the weight's derivative with respect to the position.
      inside: if false, the tap reads the fill value and not its cell.
    """

    cell: Value
    weight: Value
    slope: Value = 0.0
    inside: Value = True


@dataclass(frozen=True)
class Stencil:
    """The taps of each axis, outermost first.

    Attributes:
      smooth: JAX will differentiate the weights, so a finite value is kept even where its weight
        is 0. That costs two more instructions a tap.
    """

    axes: Sequence[Sequence[Tap]]
    sizes: Sequence[Value]
    fill: float = 0.0
    smooth: bool = False

    def corners(self) -> Iterator[tuple[jax.Array, Value, Value]]:
        """The offset, weight and insideness of each combination of taps, in row-major order."""
        for taps in itertools.product(*self.axes):
            offset = taps[0].cell
            for tap, size in zip(taps[1:], self.sizes[1:], strict=True):
                offset = offset * size + tap.cell
            yield offset, product(tap.weight for tap in taps), all_of(tap.inside for tap in taps)

    def weigh(self, weight: Value, values: Lanes, counts: Value = True) -> Lanes:
        """Multiplies, except that a weight of 0 also silences NaN and infinity."""
        if isinstance(weight, float):
            return [select(counts, value if weight == 1 else weight * value, 0) for value in values]
        if self.smooth:
            keeps = [all_of([counts, (weight != 0) | is_finite(value)]) for value in values]
        else:
            keeps = [all_of([counts, weight != 0])] * len(values)
        return [weight * jnp.where(keep, v, 0) for keep, v in zip(keeps, values, strict=True)]

    def blend(self, read: Read) -> Lanes:
        terms = []
        for offset, weight, inside in self.corners():
            if self.fill == 0:
                terms.append(self.weigh(weight, read(offset), inside))
            else:
                terms.append(self.weigh(weight, self._filled(read(offset), inside)))
        return [total(lane) for lane in zip(*terms, strict=True)]

    def fold(
        self, read: Callable[[Any], jax.Array], interpolate: Callable[[int, list[jax.Array]], Value]
    ) -> jax.Array:
        """Interpolates one axis at a time, so that one test of a weight serves many taps.

        Every tap must be inside. `interpolate` takes an axis, and the values at its taps.
        """

        def along(axis: int, offset: Value) -> jax.Array:
            if axis == len(self.axes):
                return read(offset).astype(jnp.result_type(self.axes[0][0].weight))
            step = math.prod(self.sizes[axis + 1 :])
            values = [along(axis + 1, offset + tap.cell * step) for tap in self.axes[axis]]
            return jnp.asarray(interpolate(axis, values))

        return along(0, 0)

    def sum_along(self, axis: int, values: Sequence[jax.Array], zero: Value = None) -> Value:
        """The weighted sum of one axis. A weight equal to `zero` silences NaN and infinity too."""
        blended: Value = 0
        for number, (tap, value) in enumerate(zip(self.axes[axis], values, strict=True)):
            term, counts = tap.weight * value, zero is None or tap.weight != zero
            blended = select(counts, blended + term if number else term, blended)
        return blended

    def spread(
        self, cotangent: Lanes, live: Value = True
    ) -> Iterator[tuple[jax.Array, Value, Lanes]]:
        """The transpose of `blend`: each corner's offset, whether it counts, and its share."""
        for offset, weight, inside in self.corners():
            counts = all_of([live, inside])
            yield offset, counts, self.weigh(weight, cotangent, counts)

    def slopes(self, read: Read, cotangent: Lanes) -> list[jax.Array]:
        """For each axis, the cotangent times the blend's derivative, summed over the lanes."""
        corners = [self._filled(read(offset), inside) for offset, _, inside in self.corners()]
        lanes = list(zip(cotangent, zip(*corners, strict=True), strict=True))
        return [
            total(scale * self._derivative(values, axis) for scale, values in lanes)
            for axis in range(len(self.axes))
        ]

    def _filled(self, values: Lanes, inside: Value) -> Lanes:
        return [select(inside, value, self.fill) for value in values]

    def _derivative(self, values: Sequence[jax.Array], along: int) -> jax.Array:
        """Takes differences first, so that a flat image gives exactly 0."""
        combinations = itertools.product(*(range(len(taps)) for taps in self.axes))
        value_at = dict(zip(combinations, values, strict=True))
        others = [axis for axis in range(len(self.axes)) if axis != along]
        terms = []
        for origin, first in value_at.items():
            if origin[along] == 0:
                # Slopes sum to 0, so the first tap's value may be taken from all of them.
                rise = total(
                    tap.slope * (value_at[(*origin[:along], k, *origin[along + 1 :])] - first)
                    for k, tap in enumerate(self.axes[along])
                    if k
                )
                terms.append(
                    product(self.axes[axis][origin[axis]].weight for axis in others) * rise
                )
        return total(terms)
