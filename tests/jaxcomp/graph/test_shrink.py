import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcomp
from tests.toys import (
    LinenNet,
    assert_close,
    mlp,
    mlp_params,
    normal,
    zero_groups,
    zeroed_and_shrunk,
)

X = normal(0, 2, 4)


def test_training_mode_keeps_dropout_masks_and_updates_statistics():
    variables, small, small_variables = zeroed_and_shrunk(LinenNet(), normal(0, 2, 4, 4, 1))

    def train(module, variables):
        options = {"train": True, "mutable": "batch_stats", "rngs": {"dropout": jax.random.key(3)}}
        return jax.jit(functools.partial(module.apply, **options))(variables, normal(1, 7, 4, 4, 1))

    (expected, full), (actual, narrow) = train(LinenNet(), variables), train(small, small_variables)
    assert_close(actual, expected)
    kept = variables["params"]["Conv_0"]["bias"] != 0
    assert_close(narrow, jax.tree.map(lambda statistic: statistic[kept], full))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def ramp(x):
    return x * np.arange(1.0, 7.0, dtype=np.float32)


ramp.defjvp(lambda primals, tangents: (ramp(*primals), 2 * ramp(*tangents)))


@pytest.mark.parametrize(
    "activation", [jax.nn.relu, reversed_gradient, ramp, jax.checkpoint(jax.jit(jnp.tanh))]
)
def test_the_shrunk_model_keeps_custom_derivatives(activation):
    apply, params = functools.partial(mlp, activation=activation), mlp_params(4, 6, 3)
    params["fc1"]["b"] *= 0  # With the zero input below, this puts relu exactly on its kink.
    groups = jaxcomp.find_groups(apply, params, X)
    params, _ = zero_groups(params, groups)
    small, small_params = jaxcomp.shrink(apply, params, groups)
    x = X * np.float32([[0], [1]])

    def input_gradient(apply, params):
        return jax.jit(jax.grad(lambda x: jnp.sin(apply(params, x)).sum()))(x)

    assert small_params["fc1"]["w"].shape == (4, 3)
    assert_close(input_gradient(small, small_params), input_gradient(apply, params))


def test_a_shrunk_model_shrinks_again():
    apply, params = mlp, mlp_params(4, 8, 8, 3)
    for seed in range(2):
        groups = jaxcomp.find_groups(apply, params, X)
        params, _ = zero_groups(params, groups, seed)
        expected = apply(params, X)
        apply, params = jaxcomp.shrink(apply, params, groups)
    assert params["fc2"]["w"].shape == (2, 2)
    assert_close(apply(params, X), expected)


def test_quantizers_carry_over():
    weights = jaxcomp.LearnedBits(4, nonlinear=True, per_channel=True)
    activations = jaxcomp.LearnedBits(5, nonlinear=True)
    apply, params = jaxcomp.fake_quantize(
        mlp, mlp_params(4, 8, 3), X, weights=weights, activations=activations
    )
    groups = jaxcomp.find_groups(apply, params, X)
    params["model"], _ = zero_groups(params["model"], groups)
    small, small_params = jaxcomp.shrink(apply, params, groups)
    assert small_params["quant"]["fc1/w"]["w"]["range"].shape == (1, 4)
    assert_close(jax.jit(small)(small_params, X), jax.jit(apply)(params, X))


def test_misuse_is_named():
    def apply(params, x, features=False, branch=False):
        hidden = jax.nn.relu(x @ params["fc1"]["w"]) + (params["fc1"]["b"] if branch else 0)
        return hidden if features else hidden @ params["fc2"]["w"]

    params = mlp_params(4, 6, 3)
    groups = jaxcomp.find_groups(apply, params, X)
    with pytest.raises(ValueError, match="No group is zero"):
        jaxcomp.shrink(apply, params, groups)
    assert_close(jaxcomp.shrink(apply, params, groups, unfinished=True)[1], params, 0)
    with pytest.raises(ValueError, match="Call find_groups again"):
        jaxcomp.shrink(apply, mlp_params(4, 5, 3), groups)
    small, small_params = jaxcomp.shrink(apply, zero_groups(params, groups)[0], groups)
    with pytest.raises(ValueError, match="params that shrink or load returned"):
        small(params, X)
    with pytest.raises(ValueError, match=r"needs it whole.*output"):
        small(small_params, X, features=True)
    with pytest.raises(ValueError, match="fc1/b writes to channels that were removed"):
        small(small_params, X, branch=True)
    params["fc1"]["w"][0, 0] = np.nan
    with pytest.raises(ValueError, match="fc1/w holds a NaN"):
        jaxcomp.shrink(apply, params, groups)


def test_outputs_are_compared_before_a_shrunk_model_is_returned():
    def apply(params, x):  # The tracer takes zero over an unknown for zero, but here it is NaN.
        hidden = x @ params["fc1"]["w"]
        return (hidden / jnp.floor(jnp.abs(hidden) * 1e6)) @ params["fc2"]["w"] * 1e6

    params = mlp_params(4, 6, 3)
    groups = jaxcomp.find_groups(apply, params, X)
    with pytest.raises(RuntimeError, match="would change outputs"):
        jaxcomp.shrink(apply, zero_groups(params, groups)[0], groups)


def test_a_family_that_is_all_zero_keeps_one_channel():
    params = mlp_params(4, 6, 3)
    params["fc1"] = jax.tree.map(np.zeros_like, params["fc1"])
    small, small_params = jaxcomp.shrink(mlp, params, jaxcomp.find_groups(mlp, params, X))
    assert small_params["fc1"]["w"].shape == (4, 1)
    assert_close(small(small_params, X), mlp(params, X))


def test_a_budget_counts_once_it_is_set_and_a_warm_up_does_not_excuse_it():
    params, x = mlp_params(4, 8, 3), normal(0, 2, 4)
    groups = jaxcomp.find_groups(mlp, params, x)
    jaxcomp.prune(optax.adam(0.1), groups, steps=10, sparsity=0)
    assert jaxcomp.shrink(mlp, params, groups)[1]["fc1"]["b"].size == 8
    jaxcomp.prune(optax.adam(0.1), groups, steps=10, sparsity=0.5)
    with pytest.raises(ValueError, match="0 groups are zero"):
        jaxcomp.shrink(mlp, params, groups)
