"""Rules for the primitives that work element by element, or along an axis."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint.onnx.builder import code_of, ints, stored
from jaxcomp.checkpoint.onnx.convert import Converter, Rule
from jaxcomp.checkpoint.onnx.tensors import Pending, Tensor
from jaxcomp.graph import pointwise
from jaxcomp.graph.trace import Node

_SAME = "abs add atan ceil cos cosh div erf exp floor log max min mul neg sign sin sinh sqrt sub"
_OPERATORS = {name: name.title() for name in [*_SAME.split(), "pow", "tan", "tanh"]} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
}
_IN_OTHERS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "erfc": lambda x: 1 - jax.lax.erf(x),
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "expm1": lambda x: jnp.exp(x) - 1,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": lambda x: jnp.log(1 + x),
    "ne": lambda a, b: ~(a == b),
    "rem": lambda a, b: a - b * (jnp.trunc(a / b) if _is_float(a) else jax.lax.div(a, b)),
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "square": lambda x: x * x,
}


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def elementwise(c: Converter, kind: str, like: Any, *operands: Tensor, **attributes: Any) -> Tensor:
    """Writes an operator in the layout of its largest operand. `like` has the result's type."""
    axes = max(operands, key=lambda x: (not x.is_constant, len(x.own_axes))).axes
    if not (used := {axis for x in operands for axis in x.own_axes}) <= set(axes):
        axes = tuple(sorted(used))

    def name(x: Tensor) -> str:
        """A constant has no leading axes of size one, since tools expect a bias to be a vector."""
        is_short = x.is_constant and not all(each.is_constant for each in operands)
        own = itertools.dropwhile(lambda axis: is_short and axis not in x.own_axes, axes)
        return x.name(c.graph, [*own], whole=False)

    names = [*map(name, operands)]
    return Tensor.of(c.graph(kind, *names, **attributes), like.shape, like.dtype, axes)


def _operator(c: Converter, node: Node, *operands: Tensor) -> Tensor:
    name, (result,), x = node.primitive, node.outputs, operands[0]
    for own, other in (operands, operands[::-1]) if len(operands) == 2 else ():
        if not isinstance(other.source, np.ndarray) or own.shape != result.shape:
            continue
        if name == "max" and _is_float(own) and not other.source.any():
            return elementwise(c, "Relu", result, own)
        if isinstance(conv := own.source, Pending) and set(other.own_axes) <= {own.axes[1]}:
            k = other.source.ravel().astype(np.float32)
            scale = k if name == "mul" else 1 / k if name == "div" and own is x else None
            shift = k if name == "add" else -k if name == "sub" and own is x else None
            if scale is not None:
                return _with(own, Pending(conv.write, conv.factor * scale, conv.bias * scale))
            if shift is not None:
                return _with(own, Pending(conv.write, conv.factor, conv.bias + shift))
    return elementwise(c, _OPERATORS[name], result, *operands)


def _with(x: Tensor, source: Pending) -> Tensor:
    return dataclasses.replace(x, source=source)


def _logical(c: Converter, node: Node, *operands: Tensor) -> Tensor:
    kind = "Bitwise" * (operands[0].dtype != bool) + node.primitive.title()
    return elementwise(c, kind, node.outputs[0], *operands)


def cast(c: Converter, x: Tensor, dtype: Any) -> Tensor:
    same = dataclasses.replace(x, dtype=dtype)
    if stored(dtype) == stored(x.dtype):
        return same
    return elementwise(c, "Cast", same, x, to=code_of(dtype))


def _select(c: Converter, node: Node, which: Tensor, *cases: Tensor) -> Tensor:
    def by_number(which: Any, *cases: Any) -> Any:
        return functools.reduce(
            lambda x, new: jnp.where(which == new[0], new[1], x), enumerate(cases), cases[0]
        )

    if which.dtype != bool:
        return c.inline(by_number, which, *cases)
    if cases[0].dtype == bool:
        return c.inline(lambda which, no, yes: (which & yes) | (~which & no), which, *cases)
    return elementwise(c, "Where", node.outputs[0], which, *cases[::-1])


def _power(c: Converter, node: Node, x: Tensor) -> Tensor:
    def power(x: Any) -> Any:
        product = math.prod([x] * (abs(n) - 1), start=x) if (n := node.params["y"]) else x * 0 + 1
        return 1 / product if n < 0 else product

    return c.inline(power, x)


def _round(c: Converter, node: Node, x: Tensor) -> Tensor:
    if node.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return elementwise(c, "Round", x, x)
    return c.inline(lambda x: jnp.sign(x) * jnp.floor(abs(x) + 0.5), x)


def including(x: Tensor, axes: Any) -> tuple[int | None, ...]:
    """Returns a tensor's own layout, with room for some axes that an operator works along."""
    return (*x.axes, *(axis for axis in axes if axis not in x.axes))


def _reduce(kind: str) -> Rule:
    def rule(c: Converter, node: Node, x: Tensor) -> Tensor:
        (result,), gone = node.outputs, node.params["axes"]
        if not gone:
            return x
        x = cast(c, x, np.int32) if x.dtype == bool else x
        axes = including(x, gone)
        name, places = x.name(c.graph, axes), [axes.index(axis) for axis in gone]
        if kind.startswith("Arg"):
            name, dtype = c.graph(kind, name, axis=places[0]), np.dtype(np.int64)
        else:
            name, dtype = c.graph(kind, name, ints(*places)), x.dtype
        left = [axis for axis in range(len(x.shape)) if axis not in gone]
        own = [left.index(axis) if axis in left else None for axis in axes]
        return cast(c, Tensor.of(name, result.shape, dtype, own), result.dtype)

    return rule


def _cumsum(c: Converter, node: Node, x: Tensor) -> Tensor:
    axis, reverse = np.int64(node.params["axis"]), int(node.params["reverse"])
    return Tensor.of(c.graph("CumSum", x.name(c.graph), axis, reverse=reverse), x.shape, x.dtype)


def _top_k(c: Converter, node: Node, x: Tensor) -> list[Tensor]:
    count, shape = c.graph.sizes([node.params["k"]]), node.outputs[0].shape
    values, places = c.graph.several(2, "TopK", x.name(c.graph), count, axis=node.params["axis"])
    indices = Tensor.of(places, shape, np.dtype(np.int64))
    return [Tensor.of(values, shape, x.dtype), cast(c, indices, node.outputs[1].dtype)]


def _in_others(c: Converter, node: Node, *operands: Tensor) -> Tensor:
    return c.inline(_IN_OTHERS[node.primitive], *operands)


RULES: dict[str, Rule] = {
    **dict.fromkeys([*pointwise.IDENTITIES, "optimization_barrier"], lambda c, node, *same: same),
    **dict.fromkeys(_OPERATORS, _operator),
    **dict.fromkeys(_IN_OTHERS, _in_others),
    **dict.fromkeys(["and", "not", "or", "xor"], _logical),
    "argmax": _reduce("ArgMax"),
    "argmin": _reduce("ArgMin"),
    "convert_element_type": lambda c, node, x: cast(c, x, node.outputs[0].dtype),
    "cumsum": _cumsum,
    "integer_pow": _power,
    "reduce_and": _reduce("ReduceMin"),
    "reduce_max": _reduce("ReduceMax"),
    "reduce_min": _reduce("ReduceMin"),
    "reduce_or": _reduce("ReduceMax"),
    "reduce_prod": _reduce("ReduceProd"),
    "reduce_sum": _reduce("ReduceSum"),
    "round": _round,
    "select_n": _select,
    "top_k": _top_k,
}
