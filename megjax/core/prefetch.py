"""Makes a processor fetch memory ahead of a fusion. XLA has no prefetch instruction.

A processor does fetch ahead of a stream of loads. So each function here gives its `value` back,
in a fusion that also reads such streams, a little ahead of the loads that it needs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core.cpu import bits_of, for_each, interleave, long_axes, materialize, take_runs

# How far to read ahead: far enough to hide the wait, and well within the second-level cache.
_NEAREST_BYTES, _AHEAD_BYTES = 2**14, 2**17

# A smaller table is likely to be in some cache already. Windows wait less, so they need more.
_GATHERED_BYTES, _POOLED_BYTES = 3 * 2**20, 3 * 2**22

# A row this long is a stream of its own.
_STREAMED_BYTES = 384

# LLVM unrolls a loop along shorter rows, and longer ones each have a page to themselves.
_CONFUSING_BYTES = range(512, 4096)

_MAX_STREAMS = 17


def ahead_of_gather(
    value: jax.Array,
    table: jax.Array,
    rows: jax.Array | None,
    wandering: int,
    one_column: bool,
) -> jax.Array:
    """For a gather from `table` that wanders about a steady course, as a warp's does.

    Args:
      value: of shape `(lines, width, ...)`.
      rows: the gather's index, `(lines, width)`. Without it, the lines are spread over the table.
      wandering: how many rows of the table the gather may run ahead of its course.
      one_column: reads only the first value of a short row, which fetches the others too.
    """
    lines, width = value.shape[:2]
    row_bytes = table.nbytes // len(table)
    if table.nbytes < _GATHERED_BYTES or row_bytes >= _STREAMED_BYTES or len(table) < width:
        return value
    if rows is None:
        starts = jnp.arange(lines, dtype=jnp.float32) * (len(table) / lines)
    else:
        starts = materialize(jnp.maximum(rows[:, 0], rows[:, -1] - (width - 1)))
    distance = min(max(wandering * row_bytes, _NEAREST_BYTES), _AHEAD_BYTES)
    starts = starts.astype(jnp.uint32) + distance // row_bytes
    table = table[:, 0] if one_column else table
    starts = for_each(starts, value.shape[-1]) if value.ndim > table.ndim + 1 else starts
    return _along_with(value, [take_runs(table, starts, width, axis=1)])


def ahead_of_windows(value: jax.Array, source: jax.Array, axes: Iterable[int]) -> jax.Array:
    """For windows that stride along some `axes` of `source`, and so go to and fro within a page.

    While a group of lines is worked out, the source of the next group is read, in equal shares.
    """
    pitches = (math.prod(source.shape[axis + 1 :]) * source.dtype.itemsize for axis in axes)
    is_confusing = any(pitch in _CONFUSING_BYTES for pitch in pitches)
    if source.nbytes < _POOLED_BYTES or not is_confusing or source.size > _MAX_STREAMS * value.size:
        return value
    *outer, width = long_axes(value)
    # Runs keep within rows, or arithmetic that XLA fuses into `source` would divide for each value.
    row = min(n for n in itertools.accumulate(source.shape[::-1], operator.mul) if n >= width)
    rows, lines, per_row = source.reshape(-1, row), math.prod(outer), row // width
    runs = len(rows) * per_row
    group = 1 << max(_AHEAD_BYTES * lines // source.nbytes, 1).bit_length() - 1
    streams, per_group = max(round(runs / lines), 1), runs * group // lines
    line = lax.iota(jnp.uint32, lines).reshape(*outer, 1)
    first = (line // group + 1) * per_group + line % group
    numbers = lax.GatherDimensionNumbers((len(outer),), (0,), (0, 1))

    def read(stream: int) -> jax.Array:
        run = first + per_group * stream // streams
        start = interleave([run // per_row, run % per_row * width])
        return lax.gather(rows, start, numbers, (1, width), mode="promise_in_bounds")

    return _along_with(value, [read(stream).reshape(value.shape) for stream in range(streams)])


def _along_with(value: jax.Array, reads: Sequence[jax.Array]) -> jax.Array:
    """The compiler cannot see that all bits of the reads are masked."""
    own, read = bits_of(value), functools.reduce(lax.bitwise_or, map(bits_of, reads))
    nothing = read & materialize(jnp.zeros((), read.dtype))
    return (own | nothing.astype(own.dtype)).view(value.dtype)
