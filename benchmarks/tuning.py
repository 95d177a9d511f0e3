"""`jaxcomp quantize --tune` against auto-round, on the same calibration text.

    python -m benchmarks.tuning valid.txt test.txt code.txt --bits 4      # needs the `peers` extra

Each arm is a fresh process at its own defaults, timed from start to exit. The first file
calibrates. Each other one is scored by transformers. A step of auto-round takes eight sequences,
so its time grows with `--length`, and ours does not.
"""

import argparse
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.processes import JAXCOMP, measure

MODEL, GROUP_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 64
CALIBRATION_TOKENS, SCORED_LENGTH = 16384, 512
ARMS = "auto-round", "gptq", "tune"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--windows", type=int, nargs="+", default=[32, 8], help="to score, by text")
    parser.add_argument("--length", type=int, default=128, help="of calibration sequences")
    parser.add_argument("--peer-float32", action="store_true", help="where bfloat16 is slow")
    parser.add_argument("--out", type=Path, default=Path("out/tuning"))
    args = parser.parse_args()

    # So that no arm's time includes a download.
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    shared = [model, "--calibration", args.calibration, "--group-size", GROUP_SIZE]
    shared += ["--samples", CALIBRATION_TOKENS // args.length, "--length", args.length]
    ours = [*JAXCOMP, "quantize", *shared, "--scheme", f"w{args.bits}a16", "--restart"]
    peer = [sys.executable, "-m", "benchmarks.auto_round", *shared, "--bits", args.bits]
    commands = {
        "auto-round": peer + ["--float32"] * args.peer_float32,
        "gptq": ours,
        "tune": [*ours, "--tune"],
    }
    (out := args.out / f"w{args.bits}").mkdir(parents=True, exist_ok=True)
    costs = {}
    for arm in args.arms:
        costs[arm] = measure([*commands[arm], "--out", out / arm], out / f"{arm}.log")
        print(arm, "{:.0f} s, {:.2f} GB".format(*costs[arm]), file=sys.stderr, flush=True)

    # A child's peak starts at its parent's size, so PyTorch is imported only now.
    from benchmarks.transformers_scores import Judge, load

    texts = zip(args.texts, args.windows, strict=False)
    judges = [Judge(model, *pair, SCORED_LENGTH) for pair in texts]
    print("| arm | seconds | peak GB |", " | ".join(f"{x.stem} KL" for x in args.texts), "|")
    print("|---" * (3 + len(judges)) + "|")
    for arm, (seconds, peak) in costs.items():
        loaded, share = load(out / arm), seconds / costs[args.arms[0]][0]
        kls = " | ".join(f"{judge.score(loaded)[1]:.4f}" for judge in judges)
        print(f"| {arm} | {seconds:.0f} ({share:.2f}x) | {peak:.2f} | {kls} |", flush=True)


if __name__ == "__main__":
    main()
