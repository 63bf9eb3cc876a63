"""The one suite that every algorithm, present and future, must pass."""

import collections
import functools

import jax
import numpy as np
import pytest

from megjax.core.primitive import Operator
from tests import cases
from tests.backends import BACKENDS, eligible, running_on
from tests.cases import CASES, nasty, noise


def pairs_for(case, backend):
    with jax.enable_x64(case.dtype == np.float64):
        return eligible(backend, case.forward_and_backward, *case.arrays)


def gradients_through(primitive):
    """How many of the gradients, the input's first, it takes to check a primitive."""
    if primitive.endswith(("_backward_map", "_backward_boxes")):
        return 2
    return int("_backward" in primitive or "_with_" in primitive)


@functools.cache
def rota(backend):
    """For each case, its algorithms' names and primitives in two turns, since compiling is slow.

    An algorithm takes every second of its cases in the first turn.
    """
    seen, every = collections.Counter(), []
    for case in CASES:
        pairs, turns = pairs_for(case, backend), ({}, {})
        for name in sorted({name for _, name in pairs}):
            primitives = frozenset(primitive for primitive, other in pairs if other == name)
            turns[seen[name, primitives] % 2][name] = primitives
            seen[name, primitives] += 1
        every.append(turns)
    return every


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("turn", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "number",
    [
        pytest.param(number, marks=[pytest.mark.quick] * (number % 19 == 2), id=repr(case))
        for number, case in enumerate(CASES)
    ],
)
def test_matches_oracle(number, turn, backend):
    case, algorithms = CASES[number], rota(backend)[number][turn]
    if not algorithms:
        pytest.skip("this back end has no algorithm for the case in this turn")
    for name, primitives in algorithms.items():
        with running_on(backend, name):
            # What this name does not affect is left out.
            if all(p.endswith(("_backward", "_backward_image")) for p in primitives):
                case.check_input_gradient(name)
            else:
                case.check(name, gradients=max(map(gradients_through, primitives)))


def test_the_first_turn_reaches_every_algorithm():
    turns = [first for backend in ("xla", "cpu", "interpreted") for first, _ in rota(backend)]
    reached = {(p, name) for turn in turns for name, primitives in turn.items() for p in primitives}
    choices = [operator for operator in Operator.declared if len(operator.algorithms) > 1]
    assert {(o.name, a.name) for o in choices for a in o.algorithms} - reached == set()


@pytest.mark.parametrize("backend", ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "window"),
    [
        # One axis is too long to unroll, and the offsets take two bytes.
        ("NCHW", (1, 2, 16, 20), "float32", ((15, 18), 1, (7, 9))),
        ("NDHWC", (1, 8, 4, 7, 5), "bfloat16", (3, (1, 2, 1), 1)),
    ],
)
def test_kernels_take_a_window_one_axis_at_a_time(layout, shape, dtype, window, backend):
    options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    pool = f"_pool{len(shape) - 2}d"
    with running_on(backend, "pallas_separable"):
        cases.case(
            "max" + pool, layout, nasty(*shape, dtype=dtype), **options, return_indices=True
        ).check()
        cases.case("avg" + pool, layout, noise(*shape, dtype=dtype), **options).check()
