"""ONNX's node tests, which come with its wheel."""

import importlib
import math

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node

import megjax

for module in (
    "maxpool",
    "averagepool",
    "globalaveragepool",
    "globalmaxpool",
    "maxunpool",
    "gridsample",
    "affinegrid",
    "roialign",
    "tile",
):
    importlib.import_module(f"onnx.backend.test.case.node.{module}")

DISPUTED = {
    # Disagrees with ONNX Runtime and PyTorch about the divisor.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Takes the largest weighted corner, not the largest sample.
    "test_roialign_mode_max",
}


def _window(x, kernel_shape, strides=1, pads=None, auto_pad="NOTSET", dilations=1, ceil_mode=0):
    rank = x.ndim - 2
    padding = list(zip(pads[:rank], pads[rank:], strict=True)) if pads else 0
    padding = padding if auto_pad == "NOTSET" else auto_pad
    return {
        "kernel_size": kernel_shape,
        "stride": strides,
        "padding": padding,
        "dilation": dilations,
        "ceil_mode": ceil_mode,
    }


def _plane_starts(shape):
    """ONNX counts indices through the whole array."""
    return math.prod(shape[2:]) * np.arange(math.prod(shape[:2])).reshape(
        *shape[:2], *[1] * (len(shape) - 2)
    )


def MaxPool(x, storage_order=0, **attributes):
    y, indices = getattr(megjax, f"max_pool{x.ndim - 2}d")(
        x, return_indices=True, **_window(x, **attributes)
    )
    indices = np.ravel_multi_index(
        np.unravel_index(np.asarray(indices), x.shape[2:]), x.shape[2:], order="CF"[storage_order]
    )
    return y, indices + _plane_starts(x.shape)


def AveragePool(x, count_include_pad=0, **attributes):
    return [
        getattr(megjax, f"avg_pool{x.ndim - 2}d")(
            x, count_include_pad=count_include_pad, **_window(x, **attributes)
        )
    ]


def GlobalAveragePool(x):
    return [getattr(megjax, f"adaptive_avg_pool{x.ndim - 2}d")(x, 1)]


def GlobalMaxPool(x):
    return [getattr(megjax, f"adaptive_max_pool{x.ndim - 2}d")(x, 1)]


def MaxUnpool(x, indices, output_shape=None, *, kernel_shape, strides):
    size = [(n - 1) * s + k for n, s, k in zip(x.shape[2:], strides, kernel_shape, strict=True)]
    shape = (*x.shape[:2], *size) if output_shape is None else tuple(output_shape)
    indices = indices - _plane_starts(shape)
    if len(size) > 3:
        flat = (array.reshape(*x.shape[:2], -1) for array in (x, indices))
        return [megjax.max_unpool1d(*flat, 1, output_size=math.prod(size)).reshape(shape)]
    unpool = getattr(megjax, f"max_unpool{len(size)}d")
    return [unpool(x, indices, kernel_shape, strides, output_size=output_shape)]


def GridSample(x, grid, **attributes):
    return [megjax.grid_sample(x, grid, **attributes)]


def AffineGrid(theta, size, align_corners=0):
    return [megjax.affine_grid(theta, size, align_corners=align_corners)]


def RoiAlign(
    x, boxes, images, output_height, output_width, coordinate_transformation_mode, **attributes
):
    aligned = coordinate_transformation_mode == "half_pixel"
    return [
        megjax.roi_align(
            x, np.c_[images, boxes], (output_height, output_width), aligned=aligned, **attributes
        )
    ]


def Tile(x, repeats):
    return [megjax.tile(x, repeats)]


CASES = [
    case
    for case in node._NodeTestCases
    if "_expanded" not in case.name
    and case.name not in DISPUTED
    and case.model.graph.node[0].op_type in globals()
]


def test_all_cases_were_found():
    assert len(CASES) == 77


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    (operator,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    values = {a.name: onnx.helper.get_attribute_value(a) for a in operator.attribute}
    attributes = {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}
    for got, want in zip(globals()[operator.op_type](*inputs, **attributes), outputs, strict=False):
        np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)
