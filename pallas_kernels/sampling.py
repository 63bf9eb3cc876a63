"""Sampling and its two gradients. A thread owns output pixels and a group of channels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.channels import Channels, Exact
from pallas_kernels.indexing import both, repeat, run_length, unravel, when
from pallas_kernels.simt import Buffer, Lanes

type Read = Callable[[jax.Array], Lanes]

# Threads that share one channels-last pixel's gradient. Eight 16-byte runs fill a cache line.
_THREADS_PER_PIXEL = 8

# Pixels whose matrix gradients one thread sums before it stores them.
_PIXELS_PER_THREAD = 32


class Site(Protocol):
    """The rules of one output pixel."""

    def sample(self, read: Read) -> Lanes: ...
    def spread(self, cotangent: Lanes) -> Iterator[tuple[jax.Array, Any, Lanes]]: ...
    def slopes(self, read: Read, cotangent: Lanes) -> list[jax.Array]: ...
    def pull_back(self, slopes: Sequence[jax.Array]) -> list[jax.Array]: ...


@dataclass(frozen=True)
class Plan:
    """What the three kernels share. An item is one output image.

    Attributes:
      site_at: takes a pixel's coordinates, its indices, and whether it reads an image at all.
      coordinates: `(sets, pixels or 1, entries)`.
      image_of: each item's image, or -1. None if item i reads image i.
      coordinates_of: each item's set of coordinates. None if item i has set i.
    """

    site_at: Callable[[Lanes, Sequence[jax.Array], Any], Site]
    channels: Channels
    items: int
    image_pixels: int
    output_size: tuple[int, ...]
    coordinates: jax.Array
    image_of: jax.Array | None
    coordinates_of: jax.Array | None

    @property
    def pixels(self) -> int:
        return math.prod(self.output_size)

    @property
    def inputs(self) -> list[jax.Array | None]:
        return [self.coordinates, self.image_of, self.coordinates_of]

    def locate(
        self, buffers: Sequence[Any], item: Any, pixel: Any, exists: Any = True
    ) -> tuple[Site, Any]:
        """The site, and its image. `buffers` are those of `inputs`."""
        coordinates, image_of, coordinates_of = buffers
        image, present = item, exists
        if image_of is not None:
            (image,) = image_of.load(item)
            image, present = jnp.maximum(image, 0), both(exists, image >= 0)
        _, per_set, entries = self.coordinates.shape
        own = item if coordinates_of is None else coordinates_of.load(item)[0]
        first = (own * per_set + pixel if per_set > 1 else own) * entries
        run = run_length(coordinates.dtype, entries)
        values = [v for k in range(0, entries, run) for v in coordinates.load(first + k, run)]
        return self.site_at(values, unravel(pixel, self.output_size[1:]), present), image

    def reader(self, images: Buffer, image: Any, group: Any) -> Read:
        return lambda offset: self.channels.load_floats(
            images, image, self.image_pixels, offset, group
        )


def sample(plan: Plan, x: jax.Array) -> jax.Array:
    channels = plan.channels

    def remap_forward(thread: jax.Array, images: Buffer, *buffers: Buffer) -> None:
        item, (pixel,), group = channels.assign(thread, [plan.pixels], channels.groups)
        site, image = plan.locate(buffers[:3], item, pixel)
        channels.store(
            buffers[3],
            site.sample(plan.reader(images, image, group)),
            item,
            plan.pixels,
            pixel,
            group,
        )

    output = jax.ShapeDtypeStruct(channels.shape(plan.items, plan.pixels), x.dtype)
    threads = plan.items * plan.pixels * channels.groups
    return simt.launch(remap_forward, threads, [x, *plan.inputs], [output])[0]


def image_gradient(
    plan: Plan,
    cotangent: jax.Array,
    images: int,
    *,
    rows: int,
    blocked: bool,
    exact: Exact | None = None,
) -> jax.Array:
    """Scatters with atomics, and as few as it can.

    Args:
      rows: how many pixels a thread walks down. Under a smooth map, a pixel's upper taps are the
        lower taps of the one above, and the two are then added as one.
      blocked: keep each group's channels together, padded to a power of two, so that one atomic
        adds them all. The result is then transposed back.
    """
    channels, width = plan.channels, plan.output_size[-1]
    lines = plan.pixels // width
    strips = -(-lines // rows)
    padded = 1 << (channels.lanes - 1).bit_length()
    blocked = blocked and padded > 1 and not (channels.last and padded == channels.lanes)
    block = Channels(padded, padded, last=True)

    def remap_backward_image(
        thread: jax.Array, source: Buffer, anchors: Buffer, *buffers: Buffer
    ) -> None:
        item, (strip, column), group = channels.assign(thread, [strips, width], channels.groups)
        rounded = channels.rounder(exact, anchors, item, group)

        def add(image: Any, offset: Any, values: Lanes) -> None:
            if blocked:
                values = values + [jnp.float32(0)] * (padded - len(values))
                block.add(
                    buffers[3],
                    values,
                    image * channels.groups + group,
                    plan.image_pixels,
                    offset,
                    0,
                )
            else:
                channels.add(buffers[3], rounded(values), image, plan.image_pixels, offset, group)

        held: list[tuple[Any, Any, Lanes]] = []
        for row in range(rows):
            line = strip * rows + row
            exists = lines % rows == 0 or line < lines
            pixel = (line if exists is True else jnp.minimum(line, lines - 1)) * width + column
            site, image = plan.locate(buffers[:3], item, pixel, exists)
            corners = list(
                site.spread(channels.load_floats(source, item, plan.pixels, pixel, group))
            )
            for number, (above, counted, theirs) in enumerate(held):
                offset, counts, ours = corners[number]
                merges = counts & (offset == above)
                when(
                    counted & jnp.logical_not(merges), functools.partial(add, image, above, theirs)
                )
                corners[number] = (
                    offset,
                    counts,
                    [a + jnp.where(merges, b, 0) for a, b in zip(ours, theirs, strict=True)],
                )
            finished = len(corners) if row == rows - 1 else len(corners) // 2
            for offset, counts, values in corners[:finished]:
                when(counts, functools.partial(add, image, offset, values))
            held = corners[finished:]

    shape = (
        (images, channels.groups, plan.image_pixels, padded)
        if blocked
        else channels.shape(images, plan.image_pixels)
    )
    gradient: jax.Array = simt.launch(
        remap_backward_image,
        plan.items * strips * width * channels.groups,
        [cotangent, exact and exact[1], *plan.inputs],
        accumulators=[jax.ShapeDtypeStruct(shape, jnp.float64 if exact else jnp.float32)],
    )[0]
    if not blocked:
        return gradient
    gradient = gradient[..., : channels.lanes].transpose(
        (0, 2, 1, 3) if channels.last else (0, 1, 3, 2)
    )
    return gradient.reshape(channels.shape(images, plan.image_pixels))


def coordinates_gradient(plan: Plan, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    """`(items, pixels or 1, entries)`. Threads store partial sums, so the order is fixed."""
    channels, (_, per_set, entries) = plan.channels, plan.coordinates.shape
    # Sharing a pixel pays only if each thread still has several groups to sum.
    parts = (
        math.gcd(channels.groups, _THREADS_PER_PIXEL, max(channels.groups // 4, 1))
        if channels.last
        else 1
    )
    walk = 1 if per_set > 1 else min(_PIXELS_PER_THREAD, -(-plan.pixels // 1024))
    starts = -(-plan.pixels // walk)

    def remap_backward_map(
        thread: jax.Array, source: Buffer, images: Buffer, *buffers: Buffer
    ) -> None:
        item, start, part = unravel(thread, (starts, parts))

        def add_pixel(step: Any, totals: Lanes) -> Lanes:
            pixel = start + step * starts
            exists = plan.pixels % walk == 0 or pixel < plan.pixels
            pixel = pixel if exists is True else jnp.minimum(pixel, plan.pixels - 1)
            site, image = plan.locate(buffers[:3], item, pixel, exists)

            def slopes_of(group: Any) -> Lanes:
                values = channels.load_floats(source, item, plan.pixels, pixel, group)
                return site.slopes(plan.reader(images, image, group), values)

            def add_group(step: Any, slopes: Lanes) -> Lanes:
                return list(map(jnp.add, slopes, slopes_of(part + step * parts)))

            slopes = repeat(
                channels.groups // parts, add_group, [jnp.float32(0)] * len(plan.output_size)
            )
            return list(map(jnp.add, totals, site.pull_back(slopes)))

        totals = repeat(walk, add_pixel, [jnp.float32(0)] * entries)
        Channels(entries, entries, last=True).store(buffers[3], totals, thread, 1, 0, 0)

    output = jax.ShapeDtypeStruct(
        (plan.items, per_set, starts * parts // per_set, entries), jnp.float32
    )
    (partial_sums,) = simt.launch(
        remap_backward_map, plan.items * starts * parts, [cotangent, x, *plan.inputs], [output]
    )
    return jnp.sum(partial_sums, 2)
