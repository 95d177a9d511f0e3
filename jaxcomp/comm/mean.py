"""`compressed_mean`, the optax transform that averages gradients as packed codes."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxcomp.comm import layout
from jaxcomp.comm import levels as level_maths
from jaxcomp.comm.exchange import Averaged, ByGroup, Exchange
from jaxcomp.comm.layout import LayerType
from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.numerics.counts import whole_number
from pallas_kernels import backend, sharding
from pallas_kernels.bucket_codes.reference import bits_of

STATE_VERSION = 1
Levels = Literal["fitted", "uniform", "exponential"]
Pattern = Literal["gather", "two_stage"]
# With more workers than this, gathering sends more than two stages do.
_MOST_TO_GATHER = 2
_WHOLE = "compressed_mean is for data parallelism: each worker must hold whole parameters."


class CompressedMeanState(NamedTuple):
    """The state of `compressed_mean`, which is the same on every worker.

    Attributes:
      compressed_mean_version: that of this layout.
      count: the steps taken.
      exchange_key: the seed of the next step's rounding, as plain integers.
      levels: those of each layer type and number of bits.
      histograms: what the levels will next be fitted to.
      bytes_sent: what one worker sent in the last step, floats included.
      float_bytes: what it would have sent in a float32 ring all-reduce.
      quantization_variance: the expected squared distance of the last result from the exact mean,
        estimated from a sample of buckets.
    """

    compressed_mean_version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    exchange_key: jax.Array
    levels: ByGroup
    histograms: ByGroup
    bytes_sent: jax.Array
    float_bytes: jax.Array
    quantization_variance: jax.Array


def compressed_mean(
    axis_name: Hashable,
    bits: PyTree = 4,
    *,
    key: jax.Array | None = None,
    levels: Levels = "fitted",
    layer_type: LayerType = None,
    refit_every: int = 50,
    min_size: int = 1024,
    pattern: Pattern | None = None,
    implementation: backend.Implementation | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Averages gradients over workers by sending them as packed codes (arXiv 2505.14371).

    It goes first in a chain, ahead of `apply_if_finite` too, and its `update` runs inside
    `shard_map` on each device's own gradient. The result is unbiased and the same on every worker.
    If any worker has a NaN or an infinity, every result has one. All arguments are static.

    Args:
      axis_name: the mesh axis of the workers, or a tuple of axes.
      bits: 2 to 8, with the sign, or 32 for float. A tree like the parameters, or a prefix of one,
        gives each leaf its own; `choose_bits` makes one.
      key: a JAX key for the rounding, the same on every worker. By default, `jax.random.key(0)`.
      levels: "fitted" ones have the least variance on recent gradients. The others are baselines.
      layer_type: maps a leaf's name to a label, and leaves with one label share their levels. By
        default, they do if their names differ only in digits.
      refit_every: the steps between fits. The first fit follows the first step.
      min_size: smaller leaves stay float.
      pattern: "gather" sends all codes to all workers. "two_stage" sends less among three or more,
        but rounds twice. By default it is whichever sends less.
      implementation: forces a back end of the kernels.

    Examples:
      >>> tx = optax.chain(jaxcomp.compressed_mean("data", bits=4), optax.adam(1e-3))
    """
    bits_by_name = layout.check_bits(bits)
    backend.check_name(implementation)
    if not (layer_type is None or callable(layer_type)):
        raise TypeError(f"layer_type must be a function of a leaf's name, not {layer_type!r}.")
    for name, value, choices in (
        ("levels", levels, get_args(Levels)),
        ("pattern", pattern, (None, *get_args(Pattern))),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    refit_every = whole_number("refit_every", refit_every, 1)

    @jax.jit(keep_unused=True)  # That puts the state on the parameters' mesh.
    def init(params: PyTree) -> CompressedMeanState:
        groups = layout.groups(params, bits_by_name, layer_type, min_size)
        first = level_maths.exponential if levels == "exponential" else level_maths.uniform
        fitted = groups if levels == "fitted" else ()
        return CompressedMeanState(
            jnp.int32(STATE_VERSION),
            jnp.int32(0),
            jax.random.bits(jax.random.key(0) if key is None else key, (2,), jnp.uint32),
            {label: jnp.asarray(first(group.bits)) for label, group in groups.items()},
            {label: jnp.zeros_like(level_maths.GRID) for label in fitted},
            *jnp.zeros(3, jnp.float32),
        )

    def update(
        updates: PyTree, state: CompressedMeanState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, CompressedMeanState]:
        leaves = paths.flatten(updates)
        workers, worker = _place(axis_name, leaves)
        groups = layout.groups(updates, bits_by_name, layer_type, min_size)
        if groups.keys() != state.levels.keys():
            raise ValueError("This state was made for other leaves or bits. Call init again.")
        current = jax.random.wrap_key_data(state.exchange_key, impl="threefry2x32")
        following, rounding = jax.random.split(current)

        gathers = pattern == "gather" or (pattern is None and workers <= _MOST_TO_GATHER)
        exchange = Exchange(axis_name, workers, state.levels, implementation)
        buckets = {k: group.join(leaves, 1 if gathers else workers) for k, group in groups.items()}
        averaged = Averaged({}, jnp.zeros_like(worker, jnp.float32), {}, 0)
        if groups:
            send = exchange.gather if gathers else exchange.two_stage
            averaged = send(buckets, jax.random.fold_in(rounding, worker))
        means: ByGroup = {}
        for label, group in groups.items():
            means |= group.split(averaged.means[label], leaves)

        small = {
            k: leaf.astype(jnp.float32) / workers for k, leaf in leaves.items() if k not in means
        }
        seen = {label: averaged.histograms[label] for label in state.histograms}
        floats, unravel = ravel_pytree((small, seen, averaged.variance))
        small, seen, variance = unravel(jax.lax.psum(floats, axis_name))
        means |= {name: mean.astype(leaves[name].dtype) for name, mean in small.items()}

        per_float = 8 * (workers - 1) / workers
        return paths.replace(updates, means), _refitted(state, seen, refit_every)._replace(
            count=optax.safe_increment(state.count),
            exchange_key=jax.random.key_data(following),
            bytes_sent=jnp.float32(averaged.sent_bytes + per_float * floats.size),
            float_bytes=jnp.float32(per_float * sum(leaf.size for leaf in leaves.values())),
            quantization_variance=variance,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _place(axis_name: Hashable, leaves: layout.Leaves) -> tuple[int, jax.Array]:
    """Returns the number of workers and this one's, if each has gradients of its own."""
    try:
        workers, worker = jax.lax.axis_size(axis_name), jax.lax.axis_index(axis_name)
    except NameError:
        raise ValueError(
            f"compressed_mean must run inside a jax.shard_map over the axis {axis_name!r}."
        ) from None
    axes = jax.typeof(worker).manual_axis_type.varying  # Empty unless shard_map checks them.
    for name, leaf in leaves.items():
        varies = jax.typeof(leaf).manual_axis_type.varying
        if axes - varies:
            raise ValueError(
                f"JAX has already summed the gradient of {name} over {axis_name!r}, in float. Take "
                f'it with respect to jax.lax.pcast(params, {axis_name!r}, to="varying"), and '
                "put compressed_mean first, outside MultiSteps or apply_if_finite."
            )
        if varies - axes:
            raise ValueError(
                f"The gradient of {name} also differs along {sorted(varies - axes)}. Add those to "
                f"axis_name if they split the data. {_WHOLE}"
            )
        if split := sharding.axes_of(leaf):
            raise ValueError(f"The gradient of {name} is sharded over {sorted(split)}. {_WHOLE}")
    return workers, worker


def _refitted(state: CompressedMeanState, seen: ByGroup, every: int) -> CompressedMeanState:
    def remembered(old: jax.Array, new: jax.Array) -> jax.Array:
        shape = new / new.sum()
        return jnp.where(jnp.isfinite(shape).all(), old * (1 - 1 / every) + shape, old)

    def fitted() -> ByGroup:
        return state.levels | {
            label: jnp.where(
                counts.any(),
                level_maths.fit(counts, bits_of(state.levels[label])),
                state.levels[label],
            )
            for label, counts in histograms.items()
        }

    histograms = jax.tree.map(remembered, state.histograms, seen)
    levels = jax.lax.cond(state.count % every == 0, fitted, lambda: state.levels)
    return state._replace(levels=levels, histograms=histograms)
