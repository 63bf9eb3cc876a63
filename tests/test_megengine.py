"""The adapter's defaults and argument order. Its own conventions are in the golden vectors."""

import numpy as np
import pytest

import megjax
import megjax.megengine as F
from tests.cases import assert_close, noise

x, flow, boxes = noise(2, 3, 6, 6), 3 * noise(2, 4, 4, 2), np.float32([[1, 2, 2, 9, 8]])
matrix = np.eye(3, dtype=np.float32) + 0.1 * noise(2, 3, 3)

CALLS = {
    "max_pool2d": (lambda: F.nn.max_pool2d(x, 3, 2, 1), lambda: megjax.max_pool2d(x, 3, 2, 1)),
    "avg_pool2d": (lambda: F.avg_pool2d(x, 3, 2, 1), lambda: megjax.avg_pool2d(x, 3, 2, 1)),
    "avg_pool2d counting padding": (
        lambda: F.avg_pool2d(x, 3, 2, 1, "AVERAGE"),
        lambda: megjax.avg_pool2d(x, 3, 2, 1, count_include_pad=True),
    ),
    "roi_pooling": (
        lambda: F.vision.roi_pooling(x, boxes, (2, 2), "average", 0.5),
        lambda: megjax.roi_pool(x, boxes, 2, mode="average", spatial_scale=0.5),
    ),
    "remap": (
        lambda: F.vision.remap(x, flow, "CONSTANT", 2.0, "nearest"),
        lambda: megjax.remap(x, flow, border="constant", fill_value=2, interpolation="nearest"),
    ),
    "warp_affine": (
        lambda: F.vision.warp_affine(x, matrix[:, :2], (2, 5)),
        lambda: megjax.warp_affine(x, matrix[:, :2], (2, 5), layout="NHWC"),
    ),
    "warp_perspective": (
        lambda: F.vision.warp_perspective(x, matrix, (2, 5), [1, 1]),
        lambda: megjax.warp_perspective(x[[1, 1]], matrix, (2, 5)),
    ),
    "repeat": (lambda: F.repeat(x, 2), lambda: np.repeat(x, 2)),
    "tile": (lambda: F.tile(x, (2, 1, 1, 2)), lambda: np.tile(x, (2, 1, 1, 2))),
}


@pytest.mark.parametrize("name", CALLS)
def test_adapter(name):
    adapted, direct = CALLS[name]
    assert_close(adapted(), direct())


def test_roi_align_reads_zeros_outside():
    y = F.vision.roi_align(np.ones((1, 1, 2, 2)), [[0, 0, 0, 2, 2]], 2)
    assert_close(y, np.full((1, 1, 2, 2), 0.765625))
