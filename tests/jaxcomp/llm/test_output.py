"""Any path can hold a result, and only what jaxcomp wrote is ever replaced."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.numpy

import jaxcomp
from jaxcomp.cli import main
from jaxcomp.llm.io import checksums, destination, files, staging
from jaxcomp.llm.job import block, resume
from tests import tiny_llm
from tests.tiny_llm import quantize, shards

RTN = "--method", "rtn"
SHARD = "model-00002-of-00003.safetensors"


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def put(folder, entries):
    for name, text in entries.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def model(tmp_path):
    return tiny_llm.write(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    """A result that the first release wrote."""
    return shutil.copytree(Path(__file__).with_name("output_1"), tmp_path / "out")


@pytest.fixture
def partial(tmp_path):
    return shutil.copytree(Path(__file__).with_name("progress_1"), tmp_path / ".out.partial")


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(block.BlockSolver, "__call__", mock.Mock(side_effect=KeyboardInterrupt))


def test_a_result_of_format_1_is_read_and_recognised(model, out, tmp_path, capsys, no_work):
    before = contents(out)
    (tmp_path / "text").write_text(tiny_llm.TEXT[256:520])
    words = ["evaluate", out, "--text", tmp_path / "text", "--length", 64, "--json"]
    assert main([*map(str, words)]) == 0
    perplexity = json.loads(capsys.readouterr().out)["perplexity"]
    assert perplexity == pytest.approx(tiny_llm.report(out)["quality"]["perplexity"], 1e-4)
    assert quantize(model, out) == 0 and contents(out) == before


def test_every_reader_refuses_a_damaged_shard(model, out, capsys):
    (out / "tokenizer_config.json").write_text('{"chat_template": "mine"}')
    jaxcomp.llm.load(out)
    (out / SHARD).write_bytes((out / SHARD).read_bytes()[:-99] + bytes(99))
    text = "--text", model / "text.txt", "--length", 64
    for words in (
        ["evaluate", out, *text],
        ["evaluate", model, "--reference", out, *text],
        ["generate", out, "--prompt", "hi"],
    ):
        assert main([*map(str, words)]) == 1
        assert f"{SHARD} is damaged" in capsys.readouterr().err
    with pytest.raises(ValueError, match=f"{SHARD} is damaged"):
        jaxcomp.llm.load(out)
    (out / checksums.REPORT).write_text("{")
    with pytest.raises(ValueError, match=r"report\.json is damaged"):
        jaxcomp.llm.load(out)


@pytest.mark.parametrize("options", [(), ("--restart",), RTN])
@pytest.mark.parametrize("name", ["tokenizer_config.json", SHARD, "notes/mine.txt"])
def test_an_edit_stops_a_rerun(model, out, capsys, name, options):
    put(out, {name: "mine"})
    before = contents(out.parent)
    assert quantize(model, out, *options) == 1
    assert name in capsys.readouterr().err and contents(out.parent) == before


def test_companions_are_copied_and_brought_up_to_date(model, out, capsys, no_work):
    wanted = ["modules.json", "tekken.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
    wanted += ["modeling_own.py", "[a] é.md", "original/params.json", "LICENCE"]
    wanted += ["2_Dense/config.json", "SYSTEM_PROMPT.txt"]
    others = [".git/HEAD", ".gitattributes", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    others += ["consolidated.safetensors", "original/consolidated.00.pth", "model.q4.gguf"]
    others += ["checkpoint-5/trainer_state.json", "adapter_config.json", "1_Pooling/.DS_Store"]
    others += ["hf_token.txt", "id_rsa", "credentials.json", "train.json", "chats.jsonl", "run.log"]
    others += ["wandb/run/metadata.json", "2024_customers/a.md"]
    put(model, {name: name for name in wanted + others})
    shutil.copy(model / "config.json", model / "checkpoint-5")
    (model / "original" / "loop").symlink_to(model)
    before = contents(out)
    assert quantize(model, out) == 0
    after = contents(out)
    assert {name: after[name] for name in after.keys() - before} == {n: n.encode() for n in wanted}
    assert destination.earlier_result(out)["files"] == sorted(after.keys() - {checksums.REPORT})

    put(model, {"modules.json": "new"})
    (out / "tekken.json").unlink()
    (model / "modeling_own.py").unlink()
    assert quantize(model, out) == 0 and not (out / "modeling_own.py").exists()
    assert (out / "modules.json").read_text() == "new" and (out / "tekken.json").exists()
    (out / checksums.REPORT).write_text(json.dumps(tiny_llm.report(out) | {"note": "mine"}))
    assert quantize(model, out) == 1 and "report.json has changed" in capsys.readouterr().err


def test_hidden_files_stay_and_never_block(model, out, partial):
    litter = dict.fromkeys([".DS_Store", "._config.json", "Thumbs.db", ".git/HEAD"], "theirs")
    mine = dict.fromkeys(["notes.txt", "after-1/notes.txt", "after-all/0/a", "shards/a"], "mine")
    put(out, litter)
    put(partial, mine | {"model/.DS_Store": ""})
    put(model, {"1_Pooling/config.json": "{}"})
    assert quantize(model, out, *RTN, "--restart") == 0
    assert tiny_llm.report(out)["settings"]["method"] == "rtn"
    assert all((out / name).read_text() == "theirs" for name in litter)
    assert contents(partial).keys() - {"job.json"} == mine.keys()
    assert (out / "1_Pooling/config.json").exists() and not (out / "text.txt").exists()


@pytest.mark.parametrize("options", [(), ("--restart",)])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "mine.txt"])
def test_an_edit_in_the_staging_folder_stops_a_rerun(
    model, partial, tmp_path, capsys, name, options
):
    put(partial / "model", {name: "mine"})
    assert quantize(model, tmp_path / "out", *options) == 1
    assert name in capsys.readouterr().err and (partial / "model" / name).read_text() == "mine"


def test_a_folder_that_only_has_the_name_of_ours_is_left_alone(model, tmp_path, capsys):
    put(tmp_path / ".out.partial", {f"model/{SHARD}": "mine"})
    before = contents(tmp_path)
    assert quantize(model, tmp_path / "out", "--restart") == 1
    assert "did not write" in capsys.readouterr().err and contents(tmp_path) == before


def test_an_odd_path_resumes(tmp_path, monkeypatch):
    name = "run[1] *?{a}%20#|\\é日本".ljust(250, "x")
    model = tiny_llm.write(tmp_path / "model [1]*")
    (tmp_path / "link").symlink_to(out := model / name)
    with mock.patch.object(staging.Staging, "publish", side_effect=KeyboardInterrupt):
        assert quantize(model, tmp_path / "link", *RTN) == 130
    assert quantize(model, tmp_path / "link", *RTN) == 0
    assert tiny_llm.report(out)["resumed_after"] == 2 and not [*model.glob(".*")]
    monkeypatch.chdir(model)
    assert quantize(Path(), name, *RTN) == 0  # The result is no companion of itself.
    assert tiny_llm.report(out)["resumed_after"] == 2 and len(contents(out)) == 8


def test_the_working_folder_takes_a_result(model, out, monkeypatch):
    monkeypatch.chdir(out)
    assert resume.Workspace(out).folder.parent == out
    assert quantize(model, ".", *RTN) == 0
    assert sorted(os.listdir()) == files.visible(out)
    assert tiny_llm.report(Path())["settings"]["method"] == "rtn"


def test_the_earlier_result_outlives_every_failure(model, out, capsys):
    before, save_file, move = contents(out), safetensors.numpy.save_file, shutil.move
    staged = out.with_name(".out.partial") / "model"

    def writes_zeros(arrays, *rest):
        save_file({name: 0 * array for name, array in arrays.items()}, *rest)

    def fails_to_arrive(origin, target):
        if origin == staged / SHARD:
            raise OSError(5, "Input/output error")
        move(origin, target)

    for patch, message in (
        (mock.patch.object(staging, "save_file", writes_zeros), "does not read back"),
        (mock.patch.object(shutil, "move", fails_to_arrive), "nothing was changed"),
    ):
        with patch:
            assert quantize(model, out, *RTN) == 1
        assert message in capsys.readouterr().err and contents(out) == before

    expected = shards(staged)
    shutil.rmtree(out)
    out.mkdir()
    for name in (checksums.REPORT, SHARD):  # As a kill in the middle of the move leaves them.
        (staged / name).rename(out / name)
    assert quantize(model, out, *RTN) == 0
    assert shards(out) == expected and tiny_llm.report(out)["resumed_after"] == 2
