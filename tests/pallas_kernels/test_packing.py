import jax
import numpy as np
import pytest

from pallas_kernels.packing import pack, unpack


def big_integer_pack(codes, bits):
    """Writes the codes into one Python integer, and cuts that into words."""
    stream = sum(int(code) << (i * bits) for i, code in enumerate(codes))
    return [(stream >> start) & 0xFFFFFFFF for start in range(0, len(codes) * bits, 32)]


@pytest.mark.parametrize("bits", [*range(1, 18), 31])
def test_words_match_a_big_integer_and_unpack_again(bits):
    rng = np.random.default_rng(bits)
    batches = [rng.integers(0, 2**bits, (2, 2, count), np.uint32) for count in (32, 77, 141)]
    for codes in batches:
        codes[0, 0] = 2**bits - 1

    @jax.jit
    def there_and_back(batches):
        packed = [pack(codes, bits) for codes in batches]
        return packed, [unpack(w, bits, c.shape[-1]) for w, c in zip(packed, batches, strict=True)]

    for codes, words, again in zip(batches, *there_and_back(batches), strict=True):
        assert words.dtype == np.uint32
        assert words.tolist() == [[big_integer_pack(row, bits) for row in rows] for rows in codes]
        np.testing.assert_array_equal(again, codes)


@pytest.mark.parametrize("bits", [0, 32])
def test_impossible_widths_are_refused(bits):
    with pytest.raises(ValueError, match="1 to 31 bits"):
        pack(np.zeros(4, np.uint32), bits)
