"""The static description of one use of a primitive."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from megjax.core.policy import Policy


@dataclass(frozen=True)
class Spec:
    """An array's shape and dtype. A size may be symbolic under `jax.export`."""

    shape: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, array: Any) -> Self:
        return cls(tuple(array.shape), array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.dtype.itemsize) * self.size

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Signature(NamedTuple):
    """What a layout check returns: the results, and a label for each axis of each array.

    Axes that share a letter may be split across devices together, and an axis marked "." must be
    whole. A result is summed over the letters that it lacks, as in `einsum`.
    """

    results: tuple[Spec, ...]
    operand_axes: tuple[str, ...]
    result_axes: tuple[str, ...]


@dataclass(frozen=True)
class Call:
    """A primitive's only parameter.

    Attributes:
      options: the family's frozen, validated arguments.
      policy: the execution policy in force when the forward call was traced.
      batch_rank: how many leading axes `vmap` has added. An operand that is shared along one of
        them has size 1 there.
      linear: how many leading operands a linear primitive is linear in.
      like: a backward primitive's results, which its operands do not determine.
    """

    options: Any
    policy: Policy
    batch_rank: int = 0
    linear: int = 1
    like: tuple[Spec, ...] = ()


@dataclass(frozen=True)
class Target:
    """Where the code will run.

    Attributes:
      capability: the CUDA compute capability, on that platform.
      exporting: the code is being serialized, and may run on another machine.
      partitioned: XLA will split the code across devices, so it must keep batch axes apart.
    """

    platform: str
    capability: tuple[int, ...] | None = None
    exporting: bool = False
    partitioned: bool = False


@dataclass(frozen=True)
class Problem:
    """One device's share of a call: all that an algorithm may depend on.

    Attributes:
      reversible: the algorithm is being differentiated in reverse mode, which needs static loops.
    """

    call: Call
    operands: tuple[Spec, ...]
    results: tuple[Spec, ...]
    target: Target
    reversible: bool = False

    @property
    def options(self) -> Any:
        return self.call.options

    @property
    def batch_rank(self) -> int:
        return self.call.batch_rank

    @property
    def arrays(self) -> tuple[Spec, ...]:
        return self.operands + self.results

    @property
    def primals(self) -> tuple[Spec, ...]:
        """The forward operands, whether this is a linear forward or its backward."""
        if self.call.like:
            return self.results + self.operands[self.call.linear :]
        return self.operands

    @property
    def output(self) -> Spec:
        """The forward result, whether this is a forward or a backward."""
        return self.operands[0] if self.call.like else self.results[0]

    @property
    def symbolic(self) -> bool:
        return not all(isinstance(size, int) for spec in self.arrays for size in spec.shape)

    @property
    def empty(self) -> bool:
        return any(0 in spec.shape for spec in self.arrays)
