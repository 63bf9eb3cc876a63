"""Hands pooling's geometry and reductions to the Pallas kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from megjax.core.algorithm import Algorithm, needs, on_gpu
from megjax.core.problem import Problem
from megjax.pooling import reductions, separable
from megjax.pooling.folding import folded, inner_size, outer_size
from megjax.pooling.geometry import Covers, Sweep, Windows
from megjax.pooling.options import area, overlap, windows_of
from megjax.pooling.xla import reduction_of

# Bounds on one thread's unrolled work, which keep it in registers and quick to compile.
_TILE_STEPS = 32
_TILE_POSITIONS = 9

# From so many windows over a cell, the reads that are saved repay a kernel for each axis.
_SEPARATED_OVERLAP = 16


def kernels(kind: type[reductions.Reduction]) -> list[Algorithm]:
    sums_fit = needs(
        lambda p: not reductions.overflows_int32(windows_of(p), p.operands[0].dtype),
        "the window is too large for 32-bit sums",
    )
    tiles = needs(lambda p: _tiles(windows_of(p)), "needs small, evenly spaced windows")
    tiled = [
        Algorithm(name, folded(functools.partial(_run, kind, rows, run)), (on_gpu, tiles))
        for name, rows, run in (
            ("pallas_tiled", 2, 16),
            ("pallas_tiled_1_row", 1, 16),
            ("pallas_tiled_4_rows", 4, 16),
            ("pallas_tiled_8_bytes", 2, 8),
        )
    ]
    looped = folded(functools.partial(_run, kind, None, 16))
    return [
        *tiled,
        # A k x k window takes 2 * k reads, for the price of one more array in memory.
        Algorithm(
            "pallas_separable",
            folded(functools.partial(_run_stages, kind)),
            (on_gpu, sums_fit, needs(lambda p: len(windows_of(p)) > 1, "needs two or more axes")),
            lambda p: overlap(windows_of(p)) >= _SEPARATED_OVERLAP,
            functools.partial(_between_stages, kind),
        ),
        Algorithm("pallas_looped", looped, (on_gpu, sums_fit), suits=_fills_the_gpu),
    ]


def _sweeps(problem: Problem) -> list[Sweep]:
    return [Covers(w) if problem.call.like else w for w in windows_of(problem)]


def _tiles(windows: Sequence[Windows]) -> bool:
    return (
        all(w.regular for w in windows)
        and area(windows) <= _TILE_STEPS
        and math.prod(w.stride for w in windows) <= _TILE_POSITIONS
    )


def _fills_the_gpu(problem: Problem) -> bool:
    """A thread walks its whole window alone. XLA shares a large one among threads."""
    if problem.call.like or not all(w.regular for w in windows_of(problem)):
        return True
    steps = area(windows_of(problem))
    scattered = inner_size(problem) == 1 and windows_of(problem)[-1].stride > 4
    return not scattered and problem.output.size >= 64 * steps


def _run(
    kind: type[reductions.Reduction],
    rows: int | None,
    run_bytes: int,
    problem: Problem,
    *operands: jax.Array,
) -> Any:
    dtypes = [result.dtype for result in problem.results]
    reduction = reduction_of(kind, problem)
    return _launch(rows, run_bytes, reduction, _sweeps(problem), operands, dtypes)


def _run_stages(kind: type[reductions.Reduction], problem: Problem, *arrays: jax.Array) -> Any:
    windows = windows_of(problem)
    for axis, reduction, sweeps, dtypes in separable.stages(reduction_of(kind, problem), problem):
        # Only along the swept axis do a tile's rows share their sources.
        rows = 2 if axis == len(windows) - 2 else 1
        tile = rows if _tiles([windows[axis]]) else None
        arrays = _launch(tile, 16, reduction, sweeps, arrays, dtypes)
    return arrays


def _between_stages(kind: type[reductions.Reduction], problem: Problem) -> int:
    *stages, _ = separable.stages(reduction_of(kind, problem), problem)
    planes = outer_size(problem) * inner_size(problem)
    return sum(
        planes * math.prod(sweep.count for sweep in stage.sweeps) * np.dtype(dtype).itemsize
        for stage in stages
        for dtype in stage.dtypes
    )


def _launch(rows: int | None, run_bytes: int, *arguments: Any) -> Any:
    """Without `rows`, there is no tile."""
    from pallas_kernels import pooling

    if rows is None:
        return pooling.looped(*arguments, run_bytes=run_bytes)
    return pooling.tiled(*arguments, rows=rows, run_bytes=run_bytes)
