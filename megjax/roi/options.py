"""The box operators' static arguments, and the sizes that follow from them."""

import math
from dataclasses import dataclass
from typing import Any

from megjax.core.layouts import Layout
from megjax.core.problem import Problem
from megjax.core.scalars import compute_dtype


@dataclass(frozen=True)
class Alignment:
    """How `roi_align` samples a bin.

    Attributes:
      samples: per axis; 0 adapts to the bin's size.
      zeros_outside: MegEngine's edge rule, in place of torchvision's.
    """

    samples: tuple[int, ...]
    aligned: bool
    zeros_outside: bool = False


@dataclass(frozen=True)
class Regions:
    """What to pool, and how.

    Attributes:
      scales: one for each feature map.
      alignment: None for `roi_pool`, whose bins are whole cells.
      min_areas: for each feature map, the smallest area of a box that may read it. A box reads the
        one with the largest such bound.
    """

    function: str
    layout: Layout
    output_size: tuple[int, ...]
    mode: str
    scales: tuple[float, ...]
    alignment: Alignment | None = None
    min_areas: tuple[float, ...] = (-math.inf,)
    return_indices: bool = False

    @property
    def loops_on_data(self) -> bool:
        return self.alignment is None or 0 in self.alignment.samples


@dataclass(frozen=True)
class Extents:
    """A problem's sizes. `boxes` and each of `images` include the `vmap` axes."""

    boxes: tuple[int, ...]
    images: tuple[tuple[int, ...], ...]
    sizes: tuple[tuple[int, ...], ...]
    channels: int
    dtype: Any
    wide: Any

    @property
    def pixels(self) -> tuple[int, ...]:
        return tuple(math.prod(size) for size in self.sizes)


def extents_of(problem: Problem) -> Extents:
    regions: Regions = problem.options
    leading = problem.batch_rank + 1
    # The boxes' gradient has one more primal in front, shaped like the boxes.
    primals = problem.primals[problem.primals[0].ndim == leading + 1 :]
    *features, rois = primals[: len(regions.scales) + 1]
    return Extents(
        boxes=problem.output.shape[:leading],
        images=tuple(feature.shape[:leading] for feature in features),
        sizes=tuple(regions.layout.spatial_shape(feature.shape) for feature in features),
        channels=regions.layout.size("C", features[0].shape),
        dtype=features[0].dtype,
        wide=compute_dtype(features[0].dtype, rois.dtype),
    )
