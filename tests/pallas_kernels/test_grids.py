import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grids import FP8, INT4, round_half_even


@pytest.mark.parametrize("rint", [jnp.rint, round_half_even])
def test_the_floating_grid_is_float8_with_its_ties(rint):
    levels = np.arange(127, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)
    between = np.random.default_rng(0).uniform(levels[:-1], levels[1:], (5, 126)).astype(np.float32)
    values = np.concatenate([levels, (levels[:-1] + levels[1:]) / 2, *between])
    values = np.concatenate([values, -values])
    rounded = jax.jit(lambda v: FP8.nearest(v, rint))(values)
    np.testing.assert_array_equal(rounded, values.astype(jnp.float8_e4m3fn).astype(np.float32))


def test_the_ends_saturate():
    assert FP8.nearest(jnp.array([465.0, -1e9])).tolist() == [448, -448]
    assert INT4.nearest(jnp.array([7.5, -7.5, -9, 2.5])).tolist() == [7, -8, -8, 2]
