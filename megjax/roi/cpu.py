"""Box pooling on x86, on channels-last rows, so that each read is one vector loop."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, float_copies, needs, on_cpu
from megjax.core.cpu import materialize
from megjax.core.problem import Problem
from megjax.core.scalars import Lanes, Value, total
from megjax.core.tables import positions
from megjax.roi import flat, xla
from megjax.roi.bins import Bin, by_level, own_loop
from megjax.roi.options import extents_of


def _all_bins(problem: Problem, rois: jax.Array) -> Bin:
    """Arrays that broadcast to `(boxes, rows, columns)`, with images numbered across `vmap` axes."""
    box = [entry[:, None, None] for entry in jnp.unstack(flat.fold_boxes(problem, rois), axis=1)]
    bins = Bin.of_box(
        problem.options, extents_of(problem), box, positions(problem.options.output_size, 0)
    )
    if (first := flat.first_images(problem)) is not None:
        bins = replace(
            bins, image=bins.image + by_level(bins.level, list(first.T[..., None, None]))
        )
    return bins


def _rows(problem: Problem, array: jax.Array) -> jax.Array:
    folded = flat.fold(problem, array)
    folded = folded if problem.options.layout.channels_last else cpu.swap_last_axes(folded)
    return folded.reshape(-1, folded.shape[-1])


def _from_rows(problem: Problem, rows: jax.Array, like: Any) -> jax.Array:
    rows = materialize(rows.astype(like.dtype))
    if not problem.options.layout.channels_last:
        rows = cpu.swap_last_axes(rows.reshape(math.prod(like.shape[:-3]), -1, rows.shape[-1]))
    return rows.reshape(like.shape)


def _each_bin(
    problem: Problem, bins: Bin, level: int, body: Callable[[Bin, jax.Array, Any], Any], state: Any
) -> Any:
    """One compiled loop over the bins of one level's boxes. `body` also gets the bin's flat index."""
    rows, columns = problem.options.output_size

    def pick(index: Sequence[jax.Array], leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or leaf.ndim == 0:
            return leaf
        leaf = jnp.expand_dims(leaf, range(3 - leaf.ndim))
        return cpu.read(
            leaf, *(i if size > 1 else 0 for i, size in zip(index, leaf.shape, strict=True))
        )

    def of_box(box: jax.Array, state: Any) -> Any:
        def of_row(row: jax.Array, state: Any) -> Any:
            def of_column(column: jax.Array, state: Any) -> Any:
                own = jax.tree.map(functools.partial(pick, (box, row, column)), bins)
                return body(own, (box * rows + row) * columns + column, state)

            return lax.fori_loop(0, columns, of_column, state)

        count = (
            rows
            if isinstance(bins.level, int)
            else jnp.where(pick((box, 0, 0), bins.level) == level, rows, 0)
        )
        return lax.fori_loop(0, count, of_row, state)

    return lax.fori_loop(0, math.prod(extents_of(problem).boxes), of_box, state)


def _rolled_loop(span: Any, body: Callable[[Value, Any], Any], state: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.asarray(span.count, jnp.int32), body, state)


def _pool_in_loops(
    reduce: Callable[..., list[Lanes]], problem: Problem, *operands: jax.Array
) -> list[jax.Array]:
    features, rois, _ = xla.split_operands(problem, operands)
    extents, bins = extents_of(problem), _all_bins(problem, rois)
    shape = (problem.output.size // extents.channels, extents.channels)
    results = [jnp.zeros(shape, result.dtype) for result in problem.results]
    for level, feature in enumerate(features):

        def pool(
            table: jax.Array, own: Bin, place: jax.Array, results: list[jax.Array]
        ) -> list[jax.Array]:
            def read(offset: jax.Array) -> Lanes:
                return [cpu.read(table, own.image * own.pixels + offset).astype(extents.wide)]

            values = reduce(own, read, _rolled_loop, [jnp.zeros(extents.channels, extents.wide)])
            return [
                cpu.write(result, lanes[0], place)
                for result, lanes in zip(results, values, strict=True)
            ]

        results = _each_bin(
            problem, bins, level, functools.partial(pool, _rows(problem, feature)), results
        )
    return [
        _from_rows(problem, rows, like) for rows, like in zip(results, problem.results, strict=True)
    ]


def _pool_by_gathers(
    reduce: Callable[..., list[Lanes]], problem: Problem, x: jax.Array, rois: jax.Array
) -> list[jax.Array]:
    """Few, fixed samples make one fusion, which XLA spreads over all cores."""
    extents, bins, table = extents_of(problem), _all_bins(problem, rois), _rows(problem, x)
    shape = (math.prod(extents.boxes), *problem.options.output_size)
    corners = []
    for row, column in np.ndindex(problem.options.alignment.samples):
        corners += bins.stencil_at(row, column).corners()
    stencil = bins.stencil_at(0, 0)
    index, weights = (
        materialize(jnp.stack([jnp.broadcast_to(a, shape).ravel() for a in arrays]))
        for arrays in (
            [bins.image * bins.pixels + o for o, _, _ in corners],
            [jnp.where(i, w, 0) / (len(corners) // 4) for _, w, i in corners],
        )
    )
    value = total(
        stencil.weigh(w[:, None], [cpu.take(table, i).astype(extents.wide)])[0]
        for i, w in zip(index, weights, strict=True)
    )
    return [_from_rows(problem, value, problem.output)]


def _spread_in_loops(problem: Problem, cotangent: jax.Array, rois: jax.Array) -> list[jax.Array]:
    extents, bins, source = extents_of(problem), _all_bins(problem, rois), _rows(problem, cotangent)

    def spread(own: Bin, place: jax.Array, sums: jax.Array) -> Any:
        def deposit(sums: jax.Array, offset: jax.Array, _: Value, shares: Lanes) -> jax.Array:
            cell = own.image * own.pixels + offset
            return cpu.write(sums, cpu.read(sums, cell) + shares[0], cell)

        return own.spread(
            deposit, _rolled_loop, sums, [cpu.read(source, place).astype(extents.wide)]
        )

    gradients = []
    for level, like in enumerate(problem.results):
        zeros = jnp.zeros((like.size // extents.channels, extents.channels), extents.wide)
        gradients.append(_from_rows(problem, _each_bin(problem, bins, level, spread, zeros), like))
    return gradients


def _scatter_to_cells(
    problem: Problem, cotangent: jax.Array, rois: jax.Array, choice: jax.Array
) -> jax.Array:
    """`roi_pool`'s choice is a cell, so one scalar scatter serves either layout."""
    extents, bins = extents_of(problem), _all_bins(problem, rois)
    cotangent, choice = (flat.fold_per_box(problem, array) for array in (cotangent, choice))
    cell, last = jnp.maximum(choice, 0), problem.options.layout.channels_last
    channel = lax.broadcasted_iota(jnp.int32, choice.shape, 2 if last else 1)
    if last:
        index = (bins.image * bins.pixels + cell) * extents.channels + channel
    else:
        index = (bins.image * extents.channels + channel) * bins.pixels + cell
    size = problem.results[0].size
    return cpu.scatter_add(
        size, jnp.where(choice < 0, size, index), cotangent.astype(extents.wide)
    ).reshape(problem.results[0].shape)


def _transposes(problem: Problem) -> int:
    return (
        0
        if problem.options.layout.channels_last
        else float_copies(of_input=1, of_output=len(problem.results))(problem)
    )


_FEW_SAMPLES = needs(
    lambda p: (
        len(p.options.scales) == 1
        and p.options.alignment is not None
        and 0 < math.prod(p.options.alignment.samples) <= 4
        and jnp.issubdtype(p.output.dtype, jnp.floating)
    ),
    "needs one level of floats, and at most 4 samples a bin",
)


def pooling(reduce: Callable[..., Any], aligns: bool) -> list[Algorithm]:
    loops = Algorithm(
        "cpu_loops",
        functools.partial(_pool_in_loops, reduce),
        (on_cpu, cpu.compiles_loops),
        workspace=_transposes,
    )
    if reduce is not Bin.average or not aligns:
        return [loops]
    return [
        Algorithm(
            "cpu_gathers",
            functools.partial(_pool_by_gathers, reduce),
            (on_cpu, _FEW_SAMPLES),
            workspace=_transposes,
        ),
        loops,
    ]


def feature_gradients(of_maximum: bool, aligns: bool) -> list[Algorithm]:
    if not of_maximum:
        return [
            Algorithm(
                "cpu_loops", _spread_in_loops, (on_cpu, cpu.compiles_loops), workspace=_transposes
            )
        ]
    return (
        []
        if aligns
        else [
            Algorithm(
                "cpu_scatter", _scatter_to_cells, (on_cpu,), workspace=float_copies(of_output=1)
            )
        ]
    )


def box_gradients(of_maximum: bool) -> list[Algorithm]:
    return []
