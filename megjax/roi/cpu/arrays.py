"""Algorithms that take all bins at once."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from megjax.core import cpu
from megjax.core.problem import Problem
from megjax.core.scalars import Lanes, Value, select
from megjax.core.stencil import Tap
from megjax.core.tables import positions
from megjax.roi import flat
from megjax.roi.bins import Bin, own_loop
from megjax.roi.options import extents_of
from megjax.roi.spans import Samples

# About how many indices are worked out together, and then stay in cache.
_RUN = 2**15


class _Tabulated(Samples):
    """Works out the taps of all samples at once, in vectorized passes."""

    @functools.cached_property
    def _table(self) -> Any:
        samples = jnp.arange(self.count).reshape(-1, *[1] * self.start.ndim)
        taps = super().taps(samples, self.valid)
        cells = jnp.stack([tap.cell for tap in taps])
        return cpu.materialize((cells, jnp.stack([select(t.inside, t.weight, 0) for t in taps])))

    def taps(self, sample: Value, exists: Value) -> list[Tap]:
        cells, weights = self._table
        return [Tap(cells[tap, sample], weights[tap, sample]) for tap in range(len(cells))]


def _all_bins(problem: Problem, rois: jax.Array, index: Sequence[jax.Array]) -> Bin:
    """The boxes run along a new axis, in front of those of `index`."""
    boxes, first = jax.tree.map(
        lambda array: array.T.reshape(*array.T.shape, *[1] * index[0].ndim),
        (flat.fold_boxes(problem, rois), flat.first_images(problem)),
    )
    return flat.bin_of(problem, list(boxes), index, first)


def pool(
    reduce: Callable[..., list[Lanes]], problem: Problem, feature: jax.Array, rois: jax.Array
) -> list[jax.Array]:
    """One fusion, which sums whole rows."""
    extents, layout = extents_of(problem), problem.options.layout
    table = cpu.as_rows(cpu.stored(feature, layout) if layout.channels_last else feature, layout)
    own = _all_bins(problem, rois, positions(problem.options.output_size))
    rows, columns = (_Tabulated(**vars(span)) for span in (own.rows, own.columns))

    def read(offset: jax.Array) -> Lanes:
        return [cpu.take(table, (own.image * own.pixels + offset)[..., 0]).astype(extents.wide)]

    lanes = reduce(
        replace(own, rows=rows, columns=columns), read, own_loop, [jnp.zeros((), extents.wide)]
    )
    results = [cpu.keep_rolled(result) for (result,) in lanes]
    results = cpu.together(results) if len(results) > 1 else results
    return [
        cpu.from_rows(rows, like, layout)
        for rows, like in zip(results, problem.results, strict=True)
    ]


def scatter_to_cells(
    problem: Problem, cotangent: jax.Array, rois: jax.Array, choice: jax.Array
) -> jax.Array:
    """`roi_pool`'s choice is a cell, so a scalar scatter serves either layout."""
    extents, last = extents_of(problem), problem.options.layout.channels_last
    bins = _all_bins(problem, rois, [jnp.zeros((1, 1), jnp.int32)] * 2)
    per_box = [bins.image, *(flat.fold_per_box(problem, array) for array in (cotangent, choice))]

    def updates(cut: Callable[..., jax.Array], is_new: jax.Array) -> tuple[jax.Array, jax.Array]:
        image, values, cell = map(cut, per_box)
        channel = jnp.arange(extents.channels, dtype=jnp.int32)
        if last:
            # One long loop for each box, since a few channels would not be vectorized.
            channel = cpu.materialize(jnp.tile(channel, cell.shape[1]))
            values, cell = (array.reshape(len(array), 1, -1) for array in (values, cell))
            index = (image * bins.pixels + cell) * extents.channels + channel
        else:
            # Neighbouring bins often choose one cell, and adding to it twice in a row stalls.
            values, cell = map(cpu.swap_last_axes, (values, cell))
            index = (image * extents.channels + channel) * bins.pixels + cell
        counts = (cell >= 0) & is_new[:, None, None]
        return jnp.where(counts, index, -1), values.astype(extents.wide)

    zeros = cpu.zeros([problem.results[0].size], extents.wide)
    runs = math.ceil(problem.output.size / _RUN)
    sums = cpu.scatter_in_runs(zeros, len(bins.image), runs, updates)
    return sums.reshape(problem.results[0].shape)
