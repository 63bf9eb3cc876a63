"""Random calls of every public function against the oracle, each on a random algorithm.

CI runs a few seeded ones. Set MEGJAX_EXAMPLES to run more.
"""

import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import megjax
from tests import cases
from tests.backends import running_on
from tests.test_algorithms import pairs_for

KERNELS = "gpu" if jax.default_backend() == "gpu" else "interpreted"
BACKENDS = ["xla", "cpu", "cpu", KERNELS]
LAYOUTS = {1: ["NCW", "NWC"], 2: ["NCHW", "NHWC"], 3: ["NCDHW", "NDHWC"]}
BLOCKS = {"NCHW4": 4, "NCHW44": 4, "NCHW88": 8, "NCHW32": 32, "NCHW64": 64, "CHWN4": 4, "NHWCD4": 4}
DTYPES = ["float32", "float32", "bfloat16", "float16", "float64", "int8", "uint8"]

seeded = settings(
    max_examples=int(os.environ.get("MEGJAX_EXAMPLES", "8")),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


class Draw:
    """Uniform choices from one drawn seed. Every example is compiled, so each must be a new one."""

    def __init__(self, seed):
        self.rng = cases.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, count, low, high):
        return tuple(self.rng.integers(low, high + 1, count).tolist())

    def image(self, rank, layout, special=False, dtypes=DTYPES, sizes=None):
        channels = BLOCKS.get(layout) or self.pick(1, 1, 2, 3, 5, 8, 16, 20)
        shape = (self.pick(1, 2), channels, *(sizes or self.sizes(rank, 1, (40, 12, 5)[rank - 1])))
        dtype = self.pick(*dtypes)
        return (cases.nasty if special and "int" not in dtype else cases.noise)(*shape, dtype=dtype)


def pooling(draw):
    rank, kind = (
        draw.pick(1, 2, 2, 2, 3),
        draw.pick("max", "max", "avg", "avg", "adaptive_max", "adaptive_avg", "unpool"),
    )
    layout = draw.pick(*LAYOUTS[rank] * 5, *(BLOCKS if rank == 2 else ()))
    x = draw.image(rank, layout, special="max" in kind)
    if kind == "unpool":
        indices = draw.rng.integers(-2, 30, x.shape).astype(np.int32)
        return cases.case(
            f"max_unpool{rank}d",
            layout,
            x,
            indices,
            kernel_size=2,
            output_size=draw.sizes(rank, 1, 6),
        )
    options = {"return_indices": draw.pick(False, True)} if "max" in kind else {}
    if "adaptive" in kind:
        return cases.case(
            f"{kind}_pool{rank}d", layout, x, output_size=draw.sizes(rank, 1, 7), **options
        )
    kernel = draw.sizes(rank, 1, draw.pick(2, 3, 6))
    options |= {
        "kernel_size": kernel,
        "stride": draw.pick(None, 1, 2, draw.sizes(rank, 1, 4)),
        "padding": draw.pick(
            0, "SAME", "SAME_LOWER", tuple(draw.sizes(2, 0, k - 1) for k in kernel)
        ),
        "dilation": draw.pick(1, 1, draw.sizes(rank, 1, 3)),
        "ceil_mode": draw.pick(False, True),
    }
    if kind == "avg":
        options["count_include_pad"] = draw.pick(False, True)
    return cases.case(f"{kind}_pool{rank}d", layout, x, **options)


def sampling(draw):
    function = draw.pick("remap", "remap", "grid_sample", "warp_affine", "warp_perspective")
    rank = 2 if function == "warp_perspective" else draw.pick(2, 2, 2, 3)
    layout, size = draw.pick(*LAYOUTS[rank]), draw.sizes(rank, 3, 5 if rank == 2 else 3)
    interpolation = draw.pick("linear", "linear", "nearest", *["cubic"] * (rank == 2))
    # An integer result can be compared exactly only where the arithmetic is exact too.
    x = draw.image(
        rank,
        layout,
        dtypes=DTYPES
        if function == "remap" and interpolation != "cubic" and rank == 2
        else DTYPES[:5],
    )
    index = [draw.rng.integers(-1, 3, 3).astype(np.int32)] * (
        function != "grid_sample" and draw.pick(0, 0, 1)
    )
    items, wide = (
        draw.pick(1, 3 if index else len(x)),
        np.float64 if x.dtype == np.float64 else np.float32,
    )
    if function == "grid_sample":
        mode = interpolation if interpolation == "nearest" else "bi" + interpolation
        grid = cases.coordinates(items, *size, rank, low=-3, high=3).astype(wide)
        options = {
            "padding_mode": draw.pick("zeros", "border", "reflection"),
            "align_corners": draw.pick(False, True),
        }
        return cases.case(function, layout, x, grid, mode=mode, **options)
    options = {
        "interpolation": interpolation,
        "border": draw.pick("constant", "constant", "replicate", "reflect", "reflect_101", "wrap"),
        "fill_value": draw.pick(0.0, -2.5),
    }
    if function == "remap":
        return cases.case(
            function,
            layout,
            x,
            cases.coordinates(items, *size, rank).astype(wide),
            *index,
            **options,
        )
    matrix = cases.matrices(items, rank + (function == "warp_perspective"), rank + 1).astype(wide)
    return cases.case(function, layout, x, matrix, *index, output_size=size, **options)


def boxes(draw):
    function, layout = (
        draw.pick("roi_pool", "roi_align", "multiscale_roi_align"),
        draw.pick(*LAYOUTS[2]),
    )
    options, scale = {"output_size": draw.sizes(2, 1, 3)}, draw.pick(1.0, 0.25)
    mode = draw.pick("max", "average")
    # Interpolated samples that tie only in exact arithmetic may be told apart by rounding.
    is_pool, sizes = function == "roi_pool", (9, 11) if mode == "max" else None
    x = draw.image(
        2,
        layout,
        special=is_pool and mode == "max",
        dtypes=DTYPES if is_pool else DTYPES[:5],
        sizes=sizes,
    )[:, :5]
    rois = cases.boxes(3, scale).astype(np.float64 if x.dtype == np.float64 else np.float32)
    if not is_pool:
        options |= {"sampling_ratio": draw.pick(1, 2, 0, (3, 2)), "aligned": draw.pick(False, True)}
        rois[:, 1:] += draw.rng.uniform(0, 0.01, (len(rois), 4))
    if function != "multiscale_roi_align":
        return cases.case(function, layout, x, rois, mode=mode, spatial_scale=scale, **options)
    pyramid = [x, x[:, :, ::2, ::2].copy()]
    return cases.case(
        function,
        layout,
        pyramid,
        rois,
        spatial_scales=(scale, scale / 2),
        canonical_size=20,
        canonical_level=3,
        **options,
    )


def repeating(draw):
    x = cases.noise(*draw.sizes(draw.pick(1, 2, 3), 1, 4), dtype=draw.pick(*DTYPES))
    axis = int(draw.rng.integers(-x.ndim, x.ndim))
    return draw.pick(
        cases.case("repeat", None, x, repeats=draw.pick(1, 3), axis=draw.pick(None, axis)),
        cases.case("repeat", None, x, times=draw.sizes(x.ndim, 1, 3)),
        cases.case("repeat", None, x, repeats=draw.sizes(x.shape[axis], 0, 3), axis=axis),
        cases.case("tile", None, x, reps=draw.sizes(draw.pick(1, 2, 4), 1, 3)),
    )


@pytest.mark.parametrize("family", [pooling, sampling, boxes, repeating])
@seeded
@given(seed=st.integers(0, 2**32))
def test_random_calls_match_the_oracle(family, seed):
    draw = Draw(seed)
    case = family(draw)
    try:
        assert case.result is not None
    except ValueError:
        with pytest.raises(ValueError, match="window"):
            case(*case.arrays)
        assume(False)
    backend = draw.pick(*BACKENDS)
    name = draw.pick(*sorted({name for _, name in pairs_for(case, backend)}) or ["xla"])
    with running_on(backend, name):
        case.check(f"{case} on {name}")


@seeded
@given(seed=st.integers(0, 2**32))
def test_convert_layout_matches_the_definitions(seed):
    draw = Draw(seed)
    x, (source, target) = cases.noise(2, 64, 3, 5), (draw.pick(*LAYOUTS[2], *BLOCKS) for _ in "st")
    np.testing.assert_array_equal(
        megjax.convert_layout(cases.arrange(x, source), source, target), cases.arrange(x, target)
    )


@seeded
@given(seed=st.integers(0, 2**32))
def test_affine_grid_transforms_the_pixel_centres(seed):
    draw = Draw(seed)
    size, corners = draw.sizes(draw.pick(2, 3), 2, 6), draw.pick(False, True)
    theta = cases.noise(2, len(size), len(size) + 1)
    axes = [np.linspace(-1, 1, n) * (1 if corners else 1 - 1 / n) for n in size]
    centres = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size)], -1)
    want = np.einsum("nij,...j->n...i", theta, centres)
    cases.assert_close(megjax.affine_grid(theta, (2, 1, *size), align_corners=corners), want)
