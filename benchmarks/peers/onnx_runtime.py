"""ONNX Runtime, forward only, on channels-first float32."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from benchmarks.timing import Runner
from benchmarks.workloads import Workload


def runners(workload: Workload, arrays: list[Any], cotangent: Any) -> Iterator[tuple[str, Runner]]:
    if (
        cotangent is not None
        or workload.dtype != "float32"
        or workload.layout != workload.plain_layout
    ):
        return
    if (node := _node(workload, arrays)) is None:
        return
    operator, arrays, attributes = node
    inputs = {f"input{number}": np.ascontiguousarray(a) for number, a in enumerate(arrays)}
    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["y"], **attributes)],
        operator,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for k, a in inputs.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    options = onnxruntime.SessionOptions()
    # Its threads would go on spinning while the next library is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    yield "ONNX Runtime", Runner(lambda: session.run(None, inputs))


def _node(workload: Workload, arrays: list[Any]) -> tuple[str, list[Any], dict[str, Any]] | None:
    name, options, rank = workload.function, workload.options, workload.rank
    if name.startswith(("max_pool", "avg_pool")):
        kernel, stride, padding = options.values()
        window = {
            "kernel_shape": [kernel] * rank,
            "strides": [stride] * rank,
            "pads": [padding] * 2 * rank,
        }
        return "MaxPool" if name.startswith("max") else "AveragePool", arrays, window
    if name.startswith("adaptive") and options["output_size"] == 1:
        return "GlobalMaxPool" if "max" in name else "GlobalAveragePool", arrays, {}
    if name == "grid_sample":
        return "GridSample", arrays, {}
    if name == "remap":
        padding = {"constant": "zeros", "replicate": "border", "reflect_101": "reflection"}
        grid = arrays[1] * (2 / (np.float32(workload.shape[:1:-1]) - 1)) - 1
        mode, border = options.get("interpolation", "linear"), options.get("border", "replicate")
        return (
            "GridSample",
            [arrays[0], grid],
            {"mode": mode, "padding_mode": padding[border], "align_corners": 1},
        )
    if name == "roi_pool":
        return "MaxRoiPool", arrays, {"pooled_shape": [options["output_size"]] * 2}
    if name == "roi_align":
        (x, rois), size = arrays, options["output_size"]
        bins = {
            "output_height": size,
            "output_width": size,
            "sampling_ratio": options.get("sampling_ratio", 2),
        }
        return "RoiAlign", [x, rois[:, 1:], rois[:, 0].astype(np.int64)], bins
    if name == "repeat":
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return "Resize", [*arrays, np.float32([]), np.float32(options["times"])], nearest
    if name == "tile":
        return "Tile", [*arrays, np.int64(options["reps"])], {}
    return None
