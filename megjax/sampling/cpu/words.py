"""Reads neighbouring taps of a narrow dtype with one load.

LLVM merges the loads of adjacent values that are shifted into one word. Words of 64 bits would
halve its vectors, so float32 gains nothing.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from megjax.core import cpu
from megjax.core.scalars import Value
from megjax.sampling.cpu.footprints import Footprint
from megjax.sampling.cpu.tables import Table

_WORD_BYTES = 4


def has_words(table: Table) -> bool:
    """With more columns, or in a volume, the words no longer fit in the registers."""
    is_short = not table.by_rows or (table.by_columns and table.extents.channels <= 3)
    is_narrow = table.extents.dtype.itemsize < _WORD_BYTES and not table.margin
    fits = len(table.sizes) == 2 or table.extents.channels == 1
    return is_short and fits and is_narrow and len(table.taps[-1]) == 2


def word_reader(
    footprint: Footprint, values: jax.Array, expand: cpu.Expand, plane: Value
) -> Callable[[int, int], jax.Array]:
    """Like `Footprint.reader`, but for a column of `values` that is given by its number."""
    width, bits = values.size // len(values), 8 * values.dtype.itemsize
    per_word, unsigned = _WORD_BYTES // values.dtype.itemsize, f"uint{bits}"
    gather, flat = footprint.reader(expand, plane, width), values.ravel()
    # Without this, LLVM would take the word apart again before it merges the loads.
    zero = cpu.materialize(jnp.uint32(0))

    @functools.cache
    def word(start: int, length: int) -> jax.Array:
        parts = (gather(flat, start + k).view(unsigned).astype(zero.dtype) for k in range(length))
        return zero + functools.reduce(operator.or_, (p << bits * k for k, p in enumerate(parts)))

    def read(column: int, offset: int) -> jax.Array:
        tap = footprint.table.corners[offset][-1]
        number, part = divmod(tap * width + column, per_word)
        before = number * per_word
        whole = word((offset - tap) * width + before, min(per_word, 2 * width - before))
        return (whole >> bits * part).astype(unsigned).view(values.dtype)

    return read
