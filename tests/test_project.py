"""The docs, notebooks, examples, benchmark and package, used as a reader would use them."""

import doctest
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import megjax

ROOT = Path(__file__).parent.parent
PUBLIC = [name for name in megjax.__all__ if callable(getattr(megjax, name))]


def python(*arguments, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("name", [name for name in PUBLIC if not name.endswith(("1d", "3d"))])
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "megjax": megjax}
    (example,) = doctest.DocTestFinder().find(getattr(megjax, name), globs=names)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_the_reference_matches_the_docstrings():
    builder = runpy.run_path(str(ROOT / "docs/build_api.py"))
    assert builder["PAGE"].read_text() == builder["page"](), "run python docs/build_api.py"


def test_the_readme_program_runs():
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(program, names)
    assert names["gradient"].shape == names["flow"].shape


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    import nbclient
    import nbformat

    def pictures(notebook):
        return sum(
            "image/jpeg" in o.get("data", {}) for c in notebook.cells for o in c.get("outputs", ())
        )

    notebook = nbformat.read(path, 4)
    stored = pictures(notebook)
    nbclient.execute(notebook, cwd=path.parent)
    assert pictures(notebook) == stored > 0


def test_the_example_recovers_its_warp(tmp_path):
    printed = python(ROOT / "examples/align_photo.py", cwd=tmp_path)
    before, after = map(float, re.findall(r"error \w+: ([\d.]+)", printed))
    assert before > 10 and after < 0.05
    assert (tmp_path / "alignment.png").stat().st_size > 10_000


def test_the_benchmark_runs(tmp_path):
    python(
        "-m",
        "benchmarks",
        "--only",
        "tiny.*NHWC|flow loss NHWC",
        "--rounds",
        1,
        "--peers",
        "stock_jax",
        "--out",
        tmp_path,
    )
    measurements = json.loads((tmp_path / "results.json").read_text())["measurements"]
    assert len(measurements) == 11
    assert all(m["seconds"]["megjax"] > 0 and not m["skipped"] for m in measurements)
    assert (tmp_path / "results.png").exists()


@pytest.mark.quick
def test_importing_starts_no_back_end_and_loads_no_kernel(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "starting_this_would_fail")
    assert (
        python(
            "-c",
            "import sys, megjax; print([m for m in sys.modules if 'pallas_kernels' in m])",
        )
        == "[]\n"
    )


def test_a_users_program_type_checks(tmp_path):
    (tmp_path / "program.py").write_text(
        """
import jax
import numpy as np
import megjax

x = np.ones((1, 2, 4, 4), np.float32)
y: jax.Array = megjax.max_pool2d(x, (2, 2), padding="SAME") + 1
values, indices = megjax.max_pool2d(y, np.int64(2), return_indices=True)
with megjax.execution_policy(reproducible=True):
    z: jax.Array = megjax.remap(megjax.repeat(x, [1, 2], axis=1), np.zeros((1, 2, 2, 2)))
name: str = megjax.explain(megjax.remap, x, z)[0].algorithm
megjax.roi_align(x, x, 7, spatial_scale="half")  # type: ignore[arg-type]
"""
    )
    assert "Success" in python("-m", "mypy", tmp_path / "program.py")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_runs_from_another_folder(source, tmp_path):
    python("-m", "venv", tmp_path / "clean")
    clean = tmp_path / "clean/bin/python"
    if source == "wheel":
        subprocess.run(
            [clean, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
        )
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([clean, "-m", "pip", "install", "-q", package], check=True)
    program = """
import megjax, numpy as np, pallas_kernels
x = megjax.repeat(np.ones((1, 1, 4, 4)), times=(1, 1, 2, 2))
x = megjax.remap(megjax.max_pool2d(x, 2), np.ones((1, 4, 4, 2)))
print(megjax.roi_pool(x, [[0, 0, 0, 3, 3]], 2).sum())
"""
    assert subprocess.check_output([clean, "-c", program], cwd=tmp_path, text=True) == "4.0\n"


@pytest.mark.slow
def test_a_pretrained_resnet_names_the_cat():
    assert python("examples/resnet_flax.py") == "class 285, probability 0.9706\n"


@pytest.mark.slow
def test_a_spatial_transformer_learns():
    before, after = map(float, re.findall(r"\d\.\d+", python("examples/transformer_equinox.py")))
    assert after < before / 3
