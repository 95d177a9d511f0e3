"""Compares jaxcomp's GGUF files with those of llama-quantize, which gets an importance matrix.

    python -m benchmarks.gguf_files valid.txt test.txt code.txt --types Q4_0

llama.cpp's programs must be on PATH. The first file calibrates both sides, and llama-perplexity
scores each other one. jaxcomp gets the size of the peer's file or, for a type of that name, the
scheme. Each step keeps its result in --out, and is skipped if that is there.
"""

import argparse
import json
import re
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.processes import JAXCOMP, measure
from jaxcomp.numerics import schemes

LENGTH = 512
WINDOW = "--ctx-size", LENGTH, "--batch-size", LENGTH
SAVE = "import sys, jaxcomp.llm as m; m.save(sys.argv[2], *m.load(sys.argv[1]), format='gguf')"


def step(log: Path, *words: object) -> str:
    """Returns what a command printed, now or before."""
    if not log.exists():
        seconds, _ = measure(words, running := log.with_suffix(".running"))
        print(f"{log.stem}: {seconds:.0f} s", flush=True)
        running.rename(log)
    return log.read_text(errors="replace")


def float_file(model: str, out: Path) -> Path:
    step(out / "float.log", JAXCOMP[0], "-c", SAVE, model, out / "float")
    return out / "float" / "model.gguf"


def files(
    args: argparse.Namespace, source: Path, arms: Sequence[str]
) -> Iterator[tuple[str, Path]]:
    """Yields the peer's file of each type, and then jaxcomp's."""
    out, matrix = args.out, args.out / "imatrix.gguf"
    text = "--file", args.calibration, "--chunks", args.samples, *WINDOW, "--no-ppl"
    step(out / "imatrix.log", "llama-imatrix", "-m", source, "-o", matrix, *text)
    for kind in args.types:
        peer = out / f"peer-{kind}.gguf"
        step(out / f"peer-{kind}.log", "llama-quantize", "--imatrix", matrix, source, peer, kind)
        yield f"peer-{kind}", peer
        targets = {"size": f"{peer.stat().st_size}B"}
        targets |= {"scheme": kind} if kind.lower() in schemes.TABLE else {}
        for option in (each for each in arms if each in targets):
            name = f"{option}-{kind}"
            words = "quantize", args.model, "--out", out / name, "--format", "gguf"
            words += "--calibration", args.calibration, "--samples", args.samples
            step(out / f"{name}.log", *JAXCOMP, *words, f"--{option}", targets[option])
            yield name, out / name / "model.gguf"


def kl(name: str, file: Path, source: Path, text: Path, windows: int, out: Path) -> list[float]:
    """Its mean and standard error, over the second half of each window."""
    words = "llama-perplexity", *WINDOW, "--kl-divergence-base", out / f"{text.stem}.logits"
    step(out / f"float-{text.stem}.log", *words, "-m", source, "-f", text, "--chunks", windows)
    printed = step(out / f"{name}-{text.stem}.log", *words, "-m", file, "--kl-divergence")
    return [float(x) for x in re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", printed)[0]]


def speeds(models: dict[str, Path], rounds: int) -> dict[str, list[float]]:
    """Median tokens a second, in reading a prompt and in writing. The files take turns."""
    found: dict[str, list[list[float]]] = {name: [] for name in models}
    for name, file in [*models.items()] * rounds:
        words = ["llama-bench", "-m", file, "-p", "128", "-n", "32", "-r", "1", "-o", "json"]
        tests = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
        found[name].append([test["avg_ts"] for test in tests])
    return {name: [*map(statistics.median, zip(*x, strict=True))] for name, x in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="*")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=["Q4_0"], help="llama-quantize's")
    parser.add_argument("--arms", nargs="*", choices=["scheme", "size"], default=["scheme", "size"])
    parser.add_argument("--samples", type=int, default=16, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, nargs="+", default=[16, 8], help="to score, by text")
    parser.add_argument("--rounds", type=int, default=5, help="of llama-bench")
    parser.add_argument("--out", type=Path, default=Path("out/gguf"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    source = float_file(args.model, args.out)
    models, texts = (
        dict(files(args, source, args.arms)),
        [*zip(args.texts, args.windows, strict=False)],
    )
    scores = {n: [kl(n, x, source, *text, args.out) for text in texts] for n, x in models.items()}
    rates = speeds(models, args.rounds)
    headings = ["file", "bytes", *(f"{text.stem} KL" for text, _ in texts), "reads", "writes"]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for name, file in models.items():
        cells = [f"{mean:.4f} ± {error:.4f}" for mean, error in scores[name]]
        cells += [f"{rate:.1f}" for rate in rates[name]]
        print("|", " | ".join([name, f"{file.stat().st_size:,}", *cells]), "|")


if __name__ == "__main__":
    main()
