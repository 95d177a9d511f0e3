import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.fake_quant import lsq
from pallas_kernels.grids import FP4, IQ4
from tests.pallas_kernels.test_fake_quant import EVERY, both_passes


@pytest.mark.parametrize("implementation", EVERY)
def test_values_worked_by_hand(implementation):
    x, cotangent = jnp.array([-1.3, -0.4, 0, 0.1, 0.3, 0.9, 2.5]), jnp.arange(1.0, 8)
    for ends, scalars, expected in [
        ((-4, 3), [0.25], [[-1, -0.5, 0, 0, 0.25, 0.75, 0.75], [0, 2, 3, 4, 5, 0, 0], 31.6]),
        (
            (0, 7),
            [0.25, -0.45],
            [[-0.45, -0.45, 0.05, 0.05, 0.3, 0.8, 1.3], [0, 2, 3, 4, 5, 6, 0], 46, 8],
        ),
    ]:
        function = functools.partial(lsq, ends=ends, implementation=implementation)
        for found, wanted in zip(
            both_passes(function, x, cotangent, *scalars), expected, strict=True
        ):
            np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("implementation", EVERY)
def test_channels_that_overhang_a_block(implementation):
    rng = np.random.default_rng(0)
    d, z = (rng.uniform(*ends, 1030).astype(np.float32) for ends in ((0.2, 0.4), (-1, 1)))
    v = rng.integers(-4, 4, (131, 1030)) + rng.uniform(0.05, 0.45, (131, 1030)) * rng.choice(
        [-1, 1], 1030
    )
    g, inside, codes = rng.normal(size=v.shape), (v > -2) & (v < 1), np.rint(v.clip(-2, 1))
    function = functools.partial(lsq, ends=(-2, 1), implementation=implementation)
    expected = codes * d + z, g * inside, (g * (codes - v * inside)).sum(0), (g * ~inside).sum(0)
    for found, wanted in zip(both_passes(function, v * d + z, g, d, z), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("implementation", EVERY)
def test_a_bound_passes_no_gradient_and_nan_is_kept(implementation):
    function = functools.partial(lsq, d=0.5, ends=(0, 3), implementation=implementation)
    assert jax.grad(lambda x: function(x).sum())(jnp.array([0, 1, 1.5])).tolist() == [0, 1, 0]
    found = function(jnp.array([jnp.nan, jnp.inf, -jnp.inf], jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(found), [np.nan, 1.5, 0])


@pytest.mark.parametrize("implementation", EVERY)
@pytest.mark.parametrize(("grid", "shape"), [(FP4, (9, 31, 16)), (IQ4, (5, 1100))])
def test_groups_on_a_grid(implementation, grid, shape):
    table = np.array(grid.levels or [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
    rng = np.random.default_rng(0)
    d, z = (rng.uniform(*ends, (*shape[:-1], 1)).astype(np.float32) for ends in ((1, 2), (-1, 1)))
    codes, g = rng.choice(table, shape), rng.normal(size=shape)
    v = codes + rng.uniform(0.05, 0.2, shape) * rng.choice([-1, 1], shape)
    inside = (v > table[0]) & (v < table[-1])
    function = functools.partial(lsq, ends=grid, implementation=implementation)
    sums = (term.sum(-1, keepdims=True) for term in (g * (codes - v * inside), g * ~inside))
    expected = codes * d + z, g * inside, *sums
    for found, wanted in zip(both_passes(function, v * d + z, g, d, z), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-3)
