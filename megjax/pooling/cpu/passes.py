"""Splits a sweep over folded arrays into passes that XLA's CPU back end vectorizes.

A pass is one fusion over one or more axes. It reads each source by a slice, by a gather of whole
rows, by a shifted flat view or from a padded copy, whichever leaves its inner loop no branch.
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
    LANES,
    VECTOR_RUN,
    is_ragged,
    largest_divisor,
    materialize,
    take_after,
    take_runs,
)
from megjax.core.problem import Problem
from megjax.core.scalars import Value, all_of, compute_dtype, product, quotient, select
from megjax.core.tables import positions
from megjax.pooling.cpu.chunks import Chunks, cut_all
from megjax.pooling.cpu.neighbours import Neighbours, as_neighbours
from megjax.pooling.geometry import Covers, Source, Sweep, Windows
from megjax.pooling.options import overlap

# A pass is unrolled, so a longer one compiles slowly and runs out of registers.
MAX_REACH = 64

# Above this many reads per result, one pass per axis is cheaper than one for all. Windows that
# hardly overlap save no reads that way, and have the higher limit.
_FUSED_STEPS, _SPARSE_STEPS = 9, 40

# Short rows are joined into runs of about this length, so that few lanes are left over.
_FLAT_RUN = 256


class Step(NamedTuple):
    """One read of a pass.

    Attributes:
      read: takes an array and a fill, and gives each result's source, or the fill where that is not
        `valid`. With no fill, such a value is arbitrary. Use what it gives only once: XLA writes a
        gather with two users to memory.
      tap: the source's row-major place in the window, over this pass's axes.
    """

    read: Callable[..., jax.Array]
    sources: Sequence[Value]
    tap: Value
    valid: Value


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


def widen(values: jax.Array) -> jax.Array:
    """XLA would otherwise round to half precision after every operation."""
    is_half = jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize == 2
    return values.astype(jnp.float32) if is_half else values


def shape_of(array: jax.Array, sweeps: Sequence[Any]) -> tuple[int, ...]:
    return (array.shape[0], *(sweep.count for sweep in sweeps), array.shape[-1])


def share(problem: Problem, windows: Sequence[Windows], where: Sequence[Value]) -> Value:
    include = problem.options.count_include_pad
    divisor = product(w.divisor(index, include) for w, index in zip(windows, where, strict=True))
    wide = compute_dtype(problem.output.dtype)
    return 1 / (
        divisor.astype(wide) if isinstance(divisor, jax.Array) else np.asarray(divisor, wide)
    )


def _masked(valid: Value, values: jax.Array, fill: Value) -> jax.Array:
    return select(fill is None or valid, widen(values), fill)


def is_wide(sweeps: Sequence[Sweep], inner: int, dtype: Any) -> bool:
    """Whether a loop along the channels repays working out each pixel's sources."""
    windows = [_windows_of(sweep) for sweep in sweeps]
    is_light = math.prod(sweep.reach for sweep in sweeps) <= _FUSED_STEPS and (
        overlap(windows) <= (4 if all(map(_is_forward, sweeps)) else 1)
    )
    # Narrower values need a longer loop before LLVM vectorizes it.
    if is_light and inner > LANES and dtype.itemsize >= 4:
        return True
    hardly_overlaps = is_light and all(map(_is_forward, sweeps)) and overlap(windows) <= 2
    if hardly_overlaps or all(_is_plain(w) and w.overlap == 1 for w in windows):
        return inner in (LANES // 2, LANES) or inner >= VECTOR_RUN
    is_dense = len(windows) > 1 and overlap(windows) == _FUSED_STEPS
    return inner >= (3 * VECTOR_RUN if is_dense else VECTOR_RUN)


def is_one_pass(sweeps: Sequence[Sweep], inner: int, dtype: Any) -> bool:
    if inner == 1 and len(sweeps) > 1 and _joins_rows(sweeps[-1]):
        return False
    steps, wide = math.prod(sweep.reach for sweep in sweeps), is_wide(sweeps, inner, dtype)
    if not all(map(_is_plain, sweeps)):
        return wide and steps <= _FUSED_STEPS
    strides = [sweep.stride for sweep in sweeps if isinstance(sweep, Windows)]
    is_sparse = steps <= min(3 * math.prod(strides), _SPARSE_STEPS) and (wide or strides[-1] <= 4)
    return is_sparse or steps <= _FUSED_STEPS


def plan(
    shape: Sequence[int], sweeps: Sequence[Sweep], dtype: Any, compares: bool = False
) -> list[Pass]:
    """The passes, outermost axis first. Each takes the last one's results as they are.

    Args:
      compares: they find maxima, so a cell may be read twice.
    """
    shape, wide = list(shape), is_wide(sweeps, shape[-1], dtype)
    gathered = functools.partial(_gathered, repeats=compares)
    if is_one_pass(sweeps, shape[-1], dtype):
        reader = gathered if wide and not all(map(_is_plain, sweeps)) else _sliced
        return [reader(tuple(shape), 1, sweeps)]

    compares_cells = compares and shape[-1] == 1
    passes, stages = [], cut_all(sweeps, shape[-1])
    shifts = not wide and len(sweeps) > 1 and _can_shift(stages[-1][1])
    for axis, (shortening, sweep) in enumerate(stages, 1):
        for chunks in shortening:
            passes.append(_chunked(tuple(shape), axis, chunks))
            shape[axis] = chunks.count
        if shifts and axis == len(sweeps) - 1:
            passes.append(gathered(tuple(shape), axis, [sweep], _margin(sweeps[-1])))
        elif shifts and axis == len(sweeps):
            passes.append(_shifted(tuple(shape), sweep))
        elif axis == len(sweeps) and shape[-1] == 1 and _joins_rows(sweep):
            passes.append(_joined(math.prod(shape[:axis]), sweep))
        elif axis == len(sweeps) and not wide and _repays_padding(sweep, compares_cells):
            passes.append(_padded(tuple(shape), sweep))
        elif _is_plain(sweep) or (_is_forward(sweep) and math.prod(shape[axis + 1 :]) < VECTOR_RUN):
            passes.append(_sliced(tuple(shape), axis, [sweep]))
        else:
            passes.append(gathered(tuple(shape), axis, [sweep]))
        shape[axis] = sweep.count
    return passes


def _windows_of(sweep: Sweep) -> Windows:
    return sweep.windows if isinstance(sweep, Covers) else sweep


def _is_forward(sweep: Sweep) -> bool:
    return isinstance(sweep, Windows) and sweep.regular


def _is_plain(sweep: Sweep) -> bool:
    return isinstance(sweep, Windows) and sweep.regular and not sweep.padded


def _joins_rows(sweep: Sweep) -> bool:
    """Whether rows are too short to vectorize, but their windows carry on from one to the next."""
    if not isinstance(sweep, Windows) or not _is_plain(sweep):
        return False
    return is_ragged(sweep.count) and sweep.count > 1 and sweep.size == sweep.count * sweep.stride


def _can_shift(sweep: Sweep) -> bool:
    """Whether each step is one shift of all rows laid end to end."""
    windows = _windows_of(sweep)
    if not sweep.regular or _is_plain(sweep):
        return False
    if isinstance(sweep, Covers):
        return windows.stride == 1 and windows.size == windows.count
    return (windows.count - 1) * windows.stride < windows.size


def _repays_padding(sweep: Sweep, compares_cells: bool) -> bool:
    """Whether a padded copy costs less than a branch or a gather at each step."""
    windows = _windows_of(sweep)
    if not sweep.regular or _is_plain(sweep) or windows.extent > windows.size:
        return False
    # LLVM peels off the padding at one end. With some at both, it compares in scalar code.
    is_scalar = compares_cells and windows.before > 0 and windows.overhang > 0
    return windows.stride == 1 or (
        _is_forward(sweep) and windows.overlap >= (2 if is_scalar else 4)
    )


def _margin(sweep: Sweep) -> int:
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


def _gathered(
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
        row: jax.Array, offset: int, valid: Value, array: jax.Array, fill: Value = None
    ) -> jax.Array:
        return _masked(
            valid, take_after(array.reshape(-1, run), row[..., 0], offset, farthest), fill
        )

    steps = []
    for numbers, sources, tap, valid in _steps(walks, where):
        row = plane
        for walk, index, source in zip(walks, where, sources, strict=True):
            own = walk.first(index) if isinstance(walk, Neighbours) else source.position
            row = row * walk.size + own
        reader = functools.partial(read, row, offset_of(numbers), valid)
        steps.append(Step(reader, [s.position for s in sources], tap, valid))
    return Pass(sweeps, where, steps, clamps)


def _chunked(shape: tuple[int, ...], axis: int, chunks: Chunks) -> Pass:
    """Where a cell holds few values, one slice a step serves all of a window's chunks."""
    outer, run = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if run >= VECTOR_RUN or not chunks.contiguous:
        return _gathered(shape, axis, [chunks])
    plane, window = positions((outer, chunks.windows.count))
    part = along_row(chunks.parts, run)[None]

    def read(start: jax.Array, valid: Value, array: jax.Array, fill: Value = None) -> jax.Array:
        runs = take_runs(array.ravel(), start[..., 0], part.size, axis=start.ndim - 1)
        return _masked(valid, runs, fill)

    steps = []
    for number in range(chunks.reach):
        start = (plane * chunks.size + chunks.source_in(window, 0, number).position) * run
        cell, tap, valid = chunks.source_in(window, part, number)
        steps.append(Step(functools.partial(read, start, valid), [cell], tap, valid))
    return Pass([chunks], [window], steps, clamps=True)


def _sliced(shape: tuple[int, ...], axis: int, sweeps: Sequence[Any]) -> Pass:
    stop = axis + len(sweeps)
    view = (math.prod(shape[:axis]), *shape[axis:stop], math.prod(shape[stop:]))

    def read(numbers: tuple[int, ...], array: jax.Array, fill: Value = None) -> jax.Array:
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
        values = widen(lax.slice(array.reshape(view), starts, stops, strides))
        return lax.pad(values, jnp.asarray(fill or 0, values.dtype), [*pads, (0, 0, 0)])

    where = positions(tuple(sweep.count for sweep in sweeps))
    steps = [
        Step(functools.partial(read, numbers), [s.position for s in sources], tap, valid)
        for numbers, sources, tap, valid in _steps(sweeps, where)
    ]
    return Pass(sweeps, where, steps, branches=any(w.padded for w in sweeps))


def _joined(rows: int, sweep: Any) -> Pass:
    joined = largest_divisor(rows, _FLAT_RUN // sweep.count)
    long = replace(sweep, size=joined * sweep.size, count=joined * sweep.count)
    return _sliced((rows // joined, long.size, 1), 1, [long])


def _shifted(shape: tuple[int, ...], sweep: Sweep) -> Pass:
    rows, inner, (stride, (terms,)) = math.prod(shape[:-2]), shape[-1], sweep.tile(1)
    carries_on = sweep.size == sweep.count * stride
    joined = largest_divisor(rows, _FLAT_RUN // (sweep.count * inner)) if carries_on else 1
    where = np.tile(np.repeat(np.arange(sweep.count, dtype=np.int32), inner), joined)

    def read(offset: int, valid: Value, array: jax.Array, fill: Value = None) -> jax.Array:
        start = _margin(sweep) * sweep.size + offset
        cells = lax.slice_in_dim(array.reshape(-1, inner), start, start + rows * sweep.size)
        cells = cells.reshape(-1, joined * sweep.size, inner)
        cells = lax.slice_in_dim(cells, 0, (joined * sweep.count - 1) * stride + 1, stride, 1)
        return _masked(valid, cells.reshape(-1, len(where)), fill)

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


def _padded(shape: tuple[int, ...], sweep: Sweep) -> Pass:
    inner, (stride, (terms,)) = shape[-1], sweep.tile(1)
    offsets, span = [offset for offset, _ in terms], (sweep.count - 1) * stride + 1
    before, after = -min(offsets), max(offsets) + span - sweep.size
    where = along_row(sweep.count, inner)

    def read(offset: int, array: jax.Array, fill: Value = None) -> jax.Array:
        rows, pads = array.reshape(-1, sweep.size * inner), (before * inner, after * inner, 0)
        # XLA merges the steps' equal copies into one.
        rows = materialize(lax.pad(rows, jnp.asarray(fill or 0, rows.dtype), [(0, 0, 0), pads]))
        cells = rows.reshape(len(rows), -1, inner)
        cells = lax.slice_in_dim(cells, before + offset, before + offset + span, stride, 1)
        return widen(cells).reshape(len(rows), -1)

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
) -> Iterator[tuple[list[jax.Array], np.ndarray]]:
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
    padded = [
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
        yield [array[tuple(index)] for array in padded], taps[..., None]
