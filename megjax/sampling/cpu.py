"""Sampling on x86.

With many channels, loops run along the channels of one pixel (*rows*). With few, they run along the
pixels, and LLVM fills each vector with scalar loads (*planes*).
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, needs, on_cpu
from megjax.core.cpu import VECTOR_RUN, materialize
from megjax.core.problem import Problem
from megjax.core.scalars import Value, to_pixel, total
from megjax.sampling import flat
from megjax.sampling.footprints import Footprint, all_sites, fits_pairs
from megjax.sampling.options import TAPS, extents_of


def _pixel_major(problem: Problem, images: jax.Array) -> jax.Array:
    """`(images * pixels, channels)`."""
    folded = flat.fold(problem, images)
    folded = folded if problem.options.layout.channels_last else cpu.swap_last_axes(folded)
    return folded.reshape(-1, folded.shape[-1])


def _from_pixel_major(problem: Problem, rows: jax.Array) -> jax.Array:
    shape, rows = problem.results[0].shape, materialize(rows.astype(problem.results[0].dtype))
    if not problem.options.layout.channels_last:
        rows = cpu.swap_last_axes(
            rows.reshape(math.prod(shape[: problem.batch_rank + 1]), -1, rows.shape[-1])
        )
    return rows.reshape(shape)


def _blend(problem: Problem, footprint: Footprint, table: jax.Array, first: jax.Array) -> jax.Array:
    extents = extents_of(problem)

    def read(offset: Value) -> list[jax.Array]:
        offset = offset if isinstance(offset, int) or table.ndim == 1 else offset[..., 0]
        return [footprint.gather(table, offset, first).astype(extents.wide)]

    if jnp.issubdtype(extents.dtype, jnp.integer):
        value = total(weight * read(offset)[0] for offset, weight, _ in footprint.stencil.corners())
    else:
        (value,) = footprint.stencil.blend(read)
    return to_pixel(
        value if footprint.constant is None else value + footprint.constant, extents.dtype
    )


def _sample_rows(problem: Problem, x: jax.Array, *where: jax.Array) -> jax.Array:
    site, image = all_sites(problem, *where)
    footprint = Footprint.of(problem, site, image * extents_of(problem).image_pixels, forward=True)
    footprint = footprint.map(lambda array: array.reshape(-1, 1))
    return _from_pixel_major(
        problem, _blend(problem, footprint, _pixel_major(problem, x), footprint.first[:, 0])
    )


def _sample_planes(problem: Problem, x: jax.Array, *where: jax.Array) -> jax.Array:
    extents, (items, lines, width) = extents_of(problem), flat.grid_shape(problem)
    site, image = all_sites(problem, *where)
    footprint = Footprint.of(
        problem, site, image * (extents.channels * extents.image_pixels), forward=True
    )
    # XLA splits only the outermost axis among threads, so that one takes in the lines as well.
    shape = (items, extents.channels, lines, width)
    footprint = footprint.map(
        lambda array: jnp.broadcast_to(array[:, None], shape).reshape(-1, width)
    )
    channel = lax.broadcasted_iota(jnp.int32, shape, 1).reshape(-1, width)
    y = _blend(problem, footprint, x.ravel(), footprint.first + channel * extents.image_pixels)
    return materialize(y).reshape(problem.output.shape)


def _image_gradient(
    by_rows: bool, problem: Problem, cotangent: jax.Array, *where: jax.Array
) -> jax.Array:
    """One compiled loop over the pixels. XLA's scatter would first write out every update."""
    extents, (items, lines, width) = extents_of(problem), flat.grid_shape(problem)
    channels, pixels, images = extents.channels, extents.image_pixels, math.prod(extents.images)
    site, image = all_sites(problem, *where)
    footprint = Footprint.of(
        problem, site, image * pixels * (1 if by_rows else channels), forward=False
    )
    footprint = footprint.map(jnp.ravel)
    source = _pixel_major(problem, cotangent) if by_rows else cotangent.ravel()

    def add_pixel(item: jax.Array, pixel: jax.Array, sums: jax.Array) -> jax.Array:
        own = footprint.map(lambda array: cpu.read(array, item * (lines * width) + pixel))
        for channel in range(1 if by_rows else channels):
            plane = item if by_rows else item * channels + channel
            value = cpu.read(source, plane * (lines * width) + pixel).astype(extents.wide)
            for offset, _, (share,) in own.stencil.spread([value]):
                cell = own.first + channel * pixels + offset
                sums = cpu.write(sums, cpu.read(sums, cell) + share, cell)
        return sums

    def add_item(item: jax.Array, sums: jax.Array) -> Any:
        return lax.fori_loop(0, lines * width, functools.partial(add_pixel, item), sums)

    shape = (images * pixels, channels) if by_rows else (images * pixels * channels,)
    sums = lax.fori_loop(0, items, add_item, jnp.zeros(shape, extents.wide))
    return _from_pixel_major(problem, sums) if by_rows else sums.reshape(problem.results[0].shape)


def _coordinates_gradient(
    by_rows: bool, problem: Problem, cotangent: jax.Array, x: jax.Array, *where: jax.Array
) -> jax.Array:
    extents, shape = extents_of(problem), flat.grid_shape(problem)
    channels, wide, last = extents.channels, extents.wide, problem.options.layout.channels_last
    site, image = all_sites(problem, *where)
    footprint = Footprint.of(
        problem,
        site,
        image * extents.image_pixels * (1 if by_rows or last else channels),
        forward=False,
    )
    footprint = footprint.map(lambda array: array.reshape(-1, shape[-1]))
    offsets = [offset for offset, _, _ in footprint.stencil.corners()]

    def beyond_fill(values: jax.Array) -> jax.Array:
        return values.astype(wide) - site.stencil.fill if site.stencil.fill else values.astype(wide)

    if by_rows:
        table, scale = (
            _pixel_major(problem, x),
            _pixel_major(problem, cotangent).reshape(-1, shape[-1], channels).astype(wide),
        )
        terms = tuple(beyond_fill(footprint.gather(table, offset)) * scale for offset in offsets)
        dots = lax.reduce(
            terms, (wide.type(0),) * len(terms), lambda a, b: tuple(map(jnp.add, a, b)), [2]
        )
    else:
        scales = [
            s.reshape(-1, shape[-1]).astype(wide)
            for s in jnp.unstack(flat.fold(problem, cotangent), axis=2 if last else 1)
        ]
        if last:
            tables = [x.reshape(-1, channels)[:, channel] for channel in range(channels)]
        else:
            length = x.size - (channels - 1) * extents.image_pixels
            tables = [
                x.ravel()[channel * extents.image_pixels :][:length] for channel in range(channels)
            ]
        dots = [
            total(
                beyond_fill(footprint.gather(t, offset)) * s
                for t, s in zip(tables, scales, strict=True)
            )
            for offset in offsets
        ]

    def slope(axis: int) -> jax.Array:
        terms = (
            jnp.where(rate == 0, 0, rate * dot)
            for rate, dot in zip(footprint.slopes(axis), dots, strict=True)
        )
        return total(terms)

    # A fusion has one result, but a complex one holds two slopes.
    both = materialize(lax.complex(slope(0), slope(1)))
    slopes = [
        both.real,
        both.imag,
        *(materialize(slope(axis)) for axis in range(2, len(site.sizes))),
    ]
    entries = site.pull_back([slope.reshape(shape) for slope in slopes])
    if problem.options.has_matrix:
        gradient = jnp.stack([entry.sum((1, 2)) for entry in entries], -1)
    else:
        gradient = lax.select_n(
            lax.broadcasted_iota(jnp.int32, (*shape, len(entries)), 3),
            *(jnp.broadcast_to(e[..., None], (*shape, len(entries))) for e in entries),
        )
    return flat.unfold_coordinates_gradient(problem, gradient)


def _workspace(by_rows: bool, problem: Problem) -> int:
    extents = extents_of(problem)
    rank, taps = len(extents.image_size), TAPS[problem.options.interpolation]
    per_pixel = 2 + rank * (1 if fits_pairs(problem) else 2 * taps)
    transposed = by_rows and not problem.options.layout.channels_last and extents.channels > 1
    copies = (
        math.prod(extents.images) * extents.image_pixels * extents.channels + problem.output.size
    ) * transposed
    return int(extents.wide.itemsize * (per_pixel * math.prod(flat.grid_shape(problem)) + copies))


def _prefers_rows(problem: Problem) -> bool:
    extents = extents_of(problem)
    dense = (
        4 * problem.output.size
        >= math.prod(extents.images) * extents.image_pixels * extents.channels
    )
    return extents.channels >= VECTOR_RUN and (problem.options.layout.channels_last or dense)


_CHANNELS_FIRST = needs(
    lambda p: not p.options.layout.channels_last, "needs a channels-first layout"
)
_FEW_CHANNELS = needs(
    lambda p: extents_of(p).channels < VECTOR_RUN, f"needs fewer than {VECTOR_RUN} channels"
)


def _algorithms(
    by_rows: Any, by_planes: Any, both: tuple[Any, ...], planes: tuple[Any, ...]
) -> list[Algorithm]:
    return [
        Algorithm(
            "cpu_planes",
            by_planes,
            (on_cpu, *both, *planes),
            lambda p: not _prefers_rows(p),
            functools.partial(_workspace, False),
        ),
        Algorithm(
            "cpu_rows", by_rows, (on_cpu, *both), workspace=functools.partial(_workspace, True)
        ),
    ]


SAMPLE = _algorithms(_sample_rows, _sample_planes, (), (_CHANNELS_FIRST,))
IMAGE_GRADIENT = _algorithms(
    *(functools.partial(_image_gradient, r) for r in (True, False)),
    (cpu.compiles_loops,),
    (_CHANNELS_FIRST, _FEW_CHANNELS),
)
COORDINATES_GRADIENT = _algorithms(
    *(functools.partial(_coordinates_gradient, r) for r in (True, False)), (), (_FEW_CHANNELS,)
)
