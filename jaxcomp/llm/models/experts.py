"""A mixture of experts: a router, the MLPs that it chooses from, and perhaps one for all tokens."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxcomp.llm.models.config import Config
from jaxcomp.llm.models.dense import Dense, Params, Shapes, lookup
from jaxcomp.llm.models.mlp import GatedMLP
from jaxcomp.llm.models.norms import NO_NORM
from jaxcomp.llm.models.parts import FeedForward, Pass
from jaxcomp.llm.models.smoothing import Site, Source
from jaxcomp.numerics.products import product
from jaxcomp.numerics.routing import routed_matmul

Routing = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Router:
    """Chooses the `active` experts of greatest softmax. If it `normalizes`, gates add up to 1."""

    layer: Dense
    active: int
    normalizes: bool = True

    @classmethod
    def read(
        cls, config: Config, name: str, experts: int, *, bias: bool = False, normalizes: bool = True
    ) -> Self:
        if (active := config.count("num_experts_per_tok")) > experts:
            raise ValueError(f"config.json sends each token to {active} of {experts} experts.")
        return cls(Dense(name, experts, config.hidden, bias), active, normalizes)

    def __call__(self, params: Params, x: jax.Array) -> Routing:
        """Maps [..., hidden] to each token's experts and float32 gates, both [..., active]."""
        gates, chosen = jax.lax.top_k(jax.nn.softmax(self.logits(params, x)), self.active)
        return chosen, gates / gates.sum(-1, keepdims=True) if self.normalizes else gates

    def logits(self, params: Params, x: jax.Array) -> jax.Array:
        own = lookup(params, self.layer.name)
        return product(x, own["weight"]) + own.get("bias", 0)

    def vectors(self) -> Shapes:
        return {}


class Fused(NamedTuple):
    """A layout with two tensors for all of a block's experts. It names them within the block.

    Attributes:
      gate_up: [experts, 2 * width, hidden], with the gate's rows first. A bias adds "_bias".
      down: [experts, hidden, width].
      transposed: whether the last two axes of both are swapped.
      interleaved: whether the gate's rows alternate with the others.
    """

    gate_up: str
    down: str
    transposed: bool = False
    interleaved: bool = False


@dataclasses.dataclass(frozen=True)
class Experts(FeedForward):
    """The sum of each token's experts, weighted by their gates.

    Attributes:
      routed: all experts, as one MLP whose layers are stacks.
      fused: the layouts that a checkpoint may have, beside one with tensors for each expert.
      is_fused: whether transformers reads only those. Float experts are then written in the first.
      shared: an MLP that every token goes through.
      shared_gate: makes the logit of that MLP's gate. Without it, the gate is 1.
    """

    router: Router
    routed: GatedMLP
    fused: tuple[Fused, ...]
    is_fused: bool = False
    shared: GatedMLP | None = None
    shared_gate: Dense | None = None

    @classmethod
    def of(cls, router: Router, one: GatedMLP) -> Self:
        """Stacks an MLP whose layers are named as in "mlp.experts.up_proj"."""
        gate, up, down = (
            dataclasses.replace(layer, experts=router.layer.outputs, active=router.active)
            for layer in (one.gate, one.up, one.down)
        )
        name = gate.name.rpartition(".")[0]
        fused = Fused(f"{name}.gate_up_proj", f"{name}.down_proj")
        return cls(router, dataclasses.replace(one, gate=gate, up=up, down=down), (fused,))

    def __call__(self, params: Params, x: jax.Array, run: Pass) -> jax.Array:
        y = self.mixed(params, x, self.router(params, x), run)
        if self.shared is None:
            return y
        if self.shared_gate is None:
            return y + self.shared(params, x, run)
        gate = jax.nn.sigmoid(self.shared_gate(params, x))
        return y + gate * self.shared(params, x, run)

    def mixed(self, params: Params, x: jax.Array, routing: Routing, run: Pass) -> jax.Array:
        """The routed experts' share of the result. Padding goes to none."""
        (chosen, gates), mlp = routing, self.routed
        slots = chosen if run.mask is None else jnp.where(run.mask[..., None], chosen, -1)

        def through(layer: Dense, x: jax.Array) -> jax.Array:
            run.show(layer.name, x)
            own = lookup(params, layer.name)
            y = routed_matmul(x, own["weight"], slots, gates)
            return (y + jnp.take(own["bias"], chosen, 0)).astype(x.dtype) if layer.bias else y

        x = x[..., None, :]
        y = through(mlp.down, mlp.gated(through(mlp.gate, x), through(mlp.up, x)))
        return (y * gates[..., None]).sum(-2).astype(x.dtype)

    @property
    def width(self) -> int:
        return self.routed.width

    def readers(self) -> tuple[tuple[Dense, ...], ...]:
        return self.routed.readers() + (self.shared.readers() if self.shared else ())

    def floats(self) -> tuple[Dense, ...]:
        return self.router.layer, *filter(None, [self.shared_gate])

    def vectors(self) -> Shapes:
        return self.router.vectors()

    def sites(self, norm: Source) -> tuple[Site, ...]:
        """Experts are not smoothed, so nothing that they read can take factors."""
        return self.shared.sites(NO_NORM) if self.shared else ()

    def row_parallel(self) -> tuple[Dense, ...]:
        return self.routed.down, *(self.shared.row_parallel() if self.shared else ())

    def splits(self, devices: int) -> bool:
        return self.routed.splits(devices) and (not self.shared or self.shared.splits(devices))

    def waiting_width(self) -> int:
        """The residual stream, the input if a shared MLP is still to read it, and the routing."""
        hidden, active = self.routed.down.outputs, self.router.active
        widest = max(hidden, active * self.width, hidden + self.shared.width if self.shared else 0)
        return hidden * (2 if self.shared else 1) + widest + 4 * active

    def forward_bytes(self, devices: int) -> int:
        """Each device gathers the tokens of all, and has a row for each of their slots."""
        hidden = self.routed.down.outputs
        routed = self.router.active * (self.routed.forward_bytes(1) + 4 * hidden)
        gathered = 4 * (devices - 1) * self.router.active * (self.width + hidden) // 2
        return max(routed + gathered, self.shared.forward_bytes(devices) if self.shared else 0)
