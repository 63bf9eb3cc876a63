"""When each pooling algorithm is the fastest on x86. The thresholds are measured, with AVX2."""

import math

from megjax.core.cpu import (
    FRESH_PAGES_BYTES,
    LANES,
    TRANSPOSED_BYTES,
    VECTOR_RUN,
    has_scalar_tail,
    is_between_vectors,
    is_ragged,
    vector_of,
)
from megjax.core.problem import Problem
from megjax.core.scalars import is_half
from megjax.pooling.cpu import backward, overruns, passes, segments
from megjax.pooling.cpu.passes import swept_by
from megjax.pooling.folding import inner_size, outer_size
from megjax.pooling.options import overlap, windows_of

# Over all axes. With more, a maximum's gradient compiles slowly, and a scatter catches up.
_MAX_ROUTING_STEPS = 36

# Of windows in a row that fill no vector, nor a half or a quarter of one.
_SCALAR_COUNTS = (3, 5, 6, 7)


def _is_half(problem: Problem) -> bool:
    """Scalar code is then several times slower, and a transpose moves half as much."""
    return is_half(problem.primals[0].dtype)


def repays_storing(problem: Problem) -> bool:
    """Whether arithmetic that XLA fuses into the input would cost more than a pass of its own."""
    windows, inner = windows_of(problem), inner_size(problem)
    if problem.call.like:
        return _is_half(problem) or overlap(windows) > 4 or not windows[-1].regular
    # A search for offsets reads from memory. The first of several passes merges the channels' axis.
    if len(problem.results) > 1 or (inner > 1 and passes.bytes_between(problem)):
        return True
    is_short = inner == 1 and windows[-1].regular and 1 < windows[-1].count < VECTOR_RUN
    reads = math.prod(w.taps * w.count / w.size for w in windows)
    return reads > (1 if _is_half(problem) or is_short else 3)


def repays_patching(problem: Problem) -> bool:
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
    is_cached = passes.workspace(problem) <= TRANSPOSED_BYTES
    if is_cached and not is_padded and overlap(windows) > 4:
        return False
    is_large = last.stride > 1 and not is_cached
    return sweeps[-1].count >= 3 * LANES and (is_large or last.size != last.count * last.stride)


def _has_tiny_rows(problem: Problem) -> bool:
    """Whether 2 x 2 windows give rows of two vectors at most, which passes read slowly or twice."""
    windows = windows_of(problem)
    last, has_offsets = windows[-1], len(problem.results) > 1
    if inner_size(problem) > 1 or [w.taps for w in windows] != [2, 2]:
        return False
    if _is_half(problem):
        return last.count in (LANES // 2, LANES) and not has_offsets
    is_even = last.size == 2 * last.count
    if has_offsets:
        return is_even and last.count in _SCALAR_COUNTS
    return last.count <= VECTOR_RUN and (is_even or last.stride == 1 or not is_ragged(last.count))


def repays_climbing(problem: Problem, workspace: int) -> bool:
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


def segments_suit_spreading(problem: Problem) -> bool:
    """Windows that do not overlap are a plain broadcast, and even ones nearly so."""
    (last,) = windows_of(problem)
    return last.overlap > 1 and (not last.regular or segments.length_of(problem) > LANES)


def passes_beat_reducing(problem: Problem) -> bool:
    """XLA vectorizes a reduction of adjacent cells, and writes nothing on the way."""
    first, *others = passes.swept(windows_of(problem))
    is_adjacent = not others and inner_size(problem) == 1 and first.regular and not first.padded
    return not (is_adjacent and first.taps > (32 if problem.output.dtype.itemsize >= 4 else 128))


def _is_sparse(problem: Problem) -> bool:
    """Whether so few cells win that a scatter costs little more than writing the zeros."""
    least = 128 if windows_of(problem)[-1].regular else 32
    return (
        backward.scatters_in_place(problem)
        and problem.results[0].size >= least * problem.operands[0].size
    )


def passes_suit_max_backward(problem: Problem) -> bool:
    inner, windows = inner_size(problem), windows_of(problem)
    if _is_sparse(problem) or (is_between_vectors(inner) and windows[-1].stride > 1):
        return False
    is_plain_row = len(windows) == inner == overlap(windows) == 1 and windows[0].regular
    if is_plain_row and windows[0].stride in (LANES, 2 * LANES, 4 * LANES):
        # All lanes of a vector then read one window.
        return True
    is_faulting = overlap(windows) > 16 and passes.bytes_between(problem) > FRESH_PAGES_BYTES
    if is_faulting or sum(w.overlap for w in windows) > _MAX_ROUTING_STEPS:
        return False
    is_scalar = inner == 1 and is_ragged(windows[-1].size)
    return backward.is_vectorized(problem, inner) and not is_scalar


def tiles_suit_max_backward(problem: Problem) -> bool:
    inner, windows = inner_size(problem), windows_of(problem)
    if inner == 1:
        # LLVM does not interleave a vector's worth of cells a tile, and falls back on scalar code.
        stride = windows[-1].stride
        # Half precision that only moves, as its bits, beats transposing even in ragged rows.
        is_moved = _is_half(problem) and overlap(windows) == 1 and stride == 2
        is_vectorized = backward.joined_tiles(problem) or not is_ragged(windows[-1].size // stride)
        return stride < LANES and bool(is_vectorized or is_moved)
    return inner in (LANES // 2, LANES) or (overlap(windows) == 1 and inner >= VECTOR_RUN)


def stretching_suits_max_backward(problem: Problem) -> bool:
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


def repays_transposing(problem: Problem) -> bool:
    """Whether the copies stay in cache, and the rows are scalar code or are read very often."""
    windows, image = windows_of(problem), problem.primals[0]
    last, is_backward = windows[-1], bool(problem.call.like)
    is_narrow, is_uneven_row = image.dtype.itemsize < 4, len(windows) == 1 and not last.regular
    # Scalar code costs more where it does more than read.
    is_heavy = is_backward or len(problem.results) > 1
    most = TRANSPOSED_BYTES // (1 if is_uneven_row or (is_narrow and is_heavy) else 2)
    is_tiled = backward.windows_are_tiles(problem)
    is_tiled = is_tiled and not (is_narrow and last.count in _SCALAR_COUNTS)
    if not 2**16 <= image.nbytes <= most or is_tiled or passes.is_global(windows):
        return False
    if is_uneven_row:
        # Each cell is a scalar load, unless long windows are read in chunks.
        return is_backward or (is_heavy and not passes.stages(problem)[0][0])
    if last.size > (48 if last.regular else 24) or last.count > 32:
        return False
    if is_narrow and last.count < VECTOR_RUN:
        return is_heavy or overlap(windows) > 1
    if is_heavy and is_ragged(last.count):
        return overlap(windows) >= 4
    return overlap(windows) >= 49 and last.count % LANES != 0


def routing_repays_transposing(problem: Problem) -> bool:
    """In float32, it beats only a scatter of each cell's own small window."""
    windows = windows_of(problem)
    is_dense = (
        windows[-1].stride == 1 and all(w.regular for w in windows) and overlap(windows) <= 25
    )
    is_routable = sum(w.overlap for w in windows) <= _MAX_ROUTING_STEPS
    is_slow = (_is_half(problem) or is_dense) and is_routable and not _is_sparse(problem)
    return is_slow and repays_transposing(problem)
