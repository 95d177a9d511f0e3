"""How far a grid must reach for the weights that it rounds, as they are now.

A clipped weight gets no gradient, so a grid that its weights have outgrown stops them learning.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxcomp.numerics import stacking
from jaxcomp.numerics.stacking import Rows
from pallas_kernels import sharding


class Spread(NamedTuple):
    """The mean and the largest magnitude. Zeros do not count, so pruning leaves them alike."""

    mean: jax.Array
    peak: jax.Array

    @classmethod
    def of(cls, weight: jax.Array, scalar: jax.Array) -> "Spread":
        """Measures the weights that share each entry of `scalar`, in the shape of that."""
        size = jnp.abs(jax.lax.stop_gradient(weight)).astype(jnp.float32)
        axes = tuple(i for i, n in enumerate(scalar.shape) if n == 1) if scalar.ndim else None
        over: dict[str, Any] = {"axis": axes, "keepdims": bool(scalar.ndim)}
        mean = size.sum(**over) / jnp.maximum(jnp.sign(size).sum(**over), 1)
        both = mean, size.max(**over)
        return cls(*(sharding.broadcast_beside(scalar, each, scalar.shape) for each in both))

    @classmethod
    def of_each(cls, weights: Sequence[jax.Array], scalars: jax.Array) -> "Spread":
        """The same for a stack of scalars, with one for each weight along its first axis."""
        if scalars.ndim > 1 or not Rows.suit(weights):
            return stacking.stack([cls.of(weight, scalars[0]) for weight in weights])
        rows = Rows(weights)
        size = jnp.abs(jax.lax.stop_gradient(rows.join(weights))).astype(jnp.float32)
        total, count = (
            rows.by_array(jax.ops.segment_sum, x.sum(1)) for x in (size, jnp.sign(size))
        )
        return cls(total / jnp.maximum(count, 1), rows.by_array(jax.ops.segment_max, size.max(1)))

    def least_reach(self, top: Any) -> jax.Array:
        """Returns the least magnitude at which a grid with `top` positive levels may clip.

        For bell-shaped weights that is under the range of least squared error. It is over the mean,
        so weights that pile up at the end of a grid carry it outwards.
        """
        return jnp.minimum(self.peak, self.mean * jnp.maximum(1.25, 0.75 * jnp.sqrt(top)))
