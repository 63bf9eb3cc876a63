"""Per-thread (SIMT) kernels on Mosaic GPU. The only file that knows Mosaic's internals.

Mosaic has no gather, scatter or scalar atomic. It does keep every scalar in a register of each CUDA
thread, so a scalar made from the thread index turns ordinary scalar `jax.numpy` code, with
data-dependent loops and branches, into per-thread code. Only the thread index and the memory
operations need `inline_mgpu`.

A body must hold no barrier and no array-valued operation, since both assume that all 128 threads of
a warpgroup take the same path.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, vector

_WARPGROUP = 128
_WARPGROUPS_PER_BLOCK = 2
_GLOBAL_ADDRESS_SPACE = 1

_SCALAR = plgpu.Layout.WG_SPLAT(())
# jax 0.12 rejects a kernel that may write to an input. 0.11 has no way to say that it does not.
_READ_ONLY = plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()

type Lanes = list[jax.Array]


@dataclass(frozen=True)
class Buffer:
    """A flat array in GPU memory, or one of several that each thread may `pick` between.

    A run of `width` elements must start at a multiple of `width`, and hold at most 16 bytes.
    """

    refs: Sequence[Any]
    which: Any = 0

    @property
    def dtype(self) -> Any:
        return self.refs[0].dtype

    def pick(self, which: Any) -> Self:
        return replace(self, which=which)

    def load(self, index: Any, width: int = 1) -> Lanes:
        def emit(pointer: Any, element: Any, _: Any) -> list[Any]:
            alignment = width * self.dtype.itemsize
            run = llvm.load(ir.VectorType.get((width,), element), pointer, alignment=alignment)
            return [_wrap(vector.extract(run, [], [lane]), self.dtype) for lane in range(width)]

        return list(self._access(emit, index, [], _READ_ONLY, [_scalar_type(self.dtype)] * width))

    def store(self, index: Any, values: Lanes) -> None:
        def emit(pointer: Any, element: Any, values: list[Any]) -> None:
            run = vector.from_elements(ir.VectorType.get((len(values),), element), values)
            llvm.store(run, pointer, alignment=len(values) * self.dtype.itemsize)

        self._access(emit, index, values, plgpu.RefType())

    def add(self, index: Any, values: Lanes) -> None:
        """Adds floats atomically: in one instruction for float32, from capability 9.0 on."""
        size = self.dtype.itemsize
        kind, register = ("f32", "f") if size == 4 else ("f64", "d")

        def emit(pointer: Any, _: Any, values: list[Any]) -> None:
            operands = [f"${lane + 1}" for lane in range(len(values))]
            if len(values) > 1 and size == 4 and mgpu.utils.get_arch().major >= 9:
                code = f"red.global.add.v{len(values)}.f32 [$0], {{{', '.join(operands)}}};"
            else:
                lines = (
                    f"red.global.add.{kind} [$0+{lane * size}], {operand};"
                    for lane, operand in enumerate(operands)
                )
                code = "\n".join(lines)
            _assembly(code, "l" + f",{register}" * len(values), pointer, *values)

        self._access(emit, index, values, plgpu.RefType())

    def maximum(self, index: Any, value: jax.Array) -> None:
        """Raises an int32 to `value`, atomically."""

        def emit(pointer: Any, _: Any, values: list[Any]) -> None:
            _assembly("red.global.max.s32 [$0], $1;", "l,r", pointer, *values)

        self._access(emit, index, [value], plgpu.RefType())

    def _access(
        self,
        emit: Callable[..., Any],
        index: Any,
        values: Lanes,
        ref_type: Any,
        returns: Any = None,
    ) -> Any:
        def at_address(_: Any, refs: list[Any], which: Any, index: Any, values: list[Any]) -> Any:
            element, which = ir.MemRefType(refs[0].type).element_type, _unwrap(which)
            base = mgpu.utils.memref_ptr(refs[0])
            for number, ref in enumerate(refs[1:], 1):
                picked = arith.cmpi(
                    arith.CmpIPredicate.eq, which, arith.constant(which.type, number)
                )
                base = llvm.select(picked, mgpu.utils.memref_ptr(ref), base)
            pointer = mgpu.utils.getelementptr(base, [_unwrap(index)], element)
            pointer = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL_ADDRESS_SPACE), pointer)
            return emit(pointer, element, [_unwrap(value) for value in values])

        types = ([ref_type] * len(self.refs), _SCALAR, _SCALAR, [_SCALAR] * len(values))
        return plgpu.inline_mgpu(arg_types=types, return_type=returns)(at_address)(
            list(self.refs),
            jnp.int32(self.which),
            jnp.int32(index),
            [v.astype(self.dtype) for v in values],
        )


def launch(
    body: Callable[..., None],
    threads: int,
    inputs: Sequence[Any],
    outputs: Sequence[Any] = (),
    accumulators: Sequence[Any] = (),
) -> list[Any]:
    """Runs `body(thread, *inputs, *outputs, *accumulators)` once for each thread.

    Each argument is a `Buffer`. An input may be None, and an input or accumulator may be a list,
    which becomes one buffer to `pick` from.

    Args:
      outputs: `jax.ShapeDtypeStruct`s of arrays that start undefined.
      accumulators: the same, of arrays that start at zero.

    Returns:
      The outputs, then the accumulators.
    """
    block = _WARPGROUP * _WARPGROUPS_PER_BLOCK
    # Without the barriers XLA fuses neighbouring slices into the call. It then passes misaligned
    # pointers, or one buffer as both an input and an output.
    sources = lax.optimization_barrier([array.ravel() for array in jax.tree.leaves(inputs)])
    sums = [
        jax.new_ref(jnp.zeros(math.prod(s.shape), s.dtype)) for s in jax.tree.leaves(accumulators)
    ]
    structure = jax.tree.structure([list(inputs), list(accumulators), list(outputs)])

    def kernel(*refs: Any) -> None:
        read, added, written = jax.tree.unflatten(structure, refs)
        buffers = [
            None if ref is None else Buffer(jax.tree.leaves(ref)) for ref in read + written + added
        ]
        thread = lax.axis_index("block").astype(jnp.int32) * block + _thread_in_block()
        pl.when(thread < threads)(lambda: body(thread, *buffers))

    written = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((math.prod(s.shape),), s.dtype) for s in outputs],
        grid=(pl.cdiv(threads, block),),
        grid_names=("block",),
        num_threads=_WARPGROUPS_PER_BLOCK,
        thread_name="warpgroup",
        kernel_name=body.__name__,
        compiler_params=plgpu.CompilerParams(unsafe_no_auto_barriers=True),
    )(*sources, *sums)
    specs, structure = jax.tree.flatten([*outputs, *accumulators])
    flat = zip([*written, *map(jax.freeze, sums)], specs, strict=True)
    return list(
        jax.tree.unflatten(
            structure, [lax.optimization_barrier(a).reshape(spec.shape) for a, spec in flat]
        )
    )


def _thread_in_block() -> Any:
    def emit(_: Any) -> Any:
        index = gpu.thread_id(gpu.Dimension.x)
        return _wrap(arith.index_cast(ir.IntegerType.get_signless(32), index), jnp.int32)

    return plgpu.inline_mgpu(return_type=_scalar_type(jnp.int32))(emit)()


def _assembly(code: str, constraints: str, *operands: Any) -> None:
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, code, constraints, has_side_effects=True)


def _scalar_type(dtype: Any) -> Any:
    return plgpu.ShapeDtypeStruct((), dtype, layout=_SCALAR)


def _wrap(value: Any, dtype: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=mgpu.utils.is_signed(dtype))


def _unwrap(value: Any) -> Any:
    return value.registers.item() if isinstance(value, mgpu.FragmentedArray) else value
