"""Slow, obvious NumPy versions of the operators. They share no code with megjax.

Each works in float64 on channels-first arrays, and returns a `Result`.
"""

from tests.oracle.boxes import multiscale_roi_align, roi_align, roi_pool
from tests.oracle.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    max_pool,
    max_unpool,
)
from tests.oracle.repeating import repeat, tile
from tests.oracle.sampling import grid_sample, remap, warp_affine, warp_perspective

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "grid_sample",
    "max_pool",
    "max_unpool",
    "multiscale_roi_align",
    "remap",
    "repeat",
    "roi_align",
    "roi_pool",
    "tile",
    "warp_affine",
    "warp_perspective",
]
