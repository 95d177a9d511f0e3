"""Puts learned quantizers on a model, and turns the trained result into packed integers."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Quantizers, as_compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.find import Layer, edge_layers
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.placement import sharding_like
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned
from jaxcomp.numerics.learned_bits import LearnedBits
from jaxcomp.numerics.learned_step import LSQ
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.qat import calibration
from pallas_kernels import backend
from pallas_kernels.backend import Implementation

_DEFAULT = LearnedBits()


def fake_quantize(
    apply: Apply,
    params: PyTree,
    *inputs: Any,
    weights: LearnedBits | LSQ | None = _DEFAULT,
    activations: LearnedBits | LSQ | None = None,
    exclude: str | Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
    implementation: Implementation | None = None,
) -> tuple[Apply, PyTree]:
    """Rounds the weights of dense, conv and expert layers in every call, and optionally inputs.

    Args:
      apply: the model, `apply(params, *inputs, **kwargs)`.
      params: its parameters.
      *inputs: an example input. Activation quantizers are calibrated on it, so use real data.
      weights: the quantizer for weights, or None.
      activations: the quantizer for the input of each layer, or None.
      exclude: patterns for layers that stay float, such as "Dense_0" or "head/*".
      kwargs: keyword arguments for `apply`. Calibrate an untrained BatchNorm in training mode.
      state: a mask over `params` that marks running state, such as BatchNorm's.
      implementation: forces a kernel: "reference", "gpu" or "tpu". By default the platform decides.

    Returns:
      A function that is called like `apply`, and its parameters: `{"model": params, "quant": ...}`.

    Examples:
      >>> apply, params = jaxcomp.fake_quantize(apply, params, x, weights=jaxcomp.LSQ(4))
      >>> sorted(params)
      ['model', 'quant']
    """
    for name, quantizer in (("weights", weights), ("activations", activations)):
        if not isinstance(quantizer, LearnedBits | LSQ | None):
            raise TypeError(f"{name} takes LearnedBits(...), LSQ(...) or None, not {quantizer!r}.")
    if weights is None and activations is None:
        raise ValueError("weights and activations are both None, so there is nothing to quantize.")
    if activations and activations.per_channel:
        raise ValueError("per_channel is for weights. A layer's input has one range.")
    backend.check_name(implementation)
    model = as_compressed("fake_quantize", apply, params, state)
    if model.quantized or paths.packed(params):
        raise ValueError("This model is already quantized.")

    example = Inputs.example("fake_quantize", inputs, kwargs)
    analysis = model.analyse(params, example)
    excluded = paths.matching(exclude, [*analysis.layers, *analysis.not_layers])
    layers = {name: layer for name, layer in analysis.layers.items() if name not in excluded}
    unquantized = {name: "it is excluded" for name in analysis.layers if name in excluded}
    if not layers:
        reasons = "".join(f"\n  {n}: {r}" for n, r in (unquantized | analysis.not_layers).items())
        raise ValueError(f"There is no dense or conv layer to quantize.{reasons}")

    edges = edge_layers(analysis.graph, analysis.layers)
    quantizers: Quantizers = {}
    if weights:
        for name, scalars in calibration.for_weights(weights, params, layers, edges).items():
            quantizers[name] = {"w": scalars}
    if activations:
        for name, layer in list(layers.items()):
            if reason := _float_input_reason(layer):
                unquantized[name] = reason
                del layers[name]
        found = calibration.for_inputs(activations, model, params, example, layers, edges)
        for name, scalars in found.items():
            quantizers.setdefault(name, {})["x"] = scalars

    model = dataclasses.replace(
        model,
        example=example.abstract(),
        quantized=True,
        unsigned=frozenset(name for name, layer in layers.items() if not layer.signed),
        unquantized=unquantized,
        implementation=implementation,
    )
    return model, model.join(params, quantizers)


def _float_input_reason(layer: Layer) -> str | None:
    for use in layer.uses:
        if use.node.in_custom_rule:
            return "its weight is quantized, but its input is inside a custom derivative"
        if use.loops:
            return "its weight is quantized, but its input is inside a scan"
        if not jnp.issubdtype(use.data[0].dtype, jnp.floating):
            return "its weight is quantized, but its input is not floating-point"
    return None


def pack(apply: Apply, params: PyTree) -> tuple[Apply, PyTree]:
    """Replaces each quantized weight by a `QuantizedArray`, in the fewest bits that hold its codes.

    The packed model computes what the trained one did. Its weights can no longer be trained. They
    stay sharded where their sizes allow it.

    Args:
      apply: a model from `fake_quantize`, usually after `shrink`.
      params: its parameters.

    Returns:
      The model and its packed parameters.

    Examples:
      >>> apply, params = jaxcomp.pack(apply, params)
      >>> y = jax.jit(apply)(params, x)
    """
    model = as_compressed("pack", apply, params)
    if not model.quantized:
        raise ValueError("pack needs a quantized model. Call fake_quantize, and train it, first.")
    weights, quantizers = model.split(params)
    leaves, packed = paths.flatten(weights), {}
    for name, roles in quantizers.items():
        if "w" in roles:
            try:
                array = learned.to_packed(leaves[name], roles.pop("w"))
            except FloatingPointError as error:
                raise ValueError(f"Cannot pack {name}: {error}.") from None
            packed[name] = _placed(array, leaves[name])
    rest = {name: roles for name, roles in quantizers.items() if roles}
    return model, model.join(paths.replace(weights, packed), rest)


def _placed(array: QuantizedArray, weight: Any) -> QuantizedArray:
    """Shards rows as the weight's axes are, and the words of a row as its other axes are."""
    along = [axis for axis in range(weight.ndim) if axis not in array.rows]
    axes = [*([axis] for axis in array.rows), along]

    def place(leaf: jax.Array) -> jax.Array:
        return jax.device_put(leaf, sharding_like(weight, leaf.shape, axes))

    return jax.tree.map(place, array)
