"""Runs an algorithm on a few planes or images at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from megjax.core import cpu
from megjax.core.problem import Problem


def in_slabs(run: Callable[..., Any], slabs: Callable[[Problem], int]) -> Callable[..., Any]:
    """Cuts folded arrays into about so many `slabs`."""

    def adapted(problem: Problem, *operands: jax.Array) -> Any:
        def whole(*arrays: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(run(problem, *arrays))

        outer, count = len(operands[0]), slabs(problem)
        # Larger slabs save too little to repay copying the results.
        if math.ceil(outer / count) > outer / 3:
            return whole(*operands)

        def fill(
            results: list[jax.Array], start: jax.Array, cut: Callable[..., jax.Array], _: jax.Array
        ) -> list[jax.Array]:
            parts = whole(*map(cut, operands))
            # Fused into the update, the last pass would run on one core.
            return [
                lax.dynamic_update_slice_in_dim(result, cpu.materialize(part), start, 0)
                for result, part in zip(results, parts, strict=True)
            ]

        zeros = [cpu.zeros(like.shape, like.dtype) for like in jax.eval_shape(whole, *operands)]
        return cpu.in_runs(outer, count, fill, zeros)

    return adapted
