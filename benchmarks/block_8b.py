"""Times the quantization of one block of Llama 3 8B, with random weights, on the default devices.

    python -m benchmarks.block_8b           # 512 sequences of 2048 tokens
    python -m benchmarks.block_8b --peer    # and llm-compressor, which needs the `peers` extra

The model has two such blocks and a small vocabulary. The first block's time includes compiling, so
the second's is the one that a whole model repeats. Only the peer's time includes its imports.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from benchmarks import llamas
from benchmarks.processes import measure
from jaxcomp.llm.data.calibration import HELD_OUT
from jaxcomp.llm.job import run
from jaxcomp.llm.options import JobOptions

BLOCKS = 2


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--peer-dtype", choices=["auto", "float32"], default="auto")
    parser.add_argument("--out", type=Path, default=Path("out/block-8b"))
    args = parser.parse_args()

    config = llamas.LLAMA_8B | {"num_hidden_layers": BLOCKS, "vocab_size": 4096}
    config |= {"max_position_embeddings": 8192}
    model = llamas.write(args.out / "model", config, (args.samples + HELD_OUT) * args.length)
    text = {"calibration": model / "text.txt", "samples": args.samples, "length": args.length}
    if args.peer:  # It goes first, as JAX keeps the device's memory until this process ends.
        given = text | {"out": args.out / "peer", "scheme": "w4a16", "group-size": 128}
        flags = [f"--{name}={value}" for name, value in given.items()]
        words = [sys.executable, "-m", "benchmarks.llm_compressor", model, *flags]
        peer, _ = measure([*words, "--dtype", args.peer_dtype], args.out / "peer.log")

    marks = []

    def timed(description: str, steps: int) -> Iterator[int]:
        for step in range(steps):
            marks.append(time.perf_counter())
            yield step
        marks.append(time.perf_counter())

    start = time.perf_counter()
    options = JobOptions(**text, fast=args.fast, restart=True)
    run.quantize(model, args.out / "result", options, timed)
    whole = time.perf_counter() - start
    first, second = (after - before for before, after in itertools.pairwise(marks))
    devices = jax.devices()
    print(f"{len(devices)} x {devices[0].device_kind}, {args.samples} x {args.length} tokens")
    print(f"A block takes {second:.1f} s. The first, with compiling, takes {first:.1f} s.")
    print(f"At that rate, 32 blocks take {(first + 31 * second) / 60:.1f} minutes.")
    if args.peer:
        print(f"This job takes {whole:.0f} s, {whole / peer:.2f} of llm-compressor's {peer:.0f} s.")


if __name__ == "__main__":
    main()
