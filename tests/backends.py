"""Runs a check under each algorithm of a back end."""

import contextlib

import jax
import pytest

import megjax
from megjax.core.primitive import Operator
from tests.interpreter import interpreted_gpu

BACKENDS = ["xla", "cpu", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)]


def prefix_of(backend):
    return "pallas" if backend in ("interpreted", "gpu") else backend


@contextlib.contextmanager
def running_on(backend, algorithm=None):
    """`algorithm` defaults to the heuristic's choice among the back end's."""
    with contextlib.ExitStack() as stack:
        if backend in ("cpu", "interpreted"):
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        if backend == "interpreted":
            stack.enter_context(interpreted_gpu())
        # The limit only keeps interpreted programs apart from real ones in jit's caches.
        limit = 2**62 if backend == "interpreted" else None
        preferences = (algorithm or prefix_of(backend), "xla")
        stack.enter_context(megjax.execution_policy(algorithm=preferences, workspace_limit=limit))
        yield


def eligible(backend, function, *arrays):
    """The (primitive, algorithm) pairs of a back end that `function` could use."""
    platform = "cuda" if prefix_of(backend) == "pallas" else "cpu"
    records = megjax.explain(function, *arrays, platform=platform)
    operators = {operator.name: operator for operator in Operator.declared}
    return {
        (record.primitive, algorithm.name)
        for record in records
        for algorithm in operators[record.primitive].algorithms
        if algorithm.name.startswith(prefix_of(backend)) and algorithm.name not in record.refused
    }
