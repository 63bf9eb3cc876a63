"""Exact sums. Shuffling the terms stands in for a GPU's unpredictable order."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import megjax
from tests.backends import running_on
from tests.cases import boxes, noise

rng = np.random.default_rng(0)
EXACT = pytest.mark.parametrize(
    ("backend", "algorithm"),
    [
        ("xla", "xla_exact"),
        ("interpreted", "pallas_exact"),
        pytest.param("gpu", "pallas_exact", marks=pytest.mark.gpu),
    ],
)


def image_gradient(function, x, where, cotangent):
    return np.asarray(
        jax.jit(lambda *a: jax.vjp(lambda x: function(x, a[0]), x)[1](a[1])[0])(where, cotangent)
    )


@EXACT
def test_the_order_of_samples_does_not_matter(backend, algorithm):
    x, points = noise(1, 2, 8, 8), rng.uniform(-1, 8, (1, 1, 5000, 2)).astype(np.float32)
    cotangent, order = noise(1, 2, 1, 5000) * 10 ** (3 * noise(5000)), rng.permutation(5000)
    with running_on(backend, algorithm):
        first = image_gradient(megjax.remap, x, points, cotangent)
        second = image_gradient(megjax.remap, x, points[:, :, order], cotangent[..., order])
    np.testing.assert_array_equal(first, second)


@EXACT
def test_the_order_of_boxes_does_not_matter(backend, algorithm):
    x, rois, align = noise(2, 2, 9, 11), boxes(92), partial(megjax.roi_align, output_size=3)
    cotangent, order = noise(100, 2, 3, 3), rng.permutation(100)
    with running_on(backend, algorithm):
        first = image_gradient(align, x, rois, cotangent)
        np.testing.assert_array_equal(
            first, image_gradient(align, x, rois[order], cotangent[order])
        )


@EXACT
def test_each_plane_keeps_its_precision_beside_huge_tiny_and_infinite_ones(backend, algorithm):
    x, points = noise(2, 2, 8, 8), rng.uniform(0, 7, (2, 9, 9, 2)).astype(np.float32)
    cotangent = abs(noise(2, 2, 9, 9)) * np.float32([[1e-28, 1e35], [1, 1]])[..., None, None]
    cotangent[1, 1, 4, 4] = np.inf
    with running_on("xla"):
        want = image_gradient(megjax.remap, x, points, cotangent)
    with running_on(backend, algorithm):
        got = image_gradient(megjax.remap, x, points, cotangent)
    assert np.isinf(want).sum() == 4
    np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["pallas", "xla"])
def test_twenty_runs_give_the_same_bits(algorithm):
    points = rng.uniform(0, 7, (1, 250, 400, 2)).astype(np.float32)
    for function, x in (
        (partial(megjax.remap, map_xy=points), noise(1, 2, 8, 8)),
        (partial(megjax.roi_align, rois=boxes(2000), output_size=7), noise(2, 4, 9, 11)),
        (partial(megjax.roi_pool, rois=boxes(2000), output_size=7), noise(2, 4, 9, 11)),
        (partial(megjax.max_pool2d, kernel_size=3, stride=2), noise(2, 8, 33, 33)),
    ):
        with megjax.execution_policy(reproducible=True, algorithm=algorithm):
            step = jax.jit(jax.grad(lambda x, f=function: jnp.sin(f(x)).sum()))
            assert len({np.asarray(step(x)).tobytes() for _ in range(20)}) == 1
