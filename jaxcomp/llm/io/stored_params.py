"""Sorts a loaded model's params into shards, and refuses those that its folder cannot express."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts, paths
from jaxcomp.llm.io import serving
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Flat, Params
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray

_FLOATS = jnp.float32, jnp.bfloat16, jnp.float16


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
            "These params hold the quantizers of fake_quantize or pack, which a Hugging Face "
            'folder has no place for. Use jaxcomp.save, or pass the float params["model"].'
        )
    spec, given = checkpoint.config, paths.flatten(params)
    pairs = [(spec.prefix(number), block) for number, block in enumerate(spec.blocks)]
    ends = {
        name: shape for name, shape in spec.outer_shapes().items() if name in checkpoint.tensors
    }
    stored_names = {spec.parameter_name(name).replace(".", "/"): name for name in ends}
    shapes, layers = dict(ends), spec.layers()
    for number, (start, block) in enumerate(pairs):
        for name, shape in block.shapes().items():
            stored_names[f"layers/{number}/{name.replace('.', '/')}"] = start + name
            shapes[start + name] = shape
    _compare(
        given,
        shapes={path: shapes[name] for path, name in stored_names.items()},
        packable={path for path, n in stored_names.items() if n.removesuffix(".weight") in layers},
    )
    leaves = {name: given[path] for path, name in stored_names.items()}

    weights = {layer: leaves[f"{layer}.weight"] for layer in layers}
    formats = _formats({n: w for n, w in weights.items() if isinstance(w, QuantizedArray)})
    if unlike := [
        start + group[0]
        for start, block in pairs
        for group in block.fused()
        if len({formats.get(start + name) for name in group}) > 1
    ]:
        LOG.warning("vLLM cannot load this: it fuses %s with a layer stored otherwise.", unlike[0])
    serving.warn_of_experts(spec, formats)
    return StoredParams(
        ends={name: leaves[name] for name in ends},
        blocks=[_block(start, block, leaves, formats) for start, block in pairs],
        formats=formats,
        ignored=[name for name in (*layers, spec.names.head) if name not in formats],
        dtype=np.dtype(leaves[spec.embedding].dtype),
    )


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
                f"{name} has the shape {leaf.shape}, and config.json gives it {shapes[name]}. A "
                "pruned model does not fit a Hugging Face folder. Use jaxcomp.save for it."
            )
        if leaf.dtype not in _FLOATS:
            raise ValueError(f"{name} is {leaf.dtype}, not float32, bfloat16 or float16.")
    packed = (name for name, leaf in leaves.items() if isinstance(leaf, QuantizedArray))
    if wrong := [name for name in packed if name not in packable]:
        patterns = sorted({re.sub(r"/\d+/", "/*/", name) for name in wrong})
        raise ValueError(
            f"{wrong[0]} is packed, and only a block's dense layers and experts can be stored so. "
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
    scheme = Format(weight.grid, "channel", symmetric=weight.zero is None)
    if (rounding := weight.input_rounding) is not None and rounding.grid is not None:
        if rounding.grid != weight.grid:
            raise ValueError(f"{name} cannot be stored: its weights and inputs differ in type.")
        scheme = dataclasses.replace(scheme, inputs="token" if rounding.scale is None else "tensor")
    (rows, groups), (outputs, inputs) = weight.scale.shape[-2:], weight.shape[-2:]
    if groups > 1:
        return dataclasses.replace(scheme, scales="group", group_size=inputs // groups)
    return scheme if rows == outputs else dataclasses.replace(scheme, scales="tensor")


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
        ((formats[start + layer], weight.scale.dtype) for layer, weight in packed.items()),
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
