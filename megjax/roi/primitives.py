"""The box operators' primitives: layout checks, algorithm lists and derivatives.

The operands are the feature maps, the boxes and, where a maximum's winner is fixed, its choice.
"""

import functools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from megjax.core.algorithm import Algorithm, always, float_copies, without_atomics
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, Tangent, defvjp
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.profiling import random_array
from megjax.roi import cpu, gpu, xla
from megjax.roi.bins import Bin
from megjax.roi.options import Regions, extents_of

_INT32 = np.dtype(np.int32)


def _check(call: Call, operands: Sequence[Spec]) -> Signature:
    regions: Regions = call.options
    arguments, layout, levels = Arguments(regions.function), regions.layout, len(regions.scales)
    features, rois, choice = operands[:levels], operands[levels], operands[levels + 1 :]
    x = features[0]
    for level, feature in enumerate(features):
        name = f"features[{level}]" if regions.function.startswith("multiscale") else "x"
        layout.check_image(arguments, name, feature)
        arguments.dtype(name, feature.dtype, (str(x.dtype),), " All levels need one dtype.")
        if layout.resized(feature.shape, (1, 1)) != layout.resized(x.shape, (1, 1)):
            raise arguments.shape(
                name, f"{layout.name} with the N and C of {x.shape}", feature.shape
            )
    if isinstance(x.shape[0], int):
        pixels = sum(math.prod(layout.spatial_shape(feature.shape)) for feature in features)
        arguments.indexable("the pyramid's images by pixels", (x.shape[0], pixels))
    if max(regions.output_size) > 2**15:
        raise arguments.invalid("output_size", f"at most {2**15} a side", regions.output_size)

    hint = " Half precision cannot hold an image index or a corner: make the boxes in float32."
    arguments.dtype("rois", rois.dtype, ("float32", "float64"), hint)
    if rois.ndim != 2 or rois.shape[1] != 5:
        hint = " Put each box's image index in a first column." if rois.shape[-1:] == (4,) else ""
        raise arguments.shape("rois", "(M, 5): image index, x1, y1, x2, y2", rois.shape, hint)

    y = Spec(layout.resized((rois.shape[0], *x.shape[1:]), regions.output_size), x.dtype)
    if any(spec != Spec(y.shape, _INT32) for spec in choice):
        raise arguments.invalid("the saved indices", repr(Spec(y.shape, _INT32)), choice[0])
    axes = (*[layout.labels.replace("N", ".")] * levels, "N.", *(layout.labels for _ in choice))
    return Signature((y,), axes, (layout.labels,))


def _check_with_choice(call: Call, operands: Sequence[Spec]) -> Signature:
    (y,), operand_axes, result_axes = _check(call, operands)
    return Signature((y, Spec(y.shape, _INT32)), operand_axes, result_axes * 2)


def _example(problem: Problem, rng: np.random.Generator) -> list[Any]:
    """Boxes inside the image, from a tenth to a half of its sides, and their real winners."""
    regions: Regions = problem.options
    extents, levels = extents_of(problem), len(regions.scales)
    rois = problem.operands[levels]
    sides = np.array(extents.sizes[0][::-1]) / regions.scales[0]
    size = rng.uniform(0.1, 0.5, (*rois.shape[:-1], 2)) * sides
    corner = rng.random(size.shape) * (sides - size)
    image = np.sort(rng.integers(extents.images[0][-1], size=(*rois.shape[:-1], 1)), -2)
    boxes = np.concatenate([image, corner, corner + size], -1).astype(rois.dtype)
    operands = [*(random_array(spec, rng) for spec in problem.operands[:levels]), boxes]
    for spec in problem.operands[levels + 1 :]:
        _, choice = jax.jit(functools.partial(xla.pool, Bin.maximum_with_choice, problem))(
            *operands
        )
        operands.append(np.asarray(choice)[tuple(map(slice, spec.shape))])
    return operands


class Family:
    """The primitives of one bin rule. If it `aligns`, the boxes get a gradient too."""

    def __init__(self, name: str, aligns: bool) -> None:
        self.aligns = aligns
        self.average = self._pooling(f"{name}_average", _check, Bin.average)
        self.maximum = self._pooling(f"{name}_max", _check, Bin.maximum)
        self.maximum_with_choice = self._pooling(
            f"{name}_max_with_index", _check_with_choice, Bin.maximum_with_choice
        )
        select = _operator(f"{name}_max_select", _check, [_general(xla.select)])
        self.average_backward = self._backward(f"{name}_average_backward", self.average, False)
        self.maximum_backward = self._backward(f"{name}_max_backward", select, True)

        defvjp(self.average, self.average_backward)
        defvjp(self.maximum, self.maximum_backward, functools.partial(self._max_forward, 1))
        defvjp(
            self.maximum_with_choice, self.maximum_backward, functools.partial(self._max_forward, 2)
        )

    def _pooling(self, name: str, check: Any, reduce: Callable[..., Any]) -> Operator:
        general = _general(functools.partial(xla.pool, reduce))
        return _operator(
            name, check, [*gpu.pooling(reduce), *cpu.pooling(reduce, self.aligns), general]
        )

    def _max_forward(self, results: int, call: Call, *operands: jax.Array) -> Any:
        y, choice = self.maximum_with_choice(call, *operands, linear=call.linear)
        return [y, choice][:results], (*operands, choice)

    def _backward(self, name: str, linear: Operator, of_maximum: bool) -> Callable[..., Any]:
        scatters = [
            *gpu.feature_gradients(of_maximum),
            *cpu.feature_gradients(of_maximum, self.aligns),
            _general(xla.feature_gradients, reproducible=without_atomics),
            Algorithm(
                "xla_exact",
                xla.exact_feature_gradients,
                workspace=float_copies(of_input=2, of_output=8),
                needs_x64=always,
            ),
        ]
        to_features = Adjoint(name, linear, scatters)
        if self.aligns:
            slopes = [
                *gpu.BOX_GRADIENTS,
                *cpu.box_gradients(of_maximum),
                _general(xla.box_gradients),
            ]
            to_boxes = Adjoint(f"{name}_boxes", Tangent(linear, position=-1 - of_maximum), slopes)

        def backward(call: Call, specs: Sequence[Spec], operands: Any, cotangent: jax.Array) -> Any:
            levels = len(call.options.scales)
            gradients = to_features(call, cotangent, *operands[levels:], like=specs[:levels])
            if self.aligns:
                gradients += to_boxes(call, cotangent, *operands, like=[specs[levels]])
            return gradients

        return backward


def _general(run: Callable[..., Any], **properties: Any) -> Algorithm:
    return Algorithm("xla", run, workspace=float_copies(of_input=1, of_output=4), **properties)


def _operator(name: str, check: Any, algorithms: list[Algorithm]) -> Operator:
    return Operator(
        name, check, algorithms, example=_example, loops_on_data=attrgetter("loops_on_data")
    )


ROI_POOL = Family("roi_pool", aligns=False)
ROI_ALIGN = Family("roi_align", aligns=True)
