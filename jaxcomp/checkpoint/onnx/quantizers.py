"""A pair's quantizers in ONNX's terms, and the reasons why some have none."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint.onnx.codes import Codes
from jaxcomp.checkpoint.onnx.layer_rules import onnx_round
from jaxcomp.graph import hosts
from jaxcomp.numerics import learned
from jaxcomp.numerics.learned_bits import Scalars
from jaxcomp.numerics.quantized_array import QuantizedArray, from_rows
from pallas_kernels.fake_quant import reference


def codes_of(name: str, array: QuantizedArray) -> Codes:
    """Returns a packed weight on the host, or refuses one that is not integers times scales."""
    rounding, problem = array.input_rounding, None
    if array.grid.floating:
        problem = f"has codes of type float{array.bits}"
    elif array.scales.minimum is not None:
        problem = "has a minimum for each group, as some of GGUF's types do"
    elif rounding and rounding.grid and rounding.grid.floating:
        problem = f"rounds its input to float{rounding.grid.bits}"
    if problem:
        raise ValueError(
            f"{name} {problem}, which export cannot write as ONNX. Quantize it to integers, or "
            "exclude it. An export as StableHLO takes any quantizer."
        )
    rows = array.words.shape[:-1]
    length = np.prod(array.shape) // np.prod(rows, dtype=int)

    def spread(x: jax.Array | None, otherwise: int) -> np.ndarray:
        if x is None:
            return np.broadcast_to(np.float32(otherwise), array.shape)
        full = np.broadcast_to(hosts.whole(x).repeat(length // x.shape[-1], -1), (*rows, length))
        return np.asarray(from_rows(full, array.rows, array.shape))  # type: ignore[arg-type]

    (scale, zero), factor = array.scales.expand(array.grid), None
    if rounding and (smoothing := rounding.smoothing) is not None:
        factor = 1 / jnp.expand_dims(smoothing, range(smoothing.ndim - 1, len(rows)))
    codes = hosts.whole(jax.jit(QuantizedArray.codes)(array)).astype(np.int16)
    return Codes(codes, spread(zero, 0).astype(np.int8), spread(scale, 1), spread(factor, 1))


def grid_of(scalars: Scalars, signed: bool) -> dict[str, np.ndarray]:
    """Returns the numbers that `round_input` needs for a learned quantizer."""
    return jax.tree.map(hosts.whole, learned.input_grid(scalars, signed))


def round_input(x: jax.Array, grid: Mapping[str, jax.Array], _: object) -> jax.Array:
    """Does what the quantizer does, in a way that the converter knows."""
    y = x.astype(jnp.float32)
    if "power" in grid:
        y = reference.compand(y, grid["range"], grid["power"])
    y = y - grid["offset"] if "offset" in grid else y
    y = onnx_round(y, grid["step"], grid["low"], grid["high"])
    return (y + grid["offset"] if "offset" in grid else y).astype(x.dtype)
