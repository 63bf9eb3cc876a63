"""Sampling on x86.

By *rows*, the innermost loop runs along the channels of one pixel. By *planes* it runs along the
pixels of one channel, and LLVM fills each vector with scalar loads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from megjax.core import cpu
from megjax.core.algorithm import Algorithm, Rule, always, needs, on_cpu
from megjax.core.cpu import VECTOR_RUN, materialize
from megjax.core.problem import Problem
from megjax.core.scalars import Value, to_pixel, total
from megjax.sampling import flat
from megjax.sampling.footprints import Footprint, all_sites, fits_pairs
from megjax.sampling.options import TAPS, extents_of

# Pixels per scatter, whose updates then stay in cache.
_RUN = 1024

# The most channels that are unrolled. More would compile slowly, for no gain.
_BLOCK = 4

# LLVM unrolls a shorter row of a compiled loop into scalar code.
_VECTORIZED_LOOP_ROW = 56


def _as_rows(problem: Problem, images: jax.Array) -> jax.Array:
    return cpu.as_rows(flat.fold(problem, images), problem.options.layout.channels_last)


def _from_rows(problem: Problem, rows: jax.Array) -> jax.Array:
    return cpu.from_rows(rows, problem.results[0], problem.options.layout)


def _footprint(
    problem: Problem, where: Sequence[jax.Array], by_rows: bool, **options: Any
) -> Footprint:
    extents, (site, image) = extents_of(problem), all_sites(problem, *where)
    return Footprint.of(
        problem,
        site,
        image * extents.image_pixels * (1 if by_rows else extents.channels),
        **options,
    )


def _blend(problem: Problem, footprint: Footprint, read: Callable[[Value], jax.Array]) -> jax.Array:
    extents = extents_of(problem)
    (value,) = footprint.stencil.blend(lambda offset: [read(offset).astype(extents.wide)])
    return to_pixel(
        value if footprint.constant is None else value + footprint.constant, extents.dtype
    )


def _sample_rows(
    problem: Problem, x: jax.Array, *where: jax.Array, finite: bool = False
) -> jax.Array:
    channels, table = extents_of(problem).channels, _as_rows(problem, x)
    pixels = _footprint(problem, where, True, forward=True, uses=channels, finite=finite)

    def read(offset: Value) -> jax.Array:
        return pixels.gather(table, offset if isinstance(offset, int) else offset[..., 0])

    return _from_rows(problem, _blend(problem, pixels.map(lambda array: array[..., None]), read))


def _sample_rows_checked(problem: Problem, x: jax.Array, *where: jax.Array) -> Any:
    """Silencing the taps of weight 0 doubles the time with few channels. Finite ones need none."""
    quick, careful = (functools.partial(_sample_rows, problem, finite=f) for f in (True, False))
    return lax.cond(jnp.isfinite(x.sum(dtype=extents_of(problem).wide)), quick, careful, x, *where)


def _sample_planes(problem: Problem, x: jax.Array, *where: jax.Array) -> jax.Array:
    extents, (items, lines, width) = extents_of(problem), flat.grid_shape(problem)
    pixels = _footprint(problem, where, False, forward=True, uses=extents.channels)
    # XLA splits only the outermost axis among threads, so that one takes in the lines as well.
    shape = (items, extents.channels, lines, width)
    values = pixels.map(lambda array: jnp.broadcast_to(array[:, None], shape).reshape(-1, width))
    plane = lax.broadcasted_iota(jnp.int32, shape, 1).reshape(-1, width) * extents.image_pixels
    y = _blend(problem, values, lambda offset: values.gather(x.ravel(), offset, plane))
    return materialize(y).reshape(problem.output.shape)


def _spread_in_loop(
    by_rows: bool, problem: Problem, cotangent: jax.Array, *where: jax.Array
) -> jax.Array:
    """One compiled loop over the pixels, which adds in place."""
    extents = extents_of(problem)
    planes, pixels = 1 if by_rows else extents.channels, extents.output_pixels
    footprint = _footprint(problem, where, by_rows, forward=False).map(jnp.ravel)
    source = _as_rows(problem, cotangent) if by_rows else cotangent.ravel()

    def add_pixel(item: jax.Array, pixel: jax.Array, sums: jax.Array) -> jax.Array:
        own = footprint.map(lambda array: cpu.read(array, item * pixels + pixel))
        for plane in range(planes):
            value = cpu.read(source, (item * planes + plane) * pixels + pixel).astype(extents.wide)
            for offset, _, (share,) in own.stencil.spread([value]):
                sums = cpu.add(sums, share, own.first + plane * extents.image_pixels + offset)
        return sums

    def add_item(item: jax.Array, sums: jax.Array) -> Any:
        return lax.fori_loop(0, pixels, functools.partial(add_pixel, item), sums)

    zeros = jnp.zeros(problem.results[0].size, extents.wide).reshape(-1, *source.shape[1:])
    sums: jax.Array = lax.fori_loop(0, math.prod(extents.items), add_item, zeros)
    return _from_rows(problem, sums) if by_rows else sums.reshape(problem.results[0].shape)


def _spread_by_scatter(problem: Problem, cotangent: jax.Array, *where: jax.Array) -> jax.Array:
    """XLA's scatter has its updates written out first, so it is given a run of pixels at a time."""
    extents, source = extents_of(problem), _as_rows(problem, cotangent)
    footprint = _footprint(problem, where, True, forward=False).map(jnp.ravel)
    length = min(_RUN, len(source))

    def add_run(number: jax.Array, sums: jax.Array) -> jax.Array:
        # The last run is moved back to fit, and skips the pixels that it meets again.
        start = jnp.minimum(number * length, len(source) - length)
        fresh = start + jnp.arange(length) >= number * length
        own = footprint.map(
            lambda array: materialize(lax.dynamic_slice_in_dim(array, start, length))
        )
        offsets, weights, _ = zip(*own.stencil.corners(), strict=True)
        values = lax.dynamic_slice_in_dim(source, start, length).astype(extents.wide)
        (shares,) = own.stencil.weigh(
            materialize(jnp.where(fresh, jnp.stack(weights), 0))[..., None], [values]
        )
        return cpu.scatter(
            sums, jnp.stack([own.first + offset for offset in offsets]), materialize(shares)
        )

    zeros = jnp.zeros(problem.results[0].size, extents.wide).reshape(-1, extents.channels)
    return _from_rows(problem, lax.fori_loop(0, -(-len(source) // length), add_run, zeros))


def _coordinates_gradient(
    by_rows: bool, problem: Problem, cotangent: jax.Array, x: jax.Array, *where: jax.Array
) -> jax.Array:
    extents, shape = extents_of(problem), flat.grid_shape(problem)
    channels, wide, last = extents.channels, extents.wide, problem.options.layout.channels_last
    site, _ = all_sites(problem, *where)
    # Otherwise XLA would share these gathers with the forward's, and write them to memory.
    x, cotangent = materialize((x, cotangent))
    block = max(n for n in range(1, _BLOCK + 1) if channels % n == 0)
    footprint = _footprint(problem, where, by_rows or last, forward=False, uses=channels // block)
    footprint = footprint.map(lambda array: array.reshape(-1, shape[-1]))
    offsets = [offset for offset, _, _ in footprint.stencil.corners()]

    def above_fill(table: jax.Array, offset: Value, plane: Value = 0) -> jax.Array:
        values = footprint.gather(table, offset, plane).astype(wide)
        return values - site.stencil.fill if site.stencil.fill else values

    def of_block(first: Value) -> list[jax.Array]:
        axis, pixels = 2 if last else 1, extents.image_pixels
        scales = lax.dynamic_slice_in_dim(flat.fold(problem, cotangent), first, block, axis)
        dots = []
        for channel, scale in enumerate(jnp.unstack(scales, axis=axis)):
            table = (
                x.reshape(-1, channels)[:, channel]
                if last
                else x.ravel()[channel * pixels :][: x.size - (block - 1) * pixels]
            )
            dots.append(
                [
                    above_fill(table, o, first * pixels) * scale.reshape(-1, shape[-1]).astype(wide)
                    for o in offsets
                ]
            )
        return _packed_slopes(footprint, [total(corner) for corner in zip(*dots, strict=True)])

    if by_rows:
        table, scale = (
            _as_rows(problem, x),
            _as_rows(problem, cotangent).reshape(-1, shape[-1], channels),
        )
        terms = tuple(above_fill(table, offset) * scale.astype(wide) for offset in offsets)
        # One reduction with several results stays a single fusion, gathers and all.
        dots = lax.reduce(
            terms, (wide.type(0),) * len(terms), lambda a, b: tuple(map(jnp.add, a, b)), [2]
        )
        packed = _packed_slopes(footprint, dots)
    else:
        zeros = (
            [jnp.zeros(slope.shape, slope.dtype) for slope in jax.eval_shape(of_block, 0)]
            if block < channels
            else []
        )
        packed = (
            of_block(0)
            if block == channels
            else lax.fori_loop(
                0,
                channels // block,
                lambda k, sums: list(map(jnp.add, sums, of_block(k * block))),
                zeros,
            )
        )

    both, *others = materialize(packed)
    entries = site.pull_back([slope.reshape(shape) for slope in (both.real, both.imag, *others)])
    if problem.options.has_matrix:
        gradient = jnp.stack([entry.sum((1, 2)) for entry in entries], -1)
    else:
        # XLA fuses nothing into a concatenation along the last axis.
        full = (*shape, len(entries))
        gradient = lax.select_n(
            lax.broadcasted_iota(jnp.int32, full, 3),
            *(jnp.broadcast_to(e[..., None], full) for e in entries),
        )
    return flat.unfold_coordinates_gradient(problem, gradient)


def _packed_slopes(footprint: Footprint, dots: Sequence[jax.Array]) -> list[jax.Array]:
    """From each corner's values dotted with the cotangent. One complex result holds two slopes."""
    down, across, *others = (
        total(
            jnp.where(rate == 0, 0, rate * dot)
            for rate, dot in zip(footprint.slopes(axis), dots, strict=True)
        )
        for axis in range(len(footprint.sizes))
    )
    return [lax.complex(down, across), *others]


def _workspace(by_rows: bool, problem: Problem) -> int:
    extents = extents_of(problem)
    rank, taps = len(extents.image_size), TAPS[problem.options.interpolation]
    per_pixel = 2 + rank * (1 if fits_pairs(problem) else 2 * taps)
    transposes = by_rows and not problem.options.layout.channels_last and extents.channels > 1
    copies = _image_elements(problem) + problem.output.size if transposes else 0
    return int(extents.wide.itemsize * (per_pixel * math.prod(flat.grid_shape(problem)) + copies))


def _image_elements(problem: Problem) -> int:
    extents = extents_of(problem)
    return math.prod(extents.images) * extents.image_pixels * extents.channels


def _channels(problem: Problem) -> int:
    return extents_of(problem).channels


def _repays_checking(problem: Problem) -> bool:
    reads_most = 4 * problem.output.size >= _image_elements(problem)
    is_float = jnp.issubdtype(problem.output.dtype, jnp.floating)
    return (
        1 < _channels(problem) < VECTOR_RUN
        and problem.output.size > 2**14
        and reads_most
        and is_float
        and problem.options.interpolation == "linear"
    )


def _algorithm(
    name: str, run: Callable[..., Any], *requires: Rule, suits: Callable[[Problem], bool] = always
) -> Algorithm:
    return Algorithm(
        name, run, (on_cpu, *requires), suits, functools.partial(_workspace, "planes" not in name)
    )


_CHANNELS_FIRST = needs(
    lambda p: not p.options.layout.channels_last, "needs a channels-first layout"
)
_FEW_CHANNELS = needs(lambda p: _channels(p) <= _BLOCK, f"needs at most {_BLOCK} channels")
_spread_planes, _spread_rows = (
    functools.partial(_spread_in_loop, by_rows) for by_rows in (False, True)
)

SAMPLE = [
    # Needs no transposes, which cost more than vector loads along the channels would save.
    _algorithm("cpu_planes", _sample_planes, _CHANNELS_FIRST),
    _algorithm("cpu_rows_checked", _sample_rows_checked, suits=_repays_checking),
    _algorithm("cpu_rows", _sample_rows),
]
IMAGE_GRADIENT = [
    _algorithm(
        "cpu_planes",
        _spread_planes,
        cpu.compiles_loops,
        _CHANNELS_FIRST,
        _FEW_CHANNELS,
        suits=lambda p: p.options.interpolation != "cubic",
    ),
    _algorithm(
        "cpu_rows",
        _spread_rows,
        cpu.compiles_loops,
        suits=lambda p: not VECTOR_RUN <= _channels(p) < _VECTORIZED_LOOP_ROW,
    ),
    # Vectorized at any width, and needs no compiled loop.
    _algorithm("cpu_scatter", _spread_by_scatter),
]
COORDINATES_GRADIENT = [
    _algorithm(
        "cpu_planes",
        functools.partial(_coordinates_gradient, False),
        lambda p: _CHANNELS_FIRST(p) and _FEW_CHANNELS(p),
        suits=lambda p: _channels(p) < 3 or not p.options.layout.channels_last,
    ),
    _algorithm("cpu_rows", functools.partial(_coordinates_gradient, True)),
]
