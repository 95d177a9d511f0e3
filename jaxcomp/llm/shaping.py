"""Prunes a language model only to shapes that its config can express, and reads those shapes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import paths
from jaxcomp.graph.pruning import find_groups as tracing
from jaxcomp.graph.pruning.groups import Groups, family_numbers, grouping_of
from jaxcomp.graph.pruning.merge import Alike, merged
from jaxcomp.graph.trace import Apply
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.models import resizing
from jaxcomp.llm.models.config import Json
from jaxcomp.llm.models.dense import Params, times

# The dimensions whose channels can be faded to zero. The others are dropped whole.
CHANNELS = "mlp", "heads", "residual"
_OUTSIDE = "it is in none of the dimensions that are pruned"
_IN_BLOCK = re.compile(r"^layers/\d+/")


def _tensor(leaf: str) -> str:
    """A leaf's name in `Dimension.axes`."""
    return _IN_BLOCK.sub("", leaf).replace("/", ".")


def find_groups(
    raw: Json, apply: Apply, params: Params, stops: Mapping[str, Iterable[int]]
) -> Groups:
    """Returns one family for each dimension in `stops`, which can end only with those sizes."""
    if others := [name for name in stops if name not in CHANNELS]:
        raise ValueError(f"Training cannot fade {others[0]} out. Use jaxcomp.llm.drop for those.")
    tokens = jax.ShapeDtypeStruct((1, 2), jnp.int32)
    groups = tracing.find_groups(apply, params, tokens, through_norms="residual" in stops)
    grouping, known = grouping_of(groups), resizing.dimensions(raw)
    family, sizes = family_numbers(grouping), sizes_of(raw, grouping.shapes)
    sets = []
    for name, allowed in stops.items():
        found = [
            family[numbers].ravel()
            for leaf, axes in grouping.cut.items()
            for axis, numbers in axes.items()
            if known[name].axes.get(_tensor(leaf)) == axis - numbers.ndim
        ]
        members = np.setdiff1d(np.concatenate([[], *found]), len(groups.families)).astype(int)
        if not len(members):
            raise ValueError(f"No channel of this model's {name} can be pruned.\n{groups}")
        sets.append(Alike(members.tolist(), sizes[name], tuple(allowed)))
    return merged(groups, sets, _OUTSIDE)


def sizes_of(raw: Json, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Reads the size of each dimension of channels from the shapes of a model's leaves."""
    full, sizes = resizing.tensors(raw), {}
    for name, (size, axes) in resizing.dimensions(raw).items():
        found = {
            shape[axes[tensor]] * size // full[tensor][axes[tensor]]: leaf
            for leaf, shape in shapes.items()
            if (tensor := _tensor(leaf)) in axes
        }
        if len(found) > 1:
            (a, first), (b, second) = [*found.items()][:2]
            raise ValueError(
                f"A config.json has one size for {name}, but it is {a} in {first} and {b} in "
                f"{second}. Prune with the groups of jaxcomp.llm.find_groups, or use jaxcomp.save."
            )
        if name in CHANNELS:
            (sizes[name],) = found
    return sizes


def narrowed(checkpoint: Checkpoint, params: Params) -> tuple[Checkpoint, Params]:
    """Returns the plain model that computes what a shrunk one does."""
    raw, leaves = checkpoint.raw_config, paths.flatten(params)
    full = resizing.dimensions(raw)
    sizes = sizes_of(raw, {name: leaf.shape for name, leaf in leaves.items()})
    small = checkpoint.resized({n: size for n, size in sizes.items() if size != full[n].size})
    resizing.check(small.raw_config)
    changed: dict[str, Any] = {}
    if (factor := resizing.norm_factor(checkpoint.config, small.config)) != 1:
        norms = resizing.residual_norms(small.config)
        changed = {name: times(x, factor) for name, x in leaves.items() if _tensor(name) in norms}
    return small, paths.replace(params, changed)
