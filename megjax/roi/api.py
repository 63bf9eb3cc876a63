"""The public box functions."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from megjax.core.arguments import Arguments, Sizes, is_sequence
from megjax.core.dispatch import dispatcher
from megjax.core.layouts import PLAIN_LAYOUTS, parse_layout
from megjax.core.policy import current_policy
from megjax.core.problem import Call
from megjax.roi.options import Alignment, Regions
from megjax.roi.primitives import ROI_ALIGN, ROI_POOL

_MAX_SAMPLING_RATIO = 1024


def roi_pool(
    x: ArrayLike,
    rois: ArrayLike,
    output_size: Sizes,
    *,
    mode: str = "max",
    spatial_scale: float = 1.0,
    return_indices: bool = False,
    layout: str | None = "NCHW",
) -> jax.Array | Any:
    """Pools the whole cells inside each box to a fixed size.

    Corners are scaled and rounded, with halves away from zero, and both ends are inclusive. A bin
    with no cells gives 0. A box with a non-finite corner, or an image index outside `[0, N)`, gives
    zeros and no gradient, so use index -1 to pad a list of boxes. The boxes' gradient is zero.

    Args:
      x: `(N, C, H, W)`, or as `layout` says. float32, bfloat16, float16, float64, int8 or uint8.
      rois: `(M, 5)`: image index, x1, y1, x2, y2. Half precision is an error.
      output_size: the number of bins: an integer, or `(rows, columns)`.
      mode: `"max"` or `"average"`.
      spatial_scale: what takes the boxes' units to cells of `x`.
      return_indices: also return each maximum's int32 index, `h * W + w`, or -1 for an empty bin.
      layout: `"NCHW"` or `"NHWC"`.

    Returns:
      `(M, C, rows, columns)` in the layout and dtype of `x`, and with `return_indices` a second
      array.

    Example:
      >>> x, rois = jnp.arange(16.0).reshape(1, 1, 4, 4), jnp.array([[0.0, 0, 0, 3, 1]])
      >>> megjax.roi_pool(x, rois, (1, 2)).tolist()
      [[[[5.0, 7.0]]]]
    """
    return _roi_pool(output_size, mode, spatial_scale, return_indices, layout)(rois, x)


def roi_align(
    x: ArrayLike,
    rois: ArrayLike,
    output_size: Sizes,
    *,
    mode: str = "average",
    spatial_scale: float = 1.0,
    sampling_ratio: Sizes = 2,
    aligned: bool = True,
    layout: str | None = "NCHW",
) -> jax.Array:
    """Pools bilinear samples inside each box to a fixed size, by torchvision's rule.

    Gradients reach `x` and the boxes' corners. The arguments not listed here are those of
    `roi_pool`, and boxes are padded in the same way.

    Args:
      mode: `"average"` or `"max"`, over each bin's samples.
      sampling_ratio: samples per bin along each axis: an integer or a pair. 0 or -1 takes about one
        per cell.
      aligned: put pixel centres at the halves, rather than at the integers. If False, a box is also
        at least one cell long.

    Example:
      >>> x, rois = jnp.arange(16.0).reshape(1, 1, 4, 4), jnp.array([[0.0, 1, 1, 3, 3]])
      >>> megjax.roi_align(x, rois, 2).tolist()
      [[[[5.0, 6.0], [9.0, 10.0]]]]
    """
    return aligner(output_size, mode, spatial_scale, sampling_ratio, aligned, layout, False)(
        rois, x
    )


def multiscale_roi_align(
    features: Sequence[ArrayLike],
    rois: ArrayLike,
    output_size: Sizes,
    *,
    spatial_scales: Sequence[float],
    canonical_size: float = 224,
    canonical_level: int = 4,
    sampling_ratio: Sizes = 2,
    aligned: bool = True,
    layout: str | None = "NCHW",
) -> jax.Array:
    """`roi_align` on a feature pyramid, where each box reads only the level that suits its size.

    A box's level is `floor(canonical_level + log2(sqrt(area) / canonical_size))`, clipped to the
    levels given. The arguments not listed here are those of `roi_align`.

    Args:
      features: one array per level, all with the same batch size, channels and dtype.
      spatial_scales: one per level. The level of scale s is `-log2(s)`.
      canonical_size: the side of a square box that just reaches `canonical_level`.
      canonical_level: see above.

    Example:
      >>> pyramid = [jnp.full((1, 1, 64, 64), 3.0), jnp.full((1, 1, 32, 32), 4.0)]
      >>> rois = jnp.array([[0.0, 0, 0, 100, 100], [0, 0, 0, 224, 224]])
      >>> megjax.multiscale_roi_align(pyramid, rois, 1, spatial_scales=(1 / 8, 1 / 16)).ravel()
      Array([3., 4.], dtype=float32)
    """
    if not isinstance(features, tuple | list):
        raise TypeError(
            "multiscale_roi_align: features must be a list or tuple with an array per level, "
            f"got {type(features).__name__}."
        )
    return _multiscale(
        output_size,
        spatial_scales,
        canonical_size,
        canonical_level,
        sampling_ratio,
        aligned,
        layout,
    )(rois, *features)


def _regions(
    arguments: Arguments, output_size: Any, mode: Any, layout: Any, **others: Any
) -> Regions:
    return Regions(
        arguments.function,
        parse_layout(arguments, layout, PLAIN_LAYOUTS[2]),
        arguments.sizes("output_size", output_size, 2),
        arguments.choice("mode", mode, ("max", "average"), {"avg": "average", "mean": "average"}),
        **others,
    )


def _alignment(
    arguments: Arguments, sampling_ratio: Any, aligned: Any, zeros_outside: bool
) -> Alignment:
    ratios = arguments.sizes("sampling_ratio", sampling_ratio, 2, minimum=-1)
    if max(ratios) > _MAX_SAMPLING_RATIO:
        raise arguments.invalid("sampling_ratio", f"at most {_MAX_SAMPLING_RATIO}", sampling_ratio)
    return Alignment(
        tuple(max(r, 0) for r in ratios), arguments.flag("aligned", aligned), zeros_outside
    )


def _parse_pool(
    output_size: Any, mode: Any, scale: Any, return_indices: Any, layout: Any
) -> Regions:
    arguments = Arguments("roi_pool")
    regions = _regions(
        arguments,
        output_size,
        mode,
        layout,
        scales=(arguments.positive("spatial_scale", scale),),
        return_indices=arguments.flag("return_indices", return_indices),
    )
    if regions.return_indices and regions.mode != "max":
        raise arguments.invalid("return_indices", "False unless mode is 'max'", return_indices)
    return regions


def _parse_align(
    output_size: Any,
    mode: Any,
    scale: Any,
    ratio: Any,
    aligned: Any,
    layout: Any,
    zeros_outside: bool,
) -> Regions:
    arguments = Arguments("roi_align")
    return _regions(
        arguments,
        output_size,
        mode,
        layout,
        scales=(arguments.positive("spatial_scale", scale),),
        alignment=_alignment(arguments, ratio, aligned, zeros_outside),
    )


def _parse_multiscale(
    output_size: Any, scales: Any, size: Any, level: Any, ratio: Any, aligned: Any, layout: Any
) -> Regions:
    arguments = Arguments("multiscale_roi_align")
    if not is_sequence(scales) or len(scales) == 0:
        raise arguments.invalid("spatial_scales", "a sequence with a scale per level", scales)
    scales = tuple(arguments.positive("spatial_scales", scale) for scale in scales)
    levels = [round(-math.log2(scale)) for scale in scales]
    if len(set(levels)) < len(levels):
        raise arguments.invalid("spatial_scales", "near different powers of two", scales)
    size = arguments.positive("canonical_size", size)
    level = arguments.integer("canonical_level", level, minimum=None)
    return _regions(
        arguments,
        output_size,
        "average",
        layout,
        scales=scales,
        alignment=_alignment(arguments, ratio, aligned, False),
        min_areas=tuple((size * 2.0 ** (own - level)) ** 2 for own in levels),
    )


def _pool(regions: Regions, rois: Any, *features: Any) -> Any:
    arguments, levels = Arguments(regions.function), len(features)
    if levels != len(regions.scales):
        raise arguments.invalid(
            "spatial_scales", f"{levels} scales, one for each of features", regions.scales
        )
    rois = arguments.array("rois", rois)
    if jnp.issubdtype(rois.dtype, jnp.integer):
        rois = rois.astype(jnp.float32)
    family = ROI_ALIGN if regions.alignment else ROI_POOL
    operands = [arguments.array("x", x) for x in features]
    operands.append(rois if family.aligns else lax.stop_gradient(rois))
    call = Call(regions, current_policy())
    if regions.return_indices:
        return tuple(family.maximum_with_choice(call, *operands))
    operator = family.maximum if regions.mode == "max" else family.average
    return operator(call, *operands, linear=levels)[0]


_roi_pool = dispatcher(_parse_pool, _pool)
_multiscale = dispatcher(_parse_multiscale, _pool)
aligner = dispatcher(_parse_align, _pool)
