"""Times llama.cpp on each GGUF type, for the `TIMES` that a target size weighs against KL.

    python -m benchmarks.gguf_types

llama.cpp's programs must be on PATH. Each file has the model's first blocks in one type.
"""

import argparse
import math
import subprocess
from pathlib import Path

from benchmarks import gguf_files
from jaxcomp.llm.io.reader import Checkpoint

TYPES = "Q4_K", "Q2_K", "Q3_K", "IQ4_XS", "Q5_K", "Q6_K", "Q8_0", "Q4_0", "IQ4_NL", "Q5_0"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3, help="of llama-bench")
    parser.add_argument("--out", type=Path, default=Path("out/gguf-types"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    source = gguf_files.float_file(args.model, args.out)
    pruned = ",".join(map(str, range(args.blocks, Checkpoint(args.model).config.depth)))
    options = "--pure", "--token-embedding-type", "q4_0", "--prune-layers", pruned
    models = {kind: args.out / f"{kind}.gguf" for kind in TYPES}
    for kind, file in models.items():
        words = ["llama-quantize", *options, source, file, kind]
        subprocess.run(words, capture_output=True, check=True)
    rates = gguf_files.speeds(models, args.rounds)
    print("| type | reads | writes | time against q4_k |\n|---|---|---|---|")
    for kind, (reads, writes) in rates.items():
        time = math.sqrt(math.prod(rates["Q4_K"]) / (reads * writes))
        print(f"| `{kind.lower()}` | {reads:.0f} | {writes:.0f} | {time:.1f} |")


if __name__ == "__main__":
    main()
