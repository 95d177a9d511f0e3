"""Records enough about a model to tell later whether a function is the same one."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxcomp.checkpoint import tree_json
from jaxcomp.graph import probe
from jaxcomp.graph.analysis import Analysis
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.paths import PyTree

_SAMPLES = 32
# Wide enough for another platform or JAX version, and far under the effect of another network.
_TOLERANCE = 0.02


def record(model: Compressed, params: PyTree) -> dict[str, Any] | None:
    """Returns the example's shapes, each layer's output shapes, and the response to a probe."""
    if model.example is None:
        return None
    encoder = tree_json.Encoder()
    try:
        arguments = [model.example.args, model.example.kwargs]
        example = encoder.encode(
            jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, arguments)
        )
        if encoder.custom:
            raise TypeError(f"it holds a {min(encoder.custom)}")
    except TypeError as error:
        message = f"The example input cannot be stored ({error}), so load will not check the model."
        warnings.warn(message, stacklevel=3)
        return None
    analysis = model.analyse(model.split(params)[0], model.example)
    # Random streams change between versions, and the probe cannot still those inside a loop.
    random = any("random_bits" in str(node.params) for node in analysis.graph.operations())
    response = None if random else _response(model, params, model.example).tolist()
    return {"example": example, "layers": _layers(analysis), "response": response}


def example(recorded: dict[str, Any] | None) -> Inputs | None:
    return Inputs(*tree_json.decode(recorded["example"])) if recorded else None


def difference(recorded: dict[str, Any], model: Compressed, params: PyTree) -> str | None:
    """Says how `model` differs from the recorded one, if it does."""
    assert model.example is not None
    try:
        analysis = model.analyse(model.split(params)[0], model.example)
    except Exception as error:  # The user's function may raise anything.
        return f"it fails on the saved parameters, with {type(error).__name__}: {error}"
    layers = _layers(analysis)
    for name, shapes in recorded["layers"].items():
        if name not in layers:
            return f"it has no layer {name}"
        if layers[name] != shapes:
            return f"its layer {name} gives the shapes {layers[name]}, not {shapes}"
    if recorded["response"] is None:
        return None
    tolerance = max(_TOLERANCE, probe.tolerance(analysis.graph))
    if not probe.agree(
        np.array(recorded["response"]), _response(model, params, model.example), tolerance
    ):
        return "it has the same layers but computes something else (verify=False loads it anyway)"
    return None


def _layers(analysis: Analysis) -> dict[str, list[list[int]]]:
    return {
        name: [list(use.node.outputs[0].shape) for use in layer.uses]
        for name, layer in analysis.layers.items()
    }


def _response(model: Compressed, params: PyTree, example: Inputs) -> np.ndarray:
    values = probe.response(model, params, example)
    return values[np.linspace(0, len(values) - 1, min(len(values), _SAMPLES)).astype(int)]
