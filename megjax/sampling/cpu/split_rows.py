"""Takes a row of between one and two vectors as two whole ones, which overlap in the middle."""

import jax
import jax.numpy as jnp

from megjax.core import cpu
from megjax.core.cpu import LANES
from megjax.sampling.cpu.footprints import Footprint
from megjax.sampling.cpu.tables import Table


def suit(table: Table) -> bool:
    """AVX2 cannot mask the lanes of a narrow load, so LLVM would leave such a row scalar."""
    is_short = table.by_rows and cpu.is_between_vectors(table.extents.channels)
    return is_short and table.extents.dtype.itemsize < 4 and not table.margin


def per_pixel(table: Table) -> int:
    """The room that a pixel's halves take, in float32 values."""
    return 2 * LANES * table.extents.dtype.itemsize // 4 if suit(table) else 0


def blend(footprint: Footprint, values: jax.Array) -> jax.Array:
    """Gives each pixel's first `LANES` channels, and then its last."""
    table, channels = footprint.table, values.shape[-1]
    spread, _ = table.over_output()
    own, farthest = footprint.stored_whole().map(spread), max(table.corners) * channels
    starts = own.first[..., None] * channels + jnp.arange(2, dtype=jnp.int32) * (channels - LANES)

    def read(offset: int) -> jax.Array:
        view = cpu.view_after(values.ravel(), offset * channels, farthest)
        return cpu.take_runs(view, starts, LANES, axis=starts.ndim)

    zero = cpu.zeros([LANES], table.extents.wide)
    y = own.map_axes(lambda array: array[..., None, None]).blend(read, zero)
    return cpu.keep_rolled(y).reshape(*own.first.shape, -1)


def joined(table: Table, y: jax.Array) -> jax.Array:
    """The rows of what `blend` gave, in the images' dtype."""
    dtype, channels = table.extents.dtype, table.extents.channels
    halves = cpu.narrowed(y, dtype).reshape(*y.shape[:-1], 2, LANES)
    stored = cpu.materialize(halves).reshape(y.shape)
    # XLA would widen half precision to select from it.
    first, last = cpu.bits_of(stored[..., :channels]), cpu.bits_of(stored[..., -channels:])
    return jnp.where(jnp.arange(channels) < LANES, first, last).view(dtype)
