"""Checks and times megjax beside every peer that is installed, on JAX's default device."""

import argparse
import functools
import importlib.util
import os
import platform
import re
from pathlib import Path

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from tqdm import tqdm

from benchmarks import blocks, models, report, turns, workloads
from benchmarks.measure import measure

# Each peer's module, and the package that it needs.
_PEERS = {
    "stock_jax": "jax",
    "pytorch": "torchvision",
    "opencv": "cv2",
    "onnx_runtime": "onnxruntime",
}
_GPU_PEERS = ("stock_jax", "pytorch")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the rows that match")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--random", type=int, default=6, help="random shapes per family")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved bursts per library")
    parser.add_argument("--peers", nargs="*", choices=list(_PEERS), help="default: all installed")
    parser.add_argument("--megengine", metavar="PYTHON", help="an interpreter that has MegEngine")
    parser.add_argument("--profile", action="store_true", help="also time what profiling picks")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile at once; each holds GPU memory"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder to write")
    arguments = parser.parse_args()

    on_gpu = jax.default_backend() == "gpu"
    installed = [
        n for n in (_GPU_PEERS if on_gpu else _PEERS) if importlib.util.find_spec(_PEERS[n])
    ]
    peers = installed if arguments.peers is None else arguments.peers
    policies = {"megjax xla": {"algorithm": "xla"}} if on_gpu else {}
    if arguments.profile:
        policies["megjax profiled"] = {"strategy": "profile"}

    scale, wanted = 16 if on_gpu else 1, re.compile(arguments.only).search
    every = [
        *workloads.from_models(scale),
        *workloads.at_random(arguments.seed, arguments.random, scale),
    ]
    tasks = [
        functools.partial(
            measure, workload, backward, peers, arguments.megengine, policies, arguments.rounds
        )
        for family in workloads.FAMILIES
        for backward in (False, True)
        for workload in every
        if workload.family == family
        and not (backward and workload.dtype == "uint8")
        and wanted(f"{family} {workload} {'f+b' if backward else 'forward'}")
    ]
    tasks += [
        functools.partial(blocks.measure_block, workload, backward, arguments.rounds)
        for backward in (False, True)
        for workload in blocks.workloads(scale)
        if wanted(f"blocks {workload} {'f+b' if backward else 'forward'}")
    ]
    tasks += [
        functools.partial(models.measure_step, step, arguments.rounds)
        for step in models.steps(scale)
        if wanted(f"models {step.name}")
    ]
    if not tasks:
        parser.error(f"no workload matches {arguments.only!r}")

    measurements = []
    print(report.HEADER)
    for measurement in tqdm(
        turns.results_of(tasks, arguments.jobs), total=len(tasks), disable=None
    ):
        measurements.append(measurement)
        tqdm.write(report.row(measurement))

    setup = {
        "device": jax.devices()[0].device_kind,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "seed": arguments.seed,
    }
    report.write(arguments.out, setup, measurements)
    print(
        f"\n{report.summary(measurements)}\n\nWrote results.md, .json and .png to {arguments.out}"
    )


if __name__ == "__main__":
    main()
