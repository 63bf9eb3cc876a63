import os

import jax
import pytest

# The CUDA plugin is installed to compile kernels, and complains if it is started without a GPU.
if not os.path.exists("/dev/nvidiactl"):
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# Under pytest's deep stacks, giving each operation its traceback is a good part of compiling.
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGJAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Skips LLVM's optimizations, except where values are checked as users would get them."""
    name, is_marked = request.node.name, request.node.get_closest_marker("unoptimized")
    plain = "interpreted" in name or (
        name.startswith("test_matches_oracle") and name.endswith("-xla]")
    )
    jax.config.update("jax_disable_most_optimizations", bool(is_marked or plain))


@pytest.fixture(autouse=True, scope="session")
def _compile_once(tmp_path_factory):
    """Many tests compare with the same program."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Thousands of live programs would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
