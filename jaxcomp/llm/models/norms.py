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


def normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """Divides the last axis by its root mean square, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + epsilon)


@dataclasses.dataclass(frozen=True)
class RMSNorm(Norm):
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
        gain = self.gain(lookup(params, self.name)["weight"])
        return (normalized(x, self.epsilon) * gain).astype(x.dtype)

    def gain(self, weight: jax.Array) -> jax.Array:
        return weight

    def after(self, params: Params, y: jax.Array) -> jax.Array:
        return y

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        return True

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        weight = f"{self.name}.weight"
        return {weight: times(flat[weight], 1 / factors)}


class OffsetNorm(RMSNorm):
    """One that multiplies by 1 + weight.

    In 16 bits, a weight near -1 has too few digits left for a small gain. So smoothing only ever
    makes the gain larger, which float16 lacks the range for.
    """

    def gain(self, weight: jax.Array) -> jax.Array:
        return 1 + weight.astype(jnp.float32)

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        return not format.is_narrow(dtype)

    def unit(self, flat: Flat, factors: jax.Array) -> float:
        return float(factors.max())

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        weight = jnp.asarray(flat[name := f"{self.name}.weight"])
        return {name: (self.gain(weight) / factors - 1).astype(weight.dtype)}


@dataclasses.dataclass(frozen=True)
class Sandwich(Norm):
    """A norm before a branch and one after it. Either may be None."""

    first: RMSNorm | None
    last: RMSNorm | None

    def shapes(self) -> Shapes:
        norms = filter(None, (self.first, self.last))
        return {name: shape for norm in norms for name, shape in norm.shapes().items()}

    def __call__(self, params: Params, x: jax.Array) -> jax.Array:
        return x if self.first is None else self.first(params, x)

    def after(self, params: Params, y: jax.Array) -> jax.Array:
        return y if self.last is None else self.last(params, y)

    def takes_factors(self, format: Format, dtype: np.dtype) -> bool:
        return self.first is not None and self.first.takes_factors(format, dtype)

    def unit(self, flat: Flat, factors: jax.Array) -> float:
        return self.first.unit(flat, factors) if self.first else 1

    def divided(self, flat: Flat, factors: jax.Array) -> Flat:
        assert self.first is not None
        return self.first.divided(flat, factors)


NO_NORM = Sandwich(None, None)
