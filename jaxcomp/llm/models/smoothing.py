"""Stores smoothing in a block's own weights, since checkpoint formats have no place for it."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxcomp.llm.models.dense import Dense, Flat, Leaf, times
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray


class Source(Protocol):
    """A part whose output can be divided by a factor for each feature, by changing its tensors."""

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        """Whether that is exact in a model of this format and stored dtype."""

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        """Returns the tensors that change, by name, for [features] factors."""


class Site(NamedTuple):
    """A tensor that is proportional to the output of `source`, and all the layers that read it."""

    source: Source
    readers: tuple[Dense, ...]

    def fold(self, flat: Flat) -> Flat:
        """Moves the readers' smoothing into the source. A float reader makes up for it."""
        changed: dict[str, Leaf] = {}
        factors, floats = None, []
        for name in (f"{reader.name}.weight" for reader in self.readers):
            if not isinstance(leaf := flat[name], QuantizedArray):
                floats.append(name)
            elif (rounding := leaf.input_rounding) is not None and rounding.smoothing is not None:
                factors = rounding.smoothing
                plain = dataclasses.replace(rounding, smoothing=None)
                changed[name] = leaf.with_input_rounding(plain)
        if factors is None:
            return flat
        changed |= {name: times(flat[name], factors) for name in floats}
        return {**flat, **changed, **self.source.divided(flat, factors)}
