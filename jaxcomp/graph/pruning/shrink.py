"""Physically removes the groups that training has pruned."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts, paths, probe, runs
from jaxcomp.graph.compressed import Compressed, as_compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.placement import sharding_like
from jaxcomp.graph.pruning.groups import (
    Grouping,
    Groups,
    check_leaves,
    check_quantizers,
    family_numbers,
    grouping_of,
    spread,
    sum_by_group,
)
from jaxcomp.graph.quant_tree import Quantizers, in_role
from jaxcomp.graph.trace import Apply
from jaxcomp.numerics import learned, learned_format
from pallas_kernels.sharding import replicated


def shrink(
    apply: Apply,
    params: PyTree,
    groups: Groups,
    *,
    opt_state: Any = None,
    unfinished: bool = False,
) -> tuple[Apply, PyTree]:
    """Removes the groups that `geta` or `prune` chose, or raises if the run has not met its budget.

    The result computes what the zeroed model did, at any batch size and in any mode, and can be
    trained further. It is compared with the zeroed model before it is returned. An array stays
    sharded where its new shape allows it.

    Args:
      apply: the model, quantized or not.
      params: its parameters and running state, after training with `geta` or `prune`.
      groups: from `find_groups` on this model. They remember the budget of each run on them.
      opt_state: any tree that holds the run's optimizer state, such as a `TrainState`. The groups
        and bits that it chose are then applied to `params`, which may be an average. Without
        it, the groups go whose parameters are zero, or in a long average next to zero.
      unfinished: remove what has been pruned so far, even if that is nothing or too little.

    Returns:
      The narrower model and its parameters, in the same tree.

    Examples:
      >>> apply, params = jaxcomp.shrink(apply, params, groups, opt_state=opt_state)
      >>> y = jax.jit(apply)(params, x)
    """
    model = as_compressed("shrink", apply, params)
    grouping = grouping_of(groups)
    model = dataclasses.replace(model, state=model.state | grouping.state, example=grouping.example)
    model = model.settled(params)
    weights, quantizers = model.split(params)
    leaves = paths.flatten(weights)
    if paths.packed(weights):
        raise ValueError("This model is packed. Call shrink first, and then pack.")
    check_leaves(grouping, leaves, grouping.cut)
    check_quantizers(grouping, quantizers)

    size = _sizes(grouping, leaves)
    bits: Mapping[str, Mapping[str, int]] = {}
    if opt_state is None:
        under = functools.partial(_under, grouping, size)
        gone = under(0) if unfinished else runs.finished_choice(grouping.budgets, under, quantizers)
        alive = ~gone
    else:
        choice = runs.choice_in(opt_state, grouping.budgets, unfinished)
        _check_choice(choice, grouping, quantizers)
        alive, bits = _alive(grouping, ~choice.pruned), choice.bits
        leaves |= _zeroed(grouping, leaves, alive)
    quantizers = {
        layer: {r: learned.with_bits(own, bits.get(r, {}).get(layer)) for r, own in roles.items()}
        for layer, roles in quantizers.items()
    }
    params = model.join(paths.replace(weights, leaves), quantizers)
    if alive.all():
        return model, params
    kept, by_step = ({k: dict(v) for k, v in each.items()} for each in (model.kept, model.by_step))
    indices: dict[str, dict[int, np.ndarray]] = {}
    for name, axes in grouping.cut.items():
        for axis, numbers in axes.items():
            if not alive[numbers].all():
                rows = np.moveaxis(numbers, axis, -1)
                steps = rows.reshape(-1, rows.shape[-1])
                survivors = _survivors(steps, alive).reshape(*rows.shape[:-1], -1)
                indices.setdefault(name, {})[axis] = np.moveaxis(survivors, -1, axis)
                mask = kept.setdefault(name, {}).get(axis, np.ones(rows.shape[-1], bool)).copy()
                if (apart := (steps != steps[0]).any(0)).any():
                    own = by_step.setdefault(name, {}).get(axis, np.zeros_like(mask)).copy()
                    own[mask] |= apart
                    by_step[name][axis] = own
                mask[mask.copy()] = alive[steps[0]]
                kept[name][axis] = mask

    leaves, quantizers = _cut(leaves, quantizers, indices)
    small = dataclasses.replace(model, kept=kept, by_step=by_step)
    small_params = model.join(paths.replace(weights, leaves), quantizers)
    _verify(model, params, small, small_params, grouping)
    return small, small_params


def _cut(
    leaves: Mapping[str, Any],
    quantizers: Quantizers,
    indices: Mapping[str, Mapping[int, np.ndarray]],
) -> tuple[dict[str, Any], Quantizers]:
    """Keeps the given indices of each leaf's axes, and of its per-channel scalars."""

    def take(array: jax.Array, axes: Mapping[int, np.ndarray]) -> jax.Array:
        array = replicated(array)
        for axis, index in axes.items():
            if array.ndim and array.shape[axis] > 1:
                array = jnp.take_along_axis(array, index, axis, mode="clip")
        return array

    def cut(leaves: dict[str, Any], quantizers: Quantizers) -> Any:
        for name, axes in indices.items():
            leaves[name] = take(leaves[name], axes)
            scalars = quantizers.get(name, {}).get("w", {})
            if learned_format.has_format(scalars):
                whole = jax.tree.map(replicated, scalars)
                quantizers[name]["w"] = learned_format.cut(whole, leaves[name].shape, axes)
            else:
                scalars.update({key: take(scalar, axes) for key, scalar in scalars.items()})
        return leaves, quantizers

    both = dict(leaves), quantizers
    shapes, old = jax.eval_shape(cut, *both), paths.flatten(both)
    placed = {name: sharding_like(old[name], x.shape) for name, x in paths.flatten(shapes).items()}
    shardings = paths.replace(shapes, placed)
    return jax.jit(cut, out_shardings=shardings)(*both)


def _check_choice(choice: runs.Choice, groups: Grouping, quantizers: Quantizers) -> None:
    if len(choice.pruned) != len(groups) + 1:
        raise ValueError(
            f"opt_state is of a run on {len(choice.pruned) - 1} groups, not on these {len(groups)}."
        )
    if any(in_role(quantizers, role).keys() - choice.bits[role].keys() for role in "wx"):
        raise ValueError("opt_state is of a run on a model with other quantizers than this one.")


def _sizes(groups: Grouping, leaves: Mapping[str, Any]) -> np.ndarray:
    """Returns the sum of each group's magnitudes."""

    @jax.jit
    def inspect(leaves: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
        finite = jnp.array([jnp.isfinite(leaves[name]).all() for name in groups.zeroed])
        return sum_by_group(groups, jax.tree.map(jnp.abs, leaves)), finite

    size, finite = map(hosts.whole, inspect({name: leaves[name] for name in groups.zeroed}))
    if broken := [name for name, fine in zip(groups.zeroed, finite, strict=True) if not fine]:
        raise ValueError(f"{broken[0]} holds a NaN or an infinity, so training has diverged.")
    return size


def _under(groups: Grouping, size: np.ndarray, share: float) -> np.ndarray:
    """Marks the groups that can go, of those that are at most a share of their family's largest."""
    family, largest = family_numbers(groups), np.zeros(len(groups.families) + 1)
    np.maximum.at(largest, family, size)
    return ~_alive(groups, size > share * largest[family])


def _zeroed(groups: Grouping, leaves: Mapping[str, Any], alive: np.ndarray) -> dict[str, jax.Array]:
    """Returns the leaves that produce channels, with zeros for the groups that go."""

    def zero(leaves: dict[str, Any]) -> dict[str, jax.Array]:
        for name in leaves:
            for keep in spread(groups, name, leaves[name], jnp.asarray(alive)):
                leaves[name] = jnp.where(keep, leaves[name], 0)
        return leaves

    own = {name: leaves[name] for name in groups.zeroed}
    shardings = {name: sharding_like(leaf, leaf.shape) for name, leaf in own.items()}
    return jax.jit(zero, out_shardings=shardings)(own)


def _alive(groups: Grouping, wanted: np.ndarray) -> np.ndarray:
    """Returns the groups that stay: the wanted ones, and any that a layer cannot do without."""
    alive = wanted.copy()
    alive[-1] = True
    families = np.split(alive, np.cumsum([family.size for family in groups.families], dtype=int))
    for family, depth in zip(families, groups.depths, strict=False):
        # The steps of a scan end equally wide, so some may have to keep zero groups.
        steps = family.reshape(depth, -1)
        short = max(steps.sum(1).max(), 1) - steps.sum(1, keepdims=True)
        steps |= np.cumsum(~steps, axis=1) <= short
    return alive


def _survivors(steps: np.ndarray, alive: np.ndarray) -> np.ndarray:
    """Returns the indices that each step of a scan keeps, given its groups on one axis.

    The model records the first step's alone. The groups of the others take the places of those.
    """
    kept = [np.flatnonzero(alive[numbers]) for numbers in steps]
    by_group = [k[np.argsort(n[k], kind="stable")] for k, n in zip(kept, steps, strict=True)]
    return np.stack(by_group)[:, np.argsort(by_group[0])]


def _verify(
    model: Compressed, params: PyTree, small: Compressed, small_params: PyTree, groups: Grouping
) -> None:
    graph = model.analyse(model.split(params)[0], groups.example).graph
    before = probe.response(model, params, groups.example)
    after = probe.response(small, small_params, groups.example)
    if not probe.agree(before, after, probe.tolerance(graph)):
        raise RuntimeError(
            f"Removing the zero groups would change outputs by {abs(before - after).max():.3g}. "
            "Check that running state is marked with state=, or exclude layers in find_groups."
        )
