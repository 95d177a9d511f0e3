"""The dtype in which a model is run."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def working_dtype(stored: np.dtype, platform: str | None = None) -> np.dtype:
    """The dtype to compute in: that of the weights, unless the hardware would only emulate it."""
    platform, features = platform or jax.default_backend(), Path("/proc/cpuinfo")
    if platform == "cpu":
        native = stored == jnp.bfloat16 and features.exists() and "bf16" in features.read_text()
    else:
        native = platform == "gpu" or stored == jnp.bfloat16
    return stored if native else np.dtype(np.float32)
