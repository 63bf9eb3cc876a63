"""An operator between two batch norms, which XLA may fuse into it for better or worse."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.measure import Measurement, against_stock
from benchmarks.peers.stock_jax import function_for
from benchmarks.timing import with_gradients
from benchmarks.workloads import Workload, from_models

_MODELS = (
    *("tiny", "ResNet", "U-Net", "Inception", "YOLO 5", "GoogLeNet"),
    *("RAFT", "PWC-Net", "augment", "FPN"),
)


def workloads(scale: int) -> Iterator[Workload]:
    for workload in from_models(scale):
        is_plain = workload.dtype == "float32" and workload.layout in ("NCHW", "NHWC")
        if is_plain and workload.name in _MODELS and function_for(workload):
            yield workload


def _block(workload: Workload, operator: Callable[..., Any], x: jax.Array, *others: Any) -> Any:
    shape = workload.per_axis((1, workload.shape[1], 1, 1))
    scale, shift = np.random.default_rng(0).random((2, *shape), np.float32)
    return jax.nn.relu(operator(jax.nn.relu(x * scale - shift / 4), *others) * scale + shift)


def measure_block(workload: Workload, backward: bool, rounds: int) -> Measurement:
    arrays, operators = workload.arrays(), (workload.call, function_for(workload))
    blocks: list[Any] = [functools.partial(_block, workload, operator) for operator in operators]
    if backward:
        shape = jax.eval_shape(workload.call, *arrays).shape
        arrays.append(np.random.default_rng(1).random(shape, np.float32))
        blocks = [with_gradients(block, workload.differentiated) for block in blocks]
    return against_stock(str(workload), "blocks", backward, *blocks, arrays=arrays, rounds=rounds)
