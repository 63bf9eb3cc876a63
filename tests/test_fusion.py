"""What XLA's CPU back end fuses between an operator and the caller's own arithmetic."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import megjax
from tests.cases import noise, smooth_map


def fusions(function, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(function).lower(*arrays).compile().as_text()
    return [part for part in text.split("\n\n") if re.match(r"%?(fused|wrapped)_", part)]


@pytest.mark.parametrize(
    "operator",
    [
        partial(megjax.avg_pool2d, kernel_size=3, stride=1, padding=1),
        partial(megjax.max_pool2d, kernel_size=5, stride=1, layout="NHWC"),
        partial(megjax.remap, map_xy=smooth_map(2, 20, 20)),
    ],
)
def test_the_callers_arithmetic_stays_out_of_loops_that_read_often(operator):
    def block(x, scale):
        return operator(jnp.abs(x * scale[:, None, None]))

    own = [
        text for text in fusions(block, noise(2, 18, 20, 20), noise(18)) if "jit(block)/abs" in text
    ]
    assert len(own) == 1
    assert not re.search(r" (gather|slice)\(", own[0])


@pytest.mark.parametrize("times", [(1, 1, 2, 2), (1, 2, 2, 1)])
def test_a_repeat_is_fused_into_a_sum(times):
    x = noise(2, 16, 16, 32)
    skip = np.zeros(np.multiply(x.shape, times), np.float32)
    assert len(fusions(lambda x, skip: megjax.repeat(x, times=times) + skip, x, skip)) == 1
