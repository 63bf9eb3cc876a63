"""The primitive class: layout checks, `vmap`, sharding and lowering, written once."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import ManualAxisType

from megjax.core.algorithm import Algorithm, on_cpu
from megjax.core.arguments import Arguments
from megjax.core.chooser import choose
from megjax.core.policy import ALGORITHM_NAMES
from megjax.core.problem import Call, Problem, Signature, Spec, Target
from megjax.core.profiling import attached_device, random_operands
from megjax.core.sharding import Placement, place

# What Mosaic GPU assumes when no GPU is attached.
DEFAULT_CAPABILITY = (9, 0)

type Check = Callable[[Call, Sequence[Spec]], Signature]
type Example = Callable[[Problem, np.random.Generator], list[Any]]


class Operator(Primitive):
    """A primitive with several algorithms.

    Args:
      check: validates the operands, without the axes that `vmap` added, and gives the signature.
      algorithms: in the heuristic's order. The one named "xla" is always available.
      example: makes realistic operands for profiling.
      loops_on_data: whether, for given options, the general algorithm has loops whose length
        depends on the data. XLA cannot partition those without communication.
    """

    multiple_results = True

    declared: ClassVar[list[Operator]] = []

    # Whether `Call.like` gives the results, and whether the linear operands are cotangents.
    takes_like = False
    is_adjoint = False

    def __init__(
        self,
        name: str,
        check: Check,
        algorithms: Sequence[Algorithm],
        *,
        example: Example = random_operands,
        loops_on_data: Callable[[Any], bool] = lambda options: False,
    ) -> None:
        super().__init__(name)
        self.check, self.algorithms = check, list(algorithms)
        self.example, self.loops_on_data = example, loops_on_data
        self.general = next(algorithm for algorithm in algorithms if algorithm.name == "xla")
        self.declared.append(self)
        ALGORITHM_NAMES.update(algorithm.name for algorithm in algorithms)

        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[self] = self._batch
        mlir.register_lowering(self, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda", "tpu"):
            mlir.register_lowering(self, functools.partial(self._lower, platform), platform)

    def __call__(
        self, call: Call, *operands: Any, linear: int = 1, like: Sequence[Any] = ()
    ) -> list[jax.Array]:
        """Applies the primitive with the options, policy and `vmap` axes of `call`."""
        like = tuple(map(Spec.of, like)) if self.takes_like else ()
        call = replace(call, linear=linear, like=like)
        avals = [jax.typeof(operand) for operand in operands]
        placement = place(avals, self.signature(call, avals))
        return list(self.bind(*placement.align(operands), call=call))

    def signature(self, call: Call, operands: Sequence[Any]) -> Signature:
        """The layout check's signature, with the axes that `vmap` added."""
        rank = call.batch_rank

        def unbatched(arrays: Sequence[Any]) -> tuple[Spec, ...]:
            return tuple(Spec(tuple(array.shape[rank:]), array.dtype) for array in arrays)

        inner = self.check(
            replace(call, batch_rank=0, like=unbatched(call.like)), unbatched(operands)
        )
        batch = _batch_shape(operands, rank)
        labels = _batch_labels(rank)
        return Signature(
            call.like or tuple(Spec(batch + r.shape, r.dtype) for r in inner.results),
            tuple(labels + axes for axes in inner.operand_axes),
            tuple(labels + axes for axes in inner.result_axes),
        )

    def plan(
        self, call: Call, avals: Sequence[Any], target: Target, device_count: int = 1
    ) -> tuple[Problem, Placement]:
        """Splits the call across devices, and describes one device's share."""
        signature = self.signature(call, avals)
        # Auto axes do not say what is sharded. The best guess is a mapped axis; any guess is right.
        claimable = _batch_labels(call.batch_rank) if self.loops_on_data(call.options) else ""
        placement = place(avals, signature, claimable)
        problem = self.problem(
            call,
            placement.shards(avals, signature.operand_axes),
            placement.shards(signature.results, signature.result_axes),
            replace(target, partitioned=placement.leaves_to_xla(device_count)),
        )
        return problem, placement

    def problem(
        self, call: Call, operands: Sequence[Spec], results: Sequence[Spec], target: Target
    ) -> Problem:
        """Algorithms may count on cotangents that have every `vmap` axis in full."""
        operands, rank = list(operands), call.batch_rank
        if self.is_adjoint:
            batch = _batch_shape([*operands, *results], rank)
            for i, spec in enumerate(operands[: call.linear]):
                operands[i] = Spec(batch + spec.shape[rank:], spec.dtype)
        call = replace(call, like=tuple(results) if self.takes_like else ())
        return Problem(call, tuple(operands), tuple(results), target)

    def evaluate(
        self, algorithm: Algorithm, problem: Problem, *operands: jax.Array
    ) -> list[jax.Array]:
        if problem.empty:
            # Any result after the first that holds signed integers is an index: -1 means none.
            return [
                jnp.full(spec.shape, -1, spec.dtype)
                if position and spec.dtype == jnp.int32
                else jnp.zeros(spec.shape, spec.dtype)
                for position, spec in enumerate(problem.results)
            ]
        shapes = (spec.shape for spec in problem.operands)
        results = algorithm.run(problem, *map(jnp.broadcast_to, operands, shapes))
        results = [
            fit(result, spec)
            for result, spec in zip(jax.tree.leaves(results), problem.results, strict=True)
        ]
        if on_cpu not in algorithm.requires or algorithm.fusible:
            return results
        # The caller's next step can then overwrite a result, which it cannot through a reshape.
        return [lax.optimization_barrier(result) for result in results]

    @contextlib.contextmanager
    def configured(self, algorithm: Algorithm, problem: Problem) -> Iterator[None]:
        """Algorithms are traced under one configuration, whatever the caller's is."""
        wide = any(str(spec.dtype).endswith(("t64", "x128")) for spec in problem.arrays)
        # Symbolic sizes already have the caller's integer type.
        wide = wide or algorithm.needs_x64(problem) or (problem.symbolic and jax.enable_x64.value)
        with (
            jax.enable_x64(bool(wide)),
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            yield

    def _abstract_eval(self, *avals: Any, call: Call) -> list[Any]:
        signature = self.signature(call, avals)
        placement = place(avals, signature)
        arguments = Arguments(call.options.function)
        for spec in placement.shards(avals, signature.operand_axes):
            arguments.indexable("an input", spec.shape)
        for spec in placement.shards(signature.results, signature.result_axes):
            arguments.indexable("the output", spec.shape)
        return [
            avals[0].update(
                spec.shape, spec.dtype, False, sharding=placement.sharding(spec.shape, axes)
            )
            for spec, axes in zip(signature.results, signature.result_axes, strict=True)
        ]

    def _batch(
        self, axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, call: Call
    ) -> tuple[list[jax.Array], list[int | None]]:
        if all(dim is None for dim in dims):
            results = self.bind(*operands, call=call)
            return results, [None] * len(results)
        operands = [
            jnp.expand_dims(operand, 0) if dim is None else jnp.moveaxis(operand, dim, 0)
            for operand, dim in zip(operands, dims, strict=True)
        ]
        like = [Spec((axis.size, *spec.shape), spec.dtype) for spec in call.like]
        call = replace(call, batch_rank=call.batch_rank + 1)
        results = self(call, *operands, linear=call.linear, like=like)
        return results, [0] * len(results)

    def _lower(self, platform: str, context: Any, *values: Any, call: Call) -> Any:
        module = context.module_context
        target = Target(platform, capability_of(platform), module.lowering_parameters.for_export)
        device_count = getattr(module.axis_context, "num_devices", 1)
        problem, placement = self.plan(call, context.avals_in, target, device_count)
        algorithm = choose(self, problem).algorithm
        evaluate = functools.partial(self.evaluate, algorithm, problem)
        evaluate = jax.named_call(evaluate, name=f"{self.name}.{algorithm.name}")
        # Varying axes were checked while tracing. Inside an algorithm they only cause type errors.
        avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in context.avals_in]
        with self.configured(algorithm, problem):
            rule = mlir.lower_fun(placement.per_device(evaluate, avals), multiple_results=True)
            return rule(context.replace(avals_in=avals), *values)


def capability_of(platform: str) -> tuple[int, ...] | None:
    if platform != "cuda":
        return None
    device = attached_device(platform)
    if device is None:
        return DEFAULT_CAPABILITY
    return tuple(map(int, device.compute_capability.split(".")))


def fit(array: jax.Array, spec: Spec) -> jax.Array:
    """Sums `array` along the axes where `spec` has size 1, and gives it that shape and dtype."""
    shared = [axis for axis, size in enumerate(spec.shape) if size == 1 and array.shape[axis] != 1]
    if shared:
        array = array.sum(shared, keepdims=True)
    if array.dtype != spec.dtype:
        array = array.astype(spec.dtype)
    return jnp.broadcast_to(array, spec.shape)


def _batch_shape(arrays: Sequence[Any], rank: int) -> tuple[int, ...]:
    return tuple(jnp.broadcast_shapes(*(array.shape[:rank] for array in arrays)))


def _batch_labels(rank: int) -> str:
    # Far from the letters that layout checks use.
    return "".join(chr(0x4E00 + axis) for axis in range(rank))
