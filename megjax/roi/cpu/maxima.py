"""`roi_pool`'s maximum of one bin, and then its first cell.

They take a sweep each, since LLVM would not vectorize one loop with two results.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core import cpu
from megjax.core.scalars import Lanes, Value, lowest, quotient
from megjax.core.stencil import Read, Stencil
from megjax.roi.bins import Bin, Loop

# Neighbouring pixels that are read at once, where their channels alone would not fill a vector.
RUN = cpu.LANES

_NOWHERE = np.uint32(2**32 - 1)


def by_pixels(own: Bin, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
    ((best,),) = own.maximum(read, loop, zeros)
    # Under `xla.pool`, all bins are taken at once.
    step: Value = None if own.image.ndim else own.columns.origin
    is_best = cpu.reaches(best.astype(own.wide), lambda bound: cpu.keep_rolled(bound, step))

    def earlier(stencil: Stencil, _: Any, cell: jax.Array) -> jax.Array:
        ((offset, _, exists),) = stencil.corners()
        here = jnp.where(exists, offset.astype(jnp.uint32), _NOWHERE)
        return _earlier(cell, here, is_best(read(offset)[0]))

    return [[best], [own.fold(loop, earlier, jnp.full(best.shape, _NOWHERE)).astype(jnp.int32)]]


def by_runs(with_cell: bool, own: Bin, read: Read, loop: Loop, zeros: Lanes) -> list[Lanes]:
    """`read` gives `RUN` pixels end to end. Each lane keeps its own result until the sweep ends."""
    rows, columns = own.rows, own.columns
    pixel = jnp.asarray(np.arange(RUN, dtype=np.int32).repeat(len(zeros[0])))

    def sweep(step: Callable[..., jax.Array], combine: Callable[..., Any], initial: Value) -> Any:
        def of_run(number: jax.Array, lanes: jax.Array) -> jax.Array:
            # A run that would pass the end of the image's row starts sooner.
            start = jnp.minimum(columns.origin + RUN * number, columns.size - RUN)
            offset = rows.origin * columns.size + start
            swept = loop(rows, lambda row, lanes: step(lanes, offset + row * columns.size), lanes)
            place = start - columns.origin + pixel
            return jnp.where((place >= 0) & (place < columns.count), swept, lanes)

        runs = quotient(columns.count + (RUN - 1), RUN)
        lanes = lax.fori_loop(jnp.int32(0), runs, of_run, jnp.full(pixel.shape, initial))
        return functools.reduce(combine, jnp.split(lanes, RUN))

    best = sweep(lambda best, at: jnp.maximum(best, read(at)[0]), jnp.maximum, lowest(own.wide))
    y = jnp.where(rows.has(0) & columns.has(0), best, 0).astype(own.dtype)
    if not with_cell:
        return [[y]]
    is_best = cpu.reaches(best, lambda bound: jnp.tile(cpu.materialize(bound), RUN))

    def earlier(cell: jax.Array, offset: jax.Array) -> jax.Array:
        return _earlier(cell, (offset + pixel).astype(jnp.uint32), is_best(read(offset)[0]))

    return [[y], [sweep(earlier, jnp.minimum, _NOWHERE).astype(jnp.int32)]]


def _earlier(cell: jax.Array, here: jax.Array, is_best: jax.Array) -> jax.Array:
    return jnp.minimum(cell, jnp.where(is_best, here, _NOWHERE))
