"""A float or quantized language model on disk, read one block at a time."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcomp.graph import paths
from jaxcomp.llm.io import compressed_tensors, safetensors
from jaxcomp.llm.io.compressed_tensors import Shapes
from jaxcomp.llm.io.hub import Source
from jaxcomp.llm.io.safetensors import Tensor
from jaxcomp.llm.models import spec
from jaxcomp.llm.models.dense import Flat, Leaf, Params
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.spelling import option

_FLOATS = jnp.float32, jnp.bfloat16, jnp.float16


def nest(flat: Flat) -> Params:
    """Nests tensors by the pieces of their dotted names."""
    tree: Params = {}  # Flax has this, but takes most of a second to import.
    for name, leaf in flat.items():
        *parents, last = name.split(".")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = leaf
    return tree


class Checkpoint:
    """Opening one reads its config. Its weights are fetched and checked when first needed.

    Attributes:
      config: its `Spec`. `raw_config` is the content of its config.json.
      scheme: how it is quantized, or None.
      unused: the stored tensors that are no part of the model, known once `tensors` is.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = Source(model, revision=revision)
        self.raw_config = self.source.json("config.json")
        self.config = spec.parse(self.raw_config)
        self.unused: list[str] = []

    @functools.cached_property
    def scheme(self) -> Format | None:
        settings = self.raw_config.get("quantization_config")
        return compressed_tensors.from_config(settings) if settings else None

    @functools.cached_property
    def _stored(self) -> dict[str, Tensor]:
        if any(self.source.folder.glob("adapter_model.*")):
            raise ValueError(
                f"{self.source.name} holds an adapter beside its weights. Merge the two with "
                "PEFT's merge_and_unload or, for the base model, move adapter_model.* away."
            )
        names = self.config.names
        return {
            name if name.startswith((names.root, f"{names.head}.")) else names.root + name: tensor
            for name, tensor in safetensors.locate(self.source).items()
            if not name.endswith(names.derived)
        }

    @property
    def shards(self) -> list[Path]:
        return sorted({tensor.path for tensor in self._stored.values()})

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        scheme = self.scheme  # An unsupported one is refused before the download.
        found = dict(self._stored)
        if self.raw_config.get("auto_map"):
            family = self.raw_config["model_type"]
            LOG.warning("Reading %s as a plain %s, without its own code.", self.source.name, family)
        config = self.config
        if config.tied and config.head in found:  # Either name may stand for both.
            head = found[config.head]
            embedding = found.setdefault(config.embedding, head)
            if embedding is head or head.equals(embedding):
                del found[config.head]
        expected: Shapes = {**config.outer_shapes()}
        if config.head not in found and (config.tied or config.bare):
            del expected[config.head]
        for number, block in enumerate(config.blocks):
            expected |= {config.prefix(number) + name: s for name, s in block.shapes().items()}
        codes: dict[str, tuple[DTypeLike, ...]] = {}
        for name, shape in config.layers().items():
            if scheme is not None and f"{name}.weight_scale" in found:
                del expected[f"{name}.weight"]
                parts = compressed_tensors.shapes(scheme, *shape)
                codes |= {f"{name}.{part}": _dtypes(part, scheme) for part in parts}
                expected |= {f"{name}.{part}": size for part, size in parts.items()}
        self.unused = self._unused(found, expected)
        used = {name: found[name] for name in found.keys() - self.unused}
        _compare(self.source.name, used, expected, codes)
        if self.unused:
            LOG.warning("%s no part of this model, and so left out.", _some(self.unused))
        return used

    def _unused(self, found: Mapping[str, Tensor], expected: Shapes) -> list[str]:
        """A tensor is kept, and so refused, if the model may well have been trained with it."""
        layers = {name.rpartition(".")[0] for name in expected}
        blocks = tuple(map(self.config.prefix, range(self.config.depth)))
        own_code = bool(self.raw_config.get("auto_map"))
        return sorted(
            name
            for name in found
            if name.rpartition(".")[0] not in layers and not (own_code and name.startswith(blocks))
        )

    @property
    def predicts(self) -> bool:
        """Whether it has a head. A model that was saved for its embeddings may not."""
        return self.config.tied or self.config.head in self.tensors

    @property
    def dtype(self) -> np.dtype:
        return self.tensors[self.config.embedding].dtype

    def read_ends(self) -> dict[str, np.ndarray]:
        """Returns the embedding, the last norm and, unless it is the embedding, the head."""
        names = filter(self.tensors.get, self.config.outer_shapes())
        return {name: self.tensors[name].read() for name in names}

    def ends(self) -> Params:
        """The same on the device, as the decoder's parameters."""
        if not self.predicts:
            raise ValueError(
                f"{self.source.name} has no {self.config.head}, so it predicts no tokens. It can "
                f"only be quantized, with {option('calibration', 'FILE')}."
            )
        return self._as_params(self.read_ends())

    def head(self, dtype: np.dtype) -> Params:
        """Returns what turns the last block's output into logits."""
        config, tensors = self.config, self.tensors
        norm = config.outer_shapes().keys() - {config.embedding, config.head}
        head = tensors.get(config.head, tensors[config.embedding]).read().astype(dtype, copy=False)
        return self._as_params({name: tensors[name].read() for name in norm} | {config.head: head})

    def _as_params(self, stored: Flat) -> Params:
        return jax.device_put(nest({self.config.parameter_name(n): t for n, t in stored.items()}))

    def block(self, number: int) -> Params:
        """Returns a block's parameters on the device. Quantized weights stay packed."""
        block, start, scheme = self.config.blocks[number], self.config.prefix(number), self.scheme

        def read(name: str) -> np.ndarray:
            return self.tensors[start + name].read()

        flat: dict[str, Leaf] = {}
        for name, shape in block.layers().items():
            if scheme is not None and f"{start}{name}.weight_scale" in self.tensors:
                parts = {p: read(f"{name}.{p}") for p in compressed_tensors.shapes(scheme, *shape)}
                weight = compressed_tensors.from_tensors(scheme, parts, shape, self.dtype)
                flat[f"{name}.weight"] = weight
        flat |= {name: read(name) for name in block.shapes() if name not in flat}
        return jax.device_put(nest(flat))

    def lazy_params(self) -> Params:
        """The decoder's parameters, whose "layers" are an iterator that reads each in its turn."""
        return self.ends() | {"layers": map(self.block, range(self.config.depth))}

    def params(self) -> Params:
        return self.ends() | {"layers": [self.block(i) for i in range(self.config.depth)]}


def _dtypes(part: str, scheme: Format) -> tuple[DTypeLike, ...]:
    if part.endswith("scale"):
        return _FLOATS
    if part == "weight":
        return (jnp.float8_e4m3fn if scheme.grid.floating else jnp.int8,)
    return (jnp.int32, jnp.int64) if part == "weight_shape" else (jnp.int32,)


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} other tensors are" if len(names) > 1 else " is")


def _compare(
    model: str,
    found: Mapping[str, Tensor],
    expected: Shapes,
    dtypes: Mapping[str, tuple[DTypeLike, ...]],
) -> None:
    problem = f"The weights of {model} do not fit its config.json:"
    if missing := expected.keys() - found:
        raise ValueError(f"{problem} {_some(missing)} missing.")
    if extra := found.keys() - expected:
        raise ValueError(
            f"{problem} {_some(extra)} not expected, and would change what a layer computes. "
            "Correct the config, or remove them."
        )
    for name, shape in expected.items():
        actual = found[name]
        sizes = zip(shape, actual.shape, strict=False)
        if len(shape) != len(actual.shape) or any(a not in (None, b) for a, b in sizes):
            raise ValueError(f"{problem} {name} has the shape {actual.shape}, not {shape}.")
        if actual.dtype not in dtypes.get(name, _FLOATS):
            raise ValueError(f"{problem} {name} is {actual.dtype}.")


def cast(params: Params, dtype: DTypeLike) -> Params:
    """Changes the dtype of float weights, and the one that packed weights expand to."""

    def one(leaf: Leaf) -> Leaf:
        if isinstance(leaf, QuantizedArray):
            return dataclasses.replace(leaf, dtype=np.dtype(dtype))
        return leaf.astype(dtype)

    return paths.replace(params, {name: one(leaf) for name, leaf in paths.flatten(params).items()})
