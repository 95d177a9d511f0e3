"""The gated MLP, and the activations that a config.json can name."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax

from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Params
from jaxcomp.llm.models.parts import FeedForward, Pass
from jaxcomp.llm.models.smoothing import Site, Source

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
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


def activation_of(config: Config, key: str = "hidden_act") -> str:
    """Reads a key of `ACTIVATIONS`."""
    usual = "silu" if key == "hidden_act" else "gelu_pytorch_tanh"
    if (activation := str(config.raw.get(key) or usual)) not in ACTIVATIONS:
        raise ValueError(
            f"config.json sets {key} to {activation!r}, which is none of {', '.join(ACTIVATIONS)}."
        )
    return activation


@dataclasses.dataclass(frozen=True)
class GatedMLP(FeedForward):
    """`down(activation(gate(x)) * up(x))`, where `activation` is a key of `ACTIVATIONS`."""

    gate: Dense
    up: Dense
    down: Dense
    activation: str

    @classmethod
    def read(
        cls,
        config: Config,
        name: str = "mlp",
        width: int | None = None,
        *,
        bias: bool = False,
        key: str = "hidden_act",
        layers: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Self:
        """`key` is the config's for the activation, and `layers` are the names under `name`."""
        hidden, width = config.hidden, width or config.count("intermediate_size")
        gate, up, down = (f"{name}.{layer}" for layer in layers)
        return cls(
            gate=Dense(gate, width, hidden, bias),
            up=Dense(up, width, hidden, bias),
            down=Dense(down, hidden, width, bias),
            activation=activation_of(config, key),
        )

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        return run.through(self.down, params, run.unpadded(self.hidden(params, x, run)))

    def hidden(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        """The input of the last layer."""
        return self.gated(run.through(self.gate, params, x), run.through(self.up, params, x))

    def gated(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return ACTIVATIONS[self.activation](gate) * up

    @property
    def width(self) -> int:
        return self.down.inputs

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.gate, self.up), (self.down,)

    def sites(self, norm: Source) -> tuple[Site, ...]:
        return Site(norm, (self.gate, self.up)), Site(self.up, (self.down,))

    def splits(self, devices: int) -> bool:
        return self.width % devices == 0

    def waiting_width(self) -> int:
        return self.width + self.down.outputs

    def forward_bytes(self, devices: int) -> int:
        """Four float32 rows: both products, the activation, and the gated result."""
        return 16 * self.width
