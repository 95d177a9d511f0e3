"""GGUF's blocks, as the gguf package reads them."""

import dataclasses

import gguf
import numpy as np
import pytest

from jaxcomp.llm.io.gguf import blocks
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.quantized_array import packed
from jaxcomp.numerics.scales import Scales

# The least and greatest integer scale of the types that have those.
INTEGERS = {"q2_k": (0, 15), "q3_k": (-32, 31), "q4_k": (0, 63), "q5_k": (0, 63)}
INTEGERS |= {"q6_k": (-128, 127), "iq4_xs": (-32, 31)}
NAMES = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", *INTEGERS]


def random_weight(name, shape=(2, 5, 512)):
    """Its codes and scales take every value that can be stored."""
    format, rng, (*rows, inputs) = SCHEMES[name], np.random.default_rng(0), shape

    def halves(count):
        return (rng.choice([-1, 1], (*rows, count)) * rng.uniform(0.1, 1, (*rows, count))).astype(
            "e"
        )

    def parts():
        if name not in INTEGERS:
            return halves(format.groups(inputs)), None
        own = rng.integers(*INTEGERS[name], (*rows, format.groups(inputs)), np.int8, endpoint=True)
        return own, halves(inputs // 256)

    (scale, shared), low = parts(), (None, None) if format.symmetric else parts()
    if not format.symmetric:
        scale[scale == 0] = 1  # A minimum is divided by it.
    words = rng.integers(0, 2**32, (*rows, inputs * format.grid.bits // 32), np.uint32)
    scales, axes = Scales(scale, None, shared, *low), tuple(range(len(rows)))
    return packed(words, scales, None, shape, np.dtype("float32"), axes, format.grid)


@pytest.mark.parametrize("name", NAMES)
def test_blocks_hold_the_weight(name, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK", 768)
    format, weight = SCHEMES[name], random_weight(name)
    assert blocks.format_of(weight).name == name
    data = blocks.encode(format, weight)
    assert data.dtype == np.uint8
    assert data.shape == (2, 5, format.nbytes((5, 512), "float32") // 5)
    found = gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])
    # A minimum is added in another order.
    error = 0 if format.symmetric else 1e-6 * abs(found).max()
    np.testing.assert_allclose(found, weight.dequantize(), rtol=0, atol=error)


def test_other_weights_are_refused():
    weight = random_weight("q4_0")
    assert blocks.format_of(dataclasses.replace(weight, scale=weight.scale.astype("f"))) is None
    assert blocks.format_of(dataclasses.replace(weight, scale=weight.scale[..., ::4])) is None
    with pytest.raises(ValueError, match="not those of q4_1"):
        blocks.encode(SCHEMES["q4_1"], weight)
    with pytest.raises(ValueError, match="GGUF has no type w4a16"):
        blocks.encode(SCHEMES["w4a16"], weight)
