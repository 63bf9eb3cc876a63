"""What a JAX user would write without megjax."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.ndimage import map_coordinates

from benchmarks.timing import Runner, jax_runner, with_gradients
from benchmarks.workloads import Workload

_MODES = {"constant": "constant", "replicate": "nearest", "reflect_101": "mirror"}


def runners(workload: Workload, arrays: list[Any], cotangent: Any) -> Iterator[tuple[str, Runner]]:
    if function := function_for(workload):
        if cotangent is not None:
            function, arrays = (
                with_gradients(function, workload.differentiated),
                [*arrays, cotangent],
            )
        yield "stock JAX", jax_runner(jax.jit(function), arrays)


def function_for(workload: Workload) -> Callable[..., Any] | None:
    name, options = workload.function, workload.options
    if name.startswith(("max_pool", "avg_pool")):
        return functools.partial(_pool, workload)
    if name == "repeat":
        times = enumerate(workload.per_axis(options["times"]))
        counts = [(count, axis) for axis, count in times if count > 1]
        return lambda x: functools.reduce(lambda y, step: jnp.repeat(y, *step), counts, x)
    if name == "tile":
        return lambda x: jnp.tile(x, workload.per_axis(options["reps"]))
    if (
        workload.family == "sampling"
        and name != "affine_grid"
        and options.get("interpolation") != "cubic"
    ):
        return functools.partial(_sample, workload)
    return None


def _pool(workload: Workload, x: jax.Array) -> jax.Array:
    def per_axis(value: Any, other: Any) -> list[Any]:
        first = 1 if workload.channels_last else 2
        return [value if 0 <= axis - first < workload.rank else other for axis in range(x.ndim)]

    kernel, stride, padding = workload.options.values()
    window = per_axis(kernel, 1), per_axis(stride, 1), per_axis((padding, padding), (0, 0))
    is_bytes = x.dtype == jnp.uint8
    if workload.function.startswith("max"):
        return lax.reduce_window(x, x.dtype.type(0) if is_bytes else -jnp.inf, lax.max, *window)
    ones = jnp.ones(
        [n if spatial else 1 for n, spatial in zip(x.shape, per_axis(True, False), strict=True)]
    )
    total, count = (
        lax.reduce_window(a, 0.0, lax.add, *window) for a in (x.astype(jnp.float32), ones)
    )
    return (total / count + 0.5 if is_bytes else total / count).astype(x.dtype)


def _sample(workload: Workload, x: jax.Array, where: jax.Array) -> jax.Array:
    sizes, options = workload.shape[2:], workload.options
    border = options.get("border", "replicate")
    if workload.function == "grid_sample":
        where, border = ((where + 1) * jnp.array(sizes[::-1]) - 1) / 2, "constant"
    elif workload.function != "remap":
        pixels = jnp.stack([*jnp.indices(sizes, jnp.float32)[::-1], jnp.ones(sizes)], -1)
        where = jnp.einsum("nij,hwj->nhwi", where, pixels, precision="highest")
        where = where[..., :2] / where[..., 2:] if "persp" in workload.function else where

    def plane(x: jax.Array, where: jax.Array) -> jax.Array:
        order = int(options.get("interpolation") != "nearest")
        return map_coordinates(x, jnp.unstack(where, axis=-1)[::-1], order, _MODES[border])

    axis = -1 if workload.channels_last else 0
    return jax.vmap(jax.vmap(plane, (axis, None), axis))(x, where)
