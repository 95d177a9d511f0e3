"""Writes a model as StableHLO, which runs in JAX without its code."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint.signature import Signature
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.paths import PyTree

# A serialized program holds 2 GiB, of which its operations need some.
_MOST_EMBEDDED = (1 << 31) - (1 << 24)


def serialized(
    model: Compressed, params: PyTree, signature: Signature, embedded: bool
) -> tuple[bytearray, list[np.ndarray]]:
    """Returns the program, and the weights that are not inside it. `params` are on the host."""
    leaves, tree = jax.tree.flatten(params)
    passed = {} if embedded else {i: _raw(x) for i, x in enumerate(leaves) if _fills_bytes(x)}

    def function(*args: Any, weights: list[jax.Array] | None = None) -> Any:
        given = {
            i: x.view(jax.typeof(leaves[i]).dtype)
            for i, x in zip(passed, weights or [], strict=True)
        }
        own = jax.tree.unflatten(tree, [jnp.asarray(given.get(i, x)) for i, x in enumerate(leaves)])
        return signature.on(model, own)(*args)

    weights = list(passed.values())
    exporter = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
    exported = exporter(*signature.abstract, **({} if embedded else {"weights": weights}))
    return exported.serialize(), weights


def embeds(params: PyTree, asked: bool | None) -> bool:
    """Whether the weights become constants of the program."""
    size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(params))
    if size <= _MOST_EMBEDDED or asked is False:
        return asked is not False
    cause = f"A program holds 2 GiB, and these weights take {size / 2**30:.2f}."
    if asked:
        raise ValueError(f"{cause} Pass embed_weights=False.")
    warnings.warn(
        f"{cause} They follow it in the file, so call it as "
        "model.call(x, weights=list(np.lib.npyio.NpzFile(path).values())).",
        stacklevel=3,
    )
    return False


def _fills_bytes(leaf: Any) -> bool:
    """Whether a leaf is an array that NumPy and XLA lay out alike, unlike keys and int4."""
    return isinstance(leaf, np.ndarray) and jax.dtypes.itemsize_bits(leaf.dtype) >= 8


def _raw(array: np.ndarray) -> np.ndarray:
    """Shows a dtype that .npy files have no name for, such as bfloat16, as unsigned integers."""
    return array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
