"""The general box algorithms: every bin at once, one sample at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.exact_sums import anchors, exact_sum
from megjax.core.problem import Problem
from megjax.core.scalars import Lanes, Value, pin
from megjax.core.stencil import Read
from megjax.core.tables import positions, take_rows, update_rows
from megjax.roi.bins import Bin, by_level, own_loop, rolled_loop
from megjax.roi.options import Regions, extents_of
from megjax.roi.spans import SPARE_SAMPLES, Span


class Bins:
    """Arrays shaped `(*batch, boxes, rows, columns, channels)`, and one table of all levels."""

    def __init__(self, problem: Problem, rois: jax.Array) -> None:
        self.problem = problem
        self.regions: Regions = problem.options
        self.extents = extents = extents_of(problem)
        box = [rois[..., entry, None, None, None] for entry in range(5)]
        self.bin = Bin.of_box(
            self.regions, extents, box, positions(self.regions.output_size), smooth=True
        )
        self.shape = (*extents.boxes, *self.regions.output_size, extents.channels)
        self.batch = jnp.broadcast_shapes(*(images[:-1] for images in extents.images))
        self.images = extents.images[0][-1]
        self.starts = [0, *itertools.accumulate(self.images * pixels for pixels in extents.pixels)]

    # A transpose is pinned, or it would be fused into each gather and ruin its locality.
    def channels_last(self, array: jax.Array) -> jax.Array:
        return array if self.regions.layout.channels_last else pin(jnp.moveaxis(array, -3, -1))

    def in_layout(self, array: jax.Array) -> jax.Array:
        return array if self.regions.layout.channels_last else jnp.moveaxis(pin(array), -1, -3)

    def row(self, offset: jax.Array) -> jax.Array:
        starts = [jnp.asarray(start, jnp.int32) for start in self.starts[:-1]]
        row: jax.Array = (
            by_level(self.bin.level, starts) + self.bin.image * self.bin.pixels + offset
        )
        return jnp.broadcast_to(row, (*row.shape[:-3], *self.shape[-3:-1], row.shape[-1]))

    def reader(self, features: Sequence[jax.Array]) -> Read:
        tables = []
        for feature, pixels in zip(features, self.extents.pixels, strict=True):
            rows = (self.images * pixels, self.extents.channels)
            table = self.channels_last(feature).reshape(*feature.shape[:-4], *rows)
            tables.append(jnp.broadcast_to(table, self.batch + rows))
        table = jnp.concatenate(tables, -2).astype(self.extents.wide)
        return lambda offset: [take_rows(table, self.row(offset))]

    def loop(self, span: Span, body: Callable[[Value, Any], Any], state: Any) -> Any:
        if isinstance(span.count, int):
            # A backward writes out every tap's share, so it takes one sample at a time.
            return (rolled_loop if self.problem.call.like else own_loop)(span, body, state)
        longest = span.count.max()
        if not self.problem.reversible:
            return lax.fori_loop(jnp.int32(0), longest, body, state)

        @jax.checkpoint
        def if_needed(sample: jax.Array, state: Any) -> Any:
            return lax.cond(sample < longest, body, lambda _, state: state, sample, state)

        bound = max(map(max, self.extents.sizes)) + SPARE_SAMPLES
        return lax.fori_loop(0, bound, lambda s, state: if_needed(jnp.int32(s), state), state)

    def scatter(
        self,
        dtype: Any,
        rounded: Callable[[jax.Array], jax.Array],
        cotangent: jax.Array,
        *choice: jax.Array,
    ) -> list[jax.Array]:
        def deposit(table: jax.Array, offset: jax.Array, _: Value, shares: Lanes) -> jax.Array:
            return update_rows(table, self.row(offset), rounded(shares[0]))

        extents = self.extents
        table = jnp.zeros((*self.batch, self.starts[-1], extents.channels), dtype)
        cotangents = [self.channels_last(cotangent).astype(extents.wide)]
        table = self.bin.spread(
            deposit, self.loop, table, cotangents, *map(self.channels_last, choice)
        )
        return [
            self.in_layout(
                lax.slice_in_dim(table, start, stop, axis=-2).reshape(
                    *self.batch, self.images, *size, extents.channels
                )
            )
            for (start, stop), size in zip(
                itertools.pairwise(self.starts), extents.sizes, strict=True
            )
        ]

    def anchors(self, cotangent: jax.Array) -> jax.Array:
        """`(*batch, boxes, channels)`."""
        planes = tuple(
            min(sizes)
            for sizes in zip(*(images[:-1] for images in self.extents.images), strict=True)
        )
        return anchors(
            self.channels_last(cotangent), self.bin.image[..., 0, 0, 0], (*planes, self.images)
        )


def split_operands(
    problem: Problem, operands: Sequence[jax.Array]
) -> tuple[Sequence[jax.Array], jax.Array, Sequence[jax.Array]]:
    """The feature maps, the boxes, and the saved choice if there is one."""
    levels = len(problem.options.scales)
    return operands[:levels], operands[levels], operands[levels + 1 :]


def pool(
    reduce: Callable[..., list[Lanes]], problem: Problem, *operands: jax.Array
) -> list[jax.Array]:
    features, rois, _ = split_operands(problem, operands)
    bins = Bins(problem, rois)
    results = reduce(
        bins.bin, bins.reader(features), bins.loop, [jnp.zeros(bins.shape, bins.extents.wide)]
    )
    return [bins.in_layout(lanes[0]) for lanes in results]


def select(problem: Problem, *operands: jax.Array) -> jax.Array:
    features, rois, (choice,) = split_operands(problem, operands)
    bins = Bins(problem, rois)
    return bins.in_layout(bins.bin.select(bins.reader(features), bins.channels_last(choice))[0][0])


def feature_gradients(
    problem: Problem, cotangent: jax.Array, rois: jax.Array, *choice: jax.Array
) -> list[jax.Array]:
    bins = Bins(problem, rois)
    return bins.scatter(bins.extents.wide, lambda share: share, cotangent, *choice)


def exact_feature_gradients(
    problem: Problem, cotangent: jax.Array, rois: jax.Array, *choice: jax.Array
) -> Any:
    bins = Bins(problem, rois)
    anchor = bins.anchors(cotangent)[..., None, None, :]
    return exact_sum(
        lambda rounding: bins.scatter(
            jnp.float64, lambda s: rounding(s, anchor), cotangent, *choice
        ),
        cotangent.dtype,
    )


def box_gradients(problem: Problem, cotangent: jax.Array, *operands: jax.Array) -> jax.Array:
    features, rois, choice = split_operands(problem, operands)
    bins = Bins(problem, rois)
    wide = bins.extents.wide
    corners = bins.bin.corner_gradients(
        bins.reader(features),
        bins.loop,
        jnp.zeros((*bins.shape[:-1], 1), wide),
        [bins.channels_last(cotangent).astype(wide)],
        bins.channels_last(choice[0]) if choice else None,
        reduce=lambda value: value.sum(-1, keepdims=True),
    )
    return as_boxes(jnp.concatenate(corners, -1).sum((-3, -2)))


def as_boxes(corners: jax.Array) -> jax.Array:
    """Puts the image index's gradient, which is 0, in front of the corners'."""
    return jnp.pad(corners, [(0, 0)] * (corners.ndim - 1) + [(1, 0)])
