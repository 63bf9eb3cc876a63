"""The backward passes, and the ways round them where they would not vectorize."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.cpu import (
    LANES,
    is_ragged,
    keep_rolled,
    materialize,
    narrowed,
    reshaped,
    scatter,
    together,
    vectorized,
    zeros,
)
from megjax.core.problem import Problem
from megjax.core.scalars import compute_dtype, is_half, remainder, select, total
from megjax.core.tables import positions
from megjax.pooling.cpu import blocks, halves, passes
from megjax.pooling.cpu.passes import Planner, shape_of, share
from megjax.pooling.cpu.reads import Pass, along_row, tiled, widen
from megjax.pooling.folding import inner_size
from megjax.pooling.geometry import Covers
from megjax.pooling.options import area, overlap, windows_of
from megjax.pooling.reductions import plane_index

# Each cell of a tile has an entry in a constant table.
_MAX_TILE = 256

# Windows over one cell.
_CROWDED = 64

# The longest row of tiles that is better as one loop, and the longest in half precision.
_JOINED_CELLS, _JOINED_HALVES = 64, 16


def _summand(windows: int, values: jax.Array) -> jax.Array:
    """Under so many `windows`. Under one, nothing is added, so half precision moves as its bits."""
    return halves.bits(values) if windows == 1 and is_half(values.dtype) else widen(values)


def _summed(sums: jax.Array, dtype: Any) -> jax.Array:
    """Ends the fusion of a sum of `_summand`s."""
    sums = keep_rolled(sums)
    return sums.view(dtype) if sums.dtype == jnp.int16 else narrowed(sums, dtype)


def _untile(
    problem: Problem, sums: jax.Array, dtype: Any, shape: Sequence[int], axes: int
) -> jax.Array:
    pairs, tiles = sums.shape[-1 - 2 * axes : -1], _summed(sums, dtype)
    sizes = map(math.prod, zip(pairs[::2], pairs[1::2], strict=True))
    if length := joined_tiles(problem):
        tiles = tiles.reshape(-1, length)
    whole = materialize(tiles).reshape(*shape[: -1 - axes], *sizes, shape[-1])
    return whole[tuple(map(slice, shape))]


def joined_tiles(problem: Problem) -> int:
    """The cells in a ragged row of tiles, if so few that one loop along them is unrolled, or 0."""
    *others, last = windows_of(problem)
    length = last.size * (others[-1].stride if others else 1)
    is_plain = inner_size(problem) == 1 and windows_are_tiles(problem)
    is_short = length <= (_JOINED_HALVES if is_half(problem.output.dtype) else _JOINED_CELLS)
    return length if is_plain and is_short and is_ragged(last.size // last.stride) else 0


def tiles_exactly(problem: Problem) -> bool:
    windows = windows_of(problem)
    is_small = windows[-1].stride > 1 and math.prod(w.stride for w in windows) <= _MAX_TILE
    return is_small and all(w.regular and w.size % w.stride == 0 for w in windows)


def windows_are_tiles(problem: Problem) -> bool:
    """Whether each tile's gradient comes from one window."""
    return tiles_exactly(problem) and overlap(windows_of(problem)) == 1


def can_stretch(problem: Problem) -> bool:
    *others, last = windows_of(problem)
    return bool(others) and last.regular and 1 < last.stride <= _MAX_TILE


def average(problem: Problem, cotangent: jax.Array, plan: Planner = passes.plan) -> jax.Array:
    windows, gradient = windows_of(problem), cotangent
    covers, last = [Covers(w) for w in windows], windows[-1]
    shape = shape_of(cotangent, covers)

    def spread(gradient: jax.Array, covers: Sequence[Covers]) -> jax.Array:
        inner, weigh = gradient.shape[-1], functools.partial(share, problem)
        for number, one in enumerate(plan(gradient.shape, covers, cotangent.dtype)):
            own = [cover.windows for cover in one.sweeps]
            if one.copies:
                # Weighed in the pass before, whose rows these are.
                where = along_row(own[0].count, inner)
                rows = gradient if number else widen(gradient).reshape(-1, where.size)
                shares = rows * weigh(own, [where])
                shares = vectorized(shares) if number else shares
                gradient = total(s.read(shares, 0) for s in one.steps)
            else:
                gradient = vectorized(gradient) if number else gradient
                gradient = total(s.read(gradient, 0) * weigh(own, s.sources) for s in one.steps)
        return gradient

    def broadcast(axes: int, dtype: Any) -> jax.Array:
        where = positions(cotangent.shape[-1 - axes : -1])
        shares = widen(cotangent) * share(problem, windows[-axes:], where)
        terms = tiled(shares.shape, covers[-axes:], [shares], [0])
        tiles = total(jnp.where(taps >= 0, values, 0) for (values,), taps in terms)
        return _untile(
            problem, tiles, dtype, (*shares.shape[: -1 - axes], *shape[-1 - axes :]), axes
        )

    if windows_are_tiles(problem):
        return broadcast(len(windows), cotangent.dtype)
    # A last axis that does not vectorize goes first, while there is least data.
    if not is_vectorized(problem, cotangent.shape[-1]):
        if last.regular and 1 < last.stride <= _MAX_TILE:
            gradient = broadcast(1, compute_dtype(cotangent.dtype))
        else:
            gradient = materialize(
                spread(cotangent.reshape(-1, *cotangent.shape[-2:]), covers[-1:])
            )
        gradient, covers = gradient.reshape(*cotangent.shape[:-2], -1), covers[:-1]
    gradient = spread(gradient, covers) if covers else gradient
    return materialize(_summed(gradient, cotangent.dtype)).reshape(shape)


def _remainders(
    one: Pass, cells: int, period: int, offsets: jax.Array, unsigned: Any = jnp.uint32
) -> list[jax.Array]:
    """For each step, a number that is below `period` where its source chose this row."""
    starts = (select(step.valid, step.tap * period, cells + 1) for step in one.steps)
    return [
        step.read(offsets).astype(unsigned) - jnp.asarray(start).astype(unsigned)
        for step, start in zip(one.steps, starts, strict=True)
    ]


def _route(
    covers: Sequence[Covers],
    cells: int,
    gradient: jax.Array,
    offsets: jax.Array,
    plan: Planner = passes.plan,
) -> jax.Array:
    """Each pass moves cotangents to their winner's row, along with what is left of the offset.

    Windows that agree on the row agree on the rest too, as each takes the first maximum in it.
    """
    period, every = cells, plan(gradient.shape, covers, gradient.dtype)
    summand = functools.partial(_summand, overlap([cover.windows for cover in covers]))
    for one in every:
        period //= math.prod(cover.taps for cover in one.sweeps)
        pairs = zip(one.steps, _remainders(one, cells, period, offsets), strict=True)
        gradient = total(
            jnp.where(remainder < period, step.read(gradient, None, summand), 0)
            for step, remainder in pairs
        )
        if one is not every[-1]:
            # A vector holds four times as many bytes, but leaves as many more to scalar code.
            in_bytes = cells + period < 2**8 and gradient.shape[-1] % (4 * LANES) == 0
            unsigned = jnp.uint8 if in_bytes else jnp.uint32
            remainders = _remainders(one, cells, period, offsets, unsigned)
            least = jnp.minimum(functools.reduce(jnp.minimum, remainders), period - 1)
            gradient, offsets = together((keep_rolled(gradient), least.astype(offsets.dtype)))
    return gradient


def maximum(
    problem: Problem, cotangent: jax.Array, offsets: jax.Array, plan: Planner = passes.plan
) -> jax.Array:
    covers = [Covers(w) for w in windows_of(problem)]
    gradient = _route(covers, area(windows_of(problem)), cotangent, offsets, plan)
    return materialize(_summed(gradient, cotangent.dtype)).reshape(shape_of(cotangent, covers))


def maximum_by_stretching(problem: Problem, cotangent: jax.Array, offsets: jax.Array) -> jax.Array:
    """Tiles stretch each line of windows to the input's width. The passes then move whole lines."""
    *covers, last = every = [Covers(w) for w in windows_of(problem)]
    none, line = area(windows_of(problem)), last.count * cotangent.shape[-1]
    columns = vectorized(remainder(offsets.astype(jnp.uint32), last.taps).astype(offsets.dtype))

    def stretched(values: jax.Array, fill: int, combine: Callable[..., jax.Array]) -> jax.Array:
        terms = tiled(cotangent.shape, [last], [values, columns], [fill, 0])
        chosen = (jnp.where(c.astype(jnp.int32) == taps, widen(v), fill) for (v, c), taps in terms)
        tiles = keep_rolled(functools.reduce(combine, chosen))
        return reshaped(tiles, (*cotangent.shape[:-2], -1))[..., :line]

    lines = stretched(cotangent, 0, jnp.add), stretched(offsets, none, jnp.minimum)
    gradient = materialize(_summed(_route(covers, none, *lines), cotangent.dtype))
    return gradient.reshape(shape_of(cotangent, every))


def maximum_by_tiles(problem: Problem, cotangent: jax.Array, offsets: jax.Array) -> jax.Array:
    covers = [Covers(w) for w in windows_of(problem)]
    terms = tiled(cotangent.shape, covers, [cotangent, offsets], [0, 0])
    tiles = total(
        jnp.where(own.astype(jnp.int32) == taps, _summand(overlap(windows_of(problem)), values), 0)
        for (values, own), taps in terms
    )
    return _untile(problem, tiles, cotangent.dtype, shape_of(cotangent, covers), len(covers))


def scatters_in_place(problem: Problem) -> bool:
    """Half-precision terms that meet in a cell have to be added in a wider copy."""
    return problem.output.dtype.itemsize >= 4 or overlap(windows_of(problem)) == 1


def maximum_by_scatter(problem: Problem, cotangent: jax.Array, offsets: jax.Array) -> jax.Array:
    windows = windows_of(problem)
    shape = shape_of(cotangent, [Covers(w) for w in windows])
    pixels, dtype = math.prod(shape[1:-1]), cotangent.dtype
    if shape[-1] == 1 and overlap(windows) >= _CROWDED and (block := blocks.block_of(problem)):
        # Neighbouring windows then mostly choose one cell, and adding to it twice in a row stalls.
        cotangent, offsets = (blocks.interleaved(array, block) for array in (cotangent, offsets))
        outer, *where, lane = positions(cotangent.shape, trailing=0)
        cell = (outer * block + lane) * pixels + plane_index(windows, where, offsets)
    else:
        outer, *where, lane = positions(cotangent.shape, trailing=0)
        cell = (outer * pixels + plane_index(windows, where, offsets)) * shape[-1] + lane
    if scatters_in_place(problem) and is_half(dtype):
        # XLA would widen the whole gradient. Each cell gets one term, so its bits will do.
        bits = scatter(zeros([math.prod(shape)], jnp.uint16), cell, cotangent.view(jnp.uint16))
        return bits.view(dtype).reshape(shape)
    sums = zeros([math.prod(shape)], compute_dtype(dtype))
    return narrowed(scatter(sums, cell, widen(cotangent)), dtype).reshape(shape)


def is_vectorized(problem: Problem, inner: int) -> bool:
    covers, last = [Covers(w) for w in windows_of(problem)], windows_of(problem)[-1]
    return passes.is_wide(covers, inner, problem.output.dtype) or (
        last.regular and last.stride == 1
    )


def _over_whole_planes(
    problem: Problem, spread: Callable[..., jax.Array], *pooled: jax.Array
) -> jax.Array:
    """`spread` takes each cell's place in its plane, then the `pooled` arrays."""
    windows, (outer, *_, inner) = windows_of(problem), pooled[0].shape
    lanes = (inner,) if inner > 1 else ()
    places = lax.broadcasted_iota(jnp.int32, (outer, area(windows), *lanes), 1)
    gradient = spread(places, *(array.reshape(outer, 1, *lanes) for array in pooled))
    gradient = _summed(jnp.broadcast_to(gradient, places.shape), pooled[0].dtype)
    return reshaped(gradient, (outer, *(w.size for w in windows), inner))


def global_average(problem: Problem, cotangent: jax.Array) -> jax.Array:
    part = 1 / area(windows_of(problem))
    return _over_whole_planes(problem, lambda _, values: widen(values) * part, cotangent)


def global_maximum(problem: Problem, cotangent: jax.Array, offsets: jax.Array) -> jax.Array:
    def spread(places: jax.Array, values: jax.Array, offsets: jax.Array) -> jax.Array:
        return jnp.where(places == offsets.astype(jnp.int32), _summand(1, values), 0)

    return _over_whole_planes(problem, spread, cotangent, offsets)
