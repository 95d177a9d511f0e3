"""The stored format: a versioned JSON manifest, and the arrays that it describes."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.checkpoint import fingerprint, tree_json
from jaxcomp.graph import paths
from jaxcomp.graph.analysis import Masks
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply

VERSION = 2


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything but the arrays' contents. The fields are the keys of the JSON object."""

    params: list[Any]  # the tree's skeleton
    custom_nodes: list[str]
    arrays: dict[str, list[int]]  # the joined ones, by dtype: the length and the CRC-32
    quantized: bool
    state: list[str]
    unsigned: list[str]
    unquantized: dict[str, str]
    kept: list[list[Any]]  # the leaf, the axis, its original size, and its mask in base 64
    identity: dict[str, Any] | None
    by_step: list[list[Any]] = dataclasses.field(default_factory=list)  # as `kept`
    modes: dict[str, dict[str, bool]] = dataclasses.field(default_factory=dict)  # by NNX submodule

    def to_metadata(self) -> dict[str, Any]:
        text = json.dumps(dataclasses.asdict(self), separators=(",", ":"))
        return {"jaxcomp_version": VERSION, "crc32": zlib.crc32(text.encode()), "manifest": text}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "Manifest":
        if zlib.crc32(metadata["manifest"].encode()) != metadata["crc32"]:
            raise ValueError("its settings fail their checksum")
        return cls(**json.loads(metadata["manifest"]))

    def joined(self) -> dict[str, jax.ShapeDtypeStruct]:
        sizes = {name: size for name, (size, _) in self.arrays.items()}
        return {name: jax.ShapeDtypeStruct((n,), jnp.dtype(name)) for name, n in sizes.items()}

    def check(self, arrays: Mapping[str, np.ndarray]) -> None:
        if _fingerprints(arrays) != self.arrays:
            raise ValueError("its arrays fail their checksum")


def _fingerprints(arrays: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
    return {name: [len(a), zlib.crc32(a.view(np.uint8).data)] for name, a in arrays.items()}


def _encode_masks(masks: Masks) -> list[list[Any]]:
    return [
        [name, axis, len(mask), base64.b64encode(np.packbits(mask).data).decode()]
        for name, axes in masks.items()
        for axis, mask in axes.items()
    ]


def _decode_masks(rows: list[list[Any]]) -> Masks:
    masks: dict[str, dict[int, np.ndarray]] = {}
    for name, axis, size, mask in rows:
        bits = np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8), count=size)
        masks.setdefault(name, {})[axis] = bits.astype(bool)
    return masks


def encode(model: Compressed, params: PyTree) -> tuple[Manifest, dict[str, Any]]:
    """Returns a model's manifest, and the arrays to store beside it."""
    encoder = tree_json.Encoder()
    tree = encoder.encode(model.join(*model.split(params)))
    joined = encoder.joined()
    if not joined and not encoder.apart:
        raise ValueError("params holds no arrays to save.")
    manifest = Manifest(
        params=tree,
        custom_nodes=sorted(encoder.custom),
        arrays=_fingerprints(joined),
        quantized=model.quantized,
        state=sorted(model.state),
        unsigned=sorted(model.unsigned),
        unquantized=dict(model.unquantized),
        kept=_encode_masks(model.kept),
        identity=fingerprint.record(model, params),
        by_step=_encode_masks(model.by_step),
    )
    return manifest, joined | encoder.apart


def decode(manifest: Manifest, original: Apply, like: PyTree) -> tuple[Compressed, PyTree]:
    """Returns the model, and its params with a `Slot` for each array."""
    model = Compressed(
        original,
        example=fingerprint.example(manifest.identity),
        state=frozenset(manifest.state),
        quantized=manifest.quantized,
        unsigned=frozenset(manifest.unsigned),
        unquantized=manifest.unquantized,
        kept=_decode_masks(manifest.kept),
        by_step=_decode_masks(manifest.by_step),
    )
    weights, quantizers = model.split(tree_json.decode(manifest.params))
    if like is not None:
        leaves = paths.flatten(weights)
        _check_leaves(model, leaves, paths.flatten(like))
        weights = paths.replace(like, leaves)
    elif manifest.custom_nodes:
        raise ValueError(
            f"The saved params hold {manifest.custom_nodes}, which only your code can rebuild. "
            "Pass the uncompressed model's params, real or abstract, as like=."
        )
    return model, model.join(weights, quantizers)


def _check_leaves(model: Compressed, saved: Mapping[str, Any], like: Mapping[str, Any]) -> None:
    problem = "The checkpoint is for another model:"
    if missing := sorted(like.keys() - saved.keys()):
        raise ValueError(f"{problem} it lacks {missing}.")
    if extra := sorted(saved.keys() - like.keys()):
        raise ValueError(f"{problem} it also has {extra}.")
    for name, leaf in saved.items():
        if isinstance(leaf, tree_json.Slot) and leaf.key:
            leaf = dataclasses.replace(leaf, shape=leaf.shape[:-1])
        shape, expected = (
            getattr(x, "shape", ()) for x in (model.full_size(name, leaf), like[name])
        )
        if shape != expected:
            raise ValueError(f"{problem} its {name} had the shape {shape}, not {expected}.")
