"""State that a call is passed, such as a cache or random streams, as a pure function sees it."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

Updates = dict[int, Any]  # new values, by the variable's position among the arguments' leaves


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Updates]:
    """Calls a function on copies of the arguments, and returns its output and its updates."""
    copies = jax.tree.map(lambda leaf: leaf, (args, kwargs))
    structure: object
    nodes, structure = jax.tree.flatten(copies, is_variable)
    before = [jax.tree.leaves(node) for node in nodes]
    output = function(*copies[0], **copies[1])
    after, new_structure = jax.tree.flatten(copies, is_variable)
    if structure != new_structure or not _are_same(nodes, after):
        raise ValueError(
            "The call changes an argument other than by setting the value of an nnx.Variable, and "
            "a compressed module would lose that. Keep such state in a variable, such as nnx.Cache."
        )
    return output, {
        position: node.get_value()
        for position, node in enumerate(nodes)
        if not _are_same(jax.tree.leaves(node), before[position])
    }


def update(args: Any, kwargs: Any, updates: Mapping[int, Any]) -> None:
    """Applies what `call` returned to the arguments themselves."""
    nodes = jax.tree.leaves((args, kwargs), is_variable)
    updated = {id(nodes[position]) for position in updates}
    if sum(id(node) in updated for node in nodes) > len(updates) or len(updated) < len(updates):
        raise ValueError("The call updates a variable that it was passed twice. Pass it once.")
    for position, value in updates.items():
        nodes[position].set_value(value)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return [*map(id, first)] == [*map(id, second)]
