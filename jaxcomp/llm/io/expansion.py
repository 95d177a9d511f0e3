"""The low-bit formats in which models are published, and which are read as if they were float."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcomp.llm.io.derived import Derived, Lazy, by_member, member_of, rows_of
from jaxcomp.llm.models.config import Json

Expand = Callable[[Json, Mapping[str, Lazy], np.dtype], dict[str, Lazy]]

_FP8_SCALE = "_scale_inv"
_MXFP4_BYTES = 16  # in a group of 32 codes
# Both E2M1 values of each byte, the low half first.
_E2M1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)
_PAIRS = np.stack([np.tile(_E2M1, 16), _E2M1.repeat(16)], axis=1)


def _multipliers(scales: np.ndarray) -> np.ndarray:
    """A scale that is stored as a byte is an exponent, offset by 127."""
    return (scales.view(jnp.float8_e8m0fnu) if scales.dtype == np.uint8 else scales).astype("f4")


def _fp8(settings: Json, stored: Mapping[str, Lazy], dtype: np.dtype) -> dict[str, Lazy]:
    """E4M3 codes, with a multiplier for each block of a matrix, or one for all of it."""
    block = settings.get("weight_block_size")
    if block is not None and not (
        isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    ):
        raise ValueError(f"weight_block_size must be two positive numbers, not {block!r}.")
    tensors = {name: x for name, x in stored.items() if not name.endswith("activation_scale")}
    for name in stored:
        if (scales := tensors.pop(name + _FP8_SCALE, None)) is not None:
            tensors[name] = _scaled(name, stored[name], scales, block, dtype)
    return tensors


def _scaled(name: str, codes: Lazy, scales: Lazy, block: Any, dtype: np.dtype) -> Derived:
    *lead, outputs, inputs = codes.shape
    height, width = block or (outputs, inputs)
    grid = *lead, -(-outputs // height), -(-inputs // width)
    fits = scales.shape == grid or (block is None and np.prod(scales.shape) == np.prod(grid))
    if not fits or codes.dtype != jnp.float8_e4m3fn:
        raise ValueError(
            f"{name} must be float8_e4m3fn with scales of the shape {grid}. It is {codes.dtype}, "
            f"with {scales.shape}."
        )

    def expanded(values: np.ndarray, steps: np.ndarray, rows: range) -> np.ndarray:
        by_row = _multipliers(steps)[np.array(rows) // height]
        return values.astype(np.float32) * by_row.repeat(width, 1)[:, :inputs]

    def matrix(rows: range) -> np.ndarray:
        return expanded(rows_of(codes, rows), scales.read().reshape(grid), rows)

    def member(index: int) -> np.ndarray:
        return expanded(member_of(codes, index), scales.read().reshape(grid)[index], range(outputs))

    nbytes = codes.nbytes + scales.nbytes
    if lead:
        return by_member(codes.shape, dtype, nbytes, member)
    return Derived(codes.shape, dtype, nbytes, matrix)


def _mxfp4(settings: Json, stored: Mapping[str, Lazy], dtype: np.dtype) -> dict[str, Lazy]:
    """Experts as [experts, outputs, groups, bytes], which stand for [experts, inputs, outputs]."""
    tensors = dict(stored)
    for name in (key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")):
        codes, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
        if scales is None or codes.shape != (*scales.shape[:3], _MXFP4_BYTES):
            raise ValueError(f"{name}_scales is missing, or does not fit {name}_blocks.")
        tensors[name] = _from_nibbles(codes, scales, dtype)
    return tensors


def _from_nibbles(codes: Lazy, scales: Lazy, dtype: np.dtype) -> Derived:
    experts, outputs, groups, _ = codes.shape

    def member(index: int) -> np.ndarray:
        values = _PAIRS[member_of(codes, index).view(np.uint8)]
        values *= _multipliers(member_of(scales, index))[..., None, None]
        return values.reshape(outputs, -1).T

    shape = experts, groups * 2 * _MXFP4_BYTES, outputs
    return by_member(shape, dtype, codes.nbytes + scales.nbytes, member)


# By `quant_method`. Each takes the `quantization_config`, the tensors, and the dtype to expand to.
METHODS: dict[str, Expand] = {"fp8": _fp8, "mxfp4": _mxfp4}
