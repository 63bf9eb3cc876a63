"""Box pooling on x86: the algorithms, and when each is used.

Most work on channels-last rows, so that each read is one vector loop.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from megjax.core import cpu, cpu_loops
from megjax.core.algorithm import Algorithm, always, float_copies, needs, on_cpu
from megjax.core.problem import Problem
from megjax.roi import xla
from megjax.roi.bins import UNROLLED_SAMPLES, Bin
from megjax.roi.cpu import arrays, loops, maxima
from megjax.roi.options import Regions, extents_of

# Of a maximum's gradient, counted in what one more channel adds to a sample in a loop.
_SAMPLE_COST, _WINNER_COST = 64, 32


def _arrays_of_bins(problem: Problem) -> int:
    """Values, and where a maximum is trained, its choices."""
    is_trained = len(problem.results) > 1 or bool(problem.call.like)
    return 1 + (problem.options.mode == "max" and is_trained)


def _transposes(problem: Problem) -> int:
    copies = float_copies(of_input=1, of_output=_arrays_of_bins(problem))
    return 0 if problem.options.layout.channels_last else copies(problem)


def _pixels(problem: Problem) -> int:
    extents = extents_of(problem)
    return sum(math.prod(i) * p for i, p in zip(extents.images, extents.pixels, strict=True))


def _visits(problem: Problem) -> int:
    """Going by a box of a tenth of the image, where the samples depend on its size."""
    extents, regions = extents_of(problem), problem.options
    per_box = math.prod(regions.output_size)
    if regions.loops_on_data:
        per_box = max(per_box, min(extents.pixels) // 10) * (4 if regions.alignment else 1)
    else:
        per_box *= 4 * math.prod(regions.alignment.samples)
    return int(math.prod(extents.boxes) * per_box)


def _scalar_work(problem: Problem) -> int:
    """A maximum, or adding in place, costs twice a sum. Its place takes a second sweep."""
    if problem.options.mode == "max":
        return 2 * len(problem.results) * _visits(problem)
    return (2 if problem.call.like else 1) * _visits(problem)


def _visits_few_pixels(problem: Problem) -> bool:
    extents, pixels = extents_of(problem), _pixels(problem)
    is_large = pixels * extents.channels * extents.dtype.itemsize > cpu.FRESH_PAGES_BYTES
    gains_little = extents.channels < 3 * cpu.LANES and cpu.has_scalar_tail(extents.channels)
    can_gather = not problem.call.like and _has_few_samples(problem)
    limit = 3 if gains_little and not can_gather else 1 if is_large else 0.5
    return extents.channels > 1 and _scalar_work(problem) <= limit * pixels


def _repays_padding(problem: Problem) -> bool:
    """Planes are copied anyway, so padding them costs less."""
    copies = _pixels(problem) * (2 if problem.options.layout.channels_last else 0.5)
    # Half a vector helps only the search for a maximum's place.
    seeks_place = problem.options.mode == "max" and len(problem.results) > 1
    channels = extents_of(problem).channels
    is_wide = channels >= (2 if seeks_place else cpu.LANES // 2)
    return is_wide and cpu.has_scalar_tail(channels) and _scalar_work(problem) >= copies


def _padded_copies(problem: Problem) -> int:
    growth = loops.row_width("padded", problem) / extents_of(problem).channels
    return float_copies(of_input=growth, of_output=growth * _arrays_of_bins(problem) + 1)(problem)


def _has_few_samples(problem: Problem) -> bool:
    regions: Regions = problem.options
    samples = regions.alignment.samples if regions.alignment else (0,)
    return len(regions.scales) == 1 and all(0 < count <= UNROLLED_SAMPLES for count in samples)


def _repays_masking(problem: Problem) -> bool:
    """A loop takes each sample with all its channels, and a scatter only each channel's winner."""
    samples, channels = _visits(problem) // 4, extents_of(problem).channels
    return samples * (_SAMPLE_COST + channels) <= _WINNER_COST * problem.output.size


def _in_loops(
    run: Callable[..., Any], *between: Algorithm, suits: Callable[[Problem], bool] = always
) -> list[Algorithm]:
    """Each bin visits only its own samples, and nothing is written out between them."""
    channels_first = needs(
        lambda p: not p.options.layout.channels_last, "needs a channels-first layout"
    )
    return [
        # Strided reads are slow, but not as slow as transposing what no box looks at.
        Algorithm(
            "cpu_strided",
            functools.partial(run, "strided"),
            (on_cpu, cpu_loops.compiles_loops, channels_first),
            lambda p: suits(p) and _visits_few_pixels(p),
            float_copies(of_output=2),
        ),
        *between,
        # LLVM leaves a short row scalar unless it is whole vectors, which is several times slower.
        Algorithm(
            "cpu_padded",
            functools.partial(run, "padded"),
            (on_cpu, cpu_loops.compiles_loops),
            lambda p: suits(p) and _repays_padding(p),
            _padded_copies,
        ),
        Algorithm(
            "cpu_loops",
            functools.partial(run, "rows"),
            (on_cpu, cpu_loops.compiles_loops),
            suits,
            _transposes,
        ),
    ]


def _has_wide_bins(problem: Problem) -> bool:
    """Merging the lanes of each bin must be repaid. Going by a box of a third of the width."""
    extents, (_, columns) = extents_of(problem), problem.options.output_size
    return bool(extents.sizes[0][1] >= 4 * (extents.channels + 1) * columns)


def _in_runs(with_cell: bool) -> Algorithm:
    """Several pixels fill the vectors that a few channels would not."""
    fits = needs(
        lambda p: (
            extents_of(p).channels <= cpu.LANES // 2
            and extents_of(p).sizes[0][1] >= maxima.RUN
            and p.operands[0].size < 2**31
        ),
        f"needs up to {cpu.LANES // 2} channels, a width from {maxima.RUN}, and under 2**31 values",
    )
    run = functools.partial(loops.pool, functools.partial(maxima.by_runs, with_cell), "runs")
    rules = on_cpu, cpu_loops.compiles_loops, fits
    return Algorithm("cpu_runs", run, rules, _has_wide_bins, _transposes)


def pooling(reduce: Callable[..., Any], aligns: bool) -> list[Algorithm]:
    in_loops = functools.partial(loops.pool, reduce)
    if reduce is Bin.maximum_with_choice and not aligns:
        sweeps = functools.partial(xla.pool, maxima.by_pixels)
        return [
            *_in_loops(functools.partial(loops.pool, maxima.by_pixels), _in_runs(True)),
            # Where loops are not compiled, two vectorized sweeps still beat the general one.
            Algorithm(
                "cpu_two_sweeps", sweeps, (on_cpu,), workspace=float_copies(of_input=1, of_output=2)
            ),
        ]
    if reduce is Bin.maximum and not aligns:
        return _in_loops(in_loops, _in_runs(False))
    if not aligns:
        return _in_loops(in_loops)
    few_samples = needs(
        _has_few_samples,
        f"needs one level, and a fixed sampling ratio of at most {UNROLLED_SAMPLES}",
    )
    # On every core, and with no sums kept in memory.
    gather = functools.partial(arrays.pool, reduce)
    return _in_loops(
        in_loops, Algorithm("cpu_gather", gather, (on_cpu, few_samples), workspace=_transposes)
    )


def feature_gradients(of_maximum: bool, aligns: bool) -> list[Algorithm]:
    if not of_maximum:
        return _in_loops(loops.spread)
    if aligns:
        return _in_loops(loops.spread, suits=_repays_masking)
    return [
        Algorithm(
            "cpu_scatter", arrays.scatter_to_cells, (on_cpu,), workspace=float_copies(of_output=1)
        )
    ]


def box_gradients(of_maximum: bool) -> list[Algorithm]:
    return [] if of_maximum else _in_loops(loops.box_gradients)
