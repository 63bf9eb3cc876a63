"""Pooling on x86, as a few vectorized passes: the algorithms, and what each needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from megjax.core.algorithm import Algorithm, Rule, always, float_copies, needs, never, on_cpu
from megjax.core.cpu import FRESH_PAGES_BYTES, LANES, VECTOR_RUN, reshaped
from megjax.core.problem import Problem
from megjax.pooling.cpu import (
    backward,
    blocks,
    forward,
    heuristics,
    ladders,
    overruns,
    passes,
    segments,
)
from megjax.pooling.cpu.passes import MAX_REACH, swept_by
from megjax.pooling.cpu.slabs import in_slabs
from megjax.pooling.folding import folded, inner_size, outer_size, storing
from megjax.pooling.options import area, overlap, windows_of
from megjax.pooling.xla import sums_fit

# Of what lies between the passes over one slab, which then stays in cache.
_SLAB_BYTES = 2**22


def _folded(
    run: Callable[..., Any], stores: Callable[[Problem], bool] = heuristics.repays_storing
) -> Callable[..., list[jax.Array]]:
    """`folded`, without the copy that a result of one channel would otherwise cost."""

    def run_apart(*arguments: Any) -> list[jax.Array]:
        return [reshaped(a, a.shape) for a in jax.tree.leaves(run(*arguments))]

    return storing(folded(run_apart), stores)


def _slabs(between: Callable[[Problem], int], problem: Problem) -> int:
    """Copying the results costs less than the page faults of a large array between the passes."""
    size = between(problem)
    # The estimate includes a byte of offsets for each four.
    return size // _SLAB_BYTES if size > 1.25 * FRESH_PAGES_BYTES else 1


_SHORT_WINDOWS = needs(
    lambda p: all(last.reach <= MAX_REACH for _, last in passes.stages(p)),
    f"needs windows of at most {MAX_REACH} a side, or longer ones that overlap little",
)
_SCORABLE = needs(lambda p: area(windows_of(p)) <= 2**29, "needs windows of at most 2**29 cells")
_GLOBAL = needs(
    lambda p: passes.is_global(windows_of(p)) and area(windows_of(p)) <= 2**24,
    "needs one window over the whole input",
)
_SHORT_OVERLAP = needs(
    lambda p: all(w.overlap <= MAX_REACH for w in windows_of(p)),
    f"needs at most {MAX_REACH} windows over a cell along each axis",
)
_CLIMBABLE = needs(
    ladders.fit,
    "needs even windows with a side of 5 or more, below 2**22 cells, and not mostly padding",
)
_SMALL_TILES = needs(
    lambda p: backward.tiles_exactly(p) and overlap(windows_of(p)) <= 9,
    "needs a small stride above 1 that divides the input, and little overlap",
)
_IN_SEGMENTS = needs(
    lambda p: segments.length_of(p) > 0,
    f"needs one channels-first axis of adaptive windows {LANES} or more cells apart, and a multiple"
    f" of {LANES} values",
)
_STRIDED_LINES = needs(
    backward.can_stretch, "needs two or more axes, and a small stride above 1 on the last"
)


def _in_passes(run: Any, *requires: Any, **properties: Any) -> Algorithm:
    # XLA's reduce_window is not vectorized, and reads a k x k window k * k times rather than 2 * k.
    return Algorithm(
        "cpu_passes",
        _folded(in_slabs(run, partial(_slabs, passes.bytes_between))),
        (on_cpu, *requires),
        workspace=passes.workspace,
        **properties,
    )


def _overrunning(run: Any) -> Algorithm:
    # With padding, `cpu_passes` takes a pass for each axis or a copy. This writes only the result.
    fits = needs(
        lambda p: overruns.fits(swept_by(p)),
        "needs small, even windows within the input, and for a gradient a stride of 1",
    )
    return Algorithm(
        "cpu_overrunning",
        _folded(overruns.patched(run), stores=always),
        (on_cpu, fits),
        heuristics.repays_patching,
        _patching_workspace,
    )


def _patching_workspace(problem: Problem) -> int:
    """The two planes that are done again, their results, and what lies between their passes."""
    of_all = float_copies(of_input=1, of_output=1)(problem) + passes.workspace(problem)
    planes = outer_size(problem)
    joined = overruns.planes_joined(swept_by(problem), planes, inner_size(problem))
    return 2 * joined * of_all // max(planes, 2)


def _in_rungs(run: Any, *passes_require: Rule, is_sum: bool = False) -> Algorithm:
    # `cpu_passes` reads each tap of an axis, and compiles each read.
    workspace = partial(ladders.workspace, is_sum)
    return Algorithm(
        "cpu_ladder",
        _folded(in_slabs(run, partial(_slabs, workspace))),
        (on_cpu, _CLIMBABLE),
        lambda p: (
            any(rule(p) for rule in passes_require) or heuristics.repays_climbing(p, workspace(p))
        ),
        workspace,
    )


def _whole_planes(run: Any) -> Algorithm:
    # One loop over a plane is long enough to vectorize, where one over its rows may not be.
    return Algorithm("cpu_whole", _folded(run), (on_cpu, _GLOBAL))


def _transposed(
    run: Any, *requires: Any, suits: Callable[[Problem], bool] = heuristics.repays_transposing
) -> Algorithm:
    # Transposes that stay in cache cost less than rows that hold only a few vectors.
    planar = needs(
        lambda p: inner_size(p) == 1 and blocks.block_of(p) >= VECTOR_RUN,
        f"needs channels-first planes that make blocks of {VECTOR_RUN} to {blocks.MAX_BLOCK}",
    )
    return Algorithm(
        "cpu_transposed",
        _folded(blocks.transposed(run), stores=never),
        (on_cpu, planar, *requires),
        suits,
        float_copies(of_input=2, of_output=2),
    )


def _stretching_workspace(problem: Problem) -> int:
    return float_copies(of_output=1.5 + 1.25 * windows_of(problem)[-1].stride)(problem)


MAX = [
    _in_rungs(ladders.maximum, _SHORT_WINDOWS),
    _overrunning(forward.maximum),
    _transposed(forward.maximum, _SHORT_WINDOWS),
    _in_passes(forward.maximum, _SHORT_WINDOWS, suits=heuristics.passes_beat_reducing),
]
MAX_WITH_OFFSETS = [
    _in_rungs(ladders.maximum_with_offsets, _SHORT_WINDOWS),
    _overrunning(forward.maximum_with_offsets),
    _transposed(forward.maximum_with_offsets, _SHORT_WINDOWS, _SCORABLE),
    _in_passes(forward.maximum_with_offsets, _SHORT_WINDOWS, _SCORABLE),
]
AVERAGE = [
    _in_rungs(ladders.average, _SHORT_WINDOWS, sums_fit, is_sum=True),
    _overrunning(forward.average),
    _transposed(forward.average, _SHORT_WINDOWS, sums_fit),
    # One reduction, with nothing written between the axes.
    Algorithm(
        "cpu_whole",
        _folded(forward.global_average, stores=always),
        (
            on_cpu,
            _GLOBAL,
            needs(lambda p: p.output.dtype.itemsize >= 4, "needs float32 or float64"),
        ),
        suits=lambda p: area(windows_of(p)) > 32 and not 1 < inner_size(p) < LANES,
    ),
    _in_passes(forward.average, _SHORT_WINDOWS, sums_fit),
]
AVERAGE_BACKWARD = [
    _in_rungs(ladders.average_backward, _SHORT_OVERLAP, is_sum=True),
    _overrunning(backward.average),
    # Broadcasts two windows' shares along a segment, where a pass would gather cell by cell.
    Algorithm(
        "cpu_segments",
        _folded(segments.average_backward),
        (on_cpu, _IN_SEGMENTS),
        suits=heuristics.segments_suit_spreading,
        workspace=segments.workspace,
    ),
    _transposed(backward.average, _SHORT_OVERLAP),
    _whole_planes(backward.global_average),
    _in_passes(backward.average, _SHORT_OVERLAP),
]
MAX_BACKWARD = [
    _overrunning(backward.maximum),
    _transposed(backward.maximum, _SHORT_OVERLAP, suits=heuristics.routing_repays_transposing),
    _whole_planes(backward.global_maximum),
    _in_passes(backward.maximum, _SHORT_OVERLAP, suits=heuristics.passes_suit_max_backward),
    # With one channel a pass would gather scalars, whereas a broadcast is vectorized along rows.
    Algorithm(
        "cpu_tiled",
        _folded(backward.maximum_by_tiles),
        (on_cpu, _SMALL_TILES),
        suits=heuristics.tiles_suit_max_backward,
        workspace=float_copies(of_output=1.25),
    ),
    # The same where the stride does not divide the input, so that tiles would need cropping.
    Algorithm(
        "cpu_stretched",
        _folded(backward.maximum_by_stretching),
        (on_cpu, _SHORT_OVERLAP, _STRIDED_LINES),
        suits=heuristics.stretching_suits_max_backward,
        workspace=_stretching_workspace,
    ),
    # On one core, but it touches each cotangent once, whatever the window.
    Algorithm(
        "cpu_scatter",
        _folded(backward.maximum_by_scatter, stores=never),
        (on_cpu,),
        workspace=float_copies(of_output=1),
    ),
]
