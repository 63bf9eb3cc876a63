"""Every output pixel's cells and weights, computed once in vectorized passes and kept in memory.

XLA would otherwise work them out again for each channel, in scalar code.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp

from megjax.core import scalars
from megjax.core.cpu import materialize, take
from megjax.core.problem import Problem
from megjax.core.scalars import Value, product, select
from megjax.core.stencil import Stencil, Tap
from megjax.core.tables import positions
from megjax.sampling import flat
from megjax.sampling.geometry import Site, is_periodic, split_position
from megjax.sampling.options import extents_of

# Up to this many times, working out a clamped position again is cheaper than storing it.
_RECOMPUTED_USES = 3


def all_sites(problem: Problem, *where: jax.Array) -> tuple[Site, jax.Array]:
    """The pixels, and the image that each reads. Both broadcast to `(items, lines, width)`."""
    extents, items = extents_of(problem), flat.items_of(problem, *where)
    coordinates, width = items.coordinates, extents.output_size[-1]
    if items.coordinates_of is not None and len(coordinates) > 1:
        coordinates = jnp.take(coordinates, items.coordinates_of, 0, mode="clip")
    coordinates = coordinates.reshape(
        len(coordinates), -1, 1 if problem.options.has_matrix else width, coordinates.shape[-1]
    )
    item, line, column = positions(flat.grid_shape(problem), trailing=0)
    pixel = [line, column]
    if len(extents.output_size) == 3:
        height = extents.output_size[1]
        pixel = [scalars.quotient(line, height), scalars.remainder(line, height), column]
    image = item
    present: Value = True
    if items.image_of is not None:
        image = jnp.maximum(items.image_of, 0)[:, None, None]
        present = not problem.options.indexed or (items.image_of >= 0)[:, None, None]
    entries = [coordinates[..., entry] for entry in range(coordinates.shape[-1])]
    site = Site(problem.options, extents.image_size, extents.dtype, entries, pixel, present)
    return site, image


def fits_pairs(problem: Problem) -> bool:
    sampling = problem.options
    return bool(
        sampling.interpolation == "linear"
        and sampling.border != "wrap"
        and min(extents_of(problem).image_size) > 1
    )


@dataclass(frozen=True)
class Footprint:
    """A pixel's value is `constant` plus its weighted cells.

    Attributes:
      first: what its cells' offsets are counted from.
      axes: the arrays that `taps_of` turns into each axis's taps.
      constant: the fill's share, or a dead pixel's value. None if that is never needed.
      finite: see `Stencil`.
    """

    first: Value
    axes: Any
    constant: jax.Array | None
    taps_of: Callable[[Any], list[Tap]]
    sizes: tuple[int, ...]
    finite: bool

    @classmethod
    def of(
        cls,
        problem: Problem,
        site: Site,
        start: jax.Array,
        *,
        forward: bool,
        uses: float = math.inf,
        finite: bool = False,
    ) -> Self:
        """`start` is the offset of each pixel's image. `uses` is how often a weight is read."""
        sampling, shape = problem.options, flat.grid_shape(problem)
        # A NaN weight gives a dead pixel its value for free, if that value can only be NaN.
        by_weight = forward and sampling.undefined_value != 0
        by_weight = by_weight and sampling.rule != "perspective" and not sampling.indexed
        constant = None
        if forward and not (by_weight and site.stencil.fill == 0):
            (fill,) = site.stencil.blend(lambda _: [jnp.zeros((), site.positions[0].dtype)])
            constant = jnp.where(site.live, fill, site.substitute)
        first, axes, taps_of = (_pairs if fits_pairs(problem) else _cells)(site, by_weight)
        lazy = cls(
            first + start,
            axes,
            constant,
            taps_of,
            tuple(site.sizes),
            finite or jnp.issubdtype(site.dtype, jnp.integer),
        )
        lazy = lazy.map(lambda array: jnp.broadcast_to(array, shape))
        kept = lazy.map(materialize)
        is_cheap = sampling.interpolation != "cubic" and not is_periodic(site.border)
        return replace(kept, axes=lazy.axes) if is_cheap and uses <= _RECOMPUTED_USES else kept

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        first, axes, constant = jax.tree.map(function, (self.first, self.axes, self.constant))
        return replace(self, first=first, axes=axes, constant=constant)

    @property
    def stencil(self) -> Stencil:
        return Stencil(
            [self.taps_of(axis) for axis in self.axes],
            self.sizes[: len(self.axes)],
            finite=self.finite,
        )

    def gather(self, table: jax.Array, offset: Value, plane: Value = 0) -> jax.Array:
        first = self.first + plane
        if not isinstance(offset, int):
            return take(table, first + offset)
        # Equally long views share one index and one bounds check.
        *_, (farthest, _, _) = self.stencil.corners()
        return take(table[offset : offset + len(table) - farthest], first)

    def slopes(self, axis: int) -> Iterator[Value]:
        """The derivative of each corner's weight along one axis."""
        for taps in itertools.product(*self.stencil.axes):
            yield product(
                tap.slope if other == axis else tap.weight for other, tap in enumerate(taps)
            )


def _cells(site: Site, by_weight: bool) -> tuple[Value, Any, Callable[[Any], list[Tap]]]:
    """Any taps: a cell, a weight and a slope for each."""
    if site.sampling.interpolation == "nearest":
        ((offset, _, inside),) = site.stencil.corners()
        weight = jnp.where(site.live, select(inside, 1, 0), jnp.nan if by_weight else 0)
        weight = weight.astype(site.positions[0].dtype)
        return offset, [weight], lambda weight: [Tap(0, weight)]
    axes = [
        [
            (
                tap.cell,
                select(site.live, select(tap.inside, tap.weight, 0), jnp.nan if by_weight else 0),
                jnp.asarray(select(tap.inside, tap.slope, 0), tap.weight.dtype),
            )
            for tap in taps
        ]
        for taps in site.stencil.axes
    ]
    return 0, axes, lambda taps: [Tap(*tap) for tap in taps]


def _pairs(site: Site, by_weight: bool) -> tuple[Value, Any, Callable[[Any], list[Tap]]]:
    """Linear taps, moved onto a pair of adjacent cells, so that one index serves every corner.

    What is kept of each axis is the position beyond the pair's first cell, and its direction.
    """
    first: Value = 0
    axes = []
    is_constant = site.border == "constant"
    for position, size, (near, far) in zip(
        site.positions, site.sizes, site.stencil.axes, strict=True
    ):
        if is_periodic(site.border):
            _, fraction = split_position(position, "linear", site.border)
            cell = jnp.minimum(jnp.minimum(near.cell, far.cell), size - 2)
            direction = (far.cell - near.cell).astype(position.dtype)
            beyond = (near.cell - cell).astype(position.dtype) + fraction * direction
        else:
            margin = 2 if is_constant else 0
            whole = jnp.floor(scalars.clamp_float(position, 0, size - 2))
            cell = whole.astype(jnp.int32)
            direction = ((position >= 0) & (position < size - 1)).astype(position.dtype)
            beyond = scalars.clamp_float(position, -margin, size - 1 + margin) - whole
        first = first * size + cell
        axes.append(
            (
                jnp.where(site.live, beyond, jnp.nan if by_weight else -2),
                None if is_constant else direction,
            )
        )

    def taps_of(axis: Any) -> list[Tap]:
        beyond, direction = axis
        if by_weight and not is_constant:
            return [Tap(0, 1 - beyond), Tap(1, beyond)]
        distances = abs(beyond), abs(1 - beyond)
        weights = [jnp.where(distance >= 1, 0, 1 - distance) for distance in distances]
        if not is_constant:
            return [Tap(0, weights[0], -direction), Tap(1, weights[1], direction)]
        before, between, after = (
            jnp.where((beyond >= k) & (beyond < k + 1), 1, 0).astype(beyond.dtype)
            for k in (-1, 0, 1)
        )
        return [Tap(0, weights[0], before - between), Tap(1, weights[1], between - after)]

    return first, axes, taps_of
