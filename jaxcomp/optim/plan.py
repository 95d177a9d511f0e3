"""The bytes that training keeps on each device, from shapes alone."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics.counts import whole_number
from jaxcomp.optim import boxes

_LAYER_NAMES = "layer", "layers"


@dataclasses.dataclass(frozen=True)
class TrainingPlan:
    """Bytes on each device. Activations and the compiler's temporaries are not among them.

    Attributes:
      devices: how many share the model.
      parameter_bytes: its share of the parameters.
      gradient_bytes: its share of the gradients, which have the parameters' dtypes.
      state_bytes: its share of the optimizer's state.
      gathered_bytes: the parameters that a fully sharded step holds whole while it uses them.
      blocks: how many it found to gather in turn. With none, the whole model counts as gathered.
    """

    devices: int
    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int
    gathered_bytes: int
    blocks: int
    # The part of the total that shrinks with more devices.
    _split_bytes: int = dataclasses.field(repr=False)

    @property
    def total_bytes(self) -> int:
        """The sum of the four parts."""
        return self.parameter_bytes + self.gradient_bytes + self.state_bytes + self.gathered_bytes

    def devices_to_fit(self, limit_bytes: float) -> float:
        """The number of devices, not rounded, at which the total falls to a limit, or infinity.

        It splits only what this plan splits, so ask a plan whose `devices` divides the model.
        """
        room = limit_bytes - (self.total_bytes - self._split_bytes)
        needed = self._split_bytes * self.devices
        return math.inf if room < 0 or (needed and not room) else max(needed / (room or 1), 1.0)

    def __str__(self) -> str:
        rows = {
            "Parameters": self.parameter_bytes,
            "Gradients": self.gradient_bytes,
            "Optimizer state": self.state_bytes,
            "Gathered": self.gathered_bytes,
            "Total": self.total_bytes,
        }
        lines = (f"{name:<16}{size / 2**30:>10,.3f} GiB" for name, size in rows.items())
        note = ["No blocks were found. If the layers are scanned, name them in stacked=."]
        note *= self.gathered_bytes > 0 and not self.blocks
        return "\n".join([f"On each device of {self.devices}, without activations:", *lines, *note])


def plan_training(
    params: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    devices: int = 1,
    sharded: bool = False,
    gathered_blocks: int = 3,
    stacked: str | Iterable[str] = (),
) -> TrainingPlan:
    """Returns what each device holds in training. Nothing is allocated.

    A sharded parameter is split along any axis that `devices` divides, and so is state that
    mirrors it. All other state, such as Adafactor's factors, counts in full.

    Args:
      params: arrays, or their shapes from `jax.eval_shape`.
      optimizer: any optax transform.
      devices: how many there are.
      sharded: whether the model is fully sharded, or else replicated.
      gathered_blocks: how many blocks a sharded step holds whole at once, beside one block's share
        of gradients and all that lies outside the blocks. Blocks are numbered neighbours, such as
        "layers/0" or "Block_1", and the layers of a stack.
      stacked: patterns for leaves whose first axis is a stack of blocks, unless Flax names it
        "layers".

    Examples:
      >>> plan = jaxcomp.memory.plan_training(params, optax.adam(1e-3), devices=8, sharded=True)
    """
    devices = whole_number("devices", devices, 1)
    gathered_blocks = whole_number("gathered_blocks", gathered_blocks, 0)
    params = jax.eval_shape(lambda same: same, params)
    weights, state = paths.flatten(params), paths.flatten(jax.eval_shape(optimizer.init, params))
    divisible = (name for name, w in weights.items() if any(n % devices == 0 for n in w.shape))
    shapes = {name: weights[name].shape for name in divisible if sharded}

    def is_split(name: str, leaf: Any) -> bool:
        """State that mirrors a parameter has a name that ends with the parameter's."""
        parts = name.split("/")
        return any(shapes.get("/".join(parts[i:])) == leaf.shape for i in range(len(parts) + 1))

    def share(leaves: dict[str, Any]) -> tuple[int, int]:
        split = sum(_bytes(leaf) for name, leaf in leaves.items() if is_split(name, leaf))
        return sum(map(_bytes, leaves.values())) - split + split // devices, split // devices

    (own, own_split), (own_state, state_split) = share(weights), share(state)
    block, count, outside = _blocks(params, stacked) if sharded else (0, 0, 0)
    gathered = min(gathered_blocks, count) * block + block // devices + outside
    split = 2 * own_split + state_split + block // devices
    return TrainingPlan(devices, own, own, own_state, gathered, count, split)


def _bytes(leaf: Any) -> int:
    return leaf.size * leaf.dtype.itemsize


def _numberings(name: str) -> list[tuple[str, int]]:
    """Each number in a name, with all before it. The one with most neighbours names a block."""
    found = [(name[: match.start()], int(match[0])) for match in re.finditer(r"\d+", name)]
    return found or [(name, 0)]


def _blocks(params: PyTree, stacked: str | Iterable[str]) -> tuple[int, int, int]:
    """Returns the bytes of the largest block, the number of blocks, and the bytes outside them."""
    leaves = boxes.flatten(params)
    first_axis = paths.matching(stacked, leaves)
    families: dict[Any, dict[Any, int]] = collections.defaultdict(collections.Counter)
    numbers = collections.defaultdict(set)
    for stem, number in (each for name in leaves for each in _numberings(name)):
        numbers[stem].add(number)
    for name, leaf in leaves.items():
        array = boxes.value(leaf)
        axes = [axis for axis, each in enumerate(boxes.names(leaf)) if each in _LAYER_NAMES]
        if axes or name in first_axis:
            depth = array.shape[axes[0] if axes else 0]
            for number in range(depth):
                families[depth][number] += _bytes(array) // depth
        else:
            stem, number = max(_numberings(name), key=lambda each: len(numbers[each[0]]))
            families[stem][number] += _bytes(array)
    blocks = [size for each in families.values() if len(each) > 1 for size in each.values()]
    outside = sum(_bytes(leaf) for leaf in jax.tree.leaves(params)) - sum(blocks)
    return max(blocks, default=0), len(blocks), outside
