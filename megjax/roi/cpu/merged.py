"""A box's rows and columns of bins as lists of cells, each with the sum of its weights.

An average is linear and separable, and neighbouring samples share cells. So a bin of n x n samples
reads about (n + 1)**2 cells, not 4 * n**2, and all bins of a row or a column share one list.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu, cpu_loops
from megjax.core.problem import Problem
from megjax.core.scalars import Value, select
from megjax.core.stencil import Tap
from megjax.roi.bins import Bin, rolled_loop
from megjax.roi.options import extents_of
from megjax.roi.spans import Samples


class Lists(NamedTuple):
    """One list for each row of bins and then one for each column, end to end."""

    cells: jax.Array
    weights: jax.Array
    starts: jax.Array

    @classmethod
    def empty(cls, problem: Problem) -> Self:
        room, lists = _room(problem), sum(problem.options.output_size)
        weights = jnp.zeros(room, extents_of(problem).wide)
        return cls(jnp.zeros(room, jnp.int32), weights, jnp.zeros(lists + 1, jnp.int32))

    def refilled(self, bin_at: Callable[[Sequence[jax.Array]], Bin], rows: int) -> Self:
        """One loop serves both axes, which halves what there is to compile."""

        def refill(number: jax.Array, lists: Self) -> Self:
            own = bin_at((number, number - rows))
            return lists._with(number, _either(number < rows, own.rows, own.columns))

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(self.starts) - 1), refill, self)

    def _with(self, number: jax.Array, span: Samples) -> Self:
        """The last two entries stay open, since the next sample may add to them."""

        def add_sample(sample: Value, state: Any) -> Any:
            cells, weights, place, previous, (lower, upper) = state
            first, second = span.taps(sample, span.valid)
            low, high = (select(tap.inside, tap.weight, 0) for tap in (first, second))
            is_edge = first.cell == second.cell
            low, high = jnp.where(is_edge, low + high, low), jnp.where(is_edge, 0, high)
            # A step backwards starts a new pair too.
            moved = jnp.minimum((first.cell - previous).astype(jnp.uint32), 2).astype(jnp.int32)
            low += jnp.where(moved == 0, lower, jnp.where(moved == 1, upper, 0))
            high += jnp.where(moved == 0, upper, 0)
            place += moved
            cells = _write_pair(cells, place, first.cell, second.cell)
            return cells, _write_pair(weights, place, low, high), place, first.cell, (low, high)

        zero, start = jnp.zeros((), self.weights.dtype), cpu_loops.read(self.starts, number)
        state = self.cells, self.weights, start - 2, jnp.int32(-2), (zero, zero)
        cells, weights, place, *_ = rolled_loop(span, add_sample, state)
        return type(self)(cells, weights, cpu_loops.write(self.starts, place + 2, number + 1))

    def in_place_of(self, own: Bin, index: Sequence[jax.Array], rows: int) -> Bin:
        """The bin at `index`, from any bin of the box."""
        spans: list[Any] = []
        for span, number in (own.rows, index[0]), (own.columns, rows + index[1]):
            start, stop = (cpu_loops.read(self.starts, n) for n in (number, number + 1))
            spans.append(_Listed(self, start, stop - start, span.size, span.divisor(own.wide)))
        return replace(own, rows=spans[0], columns=spans[1])


@dataclass(frozen=True)
class _Listed:
    """A span whose samples are the cells of one list."""

    lists: Lists
    start: jax.Array
    count: jax.Array
    size: Value
    total: jax.Array

    def divisor(self, _: Any) -> jax.Array:
        return self.total

    def has(self, _: Value) -> bool:
        return True

    def taps(self, sample: Value, _: Value) -> list[Tap]:
        cells, weights, _ = self.lists
        return [Tap(*(cpu_loops.read(array, self.start + sample) for array in (cells, weights)))]


def _room(problem: Problem) -> int:
    """A step to another cell adds up to two entries. Bins tile their axis, but for rounding."""
    regions, longest = problem.options, map(max, zip(*extents_of(problem).sizes, strict=True))
    return sum(4 * (size + bins) for bins, size in zip(regions.output_size, longest, strict=True))


def _write_pair(array: jax.Array, place: jax.Array, *pair: jax.Array) -> jax.Array:
    entries = cpu.interleave([entry[None] for entry in pair])
    return lax.dynamic_update_slice(array, entries, cpu_loops.unsigned(place))


def _either(condition: jax.Array, one: Any, other: Any) -> Any:
    """Of two spans. What they share stays static."""
    differing = {
        name: jnp.where(condition, value, getattr(other, name))
        for name, value in vars(one).items()
        if value is not getattr(other, name)
    }
    return replace(one, **differing)
