"""Differentiable vision operators for JAX, after MegEngine."""

from megjax import megengine
from megjax.core.explain import explain
from megjax.core.layouts import convert_layout
from megjax.core.policy import execution_policy
from megjax.pooling.api import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from megjax.repeating.api import repeat, tile
from megjax.roi.api import multiscale_roi_align, roi_align, roi_pool
from megjax.sampling.api import grid_sample, remap, warp_affine, warp_perspective
from megjax.sampling.grids import affine_grid
from megjax.version import __version__

__all__ = [
    "__version__",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "convert_layout",
    "execution_policy",
    "explain",
    "grid_sample",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "megengine",
    "multiscale_roi_align",
    "remap",
    "repeat",
    "roi_align",
    "roi_pool",
    "tile",
    "warp_affine",
    "warp_perspective",
]
