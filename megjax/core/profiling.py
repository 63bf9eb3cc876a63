"""Times algorithms on the device that will run them."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from megjax.core import profile_cache
from megjax.core.algorithm import Algorithm
from megjax.core.problem import Problem, Spec
from megjax.version import __version__

if TYPE_CHECKING:
    from megjax.core.primitive import Operator

logger = logging.getLogger("megjax")

_ROUNDS = 7
_SECONDS_PER_ROUND = 0.005


def attached_device(platform: str) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def random_array(spec: Spec, rng: np.random.Generator) -> np.ndarray:
    return np.asarray(100 * rng.random(spec.shape, np.float32)).astype(spec.dtype)


def random_operands(problem: Problem, rng: np.random.Generator) -> list[Any]:
    return [random_array(spec, rng) for spec in problem.operands]


def fastest(
    operator: Operator, problem: Problem, candidates: Sequence[Algorithm]
) -> Algorithm | None:
    """The fastest candidate by the cached times and, if the policy says so, by new ones."""
    device = attached_device(problem.target.platform)
    # Processes that timed for themselves could choose, and so compile, different programs.
    if device is None or problem.target.exporting or problem.empty or jax.process_count() > 1:
        return None
    key = {
        "megjax": __version__,
        "jax": jax.__version__,
        "device": device.device_kind,
        "primitive": operator.name,
        "options": repr(problem.options),
        "arrays": f"{problem.operands} -> {problem.results}",
    }
    timings = profile_cache.load(key)
    untimed = [algorithm for algorithm in candidates if algorithm.name not in timings]
    if untimed and problem.call.policy.strategy == "profile":
        # A new thread is outside the caller's trace and mesh, so it can run on real arrays.
        with ThreadPoolExecutor(1) as pool:
            timings = timings | pool.submit(_measure, operator, problem, untimed, device).result()
        profile_cache.store(key, timings)

    seconds = {a.name: t for a in candidates if (t := timings.get(a.name)) is not None}
    if not seconds:
        return None
    winner = min(seconds, key=seconds.__getitem__)
    times = ", ".join(f"{name} {1e6 * t:.0f} us" for name, t in seconds.items())
    logger.info("%s %s: chose %s (%s)", operator.name, key["arrays"], winner, times)
    return next(algorithm for algorithm in candidates if algorithm.name == winner)


def _measure(
    operator: Operator, problem: Problem, algorithms: Sequence[Algorithm], device: Any
) -> profile_cache.Timings:
    with operator.configured(operator.general, problem), jax.default_device(device):
        operands = jax.device_put(operator.example(problem, np.random.default_rng(0)), device)
    programs = {}
    for algorithm in algorithms:
        try:
            with operator.configured(algorithm, problem):
                evaluate = jax.jit(functools.partial(operator.evaluate, algorithm, problem))
                program = functools.partial(evaluate.lower(*operands).compile(), *operands)
                _seconds_per_call(program, 1)
            programs[algorithm.name] = program
        except Exception as error:
            logger.warning(
                "%s: skipping %s, which failed: %r", operator.name, algorithm.name, error
            )

    # Interleaved, so that a burst of other load cannot single out one algorithm.
    with operator.configured(operator.general, problem):
        best = {name: _seconds_per_call(program, 1) for name, program in programs.items()}
        for _ in range(_ROUNDS):
            for name, program in programs.items():
                if best[name] < 10 * min(best.values()):
                    calls = min(max(int(_SECONDS_PER_ROUND / best[name]), 1), 50)
                    best[name] = min(best[name], _seconds_per_call(program, calls))
    return {algorithm.name: best.get(algorithm.name) for algorithm in algorithms}


def _seconds_per_call(program: Any, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(program())
    return (time.perf_counter() - start) / calls
