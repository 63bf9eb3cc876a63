"""Pooling's static arguments, and the windows that they give on an input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megjax.core.arguments import MAX_ELEMENTS, Arguments, is_sequence
from megjax.core.layouts import Layout
from megjax.core.problem import Problem
from megjax.pooling.geometry import Covers, Sweep, Windows, adaptive_windows

type Padding = str | tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Sliding:
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    ceil_mode: bool = False

    def windows(self, arguments: Arguments, sizes: tuple[int, ...]) -> tuple[Windows, ...]:
        windows = tuple(self._along(axis, size) for axis, size in enumerate(sizes))
        given = (
            f"kernel_size {self.kernel_size} with dilation {self.dilation} "
            f"and padding {self.padding}"
        )
        if any(w.count < 1 for w in windows):
            raise ValueError(
                f"{arguments.function}: the window must fit in the padded input, but {given} is "
                f"larger than x's spatial size {sizes}. Use a smaller window or more padding, "
                "and check that layout matches x."
            )
        if any(w.size + w.before + w.after + w.stride > MAX_ELEMENTS for w in windows):
            raise arguments.invalid("padding", "small enough for a size below 2**31", self.padding)
        arguments.indexable("the output", [w.count for w in windows])
        arguments.indexable("kernel_size", self.kernel_size)
        if any(w.has_empty_window() for w in windows):
            raise ValueError(
                f"{arguments.function}: every window must hold a real cell, but {given} leaves one "
                f"with only padding on spatial size {sizes}. Use padding smaller than the window."
            )
        return windows

    def _along(self, axis: int, size: int) -> Windows:
        taps, stride = self.kernel_size[axis], self.stride[axis]
        dilation = self.dilation[axis] if taps > 1 else 1
        extent = (taps - 1) * dilation + 1
        if isinstance(self.padding, str):
            missing = max((-(-size // stride) - 1) * stride + extent - size, 0)
            before = missing // 2 if self.padding == "SAME" else missing - missing // 2
            after = missing - before
        else:
            before, after = self.padding[axis]
        slack = before + size + after - extent
        count = (-(-slack // stride) if self.ceil_mode else slack // stride) + 1
        if self.ceil_mode and (count - 1) * stride - before >= size:
            count -= 1
        # A single window has no stride to speak of, and a huge one would only inflate tiles.
        stride = min(stride, before + size) if count == 1 else stride
        return Windows(size, count, taps, stride, dilation, before, after)


@dataclass(frozen=True)
class Adaptive:
    """An output size of None keeps the input's."""

    output_size: tuple[int | None, ...]

    def windows(self, arguments: Arguments, sizes: tuple[int, ...]) -> tuple[Windows, ...]:
        pairs = zip(sizes, self.output_size, strict=True)
        return tuple(adaptive_windows(size, count or size) for size, count in pairs)


@dataclass(frozen=True)
class Pooling:
    function: str
    layout: Layout
    rule: Sliding | Adaptive
    count_include_pad: bool = False
    return_indices: bool = False

    def windows(self, input_shape: tuple[int, ...]) -> tuple[Windows, ...]:
        return self.rule.windows(Arguments(self.function), self.layout.spatial_shape(input_shape))

    def moving_axes(self, input_shape: tuple[int, ...]) -> slice:
        """Spatial axes at either end that are only copied are like the batch or the channels."""
        moving = [axis for axis, w in enumerate(self.windows(input_shape)) if not w.is_identity]
        return slice(moving[0], moving[-1] + 1) if moving else slice(-1, None)


def windows_of(problem: Problem) -> tuple[Windows, ...]:
    """Along `spatial_axes`."""
    pooling: Pooling = problem.options
    shape = problem.primals[0].shape
    return pooling.windows(shape)[pooling.moving_axes(shape)]


def sweeps_of(problem: Problem) -> list[Sweep]:
    return [Covers(w) if problem.call.like else w for w in windows_of(problem)]


def spatial_axes(problem: Problem) -> tuple[int, ...]:
    """Those that an algorithm works along."""
    moving = problem.options.moving_axes(problem.primals[0].shape)
    return tuple(problem.batch_rank + axis for axis in problem.options.layout.spatial_axes[moving])


def area(windows: Sequence[Windows]) -> int:
    return math.prod(w.taps for w in windows)


def overlap(windows: Sequence[Windows]) -> int:
    """The most windows over one cell."""
    return math.prod(w.overlap for w in windows)


def offset_dtype(windows: tuple[Windows, ...]) -> np.dtype[Any]:
    """The type of a maximum's row-major place in its window. Its largest value is never a place."""
    taps = area(windows)
    return np.dtype(np.uint8 if taps < 2**8 else np.uint16 if taps < 2**16 else np.int32)


def parse_sliding(
    arguments: Arguments,
    rank: int,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    ceil_mode: Any = False,
) -> Sliding:
    kernel_size, stride, padding, dilation = map(
        _unwrapped, (kernel_size, stride, padding, dilation)
    )
    kernel = arguments.sizes("kernel_size", kernel_size, rank)
    return Sliding(
        kernel,
        kernel if stride is None else arguments.sizes("stride", stride, rank),
        _parse_padding(arguments, padding, rank),
        arguments.sizes("dilation", dilation, rank),
        arguments.flag("ceil_mode", ceil_mode),
    )


def parse_adaptive(arguments: Arguments, rank: int, output_size: Any) -> Adaptive:
    if not isinstance(output_size, tuple) or None not in output_size or len(output_size) != rank:
        return Adaptive(arguments.sizes("output_size", output_size, rank))
    return Adaptive(
        tuple(s if s is None else arguments.integer("output_size", s) for s in output_size)
    )


def _unwrapped(value: Any) -> Any:
    """As in PyTorch, a single integer in a tuple stands for every axis."""
    is_single = isinstance(value, tuple) and len(value) == 1 and not is_sequence(value[0])
    return value[0] if is_single else value


def _parse_padding(arguments: Arguments, padding: Any, rank: int) -> Padding:
    arguments.static("padding", padding)
    if isinstance(padding, str):
        name = arguments.choice(
            "padding", padding, ("VALID", "SAME", "SAME_LOWER"), {"same_upper": "SAME"}
        )
        return ((0, 0),) * rank if name == "VALID" else name
    per_axis = tuple(padding) if is_sequence(padding) else (padding,) * rank
    if len(per_axis) != rank:
        allowed = f"an integer, {rank} of them, {rank} (before, after) pairs, or a name like 'SAME'"
        raise arguments.invalid("padding", allowed, padding)
    pairs = (arguments.sizes("padding", entry, 2, minimum=0) for entry in per_axis)
    return tuple((before, after) for before, after in pairs)
