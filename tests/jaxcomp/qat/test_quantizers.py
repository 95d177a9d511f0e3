import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp import LearnedBits
from jaxcomp.graph import paths
from tests.toys import assert_close, mlp, mlp_params, normal

X = 5 * normal(0, 8, 4)
PARAMS = mlp_params(4, 6, 3)


def rounded(x, peak, levels):
    return np.round(np.clip(x, -peak, peak) / peak * levels) * peak / levels


@pytest.mark.parametrize("per_channel", [False, True])
def test_matches_numpy_with_calibrated_ranges(per_channel):
    apply, params = jaxcomp.fake_quantize(
        mlp, PARAMS, X, weights=LearnedBits(4, per_channel=per_channel), activations=LearnedBits(3)
    )
    (w1, b1), (w2, b2) = ((layer["w"], layer["b"]) for layer in PARAMS.values())
    q1, q2 = (rounded(w, np.abs(w).max(0 if per_channel else None), 7) for w in (w1, w2))
    x = 5 * normal(1, 3, 4)
    hidden = np.maximum(rounded(x, np.abs(X).max(), 3) @ q1 + b1, 0)
    # A relu's output needs no sign, so three bits give it seven levels.
    expected = rounded(hidden, (X @ w1 + b1).max(), 7) @ q2 + b2
    assert_close(jax.jit(apply)(params, x), expected)


def test_gradients_pass_straight_through_and_reach_every_scalar_but_the_widths():
    quantizer = LearnedBits(nonlinear=True)
    block = jax.checkpoint(jax.jit(mlp))
    apply, params = jaxcomp.fake_quantize(
        block, PARAMS, X, weights=quantizer, activations=quantizer
    )

    def gradient(apply, params):
        return jax.grad(lambda p: jnp.square(apply(p, X / 2)).mean())(params)

    actual = jax.jit(gradient, static_argnums=0)(apply, params)
    assert_close(actual["model"], gradient(mlp, PARAMS), 1e-3)
    for name, slope in paths.flatten(actual["quant"]).items():
        assert np.isfinite(slope) and (slope == 0) == name.endswith("bits")
    assert "remat" in str(jax.make_jaxpr(apply)(params, X)).replace("checkpoint", "remat")


def test_a_tied_weight_has_one_quantizer_and_covers_both_inputs():
    def apply(w, x):
        return {"out": (3 * (x @ w)) @ w.T}

    w = normal(0, 4, 6)
    quantized, params = jaxcomp.fake_quantize(apply, w, X, activations=LearnedBits())
    (roles,) = params["quant"].values()
    assert_close(roles["x"]["range"], np.abs(3 * X @ w).max())
    assert_close(quantized(params, X), apply(w, X), 1e-3)


def test_a_layer_inside_a_custom_derivative_is_reported():
    product = jax.custom_jvp(jnp.matmul)
    product.defjvps(lambda dx, _, x, w: dx @ w, lambda dw, _, x, w: x @ dw)

    def apply(params, x):
        return product(x, params["fc1"]["w"]) @ params["fc2"]["w"]

    apply, params = jaxcomp.fake_quantize(apply, PARAMS, X, activations=LearnedBits())
    assert set(params["quant"]["fc1/w"]) == {"w"}
    assert "custom derivative" in jaxcomp.summary(apply, params, X).left_float["fc1/w"]


def test_excluded_layers_stay_float():
    apply, params = jaxcomp.pack(*jaxcomp.fake_quantize(mlp, PARAMS, X, exclude=["fc2"]))
    assert isinstance(params["model"]["fc1"]["w"], jaxcomp.QuantizedArray)
    np.testing.assert_array_equal(params["model"]["fc2"]["w"], PARAMS["fc2"]["w"])
    assert "fc2/w is left unquantized: it is excluded" in str(jaxcomp.summary(apply, params, X))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("bits", [3, 8])
def test_ties_get_the_same_codes_in_training_packing_and_files(tmp_path, bits, dtype):
    top = 2 ** (bits - 1) - 1
    halves = np.arange(-2 * top, 2 * top + 1)[:, None] / 2
    w = jnp.asarray(halves * np.float32([1, 0.1, 0.37, 1e-3, 7.7]), dtype)
    eye = jnp.eye(len(w), dtype=dtype)

    def original(w, x):
        return x @ w

    apply, params = jaxcomp.fake_quantize(
        original, w, eye, weights=LearnedBits(bits, per_channel=True)
    )
    trained = jax.jit(apply)(params, eye)
    packed = jaxcomp.pack(apply, params)
    jaxcomp.save(tmp_path, *packed)
    loaded = jaxcomp.load(tmp_path, original)
    np.testing.assert_array_equal(loaded[1]["model"].codes()[:, 0], np.round(halves[:, 0]))
    closed_over = jax.jit(functools.partial(apply, params))(eye)
    for result in (
        apply(params, eye),
        closed_over,
        packed[0](packed[1], eye),
        loaded[0](loaded[1], eye),
    ):
        assert result.dtype == dtype
        np.testing.assert_array_equal(result, trained)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": 8}, TypeError, "LearnedBits"),
        ({"weights": None}, ValueError, "nothing to quantize"),
        ({"activations": LearnedBits(per_channel=True)}, ValueError, "for weights"),
        ({"exclude": "fc3"}, ValueError, "nearest are.*fc2/w"),
        ({"exclude": "fc*"}, ValueError, "no dense or conv layer"),
        ({"implementation": "cuda"}, ValueError, "reference"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        jaxcomp.fake_quantize(mlp, PARAMS, X, **options)


def test_bad_values_name_the_layer():
    with pytest.raises(ValueError, match="input of fc1/w holds a NaN"):
        jaxcomp.fake_quantize(mlp, PARAMS, np.where(X > 6, np.nan, X), activations=LearnedBits())
    with pytest.warns(UserWarning, match="fc1/w is all zero"):
        apply, params = jaxcomp.fake_quantize(mlp, PARAMS, 0 * X, activations=LearnedBits())
    params["quant"]["fc2/w"]["w"]["range"] *= np.nan
    with pytest.raises(ValueError, match="Cannot pack fc2/w"):
        jaxcomp.pack(apply, params)


@pytest.mark.parametrize("wrap", [jax.jit, functools.partial, lambda f: lambda p, x: f(p, x)])
def test_a_wrapped_function_is_refused(tmp_path, wrap):
    params = mlp_params(4, 6, 3)
    params["fc1"]["w"][:, 0] = params["fc1"]["b"][0] = 0
    shrunk = jaxcomp.shrink(mlp, params, jaxcomp.find_groups(mlp, params, X))
    for apply, params in (shrunk, jaxcomp.fake_quantize(mlp, PARAMS, X)):
        with pytest.raises(TypeError, match="carries the model's settings"):
            jaxcomp.save(tmp_path, wrap(apply), params)
        with pytest.raises(TypeError, match="carries the model's settings"):
            jaxcomp.summary(wrap(apply), params, X)


def test_verbs_out_of_order_are_refused():
    with pytest.raises(ValueError, match="needs a quantized model"):
        jaxcomp.pack(mlp, PARAMS)
    apply, params = jaxcomp.fake_quantize(mlp, PARAMS, X)
    with pytest.raises(ValueError, match="already quantized"):
        jaxcomp.fake_quantize(apply, params, X)
    with pytest.raises(ValueError, match="params that came with it"):
        apply(PARAMS, X)
    with pytest.raises(ValueError, match="shrink first"):
        jaxcomp.shrink(*jaxcomp.pack(apply, params), jaxcomp.find_groups(apply, params, X))


def test_a_forced_kernel_is_used():
    options = {"weights": LearnedBits(4), "activations": LearnedBits(4)}
    apply, params = jaxcomp.fake_quantize(mlp, PARAMS, X, **options)
    forced, _ = jaxcomp.fake_quantize(mlp, PARAMS, X, implementation="tpu_interpret", **options)
    assert "pallas_call" in str(jax.make_jaxpr(forced)(params, X))
    assert_close(jax.jit(forced)(params, X), jax.jit(apply)(params, X), 1e-6)
