"""Physically removes the groups that training has zeroed."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths, probe
from jaxcomp.graph.groups import Groups, check_leaves, check_offsets, sum_by_group
from jaxcomp.graph.model import Compressed, as_compressed
from jaxcomp.graph.paths import PyTree
from jaxcomp.graph.trace import Apply
from pallas_kernels.sharding import replicated


def shrink(apply: Apply, params: PyTree, groups: Groups) -> tuple[Apply, PyTree]:
    """Removes every group whose parameters are all zero.

    The result computes what the zeroed model did, at any batch size and in any mode, and can be
    trained further. It is compared with the zeroed model before it is returned.

    Args:
      apply: the model, quantized or not.
      params: its parameters and running state, after training with `geta` or `prune`.
      groups: from `find_groups` on this model.

    Returns:
      The narrower model and its parameters, in the same tree.
    """
    model = as_compressed("shrink", apply, params)
    model = dataclasses.replace(model, state=model.state | groups._state, example=groups._example)
    weights, quantizers = model.split(params)
    leaves = paths.flatten(weights)
    if paths.packed(weights):
        raise ValueError("This model is packed. Call shrink first, and then pack.")
    check_leaves(groups, leaves, groups._cut)
    check_offsets(groups, quantizers)

    alive = _alive(groups, leaves)
    if alive.all():
        warnings.warn(
            "No group is zero, so shrink removed nothing. The run may have stopped early, these "
            "weights may be an average, or a transform may follow geta or prune in the chain.",
            stacklevel=2,
        )
        return model, params
    kept, by_step = ({k: dict(v) for k, v in each.items()} for each in (model.kept, model.by_step))
    indices: dict[str, dict[int, np.ndarray]] = {}
    for name, axes in groups._cut.items():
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

    def take(array: jax.Array, axes: dict[int, np.ndarray]) -> jax.Array:
        array = replicated(array)
        for axis, index in axes.items():
            if array.ndim and array.shape[axis] > 1:
                array = jnp.take_along_axis(array, index, axis, mode="clip")
        return array

    @jax.jit
    def cut(leaves: dict[str, Any], quantizers: dict[str, Any]) -> Any:
        for name, axes in indices.items():
            leaves[name] = take(leaves[name], axes)
            for key, scalar in (scalars := quantizers.get(name, {}).get("w", {})).items():
                scalars[key] = take(scalar, axes)
        return leaves, quantizers

    leaves, quantizers = cut(leaves, quantizers)
    small = dataclasses.replace(model, kept=kept, by_step=by_step)
    small_params = model.join(paths.replace(weights, leaves), quantizers)
    _verify(model, params, small, small_params, groups)
    return small, small_params


def _alive(groups: Groups, leaves: Mapping[str, Any]) -> np.ndarray:
    @jax.jit
    def inspect(leaves: dict[str, Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
        nonzero = sum_by_group(groups, {name: leaf != 0 for name, leaf in leaves.items()})
        return nonzero > 0, {name: jnp.isfinite(leaf).all() for name, leaf in leaves.items()}

    nonzero, finite = jax.device_get(inspect({name: leaves[name] for name in groups._zeroed}))
    if broken := [name for name in finite if not finite[name]]:
        raise ValueError(f"{broken[0]} holds a NaN or an infinity, so training has diverged.")
    alive = np.array(nonzero)
    alive[-1] = True
    families = np.split(alive, np.cumsum([family.size for family in groups.families], dtype=int))
    for family, depth in zip(families, groups._depths, strict=False):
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
    model: Compressed, params: PyTree, small: Compressed, small_params: PyTree, groups: Groups
) -> None:
    graph = model.analyse(model.split(params)[0], groups._example).graph
    before = probe.response(model, params, groups._example)
    after = probe.response(small, small_params, groups._example)
    if not probe.agree(before, after, probe.tolerance(graph)):
        raise RuntimeError(
            f"Removing the zero groups would change outputs by {abs(before - after).max():.3g}. "
            "Check that running state is marked with state=, or exclude layers in find_groups."
        )
