"""A named way to compute a primitive, and the rules that say when it may be used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from megjax.core.problem import Problem

# Returns why an algorithm cannot take a problem, or None if it can.
type Rule = Callable[[Problem], str | None]

# A mismatch between a kernel and its GPU can abort the process, so these are the ones CI compiles.
KERNEL_JAX_VERSIONS = ((0, 11), (0, 12))
KERNEL_CAPABILITIES = ((7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0))

# A kernel may pad three channels to four, and must still index the result with int32.
_KERNEL_MAX_ELEMENTS = 3 * 2**29 - 2**12


def always(_: Problem) -> bool:
    return True


def never(_: Problem) -> bool:
    return False


def _no_workspace(_: Problem) -> int:
    return 0


def without_atomics(problem: Problem) -> bool:
    """Whether XLA adds up a scatter's updates in a fixed order, which it does not on a GPU."""
    return problem.target.platform in ("cpu", "tpu")


def float_copies(*, of_input: float = 0, of_output: float = 0) -> Callable[[Problem], int]:
    """A workspace of so many arrays like the forward input and output, at 4 or 8 bytes a value."""

    def workspace(problem: Problem) -> int:
        image, output = problem.primals[0], problem.output
        itemsize = max(image.dtype.itemsize, 4)
        return int(itemsize * (of_input * image.size + of_output * output.size))

    return workspace


@dataclass(frozen=True)
class Algorithm:
    """One way to compute a primitive.

    Attributes:
      run: takes the problem and the operands, and returns an array or a sequence of them. A result
        may come in a wider dtype, and need not be summed over the `vmap` axes that it shares.
      requires: the availability rules, checked in order.
      suits: whether the heuristic should favour it. If not, it ranks after all those that do.
      workspace: its scratch bytes.
      reproducible: whether it gives the same bits on every run.
      fusible: whether XLA may fuse its last step into the caller's next, though tuned for a CPU.
      needs_x64: whether it uses 64-bit types that its operands do not have.
    """

    name: str
    run: Callable[..., Any]
    requires: tuple[Rule, ...] = ()
    suits: Callable[[Problem], bool] = always
    workspace: Callable[[Problem], int] = _no_workspace
    reproducible: Callable[[Problem], bool] = always
    fusible: bool = False
    needs_x64: Callable[[Problem], bool] = never

    def unavailable(self, problem: Problem) -> str | None:
        return next(filter(None, (rule(problem) for rule in self.requires)), None)


def needs(condition: Callable[[Problem], bool], reason: str) -> Rule:
    return lambda problem: None if condition(problem) else reason


def _tuned_for(platform: str, problem: Problem) -> str | None:
    if problem.target.platform != platform:
        return f"needs platform {platform}, not {problem.target.platform}"
    if problem.symbolic:
        return "needs static sizes"
    if problem.target.partitioned:
        return "cannot be split over Auto mesh axes; use Explicit axes or shard_map"
    if problem.empty:
        return "an array is empty"
    return None


def on_cpu(problem: Problem) -> str | None:
    return _tuned_for("cpu", problem)


def on_gpu(problem: Problem) -> str | None:
    """The rule that every Pallas kernel shares."""
    if reason := _tuned_for("cuda", problem):
        return reason
    target = problem.target
    if jax.__version_info__[:2] not in KERNEL_JAX_VERSIONS:
        return f"kernels need jax 0.11 or 0.12, not {jax.__version__}"
    if target.capability not in KERNEL_CAPABILITIES:
        return (
            f"kernels need a compute capability in {KERNEL_CAPABILITIES}, not {target.capability}"
        )
    if target.exporting and not any(p.startswith("pallas") for p in problem.call.policy.algorithm):
        return "a kernel is tied to one GPU generation, so it is exported only if asked for by name"
    if any(spec.dtype.itemsize > 4 for spec in problem.arrays):
        return "kernels do not take 64-bit types"
    if any(spec.size > _KERNEL_MAX_ELEMENTS for spec in problem.arrays):
        return f"kernels take at most {_KERNEL_MAX_ELEMENTS} elements"
    return None
