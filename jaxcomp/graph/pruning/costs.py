"""The size of a model as a function of its families' widths."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class LayerCost(NamedTuple):
    signed_input: bool
    float_bits: tuple[int, int]  # of its weight and its input
    uses: list[tuple[int, list[int]]]  # how often each runs, and the axes that multiply to its MACs


class LeafCost(NamedTuple):
    axes: list[int]
    itemsize: int


class Costs(NamedTuple):
    """Every axis is as long as a sum of widths, and every cost is a sum of products of axes.

    `widths` hold the groups that each family has left in one layer, and then a 1.

    Attributes:
      lengths: [axes, families + 1], each axis's indices per group. The last column is fixed.
      layers: by name. Axes are rows of `lengths`.
      leaves: the same.
      fixed_macs: those of layers that training cannot compress, such as ragged experts.
      fixed_bops: the same.
    """

    lengths: np.ndarray
    layers: Mapping[str, LayerCost]
    leaves: Mapping[str, LeafCost]
    fixed_macs: float
    fixed_bops: float

    def products(self, widths: jax.Array, terms: Sequence[Sequence[int]]) -> jax.Array:
        """Returns the product of the lengths of each list of axes."""
        lengths = jnp.append((self.lengths * widths[None]).sum(1), 1)
        rank = max([1, *map(len, terms)])
        padded = [[*axes, *[len(self.lengths)] * (rank - len(axes))] for axes in terms]
        return lengths[np.array(padded, int).reshape(-1, rank)].prod(1)

    def macs(self, widths: jax.Array) -> jax.Array:
        """Returns each layer's MACs."""
        uses = [(i, *use) for i, cost in enumerate(self.layers.values()) for use in cost.uses]
        layer, repeats, terms = zip(*uses, strict=True)
        each = np.array(repeats, np.float32) * self.products(widths, terms)
        return jax.ops.segment_sum(each, np.array(layer), len(self.layers))
