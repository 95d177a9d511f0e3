"""Rules for products, convolutions, pooling and the rounding of inputs."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint.onnx.codes import Codes
from jaxcomp.checkpoint.onnx.convert import Converter, Rule
from jaxcomp.checkpoint.onnx.math_rules import cast
from jaxcomp.checkpoint.onnx.shape_rules import padded
from jaxcomp.checkpoint.onnx.tensors import Missing, Pending, Tensor, mapped
from jaxcomp.graph.symbolic import is_symbolic
from jaxcomp.graph.trace import Node

_MOST_BIAS = 2**30  # in steps of an integer kernel's sum, which has 32 bits


@jax.jit
def onnx_round(x: jax.Array, step: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Rounds to the whole multiples of `step` from `low` to `high`."""
    return jnp.clip(jnp.rint(x / step), low, high) * step


def _round(c: Converter, node: Node, x: Tensor, *scalars: Tensor) -> Tensor:
    if not all(each.is_constant for each in scalars):
        return c.inline(onnx_round.__wrapped__, x, *scalars)  # type: ignore[attr-defined]
    step, low, high = (each.value().item() for each in scalars)
    # A CPU's integer kernels take unsigned inputs.
    kind = np.iinfo(np.uint8 if high - low < 256 else np.uint16)
    zero = (kind.max + 1) // 2 * (low < 0)
    grid = np.array(step, np.float32), np.array(zero, kind.dtype)
    name, ends = x.name(c.graph, x.axes), [int(end) + zero for end in (low, high)]
    if ends != [0, kind.max] and kind.bits > 8:
        name = c.graph("Clip", name, np.float32(low * step), np.float32(high * step))
    name = c.graph("QuantizeLinear", name, *grid)
    if ends != [0, kind.max] and kind.bits == 8:  # Here it keeps no producer from being fused.
        name = c.graph("Clip", name, *np.array(ends, kind.dtype))
    return dataclasses.replace(x, source=c.graph("DequantizeLinear", name, *grid), grid=grid)


def _operand(c: Converter, x: Tensor, axes: Sequence[int | None] | None = None) -> str:
    """A layer's input. If it has moved since it was rounded, its grid is stated again."""
    name = x.name(c.graph, axes)
    if x.grid is None or name.startswith("DequantizeLinear"):
        return name
    return c.graph("DequantizeLinear", c.graph("QuantizeLinear", name, *x.grid), *x.grid)


def _dot(c: Converter, node: Node, *operands: Tensor) -> Tensor:
    (summed, batch), (result,) = node.params["dimension_numbers"], node.outputs
    sides = [cast(c, x, result.dtype) for x in operands]
    free = [
        [axis for axis in range(len(x.shape)) if axis not in (*summed[i], *batch[i])]
        for i, x in enumerate(sides)
    ]
    outer = [[x.shape[axis] for axis in axes] for x, axes in zip(sides, free, strict=True)]
    lead, size = [*result.shape[: len(batch[0])]], math.prod(sides[0].shape[i] for i in summed[0])
    a, b = (1, 0) if sides[0].is_constant else (0, 1)  # Runtimes look for weights on the right.
    rows = [math.prod(outer[a])] if lead or not outer[a] else outer[a]
    x = sides[a].transposed([*batch[a], *free[a], *summed[a]])
    w = sides[b].transposed([*batch[b], *summed[b], *free[b]])
    x, w = (
        x.reshaped(c.graph, [*lead, *rows, size]),
        w.reshaped(c.graph, [*lead, size, math.prod(outer[b])]),
    )
    rank = len(x.shape)
    axes = [i for i, n in enumerate(x.shape[:-1]) if lead or n != 1] or [rank - 2]
    if isinstance(w.source, Codes) and w.is_known and not lead:
        weight = w.value(whole=True).dequantized(c.graph, meets_integers=x.grid is not None)
    else:
        weight = w.name(c.graph)
    name = c.graph("MatMul", _operand(c, x, [*axes, rank - 1]), weight)
    y = Tensor.of(name, [*x.shape[:-1], w.shape[-1]], result.dtype, [*axes, rank - 1])
    y = y.reshaped(c.graph, [*lead, *outer[a], *outer[b]])
    if a == 0:
        return y
    first, middle = len(lead), len(lead) + len(outer[a])
    return y.transposed([*range(first), *range(middle, len(y.shape)), *range(first, middle)])


def _is_plain(padding: Any) -> bool:
    return not any(is_symbolic(n) or n < 0 for pair in padding for n in pair)


def _pads(padding: Any) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in padding]


def _conv(c: Converter, node: Node, x: Tensor, w: Tensor) -> Tensor:
    params, (result,) = node.params, node.outputs
    (data, kernel, out), padding = params["dimension_numbers"], params["padding"]
    if params["batch_group_count"] > 1:
        return Tensor.of(
            Missing("ONNX has no convolution with batch groups."), result.shape, x.dtype
        )
    strides, gaps, groups = (
        params["window_strides"],
        params["lhs_dilation"],
        params["feature_group_count"],
    )
    kind, axis, w = "Conv", 0, w.transposed(kernel)
    options = {"strides": strides, "dilations": params["rhs_dilation"], "group": groups}
    reach = [(n - 1) * gap for n, gap in zip(w.shape[2:], params["rhs_dilation"], strict=True)]
    crop = [(n - low, n - high) for n, (low, high) in zip(reach, padding, strict=True)]
    if max(gaps) > 1 == max(groups, *strides) and w.is_known and _is_plain(crop):
        kind, axis, padding, options["strides"] = "ConvTranspose", 1, crop, gaps
        spatial = tuple(range(2, len(w.shape)))
        w = Tensor.constant(
            mapped(lambda a: np.flip(a, spatial).swapaxes(0, 1), w.value(whole=True))
        )
    elif max(gaps) > 1 or not _is_plain(padding):
        config = dict(
            zip(data[2:], ((*p, n - 1) for p, n in zip(padding, gaps, strict=True)), strict=True)
        )
        zero = Tensor.constant(np.zeros((), x.dtype))
        x = padded(c, x, zero, [config.get(i, (0, 0, 0)) for i in range(len(data))])
        padding = [(0, 0)] * len(gaps)
    options["pads"], image = _pads(padding), _operand(c, x, data)
    if not w.is_known:
        name = c.graph(kind, image, w.name(c.graph), **options)
        return Tensor.of(name, result.shape, result.dtype, out)

    def write(factor: np.ndarray, bias: np.ndarray) -> str:
        along = [-1 if i == axis else 1 for i in range(len(w.shape))]
        weight = w.value(whole=True)
        if not isinstance(weight, Codes):
            weight = weight.astype(np.float32) * factor.reshape(along)
        else:
            weight = dataclasses.replace(weight, scale=weight.scale * factor.reshape(along))
            if x.grid is None or kind != "Conv":
                weight = weight.folded(c.graph)
            else:
                weight = _fitting(weight, (bias / x.grid[0]).reshape(along)).dequantized(
                    c.graph, True
                )
        return c.graph(kind, image, weight, *[bias][: int(bias.any())], **options)

    ones = np.ones(result.shape[out[1]], np.float32)
    return Tensor.of(Pending(write, ones, 0 * ones), result.shape, result.dtype, out)


def _fitting(weight: Codes, bias: np.ndarray) -> Codes:
    """Empties each channel that a norm has all but turned off, since its bias would overflow."""
    least = np.maximum(abs(bias) / _MOST_BIAS, 1e-20, dtype=np.float32)
    is_off = abs(weight.scale) < least
    codes, scale = (
        np.where(is_off, weight.zero, weight.codes),
        np.where(is_off, least, weight.scale),
    )
    return dataclasses.replace(weight, codes=codes, scale=scale)


def _pool(c: Converter, node: Node, x: Tensor) -> Tensor:
    params, (result,), is_sum = node.params, node.outputs, node.primitive.endswith("sum")
    window, strides, padding = (
        params[k] for k in ("window_dimensions", "window_strides", "padding")
    )
    if max(*params["base_dilation"], *params["window_dilation"]) > 1 or any(
        map(is_symbolic, window)
    ):
        return Tensor.of(Missing("A pooling window is dilated or dynamic."), result.shape, x.dtype)
    if not _is_plain(padding) or any(max(p) >= n for p, n in zip(padding, window, strict=True)):
        fill = Tensor.constant(np.array(0 if is_sum else -np.inf, x.dtype))
        x, padding = padded(c, x, fill, [(*pair, 0) for pair in padding]), [(0, 0)] * len(window)
    moving = [i for i, pair in enumerate(zip(window, strides, strict=True)) if pair != (1, 1)]
    if not moving:
        return x
    still = [axis for axis in x.own_axes if axis not in moving]
    lead, spatial = [None, None, *still][-2:], [*still[:-2], *moving]
    name = c.graph(
        "AveragePool" if is_sum else "MaxPool",
        x.name(c.graph, [*lead, *spatial]),
        kernel_shape=[window[i] for i in spatial],
        strides=[strides[i] for i in spatial],
        pads=_pads([padding[i] for i in spatial]),
        count_include_pad=1 if is_sum else None,
    )
    name = c.graph("Mul", name, np.float32(math.prod(window))) if is_sum else name
    return Tensor.of(name, result.shape, x.dtype, [*lead, *spatial])


RULES: dict[str, Rule] = {
    "conv_general_dilated": _conv,
    "dot_general": _dot,
    "onnx_round": _round,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
}
