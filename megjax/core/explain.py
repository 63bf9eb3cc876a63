"""Reports which algorithm each primitive in a function would use, and why."""

import html
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from megjax.core.arguments import Arguments
from megjax.core.chooser import choose, workspace_bytes
from megjax.core.primitive import Operator, capability_of
from megjax.core.problem import Target
from megjax.core.profiling import attached_device

_COLUMNS = ("primitive", "algorithm", "workspace bytes", "reproducible", "refused")


@dataclass(frozen=True)
class Record:
    """The choice for one primitive. `refused` maps each ineligible algorithm to the reason."""

    primitive: str
    algorithm: str
    workspace_bytes: int
    reproducible: bool
    refused: dict[str, str]


class Explanation(list[Record]):
    """A list of records that prints as a table."""

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for record in self:
            by_reason: dict[str, list[str]] = {}
            for name, reason in record.refused.items():
                by_reason.setdefault(reason, []).append(name)
            refusals = [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]
            first, *others = refusals or [""]
            reproducible = "yes" if record.reproducible else "no"
            yield (
                record.primitive,
                record.algorithm,
                str(record.workspace_bytes),
                reproducible,
                first,
            )
            yield from (("", "", "", "", refusal) for refusal in others)

    def __repr__(self) -> str:
        rows = [_COLUMNS, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in row)
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self._rows())
        return f"<table>{line('th', _COLUMNS)}{body}</table>"


def explain(
    f: Callable[..., Any],
    *args: Any,
    platform: str | None = None,
    capability: Sequence[int] | None = None,
) -> Explanation:
    """Lists the megjax primitives that `f(*args)` runs, with the algorithm chosen for each.

    `f` is traced under the current `execution_policy`, and is not run.

    Args:
      f: any function that `jax.jit` accepts. Pass `jax.grad(f)` to see backward primitives.
      *args: arrays or `jax.ShapeDtypeStruct`s.
      platform: `"cpu"`, `"cuda"` or `"tpu"`, attached or not. By default, JAX's default back end.
      capability: the CUDA compute capability. By default the attached GPU's, or else (9, 0).

    Returns:
      A list that prints as a table. Each record has `primitive`, `algorithm`, `workspace_bytes`,
      `reproducible` and `refused`, which maps each ineligible algorithm to the reason.

    Example:
      >>> loss = lambda x: megjax.max_pool2d(x, 2).sum()
      >>> [record.primitive for record in megjax.explain(jax.grad(loss), jnp.ones((1, 1, 4, 4)))]
      ['max_pool_with_offsets', 'max_pool_backward']
    """
    arguments = Arguments("explain")
    if platform is not None:
        platform = arguments.choice("platform", platform, ("cpu", "cuda", "tpu"), {"gpu": "cuda"})
    elif (platform := jax.default_backend()) == "gpu":
        platform = "cuda" if attached_device("cuda") else "other"
    if capability is not None:
        if not isinstance(capability, tuple | list):
            raise arguments.invalid("capability", "a (major, minor) pair", capability)
        capability = arguments.sizes("capability", capability, 2, minimum=0)
    target = Target(platform, capability or capability_of(platform))

    jaxpr = jax.make_jaxpr(f)(*args).jaxpr
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Explanation(_records(live, target))


def _records(jaxpr: Any, target: Target) -> Iterator[Record]:
    for equation in jaxpr.eqns:
        if isinstance(operator := equation.primitive, Operator):
            avals = [variable.aval for variable in equation.invars]
            problem, _ = operator.plan(equation.params["call"], avals, target)
            algorithm, refused = choose(operator, problem)
            workspace = workspace_bytes(algorithm, problem)
            reproducible = algorithm.reproducible(problem)
            yield Record(operator.name, algorithm.name, workspace, reproducible, refused)
        for inner in jaxprs_in_params(equation.params):
            yield from _records(inner, target)
