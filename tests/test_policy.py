"""`execution_policy`, `explain` and the profiling cache."""

import dataclasses
import json
import logging
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import megjax
from megjax.core import profile_cache, profiling
from megjax.core.primitive import Operator
from megjax.pooling.primitives import max_pool_p
from tests.functions import FUNCTIONS, every_function
from tests.test_transformations import assert_trees_close, value_and_gradients

pytestmark = pytest.mark.unoptimized

POOL, REMAP = FUNCTIONS["max_pool2d"], FUNCTIONS["remap"]


@pytest.fixture(autouse=True)
def _on_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("names the CPU's algorithms")


def lowered_algorithms(lowered):
    names = "|".join(operator.name for operator in Operator.declared)
    return dict(
        re.findall(rf"\b({names})\.((?:xla|cpu|pallas)\w*)", lowered.as_text(debug_info=True))
    )


def chosen(function, *arrays, **target):
    return {r.primitive: r.algorithm for r in megjax.explain(function, *arrays, **target)}


def pool_choice(strategy, **policy):
    with megjax.execution_policy(strategy, **policy):
        return chosen(POOL.call, *POOL.arrays)["max_pool"]


@pytest.mark.quick
def test_explain_agrees_with_what_is_compiled():
    step = jax.jit(value_and_gradients(REMAP))
    explanation = megjax.explain(step, *REMAP.arrays)
    assert chosen(step, *REMAP.arrays) == lowered_algorithms(step.lower(*REMAP.arrays))
    assert sorted(r.primitive for r in explanation) == [
        "remap",
        "remap_backward_image",
        "remap_backward_map",
    ]
    assert explanation[0].refused["pallas"] == "needs platform cuda, not cpu"
    assert re.match(r"primitive +algorithm +workspace bytes", str(explanation))
    assert "<td" in explanation._repr_html_()


@every_function(
    lambda function: (
        not function.plain and "repeat" not in function.name and function.name != "tile"
    )
)
def test_a_gpu_gets_kernels_and_can_be_reproducible(function):
    step = value_and_gradients(function)
    with megjax.execution_policy(algorithm="pallas"):
        assert all(
            n.startswith("pallas") for n in chosen(step, *function.arrays, platform="cuda").values()
        )
    for algorithm in ("pallas", "xla"):
        with megjax.execution_policy(reproducible=True, algorithm=algorithm):
            assert all(
                r.reproducible for r in megjax.explain(step, *function.arrays, platform="cuda")
            )


@pytest.mark.quick
def test_kernels_are_refused_where_they_were_not_compiled():
    (record,) = megjax.explain(POOL.call, *POOL.arrays, platform="cuda", capability=(12, 0))
    assert record.algorithm == "xla"
    assert re.search("compute capability|need jax", record.refused["pallas_tiled"])
    assert chosen(POOL.call, *POOL.arrays, platform="tpu") == {"max_pool": "xla"}


@pytest.mark.quick
def test_a_policy_retraces_and_reaches_the_backward():
    step = jax.jit(value_and_gradients(POOL))
    assert "xla" not in lowered_algorithms(step.lower(*POOL.arrays)).values()
    with megjax.execution_policy(algorithm="xla"):
        traced = step.trace(*POOL.arrays)
        y, pullback = jax.vjp(POOL.call, *POOL.arrays)
    assert set(lowered_algorithms(traced.lower()).values()) == {"xla"}
    assert chosen(pullback, y) == {"max_pool_backward": "xla"}


def test_a_name_binds_only_the_primitives_that_have_it():
    step = value_and_gradients(POOL)
    with megjax.execution_policy(algorithm="cpu_scatter"):
        assert chosen(step, *POOL.arrays) == {
            "max_pool_with_offsets": "cpu_passes",
            "max_pool_backward": "cpu_scatter",
        }
    assert pool_choice("heuristic", algorithm=["pallas", "xla", "cpu"]) == "xla"


def test_the_workspace_limit_narrows_the_choice():
    (record,) = megjax.explain(POOL.call, *POOL.arrays)
    assert pool_choice("heuristic", workspace_limit=record.workspace_bytes) == record.algorithm
    assert pool_choice("heuristic", workspace_limit=record.workspace_bytes - 1) == "xla"


@pytest.mark.parametrize(
    ("flags", "implied"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--a --xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xla_determinism_flags_imply_reproducibility(flags, implied, monkeypatch):
    jax.devices()
    jax.clear_caches()
    monkeypatch.setenv("XLA_FLAGS", flags)
    (record,) = megjax.explain(
        jax.grad(lambda x: REMAP.call(x, REMAP.arrays[1]).sum()), REMAP.arrays[0], platform="cuda"
    )
    jax.clear_caches()
    assert record.reproducible == implied


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"strategy": "fastest"}, "strategy must be one of 'heuristic', 'profile', 'cached'"),
        ({"algorithm": "palas"}, "algorithm must be one of .*pallas_tiled.*got 'palas'"),
        ({"algorithm": ("xla", 3)}, "algorithm must be one of"),
        ({"workspace_limit": -1}, "workspace_limit must be at least 0"),
        (
            {"algorithm": "pallas"},
            "no algorithm for max_pool(.|\n)*pallas_tiled: needs platform(.|\n)*xla: the policy",
        ),
        ({"algorithm": "cpu", "workspace_limit": 0}, r"cpu_passes: needs \d+ bytes"),
    ],
)
def test_a_bad_policy_lists_the_choices(policy, message):
    with pytest.raises(ValueError, match=message), megjax.execution_policy(**policy):
        POOL.call(*POOL.arrays)


@every_function(
    lambda f: f.name in ("max_pool2d", "max_unpool2d", "roi_pool", "warp_affine", "repeat_counts")
)
def test_profiling_times_every_algorithm(function, cache_dir, caplog):
    step = jax.jit(value_and_gradients(function))
    with megjax.execution_policy("profile"), caplog.at_level(logging.INFO, "megjax"):
        profiled = step(*function.arrays)
    assert_trees_close(profiled, step(*function.arrays))
    entries = [json.loads(path.read_text()) for path in cache_dir.iterdir()]
    assert entries and all(len(e["seconds"]) > 1 and all(e["seconds"].values()) for e in entries)
    assert caplog.text.count("chose") == len(entries)


def test_cached_times_decide_and_are_not_measured_again(cache_dir, monkeypatch):
    assert pool_choice("cached") == "cpu_passes"
    assert not cache_dir.exists()
    pool_choice("profile")
    (path,) = cache_dir.iterdir()
    entry = json.loads(path.read_text())
    assert entry["format"] == 1
    assert {"device", "jax", "megjax", "options", "arrays"} <= set(entry["key"])
    monkeypatch.setattr(profiling, "_measure", None)
    for winner in entry["seconds"]:
        path.write_text(json.dumps(entry | {"seconds": entry["seconds"] | {winner: 1e-12}}))
        assert pool_choice("profile") == pool_choice("cached") == winner
    path.write_text(json.dumps(entry | {"format": 2, "seconds": {"xla": 1e-12}}))
    assert pool_choice("cached") == "cpu_passes"


def test_profiling_skips_an_algorithm_that_fails(monkeypatch, caplog):
    def broken(problem, x):
        raise RuntimeError("out of order")

    algorithms = [
        dataclasses.replace(a, run=broken) if a.name.startswith("cpu") else a
        for a in max_pool_p.algorithms
    ]
    monkeypatch.setattr(max_pool_p, "algorithms", algorithms)
    assert pool_choice("profile") == "xla"
    assert "skipping cpu_passes" in caplog.text


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "ke', b"[1]", b"\xff\xfe", b"null"])
def test_a_corrupt_entry_is_replaced(content, cache_dir):
    profile_cache.store({"problem": "a"}, {"xla": 1.0})
    (path,) = cache_dir.iterdir()
    path.write_bytes(content)
    assert profile_cache.load({"problem": "a"}) == {}
    profile_cache.store({"problem": "a"}, {"xla": 2.0})
    assert profile_cache.load({"problem": "a"}) == {"xla": 2.0}


def test_an_unwritable_folder_costs_one_measurement(cache_dir, monkeypatch, caplog):
    # A file in its place is unwritable even for root.
    cache_dir.touch()
    first = pool_choice("profile")
    monkeypatch.setattr(profiling, "_measure", None)
    assert pool_choice("profile") == first
    assert "cannot save" in caplog.text


def test_readers_never_see_half_of_a_concurrent_write():
    key, names = {"problem": "a"}, [str(number) for number in range(500)]

    def write_and_read(writer):
        profile_cache.store(key, dict.fromkeys(names, float(writer)))
        return profile_cache.load(key)

    with ThreadPoolExecutor(8) as pool:
        for timings in pool.map(write_and_read, range(64)):
            assert len(timings) == len(names) and len(set(timings.values())) == 1


def test_a_kill_in_mid_write_leaves_the_old_entry():
    profile_cache.store({"problem": "a"}, {"xla": 1.0})
    program = """
import os, pathlib
from megjax.core import profile_cache
def half(path, text, **_):
    path.write_bytes(text[:20].encode())
    os.kill(os.getpid(), 9)
pathlib.Path.write_text = half
profile_cache.store({"problem": "a"}, {"xla": 2.0})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert profile_cache.load({"problem": "a"}) == {"xla": 1.0}
