"""Runs an algorithm on a few planes or images at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.problem import Problem


def in_slabs(run: Callable[..., Any], slabs: Callable[[Problem], int]) -> Callable[..., Any]:
    """Cuts folded arrays into about so many `slabs`. The last may overlap the one before."""

    def adapted(problem: Problem, *operands: jax.Array) -> Any:
        def whole(*arrays: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(run(problem, *arrays))

        outer = len(operands[0])
        length = math.ceil(outer / slabs(problem))
        # Larger slabs save too little to repay copying the results.
        if length > outer / 3:
            return whole(*operands)

        def fill(number: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
            start = jnp.minimum(number * length, outer - length)
            parts = whole(*(lax.dynamic_slice_in_dim(a, start, length) for a in operands))
            # Fused into the update, the last pass would run on one core.
            return [
                lax.dynamic_update_slice_in_dim(result, cpu.materialize(part), start, 0)
                for result, part in zip(results, parts, strict=True)
            ]

        zeros = [cpu.zeros(like.shape, like.dtype) for like in jax.eval_shape(whole, *operands)]
        return lax.fori_loop(0, math.ceil(outer / length), fill, zeros)

    return adapted
