"""The state of `geta` and `prune`, and the part of it that users log."""

from typing import Any, NamedTuple

import jax
import optax

from jaxcomp.graph import hosts
from jaxcomp.graph.runs import Choice
from jaxcomp.qat.schedule import STAGES


class Progress(NamedTuple):
    """How far compression has come. The fields are scalar arrays, so it can be read under jit.

    Attributes:
      stage: 0 for warm-up, 1 for projection, 2 for pruning and 3 for cool-down.
      sparsity: the share of groups that are zero.
      macs: the share of MACs that `shrink` would leave.
      weight_bits: by layer, the bits of its weight.
      activation_bits: by layer, the bits of its input.
    """

    stage: jax.Array
    sparsity: jax.Array
    macs: jax.Array
    weight_bits: dict[str, jax.Array]
    activation_bits: dict[str, jax.Array]

    @property
    def stage_name(self) -> str:
        """The stage in words. It cannot be read under jit."""
        return STAGES[int(self.stage)]

    def __str__(self) -> str:
        parts = [self.stage_name, f"{float(self.sparsity):.0%} pruned"]
        parts.append(f"{float(self.macs):.0%} of MACs left")
        for name, bits in (("weights", self.weight_bits), ("inputs", self.activation_bits)):
            if used := sorted(map(int, bits.values())):
                ends = dict.fromkeys((str(used[0]), str(used[-1])))
                parts.append(f"{name} {'-'.join(ends)} bits")
        return ", ".join(parts)


class GetaState(NamedTuple):
    """Vectors over groups have a spare last entry. Those over quantizers are None without any."""

    geta_version: jax.Array  # of this layout, for checkpoints
    count: jax.Array  # type: ignore[assignment]
    inner_state: optax.OptState
    quantizer_state: optax.OptState
    pruned: jax.Array
    fading: jax.Array
    group_loss: jax.Array
    rounding_loss: jax.Array | None
    start_bits: jax.Array | None
    compression: Progress

    def _choice(self) -> Choice:
        log = jax.tree.map(hosts.whole, progress(self))
        pruned, count = map(hosts.whole, jax.tree.leaves((self.pruned, self.count)))
        bits = jax.tree.map(int, {"w": log.weight_bits, "x": log.activation_bits})
        return Choice(pruned, bits, int(count), log.stage_name == STAGES[-1])


def progress(opt_state: Any) -> Progress:
    """Reads the stage, sparsity and bits from an optimizer state.

    Args:
      opt_state: any tree that holds the state of one `geta` or `prune`, such as a chain's state, a
        `TrainState` or an `nnx.Optimizer`.

    Examples:
      >>> jaxcomp.progress(tx.init(params)).stage_name
      'warm-up'
    """

    def is_progress(node: Any) -> bool:
        return isinstance(node, Progress)

    found = list(filter(is_progress, jax.tree.leaves(opt_state, is_leaf=is_progress)))
    if len(found) != 1:
        raise ValueError(f"Expected the state of one geta or prune, but found {len(found)}.")
    # NNX boxes each array of an optimizer's state in a variable.
    return jax.tree.map(
        lambda box: jax.tree.leaves(box)[0],
        found[0],
        is_leaf=lambda node: not isinstance(node, Progress | dict),
    )
