"""One step of joint pruning and quantization. Every stage runs through the same program."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Quantizers, has_quantizers, in_role, read_quantizers
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.pruning.groups import (
    Grouping,
    check_leaves,
    check_quantizers,
    full_widths,
    spread,
    widths_without,
)
from jaxcomp.numerics import bits_leaf, learned, learned_bits
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS
from jaxcomp.qat import fisher, published, regrouping, scalars, support
from jaxcomp.qat.budget import Budget
from jaxcomp.qat.meter import Meter
from jaxcomp.qat.schedule import Moment, Schedule
from jaxcomp.qat.slots import Slots
from jaxcomp.qat.state import GetaState, Progress

STATE_VERSION = 1
Leaves = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    """The settings of a run. If its budget has no `ranges`, bits stay as they are."""

    inner: optax.GradientTransformationExtraArgs
    quantizer_optimizer: optax.GradientTransformationExtraArgs
    groups: Grouping
    schedule: Schedule
    budget: Budget
    published: bool

    def init(self, params: PyTree) -> GetaState:
        weights, quantizers = self._split(params)
        slots = self.budget.slots(quantizers)
        selector, mean_bits = self.budget.selector, self.budget.mean_bits
        if slots and mean_bits is not None and mean_bits < slots.low.max():
            raise ValueError(
                f"mean_bits={mean_bits} is under the lowest width, {slots.low.max():.0f}."
            )
        regrouping.check_widths(self.groups, selector.blocks, quantizers)
        if selector.counts_bits:
            held = self._held(slots, quantizers)
            if held and isinstance(held.low, jax.core.Tracer):
                raise ValueError(
                    f"To check {selector.unit}=, prune reads the widths of LearnedBits, which "
                    "it cannot under jit or eval_shape. Use geta with bits= set to that width."
                )
            selector.check(quantizers, held)
        # One program, where each small operation would otherwise be compiled on its own.
        state = jax.jit(self._initial_state)(quantizers)
        state = state._replace(inner_state=self.inner.init(weights))
        if self._is_nested(params):
            support.check_state("inner", state.inner_state)
            support.check_state("quantizer_optimizer", state.quantizer_state)
        return state

    def _held(self, slots: Slots | None, quantizers: Quantizers) -> Slots | None:
        """Returns the slots with the bits that they may end with. `prune` holds them still."""
        if self.budget.ranges or not slots:
            return slots
        bits: Any = learned_bits.whole_bits(bits_leaf.read(slots.bits(quantizers)), slots.signed)
        bits = bits.astype(jnp.float32)
        return slots._replace(low=bits, high=bits)

    def _initial_state(self, stored: Quantizers) -> GetaState:
        quantizers = scalars.values(stored)
        slots, size = self.budget.slots(quantizers), len(self.groups) + 1
        bits = slots.bits(quantizers) if slots else None
        return GetaState(
            geta_version=jnp.array(STATE_VERSION, jnp.int32),
            count=jnp.zeros((), jnp.int32),
            inner_state=None,
            quantizer_state=scalars.init(self.quantizer_optimizer, quantizers)
            if quantizers
            else None,
            pruned=jnp.zeros(size, bool),
            fading=jnp.zeros(size, bool),
            group_loss=jnp.zeros(size, jnp.float32),
            rounding_loss=jnp.zeros(len(slots.keys), jnp.float32) if slots else None,
            start_bits=bits,
            compression=self._progress(
                0, jnp.zeros(size, bool), quantizers, full_widths(self.groups)
            ),
        )

    def update(
        self, gradients: PyTree, state: GetaState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GetaState]:
        if params is None:
            raise ValueError("geta and prune need the parameters: tx.update(grads, state, params).")
        weight_tree, stored = self._split(params)
        quantizers = scalars.values(stored)
        gradient_tree = gradients["model"] if self._is_nested(params) else gradients
        weights, slots = paths.flatten(weight_tree), self.budget.slots(quantizers)
        now = self.schedule.at(state.count)

        still = {name: jnp.zeros_like(weights[name]) for name in self.groups.state & weights.keys()}
        gradient_tree = paths.replace(gradient_tree, still)
        with support.explained("inner"):
            update_tree, inner_state = self.inner.update(
                gradient_tree, state.inner_state, weight_tree, **extra
            )
        updates = paths.flatten(update_tree) | still
        slopes = paths.flatten(gradient_tree)
        state, bits = self._select(state, now, weights, slopes, updates, quantizers)
        keep = jnp.where(state.fading, 1 - 1 / now.steps_left, 1.0)

        new: Quantizers = {}
        if quantizers:
            pulls = scalars.slopes(stored, read_quantizers(gradients["quant"]))
            with support.explained("quantizer_optimizer"):
                quantizer_state, new = scalars.descend(
                    self.quantizer_optimizer, state.quantizer_state, quantizers, pulls, extra
                )
            state = state._replace(quantizer_state=quantizer_state)
        if slots:
            loss = fisher.rounding_loss(slots, slots.bits(quantizers), slots.bits(pulls))
            state = state._replace(rounding_loss=self._average(state.rounding_loss, loss))
            if self.budget.ranges and self.published:
                bits, updates, keep = self._published(
                    state, now, slots, quantizers, new, weights, updates, keep
                )
            new = _with_bits(new, slots, bits)

        pruned = state.pruned | (state.fading & now.closes)
        updates |= self._fade(weights, updates, jnp.where(pruned, 0.0, keep))
        for name, own in in_role(new, "w").items():
            if name in weights:  # The optimizer may not see a frozen one, such as LoRA's base.
                weight = weights[name] + updates[name]
                own = regrouping.after(self.groups, name, weight, own, pruned)
                new[name]["w"] = learned.following(weight, own)
        changes = scalars.updates(stored, new, ~now.settled)
        state = state._replace(
            count=optax.safe_increment(state.count),
            inner_state=inner_state,
            pruned=pruned,
            fading=state.fading & ~now.closes,
            compression=self._progress(now.stage, pruned, new, widths_without(self.groups, pruned)),
        )
        if not self._is_nested(params):
            return paths.replace(gradients, updates), state
        named = {f"model/{name}".rstrip("/"): update for name, update in updates.items()}
        named |= {f"quant/{name}": update for name, update in paths.flatten(changes).items()}
        return paths.replace(gradients, named), state

    def _is_nested(self, params: PyTree) -> bool:
        return has_quantizers(params) or self.groups.nested

    def _split(self, params: PyTree) -> tuple[PyTree, Quantizers]:
        weights = params["model"] if self._is_nested(params) else params
        quantizers = read_quantizers(params["quant"]) if has_quantizers(params) else {}
        leaves = paths.flatten(weights)
        if paths.packed(weights):
            raise ValueError("A packed model cannot be trained. Train first, and then pack.")
        check_leaves(self.groups, leaves, self.groups.zeroed)
        check_quantizers(self.budget.groups, quantizers)
        if self.budget.ranges and not quantizers:
            raise ValueError(
                "geta needs the params that fake_quantize returned. To only prune, use prune."
            )
        if self.budget.ranges and not self.budget.slots(quantizers):
            raise ValueError(
                "LSQ's widths are fixed, and so are a scheme's. Use prune with them, or "
                "LearnedBits with geta."
            )
        return weights, quantizers

    def _average(self, old: Any, new: jax.Array) -> jax.Array:
        """A moving average that remembers about one pruning period."""
        horizon = max(int(self.schedule.pruning[1] - self.schedule.pruning[0]), 10)
        return jnp.where(jnp.isfinite(new), old + (new - old) / horizon, old).astype(jnp.float32)

    def _select(
        self,
        state: GetaState,
        now: Moment,
        weights: Leaves,
        gradients: Leaves,
        updates: Leaves,
        quantizers: Quantizers,
    ) -> tuple[GetaState, Any]:
        """Chooses the groups to fade, and the default rule's bits, if a period opens now."""
        groups, selector, loss = self.groups, self.budget.selector, state.group_loss
        slots = self._held(self.budget.slots(quantizers), quantizers)
        bits: Any = slots.bits(quantizers) if slots else None
        allocates = bool(self.budget.ranges and not self.published)
        if not self.published:
            loss = self._average(loss, fisher.group_loss(groups, weights, gradients))
        if slots and allocates:
            # The state has them even if a wrapper, such as schedule_free, dilutes the updates.
            log = {"w": state.compression.weight_bits, "x": state.compression.activation_bits}
            bits = jnp.stack([log[role][layer] for layer, role in slots.keys]).astype(jnp.float32)
            bits = jnp.where(now.stage == 1, slots.ceiling(state.start_bits, now.projected), bits)

        def choose() -> tuple[jax.Array, Any]:
            rounding: Any = state.rounding_loss
            bit_score = None
            if self.published:
                score = published.group_scores(groups, weights, updates)
            else:
                within = jnp.clip(bits, slots.low, slots.high) if slots else None
                by_group, by_bit = selector.savings(state.pruned, quantizers, slots, within)
                score = fisher.group_scores(groups, loss, weights, by_group)
                if slots and allocates and selector.counts_bits:
                    bit_score = fisher.bit_scores(slots, rounding, loss, by_bit)
            fading, chosen = selector.choose(
                score, state.pruned, now.period, quantizers, slots, bit_score
            )
            if slots and allocates and not selector.counts_bits:
                macs = groups.costs.macs(widths_without(groups, state.pruned | fading))
                done = (now.period + 1) / self.schedule.periods
                chosen = fisher.allocate_bits(slots, rounding, macs, self.budget.mean_bits, done)
            return fading, chosen if allocates else bits

        fading, bits = jax.lax.cond(now.opens, choose, lambda: (state.fading, bits))
        return state._replace(fading=fading, group_loss=loss), bits

    def _published(
        self,
        state: GetaState,
        now: Moment,
        slots: Slots,
        old: Quantizers,
        new: Quantizers,
        weights: Leaves,
        updates: Leaves,
        keep: jax.Array,
    ) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
        """The published rule's bits, updates and fade: projected descent and the joint step."""
        bits, before = jnp.clip(slots.bits(new), MIN_BITS, MAX_BITS), slots.bits(old)
        ceiling = slots.ceiling(state.start_bits, now.projected)
        bits = jnp.where(now.stage > 0, jnp.clip(bits, slots.low, ceiling), bits)
        bits, rate, handled = published.joint_step(
            self.groups,
            slots,
            _with_bits(new, slots, before),
            bits,
            weights,
            updates,
            state.fading,
            now.steps_left,
        )
        bits = jnp.where(now.settled, jnp.rint(jnp.where(now.stage == 3, before, bits)), bits)
        rate = jnp.where(handled, rate, 0)
        updates = published.forget(
            self.groups, _with_bits(new, slots, bits), weights, updates, rate
        )
        return bits, updates, jnp.where(handled, 1.0, keep)

    def _fade(self, weights: Leaves, updates: Leaves, keep: jax.Array) -> dict[str, jax.Array]:
        """Returns updates that scale each group's new value by `keep`. Zero gives exactly zero."""
        faded = {}
        for name in self.groups.zeroed:
            x, update = weights[name], updates[name]
            factor: Any = math.prod(spread(self.groups, name, x, keep))
            target = jnp.where(factor == 0, 0, (x.astype(jnp.float32) + update) * factor)
            dtype = jnp.promote_types(update.dtype, x.dtype)
            faded[name] = jnp.where(factor == 1, update, (target - x).astype(dtype))
        return faded

    def _progress(
        self, stage: Any, pruned: jax.Array, quantizers: Quantizers, left: jax.Array
    ) -> Progress:
        by_role: dict[str, dict[str, jax.Array]] = {"w": {}, "x": {}}
        for layer, roles in quantizers.items():
            for role, own in roles.items():
                if not learned.learns_bits(own):
                    by_role[role][layer] = jnp.int32(learned.bits_of(own, True))
        if slots := self.budget.slots(quantizers):
            whole = learned_bits.whole_bits(slots.bits(quantizers), slots.signed)
            for (layer, role), bits in zip(slots.keys, whole, strict=True):
                by_role[role][layer] = bits
        return Progress(
            jnp.asarray(stage, jnp.int32),
            pruned.sum(dtype=jnp.float32) / max(len(self.groups), 1),
            Meter("macs", self.groups, {}, None)(left),
            by_role["w"],
            by_role["x"],
        )


def _with_bits(quantizers: Quantizers, slots: Slots, bits: jax.Array) -> Quantizers:
    result = jax.tree.map(lambda leaf: leaf, quantizers)
    for (layer, role), value in zip(slots.keys, jnp.unstack(bits.astype(jnp.float32)), strict=True):
        result[layer][role]["bits"] = value
    return result
