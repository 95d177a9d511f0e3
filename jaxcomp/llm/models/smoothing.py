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

    def unit(self, flat: Flat, factors: jax.Array) -> float:
        """What the factors should first be divided by. The readers make up for it."""
        return 1

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        """Returns the tensors that change, by name, for [features] factors."""


class Site(NamedTuple):
    """A tensor that is proportional to the output of `source`, and all the layers that read it."""

    source: Source
    readers: tuple[Dense, ...]

    def fold(self, flat: Flat) -> Flat:
        """Moves the readers' smoothing into the source. A float reader makes up for it."""
        leaves = {name: flat[name] for name in (f"{each.name}.weight" for each in self.readers)}
        packed = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, QuantizedArray)}
        roundings = (leaf.input_rounding for leaf in packed.values())
        if (factors := next((each.smoothing for each in roundings if each), None)) is None:
            return flat
        unit = self.source.unit(flat, factors)
        changed = {
            name: _unsmoothed(packed[name], unit) if name in packed else times(leaf, factors / unit)
            for name, leaf in leaves.items()
        }
        return {**flat, **changed, **self.source.divided(flat, factors / unit)}


def _unsmoothed(weight: QuantizedArray, unit: float) -> Leaf:
    """Returns a weight for inputs that come smoothed, and multiplied by `unit`."""
    if (rounding := weight.input_rounding) is None:
        return weight
    rounding = dataclasses.replace(rounding, smoothing=None)
    if unit != 1 and (step := rounding.scale) is not None:
        rounding = dataclasses.replace(rounding, scale=(step * unit).astype(step.dtype))
    weight = weight.with_input_rounding(None if rounding.grid is None else rounding)
    return weight if unit == 1 else times(weight, 1 / unit)
