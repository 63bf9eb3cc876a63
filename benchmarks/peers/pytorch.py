"""PyTorch and torchvision: eager, on oneDNN tensors, and on a GPU compiled or without cuDNN."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F
import torchvision

from benchmarks.timing import Runner
from benchmarks.workloads import Workload

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
_PADDING = {"constant": "zeros", "replicate": "border", "reflect_101": "reflection"}
_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def runners(workload: Workload, arrays: list[Any], cotangent: Any) -> Iterator[tuple[str, Runner]]:
    make = functools.partial(_runner, workload, arrays, cotangent)
    function = _function(workload)
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    if workload.layout != "NCHW88":
        yield "PyTorch", make(function)
    if DEVICE == "cuda":
        torch.compiler.reset()
        yield "torch.compile", make(torch.compile(function, dynamic=False))
        if workload.family == "sampling":
            yield "PyTorch without cuDNN", make(torch.backends.cudnn.flags(enabled=False)(function))
    elif workload.function[3:] in ("_pool2d", "_pool3d") and not workload.channels_last:
        yield "oneDNN", make(function, onednn=True)


def _runner(
    workload: Workload,
    arrays: list[Any],
    cotangent: Any,
    function: Callable[..., Any],
    onednn: bool = False,
) -> Runner:
    images = len(arrays) if "unpool" in workload.function else max(len(arrays) - 1, 1)
    is_plain = workload.function == "affine_grid"

    def tensor(array: np.ndarray, is_image: bool) -> torch.Tensor:
        if is_image and workload.layout == "NCHW88":
            array = workload.channels_first(array)
        if array.dtype.name == "bfloat16":
            result = torch.tensor(array.astype(np.float32), device=DEVICE).bfloat16()
        else:
            result = torch.tensor(
                array.astype(np.int64) if array.dtype == np.int32 else array, device=DEVICE
            )
        # A channels-last tensor is a channels-first view of the same memory.
        if is_image and workload.channels_last and workload.family != "repeat":
            result = result.movedim(-1, 1)
        return result.to_mkldnn() if onednn else result

    inputs = [
        tensor(array, number < images and not is_plain) for number, array in enumerate(arrays)
    ]
    if workload.function == "remap":
        # PyTorch has no remap in pixels. Its users keep a grid, so making it is not timed.
        inputs[1] = inputs[1] * (2 / (torch.tensor(workload.shape[:1:-1], device=DEVICE) - 1)) - 1
    moving = inputs[: workload.differentiated]

    def as_arrays(results: list[torch.Tensor]) -> list[np.ndarray]:
        # Gradients of coordinates are in other units, so only the images' are compared.
        values = [r.detach().to_dense().float().cpu().numpy() for r in results[: 1 + images]]
        return values if workload.family == "repeat" else list(map(workload.arrange, values))

    def wait(_: Any) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    if cotangent is None:
        return Runner(lambda: [function(*inputs)], wait, as_arrays)
    seed = tensor(cotangent, not is_plain)
    for leaf in moving:
        leaf.requires_grad_()

    def step() -> list[torch.Tensor]:
        y = function(*inputs)
        return [y, *torch.autograd.grad(y, moving, seed)]

    return Runner(step, wait, as_arrays)


def _function(workload: Workload) -> Callable[..., Any]:
    name, options = workload.function, dict(workload.options)
    if workload.family == "pooling":
        if name.startswith("avg"):
            options["count_include_pad"] = False
        return functools.partial(getattr(F, name), **options)
    if workload.family == "roi":
        return _boxes(workload)
    if name == "repeat":
        times = workload.per_axis(options["times"])
        return lambda x: _repeat(x, times)
    if name == "tile":
        return lambda x: x.tile(workload.per_axis(options["reps"]))
    if name == "convert_layout":
        return lambda x: (
            x.movedim(-1, 1) if workload.channels_last else x.movedim(1, -1)
        ).contiguous()
    if name == "affine_grid":
        return lambda theta: F.affine_grid(theta, list(workload.shape), align_corners=False)
    return _sampler(workload)


def _repeat(x: torch.Tensor, times: tuple[int, ...]) -> torch.Tensor:
    """Expanding is faster than `repeat_interleave` once per axis."""
    pairs = list(zip(x.shape, times, strict=True))
    expanded = x.reshape([n for size in x.shape for n in (size, 1)]).expand(
        [n for pair in pairs for n in pair]
    )
    return expanded.reshape([size * count for size, count in pairs])


def _sampler(workload: Workload) -> Callable[..., Any]:
    options, sizes = workload.options, workload.shape[2:]
    sample = functools.partial(
        F.grid_sample,
        mode=_MODES[options.get("interpolation", "linear")],
        padding_mode="zeros"
        if workload.function == "grid_sample"
        else _PADDING[options.get("border", "replicate")],
        align_corners=workload.function != "grid_sample",
    )
    if not workload.function.startswith("warp"):
        if workload.dtype == "float32":
            return sample
        # The grid must have the image's dtype, and only float32 can hold it.
        return lambda x, grid: sample(x.float(), grid).to(x.dtype)
    pixels = torch.tensor(
        np.stack([*np.indices(sizes)[::-1], np.ones(sizes)], -1), device=DEVICE
    ).float()
    scale = 2 / (torch.tensor(sizes[::-1], device=DEVICE) - 1)

    def warp(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        where = (pixels.view(1, -1, 3) @ matrix.mT).view(len(x), *sizes, -1)
        return sample(
            x, (where[..., :2] / where[..., 2:] if where.shape[-1] == 3 else where) * scale - 1
        )

    return warp


def _boxes(workload: Workload) -> Callable[..., Any]:
    size, ratio = workload.options["output_size"], workload.options.get("sampling_ratio", 2)
    if workload.function == "roi_pool":
        return lambda x, rois: torchvision.ops.roi_pool(x.float(), rois, size).to(x.dtype)

    def align(x: torch.Tensor, rois: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        return torchvision.ops.roi_align(x.float(), rois, size, scale, ratio, True).to(x.dtype)

    def pyramid(*arrays: torch.Tensor) -> torch.Tensor:
        *features, rois = arrays
        side = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        levels = (4 + (side / 224).log2()).floor().clamp(2, 5)
        y = features[0].new_zeros(len(rois), features[0].shape[1], size, size)
        for level, x in enumerate(features, 2):
            (own,) = torch.where(levels == level)
            y[own] = align(x, rois[own], 2.0**-level)
        return y

    return align if workload.function == "roi_align" else pyramid
