"""Reads a Hugging Face config.json, and refuses whatever the decoder would get wrong."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxcomp.llm.models import rope
from jaxcomp.llm.models.rope import Rope, number

# By model type, transformers' defaults for the keys that a config leaves out.
_LLAMA = {
    **{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048},
}
_MISTRAL = _LLAMA | {
    **{"intermediate_size": 14336, "max_position_embeddings": 131072},
    **{"num_key_value_heads": 8, "sliding_window": 4096},
}
_QWEN = _LLAMA | {
    **{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768},
    **{"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
}
_FAMILIES: dict[str, dict[str, int]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    **dict.fromkeys(["gelu", "gelu_python"], functools.partial(jax.nn.gelu, approximate=False)),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], jax.nn.gelu),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], jax.nn.gelu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "hardswish": jax.nn.hard_swish,
    "mish": jax.nn.mish,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jax.nn.tanh,
    "linear": lambda x: x,
}
_ONLY = {"rope_interleaved": False, "is_causal": True}
# These have a head that predicts no tokens.
_OTHER_TASKS = "Classification", "QuestionAnswering", "RewardModel"
_MOST_LAYERS = 10_000

ATTENTION = tuple(f"self_attn.{name}_proj" for name in "qkvo")
MLP = tuple(f"mlp.{name}_proj" for name in ("gate", "up", "down"))


@dataclasses.dataclass(frozen=True)
class Config:
    """All that the decoder needs to know.

    Attributes:
      context: the longest sequence that the model was made for, if its config says.
      biased: the projections that have a bias.
      activation: the name of the function on the MLP's gate.
      bare: whether it was saved as a base model, which needs no head.
      windows: for each block, how many positions a token sees, or None for all.
    """

    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    tied: bool
    qk_norm: bool
    context: int | None
    biased: tuple[str, ...]
    activation: str
    bare: bool
    rope: Rope
    windows: tuple[int | None, ...]

    @property
    def depth(self) -> int:
        return len(self.windows)

    def activate(self, x: jax.Array) -> jax.Array:
        return _ACTIVATIONS[self.activation](x)

    def check_length(self, length: int) -> None:
        if length > (self.context or length):
            raise ValueError(
                f"The model's context is {self.context} tokens, not {length}. Lower --length."
            )

    def projections(self) -> dict[str, tuple[int, int]]:
        """The [outputs, inputs] shape of each of a block's dense layers."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        hidden, wide = self.hidden, self.intermediate
        attention = (queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)
        mlp = (wide, hidden), (wide, hidden), (hidden, wide)
        return dict(zip(ATTENTION + MLP, attention + mlp, strict=True))

    def vectors(self) -> dict[str, tuple[int]]:
        """The shapes of a block's other tensors."""
        sizes = {f"{name}_layernorm.weight": self.hidden for name in ("input", "post_attention")}
        if self.qk_norm:
            sizes |= {f"self_attn.{name}_norm.weight": self.head_size for name in "qk"}
        sizes |= {f"{name}.bias": self.projections()[name][0] for name in self.biased}
        return {name: (size,) for name, size in sizes.items()}

    def block(self) -> dict[str, tuple[int, ...]]:
        """The shapes of all a float block's tensors."""
        weights = {f"{name}.weight": shape for name, shape in self.projections().items()}
        return {**self.vectors(), **weights}


def parse(given: Mapping[str, Any]) -> Config:
    family = given.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(
            f"The model type {family!r} is not supported. jaxcomp reads {', '.join(_FAMILIES)}."
        )
    architectures = [*map(str, given.get("architectures") or ())]
    for name in architectures:
        if name.endswith(_OTHER_TASKS):
            raise ValueError(f"The architecture {name} is not supported, only language models.")
    raw = {**_FAMILIES[family], **given}
    for key, only in _ONLY.items():
        if raw.get(key) not in (None, only):
            raise ValueError(f"config.json sets {key} to {raw[key]!r}. Only {only!r} is supported.")
    if (activation := str(raw.get("hidden_act") or "silu")) not in _ACTIVATIONS:
        raise ValueError(
            f"config.json sets hidden_act to {activation!r}, which is none of "
            f"{', '.join(_ACTIVATIONS)}."
        )

    hidden, heads = _count(raw, "hidden_size"), _count(raw, "num_attention_heads")
    kv_heads, head_size = (
        _count(raw, "num_key_value_heads", heads),
        _count(raw, "head_dim", hidden // heads),
    )
    if heads % kv_heads or head_size % 2:
        raise ValueError(
            f"config.json has {heads} heads of size {head_size} on {kv_heads} key-value heads. The "
            "size must be even, and the heads must divide evenly."
        )
    biased = ATTENTION[:3] if family == "qwen2" else ()
    if family in ("llama", "qwen3") and raw.get("attention_bias"):
        biased += ATTENTION
    if family == "llama" and raw.get("mlp_bias"):
        biased += MLP
    return Config(
        vocabulary=_count(raw, "vocab_size"),
        hidden=hidden,
        intermediate=_count(raw, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        epsilon=number(raw, "rms_norm_eps", 1e-6),
        tied=bool(raw.get("tie_word_embeddings")),
        qk_norm=family == "qwen3",
        context=_count(raw, limit) if given.get(limit := "max_position_embeddings") else None,
        biased=biased,
        activation=activation,
        bare=bool(architectures) and all(name.endswith("Model") for name in architectures),
        rope=rope.parse(raw, head_size),
        windows=_windows(raw, family),
    )


def _count(raw: Mapping[str, Any], key: str, default: int | None = None) -> int:
    if (value := number(raw, key, default)) % 1:
        raise ValueError(f"config.json must give {key} as a whole number, not {value!r}.")
    return int(value)


def _windows(raw: Mapping[str, Any], family: str) -> tuple[int | None, ...]:
    if (depth := _count(raw, "num_hidden_layers")) > _MOST_LAYERS:
        raise ValueError(f"config.json asks for {depth} layers, and the limit is {_MOST_LAYERS}.")
    qwen, kinds = family.startswith("qwen"), raw.get("layer_types")
    allowed = ["full_attention", *["sliding_attention"] * (family != "llama")]
    if kinds and (len(kinds) != depth or any(kind not in allowed for kind in kinds)):
        raise ValueError(
            f"These layer_types are not supported in a {family} of {depth} layers: {kinds}."
        )
    sliding = raw.get("use_sliding_window") if qwen else family == "mistral"
    if not sliding or raw["sliding_window"] is None:
        return (None,) * depth
    window = _count(raw, "sliding_window")
    if kinds:
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = raw["max_window_layers"] if qwen else 0
    return tuple(window if number >= first else None for number in range(depth))
