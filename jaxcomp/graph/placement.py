"""Reads and places arrays whose shards may belong to several processes."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def on_host(array: Any) -> np.ndarray:
    """Returns a whole array. If it spans processes, every one of them must call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
