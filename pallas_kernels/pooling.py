"""Pooling, forward and backward, on `(outer, *spatial, inner)` arrays.

Both directions gather: each result folds a few sources along every axis, so nothing is atomic.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.channels import Channels
from pallas_kernels.indexing import both, ravel, repeat, run_length, unravel, when
from pallas_kernels.simt import Buffer, Lanes

# Unrolled steps in one thread. Beyond this, registers spill and compiling is slow.
_MAX_STEPS = 256


class Sweep(Protocol):
    """Each of `count` positions reads up to `reach` of `size` sources along one axis."""

    @property
    def size(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def reach(self) -> int: ...
    @property
    def taps(self) -> int: ...
    def source(self, position: Any, step: Any, /) -> tuple[Any, Any, Any]: ...
    def tile(self, length: int) -> tuple[int, list[list[tuple[int, int]]]]: ...


class Reduction(Protocol):
    def load(self, inputs: Sequence[Lanes], position: Sequence[Any], valid: Any) -> Any: ...
    def start(self, position: Sequence[Any], lanes: int) -> Any: ...
    def step(self, state: Any, source: Any, tap: Any) -> Any: ...
    def finish(self, state: Any, position: Sequence[Any]) -> list[Lanes]: ...


def looped(
    reduction: Reduction,
    sweeps: Sequence[Sweep],
    inputs: Sequence[jax.Array],
    dtypes: Sequence[Any],
    *,
    run_bytes: int,
) -> list[jax.Array]:
    """Any window: a thread owns one position and a run of the inner axis, and loops."""
    outer, inner = inputs[0].shape[0], inputs[0].shape[-1]
    channels = Channels(inner, _width(inputs, dtypes, inner, run_bytes), last=True)
    sizes, counts = [s.size for s in sweeps], [s.count for s in sweeps]

    def pool_looped(thread: jax.Array, *buffers: Buffer) -> None:
        plane, position, group = channels.assign(thread, counts, channels.groups)

        def fold(cells: list[Any], tap: Any, valid: Any, state: Any) -> Any:
            if (axis := len(cells)) == len(sweeps):
                place = plane, math.prod(sizes), ravel(0, cells, sizes), group
                values = [channels.load(buffer, *place) for buffer in buffers[: len(inputs)]]
                return reduction.step(state, reduction.load(values, cells, valid), tap)

            def step(number: Any, state: Any) -> Any:
                cell, own_tap, exists = sweeps[axis].source(position[axis], number)
                return fold(
                    [*cells, cell], tap * sweeps[axis].taps + own_tap, both(valid, exists), state
                )

            return repeat(sweeps[axis].reach, step, state)

        state = fold([], 0, True, reduction.start(position, channels.lanes))
        for buffer, values in zip(
            buffers[len(inputs) :], reduction.finish(state, position), strict=True
        ):
            channels.store(
                buffer, values, plane, math.prod(counts), ravel(0, position, counts), group
            )

    outputs = [jax.ShapeDtypeStruct((outer, *counts, inner), dtype) for dtype in dtypes]
    return simt.launch(pool_looped, outer * math.prod(counts) * channels.groups, inputs, outputs)


def tiled(
    reduction: Reduction,
    sweeps: Sequence[Sweep],
    inputs: Sequence[jax.Array],
    dtypes: Sequence[Any],
    *,
    rows: int,
    run_bytes: int,
) -> list[jax.Array]:
    """Small, regular windows: a thread owns a tile of positions, and loads each source once.

    The tile is `rows` high and `run_bytes` wide: along the inner axis, or else the last swept one.
    """
    outer, inner = inputs[0].shape[0], inputs[0].shape[-1]
    counts = [sweep.count for sweep in sweeps]
    width = _width(inputs, dtypes, inner if inner > 1 else counts[-1], run_bytes)
    tiles, lanes = _choose_tiles(sweeps, rows, width, along_inner=inner > 1)
    lengths = [len(terms) for _, terms in tiles]
    grid = [-(-count // length) for count, length in zip(counts, lengths, strict=True)]

    def pool_tiled(thread: jax.Array, *buffers: Buffer) -> None:
        plane, *tile, group = unravel(thread, (*grid, inner // lanes))
        patch = _Patch(
            reduction,
            sweeps,
            tiles,
            buffers[: len(inputs)],
            plane,
            tile,
            inner,
            group * lanes,
            lanes,
        )
        origin = [index * length for index, length in zip(tile, lengths, strict=True)]
        # Along the last spatial axis, neighbours are stored together if nothing lies between them.
        run = run_length(_widest(dtypes), lengths[-1], counts[-1]) if inner == 1 else 1
        for corner in itertools.product(*map(range, lengths[:-1]), range(0, lengths[-1], run)):
            position = [first + step for first, step in zip(origin, corner, strict=True)]
            results = [
                patch.reduce((*corner[:-1], corner[-1] + k), [*position[:-1], position[-1] + k])
                for k in range(run)
            ]
            exists: Any = True
            for index, step, count, length in zip(position, corner, counts, lengths, strict=True):
                exists = both(exists, count % length == 0 or step < count % length or index < count)
            index = ravel(plane, position, counts) * inner + group * lanes
            when(exists, functools.partial(_store, buffers[len(inputs) :], index, results))

    outputs = [jax.ShapeDtypeStruct((outer, *counts, inner), dtype) for dtype in dtypes]
    return simt.launch(pool_tiled, outer * math.prod(grid) * (inner // lanes), inputs, outputs)


def _widest(dtypes: Sequence[Any]) -> Any:
    return max(map(jnp.dtype, dtypes), key=lambda dtype: dtype.itemsize)


def _width(inputs: Sequence[jax.Array], dtypes: Sequence[Any], length: int, run_bytes: int) -> int:
    """How many neighbours along an axis of some `length` one thread takes."""
    widest = _widest([*(array.dtype for array in inputs), *dtypes])
    return min(run_length(widest, length, limit=run_bytes), 8)


def _store(buffers: Sequence[Buffer], index: jax.Array, results: list[list[Lanes]]) -> None:
    for number, buffer in enumerate(buffers):
        buffer.store(index, [value for result in results for value in result[number]])


def _choose_tiles(
    sweeps: Sequence[Sweep], rows: int, width: int, along_inner: bool
) -> tuple[list[Any], int]:
    """Each axis's tile and the lanes, shrunk until the unrolled work is small enough."""
    while True:
        lengths = [*[1] * len(sweeps), rows, 1 if along_inner else width][-len(sweeps) :]
        tiles = [sweep.tile(length) for sweep, length in zip(sweeps, lengths, strict=True)]
        lanes = width if along_inner else 1
        steps = lanes * math.prod(sum(map(len, terms)) for _, terms in tiles)
        if steps <= _MAX_STEPS or rows == width == 1:
            return tiles, lanes
        rows, width = (rows // 2, width) if rows > 1 else (1, width // 2)


class _Patch:
    """The sources under one thread's tile, loaded when first needed."""

    def __init__(
        self,
        reduction: Reduction,
        sweeps: Sequence[Sweep],
        tiles: Sequence[Any],
        buffers: Sequence[Buffer],
        plane: jax.Array,
        tile: Sequence[jax.Array],
        inner: int,
        first_lane: jax.Array,
        lanes: int,
    ) -> None:
        self.reduction, self.sweeps, self.tiles, self.buffers = reduction, sweeps, tiles, buffers
        self.plane, self.tile, self.inner, self.first_lane, self.lanes = (
            plane,
            tile,
            inner,
            first_lane,
            lanes,
        )
        advance, terms = tiles[-1]
        self.columns = {offset for own in terms for offset, _ in own}
        self.run = run_length(buffers[0].dtype, advance, sweeps[-1].size) if inner == 1 else 1
        self.loaded: dict[tuple[int, ...], Any] = {}
        self._locate = functools.cache(self._locate_uncached)

    def reduce(self, step: Sequence[int], position: Sequence[jax.Array]) -> list[Lanes]:
        state = self.reduction.start(position, self.lanes)
        for term in itertools.product(
            *(terms[k] for (_, terms), k in zip(self.tiles, step, strict=True))
        ):
            offsets, taps = zip(*term, strict=True)
            if offsets not in self.loaded:
                self._load(offsets)
            tap = ravel(0, taps, [sweep.taps for sweep in self.sweeps])
            state = self.reduction.step(state, self.loaded[offsets], tap)
        return self.reduction.finish(state, position)

    def _load(self, offsets: tuple[int, ...]) -> None:
        start = offsets[-1] - offsets[-1] % self.run
        wanted = [column for column in range(start, start + self.run) if column in self.columns]
        start, run = (start, self.run) if len(wanted) > 1 else (offsets[-1], 1)
        located = [self._locate(axis, offset, 1) for axis, offset in enumerate(offsets[:-1])]
        cells, checks = zip(*located, self._locate(len(located), start, run), strict=True)
        valid = functools.reduce(both, checks)
        index = (
            ravel(self.plane, cells, [sweep.size for sweep in self.sweeps]) * self.inner
            + self.first_lane
        )
        runs = [buffer.load(index, run * self.lanes) for buffer in self.buffers]
        for column in wanted:
            k = column - start
            values = [lanes[k * self.lanes : (k + 1) * self.lanes] for lanes in runs]
            self.loaded[*offsets[:-1], column] = self.reduction.load(
                values, [*cells[:-1], cells[-1] + k], valid
            )

    def _locate_uncached(self, axis: int, offset: int, run: int) -> tuple[jax.Array, Any]:
        """An in-bounds cell, and whether it is the one asked for. A run is all in or all out."""
        sweep, (advance, terms) = self.sweeps[axis], self.tiles[axis]
        cell = self.tile[axis] * advance + offset
        farthest = (-(-sweep.count // len(terms)) - 1) * advance + offset
        clamped = jnp.maximum(cell, 0) if offset < 0 else cell
        clamped = jnp.minimum(clamped, sweep.size - run) if farthest >= sweep.size else clamped
        return clamped, clamped is cell or clamped == cell
