"""Calls a compiled training step in each stage of `geta`, and measures its memory."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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


class Arm(NamedTuple):
    steps: dict[str, Step]  # by stage
    buffers: float  # MiB of arguments, outputs and temporaries, by the compiler's count


def initial_value(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
    """Flax's initial values, drawn by NumPy so that compiling `init` adds nothing to a peak."""
    if path[-1].key != "kernel":
        return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)
    deviation = np.prod(leaf.shape[:-1]) ** -0.5
    return np.random.default_rng(0).normal(0, deviation, leaf.shape).astype(np.float32)


def staged(step: Any, state: Any, rest: tuple[Any, ...], compress: bool) -> Arm:
    """Returns calls of a compiled step, one for each stage if it compresses."""
    import jax

    memory = step.memory_analysis()
    buffers = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    )

    def run(state: Any) -> Any:
        return jax.block_until_ready(step(state, *rest))

    if not compress:
        return Arm({"": functools.partial(run, state)}, buffers / 2**20)
    steps: dict[str, Step] = {}
    for stage, count in STAGES.items():
        state = state.replace(opt_state=state.opt_state._replace(count=jax.numpy.int32(count)))
        steps[stage] = functools.partial(run, state)
        state = run(state)[0]
    return Arm(steps, buffers / 2**20)


def print_memory(arm: Arm) -> None:
    """Prints the step's buffers, and the peak resident size in training and overall, in MiB."""

    def peak() -> float:
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    step = [*arm.steps.values()][-1]
    step()
    until_now = peak()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Returns what the compiler has freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    for _ in range(3):
        step()
    print(arm.buffers, peak(), max(peak(), until_now))
