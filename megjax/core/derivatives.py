"""Every derivative of a primitive, built from its `custom_vjp` and its general algorithm.

A forward primitive states its derivative once, with `defvjp`, in terms of backward primitives. Each
backward primitive is the `Adjoint` of a linear one, so forward mode is the pullback transposed.
Higher derivatives are `Tangent`s and their adjoints, made on demand.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from megjax.core.algorithm import Algorithm, always, without_atomics
from megjax.core.primitive import Operator, fit
from megjax.core.problem import Call, Problem, Signature, Spec
from megjax.core.profiling import random_array


def defvjp(
    operator: Operator,
    backward: Callable[[Call, Sequence[Spec], Any, jax.Array], Sequence[jax.Array | None]],
    forward: Callable[..., tuple[list[jax.Array], Any]] | None = None,
) -> None:
    """Gives `operator` a `jax.custom_vjp` for its first result. Any others are indices.

    Args:
      backward: takes the call, the operands' specs, the residuals and the cotangent, and returns
        the cotangents of the leading operands. Those that nobody asked for are never computed.
      forward: takes the call and the operands, and returns the results and the residuals. By
        default the residuals are the operands, of which only those that are used are kept.
    """

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
        specs = [Spec.of(primal) for primal in primals]

        def primal(*operands: Any) -> list[jax.Array]:
            return operator(call, *operands, linear=call.linear)

        def with_residuals(*operands: Any) -> tuple[list[jax.Array], Any]:
            return forward(call, *operands) if forward else (primal(*operands), operands)

        def pull_back(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
            gradients = backward(call, specs, residuals, cotangents[0])
            return (*gradients, *[None] * (len(primals) - len(gradients)))

        if not jnp.issubdtype(specs[0].dtype, jnp.inexact):
            results = primal(*primals)
            return results, [_zero_tangent(result) for result in results]

        function = jax.custom_vjp(primal)
        function.defvjp(with_residuals, pull_back)
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

        def of_moving(moved: dict[int, Any]) -> tuple[jax.Array, list[jax.Array]]:
            value, *indices = function(*(moved.get(i, p) for i, p in enumerate(primals)))
            return value, indices

        value, pullback, indices = jax.vjp(of_moving, {i: primals[i] for i in moving}, has_aux=True)
        (tangent,) = jax.linear_transpose(pullback, value)((moving,))
        return [value, *indices], [tangent, *map(_zero_tangent, indices)]

    ad.primitive_jvps[operator] = jvp


class Adjoint(Operator):
    """The transpose of `parent`, which is linear in its leading operands.

    It takes the cotangents, then the parent's other operands, and shares the parent's layout check.

    Args:
      linear_part: for an affine parent, maps its options to those that make it linear.
    """

    takes_like = True
    is_adjoint = True

    def __init__(
        self,
        name: str,
        parent: Operator,
        algorithms: Sequence[Algorithm],
        linear_part: Callable[[Any], Any] = lambda options: options,
    ) -> None:
        super().__init__(
            name, self._check, algorithms, example=self._example, loops_on_data=parent.loops_on_data
        )
        self.parent = parent
        for source, transposed in ((parent, self), (self, parent)):
            ad.primitive_transposes[source] = functools.partial(_transpose, transposed, linear_part)
            ad.primitive_jvps.setdefault(source, functools.partial(_linear_jvp, source))

    def parent_problem(self, problem: Problem) -> Problem:
        call = replace(problem.call, linear=len(problem.results))
        cotangents = problem.operands[: problem.call.linear]
        return self.parent.problem(call, problem.primals, cotangents, problem.target)

    def _check(self, call: Call, operands: Sequence[Spec]) -> Signature:
        cotangents, count = tuple(operands[: call.linear]), len(call.like)
        forward = self.parent.check(
            replace(call, linear=count, like=cotangents), (*call.like, *operands[call.linear :])
        )
        if cotangents != forward.results:
            raise ValueError(
                f"{self.name}: the cotangent must be {list(forward.results)}, like the output of "
                f"{call.options.function}, got {list(cotangents)}."
            )
        axes = forward.operand_axes
        return Signature(call.like, forward.result_axes + axes[count:], axes[:count])

    def _example(self, problem: Problem, rng: np.random.Generator) -> list[Any]:
        cotangents = [random_array(spec, rng) for spec in problem.operands[: problem.call.linear]]
        forward = self.parent.example(self.parent_problem(problem), rng)
        return cotangents + forward[len(problem.results) :]


class Tangent(Operator):
    """The derivative of `parent` along its operand at `position`.

    It takes that operand's tangent, then all of the parent's operands.
    """

    def __init__(self, parent: Operator, position: int, parent_linear: int = 1) -> None:
        general = Algorithm(
            "xla",
            self._run,
            reproducible=without_atomics if parent.takes_like else always,
            workspace=lambda problem: sum(spec.nbytes for spec in problem.arrays),
        )
        super().__init__(
            f"{parent.name}_jvp",
            self._check,
            [general],
            example=self._example,
            loops_on_data=parent.loops_on_data,
        )
        self.parent, self.position, self.parent_linear = parent, position, parent_linear
        self.takes_like = parent.takes_like

    def _check(self, call: Call, operands: Sequence[Spec]) -> Signature:
        parent = self.parent.check(replace(call, linear=self.parent_linear), operands[1:])
        if operands[0] != (primal := operands[1:][self.position]):
            raise ValueError(f"{self.name}: the tangent must be {primal}, got {operands[0]}.")
        axes = parent.operand_axes
        return parent._replace(operand_axes=(axes[self.position], *axes))

    def _parent_problem(self, problem: Problem, operands: Sequence[Any]) -> Problem:
        call = replace(problem.call, linear=self.parent_linear)
        specs = [Spec.of(operand) for operand in operands]
        parent = self.parent.problem(call, specs, problem.results, problem.target)
        return replace(parent, reversible=problem.reversible)

    def _example(self, problem: Problem, rng: np.random.Generator) -> list[Any]:
        parent = self._parent_problem(problem, problem.operands[1:])
        return [random_array(problem.operands[0], rng), *self.parent.example(parent, rng)]

    def _run(self, problem: Problem, tangent: jax.Array, *operands: jax.Array) -> Any:
        def along(moved: jax.Array) -> list[jax.Array]:
            arrays = list(operands)
            arrays[self.position] = moved
            parent = self._parent_problem(problem, arrays)
            return self.parent.evaluate(self.parent.general, parent, *arrays)

        primal, tangent = jnp.broadcast_arrays(operands[self.position], tangent)
        return jax.jvp(along, (primal,), (tangent,))[1]


@functools.cache
def _tangent(parent: Operator, position: int, parent_linear: int) -> Tangent:
    """A higher derivative, and its adjoint, as JAX derives them from the general algorithm."""
    tangent = Tangent(parent, position, parent_linear)

    def transposed(problem: Problem, *operands: jax.Array) -> Any:
        forward = replace(adjoint.parent_problem(problem), reversible=True)
        cotangents, rest = operands[: problem.call.linear], operands[problem.call.linear :]
        zero = jnp.zeros(problem.results[0].shape, problem.results[0].dtype)
        _, pullback = jax.vjp(lambda t: tangent.evaluate(tangent.general, forward, t, *rest), zero)
        return pullback(list(cotangents))

    general = replace(tangent.general, run=transposed, reproducible=without_atomics)
    adjoint = Adjoint(f"{parent.name}_vjp", tangent, [general])
    return tangent


def _linear_jvp(
    operator: Operator, primals: Sequence[Any], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
    count = call.linear
    terms = [
        _tangent(operator, position, count)(call, tangent, *primals, like=call.like)
        for position, tangent in enumerate(tangents)
        if position >= count and not isinstance(tangent, ad.Zero)
    ]
    if not all(isinstance(tangent, ad.Zero) for tangent in tangents[:count]):
        linear = map(ad.instantiate_zeros, tangents[:count])
        terms.append(operator(call, *linear, *primals[count:], linear=count, like=call.like))
    totals = [functools.reduce(jnp.add, parts) for parts in zip(*terms, strict=True)]
    return operator.bind(*primals, call=call), totals


def _transpose(
    transposed: Operator,
    linear_part: Callable[[Any], Any],
    cotangents: Sequence[Any],
    *operands: Any,
    call: Call,
) -> list[jax.Array | None]:
    linear, rest = operands[: call.linear], operands[call.linear :]
    if any(map(ad.is_undefined_primal, rest)):
        raise TypeError(f"{call.options.function} is linear only in x, so cannot be transposed.")
    like = [Spec.of(x.aval if ad.is_undefined_primal(x) else x) for x in linear]
    results = transposed(
        replace(call, options=linear_part(call.options)),
        *map(ad.instantiate_zeros, cotangents),
        *rest,
        linear=len(cotangents),
        like=like,
    )
    wanted = [
        fit(result, spec) if ad.is_undefined_primal(operand) else None
        for result, spec, operand in zip(results, like, linear, strict=True)
    ]
    return wanted + [None] * len(rest)


def _zero_tangent(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def defvjp_linear(operator: Operator, adjoint: Adjoint) -> None:
    """The `custom_vjp` of an operator whose only derivative is along its linear operands."""

    def backward(call: Call, specs: Sequence[Spec], operands: Any, cotangent: jax.Array) -> Any:
        return adjoint(call, cotangent, *operands[call.linear :], like=specs[: call.linear])

    defvjp(operator, backward)
