"""Folders and caches as transformers and other tools leave them."""

import fnmatch
import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxcomp
from jaxcomp.llm.io import companions
from jaxcomp.llm.io.dense import DenseWriter
from jaxcomp.llm.io.hub import Source
from jaxcomp.llm.io.reader import Checkpoint
from tests import tiny_llm

EMBEDDING = "model.embed_tokens.weight"
WEIGHTS = tiny_llm.weights()
TABLE = WEIGHTS[EMBEDDING]


def assert_loads(model):
    found = {name: tensor.read() for name, tensor in Checkpoint(model).tensors.items()}
    np.testing.assert_equal(found, WEIGHTS)
    assert {array.dtype.name for array in found.values()} == {"float32"}


def written_config(model):
    return DenseWriter(Checkpoint(model), {}, [], staging=None).config()


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where the cache keeps owner/name. No request leaves the machine."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--owner--name"
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    return repository / "snapshots" / ("a" * 40)


@pytest.mark.parametrize("incomplete", [False, True])
def test_a_cache_with_only_some_files_serves_offline(snapshot, monkeypatch, incomplete):
    tiny_llm.write(snapshot)
    if incomplete:  # What the client raises once it has a list of the files that it lacks.
        error = huggingface_hub.errors.LocalEntryNotFoundError("LICENSE is missing")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=error))
    assert_loads("owner/name")
    assert "tokenizer.json" in companions.find(Checkpoint("owner/name").source, [])
    (snapshot / "part-0.safetensors").unlink()
    with pytest.raises(OSError, match="could not be downloaded" if incomplete else "is missing"):
        jaxcomp.llm.load("owner/name")


def test_a_revision_names_one_commit_of_the_cache(snapshot):
    tiny_llm.write(snapshot)
    tagged = tiny_llm.write(snapshot.with_name("b" * 40), note="tagged")
    (snapshot.parents[1] / "refs" / "v1").write_text(tagged.name)
    assert Source("owner/name").commit == snapshot.name
    for revision in ("v1", tagged.name):
        source = Source("owner/name", revision)
        assert source.commit == tagged.name and source.json("config.json")["note"] == "tagged"
    with pytest.raises(OSError, match="revision 'v2'"):
        Source("owner/name", "v2")
    assert Source(tagged).commit is None
    with pytest.raises(ValueError, match="is a local folder"):
        Source(tagged, "v1")


def test_later_files_come_from_the_first_commit(snapshot, monkeypatch):
    unknown = huggingface_hub.errors.RevisionNotFoundError("404", response=mock.Mock())
    download = mock.Mock(side_effect=[tiny_llm.write(snapshot), snapshot, unknown])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Source("owner/name", "moving").fetch(["absent"])
    assert [call.kwargs["revision"] for call in download.mock_calls] == ["moving", snapshot.name]
    with pytest.raises(FileNotFoundError, match="has no branch, tag or commit 'v2'"):
        Source("owner/name", "v2")


def test_the_hub_gives_the_single_file_and_the_companions(snapshot, tmp_path, monkeypatch):
    remote = tiny_llm.write(tmp_path / "remote", {"stale": TABLE})
    save_file(WEIGHTS, remote / "model.safetensors")
    for name in ("2_Dense/model.safetensors", "onnx/model.onnx", "1_Pooling/config.json"):
        (remote / name).parent.mkdir()
        (remote / name).write_text("{}")

    def download(name, revision, allow_patterns, ignore_patterns):
        for path in filter(lambda path: path.is_file(), remote.rglob("*")):
            name = str(path.relative_to(remote))
            allowed, ignored = (
                any(fnmatch.fnmatch(name, each) for each in patterns or ())
                for patterns in (allow_patterns, ignore_patterns)
            )
            if allowed and not ignored:
                (snapshot / name).parent.mkdir(exist_ok=True, parents=True)
                shutil.copy(path, snapshot / name)
        return snapshot

    (remote / "2_Dense" / "config.json").write_text("{}")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_loads("owner/name")
    found = companions.find(Checkpoint("owner/name").source, [])
    assert {"2_Dense/model.safetensors", "1_Pooling/config.json"} < found.keys()
    assert not (snapshot / "onnx").exists() and not (snapshot / "part-0.safetensors").exists()


@pytest.mark.parametrize(
    ("tensors", "changes"),
    [
        (WEIGHTS, {"auto_map": {"AutoModel": "own.Model"}, "architectures": ["OwnForCausalLM"]}),
        (WEIGHTS, {"architectures": ["LLaMAForCausalLM"]}),
        ({name.replace(EMBEDDING, "lm_head.weight"): w for name, w in WEIGHTS.items()}, {}),
        (WEIGHTS | {"v_head.weight": TABLE, "model.layers.2.mlp.up_proj.weight": TABLE}, {}),
        (WEIGHTS | {"model.layers.0.self_attn.mask": np.ones(3, bool)}, {}),
        ({name: w.astype(np.float64) for name, w in WEIGHTS.items()}, {}),
    ],
)
def test_what_transformers_passes_over(tmp_path, tensors, changes):
    assert_loads(tiny_llm.write(tmp_path / "model", tensors, **changes))


def test_shards_that_are_named_otherwise(tmp_path):
    model = tiny_llm.write(
        tmp_path / "model", {}, transformers_weights="own.safetensors.index.json"
    )
    (model / "weights").mkdir()
    save_file(WEIGHTS, model / "weights/a.safetensors")
    save_file({EMBEDDING: TABLE}, model / "b.safetensors")
    places = dict.fromkeys(WEIGHTS, "weights/a.safetensors") | {EMBEDDING: "b.safetensors"}
    (model / "own.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_loads(model)
    assert "transformers_weights" not in written_config(model)
    save_file({EMBEDDING: -TABLE}, model / "b.safetensors")
    with pytest.raises(ValueError, match="in two shards, and they differ"):
        jaxcomp.llm.load(model)


def test_a_shard_that_only_repeats_the_head_still_identifies_the_job(tmp_path):
    model = tiny_llm.write(tmp_path / "model", {EMBEDDING: TABLE, "lm_head.weight": TABLE})
    save_file(WEIGHTS, model / "part-0.safetensors")
    assert_loads(model)
    assert len(Checkpoint(model).shards) == 2


def test_a_head_that_differs_is_not_tied(tmp_path):
    model = tiny_llm.write(tmp_path / "model", WEIGHTS | {"lm_head.weight": -TABLE})
    assert not written_config(model)["tie_word_embeddings"]


def test_weights_that_may_matter_are_never_left_out(tmp_path):
    tensors = WEIGHTS | {"model.layers.0.self_attn.q_norm.weight": TABLE[0]}
    model = tiny_llm.write(tmp_path / "model", tensors, auto_map={"AutoModel": "own.Model"})
    with pytest.raises(ValueError, match=r"q_norm\.weight is not expected"):
        jaxcomp.llm.load(model)
    (model / "adapter_model.safetensors").touch()
    with pytest.raises(ValueError, match="holds an adapter"):
        jaxcomp.llm.load(model)


def test_a_model_without_a_head_is_quantized(tmp_path):
    tensors = {name.removeprefix("model."): w for name, w in WEIGHTS.items()}
    changes = {"architectures": ["LlamaModel"], "tie_word_embeddings": False}
    model = tiny_llm.write(tmp_path / "model", tensors | {"extra.weight": TABLE}, **changes)
    assert tiny_llm.quantize(model, tmp_path / "out", "--method", "RTN", "--scheme", "W4A16") == 0
    report = tiny_llm.report(tmp_path / "out")
    assert report["quality"] is None and report["unused"] == ["extra.weight"]
    with pytest.raises(ValueError, match="predicts no tokens"):
        jaxcomp.llm.load(tmp_path / "out")
