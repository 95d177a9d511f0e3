import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.numerics import catalog
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.ptq import correction, gptq, linalg, smoothing
from jaxcomp.ptq.options import RecipeOptions
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.statistics import Drift, Moments
from pallas_kernels.packed_matmul.reference import to_codes, to_values
from tests.toys import mean_square, normal

N, M = 96, 10
X = normal(0, 400, N) @ (normal(1, N, N) * np.geomspace(1, 0.05, N, dtype=np.float32)[:, None])
W = normal(2, N, M)


def dense(params, x):
    return x @ params["w"]


def textbook_gptq(weight, hessian, scale, order):
    """The paper's algorithm, with its inverse, in float64. Arrays are [outputs, inputs]."""
    hessian = hessian + 0.01 * hessian.diagonal().mean() * np.eye(len(hessian))
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    weight, codes = np.float64(weight[:, order]), np.zeros(weight.shape)
    for j, column in enumerate(order):
        codes[:, column] = np.rint(weight[:, j] / scale[:, column]).clip(-8, 7)
        error = (weight[:, j] - codes[:, column] * scale[:, column]) / upper[j, j]
        weight[:, j + 1 :] -= np.outer(error, upper[j, j + 1 :])
    return codes


@pytest.mark.parametrize(
    ("act_order", "implementation"),
    [(False, None), (True, "gpu_interpret"), (True, "tpu_interpret")],
)
def test_the_codes_are_those_of_the_published_algorithm(act_order, implementation):
    rows = []
    options = {"act_order": act_order, "implementation": implementation, "report": rows.append}
    batches = [(X[:300],), (X[300:],)]
    _, params = jaxcomp.quantize(dense, {"w": W}, batches, fast=True, **options)
    hessian = np.float64(X).T @ X
    order = np.argsort(-hessian.diagonal()) if act_order else np.arange(N)
    expected = textbook_gptq(W.T, hessian, np.repeat(params["w"].scale, 32, 1), order)
    np.testing.assert_array_equal(params["w"].codes().T, expected)
    assert rows[0].error == mean_square(X @ (W - params["w"].dequantize()))
    _, plain = jaxcomp.quantize(dense, {"w": W}, batches, method="rtn")
    assert rows[0].rtn_error == mean_square(X @ (W - plain["w"].dequantize()))


def test_spans_joined_rows_and_sampled_rows_keep_the_codes_and_the_errors(monkeypatch):
    def two(params, x):
        return x @ params["a"], x @ params["b"]

    monkeypatch.setattr(gptq, "_SPAN", 64)
    x = normal(0, 900, 200) @ normal(1, 200, 200)
    floats = {"a": normal(2, 200, 512) * np.exp(normal(3, 512)), "b": normal(4, 200, 3)}
    rows, options = [], {"group_size": 40, "fast": True}
    _, params = jaxcomp.quantize(two, floats, [(x,)], report=rows.append, **options)
    _, plain = jaxcomp.quantize(two, floats, [(x,)], method="rtn", group_size=40)
    hessian = np.float64(x).T @ x
    for row, (name, w) in zip(rows, floats.items(), strict=True):
        scale, order = np.repeat(params[name].scale, 40, 1), np.argsort(-hessian.diagonal())
        expected = textbook_gptq(w.T, hessian, scale, order)
        assert np.mean(expected == params[name].codes().T) > 0.995
        assert row.error == mean_square(x @ (w - params[name].dequantize()))
        rtn_error = float(np.mean((x @ (w - plain[name].dequantize())) ** 2))
        assert row.rtn_error == pytest.approx(rtn_error, 0.1 if name == "a" else 1e-3)


@pytest.mark.parametrize("projected", [False, True])
def test_the_correction_is_the_least_squares_fit_to_the_float_outputs(projected):
    recipe = Recipe.of(RecipeOptions(scheme="w8a16", group_size=32, correction=1, search=False))
    noisy = X + 0.5 * normal(3, *X.shape)
    sums = (W.T if projected else np.eye(N, dtype=np.float32)) @ (X - noisy).T @ noisy
    moments = Moments([(noisy.T @ noisy)[None]], np.ones((1, N)), np.float32([400]))
    hessian, _ = gptq.factor(recipe, moments, None, 1e-6)
    best = np.linalg.lstsq(noisy, X @ W)[0]
    assert abs(best - W).max() > 0.5
    shift, _ = correction.regress(moments, Drift(sums[None], moments.tokens, projected), 1e-6)
    (rounded,), _ = gptq.solve(recipe, recipe.format, [W.T], None, hessian, shift)
    values = to_values(to_codes(rounded.words, recipe.format.grid, N), rounded.scales.scale, None)
    np.testing.assert_allclose(values.T, best, atol=0.04)


@pytest.mark.parametrize(
    ("name", "divisor"), [("w4a16", 7.5), ("w8a8", 127.5), ("fp8-dynamic", 448)]
)
def test_symmetric_scales(name, divisor):
    scale, *_ = SCHEMES[name].fit(jnp.array([[1.0, -3], [0, 0]]), jnp.float32)
    assert scale[0, 0] == pytest.approx(3 / divisor) and scale[1, 0] > 0


def test_an_asymmetric_range_holds_zero():
    scale, zero, *_ = SCHEMES["w4a16-asym"].fit(jnp.array([[1.0, 3], [-1, 4]]), jnp.float32)
    np.testing.assert_allclose(scale.ravel(), [3 / 15, 5 / 15])
    assert zero.ravel().tolist() == [-8, -5]


@pytest.mark.parametrize("name", ["w4a16", "w4a16-asym", "fp8-dynamic"])
def test_the_search_never_loses_and_its_scales_can_be_stored(name):
    format_, weight = catalog.for_width(SCHEMES[name], 96), normal(0, 20, 96)
    groups, importance = weight.reshape(20, format_.groups(96), -1), normal(1, 96) ** 2

    def loss(scales):
        assert scales.scale.dtype == jnp.bfloat16
        scale, zero = (each[..., None] for each in format_.expand(scales))
        values = (format_.grid.encode(groups, scale, zero) - zero) * scale
        return ((groups - values) ** 2 * importance.reshape(groups[0].shape)).sum(2)

    plain, best = (loss(format_.fit(weight, jnp.bfloat16, i)) for i in (None, importance))
    assert (best <= plain * 1.0001).all() and best.sum() < plain.sum()


def test_smoothing_is_the_published_formula_to_the_nearest_power_of_two():
    peaks = np.float32([64, 1, 0.25, 0, 3])
    weights = [np.float32([[1, 1, 0.5, 1, 0]]), np.float32([[0, -1, -4, 0, 0]])]
    assert smoothing.factors(peaks, weights, 0.5).tolist() == [8, 1, 0.25, 1, 1]


@pytest.mark.parametrize("n", [300, 512])
def test_the_loops_for_a_tpu_agree_with_lapack(n):
    x, rows = normal(0, 2 * n, n), normal(1, 5, n)
    lower = np.linalg.cholesky(x.T @ x)
    np.testing.assert_allclose(linalg.cholesky_in_a_loop(x.T @ x), lower, atol=1e-3)
    assert not np.isfinite(linalg.cholesky_in_a_loop(x.T @ x - n * np.eye(n))).all()
    for transposed, divisor in ((False, lower), (True, lower.T)):
        quotient = linalg.divide_in_a_loop(rows, lower, transposed)
        np.testing.assert_allclose(quotient @ divisor, rows, atol=1e-4)
