import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.numerics import catalog, learned_bits
from jaxcomp.numerics.quantized_array import from_codes
from jaxcomp.ptq import gptq


@pytest.mark.parametrize(
    ("low", "high", "bits"), [(0, 0, 1), (-1, 1, 2), (-8, 7, 4), (-7, 8, 5), (-32767, 32767, 16)]
)
def test_codes_take_the_fewest_bits_that_hold_them(low, high, bits):
    codes = np.random.default_rng(0).integers(low, high + 1, (7, 11))
    codes[0, :2] = low, high
    packed = from_codes(jnp.asarray(codes), jnp.float32(0.5), jnp.float32)
    assert packed.bits == bits
    assert packed.nbytes == 4 * -(-77 * bits // 32) + 4
    np.testing.assert_array_equal(jax.jit(lambda a: a.dequantize())(packed), codes / 2)


@pytest.mark.parametrize("signed", [True, False])
def test_whole_widths_give_full_grids(signed):
    bits = np.arange(2, 17)
    np.testing.assert_array_equal(learned_bits.levels(bits, signed), 2 ** (bits - signed) - 1)
    np.testing.assert_array_equal(learned_bits.whole_bits(bits, signed), bits)
    np.testing.assert_array_equal(learned_bits.whole_bits([-3, 4.3, 40], signed), [2, 5, 16])


def test_no_scalars_make_the_step_negative():
    scalars = {"bits": jnp.float32(-5), "range": jnp.float32(-2), "power": jnp.float32(-1)}
    assert learned_bits.grid(scalars) == (2, 2, 1)


@pytest.mark.parametrize("start", [1, 17])
def test_a_start_out_of_range_is_refused(start):
    with pytest.raises(ValueError, match="2 to 16"):
        jaxcomp.LearnedBits(start)


@pytest.mark.parametrize("sign", [1, -1])
def test_two_bits_can_hold_the_one_weight_that_matters(sign):
    weight = np.random.default_rng(0).normal(0, 0.1, (1, 64)).astype(np.float32)
    weight[0, 3], importance = 6 * sign, np.where(np.arange(64) == 3, 1e6, 1).astype(np.float32)
    format_ = catalog.parse("w2a16:64")
    scales = format_.fit(jnp.asarray(weight), jnp.float32, jnp.asarray(importance))
    assert gptq.nearest_values(format_, weight, scales)[0, 3] == pytest.approx(6 * sign, 0.02)
