"""Sees a dense, conv or expert layer as a stack of matrices that multiply tokens."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.layers.views import View
from jaxcomp.graph.trace import Loop, Node, Value

DENSE, CONV, RAGGED = "dot_general", "conv_general_dilated", "ragged_dot_general"
PRIMITIVES = DENSE, CONV, RAGGED
_WINDOW = "window_strides", "padding", "lhs_dilation", "rhs_dilation"


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One product with a weight, which is a stack of [outputs, inputs] matrices.

    The stack holds experts, or the groups of a convolution, and otherwise a single matrix.

    Attributes:
      node: the operation.
      position: that of the weight among its operands.
      view: where the weight comes from.
      stacked: the weight operand's axes along the stack, in the leaf's order, as are the next two.
      outputs: its axes of outputs.
      summed: its axes of inputs.
    """

    node: Node
    position: int
    view: View
    stacked: tuple[int, ...]
    outputs: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, position: int, view: View) -> "Product | None":
        """Returns None unless each axis of the leaf plays one part."""
        stacked: Sequence[int] = ()
        if node.primitive == DENSE:
            summed, stacked = (pair[position] for pair in node.params["dimension_numbers"])
        elif node.primitive == CONV and position == 1 and node.params["batch_group_count"] == 1:
            summed = node.params["dimension_numbers"].rhs_spec[1:]
        elif node.primitive == RAGGED and position == 1 and _is_plain_ragged(node):
            summed, stacked = (1,), (0,)
        else:
            return None
        outputs = [axis for axis in range(len(view.axes)) if axis not in (*summed, *stacked)]
        parts = [view.in_leaf_order(axes) for axes in (stacked, outputs, summed)]
        behind = [axis for axes in parts for axis in view.behind(axes)]
        return cls(node, position, view, *parts) if len(behind) == len(set(behind)) else None

    @property
    def weight(self) -> Value:
        return self.node.inputs[self.position]

    @property
    def data(self) -> list[Value]:
        """The other operands: the input and, for a ragged product, the sizes of its groups."""
        return [value for i, value in enumerate(self.node.inputs) if i != self.position]

    @property
    def rows(self) -> tuple[int, ...]:
        """The axes of the leaf that index rows: those of layers, then experts, then outputs."""
        view = self.view
        return *sorted(view.index), *view.behind(self.stacked), *view.behind(self.outputs)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The sizes of the stack, and of one matrix's outputs and inputs."""
        stack, outputs, inputs = (
            math.prod(self.weight.shape[axis] for axis in axes)
            for axes in (self.stacked, self.outputs, self.summed)
        )
        groups = self.node.params.get("feature_group_count", 1)
        return stack * groups, outputs // groups, inputs

    @property
    def is_plain(self) -> bool:
        """Whether one matrix multiplies the input as it is."""
        return self.node.primitive == DENSE and not self.stacked

    def index(self, counters: Mapping[Loop, Any]) -> tuple[Any, ...]:
        """Which layer of a stacked leaf is used, given the position of each enclosing loop."""
        positions = (self.view.index[axis] for axis in sorted(self.view.index))
        return tuple(counters[each] if isinstance(each, Loop) else each for each in positions)

    def operand(self, matrices: jax.Array) -> jax.Array:
        """Lays matrices of `shape` out as the weight operand."""
        order = (*self.stacked, *self.outputs, *self.summed)
        moved = matrices.reshape([self.weight.shape[axis] for axis in order])
        return moved.transpose(np.argsort(order)).astype(self.weight.dtype)

    def input_axes(self, axes: Sequence[int]) -> list[int]:
        """The axes of a dense layer's input that are paired with these of its weight."""
        pairs = self.node.params["dimension_numbers"]
        own, other = ([*pairs[0][i], *pairs[1][i]] for i in (self.position, 1 - self.position))
        return [other[own.index(axis)] for axis in axes]

    def tokens(self, x: jax.Array, *sizes: jax.Array) -> jax.Array:
        """Returns [stack, tokens, inputs], given `data`. An expert's missing tokens are zero."""
        stack, _, inputs = self.shape
        if self.node.primitive == CONV:
            return self._patches(x)
        if self.node.primitive == RAGGED:
            expert = jnp.searchsorted(jnp.cumsum(sizes[0]), jnp.arange(len(x)), "right")
            return jnp.where((expert == jnp.arange(stack)[:, None])[..., None], x, 0)
        ends = [*range(len(self.stacked)), *range(-len(self.summed), 0)]
        moved = jnp.moveaxis(x, self.input_axes(self.stacked + self.summed), ends)
        return moved.reshape(stack, -1, inputs)

    def map_tokens(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """Maps the input as [..., features]. To a convolution, a whole example is one token."""
        if self.node.primitive == CONV:
            axes = list(self.node.params["dimension_numbers"].lhs_spec[1:])
        else:
            axes = self.input_axes(self.summed) if self.node.primitive == DENSE else [1]
        ends = list(range(-len(axes), 0))
        moved = jnp.moveaxis(x, axes, ends)
        flat = moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)
        return jnp.moveaxis(function(flat).reshape(moved.shape), ends, axes)

    def _patches(self, x: jax.Array) -> jax.Array:
        params, rank = self.node.params, x.ndim
        lhs, rhs, _ = params["dimension_numbers"]
        patches = jax.lax.conv_general_dilated_patches(
            x.transpose(lhs),
            [self.weight.shape[axis] for axis in rhs[2:]],
            **{key: params[key] for key in _WINDOW},
            precision=jax.lax.Precision.HIGHEST,
        )
        stack, _, inputs = self.shape
        sizes = [self.weight.shape[axis] for axis in rhs[1:]]
        patches = jnp.moveaxis(patches, 1, rank - 1).reshape(-1, stack, *sizes)
        order = [1, 0, *(1 + rhs.index(axis) for axis in self.summed)]
        return patches.transpose(order).reshape(stack, -1, inputs)


def _is_plain_ragged(node: Node) -> bool:
    """Whether this is `jax.lax.ragged_dot`: [tokens, n] by [experts, n, m]."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    summed = [list(axes) for axes in numbers.dot_dimension_numbers[0]]
    ranks = [len(value.shape) for value in node.inputs]
    return ranks == [2, 3, 1] and summed == [[1], [1]] and [*numbers.rhs_group_dimensions] == [0]
