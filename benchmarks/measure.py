"""Checks and times one workload."""

import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import megjax
from benchmarks import turns
from benchmarks.peers.megengine_client import MegEngine
from benchmarks.timing import Runner, floor_runner, interleaved, jax_runner, with_gradients
from benchmarks.workloads import Workload

type Peer = Callable[[Workload, list[Any], Any], Iterator[tuple[str, Runner]]]

# Loose enough for the peers' own shortcuts: OpenCV snaps positions to 1/32 of a pixel.
_MAX_ERROR = 0.03


@dataclass
class Measurement:
    """Times are in seconds. `skipped` has the peers that failed or gave other values."""

    workload: str
    family: str
    backward: bool
    seconds: dict[str, float]
    floor: float = 0.0
    compile_seconds: float = 0.0
    scratch_bytes: int = 0
    moved_bytes: int = 0
    algorithms: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


@functools.cache
def _peers(names: tuple[str, ...], megengine_python: str | None) -> list[Peer]:
    peers = [importlib.import_module(f"benchmarks.peers.{name}").runners for name in names]
    return [*peers, MegEngine(megengine_python).runners] if megengine_python else peers


def measure(
    workload: Workload,
    backward: bool,
    peer_names: Sequence[str],
    megengine_python: str | None,
    policies: dict[str, dict[str, Any]],
    rounds: int,
) -> Measurement:
    jax.clear_caches()
    peers, arrays = _peers(tuple(peer_names), megengine_python), workload.arrays()
    y = jax.eval_shape(workload.call, *arrays)
    cotangent = (
        np.random.default_rng(1).random(y.shape, np.float32).astype(y.dtype) if backward else None
    )
    function = with_gradients(workload.call, workload.differentiated) if backward else workload.call
    inputs = jax.device_put([*arrays, cotangent] if backward else arrays)

    start = turns.working_seconds()
    compiled = jax.jit(function).lower(*inputs).compile()
    compile_seconds = turns.working_seconds() - start
    runners = {"megjax": jax_runner(compiled, inputs)}
    if not backward:
        runners["megjax eager"] = jax_runner(function, inputs)
    mapped = (
        with_gradients(workload.mapped, workload.differentiated) if backward else workload.mapped
    )
    runners["megjax vmap"] = jax_runner(jax.jit(mapped), inputs)
    for name, policy in policies.items():
        with megjax.execution_policy(**policy):
            runners[name] = jax_runner(jax.jit(function).lower(*inputs).compile(), inputs)

    expected = runners["megjax"].arrays(runners["megjax"].call())
    skipped = {}
    for name, runner in (pair for peer in peers for pair in peer(workload, arrays, cotangent)):
        if problem := disagreement(runner, expected):
            skipped[name] = problem
        else:
            runners[name] = runner

    moved = sum(array.nbytes for array in [*inputs, *expected])
    if backward and workload.differentiated == 2:
        # A sampler's backward reads the image and the coordinates again.
        moved += sum(array.nbytes for array in arrays)
    return Measurement(
        str(workload),
        workload.family,
        backward,
        interleaved(runners, rounds),
        interleaved({"floor": floor_runner(moved)}, rounds)["floor"],
        compile_seconds,
        compiled.memory_analysis().temp_size_in_bytes,
        moved,
        [record.algorithm for record in megjax.explain(function, *inputs)],
        skipped,
    )


def against_stock(
    name: str,
    family: str,
    backward: bool,
    *programs: Callable[..., Any],
    arrays: list[Any],
    rounds: int,
) -> Measurement:
    """Times a program that calls megjax, and then the same in stock JAX."""
    jax.clear_caches()
    own, stock = (jax_runner(jax.jit(program), arrays) for program in programs)
    problem = disagreement(stock, own.arrays(own.call()))
    seconds = interleaved({"megjax": own, "stock JAX": stock}, rounds)
    return Measurement(
        name, family, backward, seconds, skipped={"stock JAX": problem} if problem else {}
    )


def disagreement(runner: Runner, expected: list[np.ndarray]) -> str | None:
    try:
        results = runner.arrays(runner.call())
    except Exception as error:
        return f"unsupported: {str(error)[:80]}"
    for got, want in zip(results, expected, strict=False):
        got, want = got.astype(np.float32), want.astype(np.float32)
        error = np.linalg.norm(got - want) / max(float(np.linalg.norm(want)), 1e-30)
        if not error <= _MAX_ERROR:
            return f"DIFFERENT VALUES: relative error {error:.2g}"
    return None
