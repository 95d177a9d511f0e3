"""Lets one operation of a step serve all quantizers that are alike."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.quant_tree import Quantizers, in_role, with_formats
from jaxcomp.numerics import stacking
from jaxcomp.qat.slots import Slots


class Stacks:
    """Stacks like quantizers' scalars on a new first axis, under the name of the first layer.

    The scales of a serving format are large, and stay as they are. Weights that are among
    `trained` share no stack with those that are not.

    Attributes:
      members: by the first layer and the role of each stack, all its layers.
    """

    def __init__(self, quantizers: Quantizers, trained: Collection[str] = ()) -> None:
        self._apart = with_formats(quantizers).keys()
        self.members: dict[tuple[str, str], list[str]] = {}
        for role in "wx":
            own = in_role(quantizers, role)
            names = sorted(own.keys() - self._apart if role == "w" else own)
            for layers in stacking.alike(
                {name: {role == "w" and name in trained: own[name]} for name in names}
            ):
                self.members[layers[0], role] = layers

    def stack(self, tree: Quantizers) -> Quantizers:
        result = self._formats(tree)
        for (first, role), layers in self.members.items():
            result.setdefault(first, {})[role] = stacking.stack([tree[n][role] for n in layers])
        return result

    def unstack(self, stacked: Quantizers) -> Quantizers:
        result = self._formats(stacked)
        for (first, role), layers in self.members.items():
            for layer, own in zip(layers, stacking.unstack(stacked[first][role]), strict=True):
                result.setdefault(layer, {})[role] = own
        return result

    def bits(self, stacked: Quantizers, slots: Slots) -> jax.Array:
        """Returns the "bits" of all slots, as one vector."""
        parts, places = zip(*self._learning(stacked, slots), strict=True)
        return jnp.concat([own["bits"] for own in parts])[np.argsort(np.concatenate(places))]

    def with_bits(self, stacked: Quantizers, slots: Slots, bits: jax.Array) -> Quantizers:
        result = jax.tree.map(lambda leaf: leaf, stacked)
        for own, places in self._learning(result, slots):
            own["bits"] = bits.astype(jnp.float32)[places]
        return result

    def _formats(self, tree: Quantizers) -> Quantizers:
        return {name: {"w": tree[name]["w"]} for name in self._apart}

    def _learning(self, stacked: Quantizers, slots: Slots) -> Iterator[tuple[Any, np.ndarray]]:
        """Yields each stack whose bits are learned, and the slots of its layers."""
        places = {key: place for place, key in enumerate(slots.keys)}
        for (first, role), layers in self.members.items():
            if (first, role) in places:
                yield stacked[first][role], np.array([places[name, role] for name in layers])
