"""Hands pooling's geometry and reductions to the Pallas kernels."""

import functools
import math
from typing import Any

import jax

from megjax.core.algorithm import Algorithm, needs, on_gpu
from megjax.core.problem import Problem
from megjax.pooling import reductions
from megjax.pooling.folding import folded, inner_size
from megjax.pooling.geometry import Covers, Sweep
from megjax.pooling.options import area, windows_of
from megjax.pooling.xla import reduction_of

# Bounds on one thread's unrolled work, which keep it in registers and quick to compile.
_TILE_STEPS = 32
_TILE_POSITIONS = 9


def kernels(kind: type[reductions.Reduction]) -> list[Algorithm]:
    sums_fit = needs(
        lambda p: not reductions.overflows_int32(windows_of(p), p.operands[0].dtype),
        "the window is too large for 32-bit sums",
    )
    tiles = needs(_tiles, "needs small, evenly spaced windows")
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
    return [*tiled, Algorithm("pallas_looped", looped, (on_gpu, sums_fit), suits=_fills_the_gpu)]


def _sweeps(problem: Problem) -> list[Sweep]:
    return [Covers(w) if problem.call.like else w for w in windows_of(problem)]


def _tiles(problem: Problem) -> bool:
    windows = windows_of(problem)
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
    from pallas_kernels import pooling

    dtypes = [result.dtype for result in problem.results]
    arguments = (reduction_of(kind, problem), _sweeps(problem), operands, dtypes)
    if rows is None:
        return pooling.looped(*arguments, run_bytes=run_bytes)
    return pooling.tiled(*arguments, rows=rows, run_bytes=run_bytes)
