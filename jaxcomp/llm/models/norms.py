"""The norms around a block's attention and MLP."""

import dataclasses
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.models.config import Config, number
from jaxcomp.llm.models.dense import Flat, Params, Shapes, lookup, times
from jaxcomp.llm.models.smoothing import Source
from jaxcomp.numerics.formats import Format


class Norm(Source, Protocol):
    """What a residual branch is wrapped in: `x + norm.after(branch(norm(x)))`."""

    def shapes(self) -> Shapes: ...

    def __call__(self, params: Params, x: jax.Array) -> jax.Array: ...

    def after(self, params: Params, y: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class RMSNorm:
    """Divides the last axis by its root mean square, and multiplies it by a [size] weight."""

    name: str
    size: int
    epsilon: float

    @classmethod
    def read(cls, config: Config, name: str, size: int | None = None) -> Self:
        """Its size is by default the hidden size."""
        return cls(name, size or config.hidden, number(config.raw, "rms_norm_eps", 1e-6))

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.size,)}

    def __call__(self, params: Params, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + self.epsilon)
        return (wide * lookup(params, self.name)["weight"]).astype(x.dtype)

    def after(self, params: Params, y: jax.Array) -> jax.Array:
        return y

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        return True

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        weight = f"{self.name}.weight"
        return {weight: times(flat[weight], 1 / factors)}
