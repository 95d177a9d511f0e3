"""Finds the weights that can be replaced by packed matrices, inside scans too."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax.numpy as jnp

from jaxcomp.graph import pointwise, trace
from jaxcomp.graph.layers import matmul, views
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.views import View
from jaxcomp.graph.trace import Graph, Loop, Node, Value

_TANGLED = "it is sliced, flipped or reshaped in a way that mixes its axes"


@dataclasses.dataclass
class Weights:
    """Where a graph multiplies by its parameters.

    Attributes:
      products: by node, in the order they run.
      loops: the scans that hold any.
      enclosing: the loops around each product.
      reasons: why each other matrix cannot be replaced. Some have products as well as other uses.
      biases: those of them that are only added to activations, or scale them.
    """

    products: dict[Node, Product] = dataclasses.field(default_factory=dict)
    loops: dict[Node, Loop] = dataclasses.field(default_factory=dict)
    enclosing: dict[Product, tuple[Loop, ...]] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    biases: set[str] = dataclasses.field(default_factory=set)

    def by_leaf(self) -> dict[str, Product]:
        """The first product of each leaf that nothing but products reads."""
        first: dict[str, Product] = {}
        for product in self.products.values():
            if product.view.leaf not in self.reasons:
                first.setdefault(product.view.leaf, product)
        return first

    def uses(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yields the leaf and the layer of it, for each time that a product runs."""
        for product, loops in self.enclosing.items():
            for positions in itertools.product(*(range(loop.length) for loop in loops)):
                yield product.view.leaf, product.index(dict(zip(loops, positions, strict=True)))


def find_weights(graph: Graph, state: frozenset[str] = frozenset()) -> Weights:
    matrices = {
        name: value
        for name, value in graph.leaves.items()
        if name not in state and len(value.shape) > 1 and jnp.issubdtype(value.dtype, jnp.floating)
    }
    finder = _Finder(set(graph.inputs))
    finder.views = {value: View.whole(name, value.shape) for name, value in matrices.items()}
    finder.visit(graph.nodes, ())
    found = finder.found
    for value in graph.outputs:
        finder.refuse(value, "the model returns it")
    first = found.by_leaf()
    for product in found.products.values():
        other = first.get(name := product.view.leaf, product)
        found.biases.discard(name)
        if (product.rows, product.shape) != (other.rows, other.shape):
            found.reasons[name] = "its uses sum over different axes"
    for name in matrices:
        if name not in first:
            found.reasons.setdefault(name, "it is not used on the example input")
    return found


class _Finder:
    def __init__(self, from_input: set[Value]) -> None:
        self.found = Weights()
        self.from_input = from_input
        self.views: dict[Value, View] = {}
        self.lost: dict[Value, str] = {}  # Rearranged leaves that no view can follow.

    def refuse(self, value: Value, reason: str) -> None:
        if name := self._leaf(value):
            self.found.reasons.setdefault(name, reason)

    def visit(self, nodes: list[Node], loops: tuple[Loop, ...]) -> None:
        for node in trace.operations(nodes):
            if not self.from_input.isdisjoint(node.inputs):
                self.from_input.update(node.outputs)
            if node.primitive == "scan" and any(map(self._leaf, node.inputs)):
                self._enter(node.loop, loops)
            elif node.primitive in views.PRIMITIVES:
                view = self.views.get(node.inputs[0])
                self._pass(node.inputs[0], node.outputs[0], view and view.after(node))
            elif node.primitive in matmul.PRIMITIVES:
                for position in (0, 1):
                    self._multiply(node, position, loops)
            else:
                reason = f"it is read by {node.primitive}, not only by dense or conv layers"
                for value in node.inputs:
                    self.refuse(value, reason)
                if node.primitive in pointwise.PRIMITIVES and node.outputs[0] in self.from_input:
                    self.found.biases.update(filter(None, map(self._leaf, node.inputs)))

    def _leaf(self, value: Value) -> str | None:
        return self.views[value].leaf if value in self.views else self.lost.get(value)

    def _pass(self, source: Value, target: Value, view: View | None) -> None:
        if view:
            self.views[target] = view
        elif name := self._leaf(source):
            self.lost[target] = name

    def _multiply(self, node: Node, position: int, loops: tuple[Loop, ...]) -> None:
        weight = node.inputs[position]
        if node.inputs[1 - position] not in self.from_input:
            self.refuse(weight, "what it multiplies does not come from an input array")
        elif weight in self.views and (product := Product.of(node, position, self.views[weight])):
            self.found.products[node] = product
            self.found.enclosing[product] = loops
            self.found.loops |= {loop.node: loop for loop in loops}
        elif weight.constant is not None and len(weight.shape) > 1:
            self.found.reasons[f"constant {list(weight.shape)}"] = (
                "it is closed over, not in params"
            )
        else:
            self.refuse(weight, _TANGLED)

    def _enter(self, loop: Loop, loops: tuple[Loop, ...]) -> None:
        node = loop.node
        constants, carry, sliced = loop.split(list(zip(node.inputs, loop.inputs, strict=True)))
        for outer, inner in constants + sliced:
            if outer in self.from_input:
                self.from_input.add(inner)
        for outer, inner in constants:
            self._pass(outer, inner, self.views.get(outer))
        for outer, inner in sliced:
            view = self.views[outer].at(0, loop) if outer in self.views else None
            self._pass(outer, inner, view and view.reshape(inner.shape))
        for outer, inner in carry:
            self.refuse(outer, "a scan carries it from step to step")
            if not self.from_input.isdisjoint(node.inputs):
                self.from_input.add(inner)
        self.visit(loop.nodes, (*loops, loop))
        for inner, outer in zip(loop.outputs, node.outputs, strict=True):
            self._pass(inner, outer, None)
