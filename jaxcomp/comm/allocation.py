"""Bits for each layer, by dynamic programming (L-GreCo, arXiv 2210.17357)."""

import collections
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxcomp.comm import layout, levels
from jaxcomp.comm.layout import LayerType
from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics.allocation import cheapest
from pallas_kernels.bucket_codes import reference
from pallas_kernels.bucket_codes.op import BITS


def choose_bits(
    gradients: Iterable[PyTree],
    bits: int = 4,
    *,
    error: float = 1.0,
    layer_type: LayerType = None,
    min_size: int = 1024,
) -> PyTree:
    """Returns the bits that send the fewest bytes within a budget of variance.

    Call it once, outside `jit`, and pass the result as `bits=` to `compressed_mean`. A leaf
    whose samples are all zero, as some are at initialization, keeps `bits`.

    Args:
      gradients: a list or an iterator of sample gradients, each from one worker's batch.
      bits: the budget is the variance of this many bits in every layer, with fitted levels.
      error: multiplies that budget.
      layer_type: as for `compressed_mean`.
      min_size: as for `compressed_mean`. Smaller leaves get 32, for float.

    Examples:
      >>> bits = jaxcomp.choose_bits(sample_gradients, bits=4)
      >>> tx = optax.chain(jaxcomp.compressed_mean("data", bits=bits), optax.adam(1e-3))
    """
    if bits not in BITS or not 0 < error < np.inf:
        raise ValueError(f"bits must be 2 to 8 and error positive, not {bits!r} and {error!r}.")
    last, counts = _histograms(gradients, min_size)
    unseen = [name for name, each in counts.items() if not each.any()]
    counts = {name: each for name, each in counts.items() if each.any()}
    leaves, pooled = paths.flatten(last), collections.Counter[str]()
    for name, each in counts.items():
        pooled[layout.type_of(name, layer_type)] += each
    costs = {kind: [_costs(each, choice) for choice in BITS] for kind, each in pooled.items()}
    by_name: dict[str, Any] = dict.fromkeys(leaves, layout.FLOAT_BITS) | dict.fromkeys(unseen, bits)
    if counts:
        errors = np.array([costs[layout.type_of(k, layer_type)] @ v for k, v in counts.items()])
        sizes = np.outer([leaves[name].size for name in counts], BITS)
        default = BITS.index(bits)
        chosen = cheapest(sizes, errors, error * errors[:, default].sum())
        # Errors are rounded up, which can rule the plain choice out.
        if error >= 1 and (
            chosen is None or np.choose(chosen, sizes.T).sum() >= sizes[:, default].sum()
        ):
            chosen = [default] * len(counts)
        if chosen is None:
            least = errors[:, -1].sum() / errors[:, default].sum()
            raise ValueError(f"Even 8 bits miss error={error}. It must be above {least:.2g}.")
        by_name |= {name: BITS[column] for name, column in zip(counts, chosen, strict=True)}
    return paths.replace(last, by_name)


def _histograms(gradients: Iterable[PyTree], min_size: int) -> tuple[PyTree, dict[str, Any]]:
    """Returns one of the gradients, and the histogram of each large leaf over them all."""
    if hasattr(gradients, "keys") or hasattr(gradients, "shape"):
        raise TypeError("choose_bits takes a list of gradients. For one, pass [gradient].")
    last, counts = None, dict[str, Any]()
    for last in gradients:
        for name, leaf in paths.flatten(last).items():
            if leaf.size >= max(min_size, 1):
                counts[name] = counts.get(name, 0) + np.asarray(_histogram(leaf), np.float64)
                if not np.isfinite(counts[name]).all():
                    raise ValueError(f"A sample gradient of {name} holds a NaN or an infinity.")
    if last is None:
        raise ValueError("choose_bits needs at least one sample gradient.")
    return last, counts


@jax.jit
def _histogram(leaf: jax.Array) -> jax.Array:
    buckets = layout.buckets_of(leaf)
    norms = reference.magnitudes(buckets).max(1, keepdims=True)
    return levels.histogram(reference.shares(buckets, norms), norms**2)


def _costs(counts: Any, bits: int) -> np.ndarray:
    """The variance of a value at each point of the grid, under levels fitted to a histogram."""
    fitted = np.asarray(levels.fit((counts / counts.sum()).astype(np.float32), bits), np.float64)
    above, below = fitted[1:, None] - levels.GRID, levels.GRID - fitted[:-1, None]
    return np.maximum(above * below, 0).sum(0)
