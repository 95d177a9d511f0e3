"""Shifts a weight so that it undoes the error of earlier layers (QEP, arXiv 2504.09629).

The shift is W D (H + ridge)⁻¹: the regression of the inherited error in the layer's outputs on its
inputs. If D comes from only some of the tokens, it is noisy in every direction, while the error
that can be undone lies in a few strong ones. So the ridge grows with the tokens that are missing.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcomp.ptq import compiling, linalg, sharding, statistics
from jaxcomp.ptq.statistics import Drift, Moments

# The ridge, as a multiple of the Hessian's diagonal, for each unit of added inputs / tokens.
_RIDGE = 6


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["matrix"], meta_fields=["projected"]
)
@dataclasses.dataclass(frozen=True)
class Shift:
    """D (H + ridge)⁻¹, as [inputs, inputs] or, if `projected`, already multiplied by W."""

    matrix: jax.Array
    projected: bool

    def applied(self, weight: jax.Array, share: float) -> jax.Array:
        """Returns a float32 [outputs, inputs] weight with this share of its shift."""
        whole = self.matrix if self.projected else jnp.dot(weight, self.matrix, precision="highest")
        return weight + share * whole


@compiling.jit
def regress(moments: Moments, drift: Drift, damping: ArrayLike) -> tuple[Shift, jax.Array]:
    """Returns the shift for a stack of one matrix, and whether its Hessian could be factored."""
    strips, _, tokens = jax.tree.map(lambda stack: stack[0], moments)
    diagonal, corrected = statistics.diagonal(strips), jnp.maximum(drift.tokens[0], 1)
    noise = len(diagonal) * jnp.maximum(1 / corrected - 1 / tokens, 0)
    diagonal += _RIDGE * noise * diagonal + damping * diagonal.mean()
    ridged = jnp.where(jnp.eye(len(diagonal), dtype=bool), diagonal, statistics.hessian(strips))
    lower = sharding.replicate(linalg.cholesky(ridged / tokens))
    matrix = sharding.by_rows(_divide, lower, drift.sums[0] / corrected)
    matrix = sharding.shard(matrix) if drift.projected else sharding.replicate(matrix)
    return Shift(matrix, drift.projected), sharding.replicate(jnp.isfinite(lower[-1, -1]))


def _divide(lower: jax.Array, rows: jax.Array) -> jax.Array:
    return linalg.divide(linalg.divide(rows, lower, transposed=True), lower, transposed=False)
