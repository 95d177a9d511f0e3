"""Which of Pallas's back ends this JAX has, and which devices each can serve."""

import importlib.util
import re
from collections.abc import Container
from typing import Any

import jax

PLATFORMS = {"mosaic_gpu": "gpu", "triton": "gpu", "tpu": "tpu"}
TITLES = {"mosaic_gpu": "Mosaic GPU", "triton": "Triton", "tpu": "TPU"}
AMPERE, HOPPER, BLACKWELL = 8, 9, 10
GENERATIONS = {AMPERE: "Ampere", HOPPER: "Hopper", BLACKWELL: "Blackwell"}

_LEAST_CAPABILITY = {"mosaic_gpu": HOPPER, "triton": AMPERE}
_MOSAIC_GPU_JAX = 0, 12, 2
# A device that is only described, for compiling ahead of time, has a name but no capability.
_NAMES = {AMPERE: "A10|A30|A100|L4|L40S?", HOPPER: "G?H[12]00", BLACKWELL: "G?B[23]00"}


def attached(device: Any) -> list[Any]:
    """The devices of this kind that the program can really use."""
    return [other for other in jax.devices() if other.device_kind == device.device_kind]


def capability(device: Any) -> int:
    """The major compute capability of an NVIDIA GPU, or 0 for any other device."""
    if real := attached(device):
        major = str(real[0].compute_capability).partition(".")[0]  # "gfx942" on AMD.
        return int(major) if major.isdigit() else 0
    kind = device.device_kind
    return next((n for n, names in _NAMES.items() if re.match(rf"NVIDIA ({names})\b", kind)), 0)


def jax_obstacle(backend: str) -> str | None:
    """Why this JAX cannot build kernels for a back end, if it cannot."""
    if backend == "triton" and importlib.util.find_spec("jax.experimental.pallas.triton") is None:
        return f"JAX {jax.__version__} has no Triton back end, which was last in 0.12.1"
    if backend == "mosaic_gpu" and jax.__version_info__ < _MOSAIC_GPU_JAX:
        return f"the Mosaic GPU kernels need JAX 0.12.2 or newer, and this is {jax.__version__}"
    return None


def device_obstacle(backend: str, device: Any, only: Container[int] | None = None) -> str | None:
    """Why a GPU cannot run a kernel, which may be written for `only` some capabilities."""
    if not device.platform == PLATFORMS[backend] == "gpu":
        return None
    if (own := capability(device)) < (least := _LEAST_CAPABILITY[backend]):
        return (
            f"{TITLES[backend]} needs an NVIDIA GPU of compute capability {least}.0 or more, "
            f"and this is a {device.device_kind}"
        )
    if only is not None and own not in only:
        return f"a {TITLES[backend]} kernel is for other tensor cores than a {device.device_kind}'s"
    return None
