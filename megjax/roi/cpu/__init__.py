"""Box pooling on x86: the algorithms, and when each is used.

Most work on channels-last rows, so that each read is one vector loop.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from megjax.core import cpu, cpu_loops
from megjax.core.algorithm import Algorithm, float_copies, needs, on_cpu
from megjax.core.problem import Problem
from megjax.roi import xla
from megjax.roi.bins import UNROLLED_SAMPLES, Bin
from megjax.roi.cpu import arrays, loops
from megjax.roi.options import Regions, extents_of


def _transposes(problem: Problem) -> int:
    copies = float_copies(of_input=1, of_output=len(problem.results))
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


def _visits_few_pixels(problem: Problem) -> bool:
    extents, pixels = extents_of(problem), _pixels(problem)
    is_large = pixels * extents.channels * extents.dtype.itemsize > cpu.FRESH_PAGES_BYTES
    return (2 if is_large else 8) * _visits(problem) <= pixels


def _repays_padding(problem: Problem) -> bool:
    channels = extents_of(problem).channels
    # Half a vector does for reading, but LLVM would not inline the code that adds to one.
    fewest = cpu.LANES // 2 + (not problem.call.like)
    is_ragged = fewest <= channels < 6 * cpu.LANES and channels % cpu.LANES != 0
    return is_ragged and _visits(problem) >= _pixels(problem)


def _padded_copies(problem: Problem) -> int:
    growth = loops.row_width("padded", problem) / extents_of(problem).channels
    return float_copies(of_input=growth, of_output=growth * len(problem.results) + 1)(problem)


def _has_few_samples(problem: Problem) -> bool:
    regions: Regions = problem.options
    samples = regions.alignment.samples if regions.alignment else (0,)
    return len(regions.scales) == 1 and all(0 < count <= UNROLLED_SAMPLES for count in samples)


def _in_loops(run: Callable[..., Any], *between: Algorithm) -> list[Algorithm]:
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
            _visits_few_pixels,
            float_copies(of_output=2),
        ),
        *between,
        # LLVM leaves a short row scalar unless it is whole vectors, which is several times slower.
        Algorithm(
            "cpu_padded",
            functools.partial(run, "padded"),
            (on_cpu, cpu_loops.compiles_loops),
            _repays_padding,
            _padded_copies,
        ),
        Algorithm(
            "cpu_loops",
            functools.partial(run, "rows"),
            (on_cpu, cpu_loops.compiles_loops),
            workspace=_transposes,
        ),
    ]


def pooling(reduce: Callable[..., Any], aligns: bool) -> list[Algorithm]:
    if reduce is not Bin.maximum_with_choice:
        few_samples = needs(
            _has_few_samples,
            f"needs one level, and a fixed sampling ratio of at most {UNROLLED_SAMPLES}",
        )
        # On every core, and with no sums kept in memory.
        gather = functools.partial(arrays.pool, reduce)
        gathers = [Algorithm("cpu_gather", gather, (on_cpu, few_samples), workspace=_transposes)]
        return _in_loops(functools.partial(loops.pool, reduce), *gathers * aligns)
    if aligns:
        return _in_loops(functools.partial(loops.pool, reduce))
    sweeps = functools.partial(xla.pool, loops.maximum_then_cell)
    return [
        *_in_loops(functools.partial(loops.pool, loops.maximum_then_cell)),
        # Where loops are not compiled, two vectorized sweeps still beat the general one.
        Algorithm(
            "cpu_two_sweeps", sweeps, (on_cpu,), workspace=float_copies(of_input=1, of_output=2)
        ),
    ]


def feature_gradients(of_maximum: bool, aligns: bool) -> list[Algorithm]:
    if not of_maximum:
        return _in_loops(loops.spread)
    if aligns:
        return []
    return [
        Algorithm(
            "cpu_scatter", arrays.scatter_to_cells, (on_cpu,), workspace=float_copies(of_output=1)
        )
    ]
