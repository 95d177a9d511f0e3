"""A LoRA adapter as PEFT saves it, which is merged into each weight as that is read."""

import collections
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from jaxcomp.llm.io import expert_layouts, safetensors
from jaxcomp.llm.io.derived import Derived, Lazy, by_member, member_of, rows_of
from jaxcomp.llm.io.hub import ADAPTER, Source
from jaxcomp.llm.models.experts import Experts

WEIGHTS = "adapter_model.safetensors"
# The settings that are honoured, or that matter only to training. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("use_dora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_dropout", "init_lora_weights", "eva_config"),
    *("target_parameters", "megatron_core", "qalora_group_size", "runtime_config"),
}
# The others change the base model's weights too, in a way that the adapter does not record.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
# PEFT wraps this module once for each of its fused tensors.
_ALL_EXPERTS = re.compile(r"(.+\.experts)(\.base_layer)*")


class Adapter:
    """Opening one reads its config, and that of its `base` model."""

    def __init__(self, source: Source) -> None:
        self._source, self.settings = source, source.json(ADAPTER)
        where, settings = f"{source.folder / ADAPTER}", self.settings
        if settings.get("peft_type") != "LORA":
            raise ValueError(
                f"{where} has the peft_type {settings.get('peft_type')!r}, not 'LORA'."
            )
        refused = {key for key, value in settings.items() if value} - _UNDERSTOOD
        if settings.get(key := "init_lora_weights", True) not in _PLAIN_STARTS:
            refused.add(key)
        if refused:
            raise ValueError(
                f"{where} sets {min(refused)}, which is not supported. Merge the adapter with "
                "PEFT's merge_and_unload."
            )
        if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
            raise ValueError(f"{where} must name its model in base_model_name_or_path.")
        try:
            self.base = Source(name, settings.get("revision"))
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error} It is the base model that {where} names.") from None

    def stored(self) -> dict[str, safetensors.Tensor]:
        self._source.fetch([WEIGHTS])
        if not (path := self._source.folder / WEIGHTS).is_file():
            raise self._source.failure or FileNotFoundError(
                f"{self._source.name} has no {WEIGHTS}. jaxcomp does not load pickles."
            )
        return safetensors.header(path)

    def _named(self) -> dict[str, Lazy]:
        return {key.removeprefix("base_model.model."): x for key, x in self.stored().items()}

    def _factors(self) -> dict[str, dict[str, Lazy]]:
        """Each module's, by such names as "A"."""
        factors = collections.defaultdict[str, dict[str, Lazy]](dict)
        for name, tensor in self._named().items():
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
        return factors

    def _lacking(self, name: str) -> ValueError:
        return ValueError(f"{self._source.name} changes {name}, which its base model lacks.")

    def _misfit(self, module: str) -> ValueError:
        return ValueError(f"The factors of {module} in {self._source.name} do not fit its weight.")

    def merged(self, tensors: Mapping[str, Lazy], rename: Callable[[str], str]) -> dict[str, Lazy]:
        """Returns the base model's tensors with the adapter in them. `rename` gives their names."""
        result = dict(tensors)

        def target(name: str) -> str:
            if (known := rename(name)) not in tensors:
                raise self._lacking(name)
            return known

        for name, tensor in self._named().items():
            if not _FACTOR.fullmatch(name):  # It was trained whole.
                name = target(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name))
                result[name] = _cast(tensor, tensors[name].dtype)
        for module, parts in self._factors().items():
            if not _ALL_EXPERTS.fullmatch(module):
                name = target(f"{module}.weight")
                result[name] = self._added(module, result[name], parts)
        return result

    def merged_into_stacks(
        self,
        tensors: Mapping[str, Lazy],
        rename: Callable[[str], str],
        blocks: Mapping[str, Experts],
    ) -> dict[str, Lazy]:
        """Adds what `merged` leaves: the factors of fused experts, given those of each prefix."""
        result = dict(tensors)
        for wrapper, parts in self._factors().items():
            if match := _ALL_EXPERTS.fullmatch(wrapper):
                prefix = next(filter(rename(f"{match[1]}.").startswith, blocks), None)
                if prefix is None:
                    raise self._lacking(match[1])
                for layer, change in self._changes(match[1], blocks[prefix], parts).items():
                    if (name := f"{prefix}{layer}.weight") in result:
                        result[name] = _sum(result[name], change)
        return result

    def _changes(self, module: str, experts: Experts, parts: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """By stacked layer. A is [experts * rank, inputs], and B is [outputs, rank * experts]."""
        mlp, (count, hidden, width) = experts.routed, experts.routed.down.shape
        names = {(2 * width, hidden): "gate_up_proj", (hidden, width): "down_proj"}
        if parts.keys() != {"A", "B"}:
            raise self._misfit(module)
        a, b = parts["A"], parts["B"]
        shape, rank = (b.shape[0], a.shape[-1]), a.shape[0] // count
        if shape not in names or not a.shape[0] == b.shape[-1] == rank * count:
            raise self._misfit(module)
        scale = self._scale(f"{module}.{names[shape]}", rank)

        def member(index: int) -> np.ndarray:
            right = rows_of(a, range(index * rank, (index + 1) * rank)).astype(np.float32)
            return scale * (b.read()[:, index::count].astype(np.float32) @ right)

        change = by_member((count, *shape), np.dtype(np.float32), 0, member)
        if names[shape] == "down_proj":
            return {mlp.down.name: change}
        layout = experts.fused[0]._replace(transposed=False)
        halves = enumerate((mlp.gate, mlp.up))
        return {layer.name: expert_layouts.part(layout, change, half) for half, layer in halves}

    def _added(self, module: str, weight: Lazy, parts: Mapping[str, Lazy]) -> Derived:
        """The weight plus a multiple of B A, or of its transpose for an embedding."""
        is_table = "embedding_A" in parts
        a, b = (parts.get("embedding_" * is_table + name) for name in "AB")
        shape = weight.shape[::-1] if is_table else weight.shape
        if a is None or b is None or (*b.shape, *a.shape[1:]) != (shape[0], a.shape[0], shape[-1]):
            raise self._misfit(module)
        lengths = parts.get("magnitude_vector")
        if is_table and lengths is not None:
            raise ValueError(f"use_dora is not supported on the embedding {module}.")
        scale = self._scale(module, a.shape[0])

        def make(rows: range) -> np.ndarray:
            left, right = (x.read().astype(np.float32) for x in (b, a))
            left, right = (right.T, left.T) if is_table else (left, right)
            merged = rows_of(weight, rows) + scale * (left[rows.start : rows.stop] @ right)
            if lengths is not None:  # DoRA (arXiv 2402.09353) learns the length of each row.
                merged *= (rows_of(lengths, rows) / np.linalg.norm(merged, axis=1))[:, None]
            return merged

        return Derived(weight.shape, weight.dtype, weight.nbytes, make)

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        names = module, f"{module}.weight"  # A router is adapted as a parameter.
        own = (
            x for key, x in patterns.items() for n in names if re.fullmatch(rf"(.*\.)?({key})", n)
        )
        if not isinstance(alpha := next(own, self.settings.get("lora_alpha", 8)), int | float):
            raise ValueError(f"{ADAPTER} must give lora_alpha as a number, not {alpha!r}.")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def _sum(stack: Lazy, change: Lazy) -> Derived:
    def member(index: int) -> np.ndarray:
        return member_of(stack, index) + member_of(change, index)

    return by_member(stack.shape, stack.dtype, stack.nbytes, member)


def _cast(tensor: Lazy, dtype: np.dtype) -> Derived:
    nbytes = math.prod(tensor.shape) * dtype.itemsize
    return Derived(tensor.shape, dtype, nbytes, lambda rows: rows_of(tensor, rows))
