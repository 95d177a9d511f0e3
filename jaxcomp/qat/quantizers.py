"""Puts learned quantizers on a model, and turns the trained result into packed integers."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import as_compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.find import Layer, edge_layers
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.placement import sharding_like
from jaxcomp.graph.pruning.groups import Groups, grouping_of
from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned
from jaxcomp.numerics.learned_bits import LearnedBits
from jaxcomp.numerics.learned_step import LSQ
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.qat import calibration, regrouping, serving
from pallas_kernels import backend
from pallas_kernels.backend import Implementation

_DEFAULT = LearnedBits()


def fake_quantize(
    apply: Apply,
    params: PyTree,
    *inputs: Any,
    weights: LearnedBits | LSQ | str | None = _DEFAULT,
    activations: LearnedBits | LSQ | None = None,
    start: PyTree = None,
    groups: Groups | None = None,
    exclude: str | Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
    implementation: Implementation | None = None,
) -> tuple[Apply, PyTree]:
    """Rounds the weights of dense, conv, expert and embedding layers, and optionally their inputs.

    Args:
      apply: the model, `apply(params, *inputs, **kwargs)`.
      params: its parameters.
      *inputs: an example input, or several `Call`s. Activation quantizers are calibrated on it, so
        use real data.
      weights: the quantizer for weights, or None. A scheme of `quantize`, such as "q4_k" or, with
        a group size, "w4a16:64", trains the codes and scales that servers read.
      activations: the quantizer for the input of each layer, or None. A scheme brings its own.
      start: in place of `weights`, the packed params that `quantize` made of `params`. Training
        starts from their formats, codes and scales. Packed `params` are their own start.
      groups: from `find_groups`, if a model in a scheme with groups of inputs is to be pruned.
      exclude: patterns for layers that stay float, such as "Dense_0" or "head/*".
      kwargs: keyword arguments for `apply`. Calibrate an untrained BatchNorm in training mode.
      state: a mask over `params` that marks running state, such as BatchNorm's.
      implementation: forces a back end of the kernels. By default the platform decides.

    Returns:
      A function that is called like `apply`, and its parameters: `{"model": params, "quant": ...}`.

    Examples:
      >>> apply, params = jaxcomp.fake_quantize(apply, params, x, weights=jaxcomp.LSQ(4))
      >>> sorted(params)
      ['model', 'quant']
    """
    if not isinstance(weights, LearnedBits | LSQ | str | None):
        raise TypeError(
            f"weights takes LearnedBits(...), LSQ(...), a scheme or None, not {weights!r}."
        )
    if not isinstance(activations, LearnedBits | LSQ | None):
        raise TypeError(
            f"activations takes LearnedBits(...), LSQ(...) or None, not {activations!r}."
        )
    if weights is None and activations is None:
        raise ValueError("weights and activations are both None, so there is nothing to quantize.")
    if activations and activations.per_channel:
        raise ValueError("per_channel is for weights. A layer's input has one range.")
    backend.check_name(implementation)
    model = as_compressed("fake_quantize", apply, params, state)
    if model.quantized or (paths.packed(params) and weights is not _DEFAULT):
        raise ValueError("This model is already quantized.")
    start = params if start is None and paths.packed(params) else start
    if start is not None and weights is not _DEFAULT:
        raise ValueError("start has its own formats, so it does not go with weights.")
    if activations and (start is not None or isinstance(weights, str)):
        raise ValueError("A scheme says how inputs are rounded, so leave out activations.")

    example = Inputs.example("fake_quantize", inputs, kwargs)
    analysis = model.analyse(params, example)
    tables, layers = analysis.found.lookups, analysis.found.lookups | analysis.layers
    excluded = paths.matching(exclude, [*layers, *analysis.not_layers])
    unquantized = model.float_tables(tables) | {
        n: "it is excluded" for n in layers if n in excluded
    }
    layers = {name: layer for name, layer in layers.items() if name not in unquantized}
    if not layers:
        reasons = "".join(f"\n  {n}: {r}" for n, r in (unquantized | analysis.not_layers).items())
        raise ValueError(f"There is no dense or conv layer to quantize.{reasons}")

    edges = edge_layers(analysis.graph, analysis.layers) | tables.keys()
    quantizers: Quantizers = {}
    if start is not None:
        params, found = serving.from_packed(params, start, layers)
        unquantized |= dict.fromkeys(layers.keys() - found.keys(), "it is float in start")
    elif isinstance(weights, str):
        found = serving.from_scheme(weights, params, analysis.graph, model.state, layers)
    else:
        found = calibration.for_weights(weights, params, layers, edges) if weights else {}
    if groups is not None:
        found = regrouping.prepared(grouping_of(groups), found)
    quantizers |= {name: {"w": scalars} for name, scalars in found.items()}
    layers = {name: layer for name, layer in layers.items() if name not in tables}
    if activations:
        for name, layer in list(layers.items()):
            if reason := _float_input_reason(layer):
                unquantized[name] = reason
                del layers[name]
        found = calibration.for_inputs(activations, analysis, params, example, layers, edges)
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
            except ValueError as error:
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

    placed = jax.tree.map(place, array.with_input_rounding(None))
    return placed.with_input_rounding(array.input_rounding)
