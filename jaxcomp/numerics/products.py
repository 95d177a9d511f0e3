"""The product of tokens with an [outputs, inputs] weight, at the precision of their dtype."""

import jax
import jax.numpy as jnp


def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns `x @ weight.T` in float32, computed in the dtype of `x`."""
    axes = (((x.ndim - 1,), (1,)), ((), ()))
    return jax.lax.dot_general(x, weight.astype(x.dtype), axes, precision(x), jnp.float32)


def precision(x: jax.Array) -> str | None:
    """Left to itself, a TPU multiplies float32 in bfloat16, and a GPU in TF32."""
    if x.dtype != jnp.float32:
        return None
    return jax.default_matmul_precision.value or "highest"
