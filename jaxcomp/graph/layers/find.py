"""Finds dense and conv layers: products of a parameter and something computed from the input."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp

from jaxcomp.graph import pointwise
from jaxcomp.graph.trace import Graph, Loop, Node, Value, walk

_KINDS = {"dot_general": "dense", "conv_general_dilated": "conv"}
_REARRANGE = pointwise.IDENTITIES | {
    *("broadcast_in_dim", "reshape", "rev", "scan_constant", "squeeze", "transpose")
}
_CUT = {"scan_slice", "slice", "split"}
_KEEP_SIGN = {
    *_REARRANGE,
    *_CUT,
    *("add", "concatenate", "div", "min", "mul", "pad", "tanh"),
    *("reduce_max", "reduce_sum", "reduce_window_max", "reduce_window_sum"),
}


class Use(NamedTuple):
    """One product with a layer's weight. Axes are those of the weight operand."""

    node: Node
    weight: int  # its position among the node's two operands
    summed_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    signed: bool  # whether the other operand may be negative
    loops: tuple[Loop, ...]  # the scans around it

    @property
    def repeats(self) -> int:
        return math.prod(loop.length for loop in self.loops)

    @property
    def mac_axes(self) -> list[tuple[Value, int]]:
        """The axes whose sizes multiply to the MACs of one of its `repeats`."""
        result, weight = self.node.outputs[0], self.node.inputs[self.weight]
        outer = [(result, axis) for axis in range(len(result.shape))]
        if self.node.primitive == "conv_general_dilated":
            # A transposed conv works once for each input position, not on the zeros between them.
            data, _, spec = self.node.params["dimension_numbers"]
            spread = zip(data[2:], spec[2:], self.node.params["lhs_dilation"], strict=True)
            for read, written, dilation in spread:
                if dilation > 1:
                    outer[written] = self.node.inputs[0], read
        return outer + [(weight, axis) for axis in self.summed_axes]


@dataclasses.dataclass
class Layer:
    """A weight and all its uses. Axes are those of the leaf."""

    kind: str
    uses: list[Use] = dataclasses.field(default_factory=list)
    summed_axes: set[int] = dataclasses.field(default_factory=set)
    output_axes: set[int] = dataclasses.field(default_factory=set)
    stack_axes: set[int] = dataclasses.field(default_factory=set)  # each index is a layer
    looked_up: bool = False  # whether it is an embedding table too

    def add(self, use: Use, view: "_View") -> None:
        self.uses.append(use)
        self.summed_axes |= _leaf_axes(view, use.summed_axes)
        self.output_axes |= _leaf_axes(view, use.output_axes)
        self.stack_axes |= view.indexed

    @property
    def signed(self) -> bool:
        return any(use.signed for use in self.uses)


class Stack(NamedTuple):
    """A leaf that holds one slice for each step of a scan, and that nothing else reads."""

    axis: int
    loop: Loop


class Layers(NamedTuple):
    """What a graph does with its parameters.

    Attributes:
      layers: in the order they run.
      not_layers: why each other matrix is not one.
      tables: the matrices whose rows are looked up, and their axes that run along a row.
      stacks: the leaves that a scan slices.
    """

    layers: dict[str, Layer]
    not_layers: dict[str, str]
    tables: dict[str, set[int]]
    stacks: dict[str, Stack]


class _View(NamedTuple):
    """A value that only rearranges or cuts a leaf, with the leaf's axis behind each of its own."""

    leaf: str
    axes: tuple[int | None, ...]
    indexed: frozenset[int] = frozenset()  # the leaf's axes of which it holds one index
    sliced: bool = False  # whether a scan has sliced it


def find_layers(graph: Graph, state: frozenset[str]) -> Layers:
    views = {
        value: _View(name, tuple(range(len(value.shape)))) for name, value in graph.leaves.items()
    }
    matrices = {
        name
        for name, value in graph.leaves.items()
        if name not in state and len(value.shape) > 1 and jnp.issubdtype(value.dtype, jnp.floating)
    }
    unused = "it is not used on the example input"
    found = Layers({}, {name: unused for name in graph.leaves if name in matrices}, {}, {})
    from_input, nonnegative, unstacked = set(graph.inputs), set[Value](), set[str]()

    for node, loops in walk(graph.nodes):
        # A carry depends on whatever the steps read.
        sources = loops[-1].node.inputs if node.primitive == "scan_carry" else node.inputs
        if not from_input.isdisjoint(sources):
            from_input.update(node.outputs)
        if _is_nonnegative(node, nonnegative):
            nonnegative.update(node.outputs)
        for position, operand in enumerate(node.inputs):
            product = node.primitive in _KINDS and node.inputs[1 - position] in from_input
            if (view := views.get(operand)) is None:
                if product and operand.constant is not None and len(operand.shape) > 1:
                    name = f"constant {list(operand.shape)}"
                    found.not_layers[name] = "it is closed over, not in params"
                continue
            if not view.sliced and node.primitive not in _REARRANGE - {"rev", "scan_constant"}:
                stack = node.primitive == "scan_slice" and view.leaf not in found.stacks
                if stack and view.axes[0] is not None:
                    found.stacks[view.leaf] = Stack(view.axes[0], loops[-1])
                else:
                    unstacked.add(view.leaf)
            rank = len(graph.leaves[view.leaf].shape) - len(view.indexed)
            if node.primitive in _REARRANGE | _CUT:
                views |= {result: _rearranged(view, node, result) for result in node.outputs}
            elif view.leaf not in matrices or (not product and (rank < 2 or _is_bias(view, node))):
                found.not_layers.pop(view.leaf, None)  # It may be a stack of biases.
            elif product and (node.primitive == "dot_general" or position == 1):
                signed = node.inputs[1 - position] not in nonnegative
                use = Use(node, position, *_roles(node, position), signed, loops)
                found.layers.setdefault(view.leaf, Layer(_KINDS[node.primitive])).add(use, view)
            else:
                found.not_layers[view.leaf] = _why_not(node, product)
                if node.primitive == "gather":
                    looked_up = node.params["dimension_numbers"].start_index_map
                    along = tuple(set(range(len(view.axes))) - set(looked_up))
                    found.tables[view.leaf] = _leaf_axes(view, along)

    for name, layer in found.layers.items():
        layer.looked_up = name in found.tables
        found.not_layers.pop(name, None)
    for name in unstacked:
        found.stacks.pop(name, None)
    return found


def _is_bias(view: _View, node: Node) -> bool:
    """Attention's biases have two axes."""
    return node.primitive == "add" and view.leaf.endswith("bias")


def _why_not(node: Node, product: bool) -> str:
    if node.primitive in _KINDS and not product:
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


def _leaf_axes(view: _View, axes: tuple[int, ...]) -> set[int]:
    return {leaf_axis for axis in axes if (leaf_axis := view.axes[axis]) is not None}


def _roles(node: Node, position: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the weight operand's summed axes and output axes."""
    numbers = node.params["dimension_numbers"]
    if node.primitive == "conv_general_dilated":
        return tuple(numbers.rhs_spec[1:]), (numbers.rhs_spec[0],)
    summed = tuple(numbers[0][position])
    rank = len(node.inputs[position].shape)
    return summed, tuple(axis for axis in range(rank) if axis not in summed)


def _rearranged(view: _View, node: Node, result: Value) -> _View:
    before, after = node.inputs[0].shape, result.shape
    if node.primitive == "scan_slice":
        return _View(view.leaf, view.axes[1:], view.indexed | _leaf_axes(view, (0,)), sliced=True)
    if node.primitive in _CUT:
        single = tuple(axis for axis, size in enumerate(after) if size == 1 < before[axis])
        return view._replace(indexed=view.indexed | _leaf_axes(view, single))
    if node.primitive == "transpose":
        return view._replace(axes=tuple(view.axes[axis] for axis in node.params["permutation"]))
    if node.primitive == "broadcast_in_dim":
        source = dict(zip(node.params["broadcast_dimensions"], view.axes, strict=True))
        return view._replace(axes=tuple(source.get(axis) for axis in range(len(after))))
    # An axis survives a reshape if it has the same size and as many elements ahead of it.
    places = {(math.prod(before[:i]), size): view.axes[i] for i, size in enumerate(before)}
    axes = (places.get((math.prod(after[:i]), size)) for i, size in enumerate(after))
    return view._replace(axes=tuple(axes))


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
