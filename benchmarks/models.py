"""Whole training steps, since an operator also changes how its neighbours are fused."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates

from benchmarks.measure import Measurement, against_stock
from benchmarks.peers.stock_jax import function_for
from benchmarks.workloads import Workload


class Step(NamedTuple):
    """Each loss takes the parameters, then the workload's arrays."""

    name: str
    workload: Workload
    parameters: list[np.ndarray]
    loss: Callable[..., Any]
    stock_loss: Callable[..., Any]


def _convolve(x: jax.Array, weights: jax.Array, layout: str, stride: int = 1) -> jax.Array:
    return lax.conv_general_dilated(
        x, weights, (stride, stride), "SAME", dimension_numbers=(layout, "HWIO", layout)
    )


def _stem(
    layout: str, pool: Callable[..., Any], weights: list[jax.Array], x: jax.Array
) -> jax.Array:
    hidden = pool(jax.nn.relu(_convolve(x, weights[0], layout, stride=2)))
    return jnp.square(_convolve(hidden, weights[1], layout).astype(jnp.float32)).mean()


def _flow_loss(
    layout: str, warp: Callable[..., Any], weights: list[jax.Array], x: jax.Array, base: jax.Array
) -> jax.Array:
    flow = _convolve(x, weights[0], layout)
    return jnp.square(
        warp(x, base + (flow if layout == "NHWC" else jnp.moveaxis(flow, 1, -1))) - x
    ).mean()


def _head(
    layout: str, align: Callable[..., Any], weights: list[jax.Array], x: jax.Array, rois: jax.Array
) -> jax.Array:
    crops = align(jax.nn.relu(_convolve(x, weights[0], layout)), rois)
    return jnp.square(crops.reshape(len(rois), -1) @ weights[1]).mean()


def _stock_roi_align(layout: str, x: jax.Array, rois: jax.Array) -> jax.Array:
    def crop(plane: jax.Array, box: jax.Array) -> jax.Array:
        steps = (jnp.arange(14) + 0.5) / 14
        columns, rows = (box[k] - 0.5 + steps * (box[k + 2] - box[k]) for k in (1, 2))
        # The images are stacked into one tall plane, so that no box copies its image.
        rows = jnp.clip(rows, 0, plane.shape[1] - 1) + box[0] * plane.shape[1]
        samples = map_coordinates(jnp.concatenate(plane), [rows[:, None], columns], 1, "nearest")
        return samples.reshape(7, 2, 7, 2).mean((1, 3))

    axis = layout.index("C")
    return jax.vmap(jax.vmap(crop, (None, 0)), (axis, None), axis)(x, rois)


def steps(scale: int) -> Iterator[Step]:
    rng = np.random.default_rng(0)

    def weights(*shapes: tuple[int, ...], dtype: Any = np.float32) -> list[np.ndarray]:
        return [(0.05 * rng.normal(size=shape)).astype(dtype) for shape in shapes]

    for layout in ("NCHW", "NHWC"):
        window = {"kernel_size": 3, "stride": 2, "padding": 1}
        pool = Workload("", "max_pool2d", (8 * scale, 3, 224, 224), window, layout, "bfloat16")
        warp = Workload("", "remap", (scale, 3, 384, 512), {"border": "constant"}, layout)
        align = Workload(
            "", "roi_align", (scale, 128, 50, 68), {"output_size": 7}, layout, boxes=128 * scale
        )
        stock_align = functools.partial(_stock_roi_align, layout)
        for name, loss, workload, stock, parameters in (
            (
                "ResNet stem",
                _stem,
                pool,
                function_for(pool),
                weights((7, 7, 3, 64), (3, 3, 64, 64), dtype=jnp.bfloat16),
            ),
            ("flow loss", _flow_loss, warp, function_for(warp), weights((3, 3, 3, 2))),
            (
                "detection head",
                _head,
                align,
                stock_align,
                weights((1, 1, 128, 128), (49 * 128, 128)),
            ),
        ):
            losses = (functools.partial(loss, layout, f) for f in (workload.call, stock))
            yield Step(f"{name} {layout}", workload, parameters, *losses)


def measure_step(step: Step, rounds: int) -> Measurement:
    arrays = [step.parameters, *step.workload.arrays()]
    programs = map(jax.value_and_grad, (step.loss, step.stock_loss))
    return against_stock(step.name, "models", True, *programs, arrays=arrays, rounds=rounds)
