"""The execution policy: the user's say in which algorithm runs."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

import jax

from megjax.core.arguments import Arguments

# Every primitive adds its algorithms' names when it is declared.
ALGORITHM_NAMES: set[str] = set()

_DETERMINISM_FLAG = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=(true|1))?(\s|$)", re.IGNORECASE
)

# Unlike a global or a context variable, this is part of every jit cache key.
_context = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Policy:
    strategy: str = "heuristic"
    reproducible: bool = False
    workspace_limit: int | None = None
    algorithm: tuple[str, ...] = ()


def current_policy() -> Policy:
    policy: Policy = _context.value or Policy()
    if _DETERMINISM_FLAG.search(os.environ.get("XLA_FLAGS", "")):
        return dataclasses.replace(policy, reproducible=True)
    return policy


def execution_policy(
    strategy: str = "heuristic",
    reproducible: bool = False,
    workspace_limit: int | None = None,
    algorithm: str | Sequence[str] | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Sets how algorithms are chosen for the calls traced inside a `with` block.

    The policy belongs to the current thread, and an inner block replaces an outer one. A jitted
    function is traced again when it is called under another policy. A backward pass uses the policy
    of its forward pass.

    Args:
      strategy: `"heuristic"` takes the first eligible algorithm. `"profile"` times them once per
        problem and device, and keeps the times on disk. `"cached"` uses those times where there are
        some, and never measures.
      reproducible: allow only algorithms that give the same bits on every run.
      workspace_limit: the most scratch bytes that an algorithm may need.
      algorithm: a name, a prefix such as `"pallas"`, or several of these in order of preference.
        It binds the primitives that have an algorithm so named. End with `"xla"` to stay portable.

    Example:
      >>> with megjax.execution_policy(reproducible=True, algorithm=("pallas", "xla")):
      ...     megjax.max_pool2d(jnp.ones((1, 1, 4, 4)), 2).shape
      (1, 1, 2, 2)
    """
    arguments = Arguments("execution_policy")
    if workspace_limit is not None:
        workspace_limit = arguments.integer("workspace_limit", workspace_limit, minimum=0)
    policy = Policy(
        arguments.choice("strategy", strategy, ("heuristic", "profile", "cached")),
        arguments.flag("reproducible", reproducible),
        workspace_limit,
        _algorithm_prefixes(arguments, algorithm),
    )
    return _applied(policy)


def _algorithm_prefixes(arguments: Arguments, algorithm: object) -> tuple[str, ...]:
    if algorithm is None:
        return ()
    prefixes = tuple(algorithm) if isinstance(algorithm, tuple | list) else (algorithm,)
    for prefix in prefixes:
        if not (isinstance(prefix, str) and any(n.startswith(prefix) for n in ALGORITHM_NAMES)):
            allowed = f"one of {', '.join(sorted(ALGORITHM_NAMES))}, or a prefix of one"
            raise arguments.invalid("algorithm", allowed, prefix)
    return prefixes


@contextlib.contextmanager
def _applied(policy: Policy) -> Iterator[None]:
    with _context(policy):
        yield
