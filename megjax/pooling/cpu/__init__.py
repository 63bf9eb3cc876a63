"""Pooling on x86, as a few vectorized passes: the algorithms, and when each is used."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from megjax.core.algorithm import Algorithm, Rule, float_copies, needs, on_cpu
from megjax.core.cpu import (
    FRESH_PAGES_BYTES,
    LANES,
    TRANSPOSED_BYTES,
    VECTOR_RUN,
    has_scalar_tail,
    is_between_vectors,
    is_ragged,
    reshaped,
    vector_of,
)
from megjax.core.problem import Problem
from megjax.core.scalars import is_half
from megjax.pooling.cpu import (
    backward,
    blocks,
    chunks,
    forward,
    ladders,
    overruns,
    passes,
    segments,
)
from megjax.pooling.cpu.passes import MAX_REACH, swept_by
from megjax.pooling.cpu.slabs import in_slabs
from megjax.pooling.folding import folded, inner_size, outer_size
from megjax.pooling.geometry import windows_behind
from megjax.pooling.options import area, offset_dtype, overlap, windows_of
from megjax.pooling.xla import sums_fit

# Over all axes. With more, a maximum's gradient compiles slowly, and a scatter catches up.
_MAX_ROUTING_STEPS = 36

# Of what lies between the passes over one slab, which then stays in cache.
_SLAB_BYTES = 2**22


def _folded(run: Callable[..., Any]) -> Callable[..., list[jax.Array]]:
    """`folded`, without the copy that a result of one channel would otherwise cost."""
    return folded(
        lambda *arguments: [reshaped(a, a.shape) for a in jax.tree.leaves(run(*arguments))]
    )


def _is_global(problem: Problem) -> bool:
    return passes.is_global(windows_of(problem))


def _stages(problem: Problem) -> list[tuple[list[chunks.Chunks], Any]]:
    return chunks.cut_all(passes.swept(windows_of(problem)), inner_size(problem))


def _is_one_pass(problem: Problem) -> bool:
    return passes.is_one_pass(swept_by(problem), inner_size(problem), problem.output.dtype)


def _passes_workspace(problem: Problem) -> int:
    """What lies between two passes: the input, after the first."""
    windows, image = windows_of(problem), problem.primals[0]
    if _is_one_pass(problem):
        # The threshold that the offsets are found by.
        return float_copies(of_output=len(problem.results) - 1)(problem)
    sweeps, inner = swept_by(problem), inner_size(problem)
    shortening, last = chunks.cut_all(sweeps, inner)[0]
    first: Any = shortening[0] if shortening else windows_behind(last)
    kept = max(image.size * first.count // first.size, problem.output.size)
    is_wide = passes.is_wide(sweeps, inner, image.dtype)
    if len(sweeps) == 1 and not shortening and first.padded and not is_wide:
        # A padded copy.
        kept = image.size
    return int(kept * (max(image.dtype.itemsize, 4) + offset_dtype(windows).itemsize))


def _between_passes(problem: Problem) -> int:
    return 0 if _is_one_pass(problem) else _passes_workspace(problem)


def _slabs(between: Callable[[Problem], int], problem: Problem) -> int:
    """Copying the results costs less than the page faults of a large array between the passes."""
    size = between(problem)
    # The estimate includes a byte of offsets for each four.
    return size // _SLAB_BYTES if size > 1.25 * FRESH_PAGES_BYTES else 1


_SHORT_WINDOWS = needs(
    lambda p: all(last.reach <= MAX_REACH for _, last in _stages(p)),
    f"needs windows of at most {MAX_REACH} a side, or longer ones that overlap little",
)
_SCORABLE = needs(lambda p: area(windows_of(p)) <= 2**29, "needs windows of at most 2**29 cells")
_GLOBAL = needs(
    lambda p: _is_global(p) and area(windows_of(p)) <= 2**24,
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
        _folded(in_slabs(run, partial(_slabs, _between_passes))),
        (on_cpu, *requires),
        workspace=_passes_workspace,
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
        _folded(overruns.patched(run)),
        (on_cpu, fits),
        _repays_patching,
        _patching_workspace,
    )


def _patching_workspace(problem: Problem) -> int:
    """The two planes that are done again, their results, and what lies between their passes."""
    of_all = float_copies(of_input=1, of_output=1)(problem) + _passes_workspace(problem)
    planes = outer_size(problem)
    joined = overruns.planes_joined(swept_by(problem), planes, inner_size(problem))
    return 2 * joined * of_all // max(planes, 2)


def _repays_patching(problem: Problem) -> bool:
    """Whether passes would copy the input, have short rows, or write a large array between them."""
    sweeps, windows, inner = swept_by(problem), windows_of(problem), inner_size(problem)
    image, last, planes = problem.primals[0], windows[-1], outer_size(problem)
    is_padded = any(w.padded for w in windows)
    if planes < overruns.MIN_PLANES or image.size < 2**17 or image.dtype.itemsize == 1:
        return False
    if not (is_padded or problem.call.like):
        return _has_tiny_rows(problem)
    if len(windows) == 1 and last.stride == 1:
        return inner <= LANES or has_scalar_tail(inner)
    if len(windows) == 1:
        # LLVM peels padding off the start of a long row, except in a search for float32 offsets.
        searches = len(problem.results) > 1 and not _is_half(problem)
        return inner == 1 and (last.overhang > 0 or last.count < VECTOR_RUN or searches)
    if inner > 1:
        return False
    if overruns.joins_plane(sweeps, inner):
        # In half precision, each of an average's extra reads is also a conversion.
        return not _is_half(problem) or image.size <= 2**10 * planes
    if last.stride > 1 and last.overlap > 1 and _is_half(problem):
        return False
    is_cached = _passes_workspace(problem) <= TRANSPOSED_BYTES
    if is_cached and not is_padded and overlap(windows) > 4:
        return False
    is_large = last.stride > 1 and not is_cached
    return sweeps[-1].count >= 3 * LANES and (is_large or last.size != last.count * last.stride)


def _has_tiny_rows(problem: Problem) -> bool:
    """Whether 2 x 2 windows give rows of up to two vectors, which slices read slowly."""
    windows = windows_of(problem)
    last, longest = windows[-1], LANES if _is_half(problem) else VECTOR_RUN
    is_plain = inner_size(problem) == len(problem.results) == 1
    is_whole = vector_of(last.count) is not None or (last.stride == 1 and not _is_half(problem))
    return is_plain and [w.taps for w in windows] == [2, 2] and is_whole and last.count <= longest


def _in_rungs(run: Any, *passes_require: Rule, is_sum: bool = False) -> Algorithm:
    # `cpu_passes` reads each tap of an axis, and compiles each read.
    workspace = partial(ladders.workspace, is_sum)
    return Algorithm(
        "cpu_ladder",
        _folded(in_slabs(run, partial(_slabs, workspace))),
        (on_cpu, _CLIMBABLE),
        lambda p: any(rule(p) for rule in passes_require) or _repays_climbing(p, workspace(p)),
        workspace,
    )


def _repays_climbing(problem: Problem, workspace: int) -> bool:
    """A ladder works out every window, as if the stride were 1, and copies the padding."""
    windows, inner = windows_of(problem), inner_size(problem)
    longest, is_long = max(windows, key=lambda w: w.overlap), max(w.taps for w in windows) > 24
    if problem.call.like and longest.stride > 1:
        return longest.overlap > 16
    # The chunks of such a window are read value by value.
    if is_long and len(windows) == 1 and longest.padded and inner < VECTOR_RUN:
        return True
    is_roomy = workspace <= 2 * sum(spec.nbytes for spec in problem.arrays)
    has_long_rows = windows[-1].size * inner >= 3 * LANES
    is_costly = longest.padded and (len(windows) > 1 or len(problem.results) > 1)
    is_worth = is_long or (is_roomy and has_long_rows and (longest.taps > 16 or is_costly))
    return longest.overlap > 12 and is_worth


def _whole_planes(run: Any) -> Algorithm:
    # One loop over a plane is long enough to vectorize, where one over its rows may not be.
    return Algorithm("cpu_whole", _folded(run), (on_cpu, _GLOBAL))


def _has_small_planes(problem: Problem) -> bool:
    *others, last = windows_of(problem)
    widest = VECTOR_RUN - 1 if len(others) > 1 else 48 if last.regular else 24
    return last.size <= widest and last.count <= 32


def _has_uneven_row(problem: Problem) -> bool:
    """Along such a row, each cell is a scalar load."""
    *others, last = windows_of(problem)
    return not others and not last.regular


def _most_transposed(problem: Problem) -> int:
    """In bytes. The better its own rows are vectorized, the less a problem can spend on copies."""
    last, is_narrow = windows_of(problem)[-1], problem.primals[0].dtype.itemsize < 4
    long_row = VECTOR_RUN * (1 + is_narrow)
    if last.regular and last.count >= long_row:
        is_dense = last.overlap > LANES
        return 0 if last.count % LANES == 0 else TRANSPOSED_BYTES // (2 if is_dense else 4)
    return TRANSPOSED_BYTES if is_narrow or _has_uneven_row(problem) else TRANSPOSED_BYTES // 2


def _transposed(run: Any, *requires: Any, suits: Callable[[Problem], bool]) -> Algorithm:
    """Transposes that stay in cache cost less than rows that hold only a few vectors."""

    def is_cached(problem: Problem) -> bool:
        return 2**17 <= problem.primals[0].nbytes <= _most_transposed(problem)

    planar = needs(
        lambda p: inner_size(p) == 1 and blocks.block_of(p) >= VECTOR_RUN,
        f"needs channels-first planes that make blocks of {VECTOR_RUN} to {blocks.MAX_BLOCK}",
    )
    return Algorithm(
        "cpu_transposed",
        _folded(blocks.transposed(run)),
        (on_cpu, planar, *requires),
        lambda problem: is_cached(problem) and not _is_global(problem) and suits(problem),
        float_copies(of_input=2, of_output=2),
    )


def _is_half(problem: Problem) -> bool:
    """Scalar code is then several times slower, and a transpose moves half as much."""
    return is_half(problem.primals[0].dtype)


def _rereads_much(least: int, problem: Problem) -> bool:
    """Whether enough windows overlap to repay transposes, where a read takes little arithmetic."""
    windows = windows_of(problem)
    if _is_half(problem) and windows[-1].count < VECTOR_RUN:
        least = 2
    elif windows[-1].size <= LANES:
        least = 9
    return _has_small_planes(problem) and overlap(windows) >= least


def _offsets_repay_transposing(problem: Problem) -> bool:
    """Long windows are read in chunks, which are vectorized along the row."""
    windows = windows_of(problem)
    is_slow = _is_half(problem) or windows[-1].count < VECTOR_RUN or overlap(windows) >= 25
    return (is_slow and _has_small_planes(problem)) or (
        _has_uneven_row(problem) and not _stages(problem)[0][0]
    )


def _sums_suit_rows(problem: Problem) -> bool:
    """In a volume, the pass along the rows is too small a part of overlapping sums to matter."""
    windows = windows_of(problem)
    return len(windows) == 3 and windows[-1].size > LANES and overlap(windows) > 1


def _summing_repays_transposing(problem: Problem) -> bool:
    return _rereads_much(25, problem) and not _sums_suit_rows(problem)


def _spreading_repays_transposing(problem: Problem) -> bool:
    is_short = windows_of(problem)[-1].size < VECTOR_RUN * (1 + _is_half(problem))
    is_small = is_short and _has_small_planes(problem) and not _sums_suit_rows(problem)
    return is_small or _summing_repays_transposing(problem) or _has_uneven_row(problem)


def _segments_suit_spreading(problem: Problem) -> bool:
    """Windows that do not overlap are a plain broadcast, and even ones nearly so."""
    (last,) = windows_of(problem)
    return last.overlap > 1 and (not last.regular or segments.length_of(problem) > LANES)


def _passes_beat_reducing(problem: Problem) -> bool:
    """XLA vectorizes a reduction of adjacent cells, and writes nothing on the way."""
    first, *others = passes.swept(windows_of(problem))
    is_adjacent = not others and inner_size(problem) == 1 and first.regular and not first.padded
    return not (is_adjacent and first.taps > (32 if problem.output.dtype.itemsize >= 4 else 128))


def _routing_repays_transposing(problem: Problem) -> bool:
    """Along short rows, the other algorithms are scalar code or a scatter."""
    windows = windows_of(problem)
    last = windows[-1]
    if _is_half(problem):
        is_slow = last.size <= 36 or last.count < VECTOR_RUN
    else:
        is_light = len(windows) < 3 and all(w.regular for w in windows) and overlap(windows) <= 25
        is_slow = is_light and last.stride <= 3 and last.count < VECTOR_RUN and last.size < 32
    return is_slow and _has_small_planes(problem) and not _is_sparse(problem)


def _is_sparse(problem: Problem) -> bool:
    """Whether so few cells win that a scatter costs little more than writing the zeros."""
    least = 128 if windows_of(problem)[-1].regular else 32
    return (
        backward.scatters_in_place(problem)
        and problem.results[0].size >= least * problem.operands[0].size
    )


def _passes_suit_max_backward(problem: Problem) -> bool:
    inner, windows = inner_size(problem), windows_of(problem)
    if _is_sparse(problem) or (is_between_vectors(inner) and windows[-1].stride > 1):
        return False
    is_faulting = overlap(windows) > 16 and _between_passes(problem) > FRESH_PAGES_BYTES
    if is_faulting or sum(w.overlap for w in windows) > _MAX_ROUTING_STEPS:
        return False
    is_scalar = inner == 1 and is_ragged(windows[-1].size)
    return backward.is_vectorized(problem, inner) and not is_scalar


def _tiles_suit_max_backward(problem: Problem) -> bool:
    inner, windows = inner_size(problem), windows_of(problem)
    if inner == 1:
        # LLVM does not interleave a vector's worth of cells a tile, and falls back on scalar code.
        stride = windows[-1].stride
        is_moved = _is_half(problem) and overlap(windows) == 1 and stride == 2
        is_vectorized = backward.joined_tiles(problem) or not is_ragged(windows[-1].size // stride)
        return stride < LANES and bool(is_vectorized or is_moved)
    return inner in (LANES // 2, LANES) or (overlap(windows) == 1 and inner >= VECTOR_RUN)


def _stretching_suits_max_backward(problem: Problem) -> bool:
    """A scatter is faster on short lines, and under much overlap while it stays in cache."""
    windows = windows_of(problem)
    is_cheap = overlap(windows) <= 4 or problem.results[0].size >= 2**21
    has_long_lines = inner_size(problem) == 1 and len(windows) == 2 and windows[-1].size >= 96
    if not backward.scatters_in_place(problem):
        inner = inner_size(problem)
        is_vectorized = inner == 1 or inner >= VECTOR_RUN or vector_of(inner) is not None
        return is_cheap and is_vectorized and windows[-1].size * inner >= 40
    longest_stride = 3 if problem.output.dtype.itemsize >= 4 else LANES
    return has_long_lines and is_cheap and windows[-1].stride <= longest_stride


def _stretching_workspace(problem: Problem) -> int:
    return float_copies(of_output=1.5 + 1.25 * windows_of(problem)[-1].stride)(problem)


MAX = [
    _in_rungs(ladders.maximum, _SHORT_WINDOWS),
    _overrunning(forward.maximum),
    _transposed(forward.maximum, _SHORT_WINDOWS, suits=partial(_rereads_much, 49)),
    _in_passes(forward.maximum, _SHORT_WINDOWS, suits=_passes_beat_reducing),
]
MAX_WITH_OFFSETS = [
    _in_rungs(ladders.maximum_with_offsets, _SHORT_WINDOWS),
    _overrunning(forward.maximum_with_offsets),
    _transposed(
        forward.maximum_with_offsets,
        _SHORT_WINDOWS,
        _SCORABLE,
        suits=_offsets_repay_transposing,
    ),
    _in_passes(forward.maximum_with_offsets, _SHORT_WINDOWS, _SCORABLE),
]
AVERAGE = [
    _in_rungs(ladders.average, _SHORT_WINDOWS, sums_fit, is_sum=True),
    _overrunning(forward.average),
    _transposed(forward.average, _SHORT_WINDOWS, sums_fit, suits=_summing_repays_transposing),
    # One reduction, with nothing written between the axes.
    Algorithm(
        "cpu_whole",
        _folded(forward.global_average),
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
        suits=_segments_suit_spreading,
        workspace=segments.workspace,
    ),
    _transposed(backward.average, _SHORT_OVERLAP, suits=_spreading_repays_transposing),
    _whole_planes(backward.global_average),
    _in_passes(backward.average, _SHORT_OVERLAP),
]
MAX_BACKWARD = [
    _overrunning(backward.maximum),
    _transposed(backward.maximum, _SHORT_OVERLAP, suits=_routing_repays_transposing),
    _whole_planes(backward.global_maximum),
    _in_passes(backward.maximum, _SHORT_OVERLAP, suits=_passes_suit_max_backward),
    # With one channel a pass would gather scalars, whereas a broadcast is vectorized along rows.
    Algorithm(
        "cpu_tiled",
        _folded(backward.maximum_by_tiles),
        (on_cpu, _SMALL_TILES),
        suits=_tiles_suit_max_backward,
        workspace=float_copies(of_output=1.25),
    ),
    # The same where the stride does not divide the input, so that tiles would need cropping.
    Algorithm(
        "cpu_stretched",
        _folded(backward.maximum_by_stretching),
        (on_cpu, _SHORT_OVERLAP, _STRIDED_LINES),
        suits=_stretching_suits_max_backward,
        workspace=_stretching_workspace,
    ),
    # On one core, but it touches each cotangent once, whatever the window.
    Algorithm(
        "cpu_scatter",
        _folded(backward.maximum_by_scatter),
        (on_cpu,),
        workspace=float_copies(of_output=1),
    ),
]
