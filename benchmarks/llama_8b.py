"""Times `jaxcomp quantize` on Llama 3 8B's shape, with random weights, on the default devices.

    python -m benchmarks.llama_8b                    # the whole model, on 512 x 2048 tokens
    python -m benchmarks.llama_8b --blocks 8 --peer  # and llm-compressor, of the `peers` extra

Each time is that of a whole process, with its imports and its compiling.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.processes import JAXCOMP, measure

HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = 4096, 14336, 32, 8, 128256


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out/llama-8b"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    model, tokens = args.out / "model", (args.samples + 32) * args.length  # Some are held out.
    sizes = HIDDEN, MLP, args.blocks, HEADS, KV_HEADS, VOCABULARY, tokens
    measure([sys.executable, "-m", "benchmarks.llamas", model, *sizes], args.out / "model.log")

    job = [model, "--scheme", "w4a16", "--group-size", 128, "--calibration", model / "text.txt"]
    job += ["--samples", args.samples, "--length", args.length]
    arms = {"jaxcomp": [*JAXCOMP, "quantize", "--restart"]}
    if args.peer:
        arms["llm-compressor"] = [sys.executable, "-m", "benchmarks.llm_compressor", "--dtype=auto"]
    print("| Tool | Seconds | Peak GB on the host |\n|---|---|---|")
    for name, words in arms.items():
        seconds, peak = measure([*words, *job, "--out", args.out / name], args.out / f"{name}.log")
        print(f"| {name} | {seconds:.0f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
