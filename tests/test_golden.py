"""Values and gradients from MegEngine, PyTorch, torchvision and OpenCV."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import megjax
from tests.cases import TOLERANCES, assert_close

FOLDER = Path(__file__).parent / "golden"
GOLDEN = json.loads((FOLDER / "cases.json").read_text())
MEGENGINE_NAMES = {"sampling_ratio": "sample_points"}
# An optimization, such as a fused multiply-add, could change these results by more than rounding.
DELICATE = {"edge", "halves", "integer_rounding", "nan", "neg_inf", "quantized", "ties"}


def marks_of(number, case):
    is_delicate = DELICATE & set(case["tags"])
    plain = [pytest.mark.unoptimized, *[pytest.mark.slow] * (number % 2)]
    return [pytest.mark.quick] * (number % 30 == 0) + plain * (not is_delicate)


def function_of(case):
    params = dict(case["params"])
    if case["variant"] is None:
        return lambda *inputs: getattr(megjax, case["op"])(*inputs, **params)
    size = params.pop("output_size")
    params = {MEGENGINE_NAMES.get(name, name): value for name, value in params.items()}
    return lambda *inputs: getattr(megjax.megengine, case["op"])(*inputs, size, **params)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=marks_of(i, case), id=case["id"]) for i, case in enumerate(GOLDEN)],
)
def test_golden(case):
    function = function_of(case)
    with np.load(FOLDER / case["file"]) as stored:
        arrays = {key: stored[key] for key in stored if key.startswith(case["id"] + ".")}
    inputs = {name: arrays[key] for name, key in case["inputs"].items()}
    if "rois" in inputs:
        # torchvision takes float16 boxes, which megjax refuses. The values are the same.
        inputs["rois"] = inputs["rois"].astype(np.float32)

    @jax.jit
    def run(inputs, cotangent):
        def of(moving):
            return jax.tree.leaves(function(*((inputs | moving)[name] for name in case["inputs"])))

        if cotangent is None:
            return of({}), {}

        def with_outputs(moving):
            outputs = of(moving)
            return outputs[0], outputs

        moving = {name: inputs[name] for name in case["grads"]}
        _, pullback, outputs = jax.vjp(with_outputs, moving, has_aux=True)
        return outputs, pullback(cotangent)[0]

    outputs, gradients = run(inputs, arrays.get(case["cotangent"]))
    for_values, for_gradients = TOLERANCES.get(inputs["x"].dtype.name, (0, 0))
    for output, (name, key) in zip(outputs, case["outputs"].items(), strict=True):
        assert output.dtype == arrays[key].dtype
        assert_close(output, arrays[key], for_values if name == "y" else 0, name)
    for name, key in case["grads"].items():
        assert_close(gradients[name], arrays[key], for_gradients, f"gradient of {name}")
