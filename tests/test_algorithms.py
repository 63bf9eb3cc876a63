"""The one suite that every algorithm, present and future, must pass."""

import jax
import numpy as np
import pytest

from megjax.core.primitive import Operator
from tests.backends import BACKENDS, eligible, needs_kernels, running_on
from tests.cases import CASES


def pairs_for(case, backend):
    with jax.enable_x64(case.dtype == np.float64):
        return eligible(backend, case.forward_and_backward, *case.arrays)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[pytest.mark.quick] * (i % 13 == 2), id=repr(case))
        for i, case in enumerate(CASES)
    ],
)
def test_matches_oracle(case, backend):
    names = sorted({name for _, name in pairs_for(case, backend)})
    if not names:
        pytest.skip("this back end has no algorithm for the case")
    for name in names:
        with running_on(backend, name):
            case.check(name)


@needs_kernels
def test_the_cases_reach_every_algorithm():
    reached = set().union(*(pairs_for(c, b) for c in CASES for b in ("xla", "cpu", "gpu")))
    choices = [operator for operator in Operator.declared if len(operator.algorithms) > 1]
    assert {(o.name, a.name) for o in choices for a in o.algorithms} - reached == set()
