"""What `geta` costs on a YOLOv8n-shaped detector at 320 pixels and batch 4, and what it gains.

python -m benchmarks.detector

Weights and activations both have the non-linear quantizer. Steps are timed in turn in one process.
Compiling and memory are those of a fresh process for each arm.
"""

import functools
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import jaxcomp
from benchmarks import stages, timing
from benchmarks.scripts import example

script = example("compress_detector")
script.SIZE = 320
NET, BATCH = script.yolo.Detector(), script.draw(np.random.default_rng(0), 4)


def initial_variables() -> Any:
    shapes = jax.eval_shape(NET.init, jax.random.key(0), BATCH.images)
    return jax.device_put(jax.tree.map_with_path(stages.initial_value, shapes))


def build(compress: bool) -> tuple[stages.Arm, float]:
    """Returns the steps, and the seconds that tracing and compiling one took."""
    model, variables, tx = NET, initial_variables(), optax.adamw(1e-3)
    if compress:
        kind, x = jaxcomp.LearnedBits(nonlinear=True), BATCH.images
        model, variables = jaxcomp.linen.fake_quantize(
            model, variables, x, weights=kind, activations=kind, kwargs={"train": True}
        )
        groups = jaxcomp.linen.find_groups(model, variables, x)
        tx = jaxcomp.geta(tx, groups, steps=stages.STEPS, macs=0.5, multiple_of=8)
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx)
    rest, start = (variables["batch_stats"], jax.device_put(BATCH)), time.perf_counter()
    step = jax.jit(script.train_step).lower(state, *rest).compile()
    seconds = time.perf_counter() - start
    return stages.staged(step, state, rest, compress), seconds


def inference() -> None:
    """The float model against itself pruned to half the MACs, by the size of its weights."""
    variables = initial_variables()
    groups = jaxcomp.linen.find_groups(NET, variables, BATCH.images)
    tx = jaxcomp.prune(optax.sgd(0), groups, steps=1, macs=0.5, multiple_of=8)

    @jax.jit
    def pruned(params: Any) -> Any:
        updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
        return optax.apply_updates(params, updates)

    small = jaxcomp.linen.shrink(NET, variables | {"params": pruned(variables["params"])}, groups)
    summary, x = jaxcomp.linen.summary(*small, BATCH.images), jax.device_put(BATCH.images)

    def call(apply: Any, variables: Any) -> None:
        jax.block_until_ready(apply(variables, x))

    arms = {"float": (NET, variables), "shrunk": small}
    calls = {name: functools.partial(call, jax.jit(m.apply), v) for name, (m, v) in arms.items()}
    before, after = timing.interleaved(calls, 30).values()
    print(
        f"At {summary.macs / summary.original_macs:.1%} of the MACs: {1e3 * np.median(after):.0f}"
        f" ms against {1e3 * np.median(before):.0f}, {np.median(before / after):.2f} times faster"
    )


def main() -> None:
    if sys.argv[1:] in (["float"], ["geta"]):
        arm, seconds = build(sys.argv[1] == "geta")
        print(seconds)
        return stages.print_memory(arm)
    floats, geta = (
        np.array(subprocess.check_output([sys.executable, "-m", __spec__.name, arm]).split(), float)
        for arm in ("float", "geta")
    )
    names = "compiling, s", "buffers, MiB", "peak in training, MiB", "peak with compiling, MiB"
    for name, a, b in zip(names, floats, geta, strict=True):
        print(f"{name}: {b:.0f} against {a:.0f}, {b / a:.2f}x", flush=True)
    seconds = timing.interleaved(build(False)[0].steps | build(True)[0].steps, 8)
    for stage, times in seconds.items():
        ratio = np.median(times / seconds[""])
        print(f"{stage or 'float'} step: {1e3 * np.median(times):.0f} ms, {ratio:.2f}x", flush=True)
    inference()


if __name__ == "__main__":
    main()
