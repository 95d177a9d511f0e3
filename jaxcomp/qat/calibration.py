"""The scalars that quantizers start with, from the weights and from one call of the model."""

import dataclasses
import functools
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts, paths
from jaxcomp.graph.analysis import Analysis
from jaxcomp.graph.evaluate import watch
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.find import Layer
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Node
from jaxcomp.numerics import learned_bits, learned_step
from jaxcomp.numerics.learned_bits import LearnedBits
from jaxcomp.numerics.learned_step import LSQ
from pallas_kernels.sharding import replicated

ByLayer = dict[str, dict[str, jax.Array]]


def for_weights(
    quantizer: LearnedBits | LSQ,
    params: PyTree,
    layers: Mapping[str, Layer],
    edges: Collection[str],
) -> ByLayer:
    def start(name: str, weight: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        apart = layers[name].stack_axes
        if quantizer.per_channel:
            if not (channels := layers[name].output_axes):
                raise ValueError(f"{name} is reshaped before use, so it has no axis of channels.")
            apart = apart | channels
        axes = tuple(set(range(weight.ndim)) - apart) if apart else None
        absmax = absmax_of(weight, axis=axes, keepdims=axes is not None)
        if isinstance(quantizer, LSQ):
            return absmax, learned_step.for_weight(_at(quantizer, name in edges), weight, axes)
        return absmax, learned_bits.initial_scalars(quantizer, absmax)

    leaves = paths.flatten(params)
    found = jax.jit(lambda weights: list(map(start, layers, weights)))([leaves[n] for n in layers])
    for name, (absmax, _) in zip(layers, found, strict=True):
        check_finite(absmax, f"The weight {name}")
    return {name: scalars for name, (_, scalars) in zip(layers, found, strict=True)}


def for_inputs(
    quantizer: LearnedBits | LSQ,
    analysis: Analysis,
    params: PyTree,
    example: Inputs,
    layers: Mapping[str, Layer],
    edges: Collection[str],
) -> ByLayer:
    def start(name: str, seen: list[jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        absmax = functools.reduce(jnp.maximum, map(absmax_of, seen))
        if isinstance(quantizer, LearnedBits):
            return absmax, learned_bits.initial_scalars(quantizer, absmax)
        values = jnp.concatenate([replicated(x).ravel() for x in seen])
        here = _at(quantizer, name in edges)
        return absmax, learned_step.for_input(here, values, layers[name].signed)

    def by_step(
        name: str, seen: Mapping[Node, jax.Array]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Each layer of a stack that one scan runs has its own range. They share their bits."""
        uses, axes = layers[name].uses, layers[name].scanned_axes
        if not axes:
            return start(name, [seen[use.node] for use in uses])
        axis, rank = min(axes), len(uses[0].view.leaf_shape)
        steps = [jnp.moveaxis(seen[u.node], u.loops.index(u.scanned[axis]), 0) for u in uses]
        absmax, scalars = jax.vmap(functools.partial(start, name))(steps)
        shape = [-1 if i == axis else 1 for i in range(rank)]
        return absmax, {k: x[0] if k == "bits" else x.reshape(shape) for k, x in scalars.items()}

    @jax.jit
    def measure(params: PyTree, arrays: list[Any]) -> list[tuple[jax.Array, dict[str, jax.Array]]]:
        operands = {use.node: 1 - use.position for each in layers.values() for use in each.uses}
        seen = watch(analysis.graph, [*jax.tree.leaves(params), *arrays], analysis.kept(), operands)
        return [by_step(name, seen) for name in layers]

    found = measure(params, example.arrays())
    for name, (absmax, _) in zip(layers, found, strict=True):
        check_finite(absmax, f"The input of {name}")
        if _is_known(absmax) and not absmax.all():
            message = f"The input of {name} is all zero on the example, so its range starts at 1."
            warnings.warn(message, stacklevel=3)
    return {name: scalars for name, (_, scalars) in zip(layers, found, strict=True)}


def _at(quantizer: LSQ, edge: bool) -> LSQ:
    bits = quantizer.edge_bits if edge else None
    return dataclasses.replace(quantizer, bits=bits or quantizer.bits)


def _is_known(array: jax.Array) -> bool:
    """False under `eval_shape`, with which users build the target for a restore."""
    return not isinstance(array, jax.core.Tracer)


def check_finite(absmax: jax.Array, what: str) -> None:
    if _is_known(absmax) and not np.isfinite(hosts.whole(absmax)).all():
        raise ValueError(f"{what} holds a NaN or an infinity.")


def absmax_of(x: jax.Array, **options: Any) -> jax.Array:
    # A reduction may skip NaN, so it is turned into an infinity first.
    return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(**options).astype(jnp.float32)
