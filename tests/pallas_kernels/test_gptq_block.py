import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gptq_block import gptq_block
from pallas_kernels.grids import FP4, FP8, INT4, INT8, IQ4

IMPLEMENTATIONS = ["reference", "gpu_interpret", "tpu_interpret"]


def operands(columns, outputs, grid):
    rng = np.random.default_rng(columns)
    weight, carried = rng.normal(size=(2, columns, outputs))
    scale = rng.uniform(2, 4, weight.shape) / grid.high
    zero = rng.integers(-2, 3, weight.shape) * (not grid.floating)
    feedback = rng.normal(size=(columns, columns)) / columns**0.5
    return [np.float32(each) for each in (weight, 0.1 * carried, feedback, scale, zero)]


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("columns", "outputs", "grid"),
    [(64, 300, INT4), (27, 5, INT8), (1, 33, INT4), (16, 40, FP8), (9, 7, FP4), (9, 7, IQ4)],
)
def test_each_code_is_the_nearest_given_the_earlier_ones(implementation, columns, outputs, grid):
    weight, carried, feedback, scale, zero = given = operands(columns, outputs, grid)
    codes = np.float64(gptq_block(*given, grid=grid, implementation=implementation))
    errors = weight - (codes - zero) * scale
    wanted = (weight + carried + np.tril(feedback, -1) @ errors) / scale + zero
    levels = np.array(grid.levels or np.arange(grid.low, grid.high + 1))
    if grid.floating:
        dtype = jnp.float8_e4m3fn if grid == FP8 else jnp.float4_e2m1fn
        levels = np.arange(2**grid.bits, dtype=np.uint8).view(dtype).astype(float)
    assert np.isin(codes, levels).all()
    least = np.nanmin(abs(wanted[..., None] - levels), -1)
    np.testing.assert_allclose(abs(wanted - codes), least, atol=1e-3)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[1:])
def test_sharded_outputs_stay_where_they_are(implementation):
    given = operands(8, 64, INT4)
    solve = jax.jit(functools.partial(gptq_block, grid=INT4, implementation=implementation))
    expected = solve(*given)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        placed = [jax.device_put(a, jax.P(None, "x" if a.shape[1] == 64 else None)) for a in given]
        assert "all-gather" not in solve.lower(*placed).compile().as_text()
        np.testing.assert_array_equal(solve(*placed), expected)


def test_bad_operands_are_refused():
    given = operands(4, 8, INT4)
    with pytest.raises(ValueError, match=r"\[b, b\]"):
        gptq_block(*given[::-1][1:], given[0], grid=INT4)
    with pytest.raises(ValueError, match="up to 128 columns"):
        gptq_block(*operands(129, 2, INT4), grid=INT4, implementation="gpu")
