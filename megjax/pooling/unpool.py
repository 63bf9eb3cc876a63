"""Max unpooling: its primitives and their algorithms."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, always, float_copies, needs, on_cpu, on_gpu
from megjax.core.arguments import Arguments
from megjax.core.derivatives import Adjoint, defvjp_linear
from megjax.core.layouts import Layout
from megjax.core.prefetch import ahead_of_windows
from megjax.core.primitive import Operator
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.profiling import random_array
from megjax.core.scalars import all_of, product, total
from megjax.core.tables import positions, take_rows, update_rows
from megjax.pooling.folding import folded, inner_size, storing
from megjax.pooling.options import Sliding
from megjax.pooling.xla import as_planes, from_planes

# A tile's cells are unrolled.
_MAX_TILE = 27


@dataclass(frozen=True)
class Unpooling:
    function: str
    layout: Layout
    rule: Sliding
    output_size: tuple[int, ...] | None

    def moving_axes(self, _: tuple[int, ...]) -> slice:
        """An index may point anywhere in its plane."""
        return slice(None)

    def output_sizes(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if self.output_size is not None:
            return self.output_size
        kernel, stride, padding = self.rule.kernel_size, self.rule.stride, self.rule.padding
        if isinstance(padding, str):
            return tuple(size * step for size, step in zip(sizes, stride, strict=True))
        axes = zip(sizes, kernel, stride, padding, strict=True)
        unpooled = tuple((size - 1) * step + taps - sum(pad) for size, taps, step, pad in axes)
        if min(unpooled) < 1:
            allowed = f"small enough to leave an output from spatial size {sizes}"
            raise Arguments(self.function).invalid("padding", allowed, padding)
        return unpooled


def _check(call: Call, operands: Sequence[Spec]) -> Signature:
    unpooling: Unpooling = call.options
    arguments, layout = Arguments(unpooling.function), unpooling.layout
    x, indices = operands
    layout.check_image(arguments, "x", x)
    arguments.dtype("indices", indices.dtype, ("int32",))
    if indices.shape != x.shape:
        raise arguments.shape("indices", f"{x.shape}, like x", indices.shape)
    shape = layout.resized(x.shape, unpooling.output_sizes(layout.spatial_shape(x.shape)))
    return Signature((Spec(shape, x.dtype),), (layout.labels,) * 2, (layout.labels,))


def _output_sizes(problem: Problem) -> tuple[int, ...]:
    layout: Layout = problem.options.layout
    return layout.spatial_shape(problem.output.shape)


def _example(problem: Problem, rng: np.random.Generator) -> list[Any]:
    x, indices = problem.operands
    layout: Layout = problem.options.layout
    sizes = layout.spatial_shape(indices.shape)
    plane = np.linspace(0, math.prod(_output_sizes(problem)) - 1, math.prod(sizes), dtype=np.int32)
    plane = plane.reshape(layout.resized((1,) * indices.ndim, sizes))
    return [random_array(x, rng), np.broadcast_to(plane, indices.shape)]


def _claims(problem: Problem, indices: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each value's target cell and own place, and for each cell the last place that targets it."""
    cells = math.prod(_output_sizes(problem))
    indices = as_planes(problem, indices)
    (place,) = positions(indices.shape[-2:-1])
    target = jnp.clip(indices, 0, cells - 1)
    nobody = jnp.full((*indices.shape[:-2], cells, 1), -1, jnp.int32)
    last = update_rows(nobody, target, jnp.where(target == indices, place, -1), lax.scatter_max)
    return target, place, last


def _unpool(problem: Problem, x: jax.Array, indices: jax.Array) -> jax.Array:
    _, _, last = _claims(problem, indices)
    values = take_rows(as_planes(problem, x), jnp.maximum(last, 0))
    return from_planes(problem, jnp.where(last >= 0, values, 0))


def _unpool_backward(problem: Problem, cotangent: jax.Array, indices: jax.Array) -> jax.Array:
    target, place, last = _claims(problem, indices)
    values = take_rows(as_planes(problem, cotangent), target)
    return from_planes(problem, jnp.where(take_rows(last, target) == place, values, 0))


def _flat_targets(problem: Problem, indices: jax.Array) -> tuple[jax.Array, tuple[int, ...]]:
    """Indices into the whole folded output, or -1 where out of range, and that output's shape."""
    outer, inner, sizes = indices.shape[0], indices.shape[-1], _output_sizes(problem)
    cells = math.prod(sizes)
    indices = indices.reshape(outer, -1, inner)
    plane, _, lane = positions(indices.shape, trailing=0)
    flat = (plane * cells + indices) * inner + lane
    return cpu.materialize(jnp.where(indices.astype(jnp.uint32) < cells, flat, -1)), (
        outer,
        *sizes,
        inner,
    )


def _overwrite(size: int, targets: jax.Array, values: jax.Array) -> jax.Array:
    """XLA's CPU scatter applies updates in order, so the last one stays."""
    return cpu.scatter(cpu.zeros([size], values.dtype), targets, values, lax.scatter)


def _scatter(problem: Problem, x: jax.Array, indices: jax.Array) -> jax.Array:
    targets, shape = _flat_targets(problem, indices)
    return _overwrite(math.prod(shape), targets, x).reshape(shape)


def _gather(problem: Problem, cotangent: jax.Array, indices: jax.Array) -> jax.Array:
    targets, _ = _flat_targets(problem, indices)
    place = jnp.arange(indices.size, dtype=jnp.int32).reshape(targets.shape)
    stayed = (cpu.take(_overwrite(cotangent.size, targets, place), targets) == place) & (
        targets >= 0
    )
    return jnp.where(stayed, cpu.take(cotangent.ravel(), targets), 0).reshape(indices.shape)


def _tiles_exactly(problem: Problem) -> bool:
    unpooling: Unpooling = problem.options
    sizes, strides = unpooling.layout.spatial_shape(problem.primals[0].shape), unpooling.rule.stride
    tiled = tuple(size * stride for size, stride in zip(sizes, strides, strict=True))
    return tiled == _output_sizes(problem) and math.prod(strides) <= _MAX_TILE


def _steps(problem: Problem) -> list[int]:
    """Between the indices of neighbouring cells, along each axis."""
    sizes = _output_sizes(problem)
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _in_tiles(problem: Problem, indices: jax.Array) -> tuple[jax.Array, list[int]]:
    """The indices, and a tile's cells, counted from the tile's own corner."""
    strides, steps = problem.options.rule.stride, _steps(problem)
    corners = total(map(product, zip(positions(indices.shape[1:-1]), strides, steps, strict=True)))
    return indices - corners, [int(np.dot(cell, steps)) for cell in np.ndindex(strides)]


def _has_ragged_rows(indices: jax.Array) -> bool:
    """A loop along them would be scalar code, with a branch for each cell."""
    return indices.shape[-1] == 1 and cpu.is_ragged(indices.shape[-2])


def _has_strays(problem: Problem, indices: jax.Array) -> jax.Array:
    """Whether an index lies outside its tile. XLA reduces slowly, so parts are first overlaid."""
    parts = jnp.split(indices, cpu.largest_divisor(len(indices), 8))
    strays = (
        all_of(places != cell for cell in cells)
        for places, cells in (_in_tiles(problem, part) for part in parts)
    )
    found = functools.reduce(jnp.logical_or, strays)
    if _has_ragged_rows(indices):
        found = cpu.materialize(found.reshape(len(found), -1))
    return found.any()


def _broadcast_to_tiles(problem: Problem, x: jax.Array, indices: jax.Array) -> jax.Array:
    strides, (places, _) = problem.options.rule.stride, _in_tiles(problem, indices)
    # The cells again, as iotas: a constant table would keep LLVM from unrolling the tile.
    cell = positions(tuple(size for stride in strides for size in (1, stride)))[1::2]
    tile = total(map(operator.mul, cell, _steps(problem)))
    places, x = (jnp.expand_dims(array, range(2, tile.ndim + 1, 2)) for array in (places, x))
    tiles = jnp.where(places == tile, x, 0)
    # One loop along a row of tiles is vectorized, but fills vectors of narrow values slowly.
    if _has_ragged_rows(indices) and (x.dtype.itemsize >= 4 or indices.shape[-2] < cpu.LANES // 2):
        return tiles.reshape(-1, math.prod(tiles.shape[max(tiles.ndim - 4, 1) :]))
    return cpu.keep_rolled(tiles)


def _vectorizes_tiles(problem: Problem) -> bool:
    """Otherwise each value of a few channels last takes a branch."""
    inner = inner_size(problem)
    return inner == 1 or cpu.is_vector_row(inner)


def _select_from_tiles(problem: Problem, cotangent: jax.Array, indices: jax.Array) -> jax.Array:
    if _has_ragged_rows(indices):
        # No two indices are equal, as each is in its own tile.
        return cpu.take(cotangent.ravel(), _flat_targets(problem, indices)[0][..., 0])
    strides, (places, cells) = problem.options.rule.stride, _in_tiles(problem, indices)
    gradient = jnp.zeros(indices.shape, cotangent.dtype)
    for cell, start in zip(cells, np.ndindex(strides), strict=True):
        values = lax.slice(cotangent, (0, *start, 0), cotangent.shape, (1, *strides, 1))
        gradient = jnp.where(places == cell, values, gradient)
    axes = [axis for axis, stride in enumerate(strides, 1) if stride > 1]
    return cpu.keep_rolled(ahead_of_windows(gradient, cotangent, axes))


def _by_tiles(
    tiled: Callable[..., jax.Array],
    general: Callable[..., jax.Array],
    workspace: Callable[[Problem], int],
    suits: Callable[[Problem], bool] = always,
) -> Algorithm:
    """Vectorized and on every core, if each index lies in its own window, as pooling's do."""

    @folded
    def run(problem: Problem, values: jax.Array, indices: jax.Array) -> jax.Array:
        def flat(branch: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
            # XLA would copy operands of other shapes.
            shaped = map(jnp.reshape, arrays, (values.shape, indices.shape))
            return cpu.reshaped(branch(problem, *shaped), [-1])

        branches = (functools.partial(flat, branch) for branch in (general, tiled))
        operands = cpu.materialize((values.ravel(), indices.ravel()))
        result: jax.Array = lax.cond(_has_strays(problem, indices), *branches, *operands)
        sizes = problem.options.layout.spatial_shape(problem.results[0].shape)
        return result.reshape(len(values), *sizes, -1)

    fits = needs(_tiles_exactly, "needs an output of the input's size times a small stride")
    return Algorithm("cpu_windows", storing(run), (on_cpu, fits), suits, workspace)


@folded
def _unpool_kernel(problem: Problem, x: jax.Array, indices: jax.Array) -> jax.Array:
    from pallas_kernels import unpooling

    return unpooling.unpool(x, indices, _output_sizes(problem))


@folded
def _unpool_backward_kernel(
    problem: Problem, cotangent: jax.Array, indices: jax.Array
) -> jax.Array:
    from pallas_kernels import unpooling

    return unpooling.unpool_backward(cotangent, indices)


_CLAIMS = float_copies(of_input=2, of_output=1)

max_unpool_p = Operator(
    "max_unpool",
    _check,
    [
        Algorithm("pallas", _unpool_kernel, (on_gpu,), workspace=float_copies(of_output=1)),
        _by_tiles(_broadcast_to_tiles, _scatter, float_copies(of_input=1), _vectorizes_tiles),
        # One scatter of the values, where the general algorithm scatters claims and then gathers.
        Algorithm(
            "cpu_scatter", storing(folded(_scatter)), (on_cpu,), workspace=float_copies(of_input=1)
        ),
        Algorithm("xla", _unpool, workspace=_CLAIMS),
    ],
    example=_example,
)
max_unpool_backward_p = Adjoint(
    "max_unpool_backward",
    max_unpool_p,
    [
        Algorithm(
            "pallas", _unpool_backward_kernel, (on_gpu,), workspace=float_copies(of_output=1)
        ),
        _by_tiles(_select_from_tiles, _gather, _CLAIMS),
        Algorithm("cpu_scatter", storing(folded(_gather)), (on_cpu,), workspace=_CLAIMS),
        Algorithm("xla", _unpool_backward, workspace=_CLAIMS),
    ],
)
defvjp_linear(max_unpool_p, max_unpool_backward_p)
