"""Optimistic optimizers, which converge in games where descent circles (arXiv 2505.14371).

The user's parameters are the look-ahead point Z, so each step needs one gradient and one exchange.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxcomp.graph import paths
from jaxcomp.graph.paths import PyTree

STATE_VERSION = 1
_EXPONENT = 0.25


class Average(NamedTuple):
    averaged_params: PyTree


class QodaState(NamedTuple):
    """With X the base point: X = X₁ + eta * dual, and Z = X - gamma * last_gradient.

    `sums` are those of squared gradients and of squared moves. Rule 2 adds `held` a step late.
    """

    qoda_version: jax.Array
    count: jax.Array  # type: ignore[assignment]
    dual: PyTree
    last_gradient: PyTree
    eta: jax.Array
    gamma: jax.Array
    sums: jax.Array
    held: jax.Array
    average: Average | None


class QodaAdamState(NamedTuple):
    qoda_version: jax.Array
    adam: optax.ScaleByAdamState
    last_step: PyTree
    average: Average | None


def qoda(
    learning_rate: optax.ScalarOrSchedule = 1.0,
    *,
    rule: int = 2,
    exponent: float = _EXPONENT,
    maximize: Any = None,
    averaging: float | None = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Optimistic dual averaging with adaptive steps. Chain it after `compressed_mean`.

    All players are in one tree, and step together.

    Args:
      learning_rate: multiplies steps that start at 1 and shrink by the rule.
      rule: 1 shrinks them by how much gradients change. 2 looks further ahead than it moves, and
        so also converges under strong noise. It is static.
      exponent: in (0, 0.25]. The larger it is, the further rule 2 looks. Rule 1 takes none.
      maximize: marks the leaves that ascend: a boolean tree, a prefix of one, or a function.
      averaging: the most that the average of the iterates keeps of itself in a step. 1 is the
        plain mean, 0.999 forgets, and None keeps no average. Read it with `averaged_params`.

    Examples:
      >>> tx = optax.chain(jaxcomp.compressed_mean("data"), jaxcomp.qoda())
    """
    if not isinstance(rule, int) or rule not in (1, 2):
        raise ValueError(f"rule must be 1 or 2, and static under inject_hyperparams, not {rule!r}.")
    if isinstance(exponent, int | float) and not 0 < exponent <= 0.25:
        raise ValueError(f"exponent must be above 0 and at most 0.25, not {exponent}.")
    # inject_hyperparams passes every number, given or not. Its init shows the value.
    if rule == 1 and not isinstance(exponent, jax.core.Tracer) and float(exponent) != _EXPONENT:
        raise ValueError("exponent has no effect without rule=2. Set that, or leave exponent out.")
    _check_averaging(averaging)

    def init(params: PyTree) -> QodaState:
        rates, sums = ([jnp.zeros(shape, jnp.float32) for _ in range(2)] for shape in ((), (2,)))
        start = jnp.int32(STATE_VERSION), jnp.int32(0), _zeros(params), _zeros(params)
        return QodaState(*start, rates[0], rates[1], sums[0], sums[1], _start(params, averaging))

    def update(
        updates: PyTree, state: QodaState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, QodaState]:
        g, rate = _descending(updates, maximize), _rate(learning_rate, state.count)
        if rule == 1:
            sums = state.sums.at[0].add(_square(optax.tree.sub(g, state.last_gradient)))
            eta = gamma = jax.lax.rsqrt(1 + sums[0])
        else:
            sums = state.sums + state.held
            eta, gamma = jax.lax.rsqrt(1 + sums.sum()), (1 + sums[0]) ** (exponent - 0.5)
        # The rate weights what joins Y. Were it part of η, a falling one would lead back to X₁.
        gamma = (rate * gamma).astype(jnp.float32)
        move = jax.tree.map(lambda y, g: (eta - state.eta) * y - eta * rate * g, state.dual, g)
        step = jax.tree.map(
            lambda move, g, last: move - gamma * g + state.gamma * last,
            move,
            g,
            state.last_gradient,
        )
        return optax.tree.cast_like(step, updates), QodaState(
            state.qoda_version,
            optax.safe_increment(state.count),
            optax.tree.cast_like(optax.tree.add_scale(state.dual, -rate, g), state.dual),
            g,
            eta,
            gamma,
            sums,
            jnp.array([_square(g), _square(move)], jnp.float32),
            _average(state.average, params, averaging, state.count),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def qoda_adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: float = 0.5,
    b2: float = 0.9,
    eps: float = 1e-8,
    maximize: Any = None,
    averaging: float | None = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Optimistic Adam, for GANs: twice this step of Adam's, less the last one.

    `b1`, `b2` and `eps` are Adam's. The other arguments are those of `qoda`.

    Examples:
      >>> tx = optax.chain(jaxcomp.compressed_mean("data"), jaxcomp.qoda_adam(1e-4))
    """
    _check_averaging(averaging)
    adam = optax.scale_by_adam(b1, b2, eps)

    def init(params: PyTree) -> QodaAdamState:
        moments, average = adam.init(_zeros(params)), _start(params, averaging)
        return QodaAdamState(jnp.int32(STATE_VERSION), moments, _zeros(params), average)

    def update(
        updates: PyTree, state: QodaAdamState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, QodaAdamState]:
        count = state.adam.count
        direction, moments = adam.update(_descending(updates, maximize), state.adam)
        step = optax.tree.cast(
            optax.tree.scale(-_rate(learning_rate, count), direction), jnp.float32
        )
        result = jax.tree.map(lambda now, last: 2 * now - last, step, state.last_step)
        average = _average(state.average, params, averaging, count)
        return optax.tree.cast_like(result, updates), QodaAdamState(
            state.qoda_version, moments, step, average
        )

    return optax.GradientTransformationExtraArgs(init, update)


def averaged_params(opt_state: Any) -> PyTree:
    """Returns the float32 average of the points at which gradients were taken.

    Args:
      opt_state: any tree that holds the state of one `qoda` or `qoda_adam`, such as a chain's
        state, a `TrainState` or an `nnx.Optimizer`.

    Examples:
      >>> y = apply(jaxcomp.averaged_params(opt_state), x)
    """
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, Average))
    found = [node for node in nodes if isinstance(node, Average)]
    if len(found) != 1:
        raise ValueError(f"Expected one qoda or qoda_adam that averages, but found {len(found)}.")
    return found[0].averaged_params


def _zeros(params: PyTree) -> PyTree:
    return optax.tree.zeros_like(params, jnp.float32)


def _square(tree: PyTree) -> jax.Array:
    return sum((jnp.sum(leaf * leaf) for leaf in jax.tree.leaves(tree)), jnp.float32(0))


def _rate(learning_rate: optax.ScalarOrSchedule, count: Any) -> Any:
    return learning_rate(count) if callable(learning_rate) else learning_rate


def _descending(gradients: PyTree, maximize: Any) -> PyTree:
    ascending = paths.selected(gradients, False if maximize is None else maximize, "maximize")
    leaves = paths.flatten(gradients)
    flipped = paths.replace(gradients, {name: -leaves[name] for name in ascending})
    return optax.tree.cast(flipped, jnp.float32)


def _check_averaging(averaging: Any) -> None:
    if isinstance(averaging, bool) or (
        isinstance(averaging, int | float) and not 0 < averaging <= 1
    ):
        raise ValueError(f"averaging must be above 0 and at most 1, or None, not {averaging}.")


def _start(params: PyTree, averaging: float | None) -> Average | None:
    copies = (lambda leaf: jnp.array(leaf, jnp.float32), params)
    return None if averaging is None else Average(jax.tree.map(*copies))


def _average(old: Average | None, params: PyTree, cap: Any, count: Any) -> Average | None:
    if old is None:
        return None
    if params is None:
        raise ValueError("Averaging needs the parameters: tx.update(grads, state, params).")
    weight = jnp.maximum(1 / (count + 1.0), 1 - cap).astype(jnp.float32)
    new = jax.tree.map(lambda mean, z: mean + weight * (z - mean), old.averaged_params, params)
    return Average(optax.tree.cast(new, jnp.float32))
