"""A job that stops goes on to the same bytes, and only the same job does."""

import dataclasses
import json
import math
import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import filelock
import jax
import numpy as np
import pytest

import jaxcomp
from jaxcomp.graph import hosts
from jaxcomp.llm.io import staging
from jaxcomp.llm.job import block, fingerprint, offload, replay, resume, snapshots
from jaxcomp.ptq import gptq
from jaxcomp.ptq.options import RecipeOptions
from jaxcomp.ptq.recipe import Recipe
from tests import tiny_llm
from tests.tiny_llm import quantize, shards


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("resume") / "model")


@pytest.fixture(scope="module")
def whole(model):
    assert quantize(model, model.parent / "whole") == 0
    return model.parent / "whole"


def stop(model, out, owner, name, call, *options):
    """Runs the job until that call of a function."""
    real, calls = getattr(owner, name), iter(range(1, 99))

    def stopping(*args):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*args)

    with mock.patch.object(owner, name, stopping):
        assert quantize(model, out, *options) == 130
    assert not out.exists()
    return out.with_name(f".{out.name}.partial")


@pytest.fixture(scope="module")
def half(model):
    with mock.patch.object(snapshots, "INTERVAL", 0):
        return stop(model, model.parent / "half", block.BlockSolver, "__call__", 2)


@pytest.fixture
def partial(half, tmp_path):
    return shutil.copytree(half, tmp_path / ".out.partial")


@pytest.mark.parametrize("snapshot", ["whole", "damaged", "missing"])
def test_it_goes_on_from_the_last_block(model, whole, partial, tmp_path, capsys, snapshot):
    (partial / "model" / "model-00003-of-00003.safetensors").write_bytes(b"half written")
    (partial / "model" / ".tmpAbCdEf").write_bytes(b"half written")
    (saved,) = partial.glob("activations-1-*.bin")
    if snapshot == "damaged":
        saved.write_bytes(saved.read_bytes()[:-9])
    elif snapshot == "missing":
        saved.with_suffix(".json").unlink()
    with mock.patch.object(replay, "read_block", wraps=replay.read_block) as replayed:
        assert quantize(model, tmp_path / "out") == 0
    assert replayed.call_count == (snapshot != "whole")
    assert ("damaged" in capsys.readouterr().err) == (snapshot == "damaged")
    report, expected = tiny_llm.report(tmp_path / "out"), tiny_llm.report(whole)
    assert shards(tmp_path / "out") == shards(whole) and report["resumed_after"] == 1
    assert all(report[key] == expected[key] for key in ("layers", "quality", "sha256"))
    assert [*tmp_path.iterdir()] == [tmp_path / "out"]


@pytest.mark.parametrize("options", [(), ("--layer-parallel",)])
def test_a_replay_is_exact_where_folding_is_not(tmp_path, options):
    tensors = tiny_llm.weights("float16")
    for name in ("input_layernorm", "self_attn.v_proj"):  # Small norms become subnormal.
        tensors[f"model.layers.0.{name}.weight"][..., ::2] *= 2e-4
    model = tiny_llm.write(tmp_path / "model", tensors, dtype="float16")
    options = "--scheme", "w8a8", "--method", "rtn", "--ignore", "mlp", *options
    assert quantize(model, tmp_path / "whole", *options) == 0
    with mock.patch.object(snapshots, "INTERVAL", math.inf):
        stop(model, tmp_path / "out", block.BlockSolver, "__call__", 2, *options)
    assert quantize(model, tmp_path / "out", *options) == 0
    report, expected = (tiny_llm.report(tmp_path / name) for name in ("out", "whole"))
    assert all(report[key] == expected[key] for key in ("layers", "quality", "sha256"))
    assert report["resumed_after"] == 1 and not [*tmp_path.glob(".*")]


def test_finished_work_is_never_done_again(model, whole, tmp_path, capsys):
    stop(model, tmp_path / "out", staging.Staging, "publish", 1)
    with mock.patch.object(gptq, "solve", side_effect=KeyboardInterrupt):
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


@pytest.mark.parametrize("damaged", ["model/model-00002*", "job.json"])
def test_damaged_progress_is_refused(model, partial, tmp_path, capsys, damaged):
    path = max(partial.glob(damaged), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    assert quantize(model, tmp_path / "out") == 1
    assert "damaged" in (message := capsys.readouterr().err) and "--restart" in message


def test_progress_of_format_1_still_resumes(model, whole, tmp_path):
    partial = shutil.copytree(Path(__file__).with_name("progress_1"), tmp_path / ".out.partial")
    first = (partial / "model" / (name := "model-00002-of-00003.safetensors")).read_bytes()
    assert quantize(model, tmp_path / "out") == 0
    report, expected = tiny_llm.report(tmp_path / "out"), tiny_llm.report(whole)
    assert report["resumed_after"] == 1 and shards(tmp_path / "out")[name] == first
    spread = 2 * expected["quality"]["kl_standard_error"]  # Its first block has other codes.
    assert report["quality"]["kl"] == pytest.approx(expected["quality"]["kl"], abs=spread)
    assert not partial.exists()


def test_another_host_keeps_its_format_1_progress_until_the_job_is_accepted(tmp_path):
    (mark := tmp_path / ".out.partial-1" / "after-1" / "last").mkdir(parents=True)
    (job := mark.parents[1] / "job.json").write_text(text := '{"jaxcomp_progress_version": 1}')
    with mock.patch.object(jax, "process_index", lambda: 1), resume.claim(tmp_path / "out"):
        pass
    assert mark.exists() and job.read_text() == text


def test_the_callers_mesh_changes_no_byte(model, whole, tmp_path):
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        assert quantize(model, tmp_path / "out") == 0
    assert shards(tmp_path / "out") == shards(whole)


def test_the_activations_that_wait_are_those_that_were_planned(model, tmp_path, monkeypatch):
    real, sizes = offload.OffloadStore.save, []

    def save(store, *args, **kwargs):
        real(store, *args, **kwargs)
        held = [each.content for slots in store._held.values() for each in slots.values()]
        sizes.append(sum(x.nbytes for x in held if x.dtype != bool))

    monkeypatch.setattr(offload.OffloadStore, "save", save)
    assert quantize(model, tmp_path / "out") == 0
    plan = jaxcomp.llm.plan(model, calibration=model / "text.txt", samples=4, length=64)
    (planned,) = (term.bytes for term in plan.terms if term.name == "cached activations")
    assert planned == pytest.approx(max(sizes), 0.01)


def test_a_new_option_at_its_default_strands_no_progress():
    fields = [("polish", bool, False)]
    newer = dataclasses.make_dataclass("Newer", fields, bases=(Recipe,), frozen=True)
    old = Recipe.of(RecipeOptions())
    recipes = old, newer(**vars(old)), newer(**vars(old), polish=True)
    jobs = (SimpleNamespace(recipe=x, tables={}, scales_cache=False, budget=None) for x in recipes)
    before, same, polishd = map(fingerprint.settings, jobs)
    assert same == before and polishd == before | {"polish": True}
    changes = fingerprint.differences({}, {"--polish": True})
    assert changes == ["`polish` was at its default and is now True"]


def test_newer_progress_is_refused(model, partial, tmp_path, capsys):
    (partial / "job.json").write_text(json.dumps({"jaxcomp_progress_version": 3, "job": {}}))
    assert quantize(model, tmp_path / "out") == 1
    assert "format version 3" in capsys.readouterr().err


def test_hosts_that_disagree_are_refused(model, partial, tmp_path, capsys):
    with mock.patch.object(hosts, "json_from_each_host", lambda own: [own, "00"]):
        assert quantize(model, tmp_path / "out") == 1
    assert "The hosts differ" in capsys.readouterr().err
    assert resume.Workspace(tmp_path / "out").finished() == 1


def test_two_runs_cannot_share_a_folder(model, partial, tmp_path, capsys):
    with filelock.FileLock(partial / "lock"):
        assert quantize(model, tmp_path / "out", "--restart") == 1
    assert "Another run is writing" in capsys.readouterr().err
    assert resume.Workspace(tmp_path / "out").finished() == 1


@pytest.mark.parametrize("rooms", [(0, 0), (0, 300_000)])
def test_spilling_changes_no_byte(model, whole, tmp_path, monkeypatch, rooms):
    places, chosen = offload.places, []
    monkeypatch.setattr(
        offload, "places", lambda sizes, *_: chosen.extend(places(sizes, *rooms)) or chosen
    )
    assert quantize(model, tmp_path / "out") == 0
    assert chosen == ["host" if rooms[1] else "disk", "disk"]
    assert shards(tmp_path / "out") == shards(whole)


def test_a_snapshot_keeps_nothing_alive_and_is_dropped_if_overtaken(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "INTERVAL", 0)
    slow, rows = Future(), np.full((2, 3), 7, "bfloat16")
    activations = {"first": offload.Activation(slow), "second": offload.Activation(slow)}
    for blocks, saved in ((1, []), (2, [2])):
        saver = snapshots.Snapshots(tmp_path, "a" * 64)
        saver.offer(blocks, activations)  # It returns, though no array is ready.
        if not slow.done():
            del activations["second"]
            slow.set_result(rows)
        saver.close()
        assert saver.saved() == saved and len([*tmp_path.iterdir()]) == 2 * len(saved)
    np.testing.assert_equal(dict(saver.load(2)), {"first": rows})
    assert not snapshots.Snapshots(tmp_path, "b" * 64).saved()
