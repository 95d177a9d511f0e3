"""Gives a kernel the rules for differentiating and batching that it lacks."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

Function = Callable[..., Any]

# A longer axis is one of small examples, which fill no tile. Past 65,535, CUDA cannot launch it.
_LONGEST_BATCH = 1024


def with_derivative(function: Function, definition: Function) -> Function:
    """Returns `function`, with the derivative of its `definition`."""
    op = jax.custom_jvp(lambda *operands: function(*operands))
    op.defjvp(lambda primals, tangents: (op(*primals), jax.jvp(definition, primals, tangents)[1]))
    return op


def with_batching(function: Function, batched: Callable[[int, Any], Function]) -> Function:
    """Returns `function`, for which `vmap` calls `batched(size, in_axes)`."""
    op = custom_vmap(lambda *operands: function(*operands))

    @op.def_vmap
    def _(size: int, is_mapped: Any, *operands: Any) -> Any:
        in_axes = jax.tree.map(lambda each: 0 if each else None, tuple(is_mapped))
        result = batched(size, in_axes)(*operands)
        return result, jax.tree.map(lambda _: True, result)

    return op


def in_short_batches(function: Function, definition: Function) -> Function:
    """Returns `function`, but `vmap` over a long axis takes the `definition`."""

    def batched(size: int, in_axes: Any) -> Function:
        own, defined = (jax.vmap(each, in_axes) for each in (function, definition))
        return defined if size > _LONGEST_BATCH else in_short_batches(own, defined)

    return with_batching(function, batched)
