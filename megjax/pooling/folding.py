"""Views every layout as `(outer, *spatial, inner)`, which is all that tuned algorithms know."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from megjax.core.algorithm import always
from megjax.core.cpu import stored
from megjax.core.problem import Problem
from megjax.pooling.options import spatial_axes, windows_of


def inner_size(problem: Problem) -> int:
    return math.prod(problem.output.shape[spatial_axes(problem)[-1] + 1 :])


def outer_size(problem: Problem) -> int:
    """How many planes there are, or images if the channels are last."""
    windows = math.prod(w.count for w in windows_of(problem))
    return int(problem.output.size // (windows * inner_size(problem)))


def folded(run: Callable[..., Any]) -> Callable[..., list[jax.Array]]:
    """Adapts an algorithm that takes and returns folded arrays."""

    @functools.wraps(run)
    def adapted(problem: Problem, *operands: jax.Array) -> list[jax.Array]:
        axes, rank = spatial_axes(problem), problem.batch_rank
        # Only NHWCD4 has another axis between its spatial ones.
        adjacent = tuple(range(axes[-1] + 1 - len(axes), axes[-1] + 1))
        batch = jnp.broadcast_shapes(*(operand.shape[:rank] for operand in operands))
        moved = [
            jnp.moveaxis(jnp.broadcast_to(operand, batch + operand.shape[rank:]), axes, adjacent)
            for operand in operands
        ]
        outer, inner = moved[0].shape[: adjacent[0]], moved[0].shape[adjacent[-1] + 1 :]
        flat = [
            array.reshape(math.prod(outer), *(array.shape[a] for a in adjacent), math.prod(inner))
            for array in moved
        ]
        return [
            jnp.moveaxis(result.reshape(*outer, *result.shape[1:-1], *inner), adjacent, axes)
            for result in jax.tree.leaves(run(problem, *flat))
        ]

    return adapted


def storing[Result](
    run: Callable[..., Result], stores: Callable[[Problem], bool] = always
) -> Callable[..., Result]:
    """Has the operands `stored` before they are folded: the first only if it `stores` that.

    The others are offsets or indices, which the gradient of a `scan` slices out of a stack.
    """

    def adapted(problem: Problem, first: jax.Array, *others: jax.Array) -> Result:
        store = functools.partial(stored, layout=problem.options.layout)
        return run(problem, store(first) if stores(problem) else first, *map(store, others))

    return adapted
