"""Sorts a loaded model's params into shards for a GGUF, and tells each packed layer's type."""

import numpy as np

from jaxcomp.graph import paths
from jaxcomp.llm.io import stored_params
from jaxcomp.llm.io.gguf import blocks
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.stored_params import StoredParams
from jaxcomp.llm.models.dense import Params
from jaxcomp.numerics.quantized_array import QuantizedArray


def _packed(params: Params) -> dict[str, QuantizedArray]:
    return {path: x for path, x in paths.flatten(params).items() if isinstance(x, QuantizedArray)}


def need_gguf(params: Params) -> bool:
    """Whether a layer is in a type of GGUF's, and is not just as well plain integers in groups."""
    return any(
        x.scales.super_scale is not None
        or x.scales.minimum is not None
        or x.grid.levels is not None
        or bool((x.scale < 0).any())
        for x in _packed(params).values()
        if blocks.format_of(x.with_input_rounding(None))
    )


def of(checkpoint: Checkpoint, params: Params) -> StoredParams:
    """Like `stored_params.of`, which checks the params with floats in place of the packed ones."""
    spec, packed = checkpoint.config, _packed(params)
    floats = {path: np.broadcast_to(np.zeros((), x.dtype), x.shape) for path, x in packed.items()}
    stored = stored_params.of(checkpoint, paths.replace(params, floats) if packed else params)
    ends, layers, formats = dict(stored.ends), [dict(x.params) for x in stored.blocks], {}
    for path, weight in packed.items():
        if (format_ := blocks.format_of(weight)) is None:
            raise ValueError(
                f"{path} cannot be stored as GGUF. Give jaxcomp.quantize a scheme such as 'q4_0', "
                "and no smoothing."
            )
        first, *rest = path.split("/")
        if first == "layers":
            number, name = int(rest[0]), ".".join(rest[1:])
            layers[number][name], name = weight, spec.prefix(number) + name
        else:
            ends[name := spec.stored_name(path.replace("/", "."))] = weight
        formats[name.removesuffix(".weight")] = format_
    return stored._replace(
        ends=ends,
        blocks=[block._replace(params=x) for block, x in zip(stored.blocks, layers, strict=True)],
        formats=formats,
        ignored=[name for name in stored.ignored if name not in formats],
    )
