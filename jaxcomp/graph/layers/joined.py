"""Rewrites `x @ concatenate(weights)`, so that each weight has a product of its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import compat, symbolic
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply, Graph, Node, Value, expand, trace


def trace_layers(apply: Apply, params: PyTree, inputs: Inputs) -> Graph:
    """Traces `apply` to the graph in which layers are looked for."""
    graph = trace(apply, params, inputs)
    _rewrite(graph.nodes, graph.outputs, from_input=set(graph.inputs))
    return symbolic.with_numbers(graph)


def _rewrite(nodes: list[Node], outputs: list[Value], from_input: set[Value]) -> None:
    joins: dict[Value, Node] = {}
    result: list[Node] = []
    for node in nodes:
        if node.primitive == "scan":
            loop = node.loop
            constants, carry, sliced = loop.split([*zip(node.inputs, loop.inputs, strict=True)])
            from_input.update(inner for outer, inner in constants + sliced if outer in from_input)
            if not from_input.isdisjoint(node.inputs):
                from_input.update(inner for _, inner in carry)
            _rewrite(loop.nodes, loop.outputs, from_input)
        elif node.body is not None:
            _rewrite(node.body, node.outputs, from_input)
        if not from_input.isdisjoint(node.inputs):
            from_input.update(node.outputs)
        elif node.primitive == "concatenate":
            joins[node.outputs[0]] = node
        elif node.primitive == "convert_element_type" and node.inputs[0] in joins:
            joins[node.outputs[0]] = joins[node.inputs[0]]
        sides = [i for i, value in enumerate(node.inputs) if value in joins]
        is_layer = node.primitive == "dot_general" and sides and node.outputs[0] in from_input
        result += _products(node, sides[0], joins[node.inputs[sides[0]]]) if is_layer else [node]
    if result != nodes:
        read, nodes[:] = set(outputs), []
        for node in reversed(result):
            if joins.keys().isdisjoint(node.outputs) or node.outputs[0] in read:
                nodes.append(node)
                read.update(node.inputs)
        nodes.reverse()


def _products(dot: Node, side: int, join: Node) -> list[Node]:
    """The nodes that stand for a product whose operand at `side` is what `join` made."""
    summed, batch = dot.params["dimension_numbers"]
    axis, x, joined = join.params["dimension"], dot.inputs[1 - side], dot.inputs[side]
    if axis in batch[side] or any(any(value.spec) for value in dot.inputs + dot.outputs):
        return [dot]
    ends = np.cumsum([piece.shape[axis] for piece in join.inputs])[:-1]

    def product(x: jax.Array, piece: jax.Array) -> jax.Array:
        assert dot.eqn is not None
        return compat.bind(dot.eqn, [piece.astype(joined.dtype), x][:: -1 if side else 1])[0]

    def products(x: jax.Array, *pieces: jax.Array) -> jax.Array:
        if axis in summed[side]:
            parts = jnp.split(x, ends, summed[1 - side][summed[side].index(axis)])
            return functools.reduce(jax.lax.add, map(product, parts, pieces))
        after = sum(i not in (*summed[side], *batch[side]) for i in range(axis, len(joined.shape)))
        after += 0 if side else x.ndim - len(summed[1]) - len(batch[1])
        return jnp.concatenate([product(x, piece) for piece in pieces], -after)

    operands = [x, *join.inputs]
    closed = jax.make_jaxpr(products)(*(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in operands))
    nodes, results = expand(closed, operands, dot.in_custom_rule)
    for node in nodes:
        node.is_piece = True
    return [*nodes, Node(None, results, dot.outputs)]
