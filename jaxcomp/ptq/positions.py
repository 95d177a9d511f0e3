"""What each operation makes of the masks of its operands.

A mask has its array's shape and explicit sharding, and is False where the array stands for padding.
What does not come from a masked input, such as a weight, has None. An element is real if all the
elements that are paired to make it are, and if any of those that are summed to make it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import compat, pointwise
from jaxcomp.graph.layers import matmul
from jaxcomp.graph.layers.matmul import Product
from jaxcomp.graph.trace import Node, Value

Mask = jax.Array | None
# Maps a node, its operands' masks, its operands and its results to the masks of those results.
_Rule = Callable[[Node, list[Any], list[Any], list[Any]], Sequence[Mask]]


def follow(node: Node, masks: list[Mask], operands: list[Any], results: list[Any]) -> list[Mask]:
    """Returns the mask of each of a node's results."""
    if all(mask is None for mask in masks) or node.primitive.startswith("random_"):
        return [None] * len(results)
    found = _RULES.get(node.primitive, _by_shape)(node, masks, operands, results)
    return [filled(mask, value) for mask, value in zip(found, node.outputs, strict=True)]


def of_tokens(product: Product, real: jax.Array) -> jax.Array:
    """Returns [stack or 1, tokens], given the mask of a product's input."""
    if product.node.primitive == matmul.CONV:
        return _conv_positions(product.node, real).reshape(1, -1)
    if product.is_routed:
        return _whole(real.any(-1)).reshape(1, -1)
    tokens = _whole(real.any(product.input_axes(product.summed), keepdims=True))
    stacked = product.input_axes(product.stacked)
    return jnp.moveaxis(tokens, stacked, range(len(stacked))).reshape(product.shape[0], -1)


def filled(mask: Any, value: Value) -> Mask:
    """Broadcasts a mask to the shape and the sharding of a value."""
    if mask is None:
        return None
    if np.shape(mask) != value.shape:
        mask = jnp.broadcast_to(_whole(mask), value.shape)
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.reshard(mask, jax.P(*value.spec))
    return jnp.asarray(mask)


def both(masks: Sequence[Mask], value: Value) -> Mask:
    """Returns the mask of a value that is real where all of these are."""
    distinct = {id(mask): mask for mask in masks if mask is not None}
    whole: list[Any] = [filled(mask, value) for mask in distinct.values()]
    return functools.reduce(jnp.logical_and, whole) if whole else None


def aligned(mask: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, int]:
    """Matches a mask's leading axes to those of a shape by size. Also returns how many matched."""
    sizes, matched = [], 0
    for size in shape:
        fits = mask.shape[matched : matched + 1] == (size,)
        sizes.append(size if fits else 1)
        matched += fits
    return _whole(mask.any(range(matched, mask.ndim))).reshape(sizes), matched


def _whole(x: Any) -> jax.Array:
    """Undoes explicit sharding, under which most reshapes and gathers are ambiguous."""
    return jax.sharding.reshard(x, jax.P()) if any(jax.typeof(x).sharding.spec) else x


def _or_real(mask: Mask, value: Value) -> Mask:
    return filled(np.True_, value) if mask is None else mask


def _bind(node: Node, operands: list[Any], **changes: Any) -> list[Any]:
    assert node.eqn is not None
    return compat.bind(node.eqn, operands, **changes)


def _pointwise(node: Node, masks: list[Any], operands: list[Any], _: Any) -> list[Mask]:
    output, cases = node.outputs[0], masks[1:]
    if node.primitive == "select_n" and all(case is not None for case in cases):
        cases = [filled(case, output) for case in cases]
        return [jax.lax.select_n(operands[0], *cases)]
    return [both(masks, output)]


def _moved(node: Node, masks: list[Any], operands: list[Any], results: list[Any]) -> Any:
    """The first operand is rearranged, and any others are indices."""
    return [None] * len(results) if masks[0] is None else _bind(node, [masks[0], *operands[1:]])


def _updated(node: Node, masks: list[Any], operands: list[Any], _: Any) -> list[Mask]:
    if masks[1] is None:
        return masks[:1]
    return _bind(node, [_or_real(masks[0], node.inputs[0]), masks[1], *operands[2:]])


def _stacked(node: Node, masks: list[Any], *_: Any) -> list[Mask]:
    return _bind(node, [*map(_or_real, masks, node.inputs)])


def _joined(node: Node, masks: list[Any], *_: Any) -> list[Mask]:
    axis, output = node.params["dimension"], node.outputs[0]
    some = [_whole(mask.any(axis, keepdims=True)) for mask in masks if mask is not None]
    # A part without a mask, such as a class token, is as real as the example that it joins.
    beside = functools.reduce(jnp.logical_or, some)
    parts = [
        filled(beside, value) if mask is None else mask
        for mask, value in zip(masks, node.inputs, strict=True)
    ]
    # Features side by side make one token, which is padding if any part of it is.
    features = axis == len(output.shape) - 1 and jnp.issubdtype(output.dtype, jnp.inexact)
    return [both([*_bind(node, parts), *(some if features else ())], output)]


def _reduced(node: Node, masks: list[Any], _: Any, results: list[Any]) -> list[Mask]:
    return [masks[0].any(node.params["axes"])]


def _sorted(node: Node, masks: list[Any], operands: list[Any], results: list[Any]) -> list[Mask]:
    keys: list[Any] = operands[: node.params["num_keys"]]
    mask: Any = both(masks, node.inputs[0])
    moved = jax.lax.sort((*keys, mask), node.params["dimension"], num_keys=len(keys))[-1]
    return [moved] * len(results)


def _largest(node: Node, masks: list[Any], _: Any, results: list[Any]) -> list[Mask]:
    axis = node.params.get("axis", -1)
    return [jnp.take_along_axis(_whole(masks[0]), _whole(results[1]), axis)] * 2


def _gathered(node: Node, masks: list[Any], operands: list[Any], _: Any) -> list[Mask]:
    found = []
    if masks[0] is not None:
        found += _bind(node, [masks[0], operands[1]], fill_value=False)
    if masks[1] is not None:
        offsets = node.params["dimension_numbers"].offset_dims
        found.append(jnp.expand_dims(masks[1].any(-1), offsets))
    return [both(found, node.outputs[0])]


def _scattered(node: Node, masks: list[Any], operands: list[Any], _: Any) -> list[Mask]:
    """A place becomes padding if padding, and nothing else, is written to it."""
    if masks[2] is None:
        return masks[:1]
    written = jax.lax.scatter_max(
        jnp.zeros(node.outputs[0].shape, jnp.int32),
        _whole(operands[1]),
        1 + _whole(masks[2]).astype(jnp.int32),
        node.params["dimension_numbers"],
        mode=node.params["mode"],
    )
    return [both([masks[0], written != 1], node.outputs[0])]


def _dense(node: Node, masks: list[Any], operands: list[Any], _: Any) -> list[Mask]:
    summed, stacked = node.params["dimension_numbers"]
    output, found = node.outputs[0], []
    start = len(stacked[0])
    for side, (mask, x) in enumerate(zip(masks, operands, strict=True)):
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *stacked[side])]
        if mask is not None:
            axes = tuple(summed[side])
            real = mask.any(axes, keepdims=True)
            if masks[1 - side] is not None:
                # A one-hot operand picks tokens, as when they are sent to experts.
                used = x != 0
                picks = (mask & used).any(axes, keepdims=True)
                real = jnp.where(used.any(axes, keepdims=True), picks, real)
            real = _whole(real).transpose(*stacked[side], *free, *axes)
            kept = *range(len(stacked[0])), *range(start, start + len(free))
            found.append(real.reshape([n if i in kept else 1 for i, n in enumerate(output.shape)]))
        start += len(free)
    return [both(found, output)]


def _routed(node: Node, masks: list[Any], *_: Any) -> list[Mask]:
    return [None if masks[0] is None else _whole(masks[0]).any(-1, keepdims=True)]


def _windows(
    mask: jax.Array,
    spans: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilations: Sequence[int],
) -> jax.Array:
    """Marks the windows that there would be if the real positions were the whole array."""
    for axis, (span, stride, (low, high), dilation) in enumerate(
        zip(spans, strides, padding, dilations, strict=True)
    ):
        if dilation > 1:
            places = np.arange((mask.shape[axis] - 1) * dilation + 1)
            mask = mask.take(places // dilation, axis) & mask.take(-(-places // dilation), axis)
        growth = low + high - (span - 1)
        if growth or stride > 1:
            here = np.arange(mask.ndim) == axis
            window, steps = ([n if at else 1 for at in here] for n in (abs(growth) + 1, stride))
            edges = [(max(growth, 0) * int(at),) * 2 for at in here]
            fold = (False, jax.lax.bitwise_or) if growth > 0 else (True, jax.lax.bitwise_and)
            mask = jax.lax.reduce_window(mask, *fold, window, steps, edges)
    return mask


def _spans(sizes: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]


def _conv_positions(node: Node, mask: jax.Array) -> jax.Array:
    """Returns [examples, *positions] for a convolution's output."""
    params = node.params
    lhs, rhs, _ = params["dimension_numbers"]
    spans = _spans([node.inputs[1].shape[axis] for axis in rhs[2:]], params["rhs_dilation"])
    return _windows(
        _whole(mask.transpose(lhs).all(1)),
        (1, *spans),
        (1, *params["window_strides"]),
        ((0, 0), *params["padding"]),
        (1, *params["lhs_dilation"]),
    )


def _conv(node: Node, masks: list[Any], operands: list[Any], results: list[Any]) -> Any:
    if masks[0] is None or node.params["batch_group_count"] > 1:
        return _by_shape(node, masks, operands, results)
    order = np.argsort(node.params["dimension_numbers"].out_spec)
    return [_conv_positions(node, masks[0])[:, None].transpose(order)]


def _pooled(node: Node, masks: list[Any], _: Any, results: list[Any]) -> list[Mask]:
    params = node.params
    spans = _spans(params["window_dimensions"], params["window_dilation"])
    mask = both(masks[: len(results)], node.inputs[0])
    settings = params["window_strides"], params["padding"], params["base_dilation"]
    return [_windows(_whole(mask), spans, *settings)] * len(results)


def _padded(node: Node, masks: list[Any], *_: Any) -> list[Mask]:
    config, ones = node.params["padding_config"], [1] * len(node.outputs[0].shape)
    if masks[0] is None:
        return [None]
    if any(interior for *_, interior in config):  # Another array is about to be woven in.
        return [jax.lax.pad(_whole(masks[0]), True, config)]
    return [_windows(_whole(masks[0]), ones, ones, [each[:2] for each in config], ones)]


def _by_shape(node: Node, masks: list[Any], _: Any, results: list[Any]) -> list[Mask]:
    """Takes any other operation to keep examples and positions, and to change only features."""

    def matched(output: Value) -> Mask:
        found = []
        for mask in (mask for mask in masks if mask is not None):
            real, count = (
                (mask, mask.ndim) if mask.shape == output.shape else aligned(mask, output.shape)
            )
            if count >= min(mask.ndim, len(output.shape)) - 1:
                found.append(real)
        if not found:
            raise ValueError(
                f"The mask cannot be followed through {node.primitive}, whose result of shape "
                f"{output.shape} is unlike its operands. Calibrate on batches without padding, "
                "which may differ in shape, or exclude the layers that come after it."
            )
        return both(found, output)

    return [*map(matched, node.outputs)]


_GROUPS: dict[_Rule, Any] = {
    _pointwise: pointwise.PRIMITIVES,
    _moved: {"broadcast_in_dim", "dynamic_slice", "reshape", "rev", "slice", "split", "squeeze"}
    | {"tile", "transpose", "unstack"},
    _updated: ["dynamic_update_slice"],
    _stacked: ["stack"],
    _joined: ["concatenate"],
    _reduced: ["argmax", "argmin"]
    + [f"reduce_{how}" for how in ("and", "max", "min", "or", "prod", "sum", "xor")],
    _sorted: ["sort"],
    _largest: ["top_k"],
    _gathered: ["gather"],
    _scattered: [f"scatter{how}" for how in ("", "-add", "-max", "-min", "-mul", "-sub")],
    _dense: [matmul.DENSE],
    _routed: [matmul.RAGGED, matmul.ROUTED],
    _conv: [matmul.CONV],
    _pooled: [f"reduce_window{how}" for how in ("", "_max", "_min", "_sum")],
    _padded: ["pad"],
}
_RULES = {name: rule for rule, names in _GROUPS.items() for name in names}
