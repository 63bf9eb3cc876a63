"""Serves `megengine_client` over standard input and output. It imports nothing from here."""

import os
import pickle
import sys
import time
from typing import Any

import megengine
import megengine.functional as F
import numpy as np
from megengine.autodiff import GradManager
from megengine.core._imperative_rt.core2 import apply
from megengine.core.ops import builtin


def function_for(name: str, options: dict[str, Any], layout: str) -> Any:
    if name in ("max_pool2d", "avg_pool2d"):
        kernel, stride, padding = options.values()
        mode = "max" if name == "max_pool2d" else "average_count_exclude_padding"
        pooling = builtin.Pooling(mode, padding, padding, stride, stride, kernel, kernel, layout)
        return lambda x: apply(pooling, x)[0]
    if layout != "NCHW" or "interpolation" in options:
        return None
    size = options.get("output_size")
    return {
        "remap": lambda x, map_xy: F.vision.remap(x, map_xy, options.get("border", "replicate")),
        "warp_perspective": lambda x, matrix: F.vision.warp_perspective(x, matrix, size),
        "roi_pool": lambda x, rois: F.vision.roi_pooling(x, rois, size),
        "tile": lambda x: F.tile(x, options["reps"]),
    }.get(name)


class Worker:
    def prepare(
        self, name: str, options: dict[str, Any], layout: str, packed: list[Any], backward: bool
    ) -> bool:
        self.function, self.backward = function_for(name, options, layout), backward
        self.tensors = [
            megengine.Tensor(np.frombuffer(d, dtype).reshape(shape)) for d, dtype, shape in packed
        ]
        self.moving = self.tensors[: 2 if name in ("remap", "warp_perspective") else 1]
        return self.function is not None and not (backward and layout == "NCHW88")

    def run(self) -> Any:
        if not self.backward:
            y = self.function(*self.tensors)
        else:
            with GradManager().attach(self.moving) as manager:
                y = self.function(*self.tensors[:-1])
                manager.backward(y, self.tensors[-1])
            for tensor in self.moving:
                tensor.grad = None
        megengine._full_sync()
        return y

    def output(self) -> tuple[bytes, tuple[int, ...]]:
        y = self.run().numpy()
        return y.tobytes(), y.shape

    def burst(self, calls: int) -> list[float]:
        times = []
        for _ in range(calls):
            start = time.perf_counter()
            self.run()
            times.append(time.perf_counter() - start)
        return times


if __name__ == "__main__":
    # MegEngine logs to standard output.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    worker = Worker()
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(worker, method)(*arguments), replies)
        replies.flush()
