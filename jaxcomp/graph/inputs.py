"""A model's arguments, split into arrays, which are traced, and all the rest, which is static."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


@jax.tree_util.register_pytree_node_class
class Call:
    """The arguments of one way to call a model. Give a verb several in place of its example input.

    The verb then covers each layer that any of them runs, and keeps each channel that any needs.

    Args:
      *inputs: the positional arguments, after the parameters.
      **kwargs: the keyword arguments. In Linen and NNX, `method=` names the method.

    Examples:
      >>> calls = jaxcomp.Call(x), jaxcomp.Call(x[:1])
      >>> groups = jaxcomp.find_groups(apply, params, *calls)
    """

    def __init__(self, *inputs: Any, **kwargs: Any) -> None:
        self.inputs, self.kwargs = inputs, kwargs

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.inputs, self.kwargs), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, Any]) -> "Call":
        return cls(*children[0], **children[1])


class Results(NamedTuple):
    """What each of several calls returned."""

    each: list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments after the parameters. If `args` are `Call`s, they all share `kwargs`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def example(cls, verb: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> "Inputs":
        inputs = cls(tuple(args), dict(kwargs or {}))
        if len({isinstance(arg, Call) for arg in args}) > 1:
            raise TypeError(f"{verb} takes either inputs or Calls. Put the inputs in a Call too.")
        if inputs.is_several and len(args) == 1:
            inputs = cls(args[0].inputs, inputs.kwargs | args[0].kwargs)
        if not args and not inputs.arrays():
            raise TypeError(f"{verb} needs an example input after the parameters.")
        return inputs

    @property
    def is_several(self) -> bool:
        return bool(self.args) and isinstance(self.args[0], Call)

    def given_to(self, apply: Callable[..., Any], params: Any) -> Any:
        """Returns the model's output or, for several calls, their `Results`."""
        if not self.is_several:
            return apply(params, *self.args, **self.kwargs)
        return Results([apply(params, *c.inputs, **self.kwargs | c.kwargs) for c in self.args])

    def arrays(self) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves((self.args, self.kwargs)) if is_array(leaf)]

    def with_arrays(self, arrays: Sequence[Any]) -> "Inputs":
        rest = iter(arrays)
        both = (self.args, self.kwargs)
        return Inputs(*jax.tree.map(lambda leaf: next(rest) if is_array(leaf) else leaf, both))

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        return self.with_arrays([function(array) for array in self.arrays()])

    def abstract(self) -> "Inputs":
        """Keeps shapes and dtypes, and lets go of the user's data."""
        return self.map(lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x).dtype))

    def probe(self) -> "Inputs":
        """Returns made-up inputs of these shapes, for comparing two versions of a model.

        Checkpoints record the response to them, so the values must never change.
        """
        return self.map(_probe)


def _probe(like: Any) -> jax.Array:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), like.shape)
    # A quadratic residue pattern in (0, 1): irregular, and within the domain of log and sqrt.
    index = np.arange(math.prod(like.shape), dtype=np.int64) % 10007
    values = ((index * index * 7919 + index * 6151) % 10007 + 500) / 11007
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        values = values > 0.25
    return jnp.asarray(values.reshape(like.shape), like.dtype)
