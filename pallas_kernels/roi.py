"""Box pooling and its gradients. A thread owns one bin and a group of channels."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.channels import Channels, Exact
from pallas_kernels.indexing import repeat, when
from pallas_kernels.simt import Buffer, Lanes

# Threads that share one bin's corner gradients.
_THREADS_PER_BIN = 8


@dataclass(frozen=True)
class Plan:
    """What the three kernels share.

    Attributes:
      bin_at: takes a box's five numbers and a bin's two indices, and returns the bin's rules: its
        `level`, `image` and `pixels`, and the methods `spread` and `corner_gradients`.
      loop: the loop over samples that those rules take.
      first_images: `(boxes, levels)`, added to the image index. None for zeros.
    """

    bin_at: Callable[[Lanes, Sequence[jax.Array]], Any]
    loop: Callable[..., Any]
    channels: Channels
    output_size: tuple[int, ...]
    rois: jax.Array
    first_images: jax.Array | None

    @property
    def bins(self) -> int:
        return math.prod(self.output_size)

    @property
    def inputs(self) -> list[jax.Array | None]:
        return [self.rois, self.first_images]

    def locate(
        self, thread: jax.Array, groups: int, rois: Buffer, first_images: Buffer
    ) -> tuple[Any, Any, Any, Any]:
        """A thread's bin, the image that it reads, its place without the group, and the group."""
        box, (row, column), group = self.channels.assign(thread, self.output_size, groups)
        rules = self.bin_at([rois.load(box * 5 + entry)[0] for entry in range(5)], (row, column))
        image = rules.image
        if self.first_images is not None:
            image += first_images.load(box * self.first_images.shape[1] + rules.level)[0]
        return rules, image, (box, self.bins, row * self.output_size[1] + column), group

    def reader(
        self, features: Buffer, rules: Any, image: Any, group: Any
    ) -> Callable[[jax.Array], Lanes]:
        level = features.pick(rules.level)
        return lambda offset: self.channels.load_floats(level, image, rules.pixels, offset, group)


def pool(
    plan: Plan, reduce: Callable[..., list[Lanes]], features: list[jax.Array], dtypes: Sequence[Any]
) -> list[jax.Array]:
    channels, boxes = plan.channels, len(plan.rois)

    def roi_forward(
        thread: jax.Array, levels: Buffer, rois: Buffer, first_images: Buffer, *outputs: Buffer
    ) -> None:
        rules, image, place, group = plan.locate(thread, channels.groups, rois, first_images)
        results = reduce(
            rules,
            plan.reader(levels, rules, image, group),
            plan.loop,
            [jnp.float32(0)] * channels.lanes,
        )
        for output, values in zip(outputs, results, strict=True):
            channels.store(output, values, *place, group)

    outputs = [jax.ShapeDtypeStruct(channels.shape(boxes, plan.bins), dtype) for dtype in dtypes]
    return simt.launch(
        roi_forward, boxes * plan.bins * channels.groups, [features, *plan.inputs], outputs
    )


def feature_gradients(
    plan: Plan,
    per_bin: list[jax.Array],
    levels: Sequence[tuple[int, int]],
    exact: Exact | None = None,
) -> list[jax.Array]:
    """`per_bin` is the cotangent and, for a maximum, its choice. `levels` are (images, pixels)."""
    channels = plan.channels

    def roi_backward(
        thread: jax.Array, rois: Buffer, first_images: Buffer, anchors: Buffer, *buffers: Buffer
    ) -> None:
        rules, image, place, group = plan.locate(thread, channels.groups, rois, first_images)
        rounded, sums = (
            channels.rounder(exact, anchors, place[0], group),
            buffers[-1].pick(rules.level),
        )

        def deposit(_: None, offset: jax.Array, counts: Any, shares: Lanes) -> None:
            when(
                counts,
                functools.partial(
                    channels.add, sums, rounded(shares), image, rules.pixels, offset, group
                ),
            )

        rules.spread(deposit, plan.loop, None, *_per_bin(channels, buffers[:-1], *place, group))

    dtype = jnp.float64 if exact else jnp.float32
    (gradients,) = simt.launch(
        roi_backward,
        len(plan.rois) * plan.bins * channels.groups,
        [*plan.inputs, exact and exact[1], *per_bin],
        accumulators=[[jax.ShapeDtypeStruct(channels.shape(*level), dtype) for level in levels]],
    )
    return list(gradients)


def corner_gradients(plan: Plan, features: list[jax.Array], per_bin: list[jax.Array]) -> jax.Array:
    """`(boxes, 4)`. Threads store partial sums, so the order is fixed."""
    channels, boxes = plan.channels, len(plan.rois)
    parts = math.gcd(channels.groups, _THREADS_PER_BIN, max(channels.count // 16, 1))

    def roi_backward_boxes(
        thread: jax.Array, levels: Buffer, rois: Buffer, first_images: Buffer, *buffers: Buffer
    ) -> None:
        rules, image, place, part = plan.locate(thread, parts, rois, first_images)

        def add_group(step: Any, totals: Lanes) -> Lanes:
            group = part + step * parts
            read = plan.reader(levels, rules, image, group)
            own = _per_bin(channels, buffers[:-1], *place, group)
            return list(
                map(jnp.add, totals, rules.corner_gradients(read, plan.loop, jnp.float32(0), *own))
            )

        buffers[-1].store(
            thread * 4, repeat(channels.groups // parts, add_group, [jnp.float32(0)] * 4)
        )

    output = jax.ShapeDtypeStruct((boxes, plan.bins * parts, 4), jnp.float32)
    inputs = [features, *plan.inputs, *per_bin]
    return jnp.sum(
        simt.launch(roi_backward_boxes, boxes * plan.bins * parts, inputs, [output])[0], 1
    )


def _per_bin(channels: Channels, buffers: Sequence[Buffer], *place: Any) -> list[Any]:
    cotangent, *choice = buffers
    return [channels.load_floats(cotangent, *place), *(channels.load(b, *place)[0] for b in choice)]
