"""How threads share an image's channels, and where those lie in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from pallas_kernels.indexing import run_length, unravel
from pallas_kernels.simt import Buffer, Lanes

# A rounding of (term, anchor) that makes sums exact, and an anchor for each item and channel.
type Exact = tuple[Callable[[jax.Array, jax.Array], jax.Array], jax.Array]


@dataclass(frozen=True)
class Channels:
    """`count` channels in groups of `lanes`, in `(images, pixels, channels)` arrays if `last`.

    A thread's *place* in an array is (image, pixels per image, pixel, group).
    """

    count: int
    lanes: int
    last: bool

    @classmethod
    def split(cls, count: int, max_lanes: int, last: bool) -> Self:
        divisors = [lanes for lanes in range(1, max(max_lanes, 3) + 1) if count % lanes == 0]
        if max_lanes == 1:
            return cls(count, 1, last)
        # Only a power of two can be moved in one access.
        return cls(count, max(divisors, key=lambda n: (n & -n, n) if last else n), last)

    @property
    def groups(self) -> int:
        return self.count // self.lanes

    def shape(self, images: int, pixels: int) -> tuple[int, int, int]:
        return (images, pixels, self.count) if self.last else (images, self.count, pixels)

    def assign(
        self, thread: jax.Array, sites: Sequence[int], groups: int
    ) -> tuple[Any, list[Any], Any]:
        """A thread's item, site and group, so that adjacent threads touch adjacent memory."""
        if self.last:
            item, *site, group = unravel(thread, (*sites, groups))
        else:
            item, group, *site = unravel(thread, (groups, *sites))
        return item, site, group

    def load(self, buffer: Buffer, *place: Any) -> Lanes:
        return [
            v for index, lanes in self._runs(buffer, *place) for v in buffer.load(index, len(lanes))
        ]

    def load_floats(self, buffer: Buffer, *place: Any) -> Lanes:
        return [value.astype(jnp.float32) for value in self.load(buffer, *place)]

    def store(self, buffer: Buffer, values: Lanes, *place: Any) -> None:
        for index, lanes in self._runs(buffer, *place):
            buffer.store(index, [values[lane] for lane in lanes])

    def add(self, buffer: Buffer, values: Lanes, *place: Any) -> None:
        for index, lanes in self._runs(buffer, *place):
            buffer.add(index, [values[lane] for lane in lanes])

    def rounder(
        self, exact: Exact | None, anchors: Buffer, item: Any, group: Any
    ) -> Callable[[Lanes], Lanes]:
        if exact is None:
            return lambda values: values
        own = Channels(self.count, self.lanes, True).load(anchors, item, 1, 0, group)
        return lambda values: list(map(exact[0], values, own))

    def _runs(
        self, buffer: Buffer, image: Any, pixels: Any, pixel: Any, group: Any
    ) -> list[tuple[Any, range]]:
        if self.last:
            first = (image * pixels + pixel) * self.count + group * self.lanes
            width, stride = run_length(buffer.dtype, self.lanes), 1
        else:
            first = (image * self.count + group * self.lanes) * pixels + pixel
            width, stride = 1, pixels
        return [
            (first + lane * stride, range(lane, lane + width))
            for lane in range(0, self.lanes, width)
        ]
