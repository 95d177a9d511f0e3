"""Sizes that are expressions, such as `2*length + 1`, as in an export with dynamic axes."""

import ast
import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxcomp.graph.trace import Graph, walk

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_SIZES = contextvars.ContextVar[Mapping[str, int]]("sizes")
_ANY_SIZE = 8

is_symbolic = jax.export.is_symbolic_dim


def _parsed(size: Any) -> ast.expr:
    return ast.parse(str(size).replace("^", "**"), mode="eval").body


def variables(size: Any) -> set[str]:
    nodes = [*ast.walk(_parsed(size))]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}


def evaluate(size: Any, leaf: Callable[[str | int], Any], apply: Callable[..., Any]) -> Any:
    """Works a size out, given the value of a variable or a number, and `apply(name, a, b)`.

    The names are add, sub, mul, floordiv, mod, max and min.
    """

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name) | ast.Constant(value=int(name)):
                return leaf(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return apply("sub", leaf(0), value(operand))
            case ast.BinOp(left=base, op=ast.Pow(), right=ast.Constant(value=int(power))):
                rest = base if power == 2 else ast.BinOp(base, ast.Pow(), ast.Constant(power - 1))
                return apply("mul", value(base), value(rest))
            case ast.BinOp(left=left, op=op, right=right):
                return apply(_OPERATORS[type(op)], value(left), value(right))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return apply(name, *map(value, arguments))
        raise ValueError(f"The size {size} cannot be worked out.")

    return value(_parsed(size))


def number(size: Any, sizes: Mapping[str, int]) -> int:
    """Returns a size, given its variables'."""
    functions = {**vars(operator), "max": max, "min": min}
    return evaluate(
        size,
        lambda x: sizes.get(x, _ANY_SIZE) if isinstance(x, str) else x,
        lambda name, a, b: functions[name](a, b),
    )


def line(size: Any) -> tuple[str, int, int] | None:
    """Returns the variable v, a and b of a size that is `a*v + b`."""
    if len(names := variables(size)) != 1:
        return None
    b, one, far = (number(size, dict.fromkeys(names, n)) for n in (0, 1, 1009))
    return (min(names), one - b, b) if one > b and far - b == 1009 * (one - b) else None


@contextlib.contextmanager
def standing_for(sizes: Mapping[str, int]) -> Iterator[None]:
    """Sets the sizes that `with_numbers` gives the variables."""
    token = _SIZES.set(sizes)
    try:
        yield
    finally:
        _SIZES.reset(token)


def with_numbers(graph: Graph) -> Graph:
    """Puts numbers in a graph's shapes, so that it can be analysed. Its equations keep theirs."""
    given = [*graph.leaves.values(), *graph.inputs]
    if not any(is_symbolic(size) for value in given for size in value.shape):
        return graph

    def plain(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(plain, x))
        return number(x, _SIZES.get({})) if is_symbolic(x) else x

    for node, loops in walk(graph.nodes):
        for each in (node, *(loop.node for loop in loops)):
            each.params = {name: plain(x) for name, x in each.params.items()}
        given += node.inputs + node.outputs
    for value in given:
        value.shape = plain(value.shape)
    return graph
