"""A model as llama.cpp wants it: its architecture, its metadata, and its tensors in order."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxcomp.llm.io.gguf import hyperparameters, transforms
from jaxcomp.llm.io.gguf.families import FAMILIES, NAMES
from jaxcomp.llm.io.gguf.hyperparameters import Keys, Mismatch, Model, require
from jaxcomp.llm.io.gguf.transforms import Listed, Transform
from jaxcomp.llm.models import families, spec
from jaxcomp.llm.models.config import Json
from jaxcomp.llm.models.spec import Spec


class Source(NamedTuple):
    """One of our tensors.

    Attributes:
      name: as a checkpoint has it.
      shard: 0 outside the blocks, and otherwise one more than its block's number.
      is_matrix: whether it keeps its type. llama.cpp needs all others in float32.
    """

    name: str
    shape: tuple[int, ...]
    shard: int
    is_matrix: bool


class Entry(NamedTuple):
    """One of the file's tensors."""

    name: str
    source: Source
    transform: Transform

    @property
    def shape(self) -> tuple[int, ...]:
        return self.transform.shape or self.source.shape


def sources(model: Spec, has_head: bool) -> Iterator[Source]:
    for name, shape in model.outer_shapes().items():
        if has_head or name != model.head:
            yield Source(name, shape, 0, len(shape) > 1)
    for number, block in enumerate(model.blocks):
        matrices = {f"{layer}.weight" for layer in block.layers()}
        for name, shape in block.shapes().items():
            yield Source(model.prefix(number) + name, shape, number + 1, name in matrices)


class Layout:
    """Making one refuses a model that llama.cpp lacks, or would compute differently.

    Args:
      config: the content of a config.json.
      has_head: whether the head is a tensor of its own.

    Attributes:
      keys: the metadata that the graph is built from.
      constants: the tensors that come from the config alone.
      cautions: where the file does less than the model.
    """

    def __init__(self, config: Json, has_head: bool) -> None:
        self._spec, text = spec.parse(config), spec.text_config(config)
        if (kind := text["model_type"]) not in FAMILIES:
            raise ValueError(
                f"A {kind} cannot be written as GGUF. These can: {', '.join(FAMILIES)}."
            )
        self._family = FAMILIES[kind]
        self.architecture, self._names = self._family.architecture, {**NAMES, **self._family.names}
        model = Model(self._spec, families.configure(families.find(kind), text))
        try:
            found = self._describe(model, has_head)
        except Mismatch as error:
            raise ValueError(
                f"This {kind} cannot be written as GGUF, since it would not compute the same: "
                f"llama.cpp's {self.architecture} {error}."
            ) from None
        self.cautions = model.cautions
        if text is not config:
            self.cautions.append("The GGUF holds only the text model, without vision or audio.")
        self.constants = {name: x for name, x in found.items() if isinstance(x, np.ndarray)}
        self.keys = {
            f"{self.architecture}.{key}": x for key, x in found.items() if key not in self.constants
        }
        self.entries = [*self._entries(has_head)]

    def _describe(self, model: Model, has_head: bool) -> Keys:
        family, own = self._family, self._spec
        require(own.tied or not own.bare, "needs a head, which this base model was saved without")
        usual = "untied" if has_head else "tied"
        require(family.head in (None, usual), f"needs a head that is {family.head}")
        biased = [name for name, layer in own.layers().items() if layer.bias]
        require(family.biases or not biased, f"has no bias in {min(biased, default='')}")
        hyperparameters.require_activation(model, family.activation)
        found = hyperparameters.sizes(model)
        for part in family.parts:
            found |= part(model)
        return found

    def _entries(self, has_head: bool) -> Iterator[Entry]:
        own, interleaved = self._spec, self._family.interleaved
        listed = [transforms.of_norms(own.norm)]
        listed += [transforms.of_block(block, interleaved) for block in own.blocks]
        by_shard = [*map(_by_name, listed)]
        for source in sources(own, has_head):
            if number := source.shard:
                start, name = f"blk.{number - 1}.", source.name.removeprefix(own.prefix(number - 1))
            else:
                start, name = "", own.parameter_name(source.name)
            module, _, ending = name.rpartition(".")
            renamed = self._names.get(name) or f"{self._names[module]}.{ending}"
            for transform in by_shard[number].get(name, [Transform()]):
                yield Entry(start + (transform.name or renamed), source, transform)


def _by_name(listed: Listed) -> Mapping[str, list[Transform]]:
    found: dict[str, list[Transform]] = {}
    for name, transform in listed:
        found.setdefault(name, []).append(transform)
    return found


def widths(model: Spec) -> dict[str, int]:
    """See `Writer.widths`. RoPE's pairing moves only rows, so the family does not matter."""
    found = {}
    for number, block in enumerate(model.blocks):
        changed = dict(transforms.of_block(block, interleaved=False))
        for name, layer in block.layers().items():
            transform = changed.get(f"{name}.weight", Transform())
            found[model.prefix(number) + name] = transform.width(layer.inputs)
    return found
