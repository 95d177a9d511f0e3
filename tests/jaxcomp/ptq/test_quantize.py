import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.numerics import catalog
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.ptq import gptq
from jaxcomp.ptq.options import RecipeOptions
from jaxcomp.ptq.recipe import Recipe
from tests.toys import (
    assert_close,
    mean_square,
    mlp,
    mlp_params,
    normal,
    random_variables,
    zero_groups,
)

pytestmark = pytest.mark.filterwarnings("error:Not everything")

PARAMS = mlp_params(32, 32, 32, 32)
X = normal(0, 256, 8) @ normal(1, 8, 32) + 0.1 * normal(2, 256, 32)


def expanded(params):
    return paths.replace(params, {n: a.dequantize() for n, a in paths.packed(params).items()})


def error(actual, expected):
    return float(np.mean((actual - expected) ** 2) / np.mean(expected**2))


def run(apply, params, *inputs, **options):
    """Returns the quantized pair, and the report by name."""
    rows = []
    pair = jaxcomp.quantize(apply, params, [inputs], report=rows.append, **options)
    return *pair, {row.name: row for row in rows}


def test_each_part_of_the_recipe_helps():
    recipes = [{"method": "rtn"}, {"method": "rtn", "search": True}, {"fast": True}, {}]
    pairs = [run(mlp, PARAMS, X, **recipe)[:2] for recipe in recipes]
    errors = [error(apply(params, X), mlp(PARAMS, X)) for apply, params in pairs]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 4


def test_each_layer_is_solved_on_what_the_quantized_ones_give_it():
    compiled = gptq.solve._cache_size()
    _, params, report = run(mlp, PARAMS, X, fast=True, damping=0.02)
    assert gptq.solve._cache_size() == compiled + 1
    dense = expanded(params)
    x = jax.nn.relu(mlp({name: dense[name] for name in ("fc1", "fc2")}, X))
    miss = x @ (PARAMS["fc3"]["w"] - dense["fc3"]["w"])
    assert list(report) == ["fc1/w", "fc2/w", "fc3/w"]
    assert report["fc3/w"].error == mean_square(miss)


@pytest.mark.parametrize(
    ("scheme", "bits", "bound"),
    [("w4a16-asym", 4, 2e-2), ("w8a8", 8, 5e-4), ("fp8", 8, 1e-2), ("fp8-dynamic", 8, 1e-2)],
)
def test_schemes_survive_saving_and_export(tmp_path, scheme, bits, bound):
    floats = {"fc1": PARAMS["fc1"]}
    apply, params, _ = run(mlp, floats, X, scheme=scheme, fast=True)
    output = jax.jit(apply)(params, X)
    assert 0 < error(output, mlp(floats, X)) < bound
    (layer,) = jaxcomp.summary(apply, params, X).layers
    assert (layer.weight_bits, layer.activation_bits) == (bits, 32 if bits == 4 else 8)
    jaxcomp.save(tmp_path, apply, params)
    loaded, loaded_params = jaxcomp.load(tmp_path, mlp)
    np.testing.assert_array_equal(jax.jit(loaded)(loaded_params, X), output)
    jaxcomp.export(tmp_path / "file", apply, params, X)
    assert_close(
        jax.export.deserialize(bytearray((tmp_path / "file").read_bytes())).call(X), output
    )


def test_smoothing_tames_an_outlier_and_changes_nothing_by_itself():
    size = np.where(np.arange(32) == 3, 200, 1).astype(np.float32)
    floats = {"fc1": {"w": PARAMS["fc1"]["w"] / size[:, None], "b": PARAMS["fc1"]["b"]}}
    x, errors = X * size, []
    for smooth in (0, None):
        apply, params, _ = run(mlp, floats, x, scheme="w8a8", method="rtn", smooth=smooth)
        errors.append(error(apply(params, x), mlp(floats, x)))
    assert errors[1] < errors[0] / 50
    weight = params["fc1"]["w"]
    unrounded = weight.with_input_rounding(dataclasses.replace(weight.input_rounding, grid=None))
    assert_close(apply(paths.replace(params, {"fc1/w": unrounded}), x), mlp(expanded(params), x))


def conv(numbers, **options):
    return lambda w, x: jax.lax.conv_general_dilated(x, w, dimension_numbers=numbers, **options)


SIZES = np.array([20, 50, 26], np.int32)
LAYOUTS = {
    "transposed, on the left": (lambda w, x: w.T @ x, (16, 6), (16, 96)),
    "two input axes": (lambda w, x: jnp.einsum("dht,hod->ot", x, w), (4, 6, 4), (4, 4, 96)),
    "split outputs": (
        lambda w, x: jnp.einsum("tn,bna->tab", x, w.reshape(16, 2, 3).transpose(2, 0, 1)),
        (16, 6),
        (96, 16),
    ),
    "merged inputs": (lambda w, x: x @ w.reshape(16, 6), (2, 8, 6), (96, 16)),
    "experts": (lambda w, x: jnp.einsum("ten,nem->etm", x, w), (16, 3, 6), (96, 3, 16)),
    "ragged experts": (lambda w, x: jax.lax.ragged_dot(x, w, SIZES), (3, 16, 6), (96, 16)),
    "indexed": (lambda w, x: jnp.stack([x @ w[:, 1], 2 * x @ w[:, 0]]), (16, 2, 6), (96, 16)),
    "conv": (
        conv(("NHWC", "HWIO", "NHWC"), window_strides=(2, 1), padding="SAME", rhs_dilation=(1, 2)),
        (2, 2, 4, 6),
        (4, 8, 6, 4),
    ),
    "grouped conv": (
        conv(
            ("NCH", "OIH", "NCH"),
            window_strides=(1,),
            padding=[(0, 1)],
            lhs_dilation=(2,),
            feature_group_count=2,
        ),
        (12, 8, 2),
        (4, 16, 12),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_reported_error_is_the_real_one_in_every_layout(name):
    """It could not be, if the Hessian's features were in any other order than the weight's."""
    layer, w, x = LAYOUTS[name]
    w, x = normal(0, *w), normal(1, *x) + normal(2, *x).cumsum(-1).cumsum(0) / 5
    apply, params, report = run(lambda p, x: layer(p["w"], x), {"w": w}, x, group_size=8, fast=True)
    actual, dense = jax.jit(apply)(params, x), params["w"].dequantize()
    assert_close(actual, layer(dense, x))
    errors = [row.error for row in report.values()]
    mean = np.average(errors, weights=SIZES if "ragged" in name else None)
    assert mean == mean_square(actual - layer(w, x))
    assert sum(errors) < sum(row.rtn_error for row in report.values())


def scanned(params, x):
    def step(x, w):
        return jnp.tanh(x @ w), x.sum(-1)

    return jax.lax.scan(jax.checkpoint(step), x, params["w"], reverse=True)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_a_scanned_stack_gives_what_its_layers_would_apart(scheme):
    def apart(params, x):
        for w in reversed(params):
            x = jnp.tanh(x @ w)
        return x

    layers = [layer["w"] for layer in PARAMS.values()]
    apply, params, report = run(scanned, {"w": np.stack(layers)}, X, scheme=scheme)
    expected_apply, expected, _ = run(apart, layers, X, scheme=scheme)
    assert list(report) == ["w[2]", "w[1]", "w[0]"]
    costs = jaxcomp.summary(apply, params, X), jaxcomp.summary(expected_apply, expected, X)
    assert costs[0].macs == 3 * X.size * 32 and costs[0].bops == costs[1].bops
    np.testing.assert_array_equal(params["w"].codes(), [each.codes() for each in expected])
    np.testing.assert_array_equal(params["w"].scale, [each.scale for each in expected])
    # In w8a8 a token's most negative feature lies on a tie, -127.5, which the last bit decides.
    tolerance = 0.02 if scheme == "w8a8" else 1e-4
    assert_close(jax.jit(apply)(params, X)[0], jax.jit(expected_apply)(expected, X), tolerance)


@pytest.mark.parametrize("implementation", ["gpu_interpret", "tpu_interpret"])
def test_inference_calls_the_kernel_and_expands_nothing(implementation):
    floats = {"w": normal(0, 3, 256, 256) / 16}
    x = normal(1, 2, 256)
    apply, params, _ = run(scanned, floats, x, method="rtn", implementation=implementation)
    assert "packed_matmul" in str(jax.make_jaxpr(apply)(params, x))
    assert "3x256x256xf32" not in jax.jit(apply).lower(params, x).as_text()
    assert_close(jax.jit(apply)(params, x), scanned(expanded(params), x))


def test_a_recurrent_weight_is_solved_on_all_its_steps():
    def recurrent(params, xs):
        def step(h, x):
            return jnp.tanh(h @ params["w"] + x), h

        return jax.lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    floats, xs = {"w": PARAMS["fc1"]["w"]}, X.reshape(4, 64, 32)
    _, params, report = run(recurrent, floats, xs, fast=True)
    miss = recurrent(floats, xs)[1:] @ (floats["w"] - params["w"].dequantize())
    assert report["w"].error == mean_square(miss)


def test_an_expert_without_tokens_falls_back():
    x = normal(0, 4, 64, 16) * np.float32([1, 1, 0, 1])[:, None, None]
    with pytest.warns(UserWarning, match=r"w\[2\]: it saw no token"):
        *_, report = run(lambda p, x: x @ p["w"], {"w": normal(1, 4, 16, 8)}, x, group_size=16)
    assert [row.method for row in report.values()] == ["gptq", "gptq", "rtn", "gptq"]


@pytest.mark.parametrize(
    ("x", "options", "note"),
    [
        (X[:4], {}, "4 tokens for 32 inputs, so its damping is 0.1"),
        (0 * X, {}, "rounded to nearest"),
        (np.ones_like(X), {"damping": 1e-12}, "could not be factored, so its damping"),
    ],
)
def test_poor_data_is_survived_and_reported(x, options, note):
    with pytest.warns(UserWarning, match=note):
        apply, params, _ = run(mlp, {"fc1": PARAMS["fc1"]}, x, **options)
    assert np.isfinite(apply(params, X)).all()


def test_what_cannot_be_quantized_is_named():
    def apply(params, ids):
        x = params["table"][ids] @ params["w"]
        return jax.lax.cond(True, lambda: x @ params["hidden"], lambda: x)

    floats = {"table": X, "w": PARAMS["fc1"]["w"], "hidden": PARAMS["fc2"]["w"], "idle": X}
    with pytest.warns(UserWarning, match="(?s)hidden.*cond.*idle.*not used"):
        apply, params, _ = run(apply, floats, np.arange(4), method="rtn")
    assert list(paths.packed(params)) == ["table", "w"]
    assert "hidden is left" in str(jaxcomp.summary(apply, params, np.arange(4)))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (96, {"group_size": 64}, r"64 does not divide fc1/w \(96 inputs\).* of 32 or 'channel'"),
        (32, {"exclude": "fc11"}, "matches no layer. The nearest"),
        (32, {"exclude": "fc1"}, "no layer to quantize"),
        (32, {"scheme": "w3"}, "Unknown scheme"),
        (32, {"scheme": "w8a8", "group_size": 32}, "takes no group size"),
        (32, {"group_size": 0}, "positive number"),
        (32, {"fast": True, "correction": 0.5}, "Choose one"),
        (32, {"method": "rtn", "act_order": True}, "options of gptq"),
        (32, {"smooth": 2}, "from 0"),
    ],
)
def test_bad_options_are_refused(inputs, options, message):
    with pytest.raises(ValueError, match=message):
        run(mlp, mlp_params(inputs, 4), normal(0, 2, inputs), **options)


def test_each_layer_gets_a_grouping_that_fits_it(caplog):
    def apply(params, x):
        x = conv(("NHWC", "HWIO", "NHWC"), window_strides=(1, 1), padding="VALID")(params["c"], x)
        return x.reshape(len(x), -1) @ params["a"] @ params["b"]

    floats = {"c": normal(0, 3, 3, 3, 16), "a": normal(1, 144, 4), "b": normal(2, 4, 8)}
    x = normal(3, 2, 5, 5, 3)
    model, params, _ = run(apply, floats, x, method="rtn")
    assert error(jax.jit(model)(params, x), apply(floats, x)) < 0.05
    summary = jaxcomp.summary(model, params, x)
    assert summary.group_sizes == {"c": 27, "a": 72, "b": 4} and "group" in str(summary)
    assert "27 inputs for c; 72 inputs for a; 4 inputs for b" in caplog.text
    sizes = {4096: 128, 192: 64, 96: 32, 48: 48, 1000: 40, 147: 49, 262: 262}
    assert {n: catalog.for_width(SCHEMES["w4a16"], n).group_size for n in sizes} == sizes
    with pytest.raises(ValueError, match="None of the group sizes"):
        Recipe.of(RecipeOptions()).for_layers({"a": 128, "b": 48})


def test_batches_of_any_size_from_one_buffer():
    def reused():
        buffer = np.zeros_like(X)
        for start, stop in ((0, 100), (100, 256)):
            buffer[: stop - start] = X[start:stop]
            yield (buffer[: stop - start],)

    rows, floats = [], {"fc1": PARAMS["fc1"]}
    _, params = jaxcomp.quantize(mlp, floats, reused(), fast=True, report=rows.append)
    assert rows[0].error == mean_square(mlp(floats, X) - mlp(expanded(params), X))


def test_bad_data_is_refused():
    with pytest.raises(ValueError, match="A batch is empty"):
        run(mlp, PARAMS, X[:0])
    with pytest.raises(ValueError, match="input of fc1/w holds a NaN"):
        run(mlp, PARAMS, np.where(X[3, 3] == X, np.nan, X))
    with pytest.raises(ValueError, match="weight fc1/w holds a NaN"):
        run(mlp, paths.replace(PARAMS, {"fc1/w": PARAMS["fc1"]["w"] * np.nan}), X)
    with pytest.raises(TypeError, match="tuple of inputs"):
        jaxcomp.quantize(mlp, PARAMS, [X])
    with pytest.raises(ValueError, match="empty"):
        jaxcomp.quantize(mlp, PARAMS, [])
    with pytest.raises(ValueError, match="already quantized"):
        run(*run(mlp, PARAMS, X, method="rtn")[:2], X)


def test_a_shrunk_model_can_be_quantized():
    floats = mlp_params(32, 64, 32)
    groups = jaxcomp.find_groups(mlp, floats, X)
    shrunk = jaxcomp.shrink(mlp, zero_groups(floats, groups)[0], groups)
    apply, params, _ = run(*shrunk, X, scheme="w8a8", fast=True)
    assert params["fc2"]["w"].shape == (32, 32)
    assert error(apply(params, X), shrunk[0](shrunk[1], X)) < 1e-3


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadDotProductAttention(4, dtype=jnp.bfloat16)(nn.LayerNorm()(x)), None


def test_linen_attention_in_a_scan(tmp_path, monkeypatch):
    factored = []
    factor = gptq.factor
    monkeypatch.setattr(gptq, "factor", lambda *args: factored.append(1) or factor(*args))
    module = nn.scan(
        Attention, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )()
    x = X.reshape(8, 32, 32)
    variables = random_variables(module, x, None)
    model, packed = jaxcomp.linen.quantize(module, variables, [(x, None)], fast=True)
    assert len(paths.packed(packed)) == 4
    assert len(factored) == 2 * 2  # Query, key and value share one Hessian.
    output = jax.jit(model.apply)(packed, x, None)[0]
    assert_close(output, module.apply(expanded(packed), x, None)[0], 0.02)
    jaxcomp.linen.save(tmp_path, model, packed)
    model, packed = jaxcomp.linen.load(tmp_path, module)
    np.testing.assert_array_equal(jax.jit(model.apply)(packed, x, None)[0], output)
