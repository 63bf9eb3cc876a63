"""Runs the GPU kernels' bodies on any device, one thread after another.

An access that is out of bounds, misaligned or too wide ruins every result, as does an output that no
thread writes. This proves a kernel's logic; `test_kernel_compilation.py` covers its lowering.
"""

import contextlib
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from megjax.core.problem import Target


class Buffer:
    """Several arrays to `pick` from lie end to end in one reference."""

    def __init__(self, ref, sizes, faults, which=0):
        self.ref, self.sizes, self.faults, self.which = ref, sizes, faults, which
        self.dtype = ref.dtype

    def pick(self, which):
        return Buffer(self.ref, self.sizes, self.faults, which)

    def _run(self, index, width):
        assert width & (width - 1) == 0 and width * self.dtype.itemsize <= 16
        sizes, index = jnp.array(self.sizes, jnp.int32), jnp.int32(index)
        self.faults[...] |= (
            (index < 0) | (index > sizes[self.which] - width) | (index & (width - 1) != 0)
        )
        return pl.ds(
            (jnp.cumsum(sizes) - sizes)[self.which] + index if len(sizes) > 1 else index, width
        )

    def load(self, index, width=1):
        return list(self.ref[self._run(index, width)])

    def store(self, index, values):
        self.ref[self._run(index, len(values))] = jnp.stack(values).astype(self.dtype)

    def add(self, index, values):
        run = self._run(index, len(values))
        self.ref[run] += jnp.stack(values).astype(self.dtype)

    def maximum(self, index, value):
        run = self._run(index, 1)
        self.ref[run] = jnp.maximum(self.ref[run], value)


def _garbage(spec):
    return jnp.full(spec.shape, 77 if jnp.issubdtype(spec.dtype, jnp.integer) else 7e3, spec.dtype)


def launch(body, threads, inputs, outputs=(), accumulators=()):
    faults = jax.new_ref(jnp.zeros((), bool))

    def buffer(arrays):
        if arrays is None:
            return None
        flat = [array.ravel() for array in jax.tree.leaves(arrays)]
        return Buffer(jax.new_ref(jnp.concatenate(flat)), [array.size for array in flat], faults)

    zeros = jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), list(accumulators))
    buffers = list(map(buffer, [*inputs, *map(_garbage, outputs), *zeros]))
    lax.fori_loop(jnp.int32(0), jnp.int32(threads), lambda thread, _: body(thread, *buffers), None)

    def result(buffer, specs):
        flat, arrays = buffer.ref[...], []
        specs, structure = jax.tree.flatten(specs)
        for spec in specs:
            own, flat = jnp.split(flat, [math.prod(spec.shape)])
            arrays.append(jnp.where(faults[...], _garbage(spec), own.reshape(spec.shape)))
        return structure.unflatten(arrays)

    return list(map(result, buffers[len(inputs) :], [*outputs, *accumulators]))


@contextlib.contextmanager
def interpreted_gpu():
    """Lowers as if for a GPU, with the kernels interpreted."""
    as_gpu = functools.partial(Target, "cuda", (9, 0))
    with (
        mock.patch("megjax.core.primitive.Target", lambda *_: as_gpu()),
        mock.patch("pallas_kernels.simt.launch", launch),
    ):
        yield
