"""Finds layers: products of a parameter and something computed from the input.

This is the only walk that looks for them. Every verb starts from its result.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jaxcomp.graph import pointwise
from jaxcomp.graph.layers import matmul, views
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.layers.views import View
from jaxcomp.graph.trace import Graph, Loop, Node, Value, walk

_KEEP_SIGN = views.PRIMITIVES | {
    *("add", "concatenate", "div", "min", "mul", "pad", "tanh"),
    *("reduce_max", "reduce_sum", "reduce_window_max", "reduce_window_sum"),
}


@dataclasses.dataclass
class Layer:
    """A weight and all its products. Axes are those of the leaf that reach a product unreshaped.

    Attributes:
      uses: the products, in the order they run.
      signed: whether the input of any may be negative.
      looked_up: whether the weight is an embedding table too.
      shared: whether anything but its products reads it, as a lookup does.
    """

    uses: list[Product] = dataclasses.field(default_factory=list)
    signed: bool = False
    looked_up: bool = False
    shared: bool = False

    @property
    def kind(self) -> str:
        kinds = {matmul.CONV: "conv", matmul.LOOKUP: "embedding"}
        return kinds.get(self.uses[0].node.primitive, "dense")

    @property
    def summed_axes(self) -> set[int]:
        return {axis for use in self.uses for axis in use.view.sources_of(use.summed)}

    @property
    def output_axes(self) -> set[int]:
        return {axis for use in self.uses for axis in use.view.sources_of(use.channel_axes)}

    @property
    def stack_axes(self) -> set[int]:
        """Those of which each index is a layer of its own."""
        return {axis for use in self.uses for axis in use.view.index}

    @property
    def scanned_axes(self) -> set[int]:
        """Those that a scan steps along in every use."""
        return set.intersection(*(set(use.scanned) for use in self.uses))


class Stack(NamedTuple):
    """A leaf that holds one slice for each step of a scan, and that nothing else reads."""

    axis: int
    loop: Loop


@dataclasses.dataclass
class Layers:
    """What a graph does with its parameters. A matrix is a float leaf with two axes or more.

    Attributes:
      layers: by leaf, in the order they first run.
      products: those of all layers by node, in the order they run.
      reasons: why each other matrix is not a layer.
      pointwise: the matrices that are added to activations, or scale them.
      vectors: those that only look like matrices: a stack of biases, or a bias for each head.
      tables: the matrices whose rows are looked up, and their axes that run along a row.
      lookups: of those, the embeddings that are no layer's weight too, each with its lookups.
      stacks: the leaves that a scan slices.
      hidden: the matrices that go into a `while_loop` or a `cond`, which are not opened.
      inputless: by matrix, what it multiplies that does not come from an input array.
    """

    layers: dict[str, Layer] = dataclasses.field(default_factory=dict)
    products: dict[Node, Product] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    pointwise: set[str] = dataclasses.field(default_factory=set)
    vectors: set[str] = dataclasses.field(default_factory=set)
    tables: dict[str, set[int]] = dataclasses.field(default_factory=dict)
    lookups: dict[str, Layer] = dataclasses.field(default_factory=dict)
    stacks: dict[str, Stack] = dataclasses.field(default_factory=dict)
    hidden: set[str] = dataclasses.field(default_factory=set)
    inputless: dict[str, list[Value]] = dataclasses.field(default_factory=dict)


def find_layers(graph: Graph, state: frozenset[str]) -> Layers:
    """Follows every leaf through a graph. Those in `state` are never layers."""
    matrices = [
        name
        for name, value in graph.leaves.items()
        if name not in state and len(value.shape) > 1 and jnp.issubdtype(value.dtype, jnp.floating)
    ]
    finder = _Finder(graph, set(matrices))
    for node, loops in walk(graph.nodes):
        finder.visit(node, loops)
    found, read = finder.found, finder.other_reads
    for value in graph.outputs:
        if value in finder.views:
            read.setdefault(finder.views[value].leaf, "the model returns it")
    for name, layer in found.layers.items():
        layer.looked_up, layer.shared = name in found.tables, name in read
    unused = "it is not used on the example input"
    found.lookups = {name: each for name, each in found.lookups.items() if name not in found.layers}
    known = found.layers | found.lookups
    others = {name: read.get(name, unused) for name in matrices if name not in known}
    found.reasons = others | found.reasons
    found.stacks = {n: stack for n, stack in found.stacks.items() if n not in finder.unstacked}
    return found


class _Finder:
    """What is known of the values so far, as a graph's nodes are visited in order."""

    def __init__(self, graph: Graph, matrices: set[str]) -> None:
        self.found = Layers()
        self.views = {value: View.whole(name, value.shape) for name, value in graph.leaves.items()}
        self.other_reads: dict[str, str] = {}  # the first use of each leaf that is no product
        self.unstacked: set[str] = set()
        self._matrices, self._from_input = matrices, set(graph.inputs)
        self._nonnegative: set[Value] = set()

    def visit(self, node: Node, loops: tuple[Loop, ...]) -> None:
        # A carry depends on whatever the steps read.
        sources = loops[-1].node.inputs if node.primitive == "scan_carry" else node.inputs
        if not self._from_input.isdisjoint(sources):
            self._from_input.update(node.outputs)
        if _is_nonnegative(node, self._nonnegative):
            self._nonnegative.update(node.outputs)
        for position, operand in enumerate(node.inputs):
            if (view := self.views.get(operand)) is None:
                matrix = operand.constant is not None and len(operand.shape) > 1
                if matrix and self._multiplies_input(node, position):
                    name = f"constant {list(operand.shape)}"
                    self.found.reasons[name] = "it is closed over, not in params"
                continue
            if not view.sliced and node.primitive not in views.REORDERS:
                self._note_stack(node, view, loops)
            if node.primitive in views.PRIMITIVES:
                self.views.update(zip(node.outputs, view.after(node, loops), strict=True))
            elif view.leaf in self._matrices:
                self._read(node, position, view, loops)

    def _multiplies_input(self, node: Node, position: int) -> bool:
        product = node.primitive in matmul.PRIMITIVES and position < 2
        return product and node.inputs[1 - position] in self._from_input

    def _note_stack(self, node: Node, view: View, loops: tuple[Loop, ...]) -> None:
        first_scan = node.primitive == "scan_slice" and view.leaf not in self.found.stacks
        if first_scan and (axis := view.sources[0]) is not None:
            self.found.stacks[view.leaf] = Stack(axis, loops[-1])
        else:
            self.unstacked.add(view.leaf)

    def _read(self, node: Node, position: int, view: View, loops: tuple[Loop, ...]) -> None:
        found, name = self.found, view.leaf
        multiplies = self._multiplies_input(node, position)
        if multiplies and (product := Product.of(node, position, view, loops)):
            layer = found.layers.setdefault(name, Layer())
            layer.uses.append(product)
            layer.signed |= product.data[0] not in self._nonnegative
            found.products[node] = product
            return
        self.other_reads.setdefault(name, _why_not(node, multiplies))
        if node.primitive in matmul.PRIMITIVES and position < 2 and not multiplies:
            found.inputless.setdefault(name, []).append(node.inputs[1 - position])
        if node.primitive in pointwise.PRIMITIVES and node.outputs[0] in self._from_input:
            found.pointwise.add(name)
        # Attention's biases have two axes.
        bias = node.primitive == "add" and name.endswith("bias")
        if not multiplies and (bias or len(view.leaf_shape) - len(view.index) < 2):
            found.vectors.add(name)
        elif node.primitive in ("cond", "while"):
            found.hidden.add(name)
        elif node.primitive == matmul.LOOKUP:
            looked_up = node.params["dimension_numbers"].start_index_map
            found.tables[name] = view.sources_of(set(range(len(view.sources))) - set(looked_up))
            is_embedding = node.inputs[1] in self._from_input and len(view.sources) == 2
            is_embedding &= not name.endswith("bias")
            lookup = Product.of(node, position, view, loops) if is_embedding else None
            if lookup and lookup.is_matrix and lookup.layout.summed and lookup.layout.outputs:
                found.lookups.setdefault(name, Layer(shared=True)).uses.append(lookup)


def _why_not(node: Node, multiplies_input: bool) -> str:
    if node.primitive == "scan_carry":
        return "a scan carries it from step to step"
    if node.primitive in matmul.PRIMITIVES and not multiplies_input:
        return "what it multiplies does not come from an input array"
    return f"it is read by {node.primitive}, not by a dense or conv layer"


def edge_layers(graph: Graph, layers: Mapping[str, Layer]) -> set[str]:
    """Names the layers that no other layer feeds, and those that feed no other. No stack is one."""
    names = {use.node: name for name, layer in layers.items() for use in layer.uses}
    nearest: dict[Value, set[str]] = {}
    fed, feeding = set(), set()
    for node, _ in walk(graph.nodes):
        sources = set[str]().union(*(nearest.get(value, ()) for value in node.inputs))
        if node in names:
            fed.update([names[node]] if sources else [])
            feeding.update(sources)
            sources = {names[node]}
        nearest.update(dict.fromkeys(node.outputs, sources))
    return {name for name, layer in layers.items() if not layer.stack_axes} - (fed & feeding)


def _is_nonnegative(node: Node, known: set[Value]) -> bool:
    def holds(value: Value) -> bool:
        return value in known or value.scalar >= 0

    if node.primitive in ("abs", "exp", "logistic", "square"):
        return True
    if node.primitive == "max":
        return any(map(holds, node.inputs))
    if node.primitive == "select_n":
        return all(map(holds, node.inputs[1:]))
    return node.primitive in _KEEP_SIGN and all(map(holds, node.inputs))
