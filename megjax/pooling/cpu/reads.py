"""The ways in which a pass reads its sources, each of which leaves its inner loop no branch.

It takes slices, gathers of whole rows, shifted flat views, or slices of a padded copy.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core.cpu import (
    VECTOR_RUN,
    largest_divisor,
    materialize,
    take,
    take_runs,
    view_after,
)
from megjax.core.scalars import Value, all_of, is_half, quotient
from megjax.core.tables import positions
from megjax.pooling.cpu.chunks import Chunks
from megjax.pooling.cpu.neighbours import Neighbours, as_neighbours
from megjax.pooling.geometry import Covers, Source, Sweep, Windows

# Short rows are joined into runs of about this length, so that few lanes are left over.
_FLAT_RUN = 256

# The shortest row that repays a call to copy it.
COPIED_ROW = 64


type Convert = Callable[[jax.Array], jax.Array]


def widen(values: jax.Array) -> jax.Array:
    """XLA would otherwise round to half precision after every operation."""
    return values.astype(jnp.float32) if is_half(values.dtype) else values


class Step(NamedTuple):
    """One read of a pass.

    Attributes:
      fetch: takes an array, a fill and a conversion, as `read` does.
      tap: the source's row-major place in the window, over this pass's axes.
    """

    fetch: Callable[[jax.Array, Value, Convert], jax.Array]
    sources: Sequence[Value]
    tap: Value
    valid: Value

    def read(self, array: jax.Array, fill: Value = None, convert: Convert = widen) -> jax.Array:
        """Each result's source, or the fill where that is not `valid`, converted.

        With no fill, such a value is arbitrary. Use what it gives in one fusion only: XLA writes a
        gather that two share to memory.
        """
        return self.fetch(array, fill, convert)


class Pass(NamedTuple):
    """One fusion. Its results have a shape of its own, which all its indices broadcast against.

    Attributes:
      clamps: with no fill, an invalid read gives another cell of the same window.
      branches: it pads, and LLVM vectorizes it only if the rest of its arithmetic is slight.
      copies: it reads a copy, which takes in any arithmetic on the sources.
    """

    sweeps: Sequence[Any]
    positions: Sequence[Value]
    steps: list[Step]
    clamps: bool = False
    branches: bool = False
    copies: bool = False


def masked(valid: Value, values: jax.Array, fill: Value, convert: Convert) -> jax.Array:
    if fill is None or valid is True:
        return convert(values)
    return jnp.where(valid, convert(values), convert(jnp.asarray(fill, values.dtype)))


def margin_of(sweep: Sweep) -> int:
    """The spare rows that shifted views need at each end."""
    return -(-max(abs(offset) for offset, _ in sweep.tile(1).terms[0]) // sweep.size)


def _steps(
    sweeps: Sequence[Any], where: Sequence[Value]
) -> Iterator[tuple[tuple[int, ...], list[Source], Value, Value]]:
    for numbers in itertools.product(*(range(sweep.reach) for sweep in sweeps)):
        sources = [
            s.source(index, number) for s, index, number in zip(sweeps, where, numbers, strict=True)
        ]
        tap = 0
        for sweep, source in zip(sweeps, sources, strict=True):
            tap = tap * sweep.taps + source.tap
        yield numbers, sources, tap, all_of(source.valid for source in sources)


def gathered(
    shape: tuple[int, ...], axis: int, sweeps: Sequence[Any], margin: int = 0, repeats: bool = False
) -> Pass:
    """With `repeats`, a row may be read again in the place of padding, which saves a test."""
    stop, counts = axis + len(sweeps), [sweep.count for sweep in sweeps]
    outer, run = math.prod(shape[:axis]), math.prod(shape[stop:])
    if margin:
        rows = outer * counts[0]
        row = jnp.clip(jnp.arange(-margin, rows + margin), 0, rows - 1)[:, None]
        plane = quotient(row, counts[0])
        where = [row - plane * counts[0]]
    else:
        plane, *where = positions((outer, *counts))

    clamps = repeats and run > 1 and all(isinstance(s, Windows) and s.dilation == 1 for s in sweeps)
    walks = sweeps if clamps else [as_neighbours(sweep) for sweep in sweeps]
    sizes = [sweep.size for sweep in sweeps]

    def offset_of(numbers: Sequence[int]) -> int:
        pairs = zip(walks, numbers, strict=True)
        return int(np.ravel_multi_index([n * isinstance(w, Neighbours) for w, n in pairs], sizes))

    farthest = offset_of([sweep.reach - 1 for sweep in sweeps])

    def read(
        row: jax.Array, offset: int, valid: Value, array: jax.Array, fill: Value, convert: Convert
    ) -> jax.Array:
        view = view_after(array.reshape(-1, run), offset, farthest)
        return masked(valid, take(view, row[..., 0]), fill, convert)

    steps = []
    for numbers, sources, tap, valid in _steps(walks, where):
        row = plane
        for walk, index, source in zip(walks, where, sources, strict=True):
            own = walk.first(index) if isinstance(walk, Neighbours) else source.position
            row = row * walk.size + own
        reader = functools.partial(read, row, offset_of(numbers), valid)
        steps.append(Step(reader, [s.position for s in sources], tap, valid))
    return Pass(sweeps, where, steps, clamps)


def chunked(shape: tuple[int, ...], axis: int, chunks: Chunks) -> Pass:
    """Where a cell holds few values, one slice a step serves all of a window's chunks."""
    outer, run = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if run >= VECTOR_RUN or not chunks.contiguous:
        return gathered(shape, axis, [chunks])
    plane, window = positions((outer, chunks.windows.count))
    # Stored, or LLVM would see which lanes a last step masks, and unroll the loop to drop them.
    part = materialize(along_row(chunks.parts, run)[None])

    def read(
        start: jax.Array, valid: Value, array: jax.Array, fill: Value, convert: Convert
    ) -> jax.Array:
        runs = take_runs(array.ravel(), start[..., 0], part.size, axis=start.ndim - 1)
        return masked(valid, runs, fill, convert)

    steps = []
    for number in range(chunks.reach):
        start = (plane * chunks.size + chunks.source_in(window, 0, number).position) * run
        cell, tap, valid = chunks.source_in(window, part, number)
        steps.append(Step(functools.partial(read, start, valid), [cell], tap, valid))
    return Pass([chunks], [window], steps, clamps=True)


def sliced(shape: tuple[int, ...], axis: int, sweeps: Sequence[Any]) -> Pass:
    stop = axis + len(sweeps)
    view = (math.prod(shape[:axis]), *shape[axis:stop], math.prod(shape[stop:]))

    def read(
        numbers: tuple[int, ...], array: jax.Array, fill: Value, convert: Convert
    ) -> jax.Array:
        # Each read has a pad of its own, because a shared one would be written to memory.
        slices, pads = [slice(None)], [(0, 0, 0)]
        for w, number in zip(sweeps, numbers, strict=True):
            cells = range(w.start(0) + number * w.dilation, w.size, w.stride)[: w.count]
            skipped = min(len(range(cells.start, 0, w.stride)), w.count)
            real = cells[skipped:]
            slices.append(slice(real[0], real[-1] + 1, w.stride) if real else slice(0))
            pads.append((skipped, w.count - skipped - len(real), 0))
        starts, stops, strides = zip(
            *(s.indices(n) for s, n in zip([*slices, slice(None)], view, strict=True)), strict=True
        )
        values = convert(lax.slice(array.reshape(view), starts, stops, strides))
        return lax.pad(values, convert(jnp.asarray(fill or 0, array.dtype)), [*pads, (0, 0, 0)])

    where = positions(tuple(sweep.count for sweep in sweeps))
    steps = [
        Step(functools.partial(read, numbers), [s.position for s in sources], tap, valid)
        for numbers, sources, tap, valid in _steps(sweeps, where)
    ]
    return Pass(sweeps, where, steps, branches=any(w.padded for w in sweeps))


def joined(rows: int, sweep: Any) -> Pass:
    together = largest_divisor(rows, _FLAT_RUN // sweep.count)
    long = replace(sweep, size=together * sweep.size, count=together * sweep.count)
    return sliced((rows // together, long.size, 1), 1, [long])


def shifted(shape: tuple[int, ...], sweep: Sweep) -> Pass:
    rows, inner, (stride, (terms,)) = math.prod(shape[:-2]), shape[-1], sweep.tile(1)
    carries_on = sweep.size == sweep.count * stride
    together = largest_divisor(rows, _FLAT_RUN // (sweep.count * inner)) if carries_on else 1
    where = np.tile(np.repeat(np.arange(sweep.count, dtype=np.int32), inner), together)

    def read(
        offset: int, valid: Value, array: jax.Array, fill: Value, convert: Convert
    ) -> jax.Array:
        start = margin_of(sweep) * sweep.size + offset
        cells = lax.slice_in_dim(array.reshape(-1, inner), start, start + rows * sweep.size)
        cells = cells.reshape(-1, together * sweep.size, inner)
        cells = lax.slice_in_dim(cells, 0, (together * sweep.count - 1) * stride + 1, stride, 1)
        return masked(valid, cells.reshape(-1, len(where)), fill, convert)

    steps = []
    for offset, tap in terms:
        cell = where * stride + offset
        source = np.clip(cell, 0, sweep.size - 1)
        valid = bool((source == cell).all()) or source == cell
        steps.append(Step(functools.partial(read, offset, valid), [source], tap, valid))
    return Pass([sweep], [where], steps)


def along_row(cells: int, inner: int) -> Value:
    """The cell of each value in a row."""
    return quotient(lax.broadcasted_iota(jnp.int32, (1, cells * inner), 1), inner)


def pad_rows(rows: jax.Array, fill: Value, before: int, after: int) -> jax.Array:
    """A pad tests each value's place, whereas a concatenation calls `memcpy` for each row."""
    fill = jnp.asarray(fill or 0, rows.dtype)
    if rows.shape[1] < COPIED_ROW or min(before, after) < 0:
        return materialize(lax.pad(rows, fill, [(0, 0, 0), (before, after, 0)]))
    left, right = (lax.broadcast(fill, (len(rows), width)) for width in (before, after))
    # Reshaping it for the threads would make it a loop like any other.
    joined: jax.Array = lax.optimization_barrier(jnp.hstack(materialize([left, rows, right])))
    return joined


def padded(shape: tuple[int, ...], sweep: Sweep) -> Pass:
    inner, (stride, (terms,)) = shape[-1], sweep.tile(1)
    offsets, span = [offset for offset, _ in terms], (sweep.count - 1) * stride + 1
    before, after = -min(offsets), max(offsets) + span - sweep.size
    where = along_row(sweep.count, inner)

    # Each entry holds its array too, so that no other can take its `id`.
    copies: dict[tuple[int, Value], tuple[jax.Array, jax.Array]] = {}

    def copy_of(array: jax.Array, fill: Value) -> jax.Array:
        if (key := (id(array), fill)) not in copies:
            rows = array.reshape(-1, sweep.size * inner)
            rows = pad_rows(rows, fill, before * inner, after * inner)
            copies[key] = rows.reshape(len(rows), -1, inner), array
        return copies[key][0]

    def read(offset: int, array: jax.Array, fill: Value, convert: Convert) -> jax.Array:
        start = before + offset
        cells = lax.slice_in_dim(copy_of(array, fill), start, start + span, stride, 1)
        return convert(cells).reshape(len(cells), -1)

    steps = []
    for offset, tap in terms:
        cell = where * stride + offset
        valid = (cell >= 0) & (cell < sweep.size)
        source = jnp.clip(cell, 0, sweep.size - 1)
        steps.append(Step(functools.partial(read, offset), [source], tap, valid))
    return Pass([sweep], [where], steps, copies=True)


def tiled(
    shape: Sequence[int],
    covers: Sequence[Covers],
    arrays: Sequence[jax.Array],
    fills: Sequence[Any],
) -> Iterator[tuple[list[jax.Array], Value]]:
    """A strided backward over the last axes, as broadcasts to `(..., n / s, s, ..., inner)`.

    Yields, for each window over a tile, the arrays' values and each cell's tap in it, or -1. No
    lane then has to divide or gather to find its window.
    """
    axis = len(shape) - 1 - len(covers)
    tiles = [cover.tile(1).terms for cover in covers]
    counts = [-(-cover.count // len(terms)) for cover, terms in zip(covers, tiles, strict=True)]
    offsets = [sorted({offset for own in terms for offset, _ in own}) for terms in tiles]
    pads = [
        (-o[0], count + o[-1] - cover.size, 0)
        for o, count, cover in zip(offsets, counts, covers, strict=True)
    ]
    copies = [
        materialize(
            lax.pad(array, jnp.asarray(fill, array.dtype), [*[(0, 0, 0)] * axis, *pads, (0, 0, 0)])
        )
        if any(map(any, pads))
        else array
        for array, fill in zip(arrays, fills, strict=True)
    ]
    for window in itertools.product(*offsets):
        index: list[Any] = [slice(None)] * axis
        taps = np.zeros((), np.int32)
        for offset, own, count, cover, terms in zip(
            window, offsets, counts, covers, tiles, strict=True
        ):
            index += [slice(offset - own[0], offset - own[0] + count), None]
            tap = np.array([dict(term).get(offset, -1) for term in terms], np.int32)
            outer = taps[..., None, None]
            taps = np.where((outer < 0) | (tap < 0), -1, outer * cover.taps + tap)
        # A table would keep LLVM from unrolling a loop along several tiles.
        is_count = np.array_equal(taps.ravel(), range(taps.size))
        numbers = lax.iota(jnp.int32, taps.size).reshape(taps.shape) if is_count else taps
        yield [array[tuple(index)] for array in copies], numbers[..., None]
