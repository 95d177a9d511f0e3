"""One step of joint pruning and quantization. Every stage runs through the same program."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.pruning.groups import (
    Grouping,
    check_leaves,
    check_quantizers,
    full_widths,
    spread,
    widths_without,
)
from jaxcomp.graph.quant_tree import Quantizers, has_quantizers, in_role, read_quantizers
from jaxcomp.numerics import bits_leaf, learned, learned_bits, learned_format, stacking
from jaxcomp.numerics.learned_bits import MAX_BITS, MIN_BITS
from jaxcomp.qat import fisher, published, regrouping, scalars, support
from jaxcomp.qat.budget import Budget
from jaxcomp.qat.meter import Meter
from jaxcomp.qat.schedule import Moment, Schedule
from jaxcomp.qat.slots import Slots
from jaxcomp.qat.stacks import Stacks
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
            held = slots and self._held(slots, lambda: bits_leaf.read(slots.bits(quantizers)))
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

    def _held(self, slots: Slots, present: Callable[[], jax.Array]) -> Slots:
        """Returns the slots with the bits that they may end with. `prune` holds them still."""
        if self.budget.ranges:
            return slots
        bits: Any = learned_bits.whole_bits(present(), slots.signed).astype(jnp.float32)
        return slots._replace(low=bits, high=bits)

    def _initial_state(self, stored: Quantizers) -> GetaState:
        stacks, slots, size = Stacks(stored), self.budget.slots(stored), len(self.groups) + 1
        values = scalars.values(stacks.stack(stored))
        bits = stacks.bits(values, slots) if slots else None
        return GetaState(
            geta_version=jnp.array(STATE_VERSION, jnp.int32),
            count=jnp.zeros((), jnp.int32),
            inner_state=None,
            quantizer_state=scalars.init(self.quantizer_optimizer, stacks.unstack(values))
            if stored
            else None,
            pruned=jnp.zeros(size, bool),
            fading=jnp.zeros(size, bool),
            group_loss=jnp.zeros(size, jnp.float32),
            rounding_loss=jnp.zeros(len(slots.keys), jnp.float32) if slots else None,
            start_bits=bits,
            compression=self._progress(
                0, jnp.zeros(size, bool), stored, bits, full_widths(self.groups)
            ),
        )

    def update(
        self, gradients: PyTree, state: GetaState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GetaState]:
        if params is None:
            raise ValueError("geta and prune need the parameters: tx.update(grads, state, params).")
        weight_tree, stored = self._split(params)
        weights = paths.flatten(weight_tree)
        stacks, slots = Stacks(stored, weights), self.budget.slots(stored)
        leaves = stacks.stack(stored)
        old = scalars.values(leaves)
        before = stacks.bits(old, slots) if slots else None
        gradient_tree = gradients["model"] if self._is_nested(params) else gradients
        now = self.schedule.at(state.count)

        still = {name: jnp.zeros_like(weights[name]) for name in self.groups.state & weights.keys()}
        gradient_tree = paths.replace(gradient_tree, still)
        with support.explained("inner"):
            update_tree, inner_state = self.inner.update(
                gradient_tree, state.inner_state, weight_tree, **extra
            )
        updates = paths.flatten(update_tree) | still
        slopes = paths.flatten(gradient_tree)
        state, bits = self._select(state, now, weights, slopes, updates, stored, before)
        keep = jnp.where(state.fading, 1 - 1 / now.steps_left, 1.0)

        new: Quantizers = {}
        if stored:
            pulls = scalars.slopes(leaves, stacks.stack(read_quantizers(gradients["quant"])))
            with support.explained("quantizer_optimizer"):
                quantizer_state, new = scalars.descend(
                    self.quantizer_optimizer, stacks, state.quantizer_state, old, pulls, extra
                )
            state = state._replace(quantizer_state=quantizer_state)
        if slots and before is not None:
            loss = fisher.rounding_loss(slots, before, stacks.bits(pulls, slots))
            state = state._replace(rounding_loss=self._average(state.rounding_loss, loss))
            if self.budget.ranges and self.published:
                bits, updates, keep = self._published(
                    state, now, slots, stacks, before, new, weights, updates, keep
                )
            new = stacks.with_bits(new, slots, bits)

        pruned = state.pruned | (state.fading & now.closes)
        updates |= self._fade(weights, updates, jnp.where(pruned, 0.0, keep))
        moved = {name: weights[name] + updates[name] for name in stored.keys() & weights.keys()}
        new = self._following(stacks, new, moved, pruned)
        changes = stacks.unstack(scalars.updates(leaves, new, ~now.settled))
        state = state._replace(
            count=optax.safe_increment(state.count),
            inner_state=inner_state,
            pruned=pruned,
            fading=state.fading & ~now.closes,
            compression=self._progress(
                now.stage, pruned, stored, bits, widths_without(self.groups, pruned)
            ),
        )
        if not self._is_nested(params):
            return paths.replace(gradients, updates), state
        named = {f"model/{name}".rstrip("/"): update for name, update in updates.items()}
        named |= {f"quant/{name}": update for name, update in paths.flatten(changes).items()}
        return paths.replace(gradients, named), state

    def _following(
        self, stacks: Stacks, stacked: Quantizers, weights: Leaves, pruned: jax.Array
    ) -> Quantizers:
        """Widens the grids that weights have outgrown. `weights` may lack frozen ones."""
        result = jax.tree.map(lambda leaf: leaf, stacked)
        for name, own in in_role(stacked, "w").items():
            if layers := stacks.members.get((name, "w")):
                if layers[0] in weights:
                    result[name]["w"] = learned.following([weights[n] for n in layers], own)
            elif name in weights:
                own = regrouping.after(self.groups, name, weights[name], own, pruned)
                result[name]["w"] = learned_format.following(weights[name], own)
        return result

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
        before: Any,
    ) -> tuple[GetaState, Any]:
        """Chooses the groups to fade, and the default rule's bits, if a period opens now."""
        groups, selector, loss = self.groups, self.budget.selector, state.group_loss
        slots, bits = self.budget.slots(quantizers), before
        slots = slots and self._held(slots, lambda: before)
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
        stacks: Stacks,
        before: jax.Array,
        new: Quantizers,
        weights: Leaves,
        updates: Leaves,
        keep: jax.Array,
    ) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
        """The published rule's bits, updates and fade: projected descent and the joint step."""
        bits = jnp.clip(stacks.bits(new, slots), MIN_BITS, MAX_BITS)
        ceiling = slots.ceiling(state.start_bits, now.projected)
        bits = jnp.where(now.stage > 0, jnp.clip(bits, slots.low, ceiling), bits)
        bits, rate, handled = published.joint_step(
            self.groups,
            slots,
            stacks.unstack(stacks.with_bits(new, slots, before)),
            bits,
            weights,
            updates,
            state.fading,
            now.steps_left,
        )
        bits = jnp.where(now.settled, jnp.rint(jnp.where(now.stage == 3, before, bits)), bits)
        rate = jnp.where(handled, rate, 0)
        updates = published.forget(
            self.groups, stacks.unstack(stacks.with_bits(new, slots, bits)), weights, updates, rate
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
        self, stage: Any, pruned: jax.Array, quantizers: Quantizers, bits: Any, left: jax.Array
    ) -> Progress:
        by_role: dict[str, dict[str, jax.Array]] = {"w": {}, "x": {}}
        for layer, roles in quantizers.items():
            for role, own in roles.items():
                if not learned.learns_bits(own):
                    by_role[role][layer] = jnp.int32(learned.bits_of(own, True))
        if slots := self.budget.slots(quantizers):
            whole = learned_bits.whole_bits(bits, slots.signed)
            for (layer, role), each in zip(slots.keys, stacking.unstack(whole), strict=True):
                by_role[role][layer] = each
        return Progress(
            jnp.asarray(stage, jnp.int32),
            pruned.sum(dtype=jnp.float32) / max(len(self.groups), 1),
            Meter("macs", self.groups, {}, None)(left),
            by_role["w"],
            by_role["x"],
        )
