"""Compiled loops, which take one bin at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu, cpu_loops
from megjax.core.problem import Problem, Spec
from megjax.core.scalars import Lanes, Value, quotient, remainder
from megjax.core.stencil import Read, Stencil
from megjax.roi import flat, xla
from megjax.roi.bins import Bin, Loop, rolled_loop
from megjax.roi.cpu.shared import all_bins, as_rows, bin_of
from megjax.roi.options import extents_of

# Where a pixel's channels are: in planes as they lie, in a row, or in a row of whole vectors.
type Reading = Literal["strided", "rows", "padded"]


def row_width(reading: Reading, problem: Problem) -> int:
    channels = extents_of(problem).channels
    return channels + (-channels % cpu.LANES if reading == "padded" else 0)


def _rows(problem: Problem, array: jax.Array, width: int) -> jax.Array:
    spare = width - extents_of(problem).channels
    if not spare:
        return as_rows(problem, array)
    # One fusion both transposes and pads, which saves a copy.
    array = flat.fold(problem, array)
    array = array if problem.options.layout.channels_last else array.swapaxes(1, 2)
    return jnp.pad(array.reshape(-1, array.shape[-1]), [(0, 0), (0, spare)])


def _read_row(table: jax.Array, row: jax.Array) -> jax.Array:
    return cpu.keep_rolled(cpu_loops.read(table, row), row)


def _read_pixel(table: jax.Array, own: Bin, offset: jax.Array) -> jax.Array:
    """From rows, or from `(images, channels, pixels)` as they lie."""
    if table.ndim == 2:
        return _read_row(table, own.image * own.pixels + offset)
    return lax.dynamic_slice(
        table, cpu_loops.unsigned(own.image, 0, offset), (1, table.shape[1], 1)
    ).ravel()


def _add_to_pixel(table: jax.Array, own: Bin, offset: jax.Array, share: jax.Array) -> jax.Array:
    if table.ndim == 2:
        return cpu_loops.add(table, share, own.image * own.pixels + offset)
    sums = _read_pixel(table, own, offset) + share
    return lax.dynamic_update_slice(
        table, sums[None, :, None], cpu_loops.unsigned(own.image, 0, offset)
    )


def _each_bin(
    problem: Problem,
    rois: jax.Array,
    levels: jax.Array,
    level: int,
    body: Callable[[Bin, jax.Array, Any], Any],
    state: Any,
) -> Any:
    """One compiled loop over the bins of one level's boxes. `body` also gets the flat index."""
    rows, columns = problem.options.output_size
    boxes, first_images = flat.fold_boxes(problem, rois), flat.first_images(problem)

    def of_box(number: jax.Array, state: Any) -> Any:
        box = [cpu_loops.read(boxes, number, entry) for entry in range(5)]
        first = None if first_images is None else cpu_loops.read(first_images, number)

        def of_bin(place: jax.Array, state: Any) -> Any:
            index = quotient(place, columns), remainder(place, columns)
            own = bin_of(problem, box, index, first, level)
            return body(own, number * (rows * columns) + place, state)

        count = jnp.where(cpu_loops.read(levels, number) == level, rows * columns, 0)
        return lax.fori_loop(jnp.int32(0), jnp.int32(count), of_bin, state)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(boxes)), of_box, state)


def _levels(problem: Problem, rois: jax.Array) -> jax.Array:
    bins = all_bins(problem, rois, [jnp.int32(0)] * 2)
    return cpu.materialize(jnp.broadcast_to(bins.level, bins.image.shape))


def pool(
    reduce: Callable[..., list[Lanes]], reading: Reading, problem: Problem, *operands: jax.Array
) -> list[jax.Array]:
    features, rois, _ = xla.split_operands(problem, operands)
    extents, levels = extents_of(problem), _levels(problem, rois)
    width = row_width(reading, problem)
    shape = (problem.output.size // extents.channels, width)
    results = [cpu.zeros(shape, result.dtype) for result in problem.results]
    for level, feature in enumerate(features):

        def pool_bin(
            table: jax.Array, own: Bin, place: jax.Array, results: list[jax.Array]
        ) -> list[jax.Array]:
            def read(offset: jax.Array) -> Lanes:
                return [_read_pixel(table, own, offset).astype(extents.wide)]

            values = reduce(own, read, rolled_loop, [jnp.zeros(width, extents.wide)])
            return [
                cpu_loops.write(result, cpu.keep_rolled(lanes[0], place), place)
                for result, lanes in zip(results, values, strict=True)
            ]

        table = (
            flat.fold(problem, feature) if reading == "strided" else _rows(problem, feature, width)
        )
        results = _each_bin(
            problem, rois, levels, level, functools.partial(pool_bin, table), results
        )
    return [
        cpu.from_rows(rows[:, : extents.channels], like, problem.options.layout)
        for rows, like in zip(results, problem.results, strict=True)
    ]


def maximum_then_cell(own: Bin, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
    """`Bin.maximum_with_choice` for whole cells. One loop with two results would not vectorize."""
    ((best,),) = own.maximum(read, loop, zeros)
    is_best = cpu.reaches(best.astype(own.wide))

    def earlier(stencil: Stencil, _: Any, cell: jax.Array) -> jax.Array:
        ((offset, _, exists),) = stencil.corners()
        here = jnp.where(exists, offset.astype(jnp.uint32), nowhere)
        return jnp.minimum(cell, jnp.where(is_best(read(offset)[0]), here, nowhere))

    nowhere = jnp.uint32(2**32 - 1)
    return [[best], [own.fold(loop, earlier, jnp.full(best.shape, nowhere)).astype(jnp.int32)]]


def spread(
    reading: Reading, problem: Problem, cotangent: jax.Array, rois: jax.Array
) -> list[jax.Array]:
    extents, levels = extents_of(problem), _levels(problem, rois)
    width = row_width(reading, problem)
    source = _rows(problem, cotangent, width)

    def spread_bin(own: Bin, place: jax.Array, sums: jax.Array) -> Any:
        def deposit(sums: jax.Array, offset: jax.Array, _: Value, shares: Lanes) -> jax.Array:
            return _add_to_pixel(sums, own, offset, shares[0])

        return own.spread(
            deposit, rolled_loop, sums, [_read_row(source, place).astype(extents.wide)]
        )

    def gradient(level: int, like: Spec) -> jax.Array:
        if reading == "strided":
            zeros = flat.fold(problem, cpu.zeros(like.shape, extents.wide))
        else:
            zeros = cpu.zeros((like.size // extents.channels, width), extents.wide)
        sums: jax.Array = _each_bin(problem, rois, levels, level, spread_bin, zeros)
        if reading == "strided":
            return sums.reshape(like.shape)
        return cpu.from_rows(sums[:, : extents.channels], like, problem.options.layout)

    return list(itertools.starmap(gradient, enumerate(problem.results)))
