"""The public `repeat` and `tile`."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from megjax.core.arguments import Arguments, Integer, Sizes, is_sequence
from megjax.core.dispatch import dispatcher
from megjax.core.policy import current_policy
from megjax.core.problem import Call
from megjax.repeating.counts import Counts, repeat_counts_p
from megjax.repeating.uniform import Uniform, repeat_p

_REPEAT = Arguments("repeat")


def repeat(
    x: ArrayLike,
    repeats: Sizes | ArrayLike | None = None,
    axis: Integer | None = None,
    *,
    times: Sizes | None = None,
    total_repeat_length: Integer | None = None,
) -> jax.Array:
    """Repeats each element, as `numpy.repeat` does, or along all axes at once.

    Args:
      x: an array of any dtype.
      repeats: one count, or a count for each element along `axis`.
      axis: the axis to repeat along. None flattens `x` first.
      times: in place of `repeats` and `axis`, one count for each axis of `x`.
      total_repeat_length: the result's size along `axis`, needed when the counts are traced. A
        longer result is cut, and a shorter one is filled with the last element of `x`. Traced
        counts cannot be checked, and a negative one counts as 0.

    Example:
      >>> megjax.repeat(jnp.array([[1, 2]]), times=(2, 2)).tolist()
      [[1, 1, 2, 2], [1, 1, 2, 2]]
      >>> megjax.repeat(jnp.array([7, 8, 9]), [0, 2, 1]).tolist()
      [8, 8, 9]
    """
    if repeats is None or (type(repeats) is int and total_repeat_length is None):
        return _uniform(repeats, axis, times, total_repeat_length)(x)
    if times is not None:
        raise _REPEAT.invalid("times", "None when repeats is given", times)

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(repeats)):
        if total_repeat_length is None:
            raise TypeError(
                "repeat: repeats is traced, so the result's size is unknown. "
                "Pass total_repeat_length, or give repeats as a Python or NumPy value."
            )
        return _by_counts(axis, total_repeat_length)(x, repeats)

    counts = np.asarray(repeats)
    if counts.size and (counts.dtype.kind not in "iu" or counts.min() < 0 or counts.max() >= 2**31):
        raise _REPEAT.invalid("repeats", "integer counts, at least 0 and below 2**31", repeats)
    if total_repeat_length is None:
        if counts.shape in ((), (1,)):
            return _uniform(counts.item(), axis, None, None)(x)
        total_repeat_length = int(counts.sum(dtype=np.int64))
    return _by_counts(axis, total_repeat_length)(x, counts.astype(np.int32))


def tile(x: ArrayLike, reps: Sizes) -> jax.Array:
    """Repeats the whole array, as `numpy.tile` does.

    Args:
      x: an array of any dtype.
      reps: a count for each of the last axes. With more counts than axes, `x` gains leading axes.

    Example:
      >>> megjax.tile(jnp.array([1, 2]), (2, 2)).tolist()
      [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    return _tile(reps)(x)


@dataclass(frozen=True)
class _Request:
    """What is known before the rank of `x` is. With `axes_given`, `counts` has one per axis."""

    function: str
    counts: tuple[int, ...]
    axis: int | None = None
    axes_given: bool = False


def _counts(arguments: Arguments, name: str, value: Any) -> tuple[int, ...]:
    arguments.static(name, value)
    return arguments.sizes(name, value, len(value) if is_sequence(value) else 1, minimum=0)


def _parse_axis(axis: Any) -> int | None:
    return None if axis is None else _REPEAT.integer("axis", axis, minimum=None)


def _parse_uniform(repeats: Any, axis: Any, times: Any, total_repeat_length: Any) -> _Request:
    if (repeats is None) == (times is None):
        raise TypeError(f"repeat: pass one of repeats and times, got {repeats!r} and {times!r}.")
    if times is None:
        return _Request("repeat", _counts(_REPEAT, "repeats", repeats), _parse_axis(axis))
    for name, value in (("axis", axis), ("total_repeat_length", total_repeat_length)):
        if value is not None:
            raise _REPEAT.invalid(name, "None when times is given", value)
    return _Request("repeat", _counts(_REPEAT, "times", times), axes_given=True)


def _parse_by_counts(axis: Any, total_repeat_length: Any) -> _Request:
    length = _REPEAT.integer("total_repeat_length", total_repeat_length, minimum=0)
    return _Request("repeat", (length,), _parse_axis(axis))


def _with_axis(x: Any, axis: int | None) -> tuple[jax.Array, int]:
    x = _REPEAT.array("x", x)
    if axis is None:
        return x.ravel(), 0
    if not -x.ndim <= axis < x.ndim:
        raise _REPEAT.invalid("axis", f"in [{-x.ndim}, {x.ndim}) for x of shape {x.shape}", axis)
    return x, axis % x.ndim


def _repeat_uniformly(request: _Request, x: jax.Array) -> jax.Array:
    if request.axes_given:
        x, times = _REPEAT.array("x", x), request.counts
    else:
        x, axis = _with_axis(x, request.axis)
        times = tuple(request.counts[0] if other == axis else 1 for other in range(x.ndim))
    return repeat_p(Call(Uniform("repeat", times, whole=False), current_policy()), x)[0]


def _repeat_by_counts(request: _Request, x: jax.Array, repeats: jax.Array) -> jax.Array:
    x, axis = _with_axis(x, request.axis)
    counts = _REPEAT.indices("repeats", repeats)
    if counts.shape in ((), (1,)):
        counts = jnp.broadcast_to(counts, (x.shape[axis],))
    options = Counts("repeat", axis, length=request.counts[0])
    return repeat_counts_p(Call(options, current_policy()), x, counts)[0]


def _tile_whole(request: _Request, x: jax.Array) -> jax.Array:
    x = Arguments("tile").array("x", x)
    x = x[(None,) * (len(request.counts) - x.ndim)]
    times = (1,) * (x.ndim - len(request.counts)) + request.counts
    return repeat_p(Call(Uniform("tile", times, whole=True), current_policy()), x)[0]


_uniform = dispatcher(_parse_uniform, _repeat_uniformly)
_by_counts = dispatcher(_parse_by_counts, _repeat_by_counts)
_tile = dispatcher(
    lambda reps: _Request("tile", _counts(Arguments("tile"), "reps", reps)), _tile_whole
)
