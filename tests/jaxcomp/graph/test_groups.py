import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxcomp
from examples.resnet import ResNet
from tests.toys import LinenNet, mlp, mlp_params, normal

X = normal(0, 2, 4)
PARAMS = mlp_params(4, 6, 3)


def abstract(module, x):
    return jax.eval_shape(module.init, jax.random.key(0), x)


def test_resnet20_has_the_known_groups_and_macs():
    module, x = ResNet(blocks=3), jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.float32)
    variables = abstract(module, x)
    groups = jaxcomp.linen.find_groups(module, variables, x)
    assert (len(groups), len(groups.families)) == (448, 12)
    summary = jaxcomp.linen.summary(module, variables, x)
    assert (summary.macs, len(summary.layers)) == (40_813_184, 22)


def test_groups_are_the_same_in_training_and_evaluation():
    x = normal(0, 2, 4, 4, 1)
    for train in (False, True):
        groups = jaxcomp.linen.find_groups(
            LinenNet(), abstract(LinenNet(), x), x, kwargs={"train": train}
        )
        assert groups.families == (
            (("Conv_0/kernel", "Conv_1/kernel"), 6),
            (("Dense_0/kernel",), 10),
        )


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "relu6",
        "gelu",
        "silu",
        "tanh",
        "elu",
        "leaky_relu",
        "hard_tanh",
        "hard_silu",
        "mish",
    ],
)
def test_activations_that_keep_zero_are_followed(name):
    apply = functools.partial(mlp, activation=getattr(jax.nn, name))
    assert len(jaxcomp.find_groups(apply, PARAMS, X)) == 6


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (jax.nn.sigmoid, "not zero at the next layer"),
        (jax.nn.softplus, "not zero at the next layer"),
        (lambda x: x + 1, "not zero at the next layer"),
        (jnp.cos, "not zero at the next layer"),
        (lambda x: jnp.maximum(x, 0.1), "not zero at the next layer"),
        (lambda x: x / (x.std(0) + 1e-5), "no finite gradient at sqrt"),
        (jax.nn.softmax, "works across its channels"),
        (jax.nn.standardize, "a bare norm"),
        (lambda x: x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + 1), "see through_norms"),
        (lambda x: x * (x.var(1, keepdims=True) + 1), "as in a variance"),
        (lambda x: x[:, ::2].repeat(2, 1), "a strided slice"),
        (lambda x: x[:, ::-1], "rev works across"),
        (lambda x: jnp.cumsum(x, 1), "cumsum, which has no rule"),
        (lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.tanh, x), "its channels"),
    ],
)
def test_what_cannot_be_followed_is_left_whole_with_a_reason(activation, reason):
    apply = functools.partial(mlp, activation=activation)
    groups = jaxcomp.find_groups(apply, PARAMS, X)
    assert len(groups) == 0
    assert reason in groups.left_whole["fc1/w"]
    assert reason in str(jaxcomp.summary(apply, PARAMS, X))


def test_a_residual_from_the_input_is_left_whole():
    def apply(params, x):
        return (x + x @ params["fc1"]["w"]) @ params["fc2"]["w"]

    groups = jaxcomp.find_groups(apply, mlp_params(4, 4, 3), X)
    assert "model's input" in groups.left_whole["fc1/w"]


def test_matrices_that_are_not_layers_are_named():
    params = {name: normal(0, 4, 4) for name in ("table", "normed", "spare", "head")}
    params["branch"], fixed = normal(0, 4, 4), jnp.eye(4)

    def apply(params, tokens):
        x = params["table"][tokens] @ (params["normed"] / 2) @ fixed
        return jax.lax.cond(x[0, 0] > 0, jnp.dot, jnp.dot, x, params["branch"]) @ params["head"]

    tokens = jnp.array([1, 2])
    reasons = jaxcomp.summary(*jaxcomp.fake_quantize(apply, params, tokens), tokens).left_float
    assert "table" not in reasons
    assert "cond" in reasons["branch"]
    assert "div" in reasons["normed"]
    assert "not used" in reasons["spare"]
    assert "closed over" in reasons["constant [4, 4]"]


def test_statistics_count_as_outputs_unless_they_are_marked_as_state():
    module = nn.Sequential([nn.Dense(5), nn.BatchNorm(False), nn.Dense(2)])
    arguments = module.apply, abstract(module, X), X
    kwargs, state = {"mutable": ["batch_stats"]}, {"params": False, "batch_stats": True}
    assert len(jaxcomp.find_groups(*arguments, kwargs=kwargs)) == 0
    assert len(jaxcomp.find_groups(*arguments, kwargs=kwargs, state=state)) == 5
    with pytest.raises(ValueError, match="mask does not fit"):
        jaxcomp.find_groups(*arguments, state={"stats": True})


@pytest.mark.parametrize("train", [False, True])
def test_batchnorm_without_a_scale_is_left_whole_in_either_mode(train):
    module = nn.Sequential([nn.Dense(5), nn.BatchNorm(not train, use_scale=False), nn.Dense(2)])
    assert len(jaxcomp.linen.find_groups(module, abstract(module, X), X)) == 0


def test_a_second_output_is_not_taken_for_state():
    def apply(params, x):
        hidden = x @ params["fc1"]["w"]
        return hidden @ params["fc2"]["w"], hidden

    state = {"fc1": {"w": False, "b": True}, "fc2": False}
    assert len(jaxcomp.find_groups(apply, PARAMS, X[0], state=state)) == 0


def test_exclude_matches_whole_parts_of_a_name():
    params = mlp_params(4, *[3] * 11)
    groups = jaxcomp.find_groups(mlp, params, X, exclude="fc1")
    assert set(groups.left_whole) == {"fc1/w", "fc11/w"}
    with pytest.raises(ValueError, match=r"'fx2' matches no layer.*fc2/w"):
        jaxcomp.find_groups(mlp, params, X, exclude=["fc1", "fx2"])


def test_a_missing_example_is_refused():
    with pytest.raises(TypeError, match="needs an example input"):
        jaxcomp.find_groups(mlp, PARAMS)
