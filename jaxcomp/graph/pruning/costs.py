"""The size of a model as a function of its families' widths."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.layers.find import Layer
from jaxcomp.graph.trace import Value


class LayerCost(NamedTuple):
    """What one layer computes. Axes are given by their numbers in `Costs`.

    Attributes:
      kind: "dense", "conv" or "embedding", which does no work.
      signed_input: whether its input may be negative.
      float_bits: the bits of its weight and of its input, where those are not quantized.
      channels: the axes that multiply to the output channels of its first product.
      uses: for each product, how often it runs and the axes that multiply to its MACs.
    """

    kind: str
    signed_input: bool
    float_bits: tuple[int, int]
    channels: list[int]
    uses: list[tuple[int, list[int]]]

    @classmethod
    def of(cls, layer: Layer, number: Callable[[Value, int], int]) -> "LayerCost":
        """`number` gives that of an axis of a value."""
        first = layer.uses[0]
        products = [] if layer.kind == "embedding" else layer.uses
        uses = [(use.repeats, [number(v, i) for v, i in use.mac_axes]) for use in products]
        return cls(
            kind=layer.kind,
            signed_input=layer.signed,
            float_bits=(8 * first.weight.dtype.itemsize, 8 * first.data[0].dtype.itemsize),
            channels=[number(first.weight, axis) for axis in first.channel_axes],
            uses=uses,
        )

    def width(self, lengths: Sequence[int]) -> int:
        """Its output channels, given the length of every axis."""
        return math.prod(lengths[axis] for axis in self.channels)

    def macs(self, lengths: Sequence[int]) -> int:
        """Its exact MACs, given the length of every axis."""
        return sum(n * math.prod(lengths[axis] for axis in axes) for n, axes in self.uses)


class LeafCost(NamedTuple):
    """One parameter: the numbers of its axes in `Costs`, and the bytes of an element."""

    axes: list[int]
    itemsize: int


class Costs(NamedTuple):
    """Every axis is as long as a sum of widths, and every cost is a sum of products of axes.

    The methods' `widths` hold the groups that each family has left in one layer, and then a 1.

    Attributes:
      lengths: [axes, families + 1], each axis's indices per group. The last column is fixed.
      current: the length of each axis as the model is now.
      original: the same before any `shrink`.
      layers: by name.
      leaves: by name.
    """

    lengths: np.ndarray
    current: Sequence[int]
    original: Sequence[int]
    layers: Mapping[str, LayerCost]
    leaves: Mapping[str, LeafCost]

    def products(self, widths: jax.Array, terms: Sequence[Sequence[int]]) -> jax.Array:
        """Returns the product of the lengths of each list of axes."""
        lengths = jnp.append((self.lengths * widths[None]).sum(1), 1)
        rank = max([1, *map(len, terms)])
        padded = [[*axes, *[len(self.lengths)] * (rank - len(axes))] for axes in terms]
        return lengths[np.array(padded, int).reshape(-1, rank)].prod(1)

    def macs(self, widths: jax.Array) -> jax.Array:
        """Returns each layer's MACs, as a differentiable function of the widths."""
        uses = [(i, *use) for i, cost in enumerate(self.layers.values()) for use in cost.uses]
        layer, repeats, terms = zip(*uses, strict=True)
        each = np.array(repeats, np.float32) * self.products(widths, terms)
        return jax.ops.segment_sum(each, np.array(layer), len(self.layers))
