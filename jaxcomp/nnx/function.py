"""Any method of an NNX module as a pure function of the module's leaves."""

import dataclasses
import enum
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxcomp.graph import paths
from jaxcomp.graph.analysis import UnsupportedCall
from jaxcomp.graph.inputs import Inputs, is_array
from jaxcomp.graph.trace import trace
from jaxcomp.nnx import arguments

METHOD = "@method"  # The keyword that gives the path of the method, or of the property, to run.
Path = tuple[Any, ...]  # of attributes, keys and positions
_PLAIN = numbers.Number, np.generic, str, bytes, enum.Enum, type, np.dtype, range


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    value: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Submodule:
    path: Path


class Effects(NamedTuple):
    """What a call did, besides giving new values to the module's leaves. Each part is a pytree.

    Attributes:
      output: what it returned.
      arguments: its updates to the variables that it was passed.
      attributes: the path and value of each attribute that it set, or gave another structure.
    """

    output: Any
    arguments: arguments.Updates
    attributes: list[tuple[_Constant, Any]]


def is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def holds_modules(value: Any) -> bool:
    return any(map(is_module, jax.tree.leaves(value, is_module)))


def at(node: Any, path: Sequence[str | int]) -> Any:
    """Follows a path of attributes, keys and positions."""
    for part in path:
        is_item = isinstance(part, int) or (isinstance(node, Mapping) and part in node)
        node = node[part] if is_item else getattr(node, str(part))
    return node


def with_leaves(model: nnx.Module, leaves: Mapping[str, Any]) -> Any:
    graphdef, state = nnx.split(model)
    return nnx.merge(graphdef, paths.replace(state, leaves), copy=True)


def run(
    model: nnx.Module, leaves: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> tuple[Effects, dict[str, Any]]:
    """Calls a copy of the model that has these leaves. It also returns those that changed."""
    effects, changed = _run(model, leaves, *args, **kwargs)
    # A transform such as `nnx.remat` hands parameters back as new arrays, though it wrote to none.
    idle = changed.keys() & paths.flatten(nnx.state(model, nnx.Param)).keys()
    if idle and kwargs.get(METHOD, ["__call__"])[-1] != "__call__":
        graph = trace(lambda *a, **k: _run(model, *a, **k)[1], leaves, Inputs(args, kwargs))
        results = dict(zip(paths.flatten(graph.output_shapes), graph.outputs, strict=True))
        idle = {name for name in idle if graph.source(results[name]) is graph.leaves[name]}
    return effects, {name: x for name, x in changed.items() if name not in idle}


def _run(
    model: nnx.Module, leaves: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> tuple[Effects, dict[str, Any]]:
    *owner, name = kwargs.pop(METHOD, ["__call__"])
    copy = with_leaves(model, leaves)
    before, settings = paths.flatten(nnx.state(copy)), _attributes(copy)
    target = at(copy, owner)

    def call(*args: Any, **kwargs: Any) -> Any:
        member = at(target, [name])
        return member if is_property(target, str(name)) else member(*args, **kwargs)

    output, updates = arguments.call(call, args, kwargs)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(leaves))
    for leaf in jax.tree.leaves(output, lambda x: is_module(x) or inspect.isgenerator(x)):
        is_opaque = not (is_array(leaf) or is_module(leaf) or isinstance(leaf, _PLAIN))
        if inspect.isgenerator(leaf) or (is_traced and is_opaque):
            raise UnsupportedCall(f"{name} returns a {type(leaf).__name__}, which is no pytree.")
    changes = {
        path: at(copy, path)
        for path, outline in _attributes(copy).items()
        if not _is_alike(outline, settings.get(path))
    }
    if added := [path for path, value in changes.items() if holds_modules(value)]:
        raise ValueError(f"A compressed module cannot add a submodule when called: {added[0][-1]}.")
    inside = tuple("/".join(map(str, [*path, ""])) for path in changes)
    changed = {
        name: x
        for name, x in paths.flatten(nnx.state(copy)).items()
        if x is not before.get(name) and not f"{name}/".startswith(inside)
    }
    places = {id(module): tuple(path) for path, module in nnx.iter_modules(copy)}
    attributes = [(_Constant(path), _boxed(value, places)) for path, value in changes.items()]
    return Effects(_boxed(output, places), updates, attributes), changed


def is_property(target: Any, name: str) -> bool:
    member = inspect.getattr_static(target, name, None)
    return isinstance(member, property | functools.cached_property)


def is_method(target: Any, name: str) -> bool:
    """Whether the class binds this name to the instance, as it does under `@nnx.jit` too."""
    member = inspect.getattr_static(target, name, None)
    binds = hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod)
    return binds and name not in vars(target)


def unboxed(tree: Any, submodule: Callable[[Path], Any]) -> Any:
    """Returns the output or attribute that a part of `Effects` stands for."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, _Submodule):
            return submodule(leaf.path)
        return leaf.value if isinstance(leaf, _Constant) else leaf

    return jax.tree.map(one, tree, is_leaf=lambda x: isinstance(x, _Constant | _Submodule))


def _boxed(tree: Any, places: Mapping[int, Path]) -> Any:
    def one(leaf: Any) -> Any:
        if id(leaf) in places:
            return _Submodule(places[id(leaf)])
        return leaf if is_array(leaf) else _Constant(leaf)

    return jax.tree.map(one, tree, is_leaf=lambda node: id(node) in places)


_Outline = tuple[Any, list[Any]]  # a tree's structure, and those of its leaves that are no arrays


def _attributes(model: nnx.Module) -> dict[Path, _Outline]:
    outlines = {}
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if not name.startswith("_pytree"):
                leaves, structure = jax.tree.flatten(value, is_module)
                outlines[*path, name] = structure, [x for x in leaves if not is_array(x)]
    return outlines


def _is_alike(new: _Outline, old: _Outline | None) -> bool:
    return old is not None and new[0] == old[0] and [*map(id, new[1])] == [*map(id, old[1])]
