"""Compares remedies for experts that see few tokens, by the KL that transformers measures.

    python -m benchmarks.rare_experts valid.txt test.txt

Only the experts of every fourth block are quantized, so that no other error hides theirs.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jaxcomp
from benchmarks.transformers_scores import Judge, load
from jaxcomp.llm.settings import Job
from jaxcomp.ptq import stacks

MODEL, LENGTH = "ibm-granite/granite-3.1-1b-a400m-instruct", 512
OTHERS = ["self_attn.*", r"re:.*layers\.(?!(1|5|9|13|17|21)\.).*"]


def as_any_layer(*arguments: Any, solve: Any = stacks.solve) -> stacks.Solved:
    """With no prior, a matrix that has fewer tokens than inputs is damped ten times as much."""
    return solve(*arguments[:-1], False)


REMEDIES = {
    "the default": contextlib.nullcontext(),
    "more damping, and no prior": mock.patch.object(stacks, "solve", as_any_layer),
    "no first tokens": mock.patch.object(Job, "openings", 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--samples", type=int, default=8, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, default=16, help="to score")
    args = parser.parse_args()

    judge = Judge(MODEL, args.text, args.windows, LENGTH)
    data = {"calibration": args.calibration, "samples": args.samples, "length": LENGTH}
    print("| remedy | KL |\n|---|---|")
    for name, remedy in REMEDIES.items():
        jax.clear_caches()
        with tempfile.TemporaryDirectory() as folder, remedy:
            out = Path(folder, "out")
            jaxcomp.llm.quantize(MODEL, out, ignore=OTHERS, quiet=True, **data)
            print(f"| {name} | {judge.score(load(out))[1]:.4f} |", flush=True)


if __name__ == "__main__":
    main()
