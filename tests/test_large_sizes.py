"""Arrays at the edge of 32-bit indexing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import megjax


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: megjax.max_pool2d(x, 2), [(9, 1, 16384, 16384)]),
        (lambda x, rois: megjax.roi_align(x, rois, 7), [(1, 1024, 8, 8), (44000, 5)]),
        (lambda x, m: megjax.warp_affine(x, m, (10**6, 10**6)), [(1, 1, 8, 8), (1, 2, 3)]),
        (lambda x: megjax.adaptive_avg_pool2d(x, 10**6), [(1, 1, 8, 8)]),
        (lambda x: megjax.repeat(x, 10**9), [(8,)]),
        (jax.vmap(lambda x: megjax.avg_pool2d(x, 2)), [(2**11, 1, 1, 1024, 1024)]),
    ],
)
def test_too_many_elements_are_an_error_while_tracing(function, shapes):
    with pytest.raises(ValueError, match="too large"):
        jax.eval_shape(function, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


@pytest.mark.gpu
def test_byte_offsets_beyond_2_to_the_31():
    x = jnp.zeros((5, 1, 16384, 16384), jnp.bfloat16).at[-1, -1, -1, -1].set(1)
    y, pullback = jax.vjp(lambda x: megjax.max_pool2d(x, 2), x)
    for result in (y, *pullback(y)):
        assert (result[-1, -1, -1, -1], jnp.count_nonzero(result)) == (1, 1)
    corner = np.float32([[[[16383, 16383]]]])
    np.testing.assert_array_equal(megjax.remap(x, corner).ravel().astype(int), [0, 0, 0, 0, 1])


@pytest.mark.gpu
def test_a_billion_outputs():
    rois = np.tile(np.float32([0, 1, 1, 6, 6]), (22000, 1))
    assert jnp.allclose(megjax.roi_align(jnp.ones((1, 1024, 8, 8)), rois, 7), 1)
