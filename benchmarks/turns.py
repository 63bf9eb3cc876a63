"""Lets several processes compile and check workloads at once, and time them one at a time."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple


class _Team(NamedTuple):
    turn: Any
    process_ids: Any
    paused_seconds: Any


_team: _Team | None = None


def results_of(tasks: Sequence[Callable[[], Any]], jobs: int) -> Iterator[Any]:
    if jobs == 1:
        yield from (task() for task in tasks)
        return
    context = multiprocessing.get_context("spawn")
    team = _Team(context.Lock(), context.RawArray("i", jobs), context.RawValue("d"))
    with ProcessPoolExecutor(jobs, context, _join, (team,)) as pool:
        yield from (future.result() for future in [pool.submit(task) for task in tasks])


def _join(team: _Team) -> None:
    global _team
    _team = team
    with team.turn:
        team.process_ids[list(team.process_ids).index(0)] = os.getpid()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Suspends the other workers."""
    if _team is None:
        yield
        return
    with _team.turn:
        others, start = set(_team.process_ids) - {0, os.getpid()}, time.perf_counter()
        try:
            for other in others:
                os.kill(other, signal.SIGSTOP)
            yield
        finally:
            _team.paused_seconds.value += time.perf_counter() - start
            for other in others:
                os.kill(other, signal.SIGCONT)


def working_seconds() -> float:
    """A clock that stands still while this process is suspended."""
    return time.perf_counter() - (_team.paused_seconds.value if _team else 0)
