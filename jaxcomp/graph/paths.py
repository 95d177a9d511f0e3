"""Names for the leaves of a parameter tree, such as "Conv_0/kernel"."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax

from jaxcomp.numerics.quantized_array import QuantizedArray

PyTree = Any
_BOX = jax.tree_util.GetAttrKey("value")


def _is_packed(node: Any) -> bool:
    return isinstance(node, QuantizedArray)


def _name(path: tuple[Any, ...]) -> str:
    # Flax boxes some leaves, at some times. A name must not depend on that.
    while path and path[-1] == _BOX:
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves by name, in tree order. A packed array is one leaf."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_packed):
        if (name := _name(path)) in leaves:
            raise ValueError(f"Two leaves are both named {name!r}. Rename one of them.")
        leaves[name] = leaf
    return leaves


def packed(tree: PyTree) -> dict[str, QuantizedArray]:
    """Returns the packed leaves by name."""
    return {name: leaf for name, leaf in flatten(tree).items() if _is_packed(leaf)}


def replace(tree: PyTree, leaves: Mapping[str, Any]) -> PyTree:
    """Returns `tree` with the named leaves replaced."""
    return jax.tree.map_with_path(
        lambda path, leaf: leaves.get(_name(path), leaf), tree, is_leaf=_is_packed
    )


def masked(tree: PyTree, mask: Any) -> frozenset[str]:
    """Names the leaves that a mask marks: a boolean tree, a prefix of one, or a function."""
    if mask is None:
        return frozenset()
    try:
        flags = jax.tree.map(
            lambda flag, part: jax.tree.map(lambda _: flag, part, is_leaf=_is_packed),
            mask(tree) if callable(mask) else mask,
            tree,
        )
    except ValueError as error:
        raise ValueError(f"The state= mask does not fit the model's params: {error}") from error
    return frozenset(_marked(flatten(flags), "state"))


def hidden(tree: PyTree) -> list[str]:
    """Names the leaves that `optax.masked` or `optax.partition` has taken out."""
    import optax  # Here, so that what needs no optimizer starts without it.

    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    return [_name(path) for path, leaf in found if isinstance(leaf, optax.MaskedNode)]


def by_prefix(given: Mapping[str, Any], tree: PyTree, option: str) -> dict[str, Any]:
    """Gives each leaf its longest prefix's value, so a plain dict can describe an NNX state."""

    def prefix(name: str) -> str | None:
        parts = name.split("/")
        prefixes = ("/".join(parts[:end]) for end in range(len(parts), -1, -1))
        return next((each for each in prefixes if each in given), None)

    result = {}
    for name in flatten(tree):
        if (found := prefix(name)) is None:
            raise ValueError(f"{option} has no entry for {name}.")
        result[name] = given[found]
    if unused := given.keys() - {"", *map(prefix, [*result, *hidden(tree)])}:
        raise ValueError(f"{option} names {sorted(unused)}, which the parameters lack.")
    return result


def selected(tree: PyTree, mask: Any, option: str) -> list[str]:
    """Like `masked`, but goes by names alone, so a mask fits a tree with or without its boxes."""
    flags = flatten(mask(tree) if callable(mask) else mask)
    return _marked(by_prefix(flags, tree, option), option)


def _marked(flags: Mapping[str, Any], option: str) -> list[str]:
    for flag in flags.values():
        if getattr(flag, "size", 1) != 1 or flag not in (False, True):
            raise ValueError(
                f"{option} takes True and False, in a tree like the parameters or a prefix of one, "
                f"or a function that returns such a tree. It holds {flag!r}."
            )
    return [name for name, flag in flags.items() if flag]


def matching(
    patterns: str | Iterable[str], names: Collection[str], separator: str = "/"
) -> set[str]:
    """Returns the names that hold a pattern as whole parts: "fc1" matches "a/fc1/w", not "fc10/w".

    Raises:
      ValueError: if a pattern matches nothing.
    """
    matches: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        glob = separator.join(["*", pattern, "*"])
        found = {name for name in names if fnmatch.fnmatchcase(separator + name + separator, glob)}
        if not found:
            near = difflib.get_close_matches(pattern, names, n=5, cutoff=0)
            raise ValueError(f"The pattern {pattern!r} matches no layer. The nearest are {near}.")
        matches |= found
    return matches
