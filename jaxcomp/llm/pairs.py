"""A language model as an `(apply, params)` pair, and the plain model that a trained pair is."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.quant_tree import in_role, with_formats
from jaxcomp.graph.trace import Apply
from jaxcomp.llm import shaping
from jaxcomp.llm.io import reader
from jaxcomp.llm.io.gguf import blocks as gguf_blocks
from jaxcomp.llm.io.packed_layouts import FLOATS
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.dense import Params
from jaxcomp.numerics import quantized_array
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.numerics.scales import Scales
from jaxcomp.qat.quantizers import pack
from pallas_kernels.grids import Grid
from pallas_kernels.packed_matmul.reference import to_words

_GGUF_INTEGERS = SCHEMES["q4_0"], SCHEMES["q5_0"], SCHEMES["q8_0"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loaded:
    """The `apply` of a loaded model. It keeps the checkpoint, for `save`."""

    checkpoint: Checkpoint
    float_tables = "transformers cannot load a packed embedding"

    def __call__(self, params: Params, tokens: jax.Array) -> jax.Array:
        return decoder.model(self.checkpoint.config, params, tokens)

    def __repr__(self) -> str:
        return f"<the language model {self.checkpoint.source.name}>"


def opened(verb: str, apply: Apply) -> tuple[Compressed, Checkpoint]:
    """Returns what has been done to a loaded model, and its checkpoint."""
    model = inspect.unwrap(apply)  # It may have been through jax.jit.
    model = model if isinstance(model, Compressed) else Compressed(model)
    if not isinstance(inner := inspect.unwrap(model.original), Loaded):
        raise TypeError(
            f"{verb} needs the function that jaxcomp.llm.load returned, or one that a verb made of "
            f"it, because that knows the config and tokenizer. It got a {type(inner).__name__}. "
            "For any other model, use the verbs of jaxcomp itself, such as jaxcomp.save."
        )
    return model, inner.checkpoint


def plain(verb: str, apply: Apply, params: Params, gguf: bool = False) -> tuple[Checkpoint, Params]:
    """Returns a config, and float or packed weights under it that compute what a pair does."""
    model, checkpoint = opened(verb, apply)
    if model.quantized:
        if inputs := in_role(model.split(params)[1], "x"):
            raise ValueError(
                f"The input of {min(inputs)} has a learned quantizer, which no server applies. "
                'Give fake_quantize a scheme that rounds inputs, such as weights="w8a8".'
            )
        formats = with_formats(model.split(params)[1])
        params = pack(model, params)[1]["model"]
        params = _in_servers_layout(checkpoint, params, formats, gguf)
    return shaping.narrowed(checkpoint, params) if model.kept else (checkpoint, params)


def _in_servers_layout(
    checkpoint: Checkpoint, params: Params, settled: Collection[str], gguf: bool
) -> Params:
    """Gives the codes of LSQ and LearnedBits a scale for each row, and fused layers equal bits.

    For a GGUF, plain integers of any kind repeat each scale for its blocks.
    """
    learned = {
        name: x
        for name, x in paths.packed(params).items()
        if _is_plain(x) and (gguf or (name not in settled and x.scale.shape[-1] == 1))
    }
    bits = {name: max(x.bits, 2) for name, x in learned.items()}
    for number, block in enumerate(() if gguf else checkpoint.config.blocks):
        for group in block.fused():
            names = {f"layers/{number}/{x.replace('.', '/')}/weight" for x in group} & bits.keys()
            bits |= dict.fromkeys(names, max(map(bits.__getitem__, names), default=0))
    if wide := [name for name in bits if bits[name] > 8]:
        raise ValueError(
            f"{wide[0]} has codes of {bits[wide[0]]} bits, and servers read at most 8. Train with "
            "fewer, or use jaxcomp.save."
        )

    def format_of(name: str) -> Format:
        if not gguf:
            return Format(Grid(bits[name]), "channel")
        format_ = next(each for each in _GGUF_INTEGERS if each.grid.bits >= bits[name])
        if (size := learned[name].shape[-1] // learned[name].scale.shape[-1]) % format_.block:
            raise ValueError(
                f"{size} inputs of {name} share a scale, and GGUF needs a multiple of "
                f"{format_.block}. Choose the group size and multiple_of to suit."
            )
        return format_

    return paths.replace(params, {n: _by_rows(format_of(n), x) for n, x in learned.items()})


def _is_plain(array: QuantizedArray) -> bool:
    """Whether it is integers times a scale, with float inputs, and no type of GGUF's already."""
    is_integer = not array.grid.floating and array.grid.levels is None
    is_bare = all(x is None for x in (*array.scales[1:], array.input_rounding))
    return is_integer and is_bare and gguf_blocks.format_of(array) is None


@jax.jit(static_argnums=0)
def _by_rows(format_: Format, array: QuantizedArray) -> QuantizedArray:
    (*rows, inputs), groups = array.shape, array.scale.shape[-1]
    sizes = dict(zip(array.rows, array.scale.shape, strict=False))
    scale = array.scale.reshape(*(sizes.get(axis, 1) for axis in range(len(rows))), groups)
    scale = jnp.broadcast_to(scale, (*rows, groups)).repeat(format_.groups(inputs) // groups, -1)
    scales = Scales(scale.astype(jnp.float16 if format_.is_narrow(array.dtype) else array.dtype))
    words, axes = to_words(array.codes(), format_.grid), tuple(range(len(rows)))
    return quantized_array.packed(words, scales, None, array.shape, array.dtype, axes, format_.grid)


def in_dtype(checkpoint: Checkpoint, params: Params, dtype: DTypeLike) -> Params:
    """Rounds float weights, and the scales that a file holds in the model's dtype. Codes stay."""
    if np.dtype(dtype) not in FLOATS:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {np.dtype(dtype)}.")

    def rounded(array: QuantizedArray) -> QuantizedArray:
        if array.scale.dtype not in FLOATS or gguf_blocks.format_of(array):
            return array
        rounding: Any = array.input_rounding
        if rounding is not None and rounding.scale is not None:
            rounding = dataclasses.replace(rounding, scale=rounding.scale.astype(dtype))
        scaled = dataclasses.replace(array, scale=array.scale.astype(dtype))
        return scaled.with_input_rounding(rounding)

    params = paths.replace(params, {n: rounded(x) for n, x in paths.packed(params).items()})
    return reader.cast(params, dtype, but=checkpoint.config.names.exact)
