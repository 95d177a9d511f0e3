"""The cost of a training step: ResNet-20 at batch 64, against the float step and two peers.

    python -m benchmarks.step_time            # needs the `peers` extra

Steps of all arms are timed in turn in one process. Memory is the resident size of a fresh process
per arm, on Linux: its peak over three steps once compiled, and its peak over its whole life.
"""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.stages import STEPS, Arm, initial_value, print_memory, staged

ARMS = ("float", "weights", "activations")


def batch() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((64, 32, 32, 3), np.float32), rng.integers(0, 10, 64)


def build_jax(library: str, arm: str) -> Arm:
    import jax
    import optax
    from flax.training.train_state import TrainState

    import jaxcomp
    from benchmarks import training
    from benchmarks.scripts import example

    x, y = jax.device_put(batch())
    model: Any = example("resnet").ResNet(blocks=3)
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
    rest = variables["batch_stats"], x, y
    return staged(jax.jit(training.train_step).lower(state, *rest).compile(), state, rest, compress)


def build(library: str, arm: str) -> Arm:
    if library != "pytorch":
        return build_jax(library, arm)
    from benchmarks import torch_resnet

    return Arm({"": torch_resnet.train_step(arm, *batch())}, np.nan)


def memory_of(library: str, arm: str) -> np.ndarray:
    command = [sys.executable, "-m", __spec__.name, "--memory-of", library, arm]
    return np.array(subprocess.check_output(command).split(), float)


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
        print_memory(build(*args.memory_of))
        return

    # Qwix's float step is jaxcomp's.
    cases = [(library, arm) for library in ("jaxcomp", *args.peers) for arm in ARMS]
    cases = [case for case in cases if case != ("qwix", "float")]
    with ThreadPoolExecutor(2) as pool:
        memory = dict(zip(cases, pool.map(lambda case: memory_of(*case), cases), strict=True))
    steps = {(*case, stage): step for case in cases for stage, step in build(*case).steps.items()}
    seconds = timing.interleaved(steps, args.rounds)

    print("| library | quantized | stage | step, ms | buffers | training peak | process peak |")
    print("|---" * 7 + "|")
    for (library, arm, stage), times in seconds.items():
        base = ("pytorch" if library == "pytorch" else "jaxcomp", "float")
        values = 1e3 * np.median(times), *memory[library, arm]
        ratios = np.median(times / seconds[*base, ""]), *memory[library, arm] / memory[base]
        cells = [f"{value:.0f} ({ratio:.2f}x)" for value, ratio in zip(values, ratios, strict=True)]
        print("|", " | ".join([library, arm, stage, *cells]).replace("nan (nanx)", ""), "|")


if __name__ == "__main__":
    main()
