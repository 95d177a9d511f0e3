"""What some releases of JAX lack. CI runs the tests that need it on releases that have it."""

import importlib.util

import pytest

_HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
GPU_BACKEND = "triton" if _HAS_TRITON else "mosaic_gpu"


def nnx():
    """Returns `flax.nnx`, or skips if Flax cannot load it with this JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
