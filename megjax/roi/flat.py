"""Folds the `vmap` axes into the images and the boxes, which is all that tuned algorithms know."""

import math

import jax
import jax.numpy as jnp

from megjax.core.problem import Problem
from megjax.core.tables import flat_index
from megjax.roi.options import extents_of


def fold(problem: Problem, array: jax.Array) -> jax.Array:
    """`(images or boxes, pixels, channels)`, or with channels first, as the layout has it."""
    count, channels = math.prod(array.shape[:-3]), extents_of(problem).channels
    if problem.options.layout.channels_last:
        return array.reshape(count, -1, channels)
    return array.reshape(count, channels, -1)


def fold_per_box(problem: Problem, array: jax.Array) -> jax.Array:
    return fold(problem, jnp.broadcast_to(array, problem.output.shape))


def fold_boxes(problem: Problem, rois: jax.Array) -> jax.Array:
    return jnp.broadcast_to(rois, (*extents_of(problem).boxes, 5)).reshape(-1, 5)


def first_images(problem: Problem) -> jax.Array | None:
    """`(boxes, levels)`: where each box's own batch starts among a level's folded images."""
    extents = extents_of(problem)
    if all(math.prod(images[:-1]) == 1 for images in extents.images):
        return None
    starts = [
        flat_index((*images[:-1], 1), extents.boxes) * images[-1] for images in extents.images
    ]
    return jnp.stack(starts, -1).reshape(-1, len(starts))
