"""Picks an algorithm for a problem under a policy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from megjax.core.algorithm import Algorithm
from megjax.core.problem import Problem
from megjax.core.profiling import fastest

if TYPE_CHECKING:
    from megjax.core.primitive import Operator


class Choice(NamedTuple):
    algorithm: Algorithm
    refused: dict[str, str]


def choose(operator: Operator, problem: Problem) -> Choice:
    policy = problem.call.policy
    names = [algorithm.name for algorithm in operator.algorithms]
    asked = [prefix for prefix in policy.algorithm if any(n.startswith(prefix) for n in names)]

    eligible, refused = [], {}
    for algorithm in operator.algorithms:
        if reason := _refusal(algorithm, problem, asked):
            refused[algorithm.name] = reason
        else:
            eligible.append(algorithm)
    if not eligible:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in refused.items())
        raise ValueError(
            f"{problem.options.function}: the execution policy leaves no algorithm for "
            f"{operator.name} on {list(problem.operands)}.{reasons}"
        )

    for prefix in asked:
        exact = [a for a in eligible if a.name == prefix]
        if matching := exact or [a for a in eligible if a.name.startswith(prefix)]:
            eligible = matching
            break
    if len(eligible) == 1:
        return Choice(eligible[0], refused)
    measured = fastest(operator, problem, eligible) if policy.strategy != "heuristic" else None
    suited = (algorithm for algorithm in eligible if algorithm.suits(problem))
    return Choice(measured or next(suited, eligible[0]), refused)


def workspace_bytes(algorithm: Algorithm, problem: Problem) -> int:
    """With symbolic sizes there is no figure to give, and so none to limit."""
    return 0 if problem.symbolic or problem.empty else algorithm.workspace(problem)


def _refusal(algorithm: Algorithm, problem: Problem, asked: list[str]) -> str | None:
    policy = problem.call.policy
    if reason := algorithm.unavailable(problem):
        return reason
    if asked and not algorithm.name.startswith(tuple(asked)):
        return f"the policy asks for {' or '.join(asked)}"
    if policy.reproducible and not algorithm.reproducible(problem):
        return "not reproducible: it adds with atomics, in no fixed order"
    limit = policy.workspace_limit
    if limit is not None and (needed := workspace_bytes(algorithm, problem)) > limit:
        return f"needs {needed} bytes of workspace, and workspace_limit is {limit}"
    return None
