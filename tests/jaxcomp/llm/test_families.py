"""Every family and variant in `tests.families`, against transformers. It needs `parity`."""

import dataclasses
import runpy

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm.io.reader import Checkpoint, nest
from jaxcomp.llm.models import decoder, generation, spec
from jaxcomp.llm.models.families import ARCHITECTURES
from jaxcomp.llm.models.multimodal import MULTIMODAL
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.input_rounding import InputRounding
from tests import families
from tests.examples import scripts
from tests.families import CONFIGS, their_logits, torch, transformers
from tests.tiny_llm import TOKENS
from tests.toys import assert_close

# Those that fold smoothing into other places than Llama does.
OWN_SITES = "gemma3", "gemma4 experts", "olmo2", "phi4", "qwen3_5_moe", "deepseek_v3"


@pytest.fixture(scope="module", autouse=True)
def converters():
    runpy.run_path(str(scripts.EXAMPLES / "packed_experts.py"))["register"]()


def assert_folding_keeps_the_function(checkpoint):
    """Smoothing goes into each place that takes it."""
    settings, rng = (SCHEMES["w8a16"], np.float32), np.random.default_rng(0)
    block = checkpoint.config.blocks[0]
    flat = jax.device_get(traverse_util.flatten_dict(checkpoint.block(0), sep="."))
    for group in block.readers():
        factors = rng.uniform(0.5, 2, block.layers()[group[0]].inputs).astype(np.float32)
        for name in block.smoothable(*settings).intersection(group):
            rounding = InputRounding(factors, None, None)
            flat[f"{name}.weight"] = flat[f"{name}.weight"].with_input_rounding(rounding)
    folded = block.fold(flat, *settings)
    packed = paths.packed(folded).values()
    assert all(x.input_rounding is None or x.input_rounding.smoothing is None for x in packed)
    x = rng.normal(size=(2, 24, checkpoint.config.width)).astype(np.float32)
    assert_close(*(decoder.run_block(block, nest(each), x) for each in (folded, flat)))


@pytest.mark.parametrize("name", CONFIGS)
def test_family(tmp_path, name):
    folder, out = families.write(tmp_path / "model", CONFIGS[name]), tmp_path / "out"
    checkpoint, model = Checkpoint(folder), families.their_model(folder)
    apply, params = jaxcomp.llm.load(folder)

    # A step of the cache gives what a whole pass does.
    settings = TOKENS[:, :9], 15, 0, jax.random.key(0)
    new = np.stack([*generation.continuation(checkpoint.config, params, *settings)], 1)
    tokens = np.hstack([TOKENS[:, :9], new])
    theirs = model(torch.tensor(tokens), labels=torch.tensor(tokens))
    exact = theirs.logits.detach().numpy()
    np.testing.assert_array_equal(new, exact.argmax(-1)[:, 8:-1])

    # The logits are transformers', and so is the gradient that goes through all blocks.
    def loss(params):
        logits = apply(params, tokens)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
        return losses.mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(logits, exact)
    theirs.loss.backward()
    table = model.get_input_embeddings().weight.grad  # PyTorch gives the padding token's row none.
    assert_close(gradients["embed_tokens"]["weight"][1:], table[1:])
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))

    families.quantize(folder, out, scheme="w8a16")
    quantized = their_logits(out, tokens)
    assert_close(families.our_logits(out, tokens), quantized)
    assert 0 < np.median(abs(quantized - exact)) < 0.05 * np.std(exact)
    result = Checkpoint(out)
    assert result.tensors.keys() >= {f"{layer}.weight_packed" for layer in result.config.layers()}
    if name in OWN_SITES:
        assert_folding_keeps_the_function(result)
    assert checkpoint.tensors and result.copied.keys() == checkpoint.copied.keys()
    for key, tensor in checkpoint.copied.items():
        np.testing.assert_array_equal(result.copied[key].read(), tensor.read(), strict=True)


def test_every_family_is_among_them():
    both = (each for config in CONFIGS.values() for each in (config, spec.text_config(config)))
    assert {each["model_type"] for each in both} == {*ARCHITECTURES, *MULTIMODAL}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_config_may_leave_out_every_default(family):
    theirs = transformers.AutoConfig.for_model(family).to_dict()
    assert spec.parse({"model_type": family}) == dataclasses.replace(
        spec.parse(theirs), context=None
    )
    key = "max_position_embeddings"
    assert ARCHITECTURES[family].defaults[key] == theirs[key]
