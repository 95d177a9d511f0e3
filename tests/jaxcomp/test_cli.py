"""Each mistake gives one message, and damages nothing."""

import errno
import inspect
import json
import shutil
import subprocess
import sys
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest

import jaxcomp
from docs import build_flags
from jaxcomp.cli import arguments, main, processes
from jaxcomp.llm.io import staging
from jaxcomp.numerics.catalog import SCHEMES
from tests import tiny_llm


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def model(tmp_path):
    return tiny_llm.write(tmp_path / "model")


@pytest.fixture
def refusal(tmp_path, capsys):
    def refusal(model, *options, status=1, run=tiny_llm.quantize):
        before = contents(tmp_path)
        capsys.readouterr()
        assert run(model, tmp_path / "out", *options) == status
        printed = capsys.readouterr()
        assert contents(tmp_path) == before and not printed.out and "Traceback" not in printed.err
        (message,) = (line for line in printed.err.splitlines() if line.startswith("jaxcomp: "))
        return message

    return refusal


def test_help_needs_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxcomp", "quantize", "--help"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--scheme" in printed.stdout and "jaxlib" not in printed.stderr
    assert f"{{{','.join(SCHEMES)}}}" in printed.stdout
    printed = subprocess.run([*command[:-2], "--version"], capture_output=True, text=True)
    assert printed.stdout == f"jaxcomp {jaxcomp.__version__}\n" and "jaxlib" not in printed.stderr


def test_the_page_of_flags_is_what_the_parser_says():
    assert build_flags.PAGE.read_text("utf-8") == build_flags.page(), "Run docs/build_flags.py."


@pytest.mark.parametrize(
    "words",
    [["quantize", "--out=o"], ["plan"], ["evaluate", "--text=t"], ["generate", "--prompt=p"]],
)
def test_each_flag_is_a_keyword_with_the_same_default(words):
    verb = getattr(jaxcomp.llm, words[0])
    flags, keywords = vars(arguments.parser().parse_args([*words, "m"])), inspect.signature(verb)
    only_flags = {"command", "json", "explain", "coordinator", "host_index", "out"}
    assert flags.keys() - only_flags == keywords.parameters.keys() - only_flags
    for name, keyword in keywords.parameters.items():
        assert f"  {name}: " in verb.__doc__
        if keyword.kind is keyword.KEYWORD_ONLY:
            assert flags[name] == ([] if keyword.default == () else keyword.default)


def test_messages_name_options_as_the_caller_spells_them(model, refusal, tmp_path):
    assert "or pass --samples 31" in refusal(model, "--samples", 99)
    for keywords, error, message in [
        ({"samples": 99, "length": 64}, ValueError, "or pass samples=31"),
        ({"groupsize": 64}, TypeError, "'groupsize'. Did you mean 'group_size'"),
        ({"samples": 2.5}, ValueError, "`samples` must be .* integer"),
        ({"seed": 2**31}, ValueError, "`seed` must be from 0 to"),
        ({"hosts": 2}, ValueError, "`hosts` is 2, but JAX counts 1"),
        ({"revision": "v1"}, ValueError, "Leave out revision='v1'"),
    ]:
        with pytest.raises(error, match=message):
            jaxcomp.llm.quantize(
                model, tmp_path / "out", calibration=model / "text.txt", **keywords
            )


def test_plan_gives_its_verdict_first(model, capsys):
    printed = []
    for flags in [], ["--explain"]:
        assert main(["plan", str(model), "--platform", "gpu", *flags]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0].startswith("It fits.") and printed[1].startswith(printed[0])
    assert "Formula" in printed[1] and "Formula" not in printed[0]


def test_a_scheme_may_be_spelled_as_other_tools_do():
    parse = arguments.parser().parse_args
    for scheme in SCHEMES:
        assert parse(["plan", "m", "--scheme", scheme.upper().replace("-", "_")]).scheme == scheme


@pytest.mark.parametrize("url", ["gs://bucket/a", "s3://bucket", "https://host/a", "gs:/bucket"])
def test_a_url_is_refused_at_once(model, refusal, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    for option in ("--out", "--calibration"):
        assert f"{url} is a URL" in refusal(model, option, url)
    for words in (["plan", url], ["evaluate", str(model), "--text", url]):
        assert f"{url} is a URL" in refusal(model, run=lambda *_, words=words: main(words))
    with pytest.raises(ValueError, match="is a URL"):
        jaxcomp.llm.load(url)


def test_a_pod_without_hosts_stops_before_any_work(model, refusal, monkeypatch):
    with mock.patch.object(jax, "process_count", return_value=4):
        assert "with --hosts 4" in refusal(model)
    assert jax.default_backend() == "cpu"  # It has started, so no setting can start a TPU.
    monkeypatch.setattr(processes.jax, "config", mock.Mock(values={"jax_platforms": None}))
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost,localhost")
    assert "with --hosts 2" in refusal(model)
    monkeypatch.setenv("TPU_PROCESS_BOUNDS", "1,1,1")
    assert processes._pod_hosts() == 1


def test_the_column_reaches_both_commands(model, tmp_path, capsys):
    records = ({"a": "unused", "b": tiny_llm.TEXT[n * 64 :][:64]} for n in range(8))
    (text := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = "--method", "rtn", "--calibration", text, "--column", "b"
    assert tiny_llm.quantize(model, tmp_path / "out", *options) == 0
    assert tiny_llm.report(tmp_path / "out")["quality"]["tokens"] == 4 * 63
    assert main(["evaluate", str(model), "--text", str(text), "--column=b", "--length=64"]) == 0
    assert f"{8 * 63} tokens" in capsys.readouterr().out
    assert main(["quantize", str(model), "--out", str(tmp_path / "out"), "--column", "b"]) == 1


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma"}, "'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "prelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "axial", "factor": 2}}, "'axial'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {}}}, "RoPE settings"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_key_value_heads": 3}, "divide evenly"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_size": 80}, "None of the group sizes"),
    ],
)
def test_a_config_is_refused_before_any_weight_is_downloaded(
    tmp_path, refusal, monkeypatch, changes, named
):
    download = mock.Mock(return_value=tiny_llm.write(tmp_path / "hub", {}, **changes))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert named in refusal(tmp_path / "remote")
    download.assert_called_once()
    assert not any(name.endswith("safetensors") for name in download.call_args[1]["allow_patterns"])


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("GatedRepoError", "is gated"),
        ("RepositoryNotFoundError", "neither a folder nor a model"),
        ("HfHubHTTPError", "could not be downloaded"),
    ],
)
def test_a_model_that_the_hub_withholds(tmp_path, refusal, monkeypatch, error, message):
    raised = getattr(huggingface_hub.errors, error)("no", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=raised))
    assert message in refusal(tmp_path / "remote")


def test_damaged_weights(model, refusal):
    shard, index = model / "part-1.safetensors", model / "model.safetensors.index.json"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "part-1.safetensors is truncated" in refusal(model)
    shard.unlink()
    assert "part-1.safetensors is missing" in refusal(model)
    for name in ("../part-0.safetensors", str(model / "part-0.safetensors"), "..\\a"):
        index.write_text(json.dumps({"weight_map": {"a": name}}))
        assert "outside the model's folder" in refusal(model)
    index.rename(model / "pytorch_model.bin")
    assert "does not load pickles" in refusal(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_bias": False}, "down_proj.bias and 5 other tensors are not expected"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"intermediate_size": 128}, "has the shape (64, 64), not (128, 64)"),
    ],
)
def test_weights_of_another_config(tmp_path, refusal, changes, message):
    assert message in refusal(tiny_llm.write(tmp_path / "model", **changes))


def test_a_nan_names_its_layer(tmp_path, refusal):
    tensors = tiny_llm.weights()
    tensors["model.layers.0.self_attn.k_proj.weight"][1, 2] = np.nan
    model = tiny_llm.write(tmp_path / "model", tensors)
    assert "model.layers.0.self_attn.k_proj holds a NaN" in refusal(model)


def test_bad_calibration_and_options(model, refusal):
    assert "has 31 windows of 64 tokens, and needs 99" in refusal(model, "--samples", 99)
    assert "nearest are ['model.layers" in refusal(model, "--ignore", "layers.0.mlp.dwn_proj")
    assert "not a regular expression" in refusal(model, "--ignore", "re:(")
    assert "There is no file" in refusal(model, "--calibration", model / "none")
    (model / "text.txt").write_text("")
    assert "too short: it has 0" in refusal(model)
    (model / "text.txt").write_text(tiny_llm.TEXT)
    assert "--devices is 99, but JAX finds 8" in refusal(model, "--devices", 99)
    assert "such as 8GiB or 1.5GB, not '8'" in refusal(model, "--memory-limit", 8)
    assert "would fit with one of: --memory-limit" in refusal(model, "--memory-limit", "1MB")
    assert "all of --hosts, --coordinator and" in refusal(model, "--hosts", 2)


def test_only_a_finished_result_replaces_only_an_earlier_one(model, tmp_path, refusal, monkeypatch):
    rtn, out = ("--method", "rtn"), tmp_path / "out"
    assert tiny_llm.quantize(model, out, *rtn, "--group-size", 32) == 0
    assert tiny_llm.quantize(model, out, *rtn) == 0
    assert tiny_llm.report(out)["settings"]["group_size"] == 64
    assert sorted(tmp_path.iterdir()) == [model, out]
    assert "already quantized" in refusal(out)

    rtn += ("--restart",)
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(
        staging.Staging, "write_shard", mock.Mock(side_effect=[full, KeyboardInterrupt])
    )
    assert "nothing was changed: [Errno 28] No space left" in refusal(model, *rtn)
    assert "interrupted" in refusal(model, *rtn, status=130)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    assert "Make room" in refusal(model, *rtn)
    (out / "notes.txt").write_text("mine")
    assert "holds notes.txt, which jaxcomp did not write" in refusal(model, *rtn)
