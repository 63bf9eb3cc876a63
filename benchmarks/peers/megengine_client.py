"""MegEngine, which needs Python 3.10 or older and so runs in a second process."""

import pickle
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import Runner
from benchmarks.workloads import Workload


class MegEngine:
    def __init__(self, python: str) -> None:
        script = Path(__file__).with_name("megengine_worker.py")
        self.worker = subprocess.Popen(
            [python, str(script)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def runners(
        self, workload: Workload, arrays: list[Any], cotangent: Any
    ) -> Iterator[tuple[str, Runner]]:
        if workload.dtype != "float32" or workload.rank != 2:
            return
        # As bytes, because the two processes have different major versions of NumPy.
        packed = [
            (a.tobytes(), a.dtype.name, a.shape) for a in [*arrays, cotangent] if a is not None
        ]
        if self._ask(
            "prepare",
            workload.function,
            workload.options,
            workload.layout,
            packed,
            cotangent is not None,
        ):

            def output() -> list[np.ndarray]:
                data, shape = self._ask("output")
                return [np.frombuffer(data, np.float32).reshape(shape)]

            yield "MegEngine", Runner(output, burst=lambda calls: self._ask("burst", calls))

    def _ask(self, *request: Any) -> Any:
        assert self.worker.stdin and self.worker.stdout
        pickle.dump(request, self.worker.stdin)
        self.worker.stdin.flush()
        return pickle.load(self.worker.stdout)
