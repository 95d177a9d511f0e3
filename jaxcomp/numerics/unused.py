"""Refuses an option that the other options would leave without effect."""

from typing import Any

import jax
import jax.numpy as jnp


def refuse_unused(name: str, value: Any, default: Any, needs: str) -> None:
    """Raises unless `value` is the default. `needs` is the setting under which it would count."""
    if isinstance(value, jax.core.Tracer) and default is not None:
        return  # inject_hyperparams passes every number, given or not. Its init shows the value.
    if isinstance(value, jax.Array) and default is not None:
        default = jnp.dtype(value.dtype).type(default)
        value = jax.device_get(value)
    if value is not default and (default is None or value != default):
        raise ValueError(f"{name} has no effect without {needs}. Set that, or leave {name} out.")
