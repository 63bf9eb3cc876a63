"""OpenCV, forward only. It takes one image at a time, and for channels-first data one plane."""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from benchmarks.timing import Runner
from benchmarks.workloads import Workload


def runners(workload: Workload, arrays: list[Any], cotangent: Any) -> Iterator[tuple[str, Runner]]:
    if cotangent is not None or workload.dtype == "bfloat16" or workload.rank != 2:
        return
    if workload.function not in ("remap", "warp_affine", "warp_perspective"):
        return
    x, where = arrays
    flags = getattr(cv2, "INTER_" + workload.options.get("interpolation", "linear").upper())
    border = getattr(cv2, "BORDER_" + workload.options.get("border", "replicate").upper())

    def sample(image: np.ndarray, own: np.ndarray) -> np.ndarray:
        if workload.function == "remap":
            return cv2.remap(image, own, None, flags, borderMode=border)
        warp = cv2.warpAffine if workload.function == "warp_affine" else cv2.warpPerspective
        return warp(
            image, own, workload.shape[:1:-1], flags=flags | cv2.WARP_INVERSE_MAP, borderMode=border
        )

    def call() -> list[np.ndarray]:
        batches = x[:, None] if workload.channels_last else x
        return [
            sample(image, own)
            for images, own in zip(batches, where, strict=True)
            for image in images
        ]

    yield "OpenCV", Runner(call, arrays=lambda images: [np.stack(images).reshape(x.shape)])
