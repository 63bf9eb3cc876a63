"""A user's mistakes: each works as meant, or gets an error that names the cause."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import megjax
import megjax.megengine as F
from megjax.core.policy import Policy
from megjax.core.problem import Call, Spec
from megjax.pooling.api import _parse_sliding
from megjax.pooling.primitives import avg_pool_backward_p, max_pool_backward_p

pytestmark = [pytest.mark.quick, pytest.mark.unoptimized]

x = np.ones((2, 3, 8, 8), np.float32)
flow = np.ones((2, 4, 4, 2), np.float32)
boxes = np.float32([[0, 1, 1, 5, 5]])
scales = {"spatial_scales": (1, 0.5)}

MISTAKES = {
    r"max_pool2d: x must have shape \(N, C, H, W\).*got \(3, 8, 8\).*vmap": lambda: (
        megjax.max_pool2d(x[0], 2)
    ),
    r"x must have shape \(N, C/8, H, W, 8\).*NCHW88": lambda: megjax.max_pool2d(
        x[..., None], 2, layout="NCHW88"
    ),
    r"avg_pool2d: x must have dtype float32 or .*got int32": lambda: megjax.avg_pool2d(
        x.astype(np.int32), 2
    ),
    r"x must have shape NCHW with at least one pixel": lambda: megjax.max_pool2d(
        x[:, :, :0], 2, padding=1
    ),
    r"kernel_size \(9, 9\).*larger than.*\(8, 8\)": lambda: megjax.max_pool2d(x, 9),
    r"dilation \(2, 2\).*larger than.*\(1, 2\)": lambda: megjax.max_pool2d(
        x[..., :1, :2], (1, 3), dilation=2
    ),
    r"spatial size \(8, 3\).*layout": lambda: megjax.max_pool2d(x.transpose(0, 2, 3, 1), 4),
    r"every window must hold a real cell": lambda: megjax.avg_pool2d(x, 2, padding=2),
    r"only padding on spatial size \(1,\)": lambda: megjax.max_pool1d(
        x[..., 0, :1], 2, 1, 1, dilation=2
    ),
    r"stride must be at least 1.*got 0": lambda: megjax.max_pool2d(x, 2, 0),
    r"kernel_size must be an integer or 2 of them.*\(2, 2, 2\)": lambda: megjax.max_pool2d(
        x, [2, 2, 2]
    ),
    r"kernel_size must be an integer.*2.5": lambda: megjax.max_pool2d(x, 2.5),
    r"kernel_size must be a static.*static_argnames": lambda: jax.jit(megjax.max_pool2d)(x, 2),
    r"padding must be one of 'VALID', 'SAME', 'SAME_LOWER', got 'full'": lambda: megjax.max_pool2d(
        x, 2, padding="full"
    ),
    r"padding must be at least 0.*-1": lambda: megjax.max_pool2d(x, 2, padding=-1),
    r"padding must be .*pairs.*got \(1, 0\)": lambda: megjax.max_pool1d(x[0], 2, padding=(1, 0)),
    r"layout must be one of 'NCW', 'NWC', got 'NCHW'": lambda: megjax.max_pool1d(
        x[0], 2, layout="NCHW"
    ),
    r"ceil_mode must be True or False": lambda: megjax.max_pool2d(x, 2, ceil_mode="yes"),
    r"output_size must be at least 1.*got 0": lambda: megjax.adaptive_avg_pool2d(x, 0),
    r"indices must hold integers": lambda: megjax.max_unpool2d(x, x, 2),
    r"indices must have shape \(2, 3, 8, 8\)": lambda: megjax.max_unpool2d(
        x, np.int32([[[[0]]]]), 2
    ),
    r"map_xy must have shape \(N, OH, OW, 2\), got \(2, 2, 4, 4\).*moveaxis": lambda: megjax.remap(
        x, flow.transpose(0, 3, 1, 2)
    ),
    r"map_xy\[None\]": lambda: megjax.remap(x, flow[0]),
    r"batch size of map_xy must be 1.*got 2.*image_index": lambda: megjax.remap(x[:1], flow),
    r"batch size of map_xy must be 3, like that of image_index": lambda: megjax.remap(
        x, flow, image_index=[0, 1, 1]
    ),
    r"map_xy must hold real numbers": lambda: megjax.remap(x, flow > 0),
    r"border must be one of 'constant'.*got 'mirror'": lambda: megjax.remap(
        x, flow, border="mirror"
    ),
    r"fill_value must be a static": lambda: jax.jit(lambda v: megjax.remap(x, flow, fill_value=v))(
        1.0
    ),
    r"fill_value must be a number": lambda: megjax.remap(x, flow, fill_value=(1, 2, 3)),
    r"'nearest' or 'linear' for volumes": lambda: megjax.remap(
        x[None], np.ones((1, 2, 2, 2, 3)), interpolation="cubic"
    ),
    r"warp_affine: matrix must have shape \(N, 2, 3\), got \(2, 3\).*None": lambda: (
        megjax.warp_affine(x, np.eye(2, 3), 4)
    ),
    r"matrix must have shape \(N, 3, 3\)": lambda: megjax.warp_perspective(
        x, np.eye(2, 3)[None], 4
    ),
    r"grid_sample: padding_mode must be one of 'zeros'": lambda: megjax.grid_sample(
        x, flow, padding_mode="wrap"
    ),
    r"theta must have shape \(N, 2, 3\)": lambda: megjax.affine_grid(np.eye(3)[None], x.shape),
    r"roi_pool: rois must have shape \(M, 5\).*got \(1, 4\).*image index": lambda: megjax.roi_pool(
        x, boxes[:, 1:], 2
    ),
    r"rois must have dtype float32 or float64, got float16": lambda: megjax.roi_align(
        x, boxes.astype(np.float16), 2
    ),
    r"spatial_scale must be positive": lambda: megjax.roi_align(x, boxes, 2, spatial_scale=0),
    r"return_indices must be False unless": lambda: megjax.roi_pool(
        x, boxes, 2, mode="avg", return_indices=True
    ),
    r"spatial_scales must be 1 scales": lambda: megjax.multiscale_roi_align(
        [x], boxes, 2, **scales
    ),
    r"features\[1\] must have shape": lambda: megjax.multiscale_roi_align(
        [x, x[:, :2]], boxes, 2, **scales
    ),
    r"features must be a list": lambda: megjax.multiscale_roi_align(x, boxes, 2, **scales),
    r"repeats must be at least 0.*got -1": lambda: megjax.repeat(x, -1),
    r"repeats must be integer counts.*\[1, -1, 2\]": lambda: megjax.repeat(x, [1, -1, 2], 1),
    r"repeats must have shape \(\) or \(3,\)": lambda: megjax.repeat(x, [1, 2], 1),
    r"repeats is traced.*total_repeat_length": lambda: jax.jit(megjax.repeat)(x, 2),
    r"axis must be in \[-4, 4\)": lambda: megjax.repeat(x, 2, 4),
    r"times must be one count for each of the 4 axes": lambda: megjax.repeat(x, times=(2, 2)),
    r"pass one of repeats and times": lambda: megjax.repeat(x),
    r"channels in x must be a multiple of 8": lambda: megjax.convert_layout(x, "NCHW", "NCHW88"),
    r"oshp must be at most": lambda: F.adaptive_avg_pool2d(x, 9),
    r"linear only in x": lambda: jax.linear_transpose(lambda m: megjax.remap(x, m), flow)(
        x[..., :4, :4]
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_backward_primitives_check_their_operands():
    call = Call(_parse_sliding("pool2d", "NCHW", 2, None, 0, 1, False, False), Policy())
    y = x[..., :4, :4]
    with pytest.raises(
        ValueError, match=r"avg_pool_backward: the cotangent must be .*\[2, 3, 4, 4\]"
    ):
        avg_pool_backward_p(call, x, like=[Spec.of(x)])
    with pytest.raises(ValueError, match=r"saved offsets must be uint8"):
        max_pool_backward_p(call, y, y, like=[Spec.of(x)])


def test_checks_hold_without_assertions():
    program = (
        "import jax, megjax; jax.eval_shape(lambda: megjax.max_pool2d(jax.numpy.ones((4, 4)), 2))"
    )
    done = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True, text=True)
    assert "ValueError: max_pool2d: x must have shape" in done.stderr


def test_loose_arguments_work_as_meant():
    image = np.arange(x.size, dtype=np.float64).reshape(x.shape)
    pooled = megjax.max_pool2d(image, [np.int64(2), 2], jnp.array(2), [[0, 0], (0, 0)])
    np.testing.assert_array_equal(pooled, image[..., 1::2, 1::2].astype(np.float32), strict=True)
    np.testing.assert_array_equal(megjax.max_pool2d(image, (2,), [2], (0,)), pooled)
    np.testing.assert_array_equal(megjax.remap(image, flow.astype(int)), megjax.remap(image, flow))
    np.testing.assert_array_equal(
        megjax.roi_pool(image, [[0, 1, 1, 5, 5]], 2), megjax.roi_pool(image, boxes, 2)
    )
    with jax.enable_x64(True):
        beyond_int32 = megjax.remap(x, flow, image_index=np.int64([0, 2**32]))
    np.testing.assert_array_equal(beyond_int32[:, 0, 0, 0], [1, 0])


@pytest.mark.parametrize(
    "dtype", [bool, np.int16, np.uint32, np.complex64, jnp.float8_e4m3fn, jnp.int4]
)
def test_repeat_and_tile_take_any_dtype(dtype):
    values = np.array([[0, 1, 1], [1, 0, 1]]).astype(dtype)
    for name, options in (("repeat", (2, 1)), ("repeat", ([2, 0], 0)), ("tile", ((2, 2),))):
        want = getattr(np, name)(values, *options)
        np.testing.assert_array_equal(getattr(megjax, name)(values, *options), want, strict=True)


def test_repeat_takes_random_keys():
    keys = jax.random.split(jax.random.key(0), 2)
    assert (megjax.repeat(keys, 2) == keys[np.array([0, 0, 1, 1])]).all()
