import json
import shutil
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import huggingface_hub
import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.cli import main
from jaxcomp.graph import paths
from jaxcomp.llm import progress, results, scoring
from jaxcomp.llm.data import batching
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.io.reader import Checkpoint
from tests import tiny_llm
from tests.tiny_llm import TEXT


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("llm") / "model")


@pytest.fixture(scope="module")
def small(model):
    assert tiny_llm.quantize(model, model.parent / "small") == 0
    return model.parent / "small"


@pytest.fixture(scope="module")
def rounded(model):
    """The report of plain rounding, given what `small` was, but from Python and from the Hub."""
    shutil.copytree(model, snapshot := model.parent / "c0ffee")
    tokens = iter(jaxcomp.llm.tokenize(model, TEXT))
    amount = {"calibration": tokens, "samples": np.int64(4), "length": 64}
    with mock.patch.object(huggingface_hub, "snapshot_download", return_value=snapshot) as download:
        out = model.parent / "<b>rtn"
        report = jaxcomp.llm.quantize("owner/name", out, method="rtn", revision="v1", **amount)
    assert download.call_args_list[0].kwargs["revision"] == "v1"
    return report


@pytest.fixture(scope="module")
def windows(model):
    return np.reshape(Tokenizer(Checkpoint(model)).encode(TEXT)[:512], (8, 64))


def log_probabilities(folder, tokens):
    apply, params = jaxcomp.llm.load(folder)
    return np.asarray(jax.nn.log_softmax(jax.jit(apply)(params, tokens)))


def test_the_output_keeps_the_config_and_the_tokenizer(model, small):
    config = json.loads((small / "config.json").read_text())
    assert (
        config.pop("quantization_config")["config_groups"]["group_0"]["weights"]["group_size"] == 64
    )
    assert config == tiny_llm.CONFIG
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (small / name).read_bytes() == (model / name).read_bytes()
    assert len({path.stat().st_mode for path in small.iterdir()}) == 1
    report = tiny_llm.report(small)
    assert report["skipped"] == ["lm_head"] and len(report["layers"]) == 14
    assert all(layer["error"] < layer["rtn_error"] for layer in report["layers"])


def test_streaming_gives_what_quantizing_and_saving_do(model, small, windows, tmp_path):
    pair = jaxcomp.llm.load(model)
    apply, expected = jaxcomp.quantize(*pair, [(windows[:4],)], exclude="embed_tokens")
    streamed = paths.packed(jaxcomp.llm.load(small)[1])
    for name, weight in paths.packed(expected).items():
        assert np.mean(streamed[name].codes() == weight.codes()) > 0.98
    saved = paths.packed(jaxcomp.llm.load(jaxcomp.llm.save(tmp_path / "a", apply, expected))[1])
    assert len(saved) == 14
    for name, weight in paths.packed(expected).items():
        np.testing.assert_array_equal(saved[name].dequantize(), weight.dequantize())


def test_save_finds_the_source_in_the_function(model, tmp_path):
    apply, params = jaxcomp.llm.load(model)
    out = jaxcomp.llm.save(tmp_path / "a", jax.jit(apply), params)
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    with pytest.raises(TypeError, match=r"the function that jaxcomp\.llm\.load returned"):
        jaxcomp.llm.save(tmp_path / "b", lambda *inputs: apply(*inputs), params)


def true_scores(model, other, sequences):
    """With NumPy, from whole passes."""
    padded = np.array([np.pad(each, (0, 64 - len(each))) for each in sequences])
    real = np.arange(1, 64) < np.array([[len(each)] for each in sequences])
    theirs, ours = (log_probabilities(folder, padded)[:, :-1] for folder in (model, other))
    kl = (np.exp(theirs) * (theirs - ours)).sum(-1)
    sums, counts, n = (kl * real).sum(1), real.sum(1), len(sequences)
    spread = ((sums - kl[real].mean() * counts) ** 2).sum() / (n * (n - 1))
    losses = (-np.take_along_axis(x, padded[:, 1:, None], -1)[real].mean() for x in (ours, theirs))
    return dict(zip(("perplexity", "reference_perplexity"), map(np.exp, losses), strict=True)) | {
        "tokens": real.sum(),
        "kl": kl[real].mean(),
        "kl_standard_error": np.sqrt(spread) / counts.mean(),  # That of a ratio estimator.
        "top1_agreement": (theirs.argmax(-1) == ours.argmax(-1))[real].mean(),
    }


def test_every_recipe_is_scored_truly_on_the_same_text(model, small, rounded, windows):
    for folder in small, rounded.out:
        expected = true_scores(model, folder, windows[4:]) | {"held_out": True}
        assert tiny_llm.report(folder)["quality"] == pytest.approx(expected, 1e-3)
    assert rounded.as_dict() == tiny_llm.report(rounded.out)
    assert [rounded.as_dict()[key] for key in ("revision", "commit")] == ["v1", "c0ffee"]


def test_evaluate_compares_models_with_one_run_of_the_reference(model, small, rounded, windows):
    sequences = [row[:size] for row, size in zip(windows, (64, 9, 40, 64), strict=False)]
    pieces = mock.patch.multiple(scoring, CHUNK=100, SPAN=40)  # Neither divides its whole.
    with pieces, mock.patch.object(scoring, "run", wraps=scoring.run) as run:
        result = jaxcomp.llm.evaluate([small, rounded], iter(sequences), reference=model, length=64)
    assert run.call_count == 3
    for score, folder in zip(result.scores, (small, rounded.out), strict=True):
        expected = true_scores(model, folder, sequences)
        assert score[:2] == (str(folder), tiny_llm.report(folder)["bytes"])
        assert {key: getattr(score, key) for key in expected} == pytest.approx(expected, 1e-3)
    assert result.reference.bytes == sum(each.nbytes for each in tiny_llm.weights().values())
    assert all(f"{score.kl:.5f}" in repr(result) for score in result.scores)
    cells = [cell.text for cell in parsed(result).iter("td")]
    assert str(rounded.out) in cells and f"{result.scores[1].top1_agreement:.1%}" in cells


def test_the_json_of_evaluate_keeps_its_keys(model, small, tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT[256:520])
    capsys.readouterr()
    arguments = [small, "--text", tmp_path / "text", "--reference", model, "--length", 64, "--json"]
    assert main(["evaluate", *map(str, arguments), "--quiet"]) == 0
    printed, quality = capsys.readouterr(), tiny_llm.report(small)["quality"]
    for key in "tokens", "perplexity", "reference_perplexity", "kl":
        assert json.loads(printed.out)[key] == pytest.approx(quality[key], 1e-3)
    assert not printed.err


def test_models_with_other_tokens_are_not_compared(model, tmp_path):
    file = shutil.copytree(model, tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace('"q":', '"qq":'))
    with pytest.raises(ValueError, match="different tokens"):
        jaxcomp.llm.evaluate(file.parent, [TEXT], reference=model)


def parsed(result):
    return ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")


def test_a_report_of_the_first_release_is_plotted_by_depth(rounded):
    content = tiny_llm.report(Path(__file__).with_name("output_1"))
    content["layers"][3] |= {"error": None, "note": "<script>"}
    report = results.Report(Path("a&b"), content)
    page = parsed(report)
    heights = {
        dot[0].text.split(":")[0]: float(dot.get("cy")) for dot in page.iterfind(".//{*}circle")
    }
    errors = {
        "{3} in block {2}".format(*layer.name.split(".", 3)): layer.error
        for layer in report.layers
        if layer.error is not None
    }
    assert heights.keys() == errors.keys() and len(errors) == 13
    pairs = np.array([(heights[name], np.log(error)) for name, error in errors.items()])
    assert np.corrcoef(pairs.T)[0, 1] < -0.9999
    assert "o_proj: <script>." in "".join(page.itertext()) and "KL 0.0073," in str(report)
    rises = errors["mlp.up_proj in block 1"] > errors["mlp.up_proj in block 0"]
    (row,) = (line for line in str(report).splitlines() if line.startswith("mlp.up_proj"))
    assert row.split()[1] == ("▁█" if rises else "█▁")
    assert "<svg" not in rounded._repr_html_()  # Plain rounding measures no layer.


def test_progress_in_a_notebook_updates_one_output(monkeypatch):
    display = pytest.importorskip("IPython.display")
    monkeypatch.setattr(display, "DisplayHandle", handle := mock.Mock())
    monkeypatch.setattr(progress.rich.console, "Console", mock.Mock())
    assert list(progress.visibly("<a>", 3)) == [0, 1, 2]
    handle().display.assert_called_once()
    assert '&lt;a&gt; <progress value="3" max="3">' in handle().update.call_args[0][0]["text/html"]


@pytest.mark.parametrize("ignore", [[], ["--ignore", "0.*.k_proj", "--ignore", "1.mlp.up_proj"]])
def test_stored_smoothing_computes_what_was_calibrated(model, tmp_path, monkeypatch, ignore):
    # Saved progress may ignore only one of the layers that read a norm.
    monkeypatch.setattr(DenseWriter, "fused", lambda _: [])
    options = "--scheme", "w8a16", "--method", "rtn", "--smooth", "0.8"
    assert tiny_llm.quantize(model, tmp_path, *options, *ignore) == 0
    norm = jaxcomp.llm.load(tmp_path)[1]["layers"][0]["input_layernorm"]["weight"]
    assert norm[5] < 4  # The outlier has moved.
    (tmp_path / "text").write_text(TEXT[256:520])
    scores = jaxcomp.llm.evaluate(tmp_path, tmp_path / "text", reference=model, length=64).scores[0]
    assert scores.kl == pytest.approx(tiny_llm.report(tmp_path)["quality"]["kl"], 1e-2)
    assert scores.kl < 3e-3


def test_padding_never_reaches_a_hessian(model, tmp_path, monkeypatch):
    lines = (json.dumps({"text": TEXT[n : 2 * n]}) for n in (64, 33, 50, 9))
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    original = batching.batches

    def with_other_padding(*args):
        return [b._replace(ids=np.where(b.mask, b.ids, 77)) for b in original(*args)]

    for out, batches in (("a", original), ("b", with_other_padding)):
        monkeypatch.setattr(batching, "batches", batches)
        assert tiny_llm.quantize(model, tmp_path / out, "--calibration", tmp_path / "a.jsonl") == 0
    for shard in (tmp_path / "a").glob("*.safetensors"):
        assert shard.read_bytes() == (tmp_path / "b" / shard.name).read_bytes()
    report = tiny_llm.report(tmp_path / "a")
    assert report["calibration"]["tokens"] == 156 and not report["quality"]["held_out"]


def test_every_recipe_holds_out_the_same_text_of_the_model(model, tmp_path, capsys):
    gptq, rtn = (
        jaxcomp.llm.quantize(model, tmp_path / method, method=method, samples=4, length=64)
        for method in ("gptq", "rtn")
    )
    assert gptq.quality.reference_perplexity == pytest.approx(rtn.quality.reference_perplexity)
    assert gptq.quality.kl < rtn.quality.kl and gptq.as_dict()["quality"]["held_out"]
    shown = capsys.readouterr().err
    assert shown.count("Quantizing: 2/2") == 2 and shown.count("calibration text: 63/63") == 1


def test_generate_prints_the_greedy_answer_to_a_chat(small, capsys):
    assert main(["generate", str(small), "--prompt", "hi", "--max-tokens", "1"]) == 0
    tokenizer = Tokenizer(Checkpoint(small))
    best = log_probabilities(small, np.array([tokenizer.encode("<s>user: hi\n")]))[0, -1].argmax()
    assert capsys.readouterr().out == tokenizer.decode([int(best)]) + "\n"
    chat = [{"role": "user", "content": "hi"}]
    assert jaxcomp.llm.generate(small, chat, max_tokens=1) == tokenizer.decode([int(best)])


def test_layers_that_vllm_fuses_share_their_fp8_scale(model, tmp_path):
    assert tiny_llm.quantize(model, tmp_path, "--scheme", "fp8", "--fast") == 0
    scales = [
        w.scale.item() for w in paths.packed(jaxcomp.llm.load(tmp_path)[1]["layers"][0]).values()
    ]
    assert len(scales) == 7 and len(set(scales)) <= 4
    assert all(layer["error"] < layer["rtn_error"] for layer in tiny_llm.report(tmp_path)["layers"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"max_position_embeddings": 16}, "context is 16"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, capsys, change, message):
    assert tiny_llm.quantize(tiny_llm.write(tmp_path / "model", **change), tmp_path / "out") == 1
    assert message in capsys.readouterr().err
