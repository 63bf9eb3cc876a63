"""The one suite that every algorithm, present and future, must pass."""

import jax
import numpy as np
import pytest

from megjax.core.primitive import Operator
from tests.backends import BACKENDS, eligible, running_on
from tests.cases import CASES


def pairs_for(case, backend):
    with jax.enable_x64(case.dtype == np.float64):
        return eligible(backend, case.forward_and_backward, *case.arrays)


def gradients_through(primitive):
    """How many of the gradients, the input's first, it takes to check a primitive."""
    if primitive.endswith(("_backward_map", "_backward_boxes")):
        return 2
    return int("_backward" in primitive or "_with_" in primitive)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.quick] * (i % 19 == 2), id=repr(case))
        for i, case in enumerate(CASES)
    ],
)
def test_matches_oracle(case, backend):
    pairs = pairs_for(case, backend)
    if not pairs:
        pytest.skip("this back end has no algorithm for the case")
    for name in sorted({name for _, name in pairs}):
        primitives = [primitive for primitive, other in pairs if other == name]
        with running_on(backend, name):
            # Compiling is most of the time, so what this name does not affect is left out.
            if all(p.endswith(("_backward", "_backward_image")) for p in primitives):
                case.check_input_gradient(name)
            else:
                case.check(name, gradients=max(map(gradients_through, primitives)))


def test_the_cases_reach_every_algorithm():
    reached = set().union(*(pairs_for(c, b) for c in CASES for b in ("xla", "cpu", "gpu")))
    choices = [operator for operator in Operator.declared if len(operator.algorithms) > 1]
    assert {(o.name, a.name) for o in choices for a in o.algorithms} - reached == set()
