"""A model's jaxpr as a graph in which every call site has values of its own.

Two calls of one jitted function share a jaxpr, so its variables cannot carry facts about either.
Here a call's body reads the caller's values directly, and analyses can ignore calls altogether.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxcomp.graph import compat, paths
from jaxcomp.graph.inputs import Inputs, Results
from jaxcomp.numerics.routing import routed_matmul

Apply = Callable[..., Any]
# A call of this jitted function is not opened. It counts as a primitive of this name.
ROUTED = routed_matmul.__name__  # type: ignore[attr-defined]


@dataclasses.dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    scalar: float = math.nan  # the value of a real scalar literal
    spec: tuple[Any, ...] = ()  # the explicit mesh axes that split each of its axes


@dataclasses.dataclass(eq=False)
class Node:
    """One equation. Without `eqn`, it is a `link` that hands a value into a body or out of it."""

    eqn: core.JaxprEqn | None
    inputs: list[Value]
    outputs: list[Value]
    body: "list[Node] | None" = None
    in_custom_rule: bool = False
    link: str = "copy"
    is_piece: bool = False  # of a product whose weights were joined

    @property
    def primitive(self) -> str:
        if self.eqn is None:
            return self.link
        is_routed = self.eqn.primitive.name == "jit" and self.params["name"] == ROUTED
        return ROUTED if is_routed else self.eqn.primitive.name

    @functools.cached_property
    def params(self) -> dict[str, Any]:
        return self.eqn.params if self.eqn else {}

    @functools.cached_property
    def loop(self) -> "Loop":
        """The body of a scan."""
        body = self.params["jaxpr"]
        inputs = [value_of(var) for var in compat.open_jaxpr(body)[0].invars]
        return Loop(self, inputs, *expand(body, inputs, self.in_custom_rule))

    def operations(self) -> Iterator["Node"]:
        """Yields this node or, for a call, all that it runs."""
        if self.body is None:
            yield self
        for node in self.body or ():
            yield from node.operations()


@dataclasses.dataclass(eq=False)
class Loop:
    """A scan. Its operands are constants, a carry and sliced arrays, in that order."""

    node: Node
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    @property
    def length(self) -> int:
        return self.node.params["length"]

    @property
    def reverse(self) -> bool:
        return self.node.params["reverse"]

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the constants, the carry and the sliced arrays."""
        # Versions of JAX record the counts differently, but only a sliced value changes rank.
        whole = _same_rank(self.inputs, self.node.inputs)
        first = whole - _same_rank(self.outputs, self.node.outputs)
        return list(operands[:first]), list(operands[first:whole]), list(operands[whole:])

    def linked(self) -> list[Node]:
        """Returns the body between the links that tie it to the scan's operands and results."""
        parts = self.split(list(zip(self.node.inputs, self.inputs, strict=True)))
        kinds = zip(("scan_constant", "scan_carry", "scan_slice"), parts, strict=True)
        nodes = [Node(None, [a], [b], link=link) for link, pairs in kinds for a, b in pairs]
        nodes += self.nodes
        for i, (inner, outer) in enumerate(zip(self.outputs, self.node.outputs, strict=True)):
            if i < len(carry := parts[1]):
                nodes.append(Node(None, [inner, carry[i][1]], [outer], link="scan_result"))
            else:
                nodes.append(Node(None, [inner], [outer], link="scan_stack"))
        return nodes


def _same_rank(inner: list[Value], outer: list[Value]) -> int:
    return sum(len(a.shape) == len(b.shape) for a, b in zip(inner, outer, strict=True))


@dataclasses.dataclass(eq=False)
class Graph:
    leaves: dict[str, Value]
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    output_shapes: paths.PyTree

    def operations(self) -> Iterator[Node]:
        return operations(self.nodes)

    def source(self, value: Value) -> Value:
        """Follows a value back through the calls that only pass it on."""
        links = {node.outputs[0]: node.inputs[0] for node in self.operations() if node.eqn is None}
        while value in links:
            value = links[value]
        return value

    def leaves_read(self) -> set[str]:
        """Names the leaves that the outputs may depend on."""
        needed = set(self.outputs)
        for node in reversed([*self.operations()]):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
        return {name for name, value in self.leaves.items() if value in needed}

    def state_outputs(self, state: frozenset[str]) -> dict[int, str]:
        """Maps positions in `outputs` to the state leaves that they update.

        A call that updates state returns `(output, new_state)`. A leaf of `new_state` belongs to
        the state leaf of its shape whose name ends with its own.
        """
        results, updates, end = self.output_shapes, {}, 0
        for result in results.each if isinstance(results, Results) else [results]:
            end += len(jax.tree.leaves(result))
            is_pair = isinstance(result, tuple) and len(result) == 2
            new_state = paths.flatten(result[1]) if is_pair else {}
            for position, (tail, new) in enumerate(new_state.items(), end - len(new_state)):
                owners = [
                    name
                    for name in state & self.leaves.keys()
                    if f"/{name}".endswith(f"/{tail}") and self.leaves[name].shape == new.shape
                ]
                if owners:
                    updates[position] = min(owners, key=lambda name: (name.count("/"), name))
        return updates


def operations(nodes: list[Node]) -> Iterator[Node]:
    """Yields all that some nodes run, with calls opened."""
    for node in nodes:
        yield from node.operations()


def walk(
    nodes: list[Node], loops: tuple[Loop, ...] = ()
) -> Iterator[tuple[Node, tuple[Loop, ...]]]:
    """Yields all that some nodes run, with scans opened too, and the loops around each."""
    for node in operations(nodes):
        if node.primitive == "scan":
            yield from walk(node.loop.linked(), (*loops, node.loop))
        else:
            yield node, loops


def trace(apply: Apply, params: paths.PyTree, inputs: Inputs) -> Graph:
    """Traces `apply`. Parameters and inputs may be abstract."""

    def call(params: paths.PyTree, arrays: list[Any]) -> Any:
        return inputs.with_arrays(arrays).given_to(apply, params)

    closed, output_shapes = jax.make_jaxpr(call, return_shape=True)(params, inputs.arrays())
    arguments = [value_of(var) for var in compat.open_jaxpr(closed)[0].invars]
    leaves = dict(zip(paths.flatten(params), arguments, strict=False))
    nodes, outputs = expand(closed, arguments, in_custom_rule=False)
    return Graph(leaves, arguments[len(leaves) :], nodes, outputs, output_shapes)


def value_of(var: Any, constant: Any = None) -> Value:
    if not isinstance(aval := var.aval, jax.core.ShapedArray):
        return Value(getattr(aval, "shape", ()), getattr(aval, "dtype", None), constant)
    return Value(aval.shape, aval.dtype, constant, spec=tuple(aval.sharding.spec))


def expand(
    closed: Any, arguments: list[Value], in_custom_rule: bool
) -> tuple[list[Node], list[Value]]:
    """Returns the nodes of a jaxpr that is called on `arguments`, and its results."""
    jaxpr, constants = compat.open_jaxpr(closed)
    scope = dict(zip(jaxpr.invars, arguments, strict=True))
    scope |= {var: value_of(var, c) for var, c in zip(jaxpr.constvars, constants, strict=True)}

    def read(var: Any) -> Value:
        if not isinstance(var, core.Literal):
            return scope[var]
        value = value_of(var, var.val)
        if not value.shape and isinstance(value.dtype, np.dtype) and value.dtype.kind != "c":
            value.scalar = float(np.asarray(var.val))
        return value

    nodes = []
    for eqn in jaxpr.eqns:
        inputs, outputs = [read(var) for var in eqn.invars], [value_of(var) for var in eqn.outvars]
        node = Node(eqn, inputs, outputs, in_custom_rule=in_custom_rule)
        if node.primitive != ROUTED and (called := compat.called_jaxpr(eqn)) is not None:
            custom = in_custom_rule or node.primitive in compat.CUSTOM_RULES
            body, results = expand(called, inputs, custom)
            returns = zip(results, outputs, strict=True)
            node.body = body + [Node(None, [result], [output]) for result, output in returns]
        scope.update(zip(eqn.outvars, outputs, strict=True))
        nodes.append(node)
    return nodes, [read(var) for var in jaxpr.outvars]
