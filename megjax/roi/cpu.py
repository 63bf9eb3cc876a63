"""Box pooling on x86, on channels-last rows, so that each read is one vector loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, float_copies, on_cpu
from megjax.core.problem import Problem
from megjax.core.scalars import Lanes, Value, quotient, remainder, select
from megjax.core.stencil import Read, Stencil
from megjax.roi import flat, xla
from megjax.roi.bins import Bin, Loop, by_level, rolled_loop
from megjax.roi.options import extents_of


def _bin(
    problem: Problem, box: Sequence[jax.Array], index: Sequence[jax.Array], first_images: Any
) -> Bin:
    """With its image numbered across the `vmap` axes."""
    own = Bin.of_box(problem.options, extents_of(problem), box, index)
    if first_images is None:
        return own
    return replace(own, image=own.image + by_level(own.level, list(first_images)))


def _rows(problem: Problem, array: jax.Array) -> jax.Array:
    return cpu.as_rows(flat.fold(problem, array), problem.options.layout.channels_last)


def _each_bin(
    problem: Problem,
    rois: jax.Array,
    level: int,
    body: Callable[[Bin, jax.Array, Any], Any],
    state: Any,
) -> Any:
    """One compiled loop over the bins of one level's boxes. `body` also gets the flat index."""
    rows, columns = problem.options.output_size
    boxes, first_images = flat.fold_boxes(problem, rois), flat.first_images(problem)

    def of_box(number: jax.Array, state: Any) -> Any:
        box = [cpu.read(boxes, number, entry) for entry in range(5)]
        first = None if first_images is None else cpu.read(first_images, number)

        def of_bin(place: jax.Array, state: Any) -> Any:
            own = _bin(problem, box, (quotient(place, columns), remainder(place, columns)), first)
            return body(own, number * (rows * columns) + place, state)

        own_level = _bin(problem, box, [jnp.int32(0)] * 2, None).level
        return lax.fori_loop(
            jnp.int32(0), jnp.int32(select(own_level == level, rows * columns, 0)), of_bin, state
        )

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(boxes)), of_box, state)


def _pool_in_loops(
    reduce: Callable[..., list[Lanes]], problem: Problem, *operands: jax.Array
) -> list[jax.Array]:
    features, rois, _ = xla.split_operands(problem, operands)
    extents = extents_of(problem)
    shape = (problem.output.size // extents.channels, extents.channels)
    results = [jnp.zeros(shape, result.dtype) for result in problem.results]
    for level, feature in enumerate(features):

        def pool(
            table: jax.Array, own: Bin, place: jax.Array, results: list[jax.Array]
        ) -> list[jax.Array]:
            def read(offset: jax.Array) -> Lanes:
                return [cpu.read(table, own.image * own.pixels + offset).astype(extents.wide)]

            values = reduce(own, read, rolled_loop, [jnp.zeros(extents.channels, extents.wide)])
            return [
                cpu.write(result, lanes[0], place)
                for result, lanes in zip(results, values, strict=True)
            ]

        results = _each_bin(
            problem, rois, level, functools.partial(pool, _rows(problem, feature)), results
        )
    return [
        cpu.from_rows(rows, like, problem.options.layout)
        for rows, like in zip(results, problem.results, strict=True)
    ]


def _maximum_then_cell(own: Bin, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
    """`Bin.maximum_with_choice` for whole cells. One loop with two results would not vectorize."""
    ((best,),) = own.maximum(read, loop, zeros)
    is_best = cpu.reaches(best.astype(own.wide))

    def earlier(stencil: Stencil, _: Any, cell: jax.Array) -> jax.Array:
        ((offset, _, exists),) = stencil.corners()
        here = jnp.where(exists, offset.astype(jnp.uint32), nowhere)
        return jnp.minimum(cell, jnp.where(is_best(read(offset)[0]), here, nowhere))

    nowhere = jnp.uint32(2**32 - 1)
    return [[best], [own.fold(loop, earlier, jnp.full(best.shape, nowhere)).astype(jnp.int32)]]


def _spread_in_loops(problem: Problem, cotangent: jax.Array, rois: jax.Array) -> list[jax.Array]:
    extents, source = extents_of(problem), _rows(problem, cotangent)

    def spread(own: Bin, place: jax.Array, sums: jax.Array) -> Any:
        def deposit(sums: jax.Array, offset: jax.Array, _: Value, shares: Lanes) -> jax.Array:
            return cpu.add(sums, shares[0], own.image * own.pixels + offset)

        return own.spread(
            deposit, rolled_loop, sums, [cpu.read(source, place).astype(extents.wide)]
        )

    gradients = []
    for level, like in enumerate(problem.results):
        zeros = jnp.zeros((like.size // extents.channels, extents.channels), extents.wide)
        gradients.append(
            cpu.from_rows(
                _each_bin(problem, rois, level, spread, zeros), like, problem.options.layout
            )
        )
    return gradients


def _scatter_to_cells(
    problem: Problem, cotangent: jax.Array, rois: jax.Array, choice: jax.Array
) -> jax.Array:
    """`roi_pool`'s choice is a cell, so one scalar scatter serves either layout."""
    extents, first = extents_of(problem), flat.first_images(problem)
    box = flat.fold_boxes(problem, rois).T[..., None, None]
    bins = _bin(
        problem, list(box), [jnp.int32(0)] * 2, None if first is None else first.T[..., None, None]
    )
    cotangent, choice = (flat.fold_per_box(problem, array) for array in (cotangent, choice))
    cell, last = jnp.maximum(choice, 0), problem.options.layout.channels_last
    channel = lax.broadcasted_iota(jnp.int32, choice.shape, 2 if last else 1)
    if last:
        index = (bins.image * bins.pixels + cell) * extents.channels + channel
    else:
        index = (bins.image * extents.channels + channel) * bins.pixels + cell
    zeros = jnp.zeros(problem.results[0].size, extents.wide)
    sums = cpu.scatter(zeros, jnp.where(choice < 0, -1, index), cotangent.astype(extents.wide))
    return sums.reshape(problem.results[0].shape)


def _transposes(problem: Problem) -> int:
    copies = float_copies(of_input=1, of_output=len(problem.results))
    return 0 if problem.options.layout.channels_last else copies(problem)


def _in_loops(run: Callable[..., Any]) -> Algorithm:
    # Each bin visits only its own samples, and nothing is written out between them.
    return Algorithm("cpu_loops", run, (on_cpu, cpu.compiles_loops), workspace=_transposes)


def pooling(reduce: Callable[..., Any], aligns: bool) -> list[Algorithm]:
    if aligns or reduce is not Bin.maximum_with_choice:
        return [_in_loops(functools.partial(_pool_in_loops, reduce))]
    gathers = functools.partial(xla.pool, _maximum_then_cell)
    return [
        _in_loops(functools.partial(_pool_in_loops, _maximum_then_cell)),
        # Where loops are not compiled, two vectorized sweeps still beat the general one.
        Algorithm(
            "cpu_two_sweeps", gathers, (on_cpu,), workspace=float_copies(of_input=1, of_output=2)
        ),
    ]


def feature_gradients(of_maximum: bool, aligns: bool) -> list[Algorithm]:
    if not of_maximum:
        return [_in_loops(_spread_in_loops)]
    if aligns:
        return []
    return [
        Algorithm("cpu_scatter", _scatter_to_cells, (on_cpu,), workspace=float_copies(of_output=1))
    ]
