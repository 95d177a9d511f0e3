"""Sees a dense, conv or expert layer as a stack of matrices that multiply tokens."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.layers.views import View
from jaxcomp.graph.trace import ROUTED, Loop, Node, Value

DENSE, CONV, RAGGED = "dot_general", "conv_general_dilated", "ragged_dot_general"
PRIMITIVES = DENSE, CONV, RAGGED, ROUTED
LOOKUP = "gather"  # A table is stored as a layer is, with a row for each output.
_WINDOW = "window_strides", "padding", "lhs_dilation", "rhs_dilation"

Counter = TypeVar("Counter", int, jax.Array)
Places = tuple[int, ...] | None  # indices along one side of a matrix, or None for all, in order


class Layout(NamedTuple):
    """How a leaf is read as matrices. Each axis longer than 1 has one part, or else indexes layers.

    A scanned [layers, inputs, outputs] leaf has `summed=(1,)` and `outputs=(2,)`.

    Attributes:
      stacked: the axes of experts.
      outputs: those of outputs.
      summed: those of inputs.
      groups: the groups of a convolution, among which the outputs are divided. 0 for other layers.
    """

    stacked: tuple[int, ...]
    outputs: tuple[int, ...]
    summed: tuple[int, ...]
    groups: int

    @property
    def axes(self) -> tuple[int, ...]:
        return *self.stacked, *self.outputs, *self.summed

    def joined(self, other: "Layout") -> "Layout | None":
        """Returns the layout that serves both, unless they give some axis two parts."""
        parts = (tuple(sorted({*a, *b})) for a, b in zip(self[:3], other[:3], strict=True))
        both = Layout(next(parts), next(parts), next(parts), self.groups)
        distinct = len(set(both.axes)) == len(both.axes)
        return both if distinct and self.groups == other.groups else None


class Routed(NamedTuple):
    """What a stack of experts reads, in the shapes that `routed_matmul` takes."""

    x: jax.Array
    chosen: jax.Array
    gates: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One product with a layer's weight, or with a piece of it.

    The layer is a stack of [outputs, inputs] matrices. The stack holds experts, or the groups of a
    convolution, and otherwise a single matrix. `shape` and `rows` describe the whole layer, and
    `piece_outputs` and `piece_inputs` the part that this product multiplies.

    Attributes:
      node: the operation.
      position: that of the weight among its operands.
      view: where the weight comes from.
      loops: the scans around it.
      stacked: the weight operand's axes along the stack, in the leaf's order, as are the next two.
      outputs: its axes of outputs.
      summed: its axes of inputs.
      layout: the same three for the leaf.
      kept: by axis of the leaf, the indices that are left of it if the model is shrunk.
    """

    node: Node
    position: int
    view: View
    loops: tuple[Loop, ...]
    stacked: tuple[int, ...]
    outputs: tuple[int, ...]
    summed: tuple[int, ...]
    layout: Layout
    kept: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, node: Node, position: int, view: View, loops: tuple[Loop, ...]) -> Self | None:
        """Returns None if the operand at `position` is not in the place of a layer's weight."""
        stacked: Sequence[int] = ()
        if node.primitive == DENSE:
            summed, stacked = (pair[position] for pair in node.params["dimension_numbers"])
        elif node.primitive == CONV and position == 1:
            summed = node.params["dimension_numbers"].rhs_spec[1:]
        elif node.primitive == RAGGED and position == 1 and _is_plain_ragged(node):
            summed, stacked = (1,), (0,)
        elif node.primitive == ROUTED and position == 1:
            summed, stacked = (2,), (0,)
        elif node.primitive == LOOKUP and position == 0:
            rows = node.params["dimension_numbers"].start_index_map
            summed = [axis for axis in range(len(view.sources)) if axis not in rows]
        else:
            return None
        others = [axis for axis in range(len(view.sources)) if axis not in (*summed, *stacked)]
        stacked, outputs, summed = map(view.in_leaf_order, (stacked, others, summed))
        groups = node.params.get("feature_group_count", 0)
        layout = Layout(view.behind(stacked), view.behind(outputs), view.behind(summed), groups)
        return cls(node, position, view, loops, stacked, outputs, summed, layout)

    @property
    def weight(self) -> Value:
        return self.node.inputs[self.position]

    @property
    def data(self) -> list[Value]:
        """The other operands: the input and, for experts, those that say which reads what."""
        return [value for i, value in enumerate(self.node.inputs) if i != self.position]

    @property
    def channel_axes(self) -> tuple[int, ...]:
        """The weight operand's axes that are not summed: those of experts and of outputs."""
        return tuple(sorted(self.stacked + self.outputs))

    @property
    def repeats(self) -> int:
        """How often it runs in one call of the model."""
        return math.prod(loop.length for loop in self.loops)

    @property
    def mac_axes(self) -> list[tuple[Value, int]]:
        """The axes whose sizes multiply to the MACs of one of its `repeats`."""
        result = self.node.outputs[0]
        outer = [(result, axis) for axis in range(len(result.shape))]
        if self.node.primitive == CONV:
            # A transposed conv works once for each input position, not on the zeros between them.
            data, _, spec = self.node.params["dimension_numbers"]
            spatial = zip(data[2:], spec[2:], self.node.params["lhs_dilation"], strict=True)
            for read, written, dilation in spatial:
                if dilation > 1:
                    outer[written] = self.node.inputs[0], read
        return outer + [(self.weight, axis) for axis in self.summed]

    @property
    def is_plain(self) -> bool:
        """Whether one matrix multiplies the input as it is."""
        return self.node.primitive == DENSE and not self.stacked

    @property
    def is_lookup(self) -> bool:
        """Whether it is an embedding, whose input is indices and cannot be rounded or smoothed."""
        return self.node.primitive == LOOKUP

    @property
    def is_routed(self) -> bool:
        """Whether each token goes to only some matrices of the stack."""
        return self.node.primitive in (RAGGED, ROUTED)

    @property
    def shares_tokens(self) -> bool:
        """Whether a token is known to give each of its experts the same input."""
        x, *_, gates = self.node.inputs
        return self.node.primitive == ROUTED and x.shape[-2] < gates.shape[-1]

    @property
    def is_matrix(self) -> bool:
        """Whether each axis of the leaf plays one part in it, so that it has rows and columns."""
        scanned = {i for step in self.view.steps.values() for i, move in enumerate(step) if move}
        axes = [*scanned, *self.layout.axes]
        regular = self.view.offsets is not None and self.node.params.get("batch_group_count", 1) < 2
        return regular and len(set(axes)) == len(axes)

    def within(self, layout: Layout) -> Self:
        """Returns the same product, as a piece of the layers that `layout` makes of the leaf."""
        longer = {axis for axis, size in enumerate(self.view.leaf_shape) if size > 1}
        view = dataclasses.replace(self.view, index=frozenset(longer - set(layout.axes)))
        return dataclasses.replace(self, view=view, layout=layout)

    def fits(self, layout: Layout) -> bool:
        """Whether it multiplies every matrix of one such layer, or the same piece of each."""
        piece = self.within(layout)
        if not (self.is_matrix and piece.is_matrix and layout.joined(self.layout) == layout):
            return False
        whole_stack = not layout.stacked or piece._places(self.stacked, layout.stacked) is None
        columns = piece.piece_inputs or ()
        whole_groups = layout.groups < 2 or piece.piece_outputs is None
        return whole_stack and whole_groups and len(set(columns)) == len(columns)

    @property
    def rows(self) -> tuple[int, ...]:
        """The axes of the leaf that index rows: those of layers, then experts, then outputs."""
        return *sorted(self.view.index), *self.layout.stacked, *self.layout.outputs

    @property
    def shape(self) -> tuple[int, int, int]:
        """The sizes of the layer's stack, and of one matrix's outputs and inputs."""
        stack, outputs, inputs = (math.prod(self._sizes(axes)) for axes in self.layout[:3])
        groups = max(self.layout.groups, 1)
        return stack * groups, outputs // groups, inputs

    @functools.cached_property
    def piece_outputs(self) -> Places:
        """Which of the layer's outputs it computes."""
        return self._places(self.outputs, self.layout.outputs)

    @functools.cached_property
    def piece_inputs(self) -> Places:
        """Which of the layer's inputs each feature of its tokens is."""
        return self._places(self.summed, self.layout.summed)

    def index(self, counters: Mapping[Loop, Counter]) -> tuple[Counter | int, ...]:
        """Which layer of a stacked leaf is used, given the position of each enclosing loop."""
        first, steps = np.unravel_index(self.view.start, self.view.leaf_shape), self.view.steps
        return tuple(
            sum((s[i] * counters[loop] for loop, s in steps.items() if s[i]), int(first[i]))
            for i in sorted(self.view.index)
        )

    @property
    def scanned(self) -> dict[int, Loop]:
        """The axes of the leaf that a scan steps along, one index at a time from end to end."""
        shape = self.view.leaf_shape
        return {
            step.index(1): loop
            for loop, step in self.view.steps.items()
            if sorted(step)[-2:] == [0, 1] and loop.length == shape[step.index(1)]
        }

    def operand(self, matrices: jax.Array) -> jax.Array:
        """Lays its piece of matrices of `shape` out as the weight operand."""
        piece = take(take(matrices, self.piece_outputs, 1), self.piece_inputs, 2)
        order = (*self.stacked, *self.outputs, *self.summed)
        shape = [self.weight.shape[axis] for axis in order]
        # The model may broadcast a single matrix along the stack.
        moved = piece.reshape(shape if self.layout.stacked else shape[len(self.stacked) :])
        return jnp.broadcast_to(moved, shape).transpose(np.argsort(order)).astype(self.weight.dtype)

    def input_axes(self, axes: Sequence[int]) -> list[int]:
        """The axes of a dense layer's input that are paired with these of its weight."""
        pairs = self.node.params["dimension_numbers"]
        own, other = ([*pairs[0][i], *pairs[1][i]] for i in (self.position, 1 - self.position))
        return [other[own.index(axis)] for axis in axes]

    def routed(self, x: jax.Array, *routing: jax.Array) -> Routed:
        """Returns what a routed product reads, given `data`. Inputs outside its piece are zero."""
        if self.node.primitive == ROUTED:
            return Routed(self._as_layer_inputs(x), *routing)
        chosen = jnp.searchsorted(jnp.cumsum(routing[0]), jnp.arange(len(x)), "right")[:, None]
        return Routed(self._as_layer_inputs(x)[:, None], chosen, jnp.ones(chosen.shape, x.dtype))

    def tokens(self, x: jax.Array) -> jax.Array:
        """Returns any other product's [stack, tokens, inputs], which outside its piece are zero."""
        stack, features = self.shape[0], math.prod(self.weight.shape[i] for i in self.summed)
        if self.node.primitive == CONV:
            x = self._patches(x)
        else:
            ends = [*range(len(self.stacked)), *range(-len(self.summed), 0)]
            x = jnp.moveaxis(x, self.input_axes(self.stacked + self.summed), ends)
        return self._as_layer_inputs(x.reshape(stack, -1, features))

    def map_tokens(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Maps the input as [..., inputs]. To a convolution, a whole example is one token."""
        if self.node.primitive == CONV:
            axes = list(self.node.params["dimension_numbers"].lhs_spec[1:])
        else:
            axes = self.input_axes(self.summed) if self.node.primitive == DENSE else [-1]
        ends = list(range(-len(axes), 0))
        moved = jnp.moveaxis(x, axes, ends)
        flat = moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)
        if self.node.primitive == CONV:
            flat = function(flat)
        else:
            flat = take(function(self._as_layer_inputs(flat)), self.piece_inputs, flat.ndim - 1)
        return jnp.moveaxis(flat.reshape(moved.shape), ends, axes)

    def _sizes(self, leaf_axes: Sequence[int]) -> list[int]:
        return [len(self.kept[i]) if i in self.kept else self.view.leaf_shape[i] for i in leaf_axes]

    def _places(self, axes: Sequence[int], leaf_axes: Sequence[int]) -> Places:
        """Numbers the elements along some of the operand's axes among those along the leaf's."""
        coordinates = self.view.coordinates(axes)
        places = np.zeros(coordinates.shape[1], int)
        left = np.ones(len(places), bool)
        for axis, size in zip(leaf_axes, self._sizes(leaf_axes), strict=True):
            along = coordinates[axis]
            if axis in self.kept:
                left &= np.isin(along, self.kept[axis])
                along = np.searchsorted(self.kept[axis], along)
            places = places * size + along
        whole = np.array_equal(places[left], np.arange(math.prod(self._sizes(leaf_axes))))
        return None if whole else tuple(places[left].tolist())

    def _as_layer_inputs(self, tokens: jax.Array) -> jax.Array:
        if self.piece_inputs is None:
            return tokens
        source = np.full(self.shape[2], len(self.piece_inputs))
        source[list(self.piece_inputs)] = np.arange(len(self.piece_inputs))
        return jnp.take(tokens, source, -1, mode="fill", fill_value=0)

    def _patches(self, x: jax.Array) -> jax.Array:
        """Returns [groups, positions, *the sizes of `summed`]."""
        params, rank = self.node.params, x.ndim
        lhs, rhs, _ = params["dimension_numbers"]
        patches = jax.lax.conv_general_dilated_patches(
            x.transpose(lhs),
            [self.weight.shape[axis] for axis in rhs[2:]],
            **{key: params[key] for key in _WINDOW},
            precision=jax.lax.Precision.HIGHEST,
        )
        sizes = [self.weight.shape[axis] for axis in rhs[1:]]
        patches = jnp.moveaxis(patches, 1, rank - 1).reshape(-1, self.layout.groups, *sizes)
        return patches.transpose([1, 0, *(1 + rhs.index(axis) for axis in self.summed)])


def take(array: jax.Array, places: Places, axis: int) -> jax.Array:
    """Keeps some places of an axis, with a slice if they are one run."""
    if places is None:
        return array
    if places == tuple(range(places[0], places[-1] + 1)):
        return jax.lax.slice_in_dim(array, places[0], places[-1] + 1, axis=axis)
    return jnp.take(array, np.array(places), axis, mode="clip")


def _is_plain_ragged(node: Node) -> bool:
    """Whether this is `jax.lax.ragged_dot`: [tokens, n] by [experts, n, m]."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    summed = [list(axes) for axes in numbers.dot_dimension_numbers[0]]
    ranks = [len(value.shape) for value in node.inputs]
    return ranks == [2, 3, 1] and summed == [[1], [1]] and [*numbers.rhs_group_dimensions] == [0]
