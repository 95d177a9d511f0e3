"""A float or quantized language model on disk, read one block at a time."""

import copy
import dataclasses
import functools
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcomp.graph import paths
from jaxcomp.llm.io import compressed_tensors, derived, expansion, expert_layouts, safetensors
from jaxcomp.llm.io.compressed_tensors import CACHE_SCHEME, Targets
from jaxcomp.llm.io.derived import Derived, Lazy
from jaxcomp.llm.io.hub import TOKENIZER, Source
from jaxcomp.llm.io.lora import Adapter
from jaxcomp.llm.io.packed_layouts import FLOATS, Layout, Part
from jaxcomp.llm.io.safetensors import Tensor
from jaxcomp.llm.models import resizing, spec
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Flat, Leaf, Params
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.spelling import option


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
      source: the folder that was named.
      base: the one with the config and weights. It is another only if `source` is an adapter.
      config: its `Spec`. `raw_config` is the content of its config.json.
      copied: by their stored names, the tensors that the text model never reads. It is known once
        `tensors` is.
      surplus: the bytes that `tensors` take beyond what they would in `dtype`. Likewise.
    """

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = Source(model, revision=revision)
        self.adapter = Adapter(self.source) if self.source.is_adapter else None
        self.base = self.source if self.adapter is None else self.adapter.base
        self.raw_config = self.base.json("config.json")
        self.config = spec.parse(self.raw_config)
        self.copied: dict[str, Lazy] = {}
        self.surplus = 0
        key = "quantization_config"
        self._settings: Any = self.raw_config.get(key) or spec.text_config(self.raw_config).get(key)
        if isinstance(self._settings, dict) and self._settings.get(CACHE_SCHEME):
            self.config = self.config.with_cache_scales()
        self._layouts: dict[str, Layout] = {}

    def resized(self, sizes: resizing.Sizes, blocks: Sequence[int] | None = None) -> Self:
        """The same source with a smaller model's config, to plan or write that.

        To be written, it needs `tensors` to be known already. It reads no blocks.
        """
        small = copy.copy(self)
        small.raw_config = resizing.resized(self.raw_config, sizes, blocks)
        small.config = spec.parse(small.raw_config)
        if self.config.has_cache_scales:
            small.config = small.config.with_cache_scales()
        return small

    @property
    def tokenizer_source(self) -> Source:
        """An adapter brings its own tokenizer if training changed that."""
        return self.source if self.source.essentials(TOKENIZER) else self.base

    @property
    def _expand(self) -> expansion.Expand | None:
        method = self._settings.get("quant_method") if isinstance(self._settings, dict) else None
        return expansion.METHODS.get(str(method))

    @property
    def is_packed(self) -> bool:
        """Whether it is quantized, other than in a format that is expanded as it is read."""
        return bool(self._settings) and self._expand is None

    @functools.cached_property
    def _targets(self) -> Targets | None:
        if self.is_packed and self.adapter is not None:
            raise ValueError(f"{self.base.name} is quantized, so no adapter can be merged into it.")
        return compressed_tensors.from_config(self._settings) if self.is_packed else None

    @property
    def formats(self) -> dict[str, Format]:
        """That of each layer that stays packed. A packed embedding or head is read as float."""
        layouts = self._layouts if self.tensors else {}  # They are found with the tensors.
        return {name: layout.scheme for name, layout in layouts.items()}

    @functools.cached_property
    def _stored(self) -> dict[str, Tensor]:
        if any(self.base.folder.glob("adapter_model.*")):
            raise ValueError(
                f"{self.base.name} holds an adapter beside its weights. Move adapter_* to a folder "
                "of its own. Then name that to merge the two, or this one for the base model."
            )
        derived = self.config.names.derived
        return {n: t for n, t in safetensors.locate(self.base).items() if not n.endswith(derived)}

    @property
    def shards(self) -> list[Path]:
        stored = [*self._stored.values(), *(self.adapter.stored().values() if self.adapter else ())]
        return sorted({tensor.path for tensor in stored})

    @property
    def offsets(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Where each stored tensor lies in its shard, and its shape."""
        return {name: (tensor.offset, tensor.shape) for name, tensor in self._stored.items()}

    @property
    def nbytes(self) -> int:
        """The stored size of its tensors."""
        return sum(tensor.nbytes for tensor in (*self.tensors.values(), *self.copied.values()))

    def _usual_name(self, name: str) -> str:
        names = self.config.names
        for pattern, replacement in names.aliases:
            name = re.sub(pattern, replacement, name)
        return name if name.startswith((names.root, f"{names.head}.")) else names.root + name

    @functools.cached_property
    def tensors(self) -> dict[str, Lazy]:
        """Those of the text model, by their usual names, with each layer's experts as a stack."""
        targets, config = (
            self._targets,
            self.config,
        )  # Unknown formats are refused before a download.
        stored: Mapping[str, Lazy] = self._stored
        if self.raw_config.get("auto_map"):
            family = self.raw_config["model_type"]
            LOG.warning("Reading %s as a plain %s, without its own code.", self.base.name, family)
        if self._expand is not None:
            tables = (t for n, t in stored.items() if self._usual_name(n) == config.embedding)
            dtype = next((table.dtype for table in tables), np.dtype(jnp.bfloat16))
            stored = self._expand(self._settings, stored, dtype)
        stored_names = {self._usual_name(name): name for name in stored}
        found = {usual: stored[name] for usual, name in stored_names.items()}
        if targets is not None:
            self._layouts = self._matched(targets, stored_names)
            self._expand_tables(found)
        found = self._merged(found)
        mixtures = {config.prefix(n): b.experts for n, b in enumerate(config.blocks) if b.experts}
        try:
            found = expert_layouts.gathered(found, mixtures)
        except ValueError as error:
            raise ValueError(f"{_misfit(self.base.name)} {error}") from None
        if self.adapter is not None:
            found = self.adapter.merged_into_stacks(found, self._usual_name, mixtures)
        shapes = config.outer_shapes()
        if config.head not in found and (config.tied or config.bare):
            del shapes[config.head]
        for number, block in enumerate(config.blocks):
            shapes |= {config.prefix(number) + name: s for name, s in block.shapes().items()}
        expected = {name: Part(shape) for name, shape in shapes.items()}
        for name, layout in self._layouts.items():
            expected |= self._parts(name, layout, expected.pop(f"{name}.weight").shape)
        self.copied = {
            stored_names[name]: found.pop(name) for name in self._unread(found, expected)
        }
        _compare(self.base.name, found, expected)
        usual = found[config.embedding].dtype.itemsize
        sizes = ((x.dtype.itemsize - usual) * math.prod(x.shape) for x in found.values())
        self.surplus = sum(size for size in sizes if size > 0)
        return found

    def _matched(self, targets: Targets, stored_names: Mapping[str, str]) -> dict[str, Layout]:
        """The layout of each layer that has scales. A stack has that of its first expert."""
        config, names, layouts = self.config, self.config.names, {}
        stacks = {name for name, layer in config.layers().items() if layer.experts}
        for layer in (*config.layers(), names.embedding, names.head):
            usual = expert_layouts.of_expert(layer, 0) if layer in stacks else layer
            keys = (f"{each}.weight_scale" for each in (usual, layer))
            if (stored := next(filter(None, map(stored_names.get, keys)), None)) is None:
                continue
            known = [stored.removesuffix(".weight_scale"), *config.module_names(usual)]
            layout = targets.find(known, "Embedding" if layer == names.embedding else "Linear")
            if layout is None:
                raise ValueError(f"{_misfit(self.base.name)} no config group targets {known[0]}.")
            layouts[layer] = layout
        return layouts

    def _parts(self, layer: str, layout: Layout, shape: tuple[int, ...]) -> dict[str, Part]:
        if cause := compressed_tensors.obstacle(layout.scheme, shape[-1]):
            raise ValueError(f"{_misfit(self.base.name)} in {layer}, {cause}.")
        return {f"{layer}.{name}": part for name, part in layout.parts(shape).items()}

    def _expand_tables(self, found: dict[str, Lazy]) -> None:
        """Replaces the tensors of a packed embedding or head by one that is read as float."""
        config = self.config
        shape = config.vocabulary, config.hidden
        for name in (config.names.embedding, config.names.head):
            if (layout := self._layouts.pop(name, None)) is None:
                continue
            if layout.scheme.inputs is not None:
                raise ValueError(f"{self.base.name} rounds the input of {name}, which is not read.")
            own = {n: found.pop(n) for n in [*found] if n.startswith(f"{name}.weight")}
            _compare(self.base.name, own, self._parts(name, layout, shape))
            floats = (x.dtype for x in (own[f"{name}.weight_scale"], *found.values()))
            dtype = next(filter(FLOATS.__contains__, floats), np.dtype(jnp.bfloat16))
            found[f"{name}.weight"] = _expanded(layout, name, own, shape, dtype)

    def _merged(self, found: dict[str, Lazy]) -> dict[str, Lazy]:
        """Merges an adapter in. A tied head is kept only if it then differs from the embedding."""
        config = self.config
        names = config.embedding, config.head
        if config.tied and (either := next(filter(None, map(found.get, names)), None)):
            found = dict.fromkeys(names, either) | found
        if self.adapter is not None:
            found = self.adapter.merged(found, self._usual_name)
        if config.tied and config.head in found:
            embedding, head = (found[name] for name in names)
            if embedding is head or derived.equal(embedding, head):
                del found[config.head]
        return found

    def _unread(self, found: Mapping[str, Lazy], expected: Collection[str]) -> list[str]:
        """A tensor is not among them, and so refused, if the model may well depend on it."""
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
        """Returns the tensors outside the blocks. A head that is the embedding is left out."""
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

    def ends_on_host(self) -> Params:
        return nest({self.config.parameter_name(n): x for n, x in self.read_ends().items()})

    def head(self, dtype: np.dtype) -> Params:
        """Returns what turns the last block's output into logits."""
        config, tensors = self.config, self.tensors
        norm = map(config.stored_name, config.norm.shapes())
        head = tensors.get(config.head, tensors[config.embedding]).read().astype(dtype, copy=False)
        return self._as_params({name: tensors[name].read() for name in norm} | {config.head: head})

    def _as_params(self, stored: Flat) -> Params:
        return jax.device_put(nest({self.config.parameter_name(n): t for n, t in stored.items()}))

    def block(self, number: int) -> Params:
        """Returns a block's parameters on the device. Quantized weights stay packed."""
        return jax.device_put(self.block_on_host(number))

    def block_on_host(self, number: int) -> Params:
        block, start = self.config.blocks[number], self.config.prefix(number)
        return nest(read_block(block, start, self.tensors, self._layouts, self.dtype))

    def lazy_params(self) -> Params:
        """The decoder's parameters, whose "layers" are an iterator that reads each in its turn."""
        return self.ends() | {"layers": map(self.block, range(self.config.depth))}

    def params(self) -> Params:
        return self.ends() | {"layers": [self.block(i) for i in range(self.config.depth)]}


def read_block(
    block: Block,
    prefix: str,
    tensors: Mapping[str, Lazy],
    layouts: Mapping[str, Layout],
    dtype: np.dtype,
) -> dict[str, Leaf]:
    """The layers that have a layout stay packed, and expand to `dtype`."""
    packed = {
        f"{name}.weight": _packed(layout, prefix + name, tensors, layer.shape, dtype)
        for name, layer in block.layers().items()
        if (layout := layouts.get(prefix + name))
    }
    return {n: packed[n] if n in packed else tensors[prefix + n].read() for n in block.shapes()}


def _packed(
    layout: Layout, layer: str, tensors: Mapping[str, Lazy], shape: tuple[int, ...], dtype: np.dtype
) -> QuantizedArray:
    parts = {part: tensors[f"{layer}.{part}"].read() for part in layout.parts(shape)}
    return layout.read(parts, shape, dtype)


def _expanded(
    layout: Layout, layer: str, tensors: Mapping[str, Lazy], shape: tuple[int, ...], dtype: np.dtype
) -> Derived:
    def make(rows: range) -> np.ndarray:
        table = jax.jit(QuantizedArray.dequantize)(_packed(layout, layer, tensors, shape, dtype))
        return np.asarray(table)[rows.start : rows.stop]

    return Derived(shape, dtype, sum(tensor.nbytes for tensor in tensors.values()), make)


def _misfit(model: str) -> str:
    return f"The weights of {model} do not fit its config.json:"


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} other tensors are" if len(names) > 1 else " is")


def _compare(model: str, found: Mapping[str, Lazy], expected: Mapping[str, Part]) -> None:
    problem = _misfit(model)
    if missing := expected.keys() - found:
        raise ValueError(f"{problem} {_some(missing)} missing.")
    if extra := found.keys() - expected:
        raise ValueError(
            f"{problem} {_some(extra)} not expected, and would change what a layer computes. "
            "Correct the config, or remove them."
        )
    for name, (shape, dtypes) in expected.items():
        if (actual := found[name]).shape != shape:
            raise ValueError(f"{problem} {name} has the shape {actual.shape}, not {shape}.")
        if actual.dtype not in dtypes:
            raise ValueError(f"{problem} {name} is {actual.dtype}.")


def cast(params: Params, dtype: DTypeLike, but: tuple[str, ...] = ()) -> Params:
    """Changes the dtype of float weights, and the one that packed weights expand to.

    Those whose dotted names end in one of `but` stay as they are.
    """

    def one(leaf: Leaf) -> Leaf:
        if isinstance(leaf, QuantizedArray):
            return dataclasses.replace(leaf, dtype=np.dtype(dtype))
        return leaf.astype(dtype)

    leaves = paths.flatten(params).items()
    changed = {name: one(x) for name, x in leaves if not name.replace("/", ".").endswith(but)}
    return paths.replace(params, changed)
