"""MegEngine's functions, with its signatures, defaults and conventions.

Replace `import megengine.functional as F` with `import megjax.megengine as F`. As in MegEngine, the
functions are also under `F.nn` and `F.vision`. Arrays are JAX's, and MegEngine's bugs are not kept.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from megjax.core.arguments import Arguments, Integer, Sizes
from megjax.pooling import api as pooling
from megjax.repeating import api as repeating
from megjax.roi import api as roi
from megjax.sampling import api as sampling

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_max_pool2d",
    "avg_pool2d",
    "max_pool2d",
    "remap",
    "repeat",
    "roi_align",
    "roi_pooling",
    "tile",
    "warp_affine",
    "warp_perspective",
]

nn = vision = sys.modules[__name__]


def max_pool2d(
    inp: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0
) -> jax.Array:
    """`megjax.max_pool2d`."""
    return pooling.max_pool2d(inp, kernel_size, stride, padding)


def avg_pool2d(
    inp: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    mode: str = "average_count_exclude_padding",
) -> jax.Array:
    """`megjax.avg_pool2d`. Mode `"average"` counts the padding."""
    mode = Arguments("avg_pool2d").choice(
        "mode", mode, ("average", "average_count_exclude_padding")
    )
    return pooling.avg_pool2d(
        inp, kernel_size, stride, padding, count_include_pad=mode == "average"
    )


def adaptive_avg_pool2d(inp: ArrayLike, oshp: Sizes) -> jax.Array:
    """One ordinary pooling, with stride `n // m` and the window that then ends at the last cell."""
    return _adaptive("adaptive_avg_pool2d", pooling.avg_pool2d, inp, oshp)


def adaptive_max_pool2d(inp: ArrayLike, oshp: Sizes) -> jax.Array:
    """Max pooling over the windows of `adaptive_avg_pool2d` in this module."""
    return _adaptive("adaptive_max_pool2d", pooling.max_pool2d, inp, oshp)


def roi_pooling(
    inp: ArrayLike, rois: ArrayLike, output_shape: Sizes, mode: str = "max", scale: float = 1.0
) -> jax.Array:
    """`megjax.roi_pool`."""
    return roi.roi_pool(inp, rois, output_shape, mode=mode, spatial_scale=scale)


def roi_align(
    inp: ArrayLike,
    rois: ArrayLike,
    output_shape: Sizes,
    mode: str = "average",
    spatial_scale: float = 1.0,
    sample_points: Sizes = 2,
    aligned: bool = True,
) -> jax.Array:
    """`megjax.roi_align`, except that cells outside are 0 and a box's smallest length is 0."""
    samples = Arguments("roi_align").sizes("sample_points", sample_points, 2)
    return roi.aligner(output_shape, mode, spatial_scale, samples, aligned, "NCHW", True)(rois, inp)


def remap(
    inp: ArrayLike,
    map_xy: ArrayLike,
    border_mode: str = "replicate",
    scalar: float = 0.0,
    interp_mode: str = "linear",
) -> jax.Array:
    """`megjax.remap`."""
    return sampling.remap(
        inp, map_xy, interpolation=interp_mode, border=border_mode, fill_value=scalar, layout="NCHW"
    )


def warp_affine(
    inp: ArrayLike,
    mat: ArrayLike,
    out_shape: Sizes,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NHWC",
    interp_mode: str = "linear",
) -> jax.Array:
    """`megjax.warp_affine`. Note the default format."""
    return sampling.warp_affine(
        inp,
        mat,
        out_shape,
        interpolation=interp_mode,
        border=border_mode,
        fill_value=border_val,
        layout=format,
    )


def warp_perspective(
    inp: ArrayLike,
    mat: ArrayLike,
    out_shape: Sizes,
    mat_idx: ArrayLike | None = None,
    border_mode: str = "replicate",
    border_val: float = 0.0,
    format: str = "NCHW",
    interp_mode: str = "linear",
) -> jax.Array:
    """`megjax.warp_perspective`, where `mat_idx` is `image_index`."""
    return sampling.warp_perspective(
        inp,
        mat,
        out_shape,
        interpolation=interp_mode,
        border=border_mode,
        fill_value=border_val,
        layout=format,
        image_index=mat_idx,
    )


def repeat(inp: ArrayLike, repeats: Integer, axis: Integer | None = None) -> jax.Array:
    """`megjax.repeat`."""
    return repeating.repeat(inp, repeats, axis)


def tile(inp: ArrayLike, reps: Sizes) -> jax.Array:
    """`megjax.tile`."""
    return repeating.tile(inp, reps)


def _adaptive(function: str, pool: Callable[..., jax.Array], inp: Any, oshp: Sizes) -> jax.Array:
    arguments, shape = Arguments(function), np.shape(inp)
    counts = arguments.sizes("oshp", oshp, 2)
    if len(shape) != 4:
        raise arguments.shape("inp", "(N, C, H, W)", shape)
    stride = tuple(size // count for size, count in zip(shape[2:], counts, strict=True))
    if 0 in stride:
        hint = f" megjax.{function} can also enlarge."
        raise arguments.invalid("oshp", f"at most the input's size {shape[2:]}", oshp, hint)
    kernel = tuple(n - (m - 1) * s for n, m, s in zip(shape[2:], counts, stride, strict=True))
    return pool(inp, kernel, stride)
