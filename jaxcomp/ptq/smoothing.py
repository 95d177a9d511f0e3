"""SmoothQuant (Xiao et al., arXiv 2211.10438): moves the range of outliers into the weights."""

import jax
import jax.numpy as jnp

from jaxcomp.ptq import sharding

_LARGEST_EXPONENT = 8


@jax.jit
def factors(absmax: jax.Array, weights: list[jax.Array], alpha: float) -> jax.Array:
    """Returns `absmax ** alpha / weight_absmax ** (1 - alpha)` for each feature, up to a constant.

    Each is rounded to a power of two, so that dividing the inputs and multiplying the weights is
    exact in every float format. A feature that is always zero, or never read, keeps a factor of 1.

    Args:
      absmax: the largest magnitude of each input feature.
      weights: the [..., features] weights of all layers that read it.
      alpha: the share of the range to move.
    """
    weight_absmax = jnp.array([abs(w).reshape(-1, len(absmax)).max(0) for w in weights]).max(0)
    live = (absmax > 0) & (weight_absmax > 0)
    exponent = alpha * jnp.log2(absmax) - (1 - alpha) * jnp.log2(weight_absmax.astype(jnp.float32))
    exponent = jnp.where(live, exponent - exponent.mean(where=live), 0)
    exponent = jnp.rint(exponent).clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).astype(jnp.int32)
    return sharding.replicate(jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32))
