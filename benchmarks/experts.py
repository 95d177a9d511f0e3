"""Times a block's calibration passes and its solver, as the number of experts grows.

    python -m benchmarks.experts

Tokens, experts per token and the size of an expert are fixed, and the weights are random. The
passes are all that the engine does for a block but solve. The first block, which compiles, is
left out.
"""

import argparse
import collections
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxcomp
from benchmarks import llamas
from jaxcomp.ptq import engine
from jaxcomp.ptq.solver import Solver


def seconds(experts: int, args: argparse.Namespace) -> tuple[float, float]:
    """Returns those of the passes and of the solver, in the median block."""
    run, solve, blocks = engine.run, Solver.solve, []

    def now() -> float:
        jax.block_until_ready([x for x in jax.live_arrays() if not x.is_deleted()])
        return time.perf_counter()

    def timed(name: str, function: Any) -> Any:
        def call(*arguments: Any) -> None:
            if function is run:
                blocks.append(collections.Counter())
            start = now()
            function(*arguments)
            blocks[-1][name] += now() - start

        return call

    dense = llamas.config(args.hidden, args.width, args.blocks, 16, 8, 4096)
    tokens = np.random.default_rng(0).integers(0, 4096, (args.samples + 1, 512))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(engine, "run", timed("all", run)),
        mock.patch.object(Solver, "solve", timed("solver", solve)),
    ):
        model = llamas.write(
            Path(folder, "model"), llamas.with_experts(dense, experts, args.active)
        )
        amount = {"samples": args.samples, "length": 512}
        jaxcomp.llm.quantize(model, Path(folder, "out"), calibration=tokens, quiet=True, **amount)
    passes = statistics.median(each["all"] - each["solver"] for each in blocks[1:])
    return passes, statistics.median(each["solver"] for each in blocks[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    sizes = {"hidden": 1024, "width": 512, "active": 2, "samples": 32, "blocks": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    found = {experts: seconds(experts, args) for experts in (8, 64)}
    print("| experts | passes, s | solver, s |\n|---|---|---|")
    for experts, (passes, solver) in found.items():
        print(f"| {experts} | {passes:.1f} ({passes / found[8][0]:.2f}x) | {solver:.1f} |")


if __name__ == "__main__":
    main()
