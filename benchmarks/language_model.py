"""Quantizes a language model with jaxcomp and with llm-compressor, and compares them.

    python -m benchmarks.language_model valid.txt test.txt code.txt     # needs the `peers` extra

Each arm is a fresh process with no compile cache, timed from start to exit. The first file
calibrates. Each other one is scored by transformers.
"""

import argparse
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.processes import measure

LENGTH = 512
PEER, OURS = ["benchmarks.llm_compressor"], ["jaxcomp", "quantize", "--restart"]
ARMS = {
    "peer": PEER,
    "peer-imatrix": [*PEER, "--observer", "imatrix_mse"],
    "peer-nvfp4-imatrix": [*PEER, "--observer", "nvfp4_expanded_imatrix"],
    "peer-four-over-six": [*PEER, "--observer", "fouroversix"],
    "default": OURS,
    "fast": [*OURS, "--fast"],
    "self-calibrated": OURS,
    "layer-parallel": [*OURS, "--layer-parallel", "--devices", "2"],
}
USUAL = [arm for arm in ARMS if arm not in ("peer-nvfp4-imatrix", "peer-four-over-six")]


def command(arm: str, args: argparse.Namespace) -> list[str]:
    words = [sys.executable, "-m", *ARMS[arm], args.model, "--out", args.out / arm]
    words += ["--scheme", args.scheme, "--samples", args.samples, "--length", LENGTH]
    if arm != "self-calibrated":
        words += ["--calibration", args.calibration]
    if arm.startswith("peer"):
        words += ["--dtype", args.peer_dtype, "--group-size", args.group_size]
    return [str(word) for word in words]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=USUAL)
    parser.add_argument("--samples", type=int, default=32, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, nargs="+", default=[32], help="to score, by text")
    parser.add_argument("--group-size", type=int, default=64, help="the peer's: give it jaxcomp's")
    parser.add_argument("--peer-dtype", choices=["auto", "float32"], default="auto")
    parser.add_argument("--out", type=Path, default=Path("out/language-model"))
    args = parser.parse_args()

    # So that no arm's time includes a download.
    args.model = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    args.out.mkdir(parents=True, exist_ok=True)
    costs = {}
    for arm in args.arms:
        costs[arm] = measure(command(arm, args), args.out / f"{arm}.log")
        print(arm, "{:.1f} s, {:.2f} GB".format(*costs[arm]), file=sys.stderr, flush=True)

    # A child's peak starts at its parent's size, so PyTorch is imported only now.
    from benchmarks.transformers_scores import Judge, load

    counts = args.windows + args.windows[-1:] * len(args.texts)
    judges = [Judge(args.model, *pair, LENGTH) for pair in zip(args.texts, counts, strict=False)]
    headings = [f"{text.stem} {score}" for text in args.texts for score in ("perplexity", "KL")]
    print("| arm | seconds | peak GB |", " | ".join(headings), "|")
    print("|---" * (3 + len(headings)) + "|")
    for arm in ("float", *args.arms):
        cells, model = ["", ""], None
        if arm in costs:
            (seconds, peak), base = costs[arm], costs[args.arms[0]][0]
            cells = [f"{seconds:.0f} ({seconds / base:.2f}x)", f"{peak:.2f}"]
            model = load(args.out / arm)
        cells += ["{:.2f} | {:.4f}".format(*judge.score(model)) for judge in judges]
        print("|", " | ".join([arm, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
