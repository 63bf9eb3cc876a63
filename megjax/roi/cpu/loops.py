"""Compiled loops, which take one bin at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu, cpu_loops
from megjax.core.problem import Problem, Spec
from megjax.core.scalars import Lanes, Value, quotient
from megjax.roi import flat, xla
from megjax.roi.bins import Bin, rolled_loop
from megjax.roi.cpu.edges import Edges
from megjax.roi.cpu.maxima import RUN
from megjax.roi.cpu.merged import Lists
from megjax.roi.options import extents_of

# Where a pixel's channels are: in planes as they lie, in a row, in a row of whole vectors, or in a
# row that is read together with the next few.
type Reading = Literal["strided", "rows", "padded", "runs"]


def row_width(reading: Reading, problem: Problem) -> int:
    channels = extents_of(problem).channels
    lanes = cpu.LANES if 2 * channels > cpu.LANES else cpu.LANES // 2
    return channels + (-channels % lanes if reading == "padded" else 0)


def _rows(problem: Problem, array: jax.Array, width: int) -> jax.Array:
    spare = width - extents_of(problem).channels
    if not spare:
        return cpu.as_rows(array, problem.options.layout)
    # One fusion both transposes and pads, which saves a copy.
    array = problem.options.layout.fold(cpu.stored(array, problem.options.layout))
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


def _read_run(table: jax.Array, own: Bin, offset: jax.Array) -> jax.Array:
    start, length = (own.image * own.pixels + offset) * table.shape[1], RUN * table.shape[1]
    run = lax.dynamic_slice(table.ravel(), cpu_loops.unsigned(start), [length])
    return cpu.keep_rolled(run, start)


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
    body: Callable[[int, Bin, jax.Array, Any], Any],
    state: Any,
    merges: bool = True,
) -> Any:
    """One compiled loop over all bins. `body` also gets the level, and the bin's flat index.

    Args:
      merges: whether the samples of an average may be merged into lists of cells.
    """
    regions = problem.options
    rows, columns = regions.output_size
    boxes, first_images = flat.fold_boxes(problem, rois), flat.first_images(problem)
    # Looked up, since a compiled loop would divide by an unknown number.
    places = cpu.materialize(jnp.indices((rows, columns), jnp.int32).reshape(2, -1))

    def of_box(number: jax.Array, carried: tuple[Any, Lists | None]) -> Any:
        # Read once: independent fusions over a large array keep XLA from compiling a loop whole.
        box = jnp.unstack(cpu.materialize(cpu_loops.read(boxes, number)))
        first = None if first_images is None else cpu_loops.read(first_images, number)
        bin_at = functools.partial(flat.bin_of, problem, box, first_images=first)
        corner, (state, lists) = bin_at([jnp.int32(0)] * 2), carried
        locate: Callable[[Sequence[jax.Array]], Bin] | None = None
        if lists:
            lists = lists.refilled(bin_at, rows)
            locate = functools.partial(lists.in_place_of, corner, rows=rows)
        elif not regions.alignment:
            locate = functools.partial(Edges.of(bin_at, regions.output_size).in_place_of, corner)

        def of_bin(level: int, place: jax.Array, state: Any) -> Any:
            index = [cpu_loops.read(places, axis, place) for axis in range(2)]
            own = locate(index) if locate else bin_at(index, level=level)
            return body(level, own, number * (rows * columns) + place, state)

        for level in range(len(regions.scales)):
            count = jnp.int32(jnp.where(corner.level == level, rows * columns, 0))
            state = lax.fori_loop(jnp.int32(0), count, functools.partial(of_bin, level), state)
        return state, lists

    lists = Lists.empty(problem) if merges and regions.alignment and regions.mode != "max" else None
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(boxes)), of_box, (state, lists))[0]


def _tables(reading: Reading, problem: Problem, features: Sequence[jax.Array]) -> list[jax.Array]:
    if reading == "strided":
        return list(map(problem.options.layout.fold, features))
    return [_rows(problem, feature, row_width(reading, problem)) for feature in features]


def pool(
    reduce: Callable[..., list[Lanes]], reading: Reading, problem: Problem, *operands: jax.Array
) -> list[jax.Array]:
    features, rois, _ = xla.split_operands(problem, operands)
    extents, width = extents_of(problem), row_width(reading, problem)
    tables = _tables(reading, problem, features)
    fetch = _read_run if reading == "runs" else _read_pixel

    def pool_bin(level: int, own: Bin, place: jax.Array, results: list[jax.Array]) -> Any:
        def read(offset: jax.Array) -> Lanes:
            return [fetch(tables[level], own, offset).astype(extents.wide)]

        values = reduce(own, read, rolled_loop, [jnp.zeros(width, extents.wide)])
        written = []
        for result, (row,) in zip(results, values, strict=True):
            written.append(cpu_loops.write(result, cpu.keep_rolled(row, place), place))
            place = cpu_loops.after(place, written[-1])
        return written

    shape = (problem.output.size // extents.channels, width)
    zeros = [cpu.zeros(shape, result.dtype) for result in problem.results]
    results = _each_bin(problem, rois, pool_bin, zeros)
    return [
        cpu.from_rows(rows[:, : extents.channels], like, problem.options.layout)
        for rows, like in zip(results, problem.results, strict=True)
    ]


def spread(
    reading: Reading, problem: Problem, cotangent: jax.Array, rois: jax.Array, *choice: jax.Array
) -> list[jax.Array]:
    extents, width = extents_of(problem), row_width(reading, problem)
    source, *chosen = (_rows(problem, array, width) for array in (cotangent, *choice))

    def spread_bin(level: int, own: Bin, place: jax.Array, sums: list[jax.Array]) -> Any:
        def deposit(sums: jax.Array, offset: jax.Array, _: Value, shares: Lanes) -> jax.Array:
            return _add_to_pixel(sums, own, offset, shares[0])

        shares = [_read_row(source, place).astype(extents.wide)]
        if chosen:
            own_choice = _read_row(chosen[0], place)
            added = own.spread_by_samples(deposit, rolled_loop, sums[level], shares, own_choice)
        else:
            added = own.spread(deposit, rolled_loop, sums[level], shares)
        return [*sums[:level], added, *sums[level + 1 :]]

    def zeros(like: Spec) -> jax.Array:
        if reading == "strided":
            return problem.options.layout.fold(cpu.zeros(like.shape, extents.wide))
        return cpu.zeros((like.size // extents.channels, width), extents.wide)

    def gradient(sums: jax.Array, like: Spec) -> jax.Array:
        if reading == "strided":
            return cpu.reshaped(sums, like.shape)
        return cpu.from_rows(sums[:, : extents.channels], like, problem.options.layout)

    sums = _each_bin(problem, rois, spread_bin, list(map(zeros, problem.results)))
    return list(map(gradient, sums, problem.results))


def box_gradients(
    reading: Reading, problem: Problem, cotangent: jax.Array, *operands: jax.Array
) -> jax.Array:
    """The channels are summed last, since a compiled loop would sum them one by one."""
    features, rois, _ = xla.split_operands(problem, operands)
    extents, width = extents_of(problem), row_width(reading, problem)
    tables, source = _tables(reading, problem, features), _rows(problem, cotangent, width)
    bins = math.prod(problem.options.output_size)
    # Looked up, since a compiled loop would divide by an unknown number.
    box_of = cpu.materialize(quotient(jnp.arange(len(source), dtype=jnp.int32), bins))

    def add_bin(level: int, own: Bin, place: jax.Array, sums: jax.Array) -> jax.Array:
        def read(offset: jax.Array) -> Lanes:
            return [_read_pixel(tables[level], own, offset).astype(extents.wide)]

        shares, box = [_read_row(source, place).astype(extents.wide)], cpu_loops.read(box_of, place)
        corners = own.corner_gradients(read, rolled_loop, jnp.zeros(width, extents.wide), shares)
        for number, corner in enumerate(corners):
            sums = cpu_loops.add(sums, corner, 4 * box + number)
        return sums

    zeros = cpu.zeros((4 * len(source) // bins, width), extents.wide)
    sums = _each_bin(problem, rois, add_bin, zeros, merges=False)
    return xla.as_boxes(sums.sum(-1).reshape(*extents.boxes, 4))
