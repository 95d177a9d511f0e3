"""The writers, and saving a loaded model's params through them."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcomp.graph import paths
from jaxcomp.llm import load
from jaxcomp.llm.io import destination, packed_layouts, saving, writer
from jaxcomp.llm.io.reader import Checkpoint, cast
from jaxcomp.llm.io.staging import Staging
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.formats import Format
from jaxcomp.numerics.input_rounding import InputRounding
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.grids import INT4, INT8, Grid
from pallas_kernels.packed_matmul.reference import to_words
from tests import tiny_llm
from tests.tiny_llm import TOKENS

UP, DOWN = "layers/0/mlp/up_proj/weight", "layers/0/mlp/down_proj/weight"
GROUPED = Format(INT4, "group", group_size=32)


def packed(scheme, shape=(64, 64), smoothing=None):
    """Random codes and scales."""
    rng, grid = np.random.default_rng(0), scheme.grid
    codes = rng.integers(grid.low, grid.high + 1, shape).astype(np.float32)
    sizes = (1, 1) if scheme.scales == "tensor" else (shape[0], scheme.groups(shape[1]))
    scale = (rng.uniform(0.1, 0.2, sizes) / grid.high).astype(np.float32)
    zero = None if scheme.symmetric else rng.integers(grid.low, grid.high, sizes, np.int8)
    step = np.float32(0.05) if scheme.inputs == "tensor" else None
    rounding = InputRounding(smoothing, step, grid if scheme.inputs else None)
    rounding = None if scheme.inputs is None and smoothing is None else rounding
    words = np.asarray(jax.jit(to_words, static_argnums=1)(codes, grid))
    return QuantizedArray(words, scale, zero, rounding, shape, np.dtype("float32"), (0,), grid)


def dense_logits(apply, params):
    expanded = {name: leaf.dequantize() for name, leaf in paths.packed(params).items()}
    return apply(paths.replace(params, expanded), TOKENS)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Checkpoint(tiny_llm.write(tmp_path_factory.mktemp("saving") / "model"))


@pytest.fixture(scope="module")
def pair(source):
    apply, params = load(source.source.folder)
    return jax.jit(apply), params


def their_logits(folder):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.numpy()


def test_transformers_loads_tuned_sharded_weights(source, pair, tmp_path):
    apply, params = pair
    tuned = jax.tree.map(lambda leaf: 1.1 * np.asarray(leaf), params)
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    out = saving.save(source, jax.device_put(tuned, rows), tmp_path / "new" / "out")
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    assert contents(out)["tokenizer.json"] == contents(source.source.folder)["tokenizer.json"]
    np.testing.assert_allclose(their_logits(out), apply(tuned, TOKENS), atol=2e-4)


def test_transformers_loads_mixed_formats_with_smoothing_folded(source, pair, tmp_path):
    pytest.importorskip("compressed_tensors")
    apply, params = pair
    factors = 2.0 ** (np.arange(64, dtype=np.float32) % 3)
    weights = {
        UP: packed(GROUPED, smoothing=factors),
        DOWN: packed(Format(INT8, "channel"), smoothing=factors[::-1]),
        "layers/1/self_attn/o_proj/weight": packed(Format(Grid(3), "group", None, False, 16)),
    }
    mixed = paths.replace(params, weights)
    out = saving.save(source, mixed, tmp_path / "out")
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert [group["weights"]["num_bits"] for group in settings["config_groups"].values()] == [
        4,
        8,
        3,
    ]
    np.testing.assert_allclose(their_logits(out), dense_logits(apply, mixed), atol=2e-4)


def test_a_cast_model_says_so_in_its_config(source, pair, tmp_path):
    half = cast(jax.device_get(pair[1]), jnp.bfloat16)
    out = saving.save(source, half, tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    np.testing.assert_equal(jax.device_get(load(out)[1]), half)


def test_a_quantized_folder_is_saved_as_it_was_loaded(tmp_path):
    released = Path(__file__).with_name("output_1")
    out = saving.save(Checkpoint(released), load(released)[1], tmp_path / "out")
    assert tiny_llm.shards(out) == tiny_llm.shards(released)
    assert jax.tree.structure(load(out)[1]) == jax.tree.structure(load(released)[1])


@pytest.mark.parametrize(
    ("name", "leaf", "message"),
    [
        (UP, lambda: np.ones((48, 64), np.float32), "For a pruned model"),
        (UP, lambda: np.ones((64, 64), np.int8), "is int8"),
        (
            "embed_tokens/weight",
            lambda: packed(SCHEMES["w8a8"], (96, 64)),
            "exclude=.'embed_tokens/weight'",
        ),
        (UP, lambda: dataclasses.replace(packed(GROUPED), rows=(1,)), "up_proj cannot be stored"),
        (UP, lambda: packed(Format(INT4, "channel", "token")), "up_proj cannot .* in type"),
        (
            "layers/1/self_attn/o_proj/weight",
            lambda: packed(GROUPED, smoothing=np.full(64, 2, np.float32)),
            r"layers\.1\.self_attn\.o_proj is smoothed",
        ),
    ],
)
def test_what_a_folder_cannot_express_is_refused(source, pair, tmp_path, name, leaf, message):
    with pytest.raises(ValueError, match=message):
        saving.save(source, paths.replace(pair[1], {name: leaf()}), tmp_path / "out")
    assert not [*tmp_path.iterdir()]


def test_another_tree_is_refused(source, pair, tmp_path):
    params = pair[1]
    for tree, message in (
        (params | {"layers": params["layers"][:1]}, "lack layers/1/"),
        (params | {"lora": np.ones(2)}, "hold lora"),
        ({"model": params, "quant": {}}, "fake_quantize"),
    ):
        with pytest.raises(ValueError, match=message):
            saving.save(source, tree, tmp_path / "out")


def test_only_an_unchanged_save_is_replaced(source, pair, tmp_path):
    with pytest.raises(FileExistsError, match="did not write"):
        saving.save(source, pair[1], source.source.folder)
    out = saving.save(source, pair[1], tmp_path / "out")
    before, move = contents(out), shutil.move
    zeros = paths.replace(pair[1], {UP: np.zeros((64, 64), np.float32)})

    def fails_to_arrive(origin, target):
        if origin.parent.name == "model" and origin.suffix == ".safetensors":
            raise OSError(5, "Input/output error")
        move(origin, target)

    with mock.patch.object(shutil, "move", fails_to_arrive), pytest.raises(OSError, match="Input"):
        saving.save(source, zeros, out)
    assert contents(out) == before
    saving.save(source, zeros, out)
    assert contents(out).keys() == before.keys() and not paths.flatten(load(out)[1])[UP].any()
    with pytest.raises(FileExistsError, match="which no job replaces"):
        destination.earlier_result(out)


def test_blocks_read_back_and_take_the_bytes_that_were_promised(source, tmp_path):
    schemes = [
        dataclasses.replace(s, group_size=32 if s.scales == "group" else None)
        for s in map(SCHEMES.get, ["w4a16", "w4a16-asym", "w8a16", "w8a8", "fp8", "fp8-dynamic"])
    ]
    layers = source.config.blocks[0].layers()
    formats = {f"model.layers.0.{name}": s for name, s in zip(layers, schemes, strict=False)}
    output = writer.choose(formats)(source, formats, [], staging := Staging(tmp_path, 3))
    output.check(source.config, formats)
    assert output.config()["quantization_config"]["format"] == "mixed-precision"
    staging.start(output.config(), {})
    output.write_ends(source.read_ends())
    for number in (1, 0):
        assert staging.finished() == 1
        start, given = source.config.prefix(number), {}
        for name in source.config.blocks[number].shapes():
            scheme = formats.get(start + name.removesuffix(".weight"))
            given[name] = packed(scheme) if scheme else source.tensors[start + name].read()
        output.write_block(number, given)
        found = output.read_block(number)
        assert jax.tree.structure(found) == jax.tree.structure(given)
        for a, b in zip(*map(jax.tree.leaves, (found, given)), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
    assert output.finish({})["bytes"] == output.nbytes(source.config, formats, source.dtype)
    assert staging.finished() == 3
    staging.keep(2, tmp_path / "out")
    assert staging.finished() == 2


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
def test_codes_that_straddle_words_are_those_of_compressed_tensors(bits):
    torch = pytest.importorskip("torch")
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    scheme = Format(Grid(bits), "channel", symmetric=False)
    weight = packed(scheme, (32, 96))
    tensors = (layout := packed_layouts.of(scheme)).write(weight)
    assert {n: x.shape for n, x in tensors.items()} == {
        name: part.shape for name, part in layout.parts((32, 96)).items()
    }
    codes = np.asarray(jax.jit(QuantizedArray.codes)(weight), np.int8)
    for part, values, axis in (("weight_packed", codes, 1), ("weight_zero_point", weight.zero, 0)):
        theirs = helpers.pack_to_int32(torch.tensor(values), bits, axis)
        np.testing.assert_array_equal(tensors[part], theirs.numpy(), strict=True)
