"""Runs an algorithm on blocks of interleaved planes, so that its loops go across the planes."""

from collections.abc import Callable
from typing import Any

import jax

from megjax.core.cpu import LANES, largest_divisor, swap_last_axes
from megjax.core.problem import Problem
from megjax.pooling.folding import outer_size

MAX_BLOCK = 64


def block_of(problem: Problem) -> int:
    """How many planes to interleave, or 0 if no whole number of vectors will do."""
    planes = outer_size(problem)
    return 0 if planes % LANES else LANES * largest_divisor(planes // LANES, MAX_BLOCK // LANES)


def interleaved(planes: jax.Array, block: int) -> jax.Array:
    """Makes each `block` planes the channels of one image."""
    swapped = swap_last_axes(planes.reshape(len(planes) // block, block, -1))
    return swapped.reshape(-1, *planes.shape[1:-1], block)


def transposed(run: Callable[..., Any]) -> Callable[..., list[jax.Array]]:
    """Takes and returns folded arrays with one channel."""

    def adapted(problem: Problem, *operands: jax.Array) -> list[jax.Array]:
        block = block_of(problem)
        return [
            swap_last_axes(a.reshape(len(a), -1, block)).reshape(-1, *a.shape[1:-1], 1)
            for a in jax.tree.leaves(run(problem, *(interleaved(a, block) for a in operands)))
        ]

    return adapted
