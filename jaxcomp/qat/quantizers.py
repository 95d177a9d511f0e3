"""Puts learned quantizers on a model, and turns the trained result into packed integers."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers import Layer
from jaxcomp.graph.model import Compressed, Quantizers, as_compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned_bits
from jaxcomp.numerics.learned_bits import LearnedBits
from pallas_kernels import backend
from pallas_kernels.backend import Implementation

_DEFAULT = LearnedBits()


def fake_quantize(
    apply: Apply,
    params: PyTree,
    *inputs: Any,
    weights: LearnedBits | None = _DEFAULT,
    activations: LearnedBits | None = None,
    exclude: str | Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    state: Any = None,
    implementation: Implementation | None = None,
) -> tuple[Apply, PyTree]:
    """Rounds the weights of dense and conv layers, and optionally their inputs, in every call.

    Args:
      apply: the model, `apply(params, *inputs, **kwargs)`.
      params: its parameters.
      *inputs: an example input. Activation ranges start at their peaks on it, so use real data.
      weights: the quantizer for weights, or None.
      activations: the quantizer for the input of each layer, or None.
      exclude: patterns for layers that stay float, such as "Dense_0" or "head/*".
      kwargs: keyword arguments for `apply`. Calibrate an untrained BatchNorm in training mode.
      state: a mask over `params` that marks running state, such as BatchNorm's.
      implementation: forces a kernel: "reference", "gpu" or "tpu". By default the platform decides.

    Returns:
      A function that is called like `apply`, and its parameters: `{"model": params, "quant": ...}`.
    """
    for name, quantizer in (("weights", weights), ("activations", activations)):
        if not isinstance(quantizer, LearnedBits | None):
            raise TypeError(f"{name} takes jaxcomp.LearnedBits(...) or None, not {quantizer!r}.")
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

    quantizers: Quantizers = {}
    if weights:
        for name, peak in _weight_peaks(params, layers, weights.per_channel).items():
            quantizers[name] = {"w": _scalars(weights, peak, f"The weight {name}")}
    if activations:
        for name, layer in list(layers.items()):
            if reason := _float_input_reason(layer):
                unquantized[name] = reason
                del layers[name]
        for name, peak in _input_peaks(model, params, example, layers).items():
            scalars = _scalars(activations, peak, f"The input of {name}")
            quantizers.setdefault(name, {})["x"] = scalars
            if _is_known(peak) and peak == 0:
                message = (
                    f"The input of {name} is all zero on the example, so its range starts at 1."
                )
                warnings.warn(message, stacklevel=2)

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
        if not jnp.issubdtype(use.node.inputs[1 - use.weight].dtype, jnp.floating):
            return "its weight is quantized, but its input is not floating-point"
    return None


def _is_known(array: jax.Array) -> bool:
    """False under `eval_shape`, with which users build the target for a restore."""
    return not isinstance(array, jax.core.Tracer)


def _scalars(quantizer: LearnedBits, peak: jax.Array, what: str) -> dict[str, jax.Array]:
    if _is_known(peak) and not np.isfinite(peak).all():
        raise ValueError(f"{what} holds a NaN or an infinity.")
    return learned_bits.initial_scalars(quantizer, peak)


def _peak(x: jax.Array, **options: Any) -> jax.Array:
    # A reduction may skip NaN, so it is turned into an infinity first.
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(**options).astype(jnp.float32)


def _weight_peaks(
    params: PyTree, layers: Mapping[str, Layer], per_channel: bool
) -> dict[str, jax.Array]:
    def peak(name: str, weight: jax.Array) -> jax.Array:
        if not per_channel:
            return _peak(weight)
        if not (channels := layers[name].output_axes):
            raise ValueError(f"{name} is reshaped before use, so it has no axis of channels.")
        return _peak(weight, axis=tuple(set(range(weight.ndim)) - channels), keepdims=True)

    leaves = paths.flatten(params)
    peaks = jax.jit(lambda weights: list(map(peak, layers, weights)))([leaves[n] for n in layers])
    return dict(zip(layers, peaks, strict=True))


def _input_peaks(
    model: Compressed, params: PyTree, example: Inputs, layers: Mapping[str, Layer]
) -> dict[str, jax.Array]:
    @jax.jit
    def measure(params: PyTree, arrays: list[Any]) -> list[jax.Array]:
        peaks: dict[str, list[jax.Array]] = {name: [] for name in layers}

        def record(name: str, x: jax.Array) -> jax.Array:
            peaks[name].append(_peak(x))
            return x

        hooks = {name: functools.partial(record, name) for name in layers}
        model.run(params, example.with_arrays(arrays), hooks, remat=False)
        return [functools.reduce(jnp.maximum, peaks[name]) for name in layers]

    return dict(zip(layers, measure(params, example.arrays()), strict=True))


def pack(apply: Apply, params: PyTree) -> tuple[Apply, PyTree]:
    """Replaces each quantized weight by a `QuantizedArray`, in the fewest bits that hold its codes.

    The packed model computes what the trained one did. Its weights can no longer be trained.

    Args:
      apply: a model from `fake_quantize`, usually after `shrink`.
      params: its parameters.

    Returns:
      The model and its packed parameters.
    """
    model = as_compressed("pack", apply, params)
    if not model.quantized:
        raise ValueError("pack needs a quantized model. Call fake_quantize, and train it, first.")
    weights, quantizers = model.split(params)
    leaves, packed = paths.flatten(weights), {}
    for name, roles in quantizers.items():
        if "w" in roles:
            try:
                packed[name] = learned_bits.to_packed(leaves[name], roles.pop("w"))
            except FloatingPointError as error:
                raise ValueError(f"Cannot pack {name}: {error}.") from None
    rest = {name: roles for name, roles in quantizers.items() if roles}
    return model, model.join(paths.replace(weights, packed), rest)
