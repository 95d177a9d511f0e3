import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.fake_quant import fake_quant, reference, tpu
from pallas_kernels.fake_quant.case import Case
from pallas_kernels.grids import round_half_even
from tests.needs import GPU_BACKEND

KERNELS = ["gpu_interpret", "tpu_interpret"]
EVERY = ["reference", *KERNELS]


def using(implementation):
    return functools.partial(fake_quant, implementation=implementation)


def both_passes(function, x, cotangent, *scalars):
    @jax.jit
    def run(x, cotangent, *scalars):
        out, pullback = jax.vjp(function, x, *scalars)
        return out, *pullback(cotangent)

    return run(x, cotangent, *scalars)


def closed_form(x, cotangent, d, q_m, t=None):
    """Q and its gradients in float64, straight from the formulas."""
    x, g, d, q_m = (np.asarray(value, np.float64) for value in (x, cotangent, d, q_m))
    power = 1.0 if t is None else np.asarray(t, np.float64)
    sign, magnitude, clipped = np.sign(x), np.minimum(np.abs(x), q_m), np.abs(x) > q_m
    c = magnitude**power

    def total(term):
        shape = (1,) * (x.ndim - d.ndim) + d.shape
        return term.sum(tuple(i for i, n in enumerate(shape) if n == 1)).reshape(d.shape)

    results = [
        sign * d * np.round(c / d),
        g * ~clipped,
        total(g * sign * (np.round(c / d) - c / d)),
        total(g * sign * clipped * power * q_m ** (power - 1)),
    ]
    if t is not None:
        results.append(total(g * sign * c * np.log(np.where(x == 0, 1, magnitude))))
    return results


def draw(shape, scalar_shape, nonlinear, dtype=np.float32):
    """Returns x, a cotangent and scalars. No x is so near a tie that precision decides its code."""
    rng = np.random.default_rng(0)
    q_m = rng.uniform(0.8, 1.2, scalar_shape).astype(np.float32)
    t = rng.uniform(0.6, 1.3, scalar_shape).astype(np.float32) if nonlinear else np.float32(1)
    d = np.asarray(q_m**t / 7.2, np.float32)
    x, cotangent = (rng.normal(size=shape).astype(dtype) for _ in range(2))
    near_tie = np.abs(np.abs(x.astype(np.float64)) ** t / d % 1 - 0.5) < 1e-3
    x = np.where(near_tie, 0, x).astype(dtype)
    return x, cotangent, d, q_m, *([t] if nonlinear else [])


def assert_matches(results, expected):
    x = results[0]
    for result, value in zip(results, expected, strict=True):
        assert result.shape == value.shape
        summed = x.size / result.size
        rtol = 2**-8 if result.dtype == jnp.bfloat16 else 1e-5
        np.testing.assert_allclose(np.asarray(result, np.float64), value, rtol, 4e-6 * summed**0.5)


@pytest.mark.parametrize("implementation", [None, *KERNELS])
def test_values_of_the_geta_authors_code(implementation):
    x, cotangent = np.float32([-1.3, -0.4, 0, 0.1, 0.3, 0.9, 2.5]), np.arange(1, 8, dtype="f")
    out, for_x, *rest = both_passes(using(implementation), x, cotangent, 0.25, 1.0)
    assert out.tolist() == [-1, -0.5, 0, 0, 0.25, 1, 1]
    assert for_x.tolist() == [0, 2, 3, 4, 5, 6, 0]
    np.testing.assert_allclose(rest, [-1, 6], atol=1e-5)

    out, _, *rest = both_passes(using(implementation), x, cotangent, 0.25, 0.81, 0.5)
    assert out.tolist() == [-1, -0.75, 0, 0.25, 0.5, 1, 1]
    np.testing.assert_allclose(rest, [1.8455, 6.6667, -7.3265], atol=1e-4)


@pytest.mark.parametrize("implementation", EVERY)
@pytest.mark.parametrize(
    ("shape", "scalar_shape", "nonlinear", "dtype"),
    [
        ((), (), True, np.float32),
        ((4099,), (1,), False, jnp.bfloat16),
        ((3, 3, 5, 10), (1, 1, 1, 10), True, jnp.bfloat16),
        # These two overhang a block on both axes, in both kernels.
        ((131, 1030), (), True, np.float32),
        ((131, 1030), (1030,), False, np.float32),
    ],
)
def test_closed_form(implementation, shape, scalar_shape, nonlinear, dtype):
    arguments = draw(shape, scalar_shape, nonlinear, dtype)
    results = both_passes(using(implementation), *arguments)
    assert [each.dtype for each in results[:3]] == [dtype, dtype, np.float32]
    assert_matches(results, closed_form(*arguments))


@pytest.mark.parametrize("scalar_shape", [(4, 1, 1), (1, 3, 5), (4, 3, 5)])
def test_other_channel_layouts_run_only_on_the_reference(scalar_shape):
    x, cotangent, *scalars = arguments = draw((4, 3, 5), scalar_shape, nonlinear=True)
    assert_matches(both_passes(fake_quant, x, cotangent, *scalars), closed_form(*arguments))
    with pytest.raises(ValueError, match="per channel of the last axis"):
        fake_quant(x, *scalars, implementation="gpu_interpret")


def test_scalars_of_different_shapes_get_their_own_gradients():
    x, cotangent, d, _ = draw((6, 5), (1, 5), nonlinear=False)
    *_, for_d, for_q_m = both_passes(fake_quant, x, cotangent, d, 0.75)
    *_, expected_d, expected_q_m = closed_form(x, cotangent, d, np.full_like(d, 0.75))
    np.testing.assert_allclose(for_d, expected_d, atol=1e-5)
    np.testing.assert_allclose(for_q_m, expected_q_m.sum(), atol=1e-5)


@pytest.mark.parametrize("implementation", EVERY)
def test_ties_get_the_same_code_everywhere(implementation):
    d = np.float32([0.25, 0.1, 0.3, 1 / 127])
    x = (np.arange(-300, 300, dtype=np.float32)[:, None] + np.float32(0.5)) * d
    expected = np.rint(x * (1 / d)) * d
    np.testing.assert_array_equal(jax.jit(using(implementation))(x, d, 1000.0), expected)


def test_rounding_for_triton_is_rint():
    centres = np.float32([0, 0.5, 1.5, 2.5, 2**22 + 0.5, 2**23, 2**23 + 1, 2**24, 1e30, np.inf])
    values = np.concatenate([centres, np.nextafter(centres, 0), np.nextafter(centres, np.inf)])
    values = np.concatenate([values, -values, np.float32([np.nan])])
    np.testing.assert_array_equal(jax.jit(round_half_even)(values), np.rint(values))


@pytest.mark.parametrize("implementation", EVERY)
def test_infinity_is_clipped_and_nan_is_kept(implementation):
    x = np.float32([np.inf, -np.inf, np.nan])
    out, _, for_d, _ = both_passes(using(implementation), x, np.ones_like(x), 0.25, 1.0)
    np.testing.assert_array_equal(out, [1, -1, np.nan])
    assert np.isnan(for_d)


def test_tpu_kernel_stays_in_bounds_under_the_strict_interpreter():
    x, cotangent, *scalars = arguments = draw((131, 1030), (1, 1030), nonlinear=True)
    strict = pltpu.InterpretParams(uninitialized_memory="nan", out_of_bounds_reads="raise")
    tiles = Case(x.shape, "float32", "channel").kernels()[-1].tiles
    out = jax.block_until_ready(tpu.forward(x, *scalars, tiles=tiles, interpret=strict))
    gradients = tpu.backward(x, cotangent, *scalars, tiles=tiles, interpret=strict)
    assert_matches([out, *gradients], closed_form(*arguments))


@pytest.mark.parametrize("implementation", EVERY)
def test_vmap_scan_and_remat(implementation):
    # Mosaic GPU's interpreter cannot run under remat. Its kernels are compiled there.
    is_mosaic = implementation == "gpu_interpret" and GPU_BACKEND == "mosaic_gpu"
    remat = jax.jit if is_mosaic else jax.checkpoint

    def layers(x, *scalars):
        layer = remat(jax.vmap(using(implementation), in_axes=(0, None, None, None)))
        return jax.lax.scan(lambda _, each: (None, layer(*each)), None, (x, *scalars))[1]

    x, cotangent, *scalars = draw((2, 3, 4, 5), (2, 1, 1, 5), nonlinear=True)
    results = both_passes(layers, x, cotangent, *(scalar[:, 0] for scalar in scalars))
    out, for_x, *rest = closed_form(x, cotangent, *scalars)
    assert_matches(results, [out, for_x, *(each[:, 0] for each in rest)])


@pytest.mark.parametrize("implementation", KERNELS)
def test_vmap_over_the_scalars(implementation):
    arguments = draw((3, 4, 5), (3, 1, 1), nonlinear=True)
    results = both_passes(jax.vmap(using(implementation)), *arguments)
    assert_matches(results, closed_form(*arguments))


@pytest.mark.parametrize("implementation", EVERY)
def test_a_second_derivative_passes_straight_through(implementation):
    quantize = using(implementation)
    assert jax.jit(jax.grad(jax.grad(lambda x: quantize(x, 0.25, 1.0) ** 2)))(0.3) == 2


def test_eager_call_with_python_numbers():
    assert fake_quant([-1.3, 0.1, 0.3], 0.25, 1).tolist() == [-1, 0, 0.25]


def test_on_a_cpu_the_automatic_choice_is_the_bare_reference():
    def traced(function):
        gradient = jax.value_and_grad(lambda *args: function(*args).sum(), (0, 1, 2, 3))
        return jax.jit(gradient).trace(np.ones((4, 5), np.float32), 0.25, 1.0, 0.5)

    automatic = traced(fake_quant)
    assert str(automatic.jaxpr) == str(traced(using("reference")).jaxpr)
    assert "conditional" not in automatic.lower().compile().as_text()


@pytest.mark.parametrize("x", [np.ones(3, np.float16), np.ones((0, 3), np.float32)])
def test_what_the_kernels_cannot_take(x):
    expected = reference.forward(x, np.float32(0.25), np.float32(0.5), None)
    np.testing.assert_array_equal(fake_quant(x, 0.25, 0.5), expected, strict=True)
    with pytest.raises(ValueError, match="'tpu' cannot run here: the kernels take"):
        fake_quant(x, 0.25, 0.5, implementation="tpu")


def test_mistakes_are_named():
    x = np.ones((2, 3), np.float32)
    with pytest.raises(TypeError, match="floating-point x, not int32"):
        fake_quant(x.astype(np.int32), 0.25, 1.0)
    with pytest.raises(ValueError, match=r"Unknown implementation 'cuda'.*'gpu'"):
        fake_quant(x, 0.25, 1.0, implementation="cuda")
    with pytest.raises(ValueError, match=r"q_m has shape \(2,\)"):
        fake_quant(x, 0.25, np.ones(2))
    with pytest.raises(ValueError, match=r"d has shape \(1, 2, 3\)"):
        fake_quant(x, np.ones((1, 2, 3)), 1.0)
