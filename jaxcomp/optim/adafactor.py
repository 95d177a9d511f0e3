"""Adafactor (Shazeer and Stern, arXiv 1804.04235), for sharded, stacked and 16-bit models."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree
from jaxcomp.optim import boxes, moments, rounding
from jaxcomp.optim.axes import Rule, factor_axes
from jaxcomp.optim.means import Means
from jaxcomp.optim.moments import Moments

STATE_VERSION = 1
_EPS = 1e-30
_NEEDS_PARAMS = "Adafactor needs the parameters: tx.update(grads, state, params)."


class ScaleByAdafactorState(NamedTuple):
    """`nonfinite_steps` counts the steps in which a layer's gradient held a NaN or an infinity."""

    adafactor_version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    nonfinite_steps: jax.Array
    moments: PyTree


class AdafactorState(NamedTuple):
    scaling: ScaleByAdafactorState
    velocity: PyTree
    rounding: rounding.StochasticRoundingState


def scale_by_adafactor(
    *,
    axes: Rule = None,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    max_decay: float = 1.0,
    eps: float = _EPS,
    clipping_threshold: float | None = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_scale: float = 1e-3,
    specs: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Divides gradients by their factored root mean square, clips them, and scales them by weights.

    It goes before the learning rate. Statistics are float32 and sharded as the parameters are, and
    each layer of a stack has its own. A layer whose gradient is not finite gets a zero direction
    and keeps its statistics; the state's `nonfinite_steps` counts such steps.

    Args:
      axes: the roles of the leaves' axes, where the default is wrong. See `factor_axes`.
      decay_rate: at step t, statistics decay by β = 1 - t ** -decay_rate.
      decay_offset: is taken from t, which stays at least 1. It restarts β for a restored state.
      max_decay: a cap on β, such as 0.999, for long runs.
      eps: is added to the squared gradient.
      clipping_threshold: the largest root mean square of a layer's direction, or None.
      multiply_by_parameter_scale: whether steps are relative to the layer's root mean square.
      min_scale: the least that this is taken to be, so that zeros can move.
      specs: only for use inside `shard_map`: the parameters' `in_specs`.

    Examples:
      >>> tx = optax.chain(jaxcomp.scale_by_adafactor(), optax.scale_by_learning_rate(1e-2))
    """
    _check(decay_rate=decay_rate, eps=eps, clipping_threshold=clipping_threshold)
    _check(1, max_decay=max_decay)

    @jax.jit
    def init(params: PyTree) -> ScaleByAdafactorState:
        if specs is None and _is_in_unchecked_shard_map():
            raise ValueError(
                "Inside pmap, or shard_map without check_vma, Adafactor cannot tell a shard from a "
                "whole parameter. Give it their in_specs as specs=, or specs=jax.P() if each "
                "device holds them whole."
            )
        roles, leaves = factor_axes(params, axes), boxes.flatten(params)
        if wrong := [name for name in leaves if jnp.iscomplexobj(boxes.value(leaves[name]))]:
            raise ValueError(f"Adafactor takes real parameters, and {wrong[0]} is complex.")
        structure = jax.tree.structure(params, is_leaf=boxes.is_box)
        started = jax.tree.unflatten(
            structure, [moments.start(leaves[name], roles[name]) for name in leaves]
        )
        return ScaleByAdafactorState(jnp.int32(STATE_VERSION), jnp.int32(0), jnp.int32(0), started)

    def update(
        updates: PyTree, state: ScaleByAdafactorState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, ScaleByAdafactorState]:
        if params is None and multiply_by_parameter_scale:
            raise ValueError(_NEEDS_PARAMS)
        count = optax.safe_increment(state.count)
        decay = 1 - jnp.maximum(count - decay_offset, 1).astype(jnp.float32) ** -decay_rate
        # No more than a plain mean keeps, or the zeros that statistics start from would linger.
        decay = jnp.minimum(jnp.minimum(decay, max_decay), 1 - 1 / count)
        # inject_hyperparams gives eps the parameters' dtype, and in float16 the default is 0.
        floor = jnp.where(eps > 0, jnp.asarray(eps, jnp.float32), _EPS)
        settings = moments.Settings(decay, floor, clipping_threshold, min_scale)

        gradients = paths.flatten(updates)
        weights = paths.flatten(params) if multiply_by_parameter_scale else {}
        olds, structure = jax.tree.flatten(state.moments, lambda node: isinstance(node, Moments))
        if len(olds) != len(gradients):
            raise ValueError(f"init saw {len(olds)} leaves, but the gradient has {len(gradients)}.")
        given = {} if specs is None else paths.flatten(jax.tree.broadcast(specs, updates))
        directions, news, failed = {}, [], jnp.array(False)
        for (name, gradient), old in zip(gradients.items(), olds, strict=True):
            means = Means(old.axes, _manual_axes(name, gradient, old.shape, given.get(name)))
            directions[name], new, bad = moments.step(
                means, settings, old, gradient, weights.get(name)
            )
            news.append(new)
            failed |= bad
        return paths.replace(updates, directions), ScaleByAdafactorState(
            state.adafactor_version,
            count,
            state.nonfinite_steps + failed,
            jax.tree.unflatten(structure, news),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _is_in_unchecked_shard_map() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    return bool(axes) and not jax.typeof(jax.lax.axis_index(axes)).manual_axis_type.varying


def _manual_axes(
    name: str, gradient: jax.Array, shape: tuple[int, ...], spec: Any
) -> tuple[tuple[Any, ...], ...]:
    """Returns, for each axis of a leaf, the axes of the enclosing `shard_map` that split it."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    varies = jax.typeof(gradient).manual_axis_type.varying
    if not manual and gradient.shape != shape:
        raise ValueError(
            f"{name} had shape {shape} in init, but its gradient has {gradient.shape}."
        )
    if spec is None and (varies or gradient.shape != shape):
        raise ValueError(
            f"Inside shard_map, the gradient of {name} differs between devices. If the parameters "
            "are sharded, give Adafactor their in_specs as specs=. If not, average it first."
        )
    entries = (*(spec or ()), *[None] * gradient.ndim)[: gradient.ndim]
    return tuple(tuple(a for a in jax.tree.leaves(each) if a in manual) for each in entries)


def _check(limit: float = float("inf"), **positive: Any) -> None:
    """Passes over arrays, which is what `inject_hyperparams` gives."""
    for name, value in positive.items():
        if isinstance(value, int | float) and not 0 < value <= limit:
            raise ValueError(f"{name} must be above 0 and at most {limit}, not {value}.")


def adafactor(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    axes: Rule = None,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    max_decay: float = 1.0,
    eps: float = _EPS,
    clipping_threshold: float | None = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_scale: float = 1e-3,
    momentum: float | None = None,
    momentum_dtype: Any = None,
    weight_decay: float = 0.0,
    weight_decay_mask: Any = None,
    stochastic_rounding: bool = True,
    key: jax.Array | None = None,
    specs: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Adafactor, whose state is one number for each row and each column of a matrix.

    >>> params, tx = {"w": jnp.ones((2, 2))}, jaxcomp.adafactor(0.25)
    >>> grads = {"w": jnp.full((2, 2), 4.0)}
    >>> updates, state = tx.update(grads, tx.init(params), params)
    >>> optax.apply_updates(params, updates)["w"].tolist()
    [[0.75, 0.75], [0.75, 0.75]]

    With 16-bit weights it must be last in its chain, because a transform that scaled its rounded
    updates would lose them. To add one, pass `stochastic_rounding=False`, and end the chain with
    `jaxcomp.stochastic_rounding()`.

    Arguments that are not listed here are those of `scale_by_adafactor`. For `inject_hyperparams`,
    name in `static_args` any that is a function but not a schedule, and `momentum_dtype`; with
    16-bit weights, also pass `hyperparam_dtype=jnp.float32`.

    Args:
      learning_rate: the step, as a share of each layer's root mean square. By default it is the
        paper's min(0.01, 1 / √t).
      momentum: the decay of a running mean of the steps, which is as large as the parameters.
      momentum_dtype: what it is stored in, by default float32.
      weight_decay: each step takes `learning_rate * weight_decay` of a weight off, as in AdamW.
      weight_decay_mask: the leaves that decay: a boolean tree, a prefix of one, or a function.
      stochastic_rounding: whether 16-bit weights are rounded by `jaxcomp.stochastic_rounding`.
      key: a JAX key for that rounding.

    Returns:
      A transform whose `update` needs `params`. Updates have the gradients' dtypes.
    """
    if isinstance(momentum, int | float) and not 0 <= momentum < 1:
        raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}.")
    scaling = scale_by_adafactor(
        axes=axes,
        decay_rate=decay_rate,
        decay_offset=decay_offset,
        max_decay=max_decay,
        eps=eps,
        clipping_threshold=clipping_threshold,
        multiply_by_parameter_scale=multiply_by_parameter_scale,
        min_scale=min_scale,
        specs=specs,
    )
    rounder = rounding.stochastic_rounding(key)

    def start_velocity(leaf: Any) -> Any:
        return moments.zeros_beside(leaf, dtype=momentum_dtype or jnp.float32)

    # One program puts the counters on the parameters' mesh, where the first step would move them.
    @jax.jit
    def init(params: PyTree) -> AdafactorState:
        velocity = None
        if momentum is not None:
            velocity = jax.tree.map(start_velocity, params, is_leaf=boxes.is_box)
        return AdafactorState(scaling.init(params), velocity, rounder.init(params))

    def update(
        updates: PyTree, state: AdafactorState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AdafactorState]:
        if params is None:
            raise ValueError(_NEEDS_PARAMS)
        rate = _rate(learning_rate, state.scaling.count)
        directions, scaled = scaling.update(updates, state.scaling, params)
        steps = {k: -rate * d.astype(jnp.float32) for k, d in paths.flatten(directions).items()}
        velocity = state.velocity
        if momentum is not None:
            before = paths.flatten(velocity)
            steps = {k: s + momentum * (before[k] - s) for k, s in steps.items()}
            velocity = paths.replace(velocity, {k: steps[k].astype(before[k].dtype) for k in steps})
        if not (isinstance(weight_decay, int | float) and weight_decay == 0):
            weights = paths.flatten(params)
            mask = True if weight_decay_mask is None else weight_decay_mask
            for name in paths.selected(params, mask, "weight_decay_mask"):
                steps[name] -= rate * weight_decay * weights[name].astype(jnp.float32)
        result, rounded = paths.replace(updates, steps), state.rounding
        if stochastic_rounding and any(map(rounding.is_narrow, jax.tree.leaves(params))):
            result, rounded = rounder.update(result, rounded, params)
        return optax.tree.cast_like(result, updates), AdafactorState(scaled, velocity, rounded)

    return optax.GradientTransformationExtraArgs(init, update)


def _rate(learning_rate: optax.ScalarOrSchedule | None, count: jax.Array) -> Any:
    if learning_rate is None:
        return jnp.minimum(0.01, jax.lax.rsqrt(count + 1.0))
    return learning_rate(count) if callable(learning_rate) else learning_rate
