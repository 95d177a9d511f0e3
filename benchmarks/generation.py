"""Compares how fast a float and a packed model generate on a CPU, beside llama.cpp.

    python -m benchmarks.generation HuggingFaceTB/SmolLM2-360M-Instruct

llama.cpp's programs must be on PATH. Each run is a fresh process at batch 1, and the arms take
turns. jaxcomp's runs the loop of `generate`, and is timed once it has compiled.
"""

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.gguf_files import float_file, step
from benchmarks.processes import JAXCOMP, measure

PROMPT, WARM, TIMED = 16, 33, 64
WIDEN = "import sys, jaxcomp.llm as m; m.save(sys.argv[2], *m.load(sys.argv[1]), dtype='float32')"


def tokens_a_second(model: str) -> float:
    import jax
    import numpy as np

    from jaxcomp.llm.io.reader import Checkpoint
    from jaxcomp.llm.models import generation

    generation.working_dtype = lambda _: np.dtype(np.float32)  # Even if this CPU has bfloat16.
    checkpoint, prompt = Checkpoint(model), np.arange(100, 100 + PROMPT)[None]
    made = generation.continuation(
        checkpoint.config, checkpoint.lazy_params(), prompt, WARM + TIMED, 0, jax.random.key(0)
    )
    times = [time.perf_counter() for _ in made]
    return TIMED / (times[-1] - times[WARM - 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, default=Path("generation"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(json.dumps({"avg_ts": tokens_a_second(args.model)}))
    (out := args.out).mkdir(parents=True, exist_ok=True)
    rounding = "--scheme", "w4a16", "--method", "rtn"
    step(out / "w4a16.log", *JAXCOMP, "quantize", args.model, "--out", out / "w4a16", *rounding)
    source = float_file(args.model, out)
    step(out / "float32.log", JAXCOMP[0], "-c", WIDEN, args.model, out / "float32")
    ours = sys.executable, "-m", "benchmarks.generation", "--child"
    models = {"float32": out / "float32", "as stored": args.model, "w4a16": out / "w4a16"}
    arms = {f"jaxcomp, {name}": (*ours, model) for name, model in models.items()}
    for kind in ("F32", "Q4_0"):
        step(out / f"{kind}.log", "llama-quantize", source, out / f"{kind}.gguf", kind)
        sizes = "-p", 0, "-n", TIMED, "-d", PROMPT + WARM, "-r", 1, "-t", os.cpu_count()
        arms[f"llama.cpp, {kind}"] = (
            "llama-bench",
            "-m",
            out / f"{kind}.gguf",
            *sizes,
            "-o",
            "jsonl",
        )
    runs = {name: [] for name in arms}
    for _ in range(args.rounds):
        for name, words in arms.items():
            _, peak = measure(words, log := out / "run.log")
            line = next(x for x in log.read_text().splitlines() if x.startswith("{"))
            runs[name].append((json.loads(line)["avg_ts"], peak))
    medians = {name: [*map(statistics.median, zip(*x, strict=True))] for name, x in runs.items()}
    base_speed, base_peak = medians["jaxcomp, float32"]
    print("| Runs in | Tokens a second | Peak memory, GB |\n|---|---|---|")
    for name, (speed, peak) in medians.items():
        cells = f"{speed:.1f} ({speed / base_speed:.2f}x)", f"{peak:.2f} ({peak / base_peak:.2f}x)"
        print("|", " | ".join((name, *cells)), "|")


if __name__ == "__main__":
    main()
