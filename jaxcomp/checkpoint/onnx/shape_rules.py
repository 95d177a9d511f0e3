"""Rules for the primitives that only move data, and for a scan."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import helper

from jaxcomp.checkpoint.onnx.builder import declared, ints, needed
from jaxcomp.checkpoint.onnx.convert import Converter, Rule
from jaxcomp.checkpoint.onnx.math_rules import cast, including
from jaxcomp.checkpoint.onnx.tensors import Missing, Tensor, mapped
from jaxcomp.graph.symbolic import is_symbolic
from jaxcomp.graph.trace import Node

_LONG = np.dtype(np.int64)


def _reshape(c: Converter, node: Node, x: Tensor) -> Tensor:
    if node.primitive == "reshape" and node.params["dimensions"] is not None:
        x = x.transposed(node.params["dimensions"])
    return x.reshaped(c.graph, node.outputs[0].shape)


def sliced(c: Converter, x: Tensor, starts: Sequence[Any], shape: Any, steps: Any = None) -> Tensor:
    """Returns the part that has this shape. Sizes and starts may be symbolic."""
    steps = steps or [1] * len(shape)
    cut = [axis for axis in x.own_axes if shape[axis] != x.shape[axis] or steps[axis] != 1]
    if not cut:
        return dataclasses.replace(x, shape=(*shape,))
    ends = [starts[i] + shape[i] * steps[i] if steps[i] > 0 else -(2**62) for i in cut]
    bounds = (c.graph.sizes(each) for each in ([starts[i] for i in cut], ends))
    where = ints(*map(x.axes.index, cut)), ints(*(steps[i] for i in cut))
    return Tensor.of(
        c.graph("Slice", x.name(c.graph, x.axes), *bounds, *where), shape, x.dtype, x.axes
    )


def _slice(c: Converter, node: Node, x: Tensor) -> Tensor:
    return sliced(c, x, node.params["start_indices"], node.outputs[0].shape, node.params["strides"])


def _rev(c: Converter, node: Node, x: Tensor) -> Tensor:
    steps = [-1 if axis in node.params["dimensions"] else 1 for axis in range(len(x.shape))]
    return sliced(c, x, [-1] * len(steps), x.shape, steps)


def _split(c: Converter, node: Node, x: Tensor) -> list[Tensor]:
    axis, starts, parts = node.params["axis"], [0] * len(x.shape), []
    for value, size in zip(
        node.outputs, node.params.get("sizes") or [1] * len(node.outputs), strict=True
    ):
        shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
        parts.append(sliced(c, x, starts, shape).reshaped(c.graph, value.shape))
        starts[axis] += size
    return parts


def joined(c: Converter, parts: Sequence[Tensor], axis: int, shape: Sequence[Any]) -> Tensor:
    axes = including(max(parts, key=lambda x: len(x.own_axes)), [axis])
    if any(i not in axes and size != 1 for i, size in enumerate(shape)):
        axes = tuple(range(len(shape)))
    name = c.graph("Concat", *(x.name(c.graph, axes) for x in parts), axis=axes.index(axis))
    return Tensor.of(name, shape, parts[0].dtype, axes)


def stacked(c: Converter, parts: Sequence[Tensor], axis: int, shape: Sequence[Any]) -> Tensor:
    one = [*shape[:axis], 1, *shape[axis + 1 :]]
    return joined(c, [x.reshaped(c.graph, one) for x in parts], axis, shape)


def _tile(c: Converter, node: Node, x: Tensor) -> Tensor:
    name = c.graph("Tile", x.name(c.graph), c.graph.sizes(node.params["reps"]))
    return Tensor.of(name, node.outputs[0].shape, x.dtype)


def padded(c: Converter, x: Tensor, fill: Tensor, config: Sequence[Any]) -> Tensor:
    """Pads as `jax.lax.pad` does."""

    def spread(x: jax.Array, fill: jax.Array) -> jax.Array:
        for axis, (*_, gap) in enumerate(config):
            if gap:
                widths = [(0, gap * (i == axis + 1), 0) for i in range(x.ndim + 1)]
                wide = jax.lax.pad(jnp.expand_dims(x, axis + 1), fill, widths)
                x = jax.lax.collapse(wide, axis, axis + 2)
        return jax.lax.pad(x, fill, [(low, high - gap, 0) for low, high, gap in config])

    if any(gap for *_, gap in config):
        return c.inline(spread, x, fill)
    if not (wider := [i for i, (low, high, _) in enumerate(config) if low != 0 or high != 0]):
        return x
    axes, shape = (
        including(x, wider),
        [n + low + high for n, (low, high, _) in zip(x.shape, config, strict=True)],
    )
    widths = c.graph.sizes([config[axis][side] for side in (0, 1) for axis in wider])
    name = c.graph(
        "Pad", x.name(c.graph, axes), widths, fill.name(c.graph), ints(*map(axes.index, wider))
    )
    return Tensor.of(name, shape, x.dtype, axes)


def _size(c: Converter, size: Any) -> Tensor:
    return Tensor.of(c.graph.sizes([size]), (), _LONG, [None])


def _range(c: Converter, size: Any) -> str:
    return c.graph("Range", np.int64(0), _size(c, size).name(c.graph), np.int64(1))


def _iota(c: Converter, node: Node) -> Tensor:
    (result,), axis = node.outputs, node.params["dimension"]
    return cast(
        c, Tensor.of(_range(c, result.shape[axis]), result.shape, _LONG, [axis]), result.dtype
    )


@jax.jit
def onnx_take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """Looks up rows, at indices that are within bounds."""
    return x[indices]


def _take(c: Converter, node: Node, x: Tensor, indices: Tensor) -> Tensor:
    rest, rank = [axis for axis in x.own_axes if axis], len(indices.shape)
    rows = cast(c, indices, _LONG).name(c.graph, indices.own_axes)
    name = c.graph("Gather", x.name(c.graph, [0, *rest]), rows, axis=0)
    axes = [*indices.own_axes, *(axis - 1 + rank for axis in rest)]
    return Tensor.of(name, node.outputs[0].shape, x.dtype, axes)


def _along(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(onnx_take(jnp.moveaxis(x, axis, 0), indices), 0, axis)


def _within(start: jax.Array, most: Any) -> jax.Array:
    return jnp.minimum(jnp.maximum(start.astype(jnp.int32), 0), most)


def _dynamic_slice(c: Converter, node: Node, *operands: Tensor) -> Tensor:
    def cut(x: jax.Array, *starts: jax.Array) -> jax.Array:
        for axis, (start, size) in enumerate(zip(starts, node.outputs[0].shape, strict=True)):
            if size != x.shape[axis]:
                x = _along(x, _within(start, x.shape[axis] - size) + jnp.arange(size), axis)
        return x

    return c.inline(cut, *operands)


def _updated(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    inside = jnp.ones(x.shape, bool)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        if size != x.shape[axis]:
            place = jnp.arange(x.shape[axis]) - _within(start, x.shape[axis] - size)
            inside &= jax.lax.broadcast_in_dim((place >= 0) & (place < size), x.shape, [axis])
            update = update if size == 1 else _along(update, _within(place, size - 1), axis)
    return jnp.where(inside, update, x)


def _gather(c: Converter, node: Node, *operands: Tensor) -> Tensor:
    """Flattens the axes that are indexed, and looks rows up in that."""
    numbers, sizes = node.params["dimension_numbers"], node.params["slice_sizes"]
    shape, gone = (
        node.outputs[0].shape,
        (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims),
    )
    offsets = dict(
        zip((i for i in range(len(sizes)) if i not in gone), numbers.offset_dims, strict=True)
    )
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    paired = dict(
        zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    )
    indexed = sorted({*numbers.start_index_map, *gone})
    rest = [axis for axis in offsets if axis not in indexed]
    outer = [axis for axis in range(len(shape)) if axis not in map(offsets.get, rest)]

    def gather(x: jax.Array, indices: jax.Array) -> jax.Array:
        x = jax.lax.slice(
            x, [0] * x.ndim, [sizes[i] if i in rest else n for i, n in enumerate(x.shape)]
        )
        small = [shape[axis] for axis in outer]
        row, fits = jnp.zeros(small, jnp.int32), jnp.ones(shape, bool)
        for axis in indexed:
            row *= x.shape[axis]
            if axis in numbers.start_index_map:
                start = jax.lax.index_in_dim(
                    indices, numbers.start_index_map.index(axis), -1, False
                )
                place = _within(start, x.shape[axis] - sizes[axis])
                fits &= jax.lax.broadcast_in_dim(place == start, shape, batch)
                row += jax.lax.broadcast_in_dim(place, small, [*map(outer.index, batch)])
            if (along := batch[paired[axis]] if axis in paired else offsets.get(axis)) is not None:
                row += jax.lax.broadcasted_iota(jnp.int32, small, outer.index(along))
        count = math.prod(x.shape[axis] for axis in indexed)
        table = x.transpose(indexed + rest).reshape(count, *(sizes[axis] for axis in rest))
        found = onnx_take(table, row).transpose(np.argsort([*outer, *(offsets[i] for i in rest)]))
        if node.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
            return found
        return jnp.where(fits, found, node.params["fill_value"])

    return c.inline(gather, *operands)


def _scatter(c: Converter, node: Node, x: Tensor, indices: Tensor, update: Tensor) -> Tensor:
    numbers = node.params["dimension_numbers"]
    indexed, window = [*numbers.scatter_dims_to_operand_dims], [*numbers.update_window_dims]

    def one_slice(x: jax.Array, index: jax.Array, update: jax.Array) -> jax.Array:
        update, starts = (
            jnp.expand_dims(update, numbers.inserted_window_dims),
            [jnp.int32(0)] * x.ndim,
        )
        for axis, start in zip(indexed, jnp.unstack(index), strict=True):
            starts[axis] = start
        is_sum = node.primitive != "scatter"
        new = (
            x + _updated(jnp.zeros_like(x), update, *starts)
            if is_sum
            else _updated(x, update, *starts)
        )
        if node.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
            for axis in indexed:
                fits = starts[axis] == _within(starts[axis], x.shape[axis] - update.shape[axis])
                new = jnp.where(fits, new, x)
        return new

    if len(indices.shape) == 1:
        return c.inline(one_slice, x, indices, update)
    rest = [axis for axis in range(len(x.shape)) if axis not in indexed]
    if numbers.operand_batching_dims or [x.shape[i] for i in rest] != [
        update.shape[i] for i in window
    ]:
        reason = f"The model has a {node.primitive} of several slices, or one for each example."
        return dataclasses.replace(x, source=Missing(reason))
    order = [axis for axis in range(len(update.shape)) if axis not in window] + window
    name = c.graph(
        "ScatterND",
        x.name(c.graph, indexed + rest),
        cast(c, indices, _LONG).name(c.graph),
        update.name(c.graph, order),
        reduction="none" if node.primitive == "scatter" else "add",
    )
    return Tensor.of(name, x.shape, x.dtype, indexed + rest)


def _scan(c: Converter, node: Node, *operands: Tensor) -> list[Tensor]:
    """A stack of layers is written out, so that each has constant weights. Time stays a loop."""
    loop = node.loop
    constants, carry, sliced_ = loop.split(operands)
    if is_symbolic(loop.length) or not any(x.is_constant and len(x.own_axes) > 1 for x in sliced_):
        return _loop(c, node, constants, carry, sliced_)

    def at(x: Tensor, step: int) -> Tensor:
        if isinstance(x.source, Missing):
            return Tensor.of(x.source, x.shape[1:], x.dtype)
        if x.is_known:
            one = Tensor.constant(mapped(lambda array: array[step, ...], x.value(whole=True)))
            return dataclasses.replace(one, dtype=x.dtype)
        part = sliced(c, x, [step, *[0] * len(x.shape)], [1, *x.shape[1:]])
        return part.reshaped(c.graph, x.shape[1:])

    rows, direction = [], -1 if loop.reverse else 1
    for step in range(loop.length)[::direction]:
        given = [*constants, *carry, *(at(x, step) for x in sliced_)]
        results = c.run(loop.nodes, loop.inputs, loop.outputs, given)
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    columns = zip(zip(*rows[::direction], strict=True), node.outputs[len(carry) :], strict=True)
    return [*carry, *(x[0] if _is_missing(x[0]) else stacked(c, x, 0, y.shape) for x, y in columns)]


def _is_missing(x: Tensor) -> bool:
    return isinstance(x.source, Missing)


def _loop(
    c: Converter, node: Node, constants: list[Tensor], carry: list[Tensor], sliced_: list[Tensor]
) -> list[Tensor]:
    loop, graph = node.loop, c.graph
    outer = [*carry, *sliced_, Tensor.of(_range(c, loop.length), [loop.length], _LONG)]
    operands = [x.name(graph) for x in outer if not _is_missing(x)]
    inner = [
        Tensor.of(
            x.source if _is_missing(x) else graph.name("step"), x.shape[i >= len(carry) :], x.dtype
        )
        for i, x in enumerate(outer)
    ]
    constants = [x.written() for x in constants]
    with graph.subgraph() as nodes:
        results = c.run(loop.nodes, loop.inputs, loop.outputs, [*constants, *inner[:-1]])
        is_written = [not _is_missing(x) for x in [*carry, *results[len(carry) :]]]
        outputs = []
        for x in itertools.compress(results, is_written):
            nodes.append(
                helper.make_node("Identity", [x.name(graph)], [name := graph.name("next")])
            )
            outputs.append(declared(name, x.dtype, x.shape))
    inputs = [declared(str(x.source), x.dtype, x.shape) for x in inner if not _is_missing(x)]
    body = helper.make_graph(needed(nodes, (x.name for x in outputs))[0], "step", inputs, outputs)
    carried, reverse = sum(is_written[: len(carry)]), [int(loop.reverse)]
    options = {
        "num_scan_inputs": len(inputs) - carried,
        "scan_input_directions": reverse * (len(inputs) - carried),
        "scan_output_directions": reverse * (len(outputs) - carried) or None,
    }
    names = iter(graph.several(len(outputs), "Scan", *operands, body=body, **options))
    sources = [x.source for x in [*carry, *results[len(carry) :]]]
    return [
        Tensor.of(next(names) if written else source, value.shape, value.dtype)
        for written, source, value in zip(is_written, sources, node.outputs, strict=True)
    ]


RULES: dict[str, Rule] = {
    "broadcast_in_dim": lambda c, node, x: x.viewed(
        node.params["broadcast_dimensions"], node.outputs[0].shape
    ),
    "concatenate": lambda c, node, *parts: joined(
        c, parts, node.params["dimension"], node.outputs[0].shape
    ),
    "dim_as_value": lambda c, node: cast(c, _size(c, node.params["dim"]), node.outputs[0].dtype),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": lambda c, node, *operands: c.inline(_updated, *operands),
    "gather": _gather,
    "iota": _iota,
    "onnx_take": _take,
    "pad": lambda c, node, x, fill: padded(c, x, fill, node.params["padding_config"]),
    "reshape": _reshape,
    "rev": _rev,
    "scan": _scan,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": lambda c, node, *parts: stacked(c, parts, node.params["axis"], node.outputs[0].shape),
    "tile": _tile,
    "transpose": lambda c, node, x: x.transposed(node.params["permutation"]),
    "unstack": _split,
}
