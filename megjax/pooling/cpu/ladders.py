"""Long windows that overlap, in a time that grows with the logarithm of their length.

Along each axis of a padded copy, a *rung* combines a few shifts of the rung below it. Its windows
are then so many times as long.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.cpu import VECTOR_RUN, in_pairs, materialize, narrowed, together
from megjax.core.problem import Problem
from megjax.core.scalars import lowest, total
from megjax.core.tables import positions
from megjax.pooling import reductions
from megjax.pooling.cpu.reads import pad_rows
from megjax.pooling.geometry import Windows
from megjax.pooling.options import area, offset_dtype, windows_of
from megjax.pooling.xla import reduction_of

# The most shifts in a rung.
_RADIX = 12

# Values, and after the first rung of a search for maxima, their offsets.
type Rung = list[jax.Array]


class Fold(NamedTuple):
    """What is made of a window.

    Attributes:
      combine: takes shifted rungs, each with the offset of its first cell in the longer window.
      is_sum: otherwise it is a maximum, which may see a cell twice.
    """

    combine: Callable[[Sequence[tuple[Rung, int]]], Rung]
    is_sum: bool = False


def fit(problem: Problem) -> bool:
    windows = windows_of(problem)
    is_even = all(w.regular for w in windows) and area(windows) < 2**22
    is_long = max(w.taps for w in windows) >= 5
    return is_even and is_long and _padded_size(problem) <= 16 * problem.primals[0].size


def workspace(is_sum: bool, problem: Problem) -> int:
    """Two rungs, and for a sum one more, which it reads what is left over from."""
    if is_sum:
        return 3 * _padded_size(problem) * max(problem.output.dtype.itemsize, 4)
    return 2 * _padded_size(problem) * sum(spec.dtype.itemsize for spec in problem.results)


def _padded_size(problem: Problem) -> int:
    """Of the largest copy. A gradient's has room for a whole window."""
    windows, cells = windows_of(problem), problem.primals[0].size
    pads = (w.extent - 1 if problem.call.like else w.before + max(w.overhang, 0) for w in windows)
    return max(cells // w.size * (w.size + pad) for w, pad in zip(windows, pads, strict=True))


def _radix(taps: int) -> int:
    """The lowest rung's shifts that make for the fewest reads, with those of what is left over."""
    above = math.ceil(math.log(taps, _RADIX)) - 1 or 1
    return min(
        range(2, _RADIX + 1), key=lambda n: n + taps % n + above * (taps // n) ** (1 / above)
    )


def _climb(rung: Rung, windows: Windows, fold: Fold, period: int) -> Rung:
    """Along the middle axis of padded arrays. Offsets advance by `period` from tap to tap."""
    outer, size, run = rung[0].shape

    def shifted(rung: Rung, tap: int, count: int, stride: int = 1) -> tuple[Rung, int]:
        # Without a stride, short runs laid end to end make one long loop.
        width = run if stride == 1 and run < VECTOR_RUN else 1
        start, length = tap * windows.dilation * width, ((count - 1) * stride + 1) * width
        views = (array.reshape(outer, -1, run // width) for array in rung)
        return [lax.slice_in_dim(v, start, start + length, stride, 1) for v in views], tap * period

    taps, span, left_over = windows.taps, 1, list[tuple[Rung, int]]()
    while taps > _RADIX:
        radix = _radix(taps)
        left_over += [(rung, k * span) for k in range(taps - taps % radix, taps)]
        size -= (radix - 1) * span * windows.dilation
        rung = materialize(fold.combine([shifted(rung, k * span, size) for k in range(radix)]))
        taps, span = taps // radix, span * radix
    if left_over and not fold.is_sum:
        # Seeing a cell twice frees the lower rungs.
        left_over = [(rung, windows.taps - span)]
    terms = [(rung, k * span) for k in range(taps)] + left_over
    return fold.combine([shifted(*term, windows.count, windows.stride) for term in terms])


def _padded(array: jax.Array, fill: Any, windows: Windows) -> jax.Array:
    """Along the middle axis. With long runs, that is part of the fusion that gives the array."""
    (outer, _, run), ends = array.shape, (windows.before, max(windows.overhang, 0))
    if run >= VECTOR_RUN or not windows.padded:
        pads = [(0, 0, 0), (*ends, 0), (0, 0, 0)]
        return materialize(lax.pad(array, array.dtype.type(fill), pads))
    rows = pad_rows(materialize(array.reshape(outer, -1)), fill, *(end * run for end in ends))
    return rows.reshape(outer, -1, run)


def _sweep(x: jax.Array, windows: Sequence[Windows], fold: Fold) -> Rung:
    """Takes and gives folded arrays."""
    shape, rung, fill = list(x.shape), [x], 0 if fold.is_sum else lowest(x.dtype)
    for axis, w in enumerate(windows, 1):
        if not w.is_identity:
            view = math.prod(shape[:axis]), w.size, -1
            rung = [_padded(a.reshape(view), f, w) for a, f in zip(rung, (fill, 0), strict=False)]
            rung = _climb(rung, w, fold, area(windows[axis:]))
            shape[axis] = w.count
    return [array.reshape(shape) for array in rung]


def _flipped(bits: jax.Array) -> jax.Array:
    """Negative floats are ordered backwards."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _maxima(problem: Problem, x: jax.Array, fold: Fold) -> Rung:
    """Floats are compared as integers of the same order, among which NaN is the greatest."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _sweep(x, windows_of(problem), fold)
    bits, infinity = (a.view(f"int{8 * x.dtype.itemsize}") for a in (x, x.dtype.type(math.inf)))
    top = jnp.iinfo(bits.dtype).max
    keys = jnp.where(bits & top > infinity, top, _flipped(bits))
    best, *offsets = _sweep(keys, windows_of(problem), fold)
    return [_flipped(best).view(x.dtype), *offsets]


def _greatest(terms: Sequence[tuple[Rung, int]]) -> Rung:
    return [in_pairs(jnp.maximum, [rung[0] for rung, _ in terms])]


def maximum(problem: Problem, x: jax.Array) -> Rung:
    return _maxima(problem, x, Fold(_greatest))


def maximum_with_offsets(problem: Problem, x: jax.Array) -> Rung:
    windows, is_integer = windows_of(problem), jnp.issubdtype(x.dtype, jnp.integer)
    stored = offset_dtype(windows)
    # As wide as the values, and unknown to LLVM, which would narrow them and repack each test.
    zero = materialize(jnp.zeros((), f"uint{8 * max(x.dtype.itemsize, stored.itemsize)}"))

    def first_greatest(terms: Sequence[tuple[Rung, int]]) -> Rung:
        (best,) = _greatest(terms)
        # The two zeros of a float tie.
        least = best if is_integer else jnp.where(best == 0, -1, best)
        offsets = [
            jnp.where(
                values < least, ~zero, total([zero + start, *(o.astype(zero.dtype) for o in own)])
            )
            for (values, *own), start in terms
        ]
        return together([best, in_pairs(jnp.minimum, offsets).astype(stored)])

    y, offsets = _maxima(problem, x, Fold(first_greatest))
    if is_integer and any(w.before for w in windows):
        # Padding ties with the lowest integer.
        first = reductions.first_real_offset(windows, positions(y.shape[1:-1]))
        offsets = jnp.where(y == lowest(y.dtype), first.astype(stored), offsets)
    return [y, offsets]


def _sums(x: jax.Array, wide: Any, windows: Sequence[Windows]) -> jax.Array:
    def add(terms: Sequence[tuple[Rung, int]]) -> Rung:
        return [total(values.astype(wide) for (values,), _ in terms)]

    return _sweep(x, windows, Fold(add, is_sum=True))[0]


def average(problem: Problem, x: jax.Array) -> jax.Array:
    reduction = reduction_of(reductions.Average, problem)
    sums = _sums(x, reduction.wide, reduction.windows)
    ((y,),) = reduction.finish([sums], positions(sums.shape[1:-1]))
    return narrowed(y, x.dtype)


def average_backward(problem: Problem, cotangent: jax.Array) -> jax.Array:
    """The same sums, of shares that lie a stride apart."""
    reduction = reduction_of(reductions.AverageBackward, problem)
    (shares,) = reduction.load([[cotangent]], positions(cotangent.shape[1:-1]), True)
    gaps = [(0, 0, stride - 1) for stride in (1, *(w.stride for w in reduction.windows), 1)]
    shares = lax.pad(shares, shares.dtype.type(0), gaps)
    mirrored = [
        Windows(size, w.size, w.taps, 1, w.dilation, before=w.extent - 1 - w.before)
        for w, size in zip(reduction.windows, shares.shape[1:-1], strict=True)
    ]
    return narrowed(_sums(shares, reduction.wide, mirrored), cotangent.dtype)
