"""Plots KL against bytes, for jaxcomp's target sizes, its uniform w4a16, and the peers.

    python -m benchmarks.sizes valid.txt test.txt code.txt --plot docs/sizes.svg

It needs the `peers` extra, and llama.cpp's programs on PATH. The first file calibrates every
point, and `jaxcomp.llm.evaluate` scores each other one. Steps are kept as in `gguf_files`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from matplotlib import pyplot, ticker

import jaxcomp
from benchmarks import gguf_files
from benchmarks.gguf_files import LENGTH, step
from benchmarks.processes import JAXCOMP

STYLES = {
    "jaxcomp --format gguf --size": "o-C0",
    "llama-quantize with an importance matrix": "o--C1",
    "jaxcomp --size": "sC0",
    "jaxcomp w4a16": "sC2",
    "llm-compressor w4a16, imatrix_mse": "sC3",
}
GGUF, LLAMA_QUANTIZE, SIZED, UNIFORM, LLM_COMPRESSOR = STYLES


def size(model: Path) -> int:
    files = [model] if model.is_file() else [*model.glob("*.safetensors"), *model.glob("*.gguf")]
    return sum(file.stat().st_size for file in files)


def points(args: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    def made(name: str, program: list[str], *options: object) -> Path:
        text = "--calibration", args.calibration, "--samples", args.samples, "--length", LENGTH
        out = args.out / name
        step(args.out / f"{name}.log", *program, args.model, "--out", out, *text, *options)
        return out

    ours, peer = [*JAXCOMP, "quantize"], [sys.executable, "-m", "benchmarks.llm_compressor"]
    yield UNIFORM, (uniform := made("w4a16", ours))
    yield SIZED, made("size-w4a16", ours, "--size", f"{size(uniform)}B")
    recipe = "--scheme", "w4a16", "--group-size", 64, "--observer", "imatrix_mse"
    yield LLM_COMPRESSOR, made("peer-w4a16", peer, *recipe, "--dtype", "auto")
    source = gguf_files.float_file(args.model, args.out)
    yield from ((LLAMA_QUANTIZE, file) for _, file in gguf_files.files(args, source, arms=()))
    for each in args.sizes:
        yield GGUF, made(f"size-{each}", ours, "--format", "gguf", "--size", each)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--types", nargs="+", default=["Q2_K", "Q4_0", "Q4_K_M", "Q5_K_M"])
    parser.add_argument("--sizes", nargs="+", default=["80MB", "91.8MB", "105MB"])
    parser.add_argument("--samples", type=int, default=16, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, nargs="+", default=[8, 4], help="to score, by text")
    parser.add_argument("--plot", type=Path, default=Path("out/sizes.svg"))
    parser.add_argument("--out", type=Path, default=Path("out/gguf"))
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    series, models = zip(*points(args), strict=True)
    figure, axes = pyplot.subplots(
        1, len(args.texts), figsize=(9, 4), sharey=True, squeeze=False, layout="constrained"
    )
    for text, windows, plot in zip(args.texts, args.windows, axes[0], strict=False):
        scores = jaxcomp.llm.evaluate(models, text, reference=args.model, windows=windows).scores
        rows = [*zip(series, models, scores, strict=True)]
        for _, model, score in rows:
            print(f"| {text.stem} | {model.name} | {size(model):,} | {score.kl:.4f} |", flush=True)
        for label, style in STYLES.items():
            own = sorted((size(model) / 1e6, x.kl) for name, model, x in rows if name == label)
            plot.semilogy(*zip(*own, strict=True), style, label=label)
        plot.set(title=text.name, xlabel="MB")
        plot.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        plot.grid(alpha=0.3, which="both")
    axes[0, 0].set_ylabel("KL from the float model")
    figure.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sizes"}):
        figure.savefig(args.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
