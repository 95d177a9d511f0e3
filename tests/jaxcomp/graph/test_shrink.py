import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from tests.toys import (
    LinenNet,
    assert_close,
    mlp,
    mlp_params,
    normal,
    random_variables,
    zero_groups,
)

X = normal(0, 2, 4)


def zeroed_and_shrunk(module, x, seed=0):
    variables = random_variables(module, x, seed=seed)
    groups = jaxcomp.linen.find_groups(module, variables, x)
    params, gone = zero_groups(variables["params"], groups, seed)
    variables = {**variables, "params": params}
    small, small_variables = jaxcomp.linen.shrink(module, variables, groups)
    assert gone > 0
    # What is left are the live groups, less those that are now alone in their family.
    left = [family.size - family.size // 2 for family in groups.families]
    assert len(jaxcomp.linen.find_groups(small, small_variables, x)) == sum(
        n for n in left if n > 1
    )
    return variables, small, small_variables


class RandomNet(nn.Module):
    seed: int

    @nn.compact
    def __call__(self, x):
        rng = np.random.default_rng(self.seed)

        def conv(x, width=None, **options):
            return nn.Conv(width or int(rng.integers(2, 7)), (3, 3), **options)(x)

        pieces = [
            lambda x: nn.relu(nn.BatchNorm(True)(conv(x))),
            lambda x: x + conv(nn.gelu(conv(x)), x.shape[-1]),
            lambda x: nn.max_pool(x, (2, 2), padding="SAME"),
            lambda x: nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
            lambda x: jnp.concatenate([x, conv(x, padding="CIRCULAR")], -1),
            lambda x: nn.sigmoid(conv(x)),
            lambda x: x * nn.sigmoid(nn.Dense(x.shape[-1])(x.mean((1, 2), keepdims=True))),
            lambda x: conv(x, x.shape[-1], feature_group_count=x.shape[-1]),
            lambda x: nn.LayerNorm()(conv(x)),
            lambda x: nn.ConvTranspose(4, (2, 2), transpose_kernel=True)(x),
            lambda x: conv(jnp.pad(x, ((0, 0), (1, 0), (1, 0), (0, 0)))[:, :-1, :-1]),
        ]
        x = conv(x)
        # Between them, three seeds in a row use every piece.
        for piece in rng.permutation(np.arange(4) + 4 * self.seed) % len(pieces):
            x = pieces[piece](x)
        x = x.transpose(0, 3, 1, 2) if self.seed % 2 else x
        return nn.Dense(3)(nn.tanh(nn.Dense(5)(x.reshape(len(x), -1))))


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_shrink_to_what_was_zeroed(seed):
    variables, small, small_variables = zeroed_and_shrunk(
        RandomNet(seed), normal(0, 2, 4, 4, 2), seed
    )
    x = normal(1, 5, 4, 4, 2)
    expected = jax.jit(RandomNet(seed).apply)(variables, x)
    assert_close(jax.jit(small.apply)(small_variables, x), expected)


def test_training_mode_keeps_dropout_masks_and_updates_statistics():
    variables, small, small_variables = zeroed_and_shrunk(LinenNet(), normal(0, 2, 4, 4, 1))

    def train(module, variables):
        options = {"train": True, "mutable": "batch_stats", "rngs": {"dropout": jax.random.key(3)}}
        return jax.jit(functools.partial(module.apply, **options))(variables, normal(1, 7, 4, 4, 1))

    (expected, full), (actual, narrow) = train(LinenNet(), variables), train(small, small_variables)
    assert_close(actual, expected)
    kept = variables["params"]["Conv_0"]["bias"] != 0
    assert_close(narrow, jax.tree.map(lambda statistic: statistic[kept], full))


class Attention(nn.Module):
    """Four query heads on two key and value heads."""

    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.DenseGeneral((heads, 3))(x) for heads in (4, 2, 2))
        x = nn.DenseGeneral(5, (-2, -1))(jax.nn.dot_product_attention(q, k, v))
        return nn.Dense(2)(nn.MultiHeadDotProductAttention(2, qkv_features=6)(x))


def test_attention_only_takes_shapes_that_it_can_express():
    x = normal(0, 2, 3, 4)
    variables, small, small_variables = zeroed_and_shrunk(Attention(), x)
    q, k, v = (small_variables["params"][f"DenseGeneral_{i}"]["bias"].shape for i in range(3))
    assert (q, k, v) in [((4, 3), (2, 3), (2, 3)), ((2, 3), (1, 3), (1, 3))]
    assert_close(jax.jit(small.apply)(small_variables, x), jax.jit(Attention().apply)(variables, x))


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
    with pytest.warns(UserWarning, match="removed nothing"):
        jaxcomp.shrink(apply, params, groups)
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
