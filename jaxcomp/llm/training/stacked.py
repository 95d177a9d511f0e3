"""A decoder whose equal blocks run in one compiled loop, each gathered as its turn comes.

Its parameters are the decoder's, but "layers" is a list of stacks. If their weights are packed,
"tuned" lists the stacked `Tuned` of each.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxcomp.graph.paths import PyTree
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models.block import Block
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.training import devices
from jaxcomp.llm.training.devices import STACKED, Devices

# Given a block's number and its output.
Watch = Callable[[jax.Array, jax.Array], Any]


def gathered(tree: PyTree, specs: PyTree, lead: int = 0) -> PyTree:
    """Within `shard_map`, makes arrays whole. They lack the first `lead` axes of their specs."""

    def one(x: jax.Array, spec: jax.P) -> jax.Array:
        for axis, names in enumerate(spec):
            if names and jax.lax.axis_size(names) > 1:
                x = jax.lax.all_gather(x, names, axis=axis - lead, tiled=True)
        return x

    return tree if specs is None else jax.tree.map(one, tree, specs)


def matrices_in(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Casts all but the vectors."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.ndim > 1 else x, tree)


def ends_of(model: Params) -> Params:
    return {key: part for key, part in model.items() if key not in STACKED}


@dataclasses.dataclass(frozen=True)
class Stacked:
    """It holds no arrays.

    Attributes:
      runs: the numbers of the blocks in each stack.
      dtype: that of the activations.
      keeps_products: whether dense layers' outputs are saved for the backward pass. All else that
        a block computes is computed again.
    """

    spec: Spec
    runs: tuple[range, ...]
    dtype: np.dtype
    keeps_products: bool = False

    @classmethod
    def of(cls, spec: Spec, dtype: np.dtype, kinds: Sequence[Hashable] | None = None) -> Self:
        """Blocks of different `kinds` do not share a stack."""
        return cls(spec, tuple(devices.runs(kinds or spec.blocks)), dtype)

    def stacks(self, on: Devices, read: Callable[[int], PyTree]) -> list[PyTree]:
        """`read` returns a block's arrays on the devices."""
        return [on.stack(len(run), map(read, run)) for run in self.runs]

    def __call__(self, model: Params, tokens: jax.Array) -> jax.Array:
        """Returns the logits, outside `shard_map`. Groups are found on this."""
        return decoder.logits(self.spec, model, self.states(model, None, tokens)[0])

    def states(
        self,
        model: Params,
        specs: Params | None,
        tokens: jax.Array,
        watch: Watch = lambda *_: None,
    ) -> tuple[jax.Array, Any]:
        """Returns the last block's output, and what `watch` made of each block's, stacked.

        The stacks are shards of `specs`, and the ends are whole.
        """
        x, seen = decoder.embed(self.spec, model, tokens, self.dtype), []
        products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        saving = products if self.keeps_products else None
        for place, run in enumerate(self.runs):
            own, placed = (
                each and {key: each[key][place] for key in STACKED if key in each}
                for each in (model, specs)
            )
            step: Any = functools.partial(self._step, self.spec.blocks[run[0]], placed, watch)
            step = jax.checkpoint(step, prevent_cse=False, policy=saving)
            x, found = jax.lax.scan(step, x, (np.array(run, np.int32), own))
            seen.append(found)
        return x, jax.tree.map(lambda *parts: jnp.concat(parts), *seen)

    def _step(
        self, block: Block, specs: Any, watch: Watch, x: jax.Array, turn: tuple[jax.Array, Params]
    ) -> tuple[jax.Array, Any]:
        (number, own), run = turn, functools.partial(block, kernels=False)
        if "tuned" in own:
            own = gathered(own, specs, lead=1)
            x = own["tuned"].run(run, own["layers"], x, dtype=self.dtype)
        else:
            x = run(gathered(matrices_in(own, self.dtype), specs, lead=1)["layers"], x)
        return x, watch(number, x)
