"""The sampler's static arguments, and the sizes that follow from them."""

import math
from dataclasses import dataclass
from typing import Any

from megjax.core.layouts import Layout
from megjax.core.problem import Problem
from megjax.core.scalars import compute_dtype

INTERPOLATIONS = ("nearest", "linear", "cubic")
BORDERS = ("constant", "replicate", "reflect", "reflect_101", "wrap")
TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


@dataclass(frozen=True)
class Sampling:
    """What to sample, and how.

    Attributes:
      rule: what the coordinates operand is. A "map" is in pixels. A "grid" spans the image's outer
        edges from -1 to 1, and "corners" its outer pixel centres. "affine" and "perspective" are
        matrices.
      output_size: given only with a matrix.
      indexed: an operand after the coordinates picks each item's image.
      undefined_value: the result at a NaN coordinate.
    """

    function: str
    rule: str
    interpolation: str
    border: str
    fill_value: float
    layout: Layout
    output_size: tuple[int, ...] = ()
    indexed: bool = False
    undefined_value: float = math.nan

    def __eq__(self, other: object) -> bool:
        # A dataclass's own test would find NaN unequal to itself, and so miss every cache.
        return isinstance(other, Sampling) and vars(self) == vars(other)

    @property
    def has_matrix(self) -> bool:
        return self.rule in ("affine", "perspective")

    @property
    def is_normalized(self) -> bool:
        return self.rule in ("grid", "corners")

    @property
    def coordinates_name(self) -> str:
        return "matrix" if self.has_matrix else "grid" if self.is_normalized else "map_xy"


@dataclass(frozen=True)
class Extents:
    """A problem's sizes. An *item* is one output image."""

    items: tuple[int, ...]
    images: tuple[int, ...]
    channels: int
    image_size: tuple[int, ...]
    output_size: tuple[int, ...]
    dtype: Any
    wide: Any

    @property
    def image_pixels(self) -> int:
        return math.prod(self.image_size)

    @property
    def output_pixels(self) -> int:
        return math.prod(self.output_size)


def extents_of(problem: Problem) -> Extents:
    layout: Layout = problem.options.layout
    # Counted from the end, since the map's gradient has one more primal in front.
    image, coordinates = problem.primals[-2 - problem.options.indexed :][:2]
    leading = problem.batch_rank + 1
    return Extents(
        items=problem.output.shape[:leading],
        images=image.shape[:leading],
        channels=layout.size("C", image.shape),
        image_size=layout.spatial_shape(image.shape),
        output_size=layout.spatial_shape(problem.output.shape),
        dtype=image.dtype,
        wide=compute_dtype(image.dtype, coordinates.dtype),
    )
