"""Reads `params["quant"]`, the scalars of a model's quantizers."""

from collections.abc import Mapping

import jax

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics import learned_format

# By layer, then "w" for its weight or "x" for its input, then the scalar's name.
Quantizers = dict[str, dict[str, dict[str, jax.Array]]]


def has_quantizers(params: PyTree) -> bool:
    """Whether `params` has the form that `fake_quantize` returns."""
    return isinstance(params, Mapping) and set(params) == {"model", "quant"}


def read_quantizers(tree: PyTree) -> Quantizers:
    """Returns `params["quant"]` as plain dicts, whatever Flax has put it in."""
    quantizers: Quantizers = {}
    for name, leaf in paths.flatten(tree).items():
        layer, role, scalar = name.rsplit("/", 2)
        quantizers.setdefault(layer, {}).setdefault(role, {})[scalar] = leaf
    return quantizers


def in_role(quantizers: Quantizers, role: str) -> dict[str, dict[str, jax.Array]]:
    return {layer: roles[role] for layer, roles in quantizers.items() if role in roles}


def with_formats(quantizers: Quantizers) -> dict[str, dict[str, jax.Array]]:
    """The scalars of the weights that are trained in a serving format."""
    return {n: own for n, own in in_role(quantizers, "w").items() if learned_format.has_format(own)}
