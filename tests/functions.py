"""One small, smooth call of every public function, for the tests of JAX's transformations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import megjax

rng = np.random.default_rng(0)
BATCH = 4


@dataclass
class Function:
    """The first axis of every array is the batch, or the boxes.

    Attributes:
      linear: whether it is linear in its first array.
      has_boxes: whether the second array indexes the first one's batch.
      plain: whether it is ordinary `jax.numpy`, with no primitive.
    """

    name: str
    call: Callable
    arrays: tuple
    linear: bool = True
    has_boxes: bool = False
    plain: bool = False

    @property
    def floats(self):
        return tuple(i for i, array in enumerate(self.arrays) if array.dtype.kind == "f")


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def _pooling(rank):
    x = normal(BATCH, 4, *(5, 4, 3)[:rank])
    indices = rng.integers(0, 20, x.shape).astype(np.int32)
    for name, options in (
        ("max_pool", {"kernel_size": 2, "stride": 1 + rank % 2, "padding": 1}),
        ("avg_pool", {"kernel_size": 2, "stride": 1 + rank % 2, "padding": 1}),
        ("adaptive_max_pool", {"output_size": 3}),
        ("adaptive_avg_pool", {"output_size": 3}),
    ):
        name += f"{rank}d"
        yield Function(name, partial(getattr(megjax, name), **options), (x,), "avg" in name)
    name = f"max_unpool{rank}d"
    yield Function(name, partial(getattr(megjax, name), kernel_size=2), (x, indices))


def _others():
    x, corner = normal(BATCH, 4, 5, 6), rng.uniform(0, 2, (BATCH, 2))
    rois = np.c_[[1, 0, 3, 1], corner, corner + rng.uniform(1, 4, (BATCH, 2))].astype(np.float32)
    # Away from whole numbers, so that a nudge leaves the image index alone.
    rois[:, 0] += 0.5
    homography = np.eye(3, dtype=np.float32) + normal(BATCH, 3, 3) * np.float32(
        [[0.2], [0.2], [0.02]]
    )

    def pyramid(x, rois):
        levels = [x, x[:, :, ::2, ::2]]
        return megjax.multiscale_roi_align(
            levels, rois, 2, spatial_scales=(1, 0.5), canonical_size=2.5, canonical_level=1
        )

    def indexed(x, map_xy):
        return megjax.remap(x, map_xy, image_index=np.int32([3, 3, 0, 1]), interpolation="cubic")

    yield Function(
        "max_pool2d_with_indices",
        lambda x: megjax.max_pool2d(x, 2, dilation=2, return_indices=True)[0],
        (x,),
        False,
    )
    for name, call, linear in (
        ("roi_pool", partial(megjax.roi_pool, output_size=2), False),
        ("roi_pool_average", partial(megjax.roi_pool, output_size=2, mode="average"), True),
        ("roi_align", partial(megjax.roi_align, output_size=2, sampling_ratio=1), True),
        ("roi_align_adaptive", partial(megjax.roi_align, output_size=2, sampling_ratio=0), True),
        (
            "roi_align_max",
            partial(megjax.roi_align, output_size=2, mode="max", sampling_ratio=(1, 2)),
            False,
        ),
        ("multiscale_roi_align", pyramid, True),
    ):
        yield Function(name, call, (x, rois), linear, has_boxes=True)
    map_xy = 2 + 2 * normal(BATCH, 3, 2, 2)
    yield Function("remap", partial(megjax.remap, border="constant"), (x, map_xy))
    yield Function("remap_indexed", indexed, (x, map_xy), has_boxes=True)
    yield Function(
        "grid_sample",
        partial(megjax.grid_sample, padding_mode="reflection"),
        (x, normal(BATCH, 3, 2, 2)),
    )
    yield Function(
        "warp_affine", partial(megjax.warp_affine, output_size=3), (x, homography[:, :2])
    )
    yield Function(
        "warp_perspective", partial(megjax.warp_perspective, output_size=3), (x, homography)
    )
    yield Function(
        "affine_grid", partial(megjax.affine_grid, size=(3, 2)), (homography[:, :2],), plain=True
    )
    yield Function("repeat", partial(megjax.repeat, times=(1, 1, 2, 3)), (x,))
    yield Function("repeat_counts", partial(megjax.repeat, repeats=(2, 0, 1, 3, 1), axis=2), (x,))
    yield Function("tile", partial(megjax.tile, reps=(2, 2)), (x,))
    yield Function(
        "convert_layout",
        partial(megjax.convert_layout, source="NCHW", target="NHWC"),
        (x,),
        plain=True,
    )


FUNCTIONS = {f.name: f for f in (*_pooling(1), *_pooling(2), *_pooling(3), *_others())}
QUICK = ("max_pool2d", "roi_pool")
# One for each set of primitives. Costly tests mark the other functions as slow.
REPRESENTATIVE = (
    *QUICK,
    "avg_pool2d",
    "max_unpool2d",
    "roi_align",
    "remap",
    "repeat",
    "repeat_counts",
)
# Pooling's code serves every rank, so one function stands for each of the other two.
OTHER_RANKS = {n for n in FUNCTIONS if re.search("[13]d", n)} - {"max_pool1d", "avg_pool3d"}


def every_function(condition=lambda function: True, costly=False):
    def marks(name):
        if name in OTHER_RANKS or (costly and name not in REPRESENTATIVE):
            return [pytest.mark.slow]
        return [pytest.mark.quick] * (name in QUICK)

    chosen = [
        pytest.param(f, id=name, marks=marks(name)) for name, f in FUNCTIONS.items() if condition(f)
    ]
    return pytest.mark.parametrize("function", chosen)
