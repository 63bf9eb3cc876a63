"""What one bin of one box computes. Elementwise, for XLA and for kernels.

The caller supplies memory access and the loop over samples, which differ between back ends.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import scalars
from megjax.core.scalars import Lanes, Value, all_of, is_finite
from megjax.core.stencil import Read, Stencil
from megjax.roi.options import Extents, Regions
from megjax.roi.spans import SPARE_SAMPLES, Cells, Samples, Span

# Folds a function of (sample number, state) over a span's samples.
type Loop = Callable[[Span, Callable[[Value, Any], Any], Any], Any]

# Takes a state, a pixel's offset, whether it counts, and its share, and returns the new state.
type Deposit = Callable[[Any, jax.Array, Value, Lanes], Any]

UNROLLED_SAMPLES = 2


def rolled_loop(span: Span, body: Callable[[Value, Any], Any], state: Any) -> Any:
    """For scalars, where each bin has a trip count of its own, or for a static count."""
    return lax.fori_loop(0, span.count, lambda sample, state: body(jnp.int32(sample), state), state)


def own_loop(span: Span, body: Callable[[Value, Any], Any], state: Any) -> Any:
    """`rolled_loop`, unless there are only a few samples."""
    if isinstance(span.count, int) and span.count <= UNROLLED_SAMPLES:
        return functools.reduce(lambda state, sample: body(sample, state), range(span.count), state)
    return rolled_loop(span, body, state)


def by_level(level: Value, values: Sequence[Value]) -> Value:
    if isinstance(level, int):
        return values[level]
    chosen = values[0]
    for number, value in enumerate(values[1:], 1):
        chosen = jnp.where(level == number, value, chosen)
    return chosen


@dataclass(frozen=True)
class Bin:
    """A bin of a box.

    Attributes:
      image: in bounds, even if the box is not `valid`.
      choice_stride: the saved choice of a maximum is `row * choice_stride + column`.
    """

    level: Value
    image: jax.Array
    valid: jax.Array
    scale: Value
    rows: Span
    columns: Span
    choice_stride: int
    dtype: Any
    wide: Any
    smooth: bool = False

    @classmethod
    def of_box(
        cls,
        regions: Regions,
        extents: Extents,
        box: Sequence[jax.Array],
        index: Sequence[jax.Array],
        smooth: bool = False,
        level: Value = None,
    ) -> Self:
        """`level` may give the box's own, if it is known while tracing."""
        image, left, top, right, bottom = (value.astype(extents.wide) for value in box)
        if level is None:
            level = _level(regions, (right - left) * (bottom - top))
        scale = by_level(level, [jnp.asarray(s, extents.wide) for s in regions.scales])
        edges = [(top * scale, bottom * scale), (left * scale, right * scale)]
        images = jnp.asarray(extents.images[0][-1]).astype(extents.wide)
        # A length is finite only if both its ends are. Halves keep it from overflowing.
        shrink = 1 if regions.alignment else 0.5
        lengths = (is_finite(high * shrink - low * shrink) for low, high in edges)
        valid = all_of([image >= 0, image < images, *lengths])

        spans: list[Span] = []
        for axis, (low, high) in enumerate(edges):
            size = by_level(level, [sizes[axis] for sizes in extents.sizes])
            low, high = jnp.where(valid, low, 0), jnp.where(valid, high, 0)
            where = low, high, index[axis], regions.output_size[axis], size, valid
            if regions.alignment is None:
                spans.append(Cells.of_bin(*where))
            else:
                spans.append(
                    Samples.of_bin(*where, regions.alignment, regions.alignment.samples[axis])
                )

        stride = max(width for _, width in extents.sizes)
        if regions.alignment is not None:
            stride = regions.alignment.samples[1] or stride + SPARE_SAMPLES
        image = jnp.where(valid, image, 0).astype(jnp.int32)
        return cls(
            level,
            image,
            valid,
            scale,
            spans[0],
            spans[1],
            stride,
            extents.dtype,
            extents.wide,
            smooth,
        )

    @property
    def pixels(self) -> Value:
        """How many pixels an image has on the box's level."""
        return self.rows.size * self.columns.size

    def average(self, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
        def add(stencil: Stencil, _: Any, totals: Lanes) -> Lanes:
            return [t + value for t, value in zip(totals, stencil.blend(read), strict=True)]

        totals = self.fold(loop, add, zeros)
        if jnp.issubdtype(self.dtype, jnp.integer):
            return [self._pixels([scalars.divide(t, self._divisor) for t in totals])]
        share = 1 / self._divisor
        return [self._pixels([total * share for total in totals])]

    def maximum(self, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
        def keep(stencil: Stencil, sample: tuple[Value, Value], bests: Lanes) -> Lanes:
            exists = self._has(sample)
            values = [jnp.where(exists, value, -jnp.inf) for value in stencil.blend(read)]
            return [jnp.maximum(best, value) for best, value in zip(bests, values, strict=True)]

        bests = self.fold(loop, keep, [zero - jnp.inf for zero in zeros])
        return [self._pixels([jnp.where(self._has((0, 0)), best, 0) for best in bests])]

    def maximum_with_choice(self, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
        def keep(stencil: Stencil, sample: tuple[Value, Value], state: Any) -> Any:
            exists, here, updated = self._has(sample), self._choice(sample), []
            for (best, choice), value in zip(state, stencil.blend(read), strict=True):
                wins = exists & scalars.beats(value, best)
                updated.append((jnp.where(wins, value, best), jnp.where(wins, here, choice)))
            return updated

        filled = self._has((0, 0))
        first = jnp.where(filled, self._choice((0, 0)), -1)
        state = self.fold(loop, keep, [(z - jnp.inf, z.astype(jnp.int32) + first) for z in zeros])
        bests = [jnp.where(filled, best, 0) for best, _ in state]
        return [self._pixels(bests), [choice for _, choice in state]]

    def select(self, read: Read, choice: jax.Array) -> list[Lanes]:
        """The maximum with its winner fixed, which is linear."""
        return [self._pixels(self._chosen(choice)[0].blend(read))]

    def spread(
        self,
        deposit: Deposit,
        loop: Loop,
        state: Any,
        cotangent: Lanes,
        choice: jax.Array | None = None,
    ) -> Any:
        """The transpose of `average`, or with a choice, of `select`."""

        def add(stencil: Stencil, _: Any, state: Any) -> Any:
            return _deposit_taps(deposit, stencil, cotangent, state)

        if choice is not None:
            return add(*self._chosen(choice), state)
        cotangent = [value * (1 / self._divisor) for value in cotangent]
        return self.fold(loop, add, state)

    def spread_by_samples(
        self, deposit: Deposit, loop: Loop, state: Any, cotangent: Lanes, choice: jax.Array
    ) -> Any:
        """`spread` with a choice, for channels that must all go to the same pixel at once."""

        def add(stencil: Stencil, sample: tuple[Value, Value], state: Any) -> Any:
            won = [jnp.where(choice == self._choice(sample), value, 0) for value in cotangent]
            return _deposit_taps(deposit, stencil, won, state)

        return self.fold(loop, add, state)

    def corner_gradients(
        self,
        read: Read,
        loop: Loop,
        zero: jax.Array,
        cotangent: Lanes,
        choice: jax.Array | None = None,
        reduce: Callable[[jax.Array], jax.Array] = lambda value: value,
    ) -> list[jax.Array]:
        """The gradient of x1, y1, x2 and y2. `reduce` sums over channels that share an array."""

        def add(stencil: Stencil, sample: tuple[Value, Value], totals: Any) -> list[jax.Array]:
            down, across = stencil.slopes(read, cotangent)
            near = [jnp.where(self._has(sample), slope, 0) for slope in (across, down)]
            spans: Any = (self.columns, self.rows)
            far = [
                slope * span.far_share(s)
                for slope, span, s in zip(near, spans, sample[::-1], strict=True)
            ]
            return [total + reduce(term) for total, term in zip(totals, near + far, strict=True)]

        if choice is None:
            totals, scale = self.fold(loop, add, [zero] * 4), self.scale / self._divisor
        else:
            totals, scale = add(*self._chosen(choice), [zero] * 4), self.scale
        across, down, right, bottom = (total * scale for total in totals)
        return [across - right, down - bottom, right, bottom]

    @property
    def _divisor(self) -> jax.Array:
        return self.rows.divisor(self.wide) * self.columns.divisor(self.wide)

    def _pixels(self, values: Lanes) -> Lanes:
        return [scalars.to_pixel(value, self.dtype) for value in values]

    def _has(self, sample: tuple[Value, Value]) -> Value:
        return self.rows.has(sample[0]) & self.columns.has(sample[1])

    def _choice(self, sample: tuple[Value, Value]) -> Value:
        return (self.rows.origin + sample[0]) * self.choice_stride + self.columns.origin + sample[1]

    def _stencil(self, *axes: Any) -> Stencil:
        return Stencil(axes, (self.rows.size, self.columns.size), smooth=self.smooth)

    def _chosen(self, choice: jax.Array) -> tuple[Stencil, tuple[Value, Value]]:
        row = scalars.quotient(jnp.maximum(choice, 0), self.choice_stride)
        sample = row - self.rows.origin, choice - row * self.choice_stride - self.columns.origin
        taps = self.rows.taps(sample[0], choice >= 0), self.columns.taps(sample[1], True)
        return self._stencil(*taps), sample

    def fold(
        self, loop: Loop, step: Callable[[Stencil, tuple[Value, Value], Any], Any], state: Any
    ) -> Any:
        def along_row(row: Value, state: Any) -> Any:
            row_taps = self.rows.taps(row, self.rows.has(row))

            def at_sample(column: Value, state: Any) -> Any:
                column_taps = self.columns.taps(column, self.columns.has(column))
                return step(self._stencil(row_taps, column_taps), (row, column), state)

            return loop(self.columns, at_sample, state)

        return loop(self.rows, along_row, state)


def _deposit_taps(deposit: Deposit, stencil: Stencil, cotangent: Lanes, state: Any) -> Any:
    for offset, counts, shares in stencil.spread(cotangent):
        state = deposit(state, offset, counts, shares)
    return state


def _level(regions: Regions, area: jax.Array) -> Value:
    """Compares areas, where a logarithm could round a box on a boundary into the wrong level."""
    finest, *others = sorted(range(len(regions.scales)), key=regions.min_areas.__getitem__)
    level: Value = finest
    for other in others:
        level = jnp.where(area >= regions.min_areas[other], other, level).astype(jnp.int32)
    return level
