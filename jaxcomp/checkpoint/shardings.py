"""Gives each array of a saved model a sharding, from those of the uncompressed model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, Sharding

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.quant_tree import has_quantizers
from jaxcomp.numerics.quantized_array import QuantizedArray


def shardings_of(model: Compressed, params: PyTree, shardings: PyTree) -> PyTree:
    """Returns a tree like `params` with a sharding for each array. See `load` for `shardings`."""
    if not all(isinstance(each, Sharding) for each in jax.tree.leaves(shardings) or [None]):
        raise TypeError("shardings= takes a jax.sharding.Sharding, or a tree of them.")
    weights, quantizers = model.split(params)
    if model.quantized and not has_quantizers(shardings):
        everywhere = _respecified(jax.tree.leaves(shardings)[0], ())
        shardings = model.join(shardings, jax.tree.map(lambda _: everywhere, quantizers))
    leaves = paths.flatten(params := model.join(weights, quantizers))
    given = paths.by_prefix(paths.flatten(shardings), params, "shardings=")
    return paths.replace(params, {name: _of(leaf, given[name]) for name, leaf in leaves.items()})


def _of(leaf: Any, given: Any) -> Any:
    if isinstance(given, QuantizedArray):
        return jax.tree.map(_of, leaf, given)
    spec = tuple(getattr(given, "spec", ()))
    if not isinstance(leaf, QuantizedArray):
        return _fitted(given, spec, getattr(leaf, "shape", ()))
    on = dict(enumerate(spec))
    along = [on[axis] for axis in on if axis not in leaf.rows and on[axis]]
    spec = (*map(on.get, leaf.rows), *along[:1])
    return dataclasses.replace(
        jax.tree.map(lambda part: _fitted(given, spec, part.shape), leaf),
        _inputs=jax.tree.map(lambda _: _respecified(given, ()), leaf.input_rounding),
    )


def _fitted(given: Sharding, spec: Sequence[Any], shape: Sequence[int]) -> Sharding:
    """Replicates the axes that their devices do not divide, which JAX could not hold otherwise."""
    if not isinstance(given, NamedSharding):
        return given
    counts = (math.prod(given.mesh.shape[name] for name in jax.tree.leaves(on)) for on in spec)
    kept = [None if n % count else on for on, count, n in zip(spec, counts, shape, strict=False)]
    return _respecified(given, kept)


def _respecified(given: Sharding, spec: Sequence[Any]) -> Sharding:
    return given.update(spec=jax.P(*spec)) if isinstance(given, NamedSharding) else given
