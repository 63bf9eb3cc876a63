"""Times several implementations side by side."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import turns


@dataclass
class Runner:
    """One implementation, ready to run on its own copy of the data.

    Attributes:
      call: runs it once and returns its output, then any gradients.
      wait: blocks until such a result is ready.
      arrays: turns such a result into NumPy arrays in the workload's layout.
      burst: for code in another process, makes so many calls and returns each one's seconds.
    """

    call: Callable[[], Any]
    wait: Callable[[Any], Any] = lambda result: None
    arrays: Callable[[Any], list[np.ndarray]] = list
    burst: Callable[[int], list[float]] | None = None

    def seconds(self, calls: int, queued: bool) -> float:
        """On a GPU the calls are queued, so that launching one overlaps running the last."""
        if self.burst:
            return statistics.median(self.burst(calls))
        times = []
        for _ in range(1 if queued else calls):
            start = time.perf_counter()
            for _ in range(calls - 1 if queued else 0):
                self.call()
            self.wait(self.call())
            times.append(time.perf_counter() - start)
        return times[0] / calls if queued else statistics.median(times)


def jax_runner(function: Callable[..., Any], arrays: list[Any]) -> Runner:
    on_device = jax.device_put(arrays, may_alias=False)
    return Runner(
        lambda: function(*on_device),
        jax.block_until_ready,
        lambda result: [np.asarray(leaf) for leaf in jax.tree.leaves(result)],
    )


def with_gradients(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Takes the cotangent last, and differentiates the first `count` arrays."""

    def step(*arrays: Any) -> Any:
        y, pullback = jax.vjp(lambda *moving: function(*moving, *arrays[count:-1]), *arrays[:count])
        return y, *pullback(arrays[-1])

    return step


def interleaved(runners: dict[str, Runner], rounds: int) -> dict[str, float]:
    """Each runner's best median over several bursts. One that is far behind gets a single burst."""
    on_gpu = jax.default_backend() == "gpu"
    # The pause lets the last library's threads stop spinning.
    burst_seconds, pause = (0.004, 0) if on_gpu else (0.02, 0.01)
    for runner in runners.values():
        runner.wait(runner.call())
    with turns.alone():
        best = {name: runner.seconds(1, on_gpu) for name, runner in runners.items()}
        for _ in range(rounds):
            for name, runner in runners.items():
                if best[name] < max(5 * burst_seconds, 8 * min(best.values())):
                    time.sleep(pause)
                    calls = min(max(int(burst_seconds / best[name]), 3), 200)
                    best[name] = min(best[name], runner.seconds(calls, on_gpu))
    return best


def floor_runner(moved_bytes: int) -> Runner:
    """One pass that reads half of so many bytes and writes the other half.

    It writes to a donated array, since a fresh one may spend most of the time on page faults.
    """
    # Threads would share an odd length unequally, in scalar code.
    shape = max(round(moved_bytes / 8 / 256), 1), 256
    x, result = jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32)
    add = jax.jit(lambda x, result: x + 1, donate_argnums=1, keep_unused=True)

    def copy() -> jax.Array:
        nonlocal result
        result = add(x, result)
        return result

    return Runner(copy, jax.block_until_ready)
