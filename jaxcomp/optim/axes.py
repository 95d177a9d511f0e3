"""Which axes of each leaf are Adafactor's rows, its columns, and a stack of separate layers."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.optim import boxes, guess

_STACK_NAMES = {"layer", "layers", "stack", "stage", "stages", "exp", "expert", "experts"}
_WIDTH_NAMES = {"embed", "hidden", "d_model"}


@dataclasses.dataclass(frozen=True)
class FactorAxes:
    """The roles of a leaf's axes. Each is an axis or a tuple of them, and may be negative.

    `FactorAxes(batch=0)` marks a stack, and leaves the other axes to the default.
    `FactorAxes(row=(-3, -2), column=-1)` is a matrix, and any other axes are a stack.
    `FactorAxes(row=(), column=-1)` is not factored.

    Attributes:
      row: the axes that together index the rows.
      column: those that index the columns.
      batch: those that index separate layers or experts, which share no statistics.
    """

    row: Any = None
    column: Any = None
    batch: Any = None


Rule = Mapping[str, FactorAxes] | Callable[[str, tuple[int, ...]], FactorAxes | None] | None


def factor_axes(params: PyTree, axes: Rule = None) -> dict[str, FactorAxes]:
    """Returns the roles that `adafactor` gives the axes of each leaf, by its name.

    A leaf's roles come from `axes` if that covers it, or else from Flax's axis names, or else from
    a default that knows dense, attention and conv kernels, norms and biases, and takes any leading
    axes as a stack.

    >>> jaxcomp.factor_axes({"w": jnp.ones((12, 256, 512))})
    {'w': FactorAxes(row=(1,), column=(2,), batch=(0,))}

    Args:
      params: the parameters, real or abstract, in their Flax boxes if they have any.
      axes: a dict from patterns, such as "attn/out", to `FactorAxes`, where the first match counts;
        or a function of a leaf's name and shape that returns `FactorAxes`, or None for the default.
    """
    leaves = boxes.flatten(params)
    shapes = {name: np.shape(boxes.value(leaf)) for name, leaf in leaves.items()}
    given = _given(axes, shapes, paths.hidden(params))
    names = {name: boxes.names(leaf) for name, leaf in leaves.items()}
    stacks = {name: _stack(given[name], names[name]) for name in leaves}
    layers = {name: tuple(np.delete(shapes[name], stacks[name]).tolist()) for name in leaves}
    result = {}
    for name, shape in shapes.items():
        row, column = given[name].row, given[name].column
        if row is None:
            rest = tuple(axis for axis in range(len(shape)) if axis not in stacks[name])
            row, column = _by_names(rest, names[name]) or _last(rest, *guess.ranks(name, layers))
        batch = tuple(axis for axis in range(len(shape)) if axis not in row + column)
        result[name] = FactorAxes(row, column, batch)
    return result


def _given(rule: Rule, shapes: guess.Shapes, hidden: list[str]) -> dict[str, FactorAxes]:
    found: dict[str, Any] = {}
    if callable(rule):
        found = {name: rule(name, shape) for name, shape in shapes.items()}
    elif isinstance(rule, Mapping):
        for pattern, axes in rule.items() if shapes else ():
            found = dict.fromkeys(paths.matching(pattern, [*shapes, *hidden]), axes) | found
    elif rule is not None:
        raise TypeError(f"axes must be a dict of patterns or a function, not {rule!r}.")
    return {name: _checked(name, found.get(name), shape) for name, shape in shapes.items()}


def _checked(name: str, axes: Any, shape: guess.Shape) -> FactorAxes:
    """Returns the roles as sorted tuples of axes from 0 up, or None where they are not given."""
    axes = FactorAxes() if axes is None else axes
    if not isinstance(axes, FactorAxes):
        raise TypeError(f"The axes of {name} must be a jaxcomp.FactorAxes, not {axes!r}.")
    roles = {
        role: [*map(operator.index, np.ravel(given))]
        for role, given in vars(axes).items()
        if given is not None
    }
    listed, rank = [axis for each in roles.values() for axis in each], len(shape)
    problem = None
    if not all(-rank <= axis < rank for axis in listed):
        problem = "names an axis that is not there"
    elif len({axis % rank for axis in listed}) < len(listed):
        problem = "names an axis twice"
    elif ("row" in roles) != ("column" in roles):
        problem = "needs both row and column, or neither"
    elif len(roles) == 3 and len(listed) < rank:
        problem = "leaves an axis out"
    if problem:
        raise ValueError(f"{name} has shape {list(shape)}, and {axes} {problem}.")
    return FactorAxes(**{k: tuple(sorted(a % rank for a in each)) for k, each in roles.items()})


def _stack(given: FactorAxes, names: tuple[Any, ...]) -> list[int]:
    if given.batch is not None:
        return [*given.batch]
    return [axis for axis, name in enumerate(names) if name in _STACK_NAMES]


def _by_names(axes: tuple[int, ...], names: tuple[Any, ...]) -> tuple[Any, Any] | None:
    """In attention the model's width is one side, and heads with their size are the other."""
    width = tuple(axis for axis in axes if names[axis] in _WIDTH_NAMES)
    if len(width) == 1 and len(axes) == 3 and any("head" in str(names[axis]) for axis in axes):
        row, column = sorted([width, tuple(axis for axis in axes if axis not in width)])
        return row, column
    return None


def _last(axes: tuple[int, ...], rows: int, columns: int) -> tuple[Any, Any]:
    split = len(axes) - columns
    return axes[split - rows : split], axes[split:]
