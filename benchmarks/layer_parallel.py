"""Measures the work that each device does under --layer-parallel.

Simulated devices share their cores, so here they take turns, and each turn is timed. The first
round of blocks, in which each device compiles, is left out.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.large_models import job
from jaxcomp import cli
from jaxcomp.llm.job.layer_parallel import LayerParallel

DEVICES, ROUNDS = 4, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/large-models"))
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)
    together, whole_round = LayerParallel._on_devices, LayerParallel.__call__
    ends: list[float] = []
    steps: list[np.ndarray] = []

    def in_turn(self: Any, pool: Any, function: Callable[[int], Any], places: Iterable[int]) -> Any:
        results, seconds = [], np.zeros(DEVICES)
        for place in places:
            start = time.perf_counter()
            results += together(self, pool, function, [place])
            seconds[place] = time.perf_counter() - start
        steps.extend([seconds] if ends else [])
        return results

    def timed(*args: Any) -> Any:
        blocks = whole_round(*args)
        ends.append(time.perf_counter())
        return blocks

    arguments = job(out, (512, 1408, DEVICES * ROUNDS, 8, 8, 4096), 64, 256)
    options = ["--layer-parallel", "--devices", str(DEVICES), "--restart"]
    with mock.patch.multiple(LayerParallel, _on_devices=in_turn, __call__=timed):
        cli.main(["quantize", *arguments, *options])
    total, each = ends[-1] - ends[0], np.sum(steps, 0)
    serial = total - each.sum()
    print(f"Shares of {total:.1f} s:", *(f"{s / total:.1%}" for s in each))
    print(f"Saving, reading and the held-out text, on no more than one: {serial / total:.1%}")
    print(f"The longest path is {(serial + np.max(steps, 1).sum()) / total:.1%} of the work.")


if __name__ == "__main__":
    main()
