"""`affine_grid`. It is plain arithmetic, so JAX fuses and transforms it by itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from megjax.core.arguments import Arguments, Integer, is_sequence
from megjax.core.dispatch import dispatcher
from megjax.core.scalars import pin, total

_ARGUMENTS = Arguments("affine_grid")


def affine_grid(
    theta: ArrayLike, size: Sequence[Integer], *, align_corners: bool = False
) -> jax.Array:
    """PyTorch's `affine_grid`: the grid that makes `grid_sample` apply an affine map.

    Args:
      theta: `(N, 2, 3)`, or `(N, 3, 4)` for volumes, from output to input in -1 to 1 coordinates.
      size: the output's `(N, C, H, W)` or `(N, C, D, H, W)`, or only its spatial size.
      align_corners: as for `grid_sample`.

    Returns:
      `(N, H, W, 2)` or `(N, D, H, W, 3)`, in float32 unless `theta` is float64. If `theta` has
      batch size 1, so does the grid, which `grid_sample` applies to every image.

    Example:
      >>> megjax.affine_grid(jnp.eye(2, 3)[None], (1, 1, 1, 2)).tolist()
      [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    if not is_sequence(size) or len(size) not in (2, 3, 4, 5):
        raise _ARGUMENTS.invalid("size", "(N, C, H, W), (N, C, D, H, W), or a spatial size", size)
    # The batch size may be symbolic, so it stays out of the options.
    batch, spatial = (size[0], size[2:]) if len(size) > 3 else (None, size)
    grid = _affine_grid(spatial, align_corners)(theta)
    if batch is not None and grid.shape[0] not in (batch, 1):
        raise _ARGUMENTS.invalid(
            "the batch size of theta", f"{batch}, as in size, or 1", grid.shape[0]
        )
    return grid


@dataclass(frozen=True)
class _Grid:
    sizes: tuple[int, ...]
    align_corners: bool
    function: str = "affine_grid"


def _parse(sizes: Any, align_corners: Any) -> _Grid:
    return _Grid(
        _ARGUMENTS.sizes("size", sizes, len(sizes)), _ARGUMENTS.flag("align_corners", align_corners)
    )


def _build(grid: _Grid, theta: jax.Array) -> jax.Array:
    theta, rank = _ARGUMENTS.coordinates("theta", theta), len(grid.sizes)
    if theta.shape[1:] != (rank, rank + 1):
        raise _ARGUMENTS.shape(
            "theta", f"(N, {rank}, {rank + 1}) for size {grid.sizes}", theta.shape
        )
    _ARGUMENTS.indexable("the output", (theta.shape[0], *grid.sizes, rank))
    batch, width = theta.shape[0], grid.sizes[-1]

    def steps(axis: int) -> np.ndarray:
        size = grid.sizes[axis]
        span = max(size - 1, 1) if grid.align_corners else size
        shape = [size if other == axis else 1 for other in range(rank)]
        return ((2 * np.arange(size) - (size - 1)) / span).astype(theta.dtype).reshape(1, *shape)

    def line(values: jax.Array) -> jax.Array:
        """Flat and pinned, so that the gradient sums across lines first, in vectors."""
        values = jnp.broadcast_to(values, (batch, width, rank))
        return pin(values).reshape(batch, *[1] * (rank - 1), width * rank)

    columns = theta[:, None]
    first = line(columns[..., rank] + columns[..., 0] * steps(rank - 1).reshape(1, width, 1))
    rises = (line(columns[..., k]) * steps(rank - 1 - k) for k in range(1, rank))
    return total([first, *rises]).reshape(batch, *grid.sizes, rank)


_affine_grid = dispatcher(_parse, _build)
