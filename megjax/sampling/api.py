"""The public sampling functions."""

from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from megjax.core.arguments import Arguments, Sizes, is_sequence
from megjax.core.dispatch import dispatcher
from megjax.core.layouts import PLAIN_LAYOUTS, Layout, parse_layout
from megjax.core.policy import current_policy
from megjax.core.problem import Call
from megjax.sampling.options import BORDERS, INTERPOLATIONS, Sampling
from megjax.sampling.primitives import remap_p

_INTERPOLATION_ALIASES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}
_BORDER_ALIASES = {
    "border": "replicate",
    "edge": "replicate",
    "symmetric": "reflect",
    "reflect101": "reflect_101",
    "circular": "wrap",
}


def remap(
    x: ArrayLike,
    map_xy: ArrayLike,
    *,
    interpolation: str = "linear",
    border: str = "replicate",
    fill_value: float = 0.0,
    layout: str | None = None,
    image_index: ArrayLike | None = None,
) -> jax.Array:
    """Samples images or volumes at the positions in a map.

    Gradients reach `x` and `map_xy`.

    Args:
      x: `(N, C, H, W)`, or as `layout` says. float32, bfloat16, float16, float64, int8 or uint8.
      map_xy: `(N, OH, OW, 2)`, or `(N, OD, OH, OW, 3)` for volumes. Positions are in pixels, x
        first, with pixel centres at the integers. A batch size of 1 applies to every image.
      interpolation: `"nearest"`, which rounds halves to even, `"linear"` or, for images, `"cubic"`.
      border: what lies outside `abcd`: `"constant"`, `"replicate"` (`aa|abcd|dd`), `"reflect"`
        (`ba|abcd|dc`), `"reflect_101"` (`cb|abcd|cb`) or `"wrap"` (`cd|abcd|ab`).
      fill_value: the value outside under the constant border.
      layout: `"NCHW"`, `"NHWC"`, `"NCDHW"` or `"NDHWC"`. None is channels-first.
      image_index: `(M,)` integers that pick the image for each of M maps. An index outside
        `[0, N)` gives zeros.

    Returns:
      An array with the map's spatial size, in the layout and dtype of `x`.

    Example:
      >>> row = jnp.array([[[[10.0, 20, 30, 40]]]])
      >>> map_xy = jnp.array([[[[0.5, 0], [3.5, 0]]]])
      >>> megjax.remap(row, map_xy, border="constant").tolist()
      [[[[15.0, 20.0]]]]
    """
    return _in_pixels("remap", interpolation, border, fill_value, layout, ())(
        x, map_xy, image_index
    )


def warp_affine(
    x: ArrayLike,
    matrix: ArrayLike,
    output_size: Sizes,
    *,
    interpolation: str = "linear",
    border: str = "replicate",
    fill_value: float = 0.0,
    layout: str | None = None,
    image_index: ArrayLike | None = None,
) -> jax.Array:
    """`remap` at the positions `matrix @ (column, row, 1)`.

    The matrix maps output to input, as OpenCV's does with `WARP_INVERSE_MAP`. Gradients reach `x`
    and `matrix`. The arguments not listed here are those of `remap`.

    Args:
      matrix: `(N, 2, 3)`, or `(N, 3, 4)` for volumes. A batch size of 1 applies to every image.
      output_size: `(height, width)`, or `(depth, height, width)`.

    Example:
      >>> shift = jnp.array([[[1.0, 0, 1], [0, 1, 0]]])
      >>> megjax.warp_affine(jnp.array([[[[10.0, 20, 30, 40]]]]), shift, (1, 3)).tolist()
      [[[[20.0, 30.0, 40.0]]]]
    """
    warp = _in_pixels("warp_affine", interpolation, border, fill_value, layout, output_size)
    return warp(x, matrix, image_index)


def warp_perspective(
    x: ArrayLike,
    matrix: ArrayLike,
    output_size: Sizes,
    *,
    interpolation: str = "linear",
    border: str = "replicate",
    fill_value: float = 0.0,
    layout: str | None = None,
    image_index: ArrayLike | None = None,
) -> jax.Array:
    """`warp_affine` for an `(N, 3, 3)` homography, on images only.

    With `(u, v, w) = matrix @ (column, row, 1)`, a pixel is read at `(u / w, v / w)`. Where `w` is
    0 the result is `fill_value`, under every border.

    Example:
      >>> halve = jnp.diag(jnp.array([1.0, 1, 2]))[None]
      >>> megjax.warp_perspective(jnp.array([[[[10.0, 20, 30, 40]]]]), halve, (1, 3)).tolist()
      [[[[10.0, 15.0, 20.0]]]]
    """
    warp = _in_pixels("warp_perspective", interpolation, border, fill_value, layout, output_size)
    return warp(x, matrix, image_index)


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    layout: str | None = None,
) -> jax.Array:
    """PyTorch's `grid_sample`: `remap` with positions scaled to run from -1 to 1.

    Args:
      x: as for `remap`.
      grid: shaped like `remap`'s map, x first.
      mode: `"nearest"`, `"bilinear"` or, for images, `"bicubic"`.
      padding_mode: `"zeros"`, `"border"` or `"reflection"`.
      align_corners: put -1 and 1 at the centres of the outer pixels, not at their outer edges.
      layout: as for `remap`.

    Example:
      >>> row, grid = jnp.array([[[[10.0, 20, 30, 40]]]]), jnp.array([[[[0.0, 0], [1, 0]]]])
      >>> megjax.grid_sample(row, grid, align_corners=True).tolist()
      [[[[25.0, 40.0]]]]
    """
    return _on_grid(mode, padding_mode, align_corners, layout)(x, grid, None)


class _Request(NamedTuple):
    """`Sampling`, before the arrays have said whether they are images or volumes.

    A tuple, unlike a dataclass, equals another that holds the same NaN.
    """

    function: str
    rule: str
    interpolation: str
    border: str
    fill_value: float
    layout: Layout | None
    output_size: int | tuple[int, ...] = ()


def _parse_layout(arguments: Arguments, layout: Any) -> Layout | None:
    volumes = () if arguments.function == "warp_perspective" else PLAIN_LAYOUTS[3]
    return None if layout is None else parse_layout(arguments, layout, PLAIN_LAYOUTS[2] + volumes)


def _parse_in_pixels(
    function: str, interpolation: Any, border: Any, fill_value: Any, layout: Any, output_size: Any
) -> _Request:
    arguments, rule = Arguments(function), function.removeprefix("warp_").removeprefix("re")
    if is_sequence(output_size):
        output_size = arguments.sizes("output_size", output_size, len(output_size))
    else:
        output_size = arguments.integer("output_size", output_size)
    return _Request(
        function,
        rule,
        arguments.choice("interpolation", interpolation, INTERPOLATIONS, _INTERPOLATION_ALIASES),
        arguments.choice("border", border, BORDERS, _BORDER_ALIASES),
        arguments.number("fill_value", fill_value),
        _parse_layout(arguments, layout),
        output_size,
    )


def _parse_on_grid(mode: Any, padding_mode: Any, align_corners: Any, layout: Any) -> _Request:
    arguments = Arguments("grid_sample")
    corners = arguments.flag("align_corners", align_corners)
    aliases = {"linear": "bilinear", "trilinear": "bilinear", "cubic": "bicubic"}
    mode = arguments.choice("mode", mode, ("nearest", "bilinear", "bicubic"), aliases)
    borders = {
        "zeros": "constant",
        "border": "replicate",
        "reflection": "reflect_101" if corners else "reflect",
    }
    aliases = {"constant": "zeros", "replicate": "border"}
    return _Request(
        "grid_sample",
        "corners" if corners else "grid",
        mode.removeprefix("bi"),
        borders[arguments.choice("padding_mode", padding_mode, tuple(borders), aliases)],
        0.0,
        _parse_layout(arguments, layout),
    )


def _sample(request: _Request, x: Any, coordinates: Any, image_index: Any) -> jax.Array:
    arguments = Arguments(request.function)
    name = {"map": "map_xy", "affine": "matrix", "perspective": "matrix"}.get(request.rule, "grid")
    x, coordinates = arguments.array("x", x), arguments.coordinates(name, coordinates)
    is_volume = (
        (coordinates.shape[-2:] == (3, 4) if name == "matrix" else coordinates.shape[-1:] == (3,))
        and x.ndim == 5
        and request.rule != "perspective"
    )
    layout = request.layout or PLAIN_LAYOUTS[3 if is_volume else 2][0]
    sampling = Sampling(
        request.function,
        request.rule,
        request.interpolation,
        request.border,
        request.fill_value,
        layout,
        arguments.sizes("output_size", request.output_size, layout.rank)
        if name == "matrix"
        else (),
        indexed=image_index is not None,
    )
    index = () if image_index is None else (arguments.indices("image_index", image_index),)
    return remap_p(Call(sampling, current_policy()), x, coordinates, *index)[0]


_in_pixels = dispatcher(_parse_in_pixels, _sample)
_on_grid = dispatcher(_parse_on_grid, _sample)
