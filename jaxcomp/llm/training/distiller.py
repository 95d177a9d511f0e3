"""One compiled step of distillation on all devices, and the KL divergence that it lowers."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcomp.comm.mean import compressed_mean
from jaxcomp.distill import distillation_loss
from jaxcomp.graph import paths
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.training.devices import EVERY, HOSTS, LOCAL, Devices
from jaxcomp.llm.training.stacked import Stacked, Watch, ends_of, gathered, matrices_in
from jaxcomp.ptq import compiling
from jaxcomp.ptq.tuning import relative_errors

_BATCH = jax.P(EVERY)
# The logit that makes a drawn token certain.
_CERTAIN = 1e4
# The weight of the blocks' mean relative squared error, beside the KL divergence in nats.
_MATCHING = 30


class State(NamedTuple):
    """All that changes in training.

    Attributes:
      trained: the student's parts that do.
      exchange: that of `compressed_mean` on each device of a host, if it is used.
    """

    count: jax.Array  # type: ignore[assignment]
    trained: Params
    optimizer: optax.OptState
    exchange: optax.OptState


class Fixed(NamedTuple):
    """The student's other parts, and the teacher."""

    student: Params
    teacher: Params


@dataclasses.dataclass(frozen=True, eq=False)
class Distiller:
    """It holds no arrays.

    Attributes:
      chunk: the tokens whose logits a device holds at once.
      gradient_bits: those of `compressed_mean` between hosts, or None to send floats.
      matched: for each of the student's blocks, the teacher's whose output it learns too, if any.
      probing: for this many steps, the labels are drawn from the teacher. The gradient of a student
        that still equals it would otherwise be 0, and say nothing of its channels.
    """

    on: Devices
    student: Stacked
    teacher: Stacked
    optimizer: optax.GradientTransformation
    chunk: int
    gradient_bits: int | None = None
    matched: tuple[int, ...] = ()
    probing: int = 0

    def start(self, trained: Params) -> State:
        """Returns the first state, which takes over `trained`."""
        specs = self.on.specs(trained)

        def exchange(trained: Params) -> optax.OptState:
            state = self._mean.init(self._sent(trained, specs)) if self.gradient_bits else ()
            return jax.tree.map(lambda x: x[None], state)

        def rest(trained: Params) -> tuple[Any, ...]:
            mapped = self._mapped(exchange, (specs,), jax.P(LOCAL))
            return jnp.int32(0), self.optimizer.init(trained), mapped(trained)

        whole, own = self.on.sharding(jax.P()), self.on.sharding(jax.P(LOCAL))
        count, *states = jax.jit(rest, out_shardings=(whole, whole, own))(trained)
        return State(count, trained, *states)

    @compiling.jit(static_argnums=0, donate_argnums=1)
    def step(self, state: State, fixed: Fixed, ids: Any, mask: Any) -> tuple[State, jax.Array]:
        """Trains on [rows, positions] tokens. Also returns the loss."""
        specs = self.on.specs(state.trained), Fixed(*map(self.on.specs, fixed))

        def on_device(trained: Params, fixed: Fixed, exchange: Any, *batch: Any) -> tuple[Any, ...]:
            loss, gradients = self._gradients(specs, trained, fixed, *batch)
            return jax.lax.psum(loss, EVERY), *self._summed(gradients, specs[0], exchange)

        mapped = self._mapped(
            on_device,
            (*specs, jax.P(LOCAL), _BATCH, _BATCH, jax.P()),
            (jax.P(), specs[0], jax.P(LOCAL)),
        )
        loss, gradients, exchange = mapped(
            state.trained, fixed, state.exchange, ids, mask, state.count
        )
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.trained)
        new = State(
            state.count + 1, optax.apply_updates(state.trained, updates), optimizer, exchange
        )
        whole, own = self.on.sharding(jax.P()), self.on.sharding(jax.P(LOCAL))
        placed = State(whole, self.on.shardings(state.trained), whole, own)  # type: ignore[arg-type]
        return jax.lax.with_sharding_constraint(new, placed), loss

    @compiling.jit(static_argnums=0)
    def divergences(self, trained: Params, fixed: Fixed, ids: Any, mask: Any) -> jax.Array:
        """[rows], the sum over each row's tokens of KL(teacher || student)."""
        specs = self.on.specs(trained), Fixed(*map(self.on.specs, fixed))

        def on_device(trained: Params, fixed: Fixed, ids: jax.Array, mask: jax.Array) -> jax.Array:
            x, ends, _ = self._forward(self.student, fixed.student | trained, _own(specs), ids)
            y, theirs, _ = self._forward(self.teacher, fixed.teacher, specs[1].teacher, ids)

            def divergence(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
                target = decoder.logits(self.teacher.spec, theirs, pair[1])
                logits = decoder.logits(self.student.spec, ends, pair[0])
                return distillation_loss(logits, target) - distillation_loss(target, target)

            each = jax.lax.map(divergence, (self._chunks(x), self._chunks(y)))
            sums = jnp.where(mask, each.ravel()[: mask.size].reshape(mask.shape), 0).sum(1)
            return jax.lax.all_gather(sums, EVERY, tiled=True)

        return self._mapped(on_device, (*specs, _BATCH, _BATCH), jax.P())(trained, fixed, ids, mask)

    def _mapped(self, function: Any, given: Any, returned: Any) -> Any:
        mesh = self.on.mesh
        return jax.shard_map(
            function, mesh=mesh, in_specs=given, out_specs=returned, check_vma=False
        )

    def _forward(
        self, function: Stacked, model: Params, specs: Params, ids: jax.Array, *watch: Watch
    ) -> tuple[jax.Array, Params, Any]:
        """Returns the last block's output, the ends, whole, and what was watched."""
        ends = gathered(matrices_in(ends_of(model), function.dtype), ends_of(specs))
        x, seen = function.states(model | ends, specs, ids, *watch)
        return x, ends, seen

    def _chunks(self, x: jax.Array) -> jax.Array:
        """Lays [rows, positions, ...] out as [chunks, chunk, ...], with zeros at the end."""
        tokens = x.reshape(-1, *x.shape[2:])
        padding = [(0, -len(tokens) % self.chunk)] + [(0, 0)] * (tokens.ndim - 1)
        return jnp.pad(tokens, padding).reshape(-1, self.chunk, *x.shape[2:])

    def _gradients(
        self, specs: Any, trained: Params, fixed: Fixed, ids: Any, mask: Any, count: jax.Array
    ) -> tuple[jax.Array, Params]:
        """This device's share of the loss and its gradient. Each chunk's logits are made once."""
        shares = mask / jnp.maximum(jax.lax.psum(mask.sum(), EVERY), 1)
        y, theirs, outputs = self._forward(
            self.teacher, fixed.teacher, specs[1].teacher, ids, lambda _, y: y
        )

        def error(number: jax.Array, x: jax.Array) -> jax.Array:
            if not self.matched:
                return jnp.float32(0)
            each = relative_errors(x, outputs[jnp.array(self.matched)[number]])
            return _MATCHING / len(self.matched) * (each * shares).sum()

        (x, ends, errors), pull = jax.vjp(
            lambda own: self._forward(self.student, fixed.student | own, _own(specs), ids, error),
            trained,
        )

        def loss(
            x: jax.Array, ends: Params, y: jax.Array, shares: jax.Array, key: Any
        ) -> jax.Array:
            target = decoder.logits(self.teacher.spec, theirs, y)
            if self.probing:
                target = jax.lax.cond(count < self.probing, _drawn, lambda _, x: x, key, target)
            return distillation_loss(decoder.logits(self.student.spec, ends, x), target) @ shares

        def add(sums: Any, chunk: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
            value, (for_x, for_ends) = jax.value_and_grad(loss, (0, 1))(chunk[0], ends, *chunk[1:])
            return jax.tree.map(jnp.add, sums, (value, for_ends)), for_x

        chunks = [*map(self._chunks, (x, y, shares))]
        key = jax.random.fold_in(jax.random.key(count), jax.lax.axis_index(EVERY))
        nothing = jnp.float32(0), jax.tree.map(jnp.zeros_like, ends)
        keys = jax.random.split(key, len(chunks[0]))
        (total, for_ends), for_x = jax.lax.scan(add, nothing, (*chunks, keys))
        for_x = for_x.reshape(-1, x.shape[-1])[: mask.size].reshape(x.shape)
        return total + errors.sum(), pull((for_x, for_ends, jnp.ones_like(errors)))[0]

    @property
    def _mean(self) -> optax.GradientTransformation:
        return compressed_mean(HOSTS, self.gradient_bits)

    def _sent(self, tree: Params, specs: Params) -> dict[str, jax.Array]:
        """The shards that go between hosts as codes. What all devices have must stay equal."""
        placed = paths.flatten(specs)
        return {name: x for name, x in paths.flatten(tree).items() if any(placed[name])}

    def _summed(self, gradients: Params, specs: Params, exchange: Any) -> tuple[Params, Any]:
        """The gradient of a gather has already summed a shard over the devices that share it."""
        gradients = jax.tree.map(
            lambda g, spec: g if any(spec) else jax.lax.psum(g, EVERY), gradients, specs
        )
        if not self.gradient_bits:
            return gradients, exchange
        own = jax.tree.map(lambda x: x[0], exchange)
        means, own = self._mean.update(self._sent(gradients, specs), own)
        sums = {name: x * jax.lax.axis_size(HOSTS) for name, x in means.items()}
        return paths.replace(gradients, sums), jax.tree.map(lambda x: x[None], own)


def _own(specs: tuple[Params, Fixed]) -> Params:
    """Those of the whole student."""
    return specs[1].student | specs[0]


def _drawn(key: jax.Array, logits: jax.Array) -> jax.Array:
    return _CERTAIN * jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1])
