"""The gated MLP, and the activations that a config.json can name."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax

from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Multiply, Params, Shapes, unpadded
from jaxcomp.llm.models.smoothing import Site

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


@dataclasses.dataclass(frozen=True)
class GatedMLP:
    """`down(activation(gate(x)) * up(x))`, where `activation` is a key of `ACTIVATIONS`."""

    gate: Dense
    up: Dense
    down: Dense
    activation: str

    @classmethod
    def read(cls, config: Config, *, bias: bool = False) -> Self:
        if (activation := str(config.raw.get("hidden_act") or "silu")) not in ACTIVATIONS:
            raise ValueError(
                f"config.json sets hidden_act to {activation!r}, which is none of "
                f"{', '.join(ACTIVATIONS)}."
            )
        hidden, width = config.hidden, config.count("intermediate_size")
        return cls(
            gate=Dense("mlp.gate_proj", width, hidden, bias),
            up=Dense("mlp.up_proj", width, hidden, bias),
            down=Dense("mlp.down_proj", hidden, width, bias),
            activation=activation,
        )

    def __call__(
        self, params: Params, x: jax.Array, mask: jax.Array | None, multiply: Multiply
    ) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate(params, x, multiply))
        gated = gate * self.up(params, x, multiply)
        return self.down(params, unpadded(gated, mask), multiply)

    @property
    def width(self) -> int:
        return self.down.inputs

    def shapes(self) -> Shapes:
        return self.gate.shapes() | self.up.shapes() | self.down.shapes()

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return (self.gate, self.up), (self.down,)

    def sites(self) -> tuple[Site, ...]:
        return (Site(self.up, (self.down,)),)

    def splits(self, devices: int) -> bool:
        return self.width % devices == 0

    def waiting_width(self, streams: int) -> int:
        return streams * (self.width + self.down.outputs)

    def forward_bytes(self) -> int:
        """Four float32 rows: both products, the activation, and the gated result."""
        return 16 * self.width
