"""What `shrink` learns of a run of `geta` or `prune`: from its state, or else from its budget."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph import hosts
from jaxcomp.graph.quant_tree import Quantizers
from jaxcomp.numerics import bits_leaf

# Shares of a family's largest group. A moving average takes pruned groups under both, in time.
_FORGOTTEN = 1e-6  # Such a group counts as zero, if the budget needs it.
_UNTRAINED = 1e-9  # Training alone seldom leaves one so small.

_LOOK = "To look at an unfinished run, pass unfinished=True."
_HINT = (
    "If the run finished, and these weights are an average or were changed after geta or prune "
    "zeroed them, pass the optimizer's state as opt_state=. If it stopped early, train on: steps= "
    f"counts applied updates, so divide it by any MultiSteps. {_LOOK}"
)


class Choice(NamedTuple):
    """What a run has decided so far."""

    pruned: np.ndarray  # by group, with the spare entry
    bits: Mapping[str, Mapping[str, int]]  # by role and layer
    updates: int  # that it has applied
    cooling: bool  # whether any of them came after pruning


@runtime_checkable
class RunState(Protocol):
    def _choice(self) -> Choice: ...


class Budget(Protocol):
    """Where a run ends. `gone` marks groups, and has the spare entry."""

    @property
    def last_cut(self) -> int:
        """The number of updates after which groups and bits are fixed."""

    def excess(self, gone: np.ndarray, quantizers: Quantizers) -> str | None:
        """Says how a model is over the budget, if it is."""

    def could_end(self, gone: np.ndarray, quantizers: Quantizers) -> bool:
        """Whether a model that is within the budget is as near to it as the run would end."""


def choice_in(opt_state: Any, budgets: Sequence[Budget], unfinished: bool) -> Choice:
    """Returns the choice of the one run in a tree, which must be over unless `unfinished`."""

    def is_run(node: Any) -> bool:
        return isinstance(node, RunState)

    found = list(filter(is_run, jax.tree.leaves(opt_state, is_leaf=is_run)))
    if len(found) != 1:
        raise ValueError(
            f"opt_state must hold the state of one geta or prune, but it holds {len(found)}."
        )
    choice = found[0]._choice()
    ends = {budget.last_cut for budget in budgets}
    if not (unfinished or choice.cooling or choice.updates in ends):
        needed = f", and needs {ends.pop()} to finish pruning" if len(ends) == 1 else ""
        raise ValueError(
            f"The run has applied {choice.updates} updates{needed}. Train on until it cools down: "
            f"steps= counts applied updates, so divide it by any MultiSteps. {_LOOK}"
        )
    return choice


def finished_choice(
    budgets: Sequence[Budget], under: Callable[[float], np.ndarray], quantizers: Quantizers
) -> np.ndarray:
    """Returns the groups that a finished run pruned, going by the weights, or raises.

    `under` marks the groups that are at most a given share of the largest in their family.
    """
    zero = under(0)
    if not budgets:
        _check_not_midway(quantizers)
        if faint := under(_UNTRAINED).sum() - zero.sum():
            raise ValueError(f"{faint} groups are almost zero, but not exactly. {_HINT}")
        if not zero.any():
            raise ValueError(f"No group is zero, so there is nothing to remove. {_HINT}")
        return zero
    for gone in (zero, under(_FORGOTTEN)):
        excess = {budget: budget.excess(gone, quantizers) for budget in budgets}
        if not (over := [each for each in excess.values() if each]):
            return gone
        # Of several runs on the same groups, one that stopped early may be within another's budget.
        met = [budget for budget in budgets if not excess[budget]]
        if gone.any() and any(budget.could_end(gone, quantizers) for budget in met):
            _check_not_midway(quantizers)
            return gone
    raise ValueError(f"These weights are not where the run was to end: {over[-1]}. {_HINT}")


def _check_not_midway(quantizers: Quantizers) -> None:
    leaves = [s["bits"] for roles in quantizers.values() for s in roles.values() if "bits" in s]
    if leaves and hosts.whole(_any_midway(leaves)):
        raise ValueError(f"These weights are from before the end of pruning. {_HINT}")


@jax.jit
def _any_midway(leaves: list[jax.Array]) -> jax.Array:
    return bits_leaf.is_midway(jnp.stack(leaves)).any()
