"""Runs the GPU kernels' bodies in NumPy, all threads in lockstep.

An access that is out of bounds, misaligned or too wide raises, and so does an output that is not
written exactly once. This proves a kernel's logic, not its lowering.
"""

import contextlib
import math
from dataclasses import dataclass, replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive

from megjax.core.problem import Target

access_p = Primitive("access")
access_p.multiple_results = True
access_p.def_abstract_eval(
    lambda *_, kind, width, dtype, **__: (
        [jax.core.ShapedArray((), dtype)] * width * (kind == "load")
    )
)


@dataclass(frozen=True)
class Buffer:
    """`slots` number the arrays in memory that a thread may pick from."""

    slots: tuple
    dtype: np.dtype
    which: object = 0

    def pick(self, which):
        return replace(self, which=which)

    def _access(self, kind, index, width, values=()):
        assert width & (width - 1) == 0 and width * self.dtype.itemsize <= 16
        operands = jnp.int32(self.which), jnp.int32(index), *(v.astype(self.dtype) for v in values)
        return access_p.bind(*operands, kind=kind, width=width, dtype=self.dtype, slots=self.slots)

    def load(self, index, width=1):
        return self._access("load", index, width)

    def store(self, index, values):
        self._access("store", index, len(values), values)

    def add(self, index, values):
        self._access("add", index, len(values), values)

    def maximum(self, index, value):
        self._access("maximum", index, 1, [value])


def _divide(a, b, **_):
    """A GPU multiplies by the reciprocal, which may be off in the last bit."""
    return a * (1 / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _round(a, rounding_method):
    assert rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return np.rint(a)


_ELEMENTWISE = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "rem": np.fmod, "neg": np.negative,
    "abs": np.abs, "max": np.maximum, "min": np.minimum, "and": np.bitwise_and,
    "or": np.bitwise_or, "not": np.invert, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "div": _divide,
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "convert_element_type": np.asarray,
}  # fmt: skip


class Machine:
    def __init__(self, memory):
        self.memory = memory
        self.stores = [np.zeros(array.size, int) for array in memory]

    def run(self, closed, operands, active):
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True)
        )

        def read(atom):
            value = atom.val if isinstance(atom, Literal) else values[atom]
            return np.broadcast_to(np.asarray(value).astype(atom.aval.dtype), active.shape)

        for equation in jaxpr.eqns:
            name, inputs = equation.primitive.name, [read(atom) for atom in equation.invars]
            assert all(variable.aval.shape == () for variable in equation.outvars), equation
            if name in _ELEMENTWISE:
                results = [_ELEMENTWISE[name](*inputs)]
            elif name == "round":
                results = [_round(*inputs, **equation.params)]
            else:
                results = getattr(self, f"_{name}")(inputs, active, **equation.params)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _jit(self, inputs, active, jaxpr, **_):
        return self.run(jaxpr, inputs, active)

    def _cond(self, inputs, active, branches):
        taken = [self.run(b, inputs[1:], active & (inputs[0] == k)) for k, b in enumerate(branches)]
        return [np.choose(inputs[0], options) for options in zip(*taken, strict=True)]

    def _while(self, inputs, active, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
        for_test, inputs = inputs[:cond_nconsts], inputs[cond_nconsts:]
        for_body, state = inputs[:body_nconsts], inputs[body_nconsts:]
        while (active := active & self.run(cond_jaxpr, for_test + state, active)[0]).any():
            updated = self.run(body_jaxpr, for_body + state, active)
            state = [np.where(active, new, old) for new, old in zip(updated, state, strict=True)]
        return state

    def _scan(self, inputs, active, jaxpr, length, **_):
        constants = len(inputs) - len(jaxpr.jaxpr.outvars)
        for _ in range(length):
            inputs[constants:] = self.run(jaxpr, inputs, active)
        return inputs[constants:]

    def _access(self, inputs, active, kind, width, dtype, slots):
        which, index, *values = inputs
        assert ((which >= 0) & (which < len(slots)))[active].all()
        loaded = np.zeros((width, active.size), dtype)
        for number, slot in enumerate(slots):
            array, own = self.memory[slot], active & (which == number)
            assert ((index >= 0) & (index <= array.size - width))[own].all(), (
                f"{kind} out of bounds"
            )
            assert (index[own] % width == 0).all(), f"misaligned {kind}"
            cells = index[own] + np.arange(width)[:, None]
            if kind == "load":
                loaded[:, own] = array[cells]
            elif kind == "store":
                array[cells] = np.array(values)[:, own]
                np.add.at(self.stores[slot], cells, 1)
            else:
                getattr(np, kind).at(array, cells, np.array(values)[:, own])
        return list(loaded) if kind == "load" else []


def launch(body, threads, inputs, outputs=(), accumulators=()):
    arrays, arguments = jax.tree.flatten([*inputs, *outputs, *accumulators])
    sources = jax.tree.leaves(inputs)
    specs, results = jax.tree.flatten([*outputs, *accumulators])

    def buffer(slots):
        slots = tuple(jax.tree.leaves(slots))
        return Buffer(slots, arrays[slots[0]].dtype) if slots else None

    buffers = [buffer(slots) for slots in arguments.unflatten(range(len(arrays)))]
    program = jax.make_jaxpr(lambda thread: body(thread, *buffers))(np.int32(0))

    def execute(*words):
        given = [np.array(w).view(s.dtype).ravel() for w, s in zip(words, sources, strict=True)]
        machine = Machine(given + [np.zeros(math.prod(s.shape), s.dtype) for s in specs])
        with np.errstate(all="ignore"):
            machine.run(program, [np.arange(threads)], np.ones(threads, bool))
        for counts in machine.stores[len(given) :][: len(outputs)]:
            assert (counts == 1).all(), "an output is not written exactly once"
        return [array.view(np.uint8) for array in machine.memory[len(given) :]]

    # As bytes, since a callback narrows 64-bit types unless its caller has x64 on.
    in_bytes = [
        jax.ShapeDtypeStruct((math.prod(s.shape) * s.dtype.itemsize,), np.uint8) for s in specs
    ]
    written = jax.pure_callback(execute, in_bytes, *(s.ravel().view(np.uint8) for s in sources))
    return results.unflatten(
        [w.view(s.dtype).reshape(s.shape) for w, s in zip(written, specs, strict=True)]
    )


@contextlib.contextmanager
def interpreted_gpu():
    """Lowers as if for a GPU, with the kernels interpreted."""
    with (
        mock.patch("megjax.core.primitive.Target", lambda *_: Target("cuda", (9, 0))),
        mock.patch("pallas_kernels.simt.launch", launch),
    ):
        yield
