"""A LoRA adapter as PEFT saves it, which is merged into each weight as that is read."""

import collections
import math
import re
from collections.abc import Callable, Mapping

import numpy as np

from jaxcomp.llm.io import safetensors
from jaxcomp.llm.io.derived import Derived, Lazy, rows_of
from jaxcomp.llm.io.hub import ADAPTER, Source

WEIGHTS = "adapter_model.safetensors"
# The settings that are honoured, or that matter only to training. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("use_dora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_dropout", "init_lora_weights", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
# The others change the base model's weights too, in a way that the adapter does not record.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")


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

    def merged(self, tensors: Mapping[str, Lazy], rename: Callable[[str], str]) -> dict[str, Lazy]:
        """Returns the base model's tensors with the adapter in them. `rename` gives their names."""
        result, factors = dict(tensors), collections.defaultdict[str, dict[str, Lazy]](dict)

        def target(name: str) -> str:
            if (known := rename(name)) not in tensors:
                raise ValueError(f"{self._source.name} changes {name}, which its base model lacks.")
            return known

        for key, tensor in self.stored().items():
            name = key.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            else:  # It was trained whole.
                name = target(re.sub(r"\.(base_layer|modules_to_save)\.", ".", name))
                result[name] = _cast(tensor, tensors[name].dtype)
        for module, parts in factors.items():
            name = target(f"{module}.weight")
            result[name] = self._added(module, result[name], parts)
        return result

    def _added(self, module: str, weight: Lazy, parts: Mapping[str, Lazy]) -> Derived:
        """The weight plus a multiple of B A, or of its transpose for an embedding."""
        is_table = "embedding_A" in parts
        a, b = (parts.get("embedding_" * is_table + name) for name in "AB")
        shape = weight.shape[::-1] if is_table else weight.shape
        if a is None or b is None or (*b.shape, *a.shape[1:]) != (shape[0], a.shape[0], shape[-1]):
            raise ValueError(
                f"The factors of {module} in {self._source.name} do not fit its weight."
            )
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
        own = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        if not isinstance(alpha := next(own, self.settings.get("lora_alpha", 8)), int | float):
            raise ValueError(f"{ADAPTER} must give lora_alpha as a number, not {alpha!r}.")
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def _cast(tensor: Lazy, dtype: np.dtype) -> Derived:
    nbytes = math.prod(tensor.shape) * dtype.itemsize
    return Derived(tensor.shape, dtype, nbytes, lambda rows: rows_of(tensor, rows))
