import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.numerics import learned_bits
from jaxcomp.numerics.quantized_array import from_codes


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
