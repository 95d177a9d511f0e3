"""Turns a pair into an ONNX model, and checks that it computes the same."""

import dataclasses
import importlib.metadata
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

from jaxcomp.checkpoint.onnx import layer_rules, math_rules, quantizers, runtime, shape_rules
from jaxcomp.checkpoint.onnx.builder import declared, stored
from jaxcomp.checkpoint.onnx.calibration import calibrate
from jaxcomp.checkpoint.onnx.convert import Converter, constant
from jaxcomp.checkpoint.onnx.tensors import Tensor
from jaxcomp.checkpoint.signature import Signature
from jaxcomp.graph import paths, probe
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.packed import InTraining
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.quant_tree import in_role
from jaxcomp.graph.trace import Graph, trace
from jaxcomp.numerics.quantized_array import QuantizedArray

_RULES = math_rules.RULES | shape_rules.RULES | layer_rules.RULES
_OPSET, _IR_VERSION = 21, 10  # The first with int4, and with scales for blocks.
_MOST_BYTES = (1 << 31) - (1 << 24)
_WIDENED = np.float16, jax.numpy.bfloat16
# A share of the output's size. A difference in the last bit can move an input by a whole step.
_WITH_INPUTS = 0.15


def serialized(
    model: Compressed,
    params: PyTree,
    signature: Signature,
    calibration: Iterable[tuple[Any, ...]] | None,
) -> bytes:
    """Returns the file's contents, once ONNX Runtime has run them. `params` are packed."""
    weights, scalars = model.split(params)
    leaves, packed = paths.flatten(weights), paths.packed(weights)
    if (size := sum(map(_bytes, leaves.values()))) > _MOST_BYTES:
        raise ValueError(f"An ONNX file holds 2 GiB, and these weights take {size / 2**30:.2f}.")
    given = [_tensor(name, leaf) for name, leaf in leaves.items()]
    grids = {
        name: quantizers.grid_of(own, signed=name not in model.unsigned)
        for name, own in in_role(scalars, "x").items()
    }
    direct = {
        n: InTraining(x.rows, x.input_rounding) for n, x in packed.items() if x.input_rounding
    }
    marked = dataclasses.replace(model, round_input=quantizers.round_input)

    def apply(dense: PyTree, *args: Any) -> Any:
        def call(state: dict[str, Any], inputs: Inputs) -> Any:
            return marked.run(
                paths.replace(dense, state), inputs, jax.tree.map(jax.numpy.asarray, grids), direct
            )

        return signature.function(call)(*args)

    dense = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in packed.items()}
    graph = trace(apply, paths.replace(weights, dense), Inputs(signature.abstract, {}))
    result = _converted(graph, given, signature)
    names = [each.name for each in result.graph.input]
    if calibration is not None:
        state = signature.example[-1:] if signature.state else ()
        calibrate(result, [_feed(names, (*batch, *state)) for batch in calibration])

    def original(params: PyTree, *args: Any) -> Any:
        return dataclasses.replace(signature, per_example=False).on(model, params)(*args)

    args = Inputs(signature.example, {})
    args = args.probe() if any(isinstance(x, jax.ShapeDtypeStruct) for x in args.arrays()) else args
    expected = jax.tree.leaves(probe.precisely(original, params, *args.args))
    actual = runtime.session(result).run(None, _feed(names, args.args))
    tolerance = _WITH_INPUTS if grids or direct else 0
    if problem := _difference(expected, actual, max(tolerance, probe.tolerance(graph))):
        hint = " Does the calibration cover the example?" * (calibration is not None)
        raise RuntimeError(f"In ONNX Runtime {problem}, so no file was written.{hint}")
    return result.SerializeToString()


def _bytes(leaf: Any) -> int:
    """Those that a leaf takes in the file, where codes have 4, 8 or 16 bits."""
    if not isinstance(leaf, QuantizedArray):
        return getattr(leaf, "nbytes", 0) * (1 + (jax.typeof(leaf).dtype in _WIDENED))
    bits = max(1 << (leaf.bits - 1).bit_length(), 4)
    return math.prod(leaf.shape) * bits // 8 + 5 * leaf.scale.size


def _difference(expected: list[Any], actual: list[np.ndarray], tolerance: float) -> str | None:
    ours, theirs = probe.as_vector(expected), probe.as_vector(actual)
    if not probe.agree(ours, theirs, tolerance):
        return f"the output is off by {np.linalg.norm(ours - theirs) / np.linalg.norm(ours):.1%}"
    for a, b in zip(expected, actual, strict=True):
        if b.dtype.kind in "biu" and (wrong := int((a != b).sum())) > 1 + tolerance * b.size:
            return f"{wrong} of {b.size} integers differ"  # One may always lie on a tie.
    return None


def _tensor(name: str, leaf: Any) -> Tensor:
    if not isinstance(leaf, QuantizedArray):
        return constant(leaf, jax.typeof(leaf).dtype)
    return dataclasses.replace(Tensor.constant(quantizers.codes_of(name, leaf)), dtype=leaf.dtype)


def _converted(graph: Graph, leaves: list[Tensor], signature: Signature) -> onnx.ModelProto:
    converter, inputs, outputs = Converter(_RULES), [], []
    builder, tensors = converter.graph, [*leaves]
    for name, value in zip(_names(signature.abstract, signature, False), graph.inputs, strict=True):
        builder.add_input(name, value.shape)
        inputs.append(declared(name, value.dtype, value.shape))
        tensors.append(Tensor.of(name, value.shape, value.dtype))
    values = [*graph.leaves.values(), *graph.inputs]
    results = converter.run(graph.nodes, values, graph.outputs, tensors)
    shapes = graph.output_shapes if signature.state else (graph.output_shapes,)
    for name, x in zip(_names(shapes, signature, True), results, strict=True):
        builder.nodes.append(helper.make_node("Identity", [x.name(builder)], [name]))
        outputs.append(declared(name, x.dtype, x.shape))
    return helper.make_model(
        builder.graph(inputs, outputs),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="jaxcomp",
        producer_version=importlib.metadata.version("jaxcomp"),
    )


def _names(parts: Sequence[Any], signature: Signature, are_outputs: bool) -> list[str]:
    """Such as "input", "output/logits" or "input/1". State has its own names, and then "new/"."""
    own = parts[:-1] if signature.state else parts
    tree = {"output" if are_outputs else "input": own[0] if len(own) == 1 else own}
    return [
        *paths.flatten(tree),
        *("new/" * are_outputs + name for name in sorted(signature.state)),
    ]


def _feed(names: list[str], args: Any) -> dict[str, np.ndarray]:
    if len(arrays := jax.tree.leaves(args)) != len(names):
        raise TypeError("Each batch of calibration is a tuple of inputs, as in [(x,), ...].")
    return {
        n: np.asarray(x, stored(jax.typeof(x).dtype)) for n, x in zip(names, arrays, strict=True)
    }
