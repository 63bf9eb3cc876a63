"""The sampler's primitives: layout checks, algorithm lists and derivatives.

The operands are the image, the coordinates and, if `Sampling.indexed`, the image index.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from megjax.core.algorithm import Algorithm, always, float_copies, without_atomics
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, Tangent, defvjp
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.profiling import random_array
from megjax.sampling import cpu, gpu, xla
from megjax.sampling.options import Sampling, extents_of


def _check(call: Call, operands: Sequence[Spec]) -> Signature:
    sampling: Sampling = call.options
    arguments, layout, name = (
        Arguments(sampling.function),
        sampling.layout,
        sampling.coordinates_name,
    )
    x, coordinates, *image_index = operands
    layout.check_image(arguments, "x", x)
    if sampling.interpolation == "cubic" and layout.rank != 2:
        raise arguments.invalid("interpolation", "'nearest' or 'linear' for volumes", "cubic")
    arguments.dtype(name, coordinates.dtype, ("float32", "float64"))
    output_size = _output_size(arguments, sampling, coordinates.shape)
    if any(isinstance(size, int) and size >= 2**29 for size in layout.spatial_shape(x.shape)):
        raise arguments.shape("x", f"{layout.name} with each side below 2**29", x.shape)

    items, source = x.shape[0], "x"
    if image_index:
        arguments.dtype("image_index", image_index[0].dtype, ("int32",))
        if image_index[0].ndim != 1:
            raise arguments.shape("image_index", "(M,)", image_index[0].shape)
        items, source = image_index[0].shape[0], "image_index"
    if coordinates.shape[0] not in (items, 1):
        hint = "" if sampling.is_normalized else " To read one image many times, pass image_index."
        allowed = f"{items}, like that of {source}, or 1"
        raise arguments.invalid(f"the batch size of {name}", allowed, coordinates.shape[0], hint)

    shape = layout.resized((items, *x.shape[1:]), output_size)
    axes = (
        layout.labels.replace("N", ".") if image_index else layout.labels,
        "N" + "." * (coordinates.ndim - 1),
        *("N" for _ in image_index),
    )
    return Signature((Spec(shape, x.dtype),), axes, (layout.labels,))


def _output_size(
    arguments: Arguments, sampling: Sampling, shape: tuple[int, ...]
) -> tuple[int, ...]:
    rank, name = sampling.layout.rank, sampling.coordinates_name
    if sampling.has_matrix:
        rows = rank + (sampling.rule == "perspective")
        if shape[1:] != (rows, rank + 1):
            hint = " For one matrix, pass matrix[None]." if shape == (rows, rank + 1) else ""
            raise arguments.shape(name, f"(N, {rows}, {rank + 1})", shape, hint)
        return sampling.output_size
    if len(shape) != rank + 2 or shape[-1] != rank:
        hint = ""
        if len(shape) == rank + 2 and shape[1] == rank:
            hint = f" If the coordinates are on axis 1, pass jnp.moveaxis({name}, 1, -1)."
        elif len(shape) == rank + 1 and shape[-1] == rank:
            hint = f" To use one for every image, pass {name}[None]."
        raise arguments.shape(
            name, "(N, OH, OW, 2)" if rank == 2 else "(N, OD, OH, OW, 3)", shape, hint
        )
    return shape[1:-1]


def _example(problem: Problem, rng: np.random.Generator) -> list[Any]:
    """A gentle shear over the whole image, whose reads are as local as a real warp's."""
    sampling: Sampling = problem.options
    x, coordinates, *image_index = problem.operands
    extents = extents_of(problem)
    sizes, output = np.array(extents.image_size[::-1]), np.array(extents.output_size[::-1])
    rank = len(sizes)
    matrix = np.eye(rank + 1)
    matrix[:rank, :rank] = (0.9 * np.eye(rank) + 0.03) * sizes[:, None] / output
    if sampling.has_matrix:
        values = matrix[: coordinates.shape[-2]]
    else:
        values = np.moveaxis(np.indices(extents.output_size)[::-1], 0, -1) @ matrix[:rank, :rank].T
        values = 2 * values / sizes - 1 if sampling.is_normalized else values
    return [
        random_array(x, rng),
        np.broadcast_to(values.astype(coordinates.dtype), coordinates.shape),
        *(
            rng.integers(extents.images[-1], size=spec.shape, dtype=np.int32)
            for spec in image_index
        ),
    ]


remap_p = Operator(
    "remap",
    _check,
    [*gpu.SAMPLE, *cpu.SAMPLE, Algorithm("xla", xla.sample, workspace=float_copies(of_output=1))],
    example=_example,
)
remap_backward_image_p = Adjoint(
    "remap_backward_image",
    remap_p,
    [
        *gpu.IMAGE_GRADIENT,
        *cpu.IMAGE_GRADIENT,
        Algorithm(
            "xla",
            xla.image_gradient,
            workspace=float_copies(of_input=1, of_output=4),
            reproducible=without_atomics,
        ),
        Algorithm(
            "xla_exact",
            xla.exact_image_gradient,
            workspace=float_copies(of_input=2, of_output=8),
            needs_x64=always,
        ),
    ],
    linear_part=lambda sampling: replace(sampling, fill_value=0.0, undefined_value=0.0),
)
remap_backward_map_p = Adjoint(
    "remap_backward_map",
    Tangent(remap_p, position=1),
    [
        *gpu.COORDINATES_GRADIENT,
        *cpu.COORDINATES_GRADIENT,
        Algorithm("xla", xla.coordinates_gradient, workspace=float_copies(of_output=2)),
    ],
)


def _backward(call: Call, specs: Sequence[Spec], operands: Any, cotangent: jax.Array) -> Any:
    (image,) = remap_backward_image_p(call, cotangent, *operands[1:], like=specs[:1])
    if call.options.interpolation == "nearest":
        return [image]
    return [image, *remap_backward_map_p(call, cotangent, *operands, like=specs[1:2])]


defvjp(remap_p, _backward)
