"""Makes an eager call cost little more than the dispatch of a jitted function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np


def dispatcher[Result](
    parse: Callable[..., Hashable], apply: Callable[..., Result]
) -> Callable[..., Callable[..., Result]]:
    """Returns a function from a user's static arguments to a jitted function of arrays.

    `parse` validates the static arguments and returns options that have a `function` name.
    `apply` takes those options, then the arrays. Equal options share one jitted function.
    """

    @functools.lru_cache(maxsize=4096)
    def jitted(options: Any) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            return apply(options, *arrays)

        call.__name__ = call.__qualname__ = options.function
        return jax.jit(call)

    @functools.lru_cache(maxsize=4096, typed=True)
    def from_hashable(*arguments: Hashable) -> Callable[..., Any]:
        return jitted(parse(*arguments))

    def from_arguments(*arguments: Any) -> Callable[..., Any]:
        try:
            return from_hashable(*arguments)
        except TypeError:
            pass
        try:
            return from_hashable(*[_frozen(a) if type(a) in _MUTABLE else a for a in arguments])
        except TypeError:
            pass
        # Still unhashable, so a JAX array or a tracer, which `parse` accepts or explains.
        return jitted(parse(*arguments))

    return from_arguments


_MUTABLE = (list, np.ndarray)


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list):
        return value
    return tuple([_frozen(item) if type(item) is list else item for item in value])
