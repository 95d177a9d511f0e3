"""Each format of a compressed-tensors folder, against that library and against transformers."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import paths
from jaxcomp.llm.io import compressed_tensors, packed_layouts, saving, serving
from jaxcomp.llm.io.compressed_writer import CompressedTensorsWriter
from jaxcomp.llm.io.reader import Checkpoint, nest
from jaxcomp.llm.models import decoder, spec
from jaxcomp.llm.models.parts import CACHE_SCALES, Pass
from jaxcomp.numerics import quantized_array
from jaxcomp.numerics.catalog import SCHEMES
from jaxcomp.numerics.quantized_array import QuantizedArray
from pallas_kernels.packed_matmul.reference import to_words
from tests import families, tiny_llm
from tests.families import CONFIGS, our_logits, torch, transformers
from tests.tiny_llm import TOKENS
from tests.toys import assert_close

library = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")

ONE_BLOCK = {"num_hidden_layers": 1}
WIDE = ONE_BLOCK | {"hidden_size": 128, "intermediate_size": 128}


def named(name, size=32):
    scheme = SCHEMES[name]
    is_open = scheme.scales == "group" and scheme.group_size is None
    return dataclasses.replace(scheme, group_size=size) if is_open else scheme


@functools.partial(jax.jit, static_argnums=0)
def _rounded(scheme, weight):
    scales = scheme.fit(weight.astype(jnp.float32), weight.dtype)
    scale, zero = (x[..., None] for x in scheme.expand(scales))
    groups = weight.astype(jnp.float32).reshape(len(weight), scale.shape[1], -1)
    codes = scheme.grid.encode(groups, scale, zero).reshape(weight.shape)
    step = scheme.input_scale(jnp.float32(20), weight.dtype) if scheme.calibrates_inputs else None
    return to_words(codes, scheme.grid), scales, step


def rounded(scheme, weight):
    """Rounds a weight, or each of a stack, to nearest."""
    if weight.ndim == 2:
        words, scales, step = jax.device_get(_rounded(scheme, weight))
    else:
        each = jax.device_get([_rounded(scheme, matrix) for matrix in weight])
        (words, scales, _), step = jax.tree.map(lambda *x: np.stack(x), *each), each[0][2]
    rows, rounding = tuple(range(weight.ndim - 1)), scheme.rounding(None, step)
    shape, dtype = weight.shape, weight.dtype
    return quantized_array.packed(words, scales, rounding, shape, dtype, rows, scheme.grid)


def save(model, out, schemes, cache=None):
    """Packs each weight in the scheme of the first key that its path holds. Returns the params."""
    checkpoint, packed = Checkpoint(model), {}
    params = jax.device_get(checkpoint.params())
    if cache is not None:
        checkpoint.config = checkpoint.config.with_cache_scales()
        for block in params["layers"]:
            if "self_attn" in block:
                block["self_attn"] |= {"k_scale": np.float32([cache]), "v_scale": np.float32([0.3])}
    for path, weight in paths.flatten(params).items():
        name = next((name for key, name in schemes.items() if key in path), None)
        if name is not None and weight.ndim > 1:
            packed[path] = rounded(named(name), weight)
    saving.save(checkpoint, params := paths.replace(params, packed), out)
    return params


def their_logits(folder):
    model = families.their_model(folder)
    model.hf_quantizer.compressor.decompress_model(model)
    torch.nn.Module.float(model)  # FP4 expands to bfloat16, which holds our weights exactly.
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.numpy()


def assert_mostly_close(ours, theirs):
    """An input on a rounding tie may go either way, which changes the tokens from there on."""
    assert np.mean(abs(ours - theirs).max(-1) < 1e-4) > 0.25


def expanded(params):
    return {
        path: np.asarray(jax.jit(QuantizedArray.dequantize)(x))
        for path, x in paths.packed(params).items()
    }


def from_torch(tensor):
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return tensor.contiguous().view(torch.uint8).numpy().view(dtype)


def edit_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["w4a8", "fp8-block", "nvfp4", "nvfp4a16", "mxfp4", "mxfp4a16"])
def test_tensors_and_settings_are_those_of_compressed_tensors(name):
    scheme, shape = named(name, 128), (160, 256)
    preset = library.preset_name_to_scheme(name.replace("-", "_"), ["Linear"])
    layout = packed_layouts.of(scheme)
    preset.format = layout.name
    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    settings["config_groups"] = {"theirs": preset.model_dump(mode="json")}
    assert compressed_tensors.from_config(settings).find([], "Linear") == layout

    weight = np.random.default_rng(0).normal(size=shape).astype(np.float32) / 1000
    packed = rounded(scheme, weight)
    if not scheme.grid.floating:  # Each group's peak lies on a rounding tie.
        weight = expanded({"": packed})[""]
    ours = layout.write(packed)
    assert sum(x.nbytes for x in ours.values()) == layout.nbytes(shape, weight.dtype)
    scale = np.asarray(packed.scale, np.float32)[:: scheme.block_rows]
    given = {n: x for n, x in ours.items() if "global" in n} | {"weight_scale": scale}
    theirs = compressors.BaseCompressor.get_value_from_registry(layout.name).compress(
        {n: torch.tensor(x) for n, x in (given | {"weight": weight}).items()}, preset
    )
    theirs = {part: from_torch(tensor) for part, tensor in theirs.items()}
    assert theirs.keys() == ours.keys()
    for part, tensor in theirs.items():
        np.testing.assert_array_equal(ours[part], tensor, part, strict=True)
    back = layout.read(theirs, shape, weight.dtype)
    assert jax.tree.structure(back) == jax.tree.structure(packed)
    np.testing.assert_equal(*(jax.device_get(jax.tree.leaves(x)) for x in (back, packed)))


def test_w4a8_is_also_read_with_a_byte_for_each_code():
    packed = rounded(named("w4a8"), tiny_llm.weights()["model.embed_tokens.weight"])
    tensors = {"weight": np.asarray(packed.codes(), np.int8), "weight_scale": packed.scale}
    layout = packed_layouts.choices(named("w4a8"))[1]
    assert layout.name == "int-quantized"
    np.testing.assert_array_equal(layout.read(tensors, (96, 64), packed.dtype).words, packed.words)


def test_transformers_gives_our_logits_for_mixed_formats(tmp_path):
    model = tiny_llm.write_family(tmp_path / "model", **WIDE, tie_word_embeddings=True)
    schemes = {"q_proj": "nvfp4", "k_proj": "mxfp4a16", "v_proj": "w3a16", "o_proj": "mxfp4"}
    schemes |= {"gate_proj": "nvfp4a16", "up_proj": "w5a16", "down_proj": "fp8-block"}
    params = save(model, out := tmp_path / "out", schemes)
    checkpoint = Checkpoint(out)
    assert [scheme.name for scheme in checkpoint.formats.values()] == [*schemes.values()]
    assert_mostly_close(our_logits(out), their_logits(out))
    again = saving.save(checkpoint, checkpoint.params(), tmp_path / "again")
    assert tiny_llm.shards(again) == tiny_llm.shards(out)
    assert jax.tree.structure(checkpoint.params()) == jax.tree.structure(params)

    groups = checkpoint.raw_config["quantization_config"]["config_groups"]
    groups["group_0"]["targets"], groups["group_1"]["targets"] = ["Linear"], ["re:.*k_proj"]
    edit_settings(again, config_groups=groups)
    (again / "jaxcomp-report.json").unlink()
    assert Checkpoint(again).formats == checkpoint.formats
    for changes, message in (
        (
            {"config_groups": {n: x for n, x in groups.items() if n != "group_0"}},
            "targets .*q_proj",
        ),
        ({"config_groups": {"odd": groups["group_0"] | {"format": "lut"}}}, "odd is none of"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, "Only float8"),
    ):
        edit_settings(again, **changes)
        with pytest.raises(ValueError, match=message):
            Checkpoint(again).block(0)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "q4_0"])
def test_folding_smoothing_changes_no_output(name):
    block, scheme, rng = (
        spec.parse(CONFIGS["llama"]).blocks[0],
        named(name),
        np.random.default_rng(0),
    )
    flat = {n: rng.normal(size=shape).astype(np.float32) / 4 for n, shape in block.shapes().items()}
    smoothed = block.smoothable(scheme, np.dtype(np.float32))
    assert ("mlp.down_proj" in smoothed) == ("fp4" in name)
    for group in block.readers():
        factors = np.float32(2.0 ** rng.integers(-2, 5, block.layers()[group[0]].inputs))
        for key in (f"{layer}.weight" for layer in group if layer in smoothed):
            weight = rounded(scheme, flat[key] * factors)
            step = weight.input_rounding and weight.input_rounding.scale
            flat[key] = weight.with_input_rounding(scheme.rounding(factors, step))
    folded = block.fold(flat, scheme, np.dtype(np.float32))
    assert (folded["mlp.up_proj.weight"].input_rounding is None) == (name == "q4_0")
    x = rng.normal(size=(1, 8, 32)).astype(np.float32)
    assert_close(*(decoder.run_block(block, nest(each), x) for each in (folded, flat)))


def test_fp4_experts_and_a_twin(tmp_path):
    config = CONFIGS["granitemoe"] | ONE_BLOCK | {"head_dim": 16, "attention_multiplier": 1 / 32}
    model = tiny_llm.write_family(tmp_path / "model", **config, mlp_bias=False)
    params = save(model, out := tmp_path / "out", {"experts": "mxfp4a16", "proj": "nvfp4a16"})
    ours = our_logits(out)
    apply = jax.jit(jaxcomp.llm.load(model)[0])
    assert_close(ours, apply(paths.replace(params, expanded(params)), TOKENS))
    assert_close(ours, their_logits(out))
    path = "layers/0/self_attn/q_proj/weight"
    stored, given = (paths.packed(x)[path] for x in (Checkpoint(out).params(), params))
    assert stored.scales.super_scale == given.scales.super_scale

    given = save(model, out, {"experts": "nvfp4"})["layers"][0]["block_sparse_moe"]["experts"]
    stored = Checkpoint(out).block(0)["block_sparse_moe"]["experts"]
    leaves = (jax.tree.leaves(x) for x in (stored["w1"], given["gate_proj"]))
    np.testing.assert_equal(*map(jax.device_get, leaves))
    other = spec.parse(CONFIGS["granitemoe"])
    with pytest.raises(
        ValueError, match=r"multiplies model\.layers\.0\.self_attn\.q_proj by 0\.566"
    ):
        CompressedTensorsWriter.check(other, dict.fromkeys(other.layers(), named("mxfp4")))


def test_a_tied_embedding_is_stored_twice_within_the_promised_bytes(tmp_path, monkeypatch):
    model, out = tiny_llm.write_family(tmp_path / "model", **ONE_BLOCK), tmp_path / "out"
    save(model, out, {"embed": "w4a16", "proj": "w4a16-asym"})
    source, kind = Checkpoint(model), CompressedTensorsWriter
    formats = Checkpoint(out).formats | {"model.embed_tokens": named("w4a16")}
    promised = kind.nbytes(source.config, formats, source.dtype)
    assert promised == tiny_llm.report(out)["bytes"] == Checkpoint(out).nbytes
    headers = sum(map(len, tiny_llm.shards(out).values())) - promised
    assert 0.75 * kind.overhead(source) < headers <= kind.overhead(source)
    # transformers draws an embedding's weight before it loads any, and a packed one has none.
    usual = transformers.PreTrainedModel._init_weights
    monkeypatch.setattr(
        transformers.PreTrainedModel,
        "_init_weights",
        lambda self, module: hasattr(module, "weight_packed") or usual(self, module),
    )
    assert_close(our_logits(out), their_logits(out))


@pytest.mark.parametrize("schemes", [{}, {"proj": "w6a16", "lm_head": "w8a16"}])
def test_cache_scales_round_as_in_transformers(tmp_path, schemes):
    model = families.write(tmp_path / "model", CONFIGS["qwen3"] | ONE_BLOCK | {"layer_types": None})
    save(model, out := tmp_path / "out", schemes, cache=0.01)
    assert_mostly_close(ours := our_logits(out), their_logits(out))
    apply, params = jaxcomp.llm.load(out)
    off = {f"layers/0/{name.replace('.', '/')}": np.float32([0]) for name in CACHE_SCALES}
    plain = jax.jit(apply)(paths.replace(params, off), TOKENS)
    assert abs(plain - ours).max() > 0.01
    if not schemes:
        assert_close(plain, families.their_logits(model))
        with pytest.raises(ValueError, match=r"k_scale is 0\.0"):
            save(model, tmp_path / "unset", {}, cache=0)


@pytest.mark.parametrize("name", ["phi3", "gemma4", "gemma4 experts", "deepseek_v3", "qwen3_5_moe"])
def test_a_pass_shows_every_layer_and_what_is_cached(name):
    described = spec.parse(CONFIGS[name])
    if name in ("gemma4", "deepseek_v3"):
        with pytest.raises(ValueError, match="cannot have scales for its key-value cache"):
            described.with_cache_scales()
    else:
        described = described.with_cache_scales()
    for block in described.blocks[:2]:
        seen = {}
        params = nest({n: jax.ShapeDtypeStruct(s, "float32") for n, s in block.shapes().items()})
        x = jax.ShapeDtypeStruct((1, 4, described.width), "float32")
        jax.eval_shape(
            functools.partial(block.forward, run=Pass(observe=seen.__setitem__)), params, x
        )
        assert {n: seen.pop(n).shape[-1] for n in block.layers()} == {
            n: layer.inputs for n, layer in block.layers().items()
        }
        assert (*seen,) == (CACHE_SCALES if "self_attn" in params else ())
        assert not described.has_cache_scales or seen.keys() <= block.shapes().keys()


@pytest.mark.parametrize(
    ("family", "key", "scheme", "message"),
    [
        ("llama", "proj", "nvfp4", None),
        ("mixtral", "experts", "mxfp4a16", None),
        ("llama", "proj", "fp8-block", "do not divide its 32 outputs"),
        ("llama", "embed", "w3a16", "in 2, 4 or 8 bits"),
        ("tied", "embed", "w8a16", "stored twice"),
        ("mixtral", "embed", "w4a16", "only as float"),
        ("mixtral", "experts", "nvfp4a16", "wrong logits"),
        ("mixtral", "experts", "w4a8", "vLLM does not read"),
    ],
)
def test_what_an_engine_would_not_load_is_said(monkeypatch, family, key, scheme, message):
    described, said = spec.parse(CONFIGS[family]), []
    monkeypatch.setattr(serving.LOG, "warning", lambda text, *parts: said.append(text % parts))
    names = [name for name in (*described.layers(), *described.tables()) if key in name]
    serving.warn(described, dict.fromkeys(names, named(scheme)))
    assert any(message in each for each in said) if message else not said


def test_only_blocks_with_a_cache_get_scales_for_it(tmp_path):
    model, rows = families.write(tmp_path / "model", CONFIGS["qwen3_5"]), np.tile(TOKENS, (2, 1))
    options = {"calibration": rows, "samples": 2, "length": rows.shape[1], "ignore": "*attn*"}
    report = jaxcomp.llm.quantize(model, tmp_path / "out", method="rtn", kv_cache="fp8", **options)
    scales = {name for name in Checkpoint(report).tensors if name.endswith(CACHE_SCALES)}
    assert scales == {f"model.layers.1.{name}" for name in CACHE_SCALES}
