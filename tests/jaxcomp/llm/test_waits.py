"""An accelerator idles whenever the host waits for it, so the waits of a block are counted."""

import threading

import jax
import numpy as np

import jaxcomp
from jaxcomp.llm.job import pipeline
from jaxcomp.ptq import statistics
from tests import tiny_llm

NARROW = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
# Every way in which Python can ask an array for its value, or to be ready.
READS = "block_until_ready", "__array__", "__bool__", "__float__", "__int__", "item", "tolist"


def test_the_host_waits_at_most_100_times_a_block(tmp_path, monkeypatch):
    tensors = {
        name: w[tuple(slice(8 if size == 64 else None) for size in w.shape)].copy()
        for name, w in tiny_llm.weights().items()
    }
    model = tiny_llm.write(tmp_path / "model", tensors, **NARROW, num_key_value_heads=1)
    waits, starts, corrected, inside = [], [], [], threading.local()

    def count(owner, name):
        def counted(*args, real=getattr(owner, name), **kwargs):  # noqa: B008
            outer = getattr(inside, "waiting", False)
            if not outer and threading.current_thread() is threading.main_thread():
                waits.append(name)
            inside.waiting = True
            try:
                return real(*args, **kwargs)
            finally:
                inside.waiting = outer

        monkeypatch.setattr(owner, name, counted)

    def watch(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: note() or real(*args))

    for name in READS:
        count(type(jax.numpy.zeros(1)), name)
    for name in ("block_until_ready", "device_get"):
        count(jax, name)
    watch(pipeline.Pipeline, "_solve", lambda: starts.append(len(waits)))
    watch(pipeline.Pipeline, "score", lambda: starts.append(len(waits)))
    watch(statistics, "add_drift", lambda: corrected.append(1))
    tokens = np.random.default_rng(0).integers(0, 96, (516, 2048))
    options = {"samples": 512, "length": 2048, "group_size": 8, "quiet": True}
    jaxcomp.llm.quantize(model, tmp_path / "out", calibration=tokens, **options)
    assert tiny_llm.report(tmp_path / "out")["calibration"]["tokens"] == 512 * 2048
    assert len(starts) == 3 and all(0 < each <= 100 for each in np.diff(starts))
    assert len(corrected) == 2 * 4 * 512 // 4  # Two blocks, four inputs, a quarter of the batches.
