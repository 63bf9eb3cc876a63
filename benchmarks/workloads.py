"""What to time: shapes from real models, and a seeded draw of random ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import megjax

FAMILIES = ("pooling", "sampling", "roi", "repeat")
PYRAMID_SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


@dataclass(frozen=True)
class Workload:
    """One call.

    Attributes:
      shape: channels-first, whatever the layout.
      roughness: the standard deviation, in pixels, of the noise on a sampler's smooth map.
      degrees: how far a 2-D warp's matrices also turn about the image's centre.
    """

    name: str
    function: str
    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)
    layout: str = "NCHW"
    dtype: str = "float32"
    boxes: int = 0
    roughness: float = 0
    degrees: float = 0

    @property
    def family(self) -> str:
        if "roi" in self.function:
            return "roi"
        if "pool" in self.function:
            return "pooling"
        return "repeat" if self.function in ("repeat", "tile", "convert_layout") else "sampling"

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    @property
    def channels_last(self) -> bool:
        return self.layout.endswith("C")

    @property
    def plain_layout(self) -> str:
        return "NC" + "DHW"[-self.rank :]

    @property
    def differentiated(self) -> int:
        """How many leading arrays get a gradient."""
        if self.function == "multiscale_roi_align":
            return len(PYRAMID_SCALES)
        return 2 if self.family == "sampling" and self.function != "affine_grid" else 1

    def __str__(self) -> str:
        shape = "x".join(map(str, self.shape))
        name = f"{self.name} rough" if self.roughness else self.name
        return f"{name} {self.function} {shape} {self.layout} {self.dtype}"

    def arrange(self, array: Any) -> np.ndarray:
        """From channels-first to the layout."""
        if self.function == "affine_grid":
            return np.asarray(array)
        return np.array(megjax.convert_layout(array, self.plain_layout, self.layout))

    def channels_first(self, array: Any) -> np.ndarray:
        return np.array(megjax.convert_layout(array, self.layout, self.plain_layout))

    def per_axis(self, counts: tuple[int, ...]) -> tuple[int, ...]:
        """Counts for channels-first axes, in the layout's order."""
        return (counts[0], *counts[2:], counts[1]) if self.channels_last else counts

    def call(self, *arrays: Any) -> Any:
        function, options = getattr(megjax, self.function), self.options
        if self.function == "multiscale_roi_align":
            return function(arrays[:-1], arrays[-1], layout=self.layout, **options)
        if self.function in ("repeat", "tile"):
            return function(
                *arrays, **{key: self.per_axis(counts) for key, counts in options.items()}
            )
        if self.function == "convert_layout":
            return function(*arrays, self.layout, "NCHW" if self.channels_last else "NHWC")
        if self.function == "affine_grid":
            return function(*arrays, self.shape)
        return function(*arrays, layout=self.layout, **options)

    def mapped(self, *arrays: Any) -> Any:
        """The same result from `vmap`: over the boxes, with shared features, or over the batch."""
        shared = len(arrays) - 1 if self.family == "roi" else 0
        single = replace(self, shape=(1, *self.shape[1:]))
        axes = [None] * shared + [0] * (len(arrays) - shared)
        own = [array[:, None] for array in arrays[shared:]]
        return jax.vmap(single.call, axes)(*arrays[:shared], *own)[:, 0]

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        batch, channels, *sizes = self.shape

        def image(shape: tuple[int, ...]) -> np.ndarray:
            arranged = jax.eval_shape(
                lambda: megjax.convert_layout(jnp.zeros(shape), self.plain_layout, self.layout)
            )
            values = rng.random(arranged.shape, np.float32)
            return (255 * values if self.dtype == "uint8" else values).astype(
                self.dtype, copy=False
            )

        if self.function == "affine_grid":
            return [_matrices(rng, batch, [2] * self.rank)[:, :-1]]
        if self.function == "multiscale_roi_align":
            shapes = [(batch, channels, *(-(-n // 2**k) for n in sizes)) for k in range(4)]
            return [*map(image, shapes), _boxes(rng, self.boxes, batch, 4 * np.array(sizes))]
        x = image(self.shape)
        if self.family == "roi":
            return [x, _boxes(rng, self.boxes, batch, np.array(sizes))]
        if "unpool" in self.function:
            pool = getattr(megjax, self.function.replace("unpool", "pool"))
            return [np.array(a) for a in pool(x, 2, return_indices=True, layout=self.layout)]
        if self.function.startswith("warp"):
            matrices = _matrices(rng, batch, sizes)
            matrices = matrices @ _rotation(self.degrees, sizes) if self.degrees else matrices
            return [x, matrices[:, : self.rank + ("persp" in self.function)]]
        if self.family == "sampling":
            flow = _flow(rng, batch, sizes)
            flow += self.roughness * rng.standard_normal(flow.shape, np.float32)
            return [
                x,
                flow if self.function == "remap" else (2 * flow + 1) / np.float32(sizes[::-1]) - 1,
            ]
        return [x]


def _flow(rng: np.random.Generator, batch: int, sizes: list[int]) -> np.ndarray:
    pixels = np.stack(np.indices(sizes, np.float32)[::-1], -1)
    phases = rng.uniform(0, 6, (batch, *[1] * len(sizes), len(sizes))).astype(np.float32)
    return np.ascontiguousarray(pixels + 4 * np.sin(pixels[..., ::-1] / 23 + phases))


def _matrices(rng: np.random.Generator, batch: int, sizes: list[int]) -> np.ndarray:
    spread = np.full((len(sizes) + 1,) * 2, 0.05)
    spread[:-1, -1], spread[-1] = 0.05 * min(sizes), 0.05 / max(sizes)
    return (np.eye(len(spread)) + spread * rng.normal(size=(batch, *spread.shape))).astype(
        np.float32
    )


def _rotation(degrees: float, sizes: list[int]) -> np.ndarray:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix, centre = np.eye(3, dtype=np.float32), np.array(sizes[::-1]) / 2
    matrix[:2, :2] = [[cosine, -sine], [sine, cosine]]
    matrix[:2, 2] = centre - matrix[:2, :2] @ centre
    return matrix


def _boxes(rng: np.random.Generator, count: int, batch: int, sizes: np.ndarray) -> np.ndarray:
    extent = (
        np.exp(rng.uniform(np.log(0.05), np.log(0.6), (count, 1)))
        * rng.uniform(0.7, 1.4, (count, 2))
        * sizes[::-1]
    )
    corner = rng.random((count, 2)) * (sizes[::-1] - extent)
    return np.c_[np.sort(rng.integers(batch, size=count)), corner, corner + extent].astype(
        np.float32
    )


def _window(kernel_size: int, stride: int, padding: int = 0) -> dict[str, Any]:
    return {"kernel_size": kernel_size, "stride": stride, "padding": padding}


_CONSTANT, _SEVEN = {"border": "constant"}, {"output_size": 7}
_HALF, _BYTES = ("float32", "bfloat16"), ("float32", "bfloat16", "uint8")

# Each with the dtypes to run it in.
_MODELS: list[tuple[Workload, tuple[str, ...]]] = [
    (Workload("ResNet", "max_pool2d", (8, 64, 112, 112), _window(3, 2, 1)), _BYTES),
    (Workload("U-Net", "max_pool2d", (4, 64, 128, 128), _window(2, 2)), _HALF),
    (Workload("DenseNet", "avg_pool2d", (8, 128, 56, 56), _window(2, 2)), _BYTES),
    (Workload("Inception", "avg_pool2d", (8, 192, 35, 35), _window(3, 1, 1)), _HALF),
    (Workload("RAFT", "remap", (4, 64, 128, 128), _CONSTANT), _HALF),
    (Workload("1080p", "remap", (1, 3, 1080, 1920), _CONSTANT), _BYTES),
    (Workload("Faster R-CNN", "roi_pool", (2, 256, 50, 68), _SEVEN, boxes=256), _HALF),
    (Workload("Mask R-CNN", "roi_align", (2, 256, 50, 68), _SEVEN, boxes=256), _HALF),
    (Workload("FPN", "repeat", (8, 64, 56, 56), {"times": (1, 1, 2, 2)}), _BYTES),
    *(
        (workload, ("float32",))
        for workload in (
            Workload("tiny", "max_pool2d", (1, 16, 16, 16), _window(2, 2)),
            Workload("10x ResNet", "max_pool2d", (80, 64, 112, 112), _window(3, 2, 1)),
            Workload("VGG", "max_pool2d", (2, 64, 224, 224), _window(2, 2)),
            Workload("VGG", "max_pool2d", (8, 512, 28, 28), _window(2, 2)),
            Workload("stride 3", "max_pool2d", (8, 64, 112, 112), _window(3, 3)),
            Workload("YOLO 5", "max_pool2d", (8, 256, 20, 20), _window(5, 1, 2)),
            Workload("YOLO 13", "max_pool2d", (8, 256, 20, 20), _window(13, 1, 6)),
            Workload("GoogLeNet", "max_pool2d", (16, 832, 7, 7), _window(3, 1, 1)),
            Workload("31x31", "max_pool2d", (2, 16, 64, 64), _window(31, 1, 15)),
            Workload("audio", "max_pool1d", (8, 64, 4000), _window(4, 4)),
            Workload("audio", "avg_pool1d", (8, 64, 4000), _window(3, 2, 1)),
            Workload("Autoformer", "avg_pool1d", (128, 7, 720), _window(25, 1, 12)),
            Workload("SSIM", "avg_pool2d", (8, 3, 256, 256), _window(11, 1)),
            Workload("3D U-Net", "max_pool3d", (1, 32, 32, 64, 64), _window(2, 2)),
            Workload("video", "avg_pool3d", (1, 32, 16, 56, 56), _window(3, 2, 1)),
            Workload("global", "adaptive_avg_pool2d", (32, 512, 7, 7), {"output_size": 1}),
            Workload("PSPNet", "adaptive_avg_pool2d", (2, 256, 65, 65), {"output_size": 6}),
            Workload("SPP", "adaptive_max_pool2d", (8, 256, 26, 26), {"output_size": 4}),
            Workload("SPP", "adaptive_max_pool2d", (2, 32, 200, 200), {"output_size": 3}),
            Workload("text", "adaptive_max_pool1d", (32, 256, 200), {"output_size": 1}),
            Workload("audio", "adaptive_avg_pool1d", (8, 128, 1000), {"output_size": 64}),
            Workload(
                "video", "adaptive_avg_pool3d", (4, 256, 8, 14, 14), {"output_size": (1, 7, 7)}
            ),
            Workload("video", "adaptive_max_pool3d", (4, 64, 8, 27, 27), {"output_size": 4}),
            Workload("SegNet", "max_unpool2d", (4, 64, 96, 128), {"kernel_size": 2}),
            Workload("audio", "max_unpool1d", (8, 64, 4000), {"kernel_size": 2}),
            Workload("volume", "max_unpool3d", (1, 16, 32, 64, 64), {"kernel_size": 2}),
            Workload("tiny", "remap", (1, 3, 32, 32)),
            Workload("10x RAFT", "remap", (40, 64, 128, 128), _CONSTANT),
            Workload("labels", "remap", (4, 1, 512, 512), {"interpolation": "nearest"}),
            Workload("photo", "remap", (2, 3, 256, 256), {"interpolation": "cubic"}),
            Workload("deformable", "remap", (4, 16, 96, 96), _CONSTANT, roughness=2),
            Workload("PWC-Net", "grid_sample", (4, 32, 96, 128)),
            Workload("VoxelMorph", "grid_sample", (1, 1, 64, 96, 96)),
            Workload("augment", "warp_affine", (16, 3, 224, 224), {"output_size": (224, 224)}),
            Workload(
                "rotate", "warp_affine", (4, 3, 500, 500), {"output_size": (500, 500)}, degrees=30
            ),
            Workload("rectify", "warp_perspective", (2, 3, 480, 640), {"output_size": (480, 640)}),
            Workload("STN", "affine_grid", (16, 3, 224, 224)),
            Workload("tiny", "roi_pool", (1, 16, 20, 20), _SEVEN, boxes=8),
            Workload("10x boxes", "roi_align", (2, 256, 50, 68), _SEVEN, boxes=2560),
            Workload(
                "adaptive", "roi_align", (2, 64, 50, 68), _SEVEN | {"sampling_ratio": 0}, boxes=256
            ),
            Workload(
                "FPN",
                "multiscale_roi_align",
                (1, 128, 152, 200),
                _SEVEN | {"spatial_scales": PYRAMID_SCALES},
                boxes=512,
            ),
            Workload("heads", "repeat", (4, 8, 256, 64), {"times": (1, 4, 1, 1)}),
            Workload("mosaic", "tile", (8, 16, 64, 64), {"reps": (1, 1, 2, 3)}),
            Workload("features", "convert_layout", (8, 64, 56, 56)),
        )
    ),
]


def _layouts(workload: Workload) -> Iterator[Workload]:
    yield replace(workload, layout=workload.plain_layout)
    if workload.function != "affine_grid":
        yield replace(workload, layout="N" + "DHW"[-workload.rank :] + "C")
    if workload.name in ("ResNet", "Inception", "YOLO 13") and workload.dtype == "float32":
        yield replace(workload, layout="NCHW88")


def from_models(scale: int = 1) -> Iterator[Workload]:
    """`scale` multiplies the batch and the boxes, to fill a GPU, and so replaces the 10x rows."""
    for workload, dtypes in _MODELS:
        if scale >= 10 and "10x" in workload.name:
            continue
        times = 1 if workload.name == "tiny" else scale
        shape = (workload.shape[0] * times, *workload.shape[1:])
        for dtype in dtypes:
            yield from _layouts(
                replace(workload, shape=shape, boxes=workload.boxes * times, dtype=dtype)
            )


def at_random(seed: int, count: int, scale: int = 1) -> Iterator[Workload]:
    """`count` shapes per family, in both layouts."""
    rng = np.random.default_rng(seed)

    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    def shape(channels: int, largest: float) -> tuple[int, ...]:
        batch = pick(1, 2, 3, 4, 8)
        side = np.sqrt(np.exp(rng.uniform(np.log(1e5), np.log(largest))) / (batch * channels))
        return (
            batch * scale,
            channels,
            *(max(int(side * rng.uniform(0.8, 1.25)), 9) for _ in "hw"),
        )

    for _ in range(count):
        window = _window(
            *pick(
                (2, 2, 0),
                (3, 2, 1),
                (3, 2, 0),
                (3, 1, 1),
                (3, 3, 0),
                (4, 4, 0),
                (5, 1, 2),
                (5, 2, 2),
                (9, 1, 4),
            )
        )
        pooled, sampled = (
            shape(pick(3, 16, 24, 48, 96, 160), 6e6),
            shape(pick(1, 2, 3, 3, 8, 16, 48, 128), 4e6),
        )
        bins = {"output_size": pick(3, 7, 7, 14)}
        for workload in (
            Workload("random", pick("max_pool2d", "avg_pool2d"), pooled, window),
            Workload(
                "random",
                "remap",
                sampled,
                {"border": pick("constant", "replicate", "reflect_101")},
                roughness=pick(0, 0, 2),
            ),
            Workload(
                "random",
                pick("roi_pool", "roi_align"),
                shape(pick(16, 48, 128, 256), 3e6),
                bins,
                boxes=scale * int(rng.integers(8, 300)),
            ),
            Workload(
                "random",
                "repeat",
                shape(pick(3, 32, 96), 1.5e6),
                {"times": (1, 1, pick(1, 2, 3), pick(2, 3, 4))},
            ),
        ):
            yield from _layouts(workload)
