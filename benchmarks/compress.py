"""`jaxcomp compress` against pruning by magnitude, and against GPTQ alone in a file as large.

    python -m benchmarks.compress valid.txt test.txt code.txt      # needs the `parity` extra

Each arm is a fresh process, and is skipped if its folder exists. The first file is trained on. Each
other one is scored by transformers, which also times the pruned model beside the unpruned one.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

from benchmarks.processes import JAXCOMP, measure

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 512


def by_magnitude(words: list[str]) -> None:
    """Runs the command, but prunes at once, by magnitude, and takes all its steps before GPTQ."""
    import jax
    import optax

    from jaxcomp import cli
    from jaxcomp.llm import compression
    from jaxcomp.llm.training import loop, optimizers

    pruning, train, found = optimizers.pruning, loop.Loop.train, []

    def plain(groups, steps, rate):  # With its gate and up rows zero, a channel gets no gradient.
        found.append(groups)
        return optax.with_extra_args_support(pruning(None, steps, rate))

    def pruned_first(self, first, start):
        if found:
            groups = found.pop()
            first.append(jax.jit(lambda p: optimizers.by_magnitude(groups, p))(first.pop()))
        return train(self, first, start)

    with (
        mock.patch.object(compression, "_FINISHING", 0),
        mock.patch.object(optimizers, "pruning", plain),
        mock.patch.object(optimizers, "probing_steps", lambda _: 0),
        mock.patch.object(loop.Loop, "train", pruned_first),
    ):
        sys.exit(cli.main(words))


def speeds(folders: list[Path]) -> dict[str, list[float]]:
    """The median seconds of reading a prompt and of writing 32 tokens, taken in turns."""
    import torch

    from benchmarks.transformers_scores import load

    models, prompt = [*map(load, folders)], torch.arange(LENGTH)[None]
    tasks = {
        "prompt": lambda model: model(prompt, logits_to_keep=1),
        "generation": lambda model: model.generate(
            prompt[:, :16], min_new_tokens=32, max_new_tokens=32, do_sample=False
        ),
    }

    @torch.no_grad()
    def seconds(task, model) -> float:
        start = time.perf_counter()
        task(model)
        return time.perf_counter() - start

    rounds = {
        n: [[seconds(x, model) for model in models] for _ in range(8)] for n, x in tasks.items()
    }
    return {n: [*map(statistics.median, zip(*x[1:], strict=True))] for n, x in rounds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, nargs="+", default=[32, 8], help="by text")
    parser.add_argument("--keep", default="0.75")
    parser.add_argument("--steps", default="300")
    parser.add_argument("--out", type=Path, default=Path("out/compress"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    def report(arm: str) -> dict:
        return json.loads((args.out / arm / "jaxcomp-report.json").read_text())

    def run(arm: str, *words: object) -> None:
        if not (args.out / arm).exists():
            cost = measure([*words, "--out", args.out / arm], args.out / f"{arm}.log")
            print(arm, "{:.0f} s, {:.2f} GB".format(*cost), file=sys.stderr, flush=True)

    training = ["compress", MODEL, "--data", args.data, "--keep", args.keep, "--steps", args.steps]
    quantizing = [*JAXCOMP, "quantize", MODEL, "--calibration", args.data]
    run("compress", *JAXCOMP, *training)
    run("magnitude", sys.executable, "-m", "benchmarks.compress", "by-magnitude", *training)
    size = sum(path.stat().st_size for path in (args.out / "compress").glob("*.safetensors"))
    run("gptq-same-size", *quantizing, "--size", f"{size}B")
    run("gptq-unpruned", *quantizing)

    # A child's peak starts at its parent's size, so PyTorch is imported only now.
    from benchmarks.transformers_scores import Judge, load

    judges = [Judge(MODEL, *pair, LENGTH) for pair in zip(args.texts, args.windows, strict=False)]
    print("| arm | MB | seconds |", " | ".join(f"{text.stem} KL" for text in args.texts), "|")
    print("|---" * (3 + len(judges)) + "|")
    for arm in ("compress", "magnitude", "gptq-same-size", "gptq-unpruned"):
        model, own = load(args.out / arm), report(arm)
        kls = " | ".join(f"{judge.score(model)[1]:.4f}" for judge in judges)
        print(f"| {arm} | {own['bytes'] / 1e6:.1f} | {own['seconds']:.0f} | {kls} |", flush=True)
    for task, (whole, pruned) in speeds(
        [args.out / "gptq-unpruned", args.out / "compress"]
    ).items():
        print(f"In transformers, {task} is {whole / pruned:.2f} times as fast when pruned.")


if __name__ == "__main__":
    by_magnitude(sys.argv[2:]) if sys.argv[1:2] == ["by-magnitude"] else main()
