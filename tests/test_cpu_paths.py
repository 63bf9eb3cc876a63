"""The CPU paths that the shared cases are too small, or too tame, to reach."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import megjax
from megjax.core import cpu, prefetch
from megjax.pooling import cpu as cpu_pooling
from megjax.roi.cpu import arrays
from megjax.sampling.cpu import coordinates_gradient, image_gradient
from tests import oracle
from tests.backends import running_on
from tests.cases import arrange, assert_close, boxes, case, coordinates, nasty, noise, smooth_map

rng = np.random.default_rng(0)
needs_loops = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="needs compiled loops")


@needs_loops
@pytest.mark.parametrize("algorithm", ["cpu_gather_planes", "cpu_gather_rows"])
def test_thousands_of_pixels_that_share_their_cells_all_count(algorithm):
    x = np.zeros((2, 2, 4, 5), np.float32)
    positions = (rng.integers(-96, 320, (2, 50, 47, 2)) / 64).astype(np.float32)
    cotangent = rng.normal(size=(2, 2, 50, 47)).astype(np.float32)
    with running_on("cpu", algorithm):
        (gradient,) = jax.linear_transpose(lambda x: megjax.remap(x, positions), x)(cotangent)
    assert_close(gradient, oracle.remap(x, positions).gradient(cotangent.astype(np.float64)))


@pytest.mark.parametrize(
    ("layout", "channels"),
    [("NCHW", 3), ("NHWC", 8), pytest.param("NHWC", 3, marks=pytest.mark.quick)],
)
def test_reading_ahead_in_a_large_image_changes_nothing(layout, channels):
    x = arrange(noise(2, channels, 410, 430), layout)
    x.flat[::100_003] = np.nan
    x.flat[50::100_003] = np.inf
    positions, cotangent = smooth_map(2, 410, 430), noise(*x.shape)

    def run(backend):
        def step(*operands):
            y, pullback = jax.vjp(partial(megjax.remap, layout=layout), *operands)
            return y, *pullback(cotangent)

        with running_on(backend):
            return jax.jit(step)(x, positions)

    (y, to_image, to_map), want = run("cpu"), run("xla")
    assert_close(y, want[0])
    assert_close(to_image, want[1])
    # A slope that touches NaN or infinity has no agreed value.
    defined = np.isfinite(want[2])
    assert_close(to_map[defined], want[2][defined])


@pytest.mark.quick
@pytest.mark.parametrize(("size", "return_indices"), [(1, False), (1, True), (2, True)])
def test_the_maximum_of_many_cells_keeps_nan(size, return_indices):
    x = noise(4, 16, 53, 146)
    x[::2, :, 20, 30] = np.nan
    case("adaptive_max_pool2d", "NCHW", x, output_size=size, return_indices=return_indices).check(
        gradients=0
    )


LONG_WINDOWS = [
    ("adaptive_{}_pool1d", (2, 3, 1013), {"output_size": 7}),
    ("adaptive_{}_pool1d", (1, 5, 9001), {"output_size": 1}),
    ("adaptive_{}_pool2d", (1, 17, 83, 140), {"output_size": (3, 4)}),
    ("adaptive_{}_pool2d", (2, 2, 9, 131), {"output_size": (7, 5)}),
    ("adaptive_{}_pool3d", (1, 4, 53, 3, 59), {"output_size": 2}),
    ("{}_pool1d", (2, 6, 700), {"kernel_size": 130, "stride": 90, "padding": 60}),
    ("{}_pool2d", (1, 3, 75, 7), {"kernel_size": (33, 3), "stride": (20, 1), "padding": (0, 1)}),
    ("{}_pool2d", (1, 2, 70, 101), {"kernel_size": (31, 45), "ceil_mode": True}),
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("function", "shape", "options"), LONG_WINDOWS)
def test_long_windows_are_pooled_in_chunks(function, shape, options, kind, channels_last):
    # Maxima tie, so each window has to find its first one across chunks.
    x, axes = np.round(noise(*shape)), "DHW"[2 - len(shape) :]
    x[:, 0] = -np.inf
    x[0, 1].flat[::401] = np.nan
    layout = f"N{axes}C" if channels_last else f"NC{axes}"
    indices = {"return_indices": True} if kind == "max" else {}
    with running_on("cpu", "cpu_passes"):
        case(function.format(kind), layout, x, **options, **indices).check(gradients=0)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "window"),
    [
        ("NCHW", (1, 2, 19, 21), "float32", (13, 1, 6)),
        ("NHWC", (1, 16, 13, 12), "bfloat16", (11, 2, 5)),
    ],
)
def test_passes_route_the_gradient_of_crowded_maxima(layout, shape, dtype, window):
    options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    maximum = case("max_pool2d", layout, np.round(noise(*shape)).astype(dtype), **options)
    with running_on("cpu", "cpu"):
        *_, record = megjax.explain(maximum.forward_and_backward, *maximum.arrays)
        assert (record.primitive, record.algorithm) == ("max_pool_backward", "cpu_passes")
        maximum.check_input_gradient()


@pytest.mark.parametrize(
    ("function", "layout", "dtype", "options"),
    [
        ("adaptive_avg_pool2d", "NHWC", "uint8", {"output_size": (2, 3)}),
        ("adaptive_avg_pool2d", "NCHW", "int8", {"output_size": 1}),
        ("avg_pool2d", "NCHW", "int8", {"kernel_size": 18, "stride": 9, "padding": 5}),
    ],
)
def test_large_integer_averages_round_ties_away_from_zero(function, layout, dtype, options):
    x = noise(2, 3, 44, 71, dtype=dtype)
    x[0, 0] = np.where(np.arange(44)[:, None] % 2, 126, 127)
    x[0, 1] = ~x[0, 0]
    with running_on("cpu", "cpu_passes"):
        case(function, layout, x, **options).check()


@pytest.mark.parametrize(
    ("shape", "dtype", "size"),
    [((2, 8, 101), "float32", 4), ((1, 8, 333), "bfloat16", 40), ((3, 16, 700), "float64", 9)],
)
def test_segments_of_an_adaptive_gradient_cross_from_plane_to_plane(shape, dtype, size):
    average = case("adaptive_avg_pool1d", "NCW", noise(*shape, dtype=dtype), output_size=size)
    average.cotangent[0, 1, [0, -1]] = np.inf, np.nan
    with running_on("cpu", "cpu"), jax.enable_x64(dtype == "float64"):
        *_, record = megjax.explain(average.forward_and_backward, *average.arrays)
        assert record.algorithm == "cpu_segments"
        average.check_input_gradient()


@pytest.mark.parametrize("dtype", [pytest.param(np.uint8, marks=pytest.mark.quick), jnp.bfloat16])
@pytest.mark.parametrize("dilation", [1, 3])
def test_long_windows_keep_narrow_values_exact(dtype, dilation):
    x = rng.integers(0, 200, (2, 3, 500)).astype(dtype)
    window = {"kernel_size": 67, "stride": 71, "dilation": dilation, "return_indices": True}
    with running_on("cpu", "cpu_passes"):
        case("max_pool1d", "NCW", x, **window).check(gradients=0)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "window"),
    [
        pytest.param("NCHW", (1, 2, 19, 70), "float32", (13, 1, 6, 1), marks=pytest.mark.quick),
        ("NWC", (2, 3, 400), "float32", (157, 3, 70, 1)),
        ("NCW", (1, 2, 90), "float16", (17, 2, 8, 3)),
        ("NHWC", (1, 16, 21, 20), "bfloat16", ((19, 1), (2, 1), 0, 1)),
        ("NHWC", (1, 2, 23, 21), "int8", ((17, 18), 1, (8, 3), 1)),
    ],
)
def test_long_windows_that_overlap_are_built_from_shorter_ones(layout, shape, dtype, window):
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True))
    pool, x = f"_pool{len(shape) - 2}d", np.round(noise(*shape)).astype(dtype)
    # Maxima tie with each other, and with the padding.
    x[0, 0] = -128 if dtype == "int8" else -np.inf
    if dtype != "int8":
        x[0, 1] = rng.choice(np.float32([-2, -0.0, 0]), shape[2:])
        x[-1, -1].flat[[7, 9, -3]] = -np.nan, np.nan, np.inf
    with running_on("cpu", "cpu_ladder"):
        maximum = case("max" + pool, layout, x, **options, ceil_mode=True, return_indices=True)
        (record,) = megjax.explain(maximum, *maximum.arrays)
        assert record.algorithm == "cpu_ladder"
        maximum.check(gradients=0)
        case("max" + pool, layout, x, **options).check(gradients=0)
        case("avg" + pool, layout, noise(*shape, dtype=dtype), **options, ceil_mode=True).check()


@pytest.mark.parametrize(
    ("layout", "shape", "window"),
    [
        ("NCW", (2, 2, 40), {"kernel_size": 5, "stride": 1, "padding": 2}),
        ("NWC", (2, 3, 41), {"kernel_size": 8, "stride": 2, "padding": 3, "ceil_mode": True}),
        ("NCW", (1, 2, 30), {"kernel_size": 4, "stride": 1, "padding": 1, "dilation": 3}),
        ("NHWC", (2, 3, 9, 21), {"kernel_size": (2, 4), "stride": (2, 1)}),
        # Long enough to be concatenated.
        ("NCW", (2, 2, 70), {"kernel_size": 3, "stride": 2, "padding": 1}),
    ],
)
def test_rows_are_read_from_a_padded_copy(layout, shape, window):
    pool = f"_pool{len(shape) - 2}d"
    with running_on("cpu", "cpu_passes"):
        case("max" + pool, layout, nasty(*shape), **window, return_indices=True).check()
        case("avg" + pool, layout, noise(*shape), **window).check()


@pytest.mark.parametrize(
    ("layout", "shape", "window"),
    [
        pytest.param("NCHW", (1, 3, 4, 5), (3, 1, 1, 1), marks=pytest.mark.quick),
        ("NCHW", (2, 2, 7, 11), (3, 2, 1, 1)),
        ("NCHW", (1, 3, 6, 7), (2, 1, 1, 2)),
        ("NCHW", (1, 3, 4, 4), (2, 1, 0, 1)),
        ("NWC", (3, 2, 9), (9, 1, 4, 1)),
        # So many that they are joined.
        ("NCHW", (2, 48, 3, 3), (3, 1, 1, 1)),
        ("NCW", (2, 32, 6), (3, 2, 1, 1)),
    ],
)
def test_reading_beyond_a_row_lets_nothing_in_from_its_neighbours(layout, shape, window):
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), window, strict=True))
    pool = f"_pool{len(shape) - 2}d"
    with running_on("cpu", "cpu_overrunning"):
        maximum = case("max" + pool, layout, nasty(*shape), **options, return_indices=True)
        (record,) = megjax.explain(maximum, *maximum.arrays)
        assert record.algorithm == "cpu_overrunning"
        maximum.check()
        case("avg" + pool, layout, nasty(*shape), **options).check()


@pytest.mark.parametrize(
    ("layout", "shape", "kernel_size", "stride", "padding"),
    [
        ("NCHW", (2, 2, 9, 20), (3, 1), (2, 1), (1, 0)),
        ("NCHW", (2, 2, 25, 3), (5, 1), 1, (2, 0)),
        ("NHWC", (2, 3, 4, 9), (1, 3), (1, 2), (0, 1)),
        ("NDHWC", (1, 2, 3, 7, 5), (1, 2, 1), 1, (0, 1, 0)),
        ("NCHW", (1, 2, 3, 4), 1, 1, 0),
    ],
)
def test_axes_that_are_only_copied_take_no_pass(layout, shape, kernel_size, stride, padding):
    window = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    pool = f"_pool{len(shape) - 2}d"
    with running_on("cpu", "cpu_passes"):
        case("max" + pool, layout, nasty(*shape), **window, return_indices=True).check()
        case("avg" + pool, layout, noise(*shape), **window).check()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_large_batch_is_pooled_in_slabs_that_may_overlap(layout, monkeypatch):
    monkeypatch.setattr(cpu_pooling, "FRESH_PAGES_BYTES", 0)
    monkeypatch.setattr(cpu_pooling, "_SLAB_BYTES", 3000)
    x, window = noise(7, 5, 9, 8), {"kernel_size": 5, "stride": 1, "padding": 2}
    with running_on("cpu", "cpu_passes"):
        maximum = case("max_pool2d", layout, x, **window, return_indices=True)
        assert "while" in jax.jit(lambda x: maximum(x)).lower(*maximum.arrays).as_text()
        maximum.check()
        case("avg_pool2d", layout, x, **window).check()


@pytest.mark.parametrize("window", [(3, 2, 1), (3, 3, 1), (2, 2, 0), (4, 1, 0), (3, 1, (1, 0))])
def test_rows_of_between_one_and_two_vectors_are_pooled(window):
    options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    with running_on("cpu", "cpu_passes"):
        case("max_pool2d", "NHWC", nasty(2, 10, 7, 9), **options, return_indices=True).check()
        case("avg_pool2d", "NHWC", noise(2, 10, 7, 9), **options).check()


@pytest.mark.parametrize("size", [(5, 5), (2, 42), (6, 42)])
def test_a_max_gradient_is_routed_in_bytes_only_where_they_cannot_wrap_into_a_row(size):
    window = {"kernel_size": size, "stride": (1, size[1] // 2), "padding": (1, 0)}
    with running_on("cpu", "cpu_passes"):
        case("max_pool2d", "NHWC", nasty(1, 32, 7, 64), **window).check()


def test_a_max_gradient_of_crowded_windows_is_scattered_across_the_planes():
    with running_on("cpu", "cpu_scatter"):
        case("max_pool2d", "NCHW", nasty(9, 8, 8, 9), kernel_size=9, stride=1, padding=4).check()


def test_a_max_gradient_in_half_precision_is_scattered_bit_for_bit():
    with running_on("cpu", "cpu_scatter"):
        case("max_pool2d", "NHWC", nasty(2, 3, 9, 11, dtype="bfloat16"), kernel_size=3).check()


@pytest.mark.parametrize("dtype", [pytest.param(jnp.bfloat16, marks=pytest.mark.quick), np.float16])
@pytest.mark.parametrize("stride", [1, 3])
def test_the_bits_of_half_precision_order_zeros_negatives_and_nan_of_either_sign(dtype, stride):
    specials = np.float32([-np.inf, -3, -1.5, -0.0, 0, 2, np.inf, np.nan, -np.nan])
    odds = np.array([30, 20, 20, 10, 10, 4, 2, 2, 2]) / 100
    x = rng.choice(specials, (2, 16, 30), p=odds).astype(dtype)
    window = {"kernel_size": 3, "stride": stride, "padding": 1, "return_indices": True}
    with running_on("cpu", "cpu_passes"):
        case("max_pool1d", "NWC", x, **window).check()


def test_reading_ahead_keeps_the_zeros_and_other_values_of_an_integer_image():
    x = rng.integers(0, 3, (2, 1, 1500, 1450), np.uint8)
    positions = np.stack(np.indices((1500, 1450), np.float32)[::-1], -1)[None]
    with running_on("cpu"):
        np.testing.assert_array_equal(megjax.remap(x, positions, interpolation="nearest"), x)


@pytest.mark.parametrize(
    ("function", "layout", "shape", "dtype"),
    [
        ("max_pool2d", "NCHW", (2, 3, 7, 131), jnp.float32),
        ("max_pool2d", "NHWC", (1, 256, 5, 7), jnp.bfloat16),
        ("avg_pool2d", "NCHW", (1, 2, 7, 515), jnp.uint8),
    ],
)
def test_reading_ahead_of_windows_changes_nothing(monkeypatch, function, layout, shape, dtype):
    monkeypatch.setattr(prefetch, "_POOLED_BYTES", 0)
    x = rng.integers(0, 256, shape, dtype) if dtype == jnp.uint8 else nasty(*shape).astype(dtype)
    with running_on("cpu", "cpu_passes"):
        case(function, layout, x, kernel_size=3, stride=2).check()


@pytest.mark.parametrize("width", [130, 14])
def test_unpooling_long_and_ragged_rows(monkeypatch, width):
    monkeypatch.setattr(prefetch, "_POOLED_BYTES", 0)
    pooled = map(np.array, megjax.max_pool2d(noise(2, 3, 4, width), 2, return_indices=True))
    with running_on("cpu", "cpu_windows"):
        case("max_unpool2d", "NCHW", *pooled, kernel_size=2, output_size=(4, width)).check()


def test_many_small_warps_join_their_lines():
    matrices = (np.eye(3) + rng.integers(-4, 5, (8, 3, 3)) / 256).astype(np.float32)[:, :2]
    matrices[..., 2] += 1 / 3
    with running_on("cpu"):
        case("warp_affine", "NCHW", noise(8, 2, 6, 5), matrices, output_size=(6, 7)).check()


def test_the_image_gradient_counts_each_pixel_once_where_its_runs_overlap(monkeypatch):
    # Runs of 8 pixels, out of 30, with 4 corners of 2 channels each.
    monkeypatch.setattr(image_gradient, "_RUN_BYTES", 8 * 4 * 2 * 4)
    with running_on("cpu", "cpu_scatter"):
        case("remap", "NHWC", noise(2, 2, 5, 6), coordinates(2, 3, 5, 2)).check_input_gradient()


@pytest.mark.parametrize("channels", [pytest.param(4, marks=pytest.mark.quick), 16, 12, 40])
def test_a_tap_without_weight_hides_nan_in_rows_of_any_length(channels):
    x = noise(1, 2, 3, channels)
    x[0, 0, 1], x[0, 1, 0], x[0, 1, 2] = np.nan, np.inf, -np.inf
    positions = np.float32([[[[0, 0], [1, 1], [2, 1], [-1, 0], [2.5, 0], [0, 0.5]]]])
    want = [x[0, 0, 0], x[0, 1, 1], x[0, 1, 2], 0 * x[0, 0, 0], x[0, 0, 2] / 2, x[0, 1, 0]]
    with running_on("cpu", "cpu_rows"):
        y = megjax.remap(x, positions, border="constant", layout="NHWC")
    np.testing.assert_array_equal(y[0, 0], want)


@pytest.mark.parametrize(
    ("interpolation", "border", "size"),
    [
        ("linear", "reflect", (1, 9)),
        ("cubic", "reflect_101", (7, 9)),
        ("cubic", "constant", (7, 9)),
        ("linear", "replicate", (3, 4, 5)),
    ],
)
def test_long_rows_hide_infinity_from_taps_without_weight(interpolation, border, size):
    x = noise(1, 72, *size)
    x[rng.random(x.shape) < 0.05] = np.inf
    positions = np.float32(rng.integers(-16, 32, (1, *[8] * len(size), len(size))) / 2)
    positions[0, 0, 0] = np.nan
    layout, options = "NHWC" if len(size) == 2 else "NDHWC", {"interpolation": interpolation}
    with running_on("cpu", "cpu_rows"):
        case("remap", layout, x, positions, border=border, **options).check(gradients=0)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_roi_pool_counts_each_box_once_where_its_runs_overlap(layout, monkeypatch):
    # Runs of 5 boxes, out of 13.
    monkeypatch.setattr(arrays, "_RUN", 5 * 3 * 2 * 2)
    with running_on("cpu", "cpu_scatter"):
        rois = boxes()[::-1].copy()
        case("roi_pool", layout, noise(2, 3, 9, 11), rois, output_size=2).check_input_gradient()


@pytest.mark.parametrize(
    "dtype", [bool, np.complex64, pytest.param(jnp.bfloat16, marks=pytest.mark.quick), np.int32]
)
@pytest.mark.parametrize("algorithm", ["cpu_broadcast", "cpu_fused"])
def test_short_runs_of_any_dtype_are_repeated_exactly(dtype, algorithm):
    x = np.resize([0, -0.0, 1, -3, 7], (2, 3, 8)).astype(dtype)
    with running_on("cpu", algorithm):
        assert np.asarray(megjax.repeat(x, 2, axis=1)).tobytes() == np.repeat(x, 2, 1).tobytes()


def test_a_scalar_and_rows_of_random_keys_can_be_repeated_in_a_fusion():
    keys = jax.random.split(jax.random.key(0), (2, 16))
    with running_on("cpu", "cpu_fused"):
        assert megjax.tile(np.float32(3), ()) == 3
        assert (megjax.repeat(keys, 2, axis=0) == keys[np.array([0, 0, 1, 1])]).all()


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "times"), [(bool, 2), (np.int8, 3), (np.float32, 5)])
def test_an_odd_number_of_elements_is_repeated_in_lines(dtype, times):
    x = rng.integers(-3, 4, (3, 135, 81)).astype(dtype)
    with running_on("cpu", "cpu_broadcast"):
        np.testing.assert_array_equal(megjax.repeat(x, times, axis=2), np.repeat(x, times, 2))


@needs_loops
@pytest.mark.parametrize(
    ("shape", "dtype", "length"),
    [((6,), "float32", 40), ((2, 6, 3), "bfloat16", 25), ((6, 8), "float32", 50)],
)
def test_runs_of_any_count_are_written_a_vector_at_a_time(shape, dtype, length):
    counts, axis = np.int32([9, 0, 1, 17, 8, 0]), shape.index(6)
    x = noise(*shape, dtype=dtype)
    with running_on("cpu", "cpu_counted"):
        case("repeat", None, x, counts, axis=axis, total_repeat_length=length).check()


@pytest.mark.parametrize("times", [(9, 1, 9), (1, 70, 1), (40, 5, 40)])
def test_the_gradient_of_many_copies_is_summed_an_axis_at_a_time(times):
    with running_on("cpu", "cpu_slices"):
        case("repeat", None, noise(2, 3, 2), times=times).check_input_gradient()


def test_an_odd_number_of_cells_is_scattered_to_in_lines():
    x = noise(1, 3, 135, 165)
    assert cpu.needs_sharing_out(x.reshape(1, -1))
    with running_on("cpu", "cpu_scatter"):
        case("max_pool2d", "NCHW", x, kernel_size=15).check_input_gradient()


def test_a_maximum_of_many_steps_writes_none_of_its_reads_to_memory():
    x = jax.ShapeDtypeStruct((2, 64, 64, 16), np.float32)
    pool = partial(megjax.max_pool2d, kernel_size=31, stride=1, padding=15, layout="NHWC")
    with running_on("cpu"):
        memory = jax.jit(partial(jax.vjp, pool)).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 4 * 4 * x.size


@pytest.mark.quick
def test_every_bfloat16_and_each_kind_of_remainder_is_rounded_as_by_a_cast():
    remainders = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | remainders).view(np.float32)
    x = np.where(np.isnan(x), x[:, :1], x)
    with np.errstate(invalid="ignore"):
        want = x.astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(
        cpu.narrowed(jnp.asarray(x), jnp.bfloat16).astype(want.dtype), want
    )


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("remap", {"border": "replicate"}),
        ("remap", {"border": "constant", "interpolation": "cubic"}),
        ("warp_affine", {"border": "constant", "output_size": (3, 3)}),
    ],
)
def test_a_nan_with_all_bits_set_stays_one_in_bfloat16(function, options):
    nan = np.int32(-1).view(np.float32)
    where = np.float32(
        [[[[nan, 1], [1, 1], [-1.5, 0]]]] if function == "remap" else [[[1, 0, nan], [0, 1, 0]]]
    )
    x = noise(1, 8, 3, 3, dtype="bfloat16")
    with running_on("cpu"):
        case(function, "NHWC", x, where, fill_value=float(nan), **options).check(gradients=0)


def test_a_nan_with_all_bits_set_is_cast_before_it_is_averaged():
    x = np.full((1, 2, 4, 16), 2**31 - 1, np.int32).view(np.float32)
    with running_on("cpu"):
        y = jax.jit(lambda x: megjax.avg_pool2d(x.astype(jnp.bfloat16), 2))(x)
    assert jnp.isnan(y).all()


def test_the_map_gradient_of_many_planes_adds_up_over_passes(monkeypatch):
    positions = ((2 * rng.integers(-32, 160, (2, 3, 4, 2)) + 1) / 64).astype(np.float32)
    # Room for two blocks of planes in a pass, out of four.
    monkeypatch.setattr(coordinates_gradient, "_PARTIAL_BYTES", 2 * positions.nbytes)
    x = rng.normal(size=(2, 32, 4, 5)).astype(np.float32)
    with running_on("cpu", "cpu_planes"):
        case("remap", "NCHW", x, positions, border="constant", fill_value=0.5).check()


@pytest.mark.parametrize("border", ["reflect", "reflect_101", "wrap"])
@pytest.mark.parametrize("width", [7, 40_001])
def test_a_periodic_border_is_exact_far_away(border, width):
    far = np.ldexp(rng.uniform(1, 2, 62), np.arange(62) // 2) * rng.choice([-1, 1], 62)
    positions = np.stack([far, np.zeros(62)], -1).astype(np.float32)[None, None]
    x = rng.normal(size=(1, 1, 1, width)).astype(np.float32)
    with running_on("cpu"):
        assert_close(
            megjax.remap(x, positions, border=border), oracle.remap(x, positions, border=border).y
        )


@pytest.mark.parametrize(("dtype", "sign"), [(np.uint8, 1), (np.int8, 1), (np.int8, -1)])
def test_integers_round_up_from_a_half_and_no_sooner(dtype, sign):
    x = np.array([[[[0, sign]]]], dtype)
    positions = np.float32([[[[np.nextafter(np.float32(0.5), np.float32(0)), 0], [0.5, 0]]]])
    assert megjax.remap(x, positions).ravel().tolist() == [0, sign]


@pytest.mark.parametrize(("layout", "channels"), [("NCHW", 1), ("NHWC", 3), ("NCHW", 4)])
def test_roi_pool_finds_the_first_maximum_of_bins_of_several_runs(layout, channels):
    x = nasty(3, channels, 9, 43)[1:]
    x[1] = np.nan_to_num(x[1], posinf=1)
    rois = boxes() * np.float32([1, 4, 1, 4, 1])
    with running_on("cpu", "cpu_runs"):
        case("roi_pool", layout, x, rois, output_size=2).check()


@pytest.mark.parametrize("ratio", [0, (3, 0), 5])
def test_merged_taps_add_up_to_the_samples_of_roi_align(ratio):
    # The whole image fills the lists, and its samples at whole positions have taps of no weight.
    rois = np.r_[boxes(), np.float32([[0, 0, 0, 11, 9], [1, 0, 0, 8, 8]])]
    x = noise(2, 3, 9, 11)
    options = {"output_size": (2, 4), "sampling_ratio": ratio, "aligned": True}
    with running_on("cpu", "cpu_loops"):
        case("roi_align", "NHWC", x, rois, **options).check_input_gradient()
        x[1, :, 8], x[1, :, :, 8] = np.nan, np.inf
        case("roi_align", "NHWC", x, rois[-1:], **options | {"sampling_ratio": 0}).check(
            gradients=0
        )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", "bfloat16"])
@pytest.mark.parametrize(("layout", "channels"), [("NCHW", 2), ("NHWC", 2), ("NHWC", 3)])
def test_taps_that_share_a_word_come_apart_again(layout, channels, dtype):
    x = (noise if "int" in dtype else nasty)(2, channels, 5, 6, dtype=dtype)
    positions = coordinates(2, 6, 7, 2, low=-1, high=7)
    # The last words of the table, with taps of no weight.
    positions[1, 0, :2] = [5, 4], [4, 3]
    with running_on("cpu", "cpu_planes" if layout == "NCHW" else "cpu_rows"):
        case("remap", layout, x, positions, border="constant").check(gradients=0)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype", "border"),
    [
        pytest.param("NHWC", (2, 9, 5, 6), "bfloat16", "constant", marks=pytest.mark.quick),
        ("NHWC", (2, 15, 1, 6), "int8", "reflect"),
        ("NCHW", (2, 13, 5, 6), "uint8", "constant"),
        ("NDHWC", (2, 12, 3, 4, 5), "float16", "replicate"),
    ],
)
def test_narrow_rows_are_blended_in_halves_that_overlap(layout, shape, dtype, border):
    x, sizes = (noise if "int" in dtype else nasty)(*shape, dtype=dtype), shape[2:]
    positions = coordinates(2, *[4] * len(sizes), len(sizes), low=-1, high=7)
    # The table's last values.
    positions[1, 0] = np.subtract(sizes[::-1], 1)
    with running_on("cpu", "cpu_rows"):
        case("remap", layout, x, positions, border=border, fill_value=3).check(gradients=0)


@pytest.mark.parametrize(
    "shape", [(2, 3, 1024), (1, 7, 67), (1, 1024, 3), (2, 67, 5), (3, 9, 16), (3, 16, 9)]
)
def test_each_form_of_transpose_moves_every_value(shape):
    x = np.arange(np.prod(shape)).reshape(shape)
    np.testing.assert_array_equal(jax.jit(cpu.swap_last_axes)(x), x.swapaxes(1, 2))


@pytest.mark.parametrize(
    "function",
    [
        partial(megjax.max_pool2d, kernel_size=3, stride=2, padding=1, layout="NHWC"),
        partial(megjax.remap, map_xy=smooth_map(3, 40, 36), layout="NHWC"),
        partial(megjax.repeat, times=(1, 2, 3, 1)),
    ],
    ids=["max_pool2d", "remap", "repeat"],
)
def test_a_batch_that_threads_cannot_split_evenly_gives_the_same_values(function):
    x = noise(3, 40, 36, 64)
    assert cpu.needs_sharing_out(x)

    def run(backend):
        def step(x):
            y, pullback = jax.vjp(function, x)
            return y, *pullback(y)

        with running_on(backend):
            return jax.jit(step)(x)

    for got, want in zip(run("cpu"), run("xla"), strict=True):
        assert_close(got, want)
