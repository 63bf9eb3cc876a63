"""Compiles kernels down to machine code on a machine that has no GPU.

Usage: python -m tests.compile_kernels CAPABILITY [--all]

One process can compile for one compute capability only. With MOSAIC_GPU_DUMP_PTX=1,
MOSAIC_GPU_DUMP_PTXAS=1 and MOSAIC_GPU_DUMP_TO=<folder>, each kernel's PTX and register count are
written too.
"""

import sys
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils

from tests.backends import eligible, running_on
from tests.cases import CASES

_TARGET = """
gpu_device_info {
  cuda_compute_capability { major: %d minor: %d }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
"""


def compile_for_gpu(function, *arrays, capability=(9, 0)):
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET % capability, topology="1x1x1"
    )
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "device"), jax.P())
    specs = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays
    )
    # With no GPU attached Mosaic assumes 9.0, and LLVM aborts the process on an older target.
    with mock.patch.object(utils, "_infer_arch", lambda: capability):
        return jax.jit(lambda *a: function(*a)).lower(*specs).compile()


def every_kernel():
    """Each algorithm of each primitive once, and the default ones for every tenth case."""
    seen = set()
    for number, case in enumerate(CASES):
        if case.dtype != "float64":
            pairs = eligible("gpu", case.forward_and_backward, *case.arrays)
            names = {name for _, name in pairs - seen} or {
                "pallas" for _ in pairs if number % 10 == 0
            }
            seen |= pairs
            yield from ((case, name) for name in sorted(names))


def each_kind_of_kernel():
    """Enough for every instruction that differs between GPU generations."""
    for function, dtype, name in (
        ("max_pool2d", "bfloat16", "pallas"),
        ("adaptive_avg_pool2d", "float32", "pallas"),
        ("max_unpool2d", "float32", "pallas"),
        ("remap", "float16", "pallas_exact"),
        ("roi_pool", "float32", "pallas"),
        ("roi_align", "float32", "pallas"),
    ):
        yield next(c for c in CASES if (c.function, c.dtype.name) == (function, dtype)), name


def main(capability, selection):
    for case, name in selection:
        with running_on("gpu", name):
            program = compile_for_gpu(
                case.forward_and_backward, *case.arrays, capability=capability
            )
        assert 'custom_call_target="mosaic_gpu' in program.as_text(), (case, name)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main(
        tuple(map(int, sys.argv[1].split("."))),
        every_kernel() if "--all" in sys.argv else each_kind_of_kernel(),
    )
