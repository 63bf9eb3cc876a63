"""The public pooling functions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from megjax.core.arguments import Arguments, Sizes, is_sequence
from megjax.core.dispatch import dispatcher
from megjax.core.layouts import BLOCKED_LAYOUTS, PLAIN_LAYOUTS, Layout, parse_layout
from megjax.core.policy import current_policy
from megjax.core.problem import Call
from megjax.pooling.options import Pooling, parse_adaptive, parse_sliding
from megjax.pooling.primitives import avg_pool_p, max_pool_p, max_pool_with_offsets_p
from megjax.pooling.reductions import plane_index
from megjax.pooling.unpool import Unpooling, max_unpool_p
from megjax.pooling.xla import along

type Padding = Sizes | Sequence[Sizes] | str
type OutputSize = Sizes | Sequence[int | None]

# An array, or with `return_indices` a pair. `Any` lets a type checker accept either use.
type MaybeWithIndices = jax.Array | Any


def max_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str | None = "NCHW",
) -> MaybeWithIndices:
    """Takes the maximum of each window of an image.

    Padding never wins. NaN always does. Of equal values, the first in row-major order gets the
    index and all of the gradient.

    Args:
      x: `(N, C, H, W)`, or as `layout` says. float32, bfloat16, float16, float64, int8 or uint8.
      kernel_size: the window's size: an integer, or one per axis.
      stride: the step between windows. By default, `kernel_size`.
      padding: an integer, one per axis, a (before, after) pair per axis, `"VALID"`, `"SAME"` or
        `"SAME_LOWER"`. Every window must hold at least one real cell.
      dilation: the step between a window's cells.
      ceil_mode: keep a last window that overhangs the padded input, if it starts on or before the
        last real cell.
      return_indices: also return each maximum's int32 index, `h * W + w`.
      layout: `"NCHW"`, `"NHWC"`, `"NCHW4"`, `"NCHW44"`, `"NCHW88"`, `"NCHW32"`, `"NCHW64"`,
        `"CHWN4"` or `"NHWCD4"`.

    Returns:
      An array in the layout and dtype of `x`, and with `return_indices` a second one.

    Example:
      >>> x = jnp.arange(16.0).reshape(1, 1, 4, 4)
      >>> megjax.max_pool2d(x, 2)[0, 0].tolist()
      [[5.0, 7.0], [13.0, 15.0]]
    """
    return _max_pool(
        "max_pool2d",
        layout,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        False,
        return_indices,
    )(x)


def max_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str | None = "NCW",
) -> MaybeWithIndices:
    """`max_pool2d` for sequences, in layout `"NCW"` or `"NWC"`."""
    return _max_pool(
        "max_pool1d",
        layout,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        False,
        return_indices,
    )(x)


def max_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: str | None = "NCDHW",
) -> MaybeWithIndices:
    """`max_pool2d` for volumes, in layout `"NCDHW"` or `"NDHWC"`."""
    return _max_pool(
        "max_pool3d",
        layout,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        False,
        return_indices,
    )(x)


def avg_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = "NCHW",
) -> jax.Array:
    """Averages each window of an image.

    Sums are taken in float32 or wider. Integer averages round halves away from zero. The arguments
    not listed here are those of `max_pool2d`.

    Args:
      count_include_pad: divide by the window's area, padding included, rather than by the number of
        real cells in it. PyTorch and Flax default to True.

    Example:
      >>> x = jnp.full((1, 1, 1, 3), 6.0)
      >>> megjax.avg_pool2d(x, (1, 3), 1, (0, 1), count_include_pad=True)[0, 0].tolist()
      [[4.0, 6.0, 4.0]]
    """
    return _avg_pool(
        "avg_pool2d", layout, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad
    )(x)


def avg_pool1d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = "NCW",
) -> jax.Array:
    """`avg_pool2d` for sequences, in layout `"NCW"` or `"NWC"`."""
    return _avg_pool(
        "avg_pool1d", layout, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad
    )(x)


def avg_pool3d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    layout: str | None = "NCDHW",
) -> jax.Array:
    """`avg_pool2d` for volumes, in layout `"NCDHW"` or `"NDHWC"`."""
    return _avg_pool(
        "avg_pool3d", layout, kernel_size, stride, padding, dilation, ceil_mode, count_include_pad
    )(x)


def adaptive_max_pool2d(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    return_indices: bool = False,
    layout: str | None = "NCHW",
) -> MaybeWithIndices:
    """Max pooling to a given size, over the windows of `adaptive_avg_pool2d`.

    Example:
      >>> megjax.adaptive_max_pool2d(jnp.arange(5.0).reshape(1, 1, 1, 5), (1, 3))[0, 0].tolist()
      [[1.0, 3.0, 4.0]]
    """
    return _adaptive_max_pool("adaptive_max_pool2d", layout, output_size, return_indices)(x)


def adaptive_max_pool1d(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    return_indices: bool = False,
    layout: str | None = "NCW",
) -> MaybeWithIndices:
    """`adaptive_max_pool2d` for sequences, in layout `"NCW"` or `"NWC"`."""
    return _adaptive_max_pool("adaptive_max_pool1d", layout, output_size, return_indices)(x)


def adaptive_max_pool3d(
    x: ArrayLike,
    output_size: OutputSize,
    *,
    return_indices: bool = False,
    layout: str | None = "NCDHW",
) -> MaybeWithIndices:
    """`adaptive_max_pool2d` for volumes, in layout `"NCDHW"` or `"NDHWC"`."""
    return _adaptive_max_pool("adaptive_max_pool3d", layout, output_size, return_indices)(x)


def adaptive_avg_pool2d(
    x: ArrayLike, output_size: OutputSize, *, layout: str | None = "NCHW"
) -> jax.Array:
    """Average pooling to a given size.

    Along an axis of n cells, output i of m covers `floor(i * n / m)` up to `ceil((i + 1) * n / m)`,
    as in PyTorch. m may exceed n.

    Args:
      x: as for `max_pool2d`.
      output_size: an integer, or one per axis. None in a sequence keeps that axis's size.
      layout: as for `max_pool2d`.

    Example:
      >>> megjax.adaptive_avg_pool2d(jnp.arange(5.0).reshape(1, 1, 1, 5), (1, 3))[0, 0].tolist()
      [[0.5, 2.0, 3.5]]
    """
    return _adaptive_avg_pool("adaptive_avg_pool2d", layout, output_size)(x)


def adaptive_avg_pool1d(
    x: ArrayLike, output_size: OutputSize, *, layout: str | None = "NCW"
) -> jax.Array:
    """`adaptive_avg_pool2d` for sequences, in layout `"NCW"` or `"NWC"`."""
    return _adaptive_avg_pool("adaptive_avg_pool1d", layout, output_size)(x)


def adaptive_avg_pool3d(
    x: ArrayLike, output_size: OutputSize, *, layout: str | None = "NCDHW"
) -> jax.Array:
    """`adaptive_avg_pool2d` for volumes, in layout `"NCDHW"` or `"NDHWC"`."""
    return _adaptive_avg_pool("adaptive_avg_pool3d", layout, output_size)(x)


def max_unpool2d(
    x: ArrayLike,
    indices: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    output_size: Sizes | None = None,
    layout: str | None = "NCHW",
) -> jax.Array:
    """Writes each value at its index in an image of zeros.

    Where an index is repeated, the last value stays. An index out of range is ignored.

    Args:
      x: pooled values.
      indices: integers shaped like `x`, as `max_pool2d` returns them.
      kernel_size: that of the pooling; so are `stride` and `padding`. They only set the default
        size, `(n - 1) * stride + kernel_size - 2 * padding`, or `n * stride` for `"SAME"`.
      output_size: the spatial size, or the whole shape, of the result.
      layout: as for `max_pool2d`.

    Example:
      >>> y, indices = megjax.max_pool2d(jnp.array([[[[1.0, 4], [3, 2]]]]), 2, return_indices=True)
      >>> megjax.max_unpool2d(y, indices, 2)[0, 0].tolist()
      [[0.0, 4.0], [0.0, 0.0]]
    """
    return _max_unpool("max_unpool2d", layout, kernel_size, stride, padding, output_size)(
        x, indices
    )


def max_unpool1d(
    x: ArrayLike,
    indices: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    output_size: Sizes | None = None,
    layout: str | None = "NCW",
) -> jax.Array:
    """`max_unpool2d` for sequences, in layout `"NCW"` or `"NWC"`."""
    return _max_unpool("max_unpool1d", layout, kernel_size, stride, padding, output_size)(
        x, indices
    )


def max_unpool3d(
    x: ArrayLike,
    indices: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    output_size: Sizes | None = None,
    layout: str | None = "NCDHW",
) -> jax.Array:
    """`max_unpool2d` for volumes, in layout `"NCDHW"` or `"NDHWC"`."""
    return _max_unpool("max_unpool3d", layout, kernel_size, stride, padding, output_size)(
        x, indices
    )


def _layout(function: str, layout: object) -> Layout:
    rank = int(function[-2])
    allowed = PLAIN_LAYOUTS[rank] + (BLOCKED_LAYOUTS if rank == 2 else ())
    return parse_layout(Arguments(function), layout, allowed)


def _parse_sliding(
    function: str,
    layout: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    return_indices: Any = False,
) -> Pooling:
    arguments, layout = Arguments(function), _layout(function, layout)
    return Pooling(
        function,
        layout,
        parse_sliding(arguments, layout.rank, kernel_size, stride, padding, dilation, ceil_mode),
        arguments.flag("count_include_pad", count_include_pad),
        arguments.flag("return_indices", return_indices),
    )


def _parse_adaptive(
    function: str, layout: Any, output_size: Any, return_indices: Any = False
) -> Pooling:
    arguments, layout = Arguments(function), _layout(function, layout)
    rule = parse_adaptive(arguments, layout.rank, output_size)
    return Pooling(function, layout, rule, False, arguments.flag("return_indices", return_indices))


def _parse_unpooling(
    function: str, layout: Any, kernel_size: Any, stride: Any, padding: Any, output_size: Any
) -> Unpooling:
    arguments, layout = Arguments(function), _layout(function, layout)
    if is_sequence(output_size) and len(output_size) == len(layout.axes):
        output_size = layout.spatial_shape(output_size)
    if output_size is not None:
        output_size = arguments.sizes("output_size", output_size, layout.rank)
    rule = parse_sliding(arguments, layout.rank, kernel_size, stride, padding)
    return Unpooling(function, layout, rule, output_size)


def _maximum(pooling: Pooling, x: jax.Array) -> MaybeWithIndices:
    x, call = Arguments(pooling.function).array("x", x), Call(pooling, current_policy())
    if not pooling.return_indices:
        return max_pool_p(call, x)[0]
    y, offsets = max_pool_with_offsets_p(call, x)
    position = [along(axis, y.ndim, y.shape[axis]) for axis in pooling.layout.spatial_axes]
    return y, plane_index(pooling.windows(x.shape), position, offsets)


def _average(pooling: Pooling, x: jax.Array) -> jax.Array:
    return avg_pool_p(Call(pooling, current_policy()), Arguments(pooling.function).array("x", x))[0]


def _unpool(unpooling: Unpooling, x: jax.Array, indices: jax.Array) -> jax.Array:
    arguments = Arguments(unpooling.function)
    operands = arguments.array("x", x), arguments.indices("indices", indices)
    return max_unpool_p(Call(unpooling, current_policy()), *operands)[0]


_max_pool = dispatcher(_parse_sliding, _maximum)
_avg_pool = dispatcher(_parse_sliding, _average)
_adaptive_max_pool = dispatcher(_parse_adaptive, _maximum)
_adaptive_avg_pool = dispatcher(_parse_adaptive, _average)
_max_unpool = dispatcher(_parse_unpooling, _unpool)
