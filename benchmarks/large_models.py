"""Measures the plan, the cost of size, and resuming, on Llamas of random weights.

python -m benchmarks.large_models plan      # planned against measured memory
python -m benchmarks.large_models spill     # the same, with and without a tight limit
python -m benchmarks.large_models growth    # twice the blocks, and twice the tokens
python -m benchmarks.large_models kills     # twenty kills at random moments
python -m benchmarks.large_models runtime   # the runtime's own footprint
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.processes import JAXCOMP, measure

# Hidden size, MLP size, blocks, heads, key-value heads and vocabulary.
SIZES = [(256, 768, 2, 4, 4, 8192), (768, 2048, 2, 12, 4, 32000), (1536, 4096, 2, 12, 4, 16000)]
METHODS = {
    "RTN": ["--method", "rtn"],
    "SmoothQuant": ["--method", "rtn", "--scheme", "w8a8"],
    "GPTQ": [],
}


def job(out: Path, size: tuple[int, ...], samples: int, length: int) -> list:
    """Writes the model if need be, and returns the arguments that quantize it to `out`/result."""
    model = out / "-".join(map(str, size))
    if not (model / "text.txt").exists():
        words = [sys.executable, "-m", "benchmarks.llamas", model, *map(str, size)]
        subprocess.run(words, check=True)
    text = ["--calibration", model / "text.txt", "--samples", samples, "--length", length]
    return [str(word) for word in (model, "--out", out / "result", *text)]


def run(out: Path, arguments: list) -> tuple[float, float, float]:
    """Returns seconds, and the measured and planned peaks in GB."""
    printed = subprocess.check_output(
        [*JAXCOMP, "plan", *arguments, "--json"], stderr=subprocess.DEVNULL
    )
    seconds, peak = measure([*JAXCOMP, "quantize", *arguments, "--restart"], out / "log")
    return seconds, peak, json.loads(printed)["peak_host_bytes"] / 1e9


def plan(out: Path) -> None:
    print("| width | method | tokens | measured GB | planned GB | ratio |\n" + "|---" * 6 + "|")
    for size, method, samples in itertools.product(SIZES, METHODS, (4, 40)):
        _, peak, planned = run(out, job(out, size, samples, 256) + METHODS[method])
        cells = f"{peak:.3f} | {planned:.3f} | {planned / peak:.2f}"
        print(f"| {size[0]} | {method} | {samples * 256} | {cells} |", flush=True)


def runtime(out: Path) -> None:
    """A tiny model on one full batch, so that it compiles and starts all that a real one does."""
    for method, options in METHODS.items():
        arguments = job(out, (128, 384, 2, 2, 1, 1024), 4, 256) + options
        peaks = [run(out, arguments)[1] for _ in range(4)]
        print(f"{method}: {min(peaks):.3f} to {max(peaks):.3f} GB", flush=True)


def spill(out: Path) -> None:
    for limit in ("8GB", "750MB"):
        arguments = [*job(out, SIZES[1], 120, 256), "--memory-limit", limit]
        seconds, peak, planned = run(out, arguments)
        print(f"limit {limit}: {seconds:.0f} s, {peak:.3f} GB, planned {planned:.3f}", flush=True)


def growth(out: Path) -> None:
    for blocks, samples in ((8, 32), (16, 32), (8, 64)):
        arguments = job(out, (512, 1408, blocks, 8, 8, 4096), samples, 256)
        seconds, peak, planned = run(out, arguments)
        cost = f"{seconds:.0f} s, {peak:.3f} GB, planned {planned:.3f}"
        print(f"{blocks} blocks, {samples * 256} tokens: {cost}", flush=True)


def kills(out: Path) -> None:
    """Kills one job twenty times. Half the kills wait for the moment that a shard appears."""
    arguments, rng = job(out, (128, 384, 120, 2, 2, 512), 16, 128), random.Random(0)
    result, partial = out / "result", out / ".result.partial"
    # With a compile cache, restarts are quick and the kills fall in the work itself.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(out / "cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [*JAXCOMP, "quantize", *arguments]
    subprocess.run([*command, "--restart"], check=True, capture_output=True)
    expected = {path.name: path.read_bytes() for path in result.glob("*.safetensors")}
    shutil.rmtree(result)

    def begun() -> int:
        """The blocks whose shards have been started. The first shard holds the embedding."""
        return max(len([*partial.glob("model/model-*")]) - 1, 0)

    lost, before = [], 0
    for kill in range(20):
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        while begun() <= before + 1 and process.poll() is None:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.1))
        shards = begun()
        while kill % 2 and begun() == shards and process.poll() is None:
            time.sleep(0.0005)
        process.kill()
        resumed = re.search(r"Going on after block (\d+)", process.communicate()[1])
        if process.returncode != -9:
            sys.exit("The job ended before its kill.")
        lost += [before - int(resumed[1] if resumed else 0)] if kill else []
        before = begun()
    last = subprocess.run(command, check=True, capture_output=True, text=True)
    lost.append(before - int(re.findall(r"Going on after block (\d+)", last.stderr)[0]))
    same = expected == {path.name: path.read_bytes() for path in result.glob("*.safetensors")}
    in_writes = sum(map(bool, lost))
    print(f"{in_writes} of 20 kills fell in a write. The most finished blocks lost: {max(lost)}.")
    print(f"The weights are {'byte-identical' if same else 'DIFFERENT'}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = {part.__name__: part for part in (plan, spill, growth, kills, runtime)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("out/large-models"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    parts[args.part](args.out)


if __name__ == "__main__":
    main()
