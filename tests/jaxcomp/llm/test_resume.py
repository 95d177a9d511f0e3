"""A job that stops goes on to the same bytes, and only the same job does."""

import json
import shutil
from pathlib import Path
from unittest import mock

import filelock
import numpy as np
import pytest

from jaxcomp.graph import hosts
from jaxcomp.llm.io import staging
from jaxcomp.llm.job import block, offload, resume, snapshots
from jaxcomp.llm.memory import planner
from tests import tiny_llm
from tests.tiny_llm import quantize, shards


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("resume") / "model")


@pytest.fixture(scope="module")
def whole(model):
    assert quantize(model, model.parent / "whole") == 0
    return model.parent / "whole"


def stop(model, out, owner, name, call):
    """Runs the job until that call of a function."""
    real, calls = getattr(owner, name), iter(range(1, 99))

    def stopping(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(owner, name, stopping):
        assert quantize(model, out) == 130
    assert not out.exists()
    return out.with_name(f".{out.name}.partial")


@pytest.fixture(scope="module")
def half(model):
    return stop(model, model.parent / "half", snapshots, "save", 2)


@pytest.fixture
def partial(half, tmp_path):
    return shutil.copytree(half, tmp_path / ".out.partial")


def test_it_goes_on_from_the_last_saved_block(model, whole, partial, tmp_path):
    (partial / "model" / "model-00003-of-00003.safetensors").write_bytes(b"half written")
    (partial / "model" / ".tmpAbCdEf").write_bytes(b"half written")
    (partial / "after-2" / "last.orbax-checkpoint-tmp").mkdir(parents=True)
    assert quantize(model, tmp_path / "out") == 0
    report, expected = tiny_llm.report(tmp_path / "out"), tiny_llm.report(whole)
    assert shards(tmp_path / "out") == shards(whole) and report["resumed_after"] == 1
    assert all(report[key] == expected[key] for key in ("layers", "quality", "sha256"))
    assert [*tmp_path.iterdir()] == [tmp_path / "out"]


def test_finished_work_is_never_done_again(model, whole, tmp_path, capsys):
    stop(model, tmp_path / "out", staging.Draft, "publish", 1)
    with mock.patch.object(block.BlockSolver, "__call__", side_effect=KeyboardInterrupt):
        assert quantize(model, tmp_path / "out") == 0
        assert quantize(model, tmp_path / "out") == 0
        assert shards(tmp_path / "out") == shards(whole)
        assert "already holds this result" in capsys.readouterr().err
        assert quantize(model, tmp_path / "out", "--restart") == 130
        (tmp_path / "out" / "model-00002-of-00003.safetensors").write_bytes(b"damaged")
        assert quantize(model, tmp_path / "out") == 1
        (tmp_path / "out" / "model-00002-of-00003.safetensors").unlink()
        assert quantize(model, tmp_path / "out") == 130


def test_another_job_is_refused(model, partial, tmp_path, capsys):
    tensors = tiny_llm.weights()
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] += 1
    (tmp_path / "text").write_text(tiny_llm.TEXT[1:])
    for changed, options, message in (
        (model, ["--group-size", 32], "--group-size was 64 and is now 32"),
        (model, ["--devices", 2], "--devices was 1 and is now 2"),
        (model, ["--ignore", "o_proj"], "the layers to quantize changed"),
        (model, ["--calibration", tmp_path / "text"], "the calibration text changed"),
        (tiny_llm.write(tmp_path / "a", tensors), [], "the weights changed"),
        (tiny_llm.write(tmp_path / "b", rms_norm_eps=1e-3), [], "the config or the tokenizer"),
    ):
        assert quantize(changed, tmp_path / "out", *options) == 1
        assert message in capsys.readouterr().err
        assert resume.Workspace(tmp_path / "out").finished() == 1
    assert quantize(model, tmp_path / "out", "--method", "rtn", "--restart") == 0
    assert not partial.exists()


@pytest.mark.parametrize("damaged", ["model/model-00002*", "after-1/last/**/d/*", "job.json"])
def test_damaged_progress_is_refused(model, partial, tmp_path, capsys, damaged):
    path = max(partial.glob(damaged), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    assert quantize(model, tmp_path / "out") == 1
    assert "damaged" in (message := capsys.readouterr().err) and "--restart" in message


def test_a_damaged_save_costs_one_block(model, whole, tmp_path, capsys):
    partial = stop(model, tmp_path / "out", staging.Draft, "publish", 1)
    shutil.rmtree(partial / "after-2" / "last" / "ocdbt.process_0")
    assert quantize(model, tmp_path / "out") == 1
    assert "Delete that folder" in capsys.readouterr().err
    shutil.rmtree(partial / "after-2")
    assert quantize(model, tmp_path / "out") == 0
    assert tiny_llm.report(tmp_path / "out")["resumed_after"] == 1
    assert shards(tmp_path / "out") == shards(whole)


def test_progress_of_format_1_still_resumes(model, whole, tmp_path):
    shutil.copytree(Path(__file__).with_name("progress_1"), tmp_path / ".out.partial")
    assert quantize(model, tmp_path / "out") == 0
    report = tiny_llm.report(tmp_path / "out")
    assert report["resumed_after"] == 1
    assert report["quality"] == pytest.approx(tiny_llm.report(whole)["quality"], 0.05)


def test_newer_progress_is_refused(model, partial, tmp_path, capsys):
    (partial / "job.json").write_text(json.dumps({"jaxcomp_progress_version": 2, "job": {}}))
    assert quantize(model, tmp_path / "out") == 1
    assert "format version 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "other", "message"),
    [
        ("from_each_host", lambda own: [own, own and 5], "host 0 has lost its progress"),
        ("json_from_each_host", lambda own: [own, "00"], "The hosts differ"),
    ],
)
def test_hosts_that_disagree_are_refused(
    model, partial, tmp_path, capsys, function, other, message
):
    with (
        mock.patch.object(hosts, function, other),
        mock.patch.object(resume.Workspace, "check"),
    ):
        assert quantize(model, tmp_path / "out") == 1
    assert message in capsys.readouterr().err and (partial / "after-1").exists()


def test_two_runs_cannot_share_a_folder(model, partial, tmp_path, capsys):
    with filelock.FileLock(partial / "lock"):
        assert quantize(model, tmp_path / "out", "--restart") == 1
    assert "Another run is writing" in capsys.readouterr().err
    assert resume.Workspace(tmp_path / "out").finished() == 1


@pytest.mark.parametrize("rooms", [(0, 0), (0, 300_000)])
def test_spilling_changes_no_byte(model, whole, tmp_path, monkeypatch, rooms):
    make, places, chosen = planner.make, offload.places, []
    monkeypatch.setattr(
        planner, "make", lambda job: planner.dataclasses.replace(make(job), _rooms=rooms)
    )
    monkeypatch.setattr(offload, "places", lambda *args: chosen.extend(places(*args)) or chosen)
    assert quantize(model, tmp_path / "out") == 0
    assert chosen == ["host" if rooms[1] else "disk", "disk"]
    assert shards(tmp_path / "out") == shards(whole)


def test_activations_are_saved_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "_SMALLEST_PART", 40)
    arrays = {f"exact_{i}": np.full((2, 3, 2), i, "bfloat16") for i in range(3)}
    shelf = offload.Shelf("disk", None, tmp_path)
    snapshots.save(tmp_path / "saved", {name: shelf.hold(x) for name, x in arrays.items()})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved"]
    assert sorted(path.name for path in (tmp_path / "saved").iterdir()) == ["0", "last"]
    np.testing.assert_equal(dict(snapshots.load(tmp_path / "saved")), arrays)
