"""Measures what `shrink` and `pack` would leave of a model, as `summary` would count it."""

import math
from collections.abc import Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxcomp.graph.pruning.groups import Grouping, full_widths
from jaxcomp.graph.quant_tree import Quantizers, in_role
from jaxcomp.numerics import learned, learned_format
from jaxcomp.numerics.counts import row_bytes
from jaxcomp.numerics.learned_bits import Scalars
from jaxcomp.qat.slots import Slots

Unit = Literal["macs", "bops", "bytes"]


class Meter:
    """Gives a cost as a share of the float model's, from families' widths and slots' bits."""

    def __init__(
        self, unit: Unit, groups: Grouping, quantizers: Quantizers, slots: Slots | None
    ) -> None:
        self._unit, self._costs, self._quantizers = unit, groups.costs, quantizers
        self._full, self._shapes = full_widths(groups), groups.shapes
        self._position = {name: i for i, name in enumerate(self._costs.layers)}
        # By layer, the bits of its weight and of its input.
        self._float = np.array([c.float_bits for c in self._costs.layers.values()], np.float32)
        self._fixed = self._float.copy()
        for name, roles in quantizers.items():
            for role, scalars in roles.items():
                if not learned.learns_bits(scalars):
                    self._fixed[self._position[name], "wx".index(role)] = learned.bits_of(
                        scalars, True
                    )
        self._slots = slots and (slots.layer, np.array([r == "x" for _, r in slots.keys], int))

    def __call__(self, widths: jax.Array, bits: Any = None) -> jax.Array:
        if self._unit == "macs":
            return self._share(widths, 1, 1)
        table = jnp.asarray(self._fixed)
        if self._slots:
            table = table.at[self._slots].set(bits)
        if self._unit == "bops":
            return self._share(widths, table.prod(1), self._float.prod(1))
        return self._bytes(widths, table[:, 0]) / self._float_bytes(self._full, set())

    def _share(self, widths: jax.Array, price: ArrayLike, float_price: ArrayLike) -> jax.Array:
        whole = (self._costs.macs(self._full) * float_price).sum()
        return (self._costs.macs(widths) * price).sum() / whole

    def _float_bytes(self, widths: jax.Array, packed: Collection[str]) -> jax.Array:
        leaves = [leaf for name, leaf in self._costs.leaves.items() if name not in packed]
        sizes = self._costs.products(widths, [leaf.axes for leaf in leaves])
        return (sizes * np.array([leaf.itemsize for leaf in leaves], np.float32)).sum()

    def _bytes(self, widths: jax.Array, bits: jax.Array) -> jax.Array:
        """Each row of a packed weight fills whole words, and has a float32 scale or a format's."""
        packed = in_role(self._quantizers, "w")
        rows, lengths, scales = [], [], []
        for name, scalars in packed.items():
            apart, *sizes = self._scales(name, scalars)
            axes = self._costs.leaves[name].axes
            rows.append([axis for i, axis in enumerate(axes) if i in apart])
            lengths.append([axis for i, axis in enumerate(axes) if i not in apart])
            scales.append(sizes)
        layers = np.array([self._position[name] for name in packed], int)
        length, (by_row, by_weight) = self._costs.products(widths, lengths), _columns(scales)
        codes = row_bytes(length, bits[layers], _ceil)
        for_inputs = sum(x.size for x in jax.tree.leaves(in_role(self._quantizers, "x")))
        weights = (self._costs.products(widths, rows) * (codes + by_row + by_weight * length)).sum()
        return weights + 4 * for_inputs + self._float_bytes(widths, packed)

    def _scales(self, name: str, scalars: Scalars) -> tuple[Collection[int], float, float]:
        """A weight's axes of rows, and the bytes of its scales for each row and for each weight."""
        if not learned_format.has_format(scalars):
            shape = max((scalar.shape for scalar in scalars.values()), key=math.prod)
            return {axis for axis, size in enumerate(shape) if size > 1}, 4, 0
        (format_, rows), shape = learned_format.Layout.of(scalars), self._shapes[name]
        is_wide = self._costs.leaves[name].itemsize > 2
        size = learned_format.scale_bytes(scalars, jnp.float32 if is_wide else jnp.bfloat16)
        if format_.group_size is None:
            return rows, size / math.prod(shape[axis] for axis in rows), 0
        return rows, 0, size / math.prod(shape)


def _columns(pairs: list[list[float]]) -> np.ndarray:
    return np.array(pairs, np.float32).reshape(-1, 2).T


def _ceil(x: jax.Array) -> jax.Array:
    """Rounds up, with the gradient of `x` itself."""
    return x + jax.lax.stop_gradient(jnp.ceil(x) - x)
