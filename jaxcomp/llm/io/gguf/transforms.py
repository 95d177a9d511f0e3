"""How llama.cpp's tensors differ from a checkpoint's, other than by their names."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcomp.llm.models.attention import Attention
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Dense
from jaxcomp.llm.models.latent_attention import LatentAttention
from jaxcomp.llm.models.linear_attention import LinearAttention
from jaxcomp.llm.models.norms import OffsetNorm, Sandwich


class Bijection(NamedTuple):
    there: Callable[[np.ndarray], np.ndarray]
    back: Callable[[np.ndarray], np.ndarray]


_GAIN = Bijection(lambda x: x + 1, lambda x: x - 1)
_DECAY = Bijection(lambda x: -np.exp(x), lambda x: np.log(-x))


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """Makes a tensor of the file from one of ours. Its steps come in this order.

    `rows` and `runs` also apply to a quantized layer's bytes, so they round nothing.

    Attributes:
      rows: the indices that it takes on the first axis.
      runs: the new order of a row's equal runs.
      shape: the result's, if it has another.
      transposed: whether the last two axes are swapped to give that shape.
      values: what is done to each value, in float32.
      name: the result's, if one tensor of ours makes several.
    """

    rows: np.ndarray | None = None
    runs: np.ndarray | None = None
    shape: tuple[int, ...] | None = None
    transposed: bool = False
    values: Bijection | None = None
    name: str | None = None

    def width(self, inputs: int) -> int:
        """The run of inputs that stays together, or 0 if the layer cannot be quantized."""
        return 0 if self.shape else inputs if self.runs is None else inputs // len(self.runs)

    def apply(self, x: np.ndarray) -> np.ndarray:
        x = x if self.rows is None else x[self.rows]
        if self.runs is not None:
            x = x.reshape(len(x), len(self.runs), -1)[:, self.runs].reshape(x.shape)
        if (shape := self.shape) is not None:
            x = x.reshape(-1, *shape[:-3:-1]).mT if self.transposed else x.reshape(shape)
        return x if self.values is None else self.values.there(x)

    def undo(self, x: np.ndarray, whole: np.ndarray) -> None:
        """Puts a tensor of the file into its place in ours."""
        x = x if self.values is None else self.values.back(x)
        x = (x.mT if self.transposed else x).reshape(-1, *whole.shape[1:])
        if self.runs is not None:
            x = x.reshape(len(x), len(self.runs), -1)[:, np.argsort(self.runs)].reshape(x.shape)
        whole[slice(None) if self.rows is None else self.rows] = x


Listed = Iterator[tuple[str, Transform]]


def of_norms(*norms: object) -> Listed:
    """llama.cpp's norms hold their whole gain."""
    for norm in norms:
        if isinstance(norm, Sandwich):
            yield from of_norms(norm.first, norm.last)
        elif isinstance(norm, OffsetNorm):
            yield f"{norm.name}.weight", Transform(values=_GAIN)


def of_block(block: Block, interleaved: bool) -> Listed:
    """By the names within a block. `interleaved` is that of the `Family`."""
    mixer: Any = block.attention
    yield from of_norms(block.attention_norm, block.mlp_norm)
    kind = next(kind for kind in _MIXERS if isinstance(mixer, kind))
    yield from _MIXERS[kind](mixer, interleaved)
    if block.experts and (gate := block.experts.shared_gate):
        yield f"{gate.name}.weight", Transform(shape=(gate.inputs,))


def _paired(layer: Dense, size: int, turning: int) -> Listed:
    """Makes neighbours of RoPE's pairs, which lie in the last `turning` of each `size` outputs."""
    rows = np.arange(layer.outputs).reshape(-1, size)
    rows[:, -turning:] = rows[:, -turning:].reshape(len(rows), 2, -1).mT.reshape(len(rows), -1)
    return ((name, Transform(rows.ravel())) for name in layer.shapes())


def _attention(mixer: Attention, interleaved: bool) -> Listed:
    yield from of_norms(*mixer.head_norms or ())
    for layer in (mixer.query, mixer.key) if interleaved else ():
        yield from _paired(layer, mixer.head_size, mixer.head_size)


def _latent(mixer: LatentAttention, interleaved: bool) -> Listed:
    """llama.cpp multiplies queries by the keys' half of the expansion, which is so transposed."""
    (size, value), turning, (_, up) = mixer.sizes, 2 * len(mixer.rope.short), mixer.key_value_up
    if interleaved and not mixer.rope.interleaved:
        yield from _paired(mixer.query_up[1] if mixer.query_up else mixer.query, size, turning)
        yield from _paired(mixer.latent, mixer.latent.outputs, turning)
    still, heads, name = size - turning, mixer.heads, f"{up.name}.weight"
    keys, values = (
        x.ravel() for x in np.split(np.arange(up.outputs).reshape(heads, -1), [still], 1)
    )
    shape = heads, up.inputs, still
    yield name, Transform(keys, shape=shape, transposed=True, name="attn_k_b.weight")
    yield name, Transform(values, shape=(heads, value, up.inputs), name="attn_v_b.weight")


def _linear(mixer: LinearAttention, interleaved: bool) -> Listed:
    """A key head serves every `key_heads`-th value head there, and a run of them here."""
    heads = np.arange(mixer.heads).reshape(mixer.key_heads, -1).T.ravel()
    values = np.arange(mixer.output.inputs).reshape(mixer.heads, -1)[heads].ravel()
    before = mixer.projection.outputs - len(values)
    channels = np.concat([np.arange(before), before + values])
    module = mixer.projection.name.partition(".")[0]
    yield f"{mixer.projection.name}.weight", Transform(channels)
    yield f"{mixer.gate.name}.weight", Transform(values)
    yield f"{module}.conv1d.weight", Transform(channels, shape=(len(channels), mixer.taps))
    yield f"{module}.A_log", Transform(heads, values=_DECAY)
    for name in (f"{module}.dt_bias", *(f"{layer.name}.weight" for layer in mixer.rates)):
        yield name, Transform(heads)
    if (np.diff(heads) != 1).any():
        yield f"{mixer.output.name}.weight", Transform(runs=heads)


_MIXERS: dict[type, Callable[[Any, bool], Listed]] = {
    Attention: _attention,
    LatentAttention: _latent,
    LinearAttention: _linear,
}
