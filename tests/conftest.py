import os

import jax
import pytest

# The CUDA plugin is installed to compile kernels, and complains if it is started without a GPU.
if not os.path.exists("/dev/nvidiactl"):
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)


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
    name, module = request.node.name, request.path.stem.removeprefix("test_")
    rules = module in ("transformations", "sharding", "errors", "policy")
    plain = "interpreted" in name or (module == "algorithms" and name.endswith("-xla]"))
    jax.config.update("jax_disable_most_optimizations", rules or plain)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Thousands of live programs would exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
