"""Tunes the codes and scales of a packed function, and its vectors, by gradient.

Each code has a place on its grid, which moves freely and is rounded in the forward pass. Flipping
one code in fifty does nearly all the good. Higher rates flip more, and undo GPTQ's work.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.compressed import Compressed
from jaxcomp.graph.inputs import Inputs
from jaxcomp.graph.layers.packed import InTraining
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics import learned_format
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.learned_format import Layout
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.fake_quant import lsq

# How far a place moves in a step, in gaps of its grid, and any other number as a share of itself.
# Both are for 2 bits, and fall as the grid gets finer.
_PLACE_RATE, _SHARE_RATE = 0.02, 0.004


class Tuned(NamedTuple):
    """What is trained, in float32 and by the name of its leaf.

    Attributes:
      places: those of each packed weight's codes, as [*rows, groups, group size].
      scalars: its scales, as `learned_format` has them.
      vectors: float leaves, such as norms and biases.
    """

    places: dict[str, jax.Array]
    scalars: dict[str, dict[str, jax.Array]]
    vectors: dict[str, jax.Array]

    @classmethod
    def of(
        cls,
        packed: PyTree,
        original: PyTree,
        formats: Mapping[str, Format],
        vectors: Collection[str],
    ) -> Self:
        """Starts where `packed` is. `formats` are those of the packed leaves that are tuned."""
        leaves, floats = paths.flatten(packed), paths.flatten(original)
        scalars = {name: learned_format.of_packed(leaves[name], x) for name, x in formats.items()}
        places = {
            name: learned_format.positions(leaves[name], own, floats.get(name))
            for name, own in scalars.items()
        }
        return cls(places, scalars, {name: leaves[name].astype(jnp.float32) for name in vectors})

    def run(self, function: Callable[..., Any], packed: PyTree, *inputs: Any, dtype: Any) -> Any:
        """Calls `function(params, *inputs)` as it now stands, with weights of this dtype."""
        leaves, dense, direct = paths.flatten(packed), dict(self.vectors), {}
        for name, scalars in self.scalars.items():
            array = leaves[name]
            codes = lsq(self.places[name], 1.0, ends=array.grid)
            dense[name] = learned_format.at_positions(codes, scalars, array).astype(dtype)
            if array.input_rounding is not None:
                direct[name] = InTraining(array.rows, array.input_rounding)
        params = paths.replace(packed, dense)
        return Compressed(function).run(params, Inputs(inputs, {}), {}, direct=direct)

    def moved(self, directions: "Tuned", place_rate: Any, rate: Any) -> "Tuned":
        """Goes against directions of unit size, such as Adam's. Rates of 1 suit a block's `Fit`."""
        places, scalars, finest = {}, {}, 1
        for name, own in self.scalars.items():
            grid, old = Layout.of(own).format.grid, self.places[name]
            top = 2 ** (grid.bits - 1) - 1
            step = place_rate * _PLACE_RATE / top**0.5 * grid.spacing(old)
            places[name] = learned_format.within(old - step * directions.places[name], own)
            scalars[name] = _by_shares(own, directions.scalars[name], rate / top)
            finest = max(finest, top)
        return Tuned(places, scalars, _by_shares(self.vectors, directions.vectors, rate / finest))

    def written(self, packed: PyTree) -> PyTree:
        """Returns `packed` with these codes, scales and vectors, in the dtypes that it has."""
        leaves = paths.flatten(packed)
        new: dict[str, jax.Array | QuantizedArray] = {
            name: learned_format.with_places(leaves[name], self.places[name], own)
            for name, own in self.scalars.items()
        }
        new |= {name: x.astype(leaves[name].dtype) for name, x in self.vectors.items()}
        return paths.replace(packed, new)


def _by_shares(values: Any, directions: Any, rate: Any) -> Any:
    return jax.tree.map(lambda x, way: x - rate * _SHARE_RATE * abs(x) * way, values, directions)


def relative_errors(x: jax.Array, target: jax.Array) -> jax.Array:
    """Each token's squared error in [..., width], as a share of its squared size.

    The next norm divides by that size, which in a few tokens is a hundred times the usual.
    """
    target = target.astype(jnp.float32)
    size = jnp.square(target).sum(-1)
    return jnp.square(x - target).sum(-1) / jnp.where(size > 0, size, 1)


@dataclasses.dataclass(frozen=True)
class Fit:
    """Brings the outputs of a packed function near the float one's. It is static under jit.

    Attributes:
      function: maps params, [batch, positions, width] and a [batch, positions] mask to the former.
      steps: the length of the run.
    """

    function: Callable[..., jax.Array]
    steps: int

    def error(
        self, tuned: Tuned, packed: PyTree, x: jax.Array, mask: jax.Array, target: jax.Array
    ) -> jax.Array:
        """The mean of `relative_errors` over the real tokens."""
        x = x.astype(jnp.float32) if x.dtype == jnp.float16 else x  # Its gradients would vanish.
        errors = relative_errors(tuned.run(self.function, packed, x, mask, dtype=x.dtype), target)
        return (errors * mask).sum() / jnp.maximum(mask.sum(), 1)

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(b2=0.99, eps=1e-16)

    def step(
        self, tuned: Tuned, state: Any, packed: PyTree, *batch: jax.Array
    ) -> tuple[Tuned, Any]:
        """Takes a step on the arguments of `error`."""
        rate = 1 - state.count / self.steps
        directions, state = self.optimizer.update(
            jax.grad(self.error)(tuned, packed, *batch), state
        )
        return tuned.moved(directions, rate, rate), state
