import numpy as np
import pytest

import jaxcomp
from jaxcomp.llm.job import block_tuning
from jaxcomp.llm.job.pipeline import Pipeline
from tests import tiny_llm

ROWS = np.random.default_rng(1).integers(0, 96, (68, 32))
AMOUNT = {"calibration": ROWS, "samples": 64, "length": 32}
TUNED = AMOUNT | {"tune": True, "tune_steps": 48}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_llm.write(tmp_path_factory.mktemp("tuning") / "model")


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "w2a16", "group_size": 32},
        {"scheme": "nvfp4", "kv_cache": "fp8", "devices": 2, "method": "rtn"},
    ],
    ids=lambda options: options["scheme"],
)
def test_tuning_lowers_held_out_kl(model, tmp_path, options):
    plain = jaxcomp.llm.quantize(model, tmp_path / "plain", **AMOUNT, **options)
    tuned = jaxcomp.llm.quantize(model, tmp_path / "tuned", **TUNED, **options)
    fresh = np.random.default_rng(2).integers(0, 96, (32, 32))
    before, after = jaxcomp.llm.evaluate([plain, tuned], fresh, reference=model, length=32).scores
    assert after.kl < 0.95 * before.kl
    assert tuned.bytes == plain.bytes and "and tuning" in str(tuned)
    (stored,) = jaxcomp.llm.evaluate(tuned, ROWS[64:], reference=model, length=32).scores
    assert stored.kl == pytest.approx(tuned.quality.kl, rel=0.05)


def test_a_resumed_job_writes_the_same_bytes(model, tmp_path, monkeypatch):
    options = TUNED | {"scheme": "w2a16", "group_size": 32}
    jaxcomp.llm.quantize(model, tmp_path / "whole", **options)
    solve = Pipeline._solve

    def stop(self, numbers, params):
        if numbers[0]:
            raise KeyboardInterrupt
        return solve(self, numbers, params)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pipeline, "_solve", stop)
        jaxcomp.llm.quantize(model, tmp_path / "out", **options)
    with pytest.raises(ValueError, match="tune` was 48 and is now 8"):
        jaxcomp.llm.quantize(model, tmp_path / "out", **options | {"tune_steps": 8})
    assert jaxcomp.llm.quantize(model, tmp_path / "out", **options).as_dict()["resumed_after"] == 1
    assert tiny_llm.shards(tmp_path / "out") == tiny_llm.shards(tmp_path / "whole")


def test_tuning_that_diverges_is_undone(model, tmp_path, monkeypatch):
    def diverge(fit, tuned, state, *_):
        return tuned._replace(vectors={n: x * np.nan for n, x in tuned.vectors.items()}), state

    monkeypatch.setattr(block_tuning, "_step", diverge)
    report = jaxcomp.llm.quantize(model, tmp_path / "out", **TUNED, scheme="w2a16", group_size=32)
    assert all("was undone" in layer.note for layer in report.layers)
    assert np.isfinite(report.quality.kl)


def test_the_plan_counts_tuning(model):
    plain, tuned = (jaxcomp.llm.plan(model, **options) for options in (AMOUNT, TUNED))
    assert "tuning" in tuned.stages and "tuning" not in plain.stages
    assert tuned.seconds > plain.seconds
    for options in {"tune_steps": 4}, {"tune": True, "layer_parallel": True}:
        with pytest.raises(ValueError, match="tune=True"):
            jaxcomp.llm.plan(model, **options)
