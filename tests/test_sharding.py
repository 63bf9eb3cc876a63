"""Several devices: right results, and no communication where none is needed."""

import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import megjax
from tests.functions import FUNCTIONS, every_function
from tests.test_transformations import assert_trees_close

pytestmark = pytest.mark.unoptimized

COLLECTIVE = re.compile(r"all-gather|all-to-all|all-reduce|reduce-scatter|collective-")
KINDS = pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])


def forward_and_backward(function):
    def step(*arrays):
        count = len(function.floats)
        y, pullback = jax.vjp(
            lambda *floats: function.call(*floats, *arrays[count:]), *arrays[:count]
        )
        return y, *pullback(jnp.sin(y))

    return step


def run_sharded(step, arrays, specs, kind):
    """Checks the results against one device's, and returns the collectives that were compiled."""
    want = jax.jit(step)(*arrays)
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))
    sharded = [
        jax.device_put(array, NamedSharding(mesh, spec))
        for array, spec in zip(arrays, specs, strict=True)
    ]
    if kind == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=tuple(specs), out_specs=specs[0])
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*sharded).compile()
    assert_trees_close(compiled(*sharded), want)
    return COLLECTIVE.findall(compiled.as_text())


@KINDS
@every_function(costly=True)
def test_a_sharded_batch_needs_no_communication(function, kind):
    step, arrays = forward_and_backward(function), function.arrays
    if function.has_boxes:
        step, arrays = jax.vmap(step), [np.stack([a, a[::-1], a, a]) for a in arrays]
    assert run_sharded(step, arrays, [P(("a", "b"))] * len(arrays), kind) == []


@KINDS
@pytest.mark.parametrize(
    "name", ["max_pool2d_with_indices", "avg_pool2d", "adaptive_max_pool2d", "repeat"]
)
def test_sharded_channels_need_no_communication(name, kind):
    function = FUNCTIONS[name]
    assert run_sharded(forward_and_backward(function), function.arrays, [P("a", "b")], kind) == []


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("name", "specs"),
    [
        ("max_pool2d", [P(None, None, None, "a")]),
        ("tile", [P("b", None, None, "a")]),
        ("remap", [P(None, "a"), P("a", None, "b")]),
        ("remap", [P(None, "a"), P("b")]),
        ("remap_indexed", [P("a"), P("b")]),
        ("roi_pool", [P("a"), P("a")]),
        ("roi_align", [P("a", "b"), P("a")]),
    ],
)
def test_any_other_sharding_is_right(name, specs, kind):
    function = FUNCTIONS[name]
    run_sharded(forward_and_backward(function), function.arrays, specs, kind)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_shared_matrix_gets_the_sum_over_devices(kind):
    function = FUNCTIONS["warp_affine"]
    x, matrices = function.arrays
    collectives = run_sharded(
        forward_and_backward(function), [x, matrices[:1]], [P("a"), P()], kind
    )
    assert set(collectives) == {"all-reduce"}


@pytest.mark.parametrize("kind", ["explicit", "shard_map"])
def test_second_derivatives_stay_on_their_device(kind):
    def step(x, map_xy):
        def slope(map_xy):
            y, pullback = jax.vjp(FUNCTIONS["remap"].call, x, map_xy)
            return pullback(y)[1]

        gradient, pullback = jax.vjp(slope, map_xy)
        return pullback(gradient)

    assert run_sharded(step, FUNCTIONS["remap"].arrays, [P("a")] * 2, kind) == []


def test_explain_says_why_auto_axes_get_the_general_algorithm():
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    function = FUNCTIONS["max_pool2d"]
    x = jax.device_put(function.arrays[0], NamedSharding(mesh, P("a")))
    (record,) = megjax.explain(function.call, x, platform="cuda")
    assert record.algorithm == "xla"
    assert "Auto" in record.refused["pallas_tiled"]


WORKER = """
import functools, sys
import jax, numpy as np
from jaxlib import _jax

# Gloo would otherwise listen on the host's own address.
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
jax.config.update("jax_platforms", "cpu")
address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
import megjax

def loss(matrix, x):
    return (megjax.max_pool2d(megjax.warp_affine(x, matrix, (6, 6)), 2) ** 2).mean()

x = np.random.default_rng(0).normal(size=(4, 2, 8, 8)).astype(np.float32)
matrix = np.float32([[[0.93, 0.11, 0.3], [-0.07, 1.04, 0.2]]])
step = jax.jit(lambda matrix, x: matrix - 0.1 * jax.grad(loss)(matrix, x))
alone = np.asarray(step(matrix, x))

mesh = jax.make_mesh((2,), ("data",))
sharding = jax.NamedSharding(mesh, jax.P("data"))
batch = jax.make_array_from_process_local_data(sharding, x[2 * rank :][:2])
with jax.set_mesh(mesh), megjax.execution_policy("profile"):
    together = step(matrix, batch)
np.testing.assert_allclose(together.addressable_data(0), alone, atol=1e-5)
assert not np.allclose(alone, matrix)
"""


def test_two_processes_take_a_data_parallel_step(cache_dir):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, address, rank]) for rank in "01"]
    try:
        assert [worker.wait(timeout=120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert not cache_dir.exists(), "processes must not profile, or they could choose differently"
