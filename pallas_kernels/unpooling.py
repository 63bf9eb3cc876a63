"""Max unpooling, on `(outer, *spatial, inner)` arrays.

Each value first claims its cell with an atomic maximum, so the last one wins in any thread order.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.indexing import run_length, unravel, when
from pallas_kernels.simt import Buffer


def unpool(x: jax.Array, indices: jax.Array, sizes: Sequence[int]) -> jax.Array:
    shape = (x.shape[0], *sizes, x.shape[-1])
    claims = _claims(indices, shape)
    run = run_length(claims.dtype, claims.size)

    def unpool_gather(thread: jax.Array, x: Buffer, claims: Buffer, y: Buffer) -> None:
        values = []
        for claim in claims.load(thread * run, run):
            (value,) = x.load(jnp.maximum(claim - 1, 0))
            values.append(jnp.where(claim > 0, value, jnp.zeros_like(value)))
        y.store(thread * run, values)

    outputs = [jax.ShapeDtypeStruct(shape, x.dtype)]
    return simt.launch(unpool_gather, claims.size // run, [x, claims], outputs)[0]


def unpool_backward(cotangent: jax.Array, indices: jax.Array) -> jax.Array:
    def unpool_backward_gather(
        thread: jax.Array, source: Buffer, own: Buffer, claims: Buffer, gradient: Buffer
    ) -> None:
        target, in_range = _target(thread, own, indices.shape, cotangent.shape)
        (value,), (claim,) = source.load(target), claims.load(target)
        gradient.store(
            thread, [jnp.where(in_range & (claim == thread + 1), value, jnp.zeros_like(value))]
        )

    inputs = [cotangent, indices, _claims(indices, cotangent.shape)]
    outputs = [jax.ShapeDtypeStruct(indices.shape, cotangent.dtype)]
    return simt.launch(unpool_backward_gather, indices.size, inputs, outputs)[0]


def _claims(indices: jax.Array, shape: Sequence[int]) -> jax.Array:
    """For each cell, one more than the flat index of the last value that targets it, or 0."""

    def unpool_claim(thread: jax.Array, own: Buffer, claims: Buffer) -> None:
        target, in_range = _target(thread, own, indices.shape, shape)
        when(in_range, lambda: claims.maximum(target, thread + 1))

    accumulators = [jax.ShapeDtypeStruct(shape, jnp.int32)]
    return simt.launch(unpool_claim, indices.size, [indices], accumulators=accumulators)[0]


def _target(
    thread: jax.Array, indices: Buffer, pooled: Sequence[int], unpooled: Sequence[int]
) -> tuple[jax.Array, jax.Array]:
    cells, inner = math.prod(unpooled[1:-1]), unpooled[-1]
    plane, _, lane = unravel(thread, (math.prod(pooled[1:-1]), inner))
    (index,) = indices.load(thread)
    cell = jnp.minimum(jnp.maximum(index, 0), cells - 1)
    return (plane * cells + cell) * inner + lane, cell == index
