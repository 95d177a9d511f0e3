"""The cost of a training step: ResNet-20 at batch 64, against the float step and two peers.

    python -m benchmarks.step_time            # needs the `peers` extra

Steps of all arms are timed in turn in one process. Peak memory is the resident size of a fresh
process per arm, compilation included.
"""

import argparse
import functools
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import timing

Step = Callable[[], object]
STEPS = 1_000_000
# Where in the default schedule each stage is timed. Every step timed as "selection" opens a pruning
# period, which really happens ten times in a run.
STAGES = {
    "warm-up": 10,
    "projection": 150_000,
    "selection": 200_000,
    "pruning": 200_010,
    "cool-down": 900_000,
}
ARMS = ("float", "weights", "activations")


def batch() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((64, 32, 32, 3), np.float32), rng.integers(0, 10, 64)


def initial_value(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
    """Flax's initial values, drawn by NumPy so that compiling `init` adds nothing to a peak."""
    if path[-1].key != "kernel":
        return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)
    deviation = np.prod(leaf.shape[:-1]) ** -0.5
    return np.random.default_rng(0).normal(0, deviation, leaf.shape).astype(np.float32)


def jax_steps(library: str, arm: str) -> dict[str, Step]:
    import jax
    import optax
    from flax.training.train_state import TrainState

    import jaxcomp
    from benchmarks import training
    from examples.resnet import ResNet

    x, y = jax.device_put(batch())
    model: Any = ResNet(blocks=3)
    if library == "qwix" and arm != "float":
        import qwix

        rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8" if arm == "activations" else None)
        model = qwix.quantize_model(model, qwix.QtProvider([rule]))
    shapes, tx = jax.eval_shape(model.init, jax.random.key(0), x), optax.adamw(1e-3)
    variables = jax.device_put(jax.tree.map_with_path(initial_value, shapes))
    compress = library == "jaxcomp" and arm != "float"
    if compress:
        activations = jaxcomp.LearnedBits() if arm == "activations" else None
        model, variables = jaxcomp.linen.fake_quantize(
            model, variables, x, activations=activations, kwargs={"train": True}
        )
        tx = jaxcomp.geta(tx, jaxcomp.linen.find_groups(model, variables, x), steps=STEPS)
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx)
    step = jax.jit(training.train_step)

    def run(state: TrainState) -> Any:
        return jax.block_until_ready(step(state, variables["batch_stats"], x, y))

    if not compress:
        return {"": functools.partial(run, state)}
    steps: dict[str, Step] = {}
    for stage, count in STAGES.items():
        state = state.replace(opt_state=state.opt_state._replace(count=jax.numpy.int32(count)))
        steps[stage] = functools.partial(run, state)
        state = run(state)[0]
    return steps


def steps_of(library: str, arm: str) -> dict[str, Step]:
    if library != "pytorch":
        return jax_steps(library, arm)
    from benchmarks import torch_resnet

    return {"": torch_resnet.train_step(arm, *batch())}


def peak_mib(library: str, arm: str) -> float:
    command = [sys.executable, "-m", __spec__.name, "--memory-of", library, arm]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--peers", nargs="*", choices=["qwix", "pytorch"], default=["qwix", "pytorch"]
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--memory-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.memory_of:
        for step in 3 * list(steps_of(*args.memory_of).values())[-1:]:
            step()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        return

    # Qwix's float step is jaxcomp's. Memory goes first, as a child inherits its parent's peak.
    cases = [(library, arm) for library in ("jaxcomp", *args.peers) for arm in ARMS]
    cases = [case for case in cases if case != ("qwix", "float")]
    with ThreadPoolExecutor(2) as pool:
        memory = dict(zip(cases, pool.map(lambda case: peak_mib(*case), cases), strict=True))
    steps = {(*case, stage): step for case in cases for stage, step in steps_of(*case).items()}
    seconds = timing.interleaved(steps, args.rounds)

    print("| library | quantized | stage | ms | over float | peak MiB | over float |")
    print("|---" * 7 + "|")
    for (library, arm, stage), times in seconds.items():
        base = ("pytorch" if library == "pytorch" else "jaxcomp", "float")
        ratio, peak = np.median(times / seconds[*base, ""]), memory[library, arm]
        print(
            f"| {library} | {arm} | {stage} | {1e3 * np.median(times):.0f} | {ratio:.2f} "
            f"| {peak:.0f} | {peak / memory[base]:.2f} |"
        )


if __name__ == "__main__":
    main()
