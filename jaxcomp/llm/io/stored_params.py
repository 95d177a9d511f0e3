"""Sorts a loaded model's params into shards, and refuses those that its folder cannot express."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxcomp.graph import hosts, paths
from jaxcomp.llm.io import compressed_tensors, serving
from jaxcomp.llm.io.packed_layouts import FLOATS
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Flat, Params
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.grids import FP4, FP8, Grid

# Schemes by their codes, the dtype of their scales, and their groups of weights and of inputs.
_BY_BLOCKS: dict[tuple[Grid, str, int, int | None], str] = {
    (FP4, "float8_e4m3fn", 16, 16): "nvfp4",
    (FP4, "float8_e4m3fn", 16, None): "nvfp4a16",
    (FP4, "float8_e8m0fnu", 32, 32): "mxfp4",
    (FP4, "float8_e8m0fnu", 32, None): "mxfp4a16",
    **{(FP8, np.dtype(dtype).name, 128, 128): "fp8-block" for dtype in FLOATS},
}


class StoredBlock(NamedTuple):
    """A block's leaves by dotted name, and the function that folds their smoothing on the host."""

    params: Flat
    fold: Callable[[Flat], Flat]


class StoredParams(NamedTuple):
    """A model as a `Writer` takes it. `ends` are the tensors outside the blocks."""

    ends: Flat
    blocks: list[StoredBlock]
    formats: dict[str, Format]
    ignored: list[str]
    dtype: np.dtype


def of(checkpoint: Checkpoint, params: Params) -> StoredParams:
    """Checks the params against the model that they came from. No weight leaves its device."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be the dict that load gave, not a {type(params).__name__}.")
    if params.keys() == {"model", "quant"}:
        raise ValueError(
            "These params hold the quantizers of fake_quantize or pack. Pass the function that "
            "came with them."
        )
    spec, given = checkpoint.config, paths.flatten(params)
    pairs = [(spec.prefix(number), block) for number, block in enumerate(spec.blocks)]
    ends = {
        name: shape for name, shape in spec.outer_shapes().items() if name in checkpoint.tensors
    }
    stored_names = {spec.parameter_name(name).replace(".", "/"): name for name in ends}
    shapes, layers = dict(ends), [*spec.layers()]
    for number, (start, block) in enumerate(pairs):
        for name, shape in block.shapes().items():
            stored_names[f"layers/{number}/{name.replace('.', '/')}"] = start + name
            shapes[start + name] = shape
    tables = [name for name in spec.tables() if f"{name}.weight" in ends]
    layers += tables
    _compare(
        given,
        shapes={path: shapes[name] for path, name in stored_names.items()},
        packable={path for path, n in stored_names.items() if n.removesuffix(".weight") in layers},
    )
    leaves = {name: given[path] for path, name in stored_names.items()}

    weights = {layer: leaves[f"{layer}.weight"] for layer in layers}
    packed = {n: w for n, w in weights.items() if isinstance(w, QuantizedArray)}
    formats = _formats(packed)
    for name in filter(formats.__contains__, tables):
        is_plain = packed[name].input_rounding is None
        if not (is_plain and compressed_tensors.is_for_tables(formats[name])):
            pattern = spec.parameter_name(f"{name}.weight").replace(".", "/")
            raise ValueError(
                f"{name} can be stored packed only as integers, with its input left as it is. "
                f"Give jaxcomp.quantize exclude={[pattern]!r}, or use jaxcomp.save."
            )
    if unlike := [
        start + group[0]
        for start, block in pairs
        for group in block.fused()
        if len({formats.get(start + name) for name in group}) > 1
    ]:
        LOG.warning("vLLM cannot load this: it fuses %s with a layer stored otherwise.", unlike[0])
    _warn_of_global_scales(pairs, packed)
    serving.warn(spec, formats)
    head = (
        []
        if spec.head_table in formats and not (spec.tied and spec.head in ends)
        else [spec.names.head]
    )
    return StoredParams(
        ends={name: leaves[name] for name in ends},
        blocks=[_block(start, block, leaves, formats) for start, block in pairs],
        formats=formats,
        ignored=[name for name in spec.layers() if name not in formats] + head,
        dtype=np.dtype(leaves[spec.embedding].dtype),
    )


def _warn_of_global_scales(
    blocks: Iterable[tuple[str, Block]], packed: Mapping[str, QuantizedArray]
) -> None:
    for group in ([start + n for n in names] for start, x in blocks for names in x.readers()):
        units = [packed[name].scales.super_scale for name in group if name in packed]
        found = [hosts.whole(unit) for unit in units if unit is not None]
        if not all(np.array_equal(unit, found[0]) for unit in found):
            LOG.warning(
                "vLLM would compute wrongly: it fuses %s with a layer of another global scale.",
                group[0],
            )
            return


def _compare(leaves: Flat, shapes: Mapping[str, tuple[int, ...]], packable: set[str]) -> None:
    if missing := shapes.keys() - leaves:
        raise ValueError(f"The params lack {min(missing)}, which the model's config.json asks for.")
    if extra := leaves.keys() - shapes:
        raise ValueError(f"The params hold {min(extra)}, which is no tensor of this model.")
    for name, leaf in leaves.items():
        if not isinstance(leaf, jax.Array | np.ndarray | QuantizedArray):
            raise TypeError(f"{name} must be an array, not a {type(leaf).__name__}.")
        if leaf.shape != shapes[name]:
            raise ValueError(
                f"{name} has the shape {leaf.shape}, and config.json gives it {shapes[name]}. For "
                "a pruned model, prune with the groups of jaxcomp.llm.find_groups, and pass the "
                "function that shrink returned. jaxcomp.save takes any shape."
            )
        if leaf.dtype not in FLOATS:
            raise ValueError(f"{name} is {leaf.dtype}, not float32, bfloat16 or float16.")
    packed = (name for name, leaf in leaves.items() if isinstance(leaf, QuantizedArray))
    if wrong := [name for name in packed if name not in packable]:
        patterns = sorted({re.sub(r"/\d+/", "/*/", name) for name in wrong})
        raise ValueError(
            f"{wrong[0]} is packed, and only dense layers, experts and the embedding can be. "
            f"Give jaxcomp.quantize exclude={patterns!r}, or use jaxcomp.save."
        )


def _formats(weights: Mapping[str, QuantizedArray]) -> dict[str, Format]:
    """Tells each layer's format from its arrays."""
    formats = {name: _format(name, weight) for name, weight in weights.items()}
    known = set(formats.values())
    for name, scheme in formats.items():
        # A scale per row is also one group, which keeps the layer with its like in the config.
        grouped = dataclasses.replace(scheme, scales="group", group_size=weights[name].shape[-1])
        if scheme.scales == "channel" and grouped in known:
            formats[name] = grouped
    return formats


def _format(name: str, weight: QuantizedArray) -> Format:
    if weight.rows != tuple(range(len(weight.shape) - 1)):
        raise ValueError(f"{name} cannot be stored: its codes are not packed output by output.")
    found, (outputs, inputs) = weight.scales, weight.shape[-2:]
    rows, groups = found.scale.shape[-2:]
    scheme = Format(
        weight.grid, "channel" if rows == outputs else "tensor", None, found.zero is None
    )
    if groups > 1:
        scheme = dataclasses.replace(scheme, scales="group", group_size=inputs // groups)
    rounding = weight.input_rounding or InputRounding(None, None, None)
    if rounding.group_size is not None or found.scale.dtype not in FLOATS:
        key = weight.grid, found.scale.dtype.name, inputs // groups, rounding.group_size
        if key not in _BY_BLOCKS:
            raise ValueError(f"{name} cannot be stored: compressed-tensors has no such scales.")
        scheme = SCHEMES[_BY_BLOCKS[key]]
    elif found.minimum is not None or found.super_scale is not None:
        raise ValueError(f"{name} cannot be stored: compressed-tensors has no such scales.")
    elif rounding.grid is not None:
        scheme = dataclasses.replace(scheme, inputs="token" if rounding.scale is None else "tensor")
    if rounding.grid != scheme.input_grid:
        raise ValueError(f"{name} cannot be stored: its weights and inputs differ in type.")
    if (size := scheme.block_rows) > 1:
        scale = np.asarray(hosts.whole(found.scale))
        if not np.array_equal(scale, scale[..., np.arange(outputs) // size * size, :]):
            raise ValueError(f"{name} cannot be stored: the rows of a block differ in their scale.")
    return scheme


def _block(start: str, block: Block, leaves: Flat, formats: Mapping[str, Format]) -> StoredBlock:
    params = {name: leaves[start + name] for name in block.shapes()}
    weights = {layer: params[f"{layer}.weight"] for layer in block.layers()}
    packed = {layer: w for layer, w in weights.items() if isinstance(w, QuantizedArray)}
    smoothing = {
        layer: hosts.whole(weight.input_rounding.smoothing)
        for layer, weight in packed.items()
        if weight.input_rounding is not None and weight.input_rounding.smoothing is not None
    }
    if not smoothing:
        return StoredBlock(params, dict)
    # Of the block's formats, the one that leaves the fewest places to fold into holds for all.
    scheme, dtype = min(
        (
            (formats[start + layer], x.scale.dtype if x.scale.dtype in FLOATS else x.dtype)
            for layer, x in packed.items()
        ),
        key=lambda pair: len(block.smoothable(*pair)),
    )
    foldable = block.smoothable(scheme, dtype)
    for group in block.readers():
        for layer in filter(smoothing.__contains__, group):
            others = (smoothing.get(other, 1) for other in group if other in packed)
            if layer not in foldable or not all(
                np.array_equal(smoothing[layer], s) for s in others
            ):
                raise ValueError(
                    f"The input of {start}{layer} is smoothed, and no weight before it can take "
                    "the factors. Give jaxcomp.quantize smooth=0, or use jaxcomp.llm.quantize, "
                    "which smooths only where that can be stored."
                )
    return StoredBlock(params, lambda on_host: block.fold(on_host, scheme, dtype))
