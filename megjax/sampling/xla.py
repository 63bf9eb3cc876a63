"""The general sampling algorithms. Batch axes stay apart, so XLA can partition them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from megjax.core.exact_sums import anchors, exact_sum
from megjax.core.problem import Problem
from megjax.core.scalars import Lanes, Value
from megjax.core.tables import positions, take_rows, update_rows
from megjax.sampling.geometry import Site
from megjax.sampling.options import Sampling, extents_of


class Sites:
    """Every output pixel at once, in arrays shaped `(*batch, items, *output_size, channels)`."""

    def __init__(
        self, problem: Problem, coordinates: jax.Array, image_index: jax.Array | None = None
    ) -> None:
        self.sampling: Sampling = problem.options
        self.extents = extents = extents_of(problem)
        self.leading, rank = problem.batch_rank + 1, len(extents.output_size)

        coordinates = coordinates.astype(extents.wide)
        if self.sampling.has_matrix:
            entries = math.prod(coordinates.shape[-2:])
            coordinates = coordinates.reshape(*coordinates.shape[:-2], *[1] * rank, entries)
        entries_of = jnp.split(coordinates, coordinates.shape[-1], -1)

        # Indexed images are all rows of one table. Otherwise each item has a table of its own.
        self.image, present = None, True
        if image_index is not None:
            self.image = jnp.clip(image_index, 0, extents.images[-1] - 1)
            present = self.per_item(self.image == image_index)
        self.tables = extents.images if image_index is None else extents.images[:-1]
        self.rows = extents.image_pixels * (1 if image_index is None else extents.images[-1])

        pixel = positions(extents.output_size)
        self.site = Site(
            self.sampling,
            extents.image_size,
            extents.dtype,
            entries_of,
            pixel,
            present,
            smooth=True,
        )

    def per_item(self, values: jax.Array) -> Value:
        return values.reshape(*values.shape, *[1] * (len(self.extents.output_size) + 1))

    def row(self, offset: jax.Array) -> jax.Array:
        if self.image is None:
            return offset
        return self.per_item(self.image) * self.extents.image_pixels + offset

    def channels_last(self, array: jax.Array) -> jax.Array:
        return (
            array if self.sampling.layout.channels_last else jnp.moveaxis(array, self.leading, -1)
        )

    def in_layout(self, array: jax.Array) -> jax.Array:
        return (
            array if self.sampling.layout.channels_last else jnp.moveaxis(array, -1, self.leading)
        )

    def reader(self, x: jax.Array) -> Callable[[jax.Array], Lanes]:
        table = self.channels_last(x).reshape(*self.tables, self.rows, self.extents.channels)
        # Widened first, so that a derived gradient is summed in the wide type too.
        table = table.astype(self.extents.wide)
        return lambda offset: [take_rows(table, self.row(offset))]

    def scatter(
        self, cotangent: jax.Array, dtype: Any, rounded: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        extents = self.extents
        table = jnp.zeros((*self.tables, self.rows, extents.channels), dtype)
        for offset, _, (share,) in self.site.spread([cotangent.astype(extents.wide)]):
            table = update_rows(table, self.row(offset), rounded(share))
        return self.in_layout(table.reshape(*extents.images, *extents.image_size, extents.channels))

    def anchors(self, cotangent: jax.Array) -> jax.Array:
        """`(*batch, items, channels)`, from a channels-last cotangent."""
        if self.image is not None:
            return anchors(cotangent, self.image, self.extents.images)
        one_item = jnp.expand_dims(cotangent, self.leading)
        plane = jnp.zeros((*self.extents.items, 1), jnp.int32)
        return anchors(one_item, plane, (*self.extents.images, 1))[..., 0, :]


def sample(problem: Problem, x: jax.Array, *where: jax.Array) -> jax.Array:
    sites = Sites(problem, *where)
    return sites.in_layout(sites.site.sample(sites.reader(x))[0])


def image_gradient(problem: Problem, cotangent: jax.Array, *where: jax.Array) -> jax.Array:
    sites = Sites(problem, *where)
    return sites.scatter(sites.channels_last(cotangent), sites.extents.wide, lambda share: share)


def exact_image_gradient(problem: Problem, cotangent: jax.Array, *where: jax.Array) -> Any:
    sites = Sites(problem, *where)
    cotangent = sites.channels_last(cotangent)
    anchor = jnp.expand_dims(sites.anchors(cotangent), range(sites.leading, cotangent.ndim - 1))
    return exact_sum(
        lambda rounding: sites.scatter(cotangent, jnp.float64, lambda s: rounding(s, anchor)),
        sites.extents.dtype,
    )


def coordinates_gradient(
    problem: Problem, cotangent: jax.Array, x: jax.Array, *where: jax.Array
) -> jax.Array:
    sites = Sites(problem, *where)
    cotangent = sites.channels_last(cotangent).astype(sites.extents.wide)
    slopes = sites.site.slopes(sites.reader(x), [cotangent])
    entries = sites.site.pull_back([slope.sum(-1, keepdims=True) for slope in slopes])
    if not sites.sampling.has_matrix:
        return jnp.concatenate(entries, -1)
    sums = [entry.sum(range(sites.leading, entry.ndim)) for entry in entries]
    return jnp.stack(sums, -1).reshape(*sites.extents.items, *where[0].shape[-2:])
