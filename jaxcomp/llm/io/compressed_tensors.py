"""The `quantization_config` of compressed-tensors, the format that transformers and vLLM load."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxcomp.llm.io import packed_layouts
from jaxcomp.llm.io.packed_layouts import Layout
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format, SquareBlocks
from jaxcomp.numerics.fp4_formats import Mxfp4, Nvfp4
from pallas_kernels.grids import FP8, INT8, Grid

Json = Mapping[str, Any]

# For each class of format, the settings of its weights and inputs that its fields do not give.
_NV = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_MX = {"scale_dtype": "torch.uint8"}
_SETTINGS: dict[type[Format], tuple[Json, Json]] = {
    Format: ({}, {}),
    SquareBlocks: ({"strategy": "block", "group_size": None, "block_structure": [128, 128]}, {}),
    Nvfp4: (_NV, _NV | {"dynamic": "local"}),
    Mxfp4: (_MX, _MX),
}
_STORABLE = {name: scheme for name, scheme in SCHEMES.items() if type(scheme) in _SETTINGS}
# The settings that decide what a layer computes.
_ESSENCE = "num_bits", "type", "symmetric", "strategy", "dynamic", "group_size", "block_structure"
CACHE_SCHEME = "kv_cache_scheme"


def _rounding(grid: Grid, strategy: str, *, symmetric: bool = True, dynamic: bool = False) -> Any:
    codes = {"num_bits": grid.bits, "type": "float" if grid.floating else "int"}
    return codes | {"symmetric": symmetric, "strategy": strategy, "dynamic": dynamic}


def _group(layout: Layout, targets: Sequence[str] = ("Linear",)) -> dict[str, Any]:
    scheme, inputs = layout.scheme, None
    for_weights, for_inputs = _SETTINGS[type(scheme)]
    size = {"group_size": scheme.group_size}
    if scheme.inputs is not None and scheme.input_grid is not None:
        inputs = _rounding(scheme.input_grid, scheme.inputs, dynamic=scheme.inputs != "tensor")
        inputs |= (size if scheme.inputs == "group" else {}) | {**for_inputs}
    weights = _rounding(scheme.grid, scheme.scales, symmetric=scheme.symmetric)
    return {
        "targets": list(targets),
        "format": layout.name,
        "weights": weights | size | for_weights,
        "input_activations": inputs,
    }


def quantization_config(
    formats: Mapping[str, Format], ignored: Sequence[str], *, by_name: bool, cache: bool
) -> dict[str, Any]:
    """Returns config.json's `quantization_config`, with a config group for each distinct format.

    Args:
      formats: that of each target.
      ignored: the modules that stay float.
      by_name: whether even a single group lists its targets, rather than take all dense layers.
      cache: whether there are scales for the key-value cache.
    """
    layers = collections.defaultdict(list)
    for name, scheme in formats.items():
        layers[packed_layouts.of(scheme)].append(name)
    groups = [
        _group(layout, names) if by_name or len(layers) > 1 else _group(layout)
        for layout, names in layers.items()
    ]
    kinds = {layout.name for layout in layers} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(ignored),
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        **({CACHE_SCHEME: _rounding(FP8, "tensor")} if cache else {}),
    }


def obstacle(scheme: Format, inputs: int) -> str | None:
    """Says why a layer with this many inputs cannot be stored in a format, or returns None."""
    if scheme.scales == "group" and (scheme.group_size is None or inputs % scheme.group_size):
        return f"the group size {scheme.group_size} does not divide its {inputs} inputs"
    if type(scheme) is not Format or scheme.grid.levels is not None:
        known = scheme in _STORABLE.values()
        return None if known else f"it has no place for {scheme.name or 'such codes and scales'}"
    integers = not scheme.grid.floating and scheme.grid.bits <= 8 and scheme.scales != "tensor"
    if scheme.inputs is None:
        needs = "a layer with float inputs needs integers of up to 8 bits, by group or by channel"
        return None if integers else needs
    if not scheme.symmetric or not (integers or scheme.grid in (INT8, FP8)):
        return "a layer that rounds its inputs needs symmetric integers of up to 8 bits, or float8"
    pairs = [("channel", "token"), ("tensor", "tensor"), *[("group", "token")] * integers]
    if (scheme.scales, scheme.inputs) not in pairs:
        return f"a scale per {scheme.scales} does not go with input scales per {scheme.inputs}"
    return None


def is_for_tables(scheme: Format) -> bool:
    """Whether the embedding and the head can have this format."""
    return scheme.inputs is None and not scheme.grid.floating


class Targets(NamedTuple):
    """The layout of each target of a folder's config groups."""

    layouts: Mapping[str, Layout]

    def find(self, names: Collection[str], kind: str) -> Layout | None:
        """That of a quantized module of this class, which may go by any of these names.

        A name comes before a pattern, and that before a class.
        """
        patterns = sorted(target for target in self.layouts if target.startswith("re:"))
        matched = (each for each in patterns if any(re.match(each[3:], name) for name in names))
        if len(distinct := {*self.layouts.values()}) == 1:
            return distinct.pop()
        return next(filter(None, map(self.layouts.get, (*names, *matched, kind))), None)


def from_config(config: Any) -> Targets:
    """Reads a `quantization_config`, and refuses what the decoder would not compute alike."""
    method = config.get("quant_method") if isinstance(config, dict) else config
    if method != "compressed-tensors":
        raise ValueError(
            f"The model is quantized by {method!r}. jaxcomp reads compressed-tensors, fp8 and "
            "mxfp4."
        )
    groups, cache = config.get("config_groups") or {}, config.get(CACHE_SCHEME)
    if (status := config.get("quantization_status")) != "compressed" and (groups or not cache):
        raise ValueError(f"The model's quantization_status is {status!r}, not 'compressed'.")
    for key in ("transform_config", "sparsity_config"):
        if config.get(key):
            raise ValueError(
                f"The model's quantization_config has a {key}, which is not supported."
            )
    if cache and _essence(cache) != _essence(_rounding(FP8, "tensor")):
        raise ValueError(
            f"The model's {CACHE_SCHEME} is {_essence(cache)}. Only float8 with one static scale "
            "for a block's keys, and one for its values, is supported."
        )
    if not groups and not cache:
        raise ValueError("The model's quantization_config has no config_groups.")
    layouts: dict[str, Layout] = {}
    for name, group in groups.items():
        layout = _layout(name, {**group, "format": group.get("format") or config.get("format")})
        layouts |= dict.fromkeys(group.get("targets") or ["Linear"], layout)
    return Targets(layouts)


def _essence(settings: Json | None) -> Json | None:
    """Without a size of groups, files have None or -1."""
    return settings and {k: settings[k] for k in _ESSENCE if settings.get(k) not in (None, -1)}


def _layout(name: str, group: Json) -> Layout:
    def essence(group: Json) -> Json:
        parts = "weights", "input_activations", "output_activations"
        return {"format": group["format"]} | {x: _essence(group[x]) for x in parts if group.get(x)}

    found = essence(group)
    for scheme in _candidates(found.get("weights", {}), found.get("input_activations", {})):
        for layout in packed_layouts.choices(scheme):
            if essence(_group(layout)) == found:
                return layout
    raise ValueError(f"The model's config group {name} is none of {', '.join(_STORABLE)}: {found}.")


def _candidates(weights: Json, inputs: Json) -> Iterator[Format]:
    """The named formats, and then the plain one that has these settings, if it can be stored."""
    size, bits = weights.get("group_size"), weights.get("num_bits")
    for scheme in _STORABLE.values():
        if type(scheme) is not Format:
            yield scheme
        elif (scheme.scales == "group") == isinstance(size, int):
            yield dataclasses.replace(scheme, group_size=size)
    if bits in range(2, 9) and weights.get("strategy") in ("group", "channel", "tensor"):
        grid = FP8 if weights.get("type") == "float" else Grid(weights["num_bits"])
        symmetric = bool(weights.get("symmetric"))
        plain = Format(grid, weights["strategy"], inputs.get("strategy"), symmetric, size)
        if obstacle(plain, plain.block) is None:
            yield plain
