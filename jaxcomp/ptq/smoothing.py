"""SmoothQuant (Xiao et al., arXiv 2211.10438): moves the range of outliers into the weights."""

import jax
import jax.numpy as jnp

from jaxcomp.ptq import compiling, sharding, statistics
from jaxcomp.ptq.statistics import Moments

_PEAK_EXPONENTS = -8, 8
# Folded into the rows of the layer before, these leave NVFP4's scales most of float8's range.
_RMS_EXPONENTS = -2, 4


@compiling.jit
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
    return _powers_of_two(absmax, weight_absmax.astype(jnp.float32), alpha, _PEAK_EXPONENTS)


@compiling.jit
def rms_factors(moments: Moments, weights: list[jax.Array], alpha: float) -> jax.Array:
    """The same from root mean squares, for a stack of one matrix.

    Where small groups have their own scales, a value's error follows the size of its group, and
    an alpha of 0.5 then gives the least sum of the errors in the layer's output.
    """
    squares = statistics.diagonal([strip[0] for strip in moments.strips])
    columns = sum(
        jnp.square(w.astype(jnp.float32)).reshape(-1, len(squares)).sum(0) for w in weights
    )
    return _powers_of_two(jnp.sqrt(squares), jnp.sqrt(columns), alpha, _RMS_EXPONENTS)


def _powers_of_two(
    inputs: jax.Array, weights: jax.Array, alpha: float, limits: tuple[int, int]
) -> jax.Array:
    live = (inputs > 0) & (weights > 0)
    exponent = alpha * jnp.log2(inputs) - (1 - alpha) * jnp.log2(weights)
    exponent = jnp.where(live, exponent - exponent.mean(where=live), 0)
    exponent = jnp.rint(exponent).clip(*limits).astype(jnp.int32)
    return sharding.replicate(jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32))
