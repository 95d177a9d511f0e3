"""Coresets against random subsets and all the data, for the 2-bit conv net of the example.

python -m benchmarks.coresets DIR clean                 # distillation
python -m benchmarks.coresets DIR noisy                 # a label loss, with 10% of labels redrawn
python -m benchmarks.coresets DIR clean --validation    # for tuning: other seeds, no test image
"""

import argparse
import collections
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcomp
from benchmarks.scripts import example
from jaxcomp import coreset

EXAMPLES, EPOCHS, SEEDS, EARLY = 20_000, 20, 3, 5
METHODS = "sampled", "acs", "redrawn"
qat, image_data = example("coreset_qat"), example("image_data")
Row = tuple[str, dict[str, float]]


class Trial:
    """One seed's float model, and the runs that start from it."""

    def __init__(self, data: Any, held_out: Any, seed: int, distil: bool) -> None:
        self.data, self.held_out, self.seed = data, held_out, seed
        self.floats = qat.train_float(data, seed)
        self.apply, self.params = qat.quantize(self.floats, data)
        start = time.perf_counter()
        self.logits = jaxcomp.Teacher(self.apply, self.params).predict(data.images)
        self.teaching = time.perf_counter() - start
        self.targets = self.logits if distil else data.labels

    def run(self, **options: Any) -> list[tuple[Any, np.ndarray, float]]:
        options = {"teacher": self.logits, "epochs": EPOCHS, "seed": self.seed} | options
        subset = coreset.Coreset(self.apply, *self.data, **options)
        return [*qat.train(self.apply, self.params, self.data.images, self.targets, subset, EPOCHS)]

    def figures(self, run: list[Any], before: float) -> dict[str, float]:
        accuracy = qat.accuracy(self.apply, run[-1][0], self.held_out)
        return {"accuracy": 100 * accuracy, "seconds": before + run[-1][2]}

    def float_row(self) -> Row:
        return "float", {
            "accuracy": 100 * qat.accuracy(qat.ConvNet().apply, self.floats, self.held_out)
        }


def fixed_scores(trial: Trial, whole: list[Any]) -> Iterator[tuple[str, Any, float]]:
    """Yields each baseline's scores and their cost. Two need some epochs on all the data."""
    (images, labels), early = trial.data, whole[:EARLY]
    forward = jax.jit(trial.apply)
    features = jax.jit(functools.partial(qat.ConvNet().apply, features=True))

    def over_data(function: Any, params: Any) -> np.ndarray:
        return np.concatenate([function(params, part) for part in np.split(images, 80)])

    def el2n() -> Any:
        return coreset.error_vector_scores(over_data(forward, early[-1][0]), labels)

    def forgetting() -> Any:
        right = [over_data(forward, params).argmax(1) == labels for params, _, _ in early]
        ties = np.random.default_rng(trial.seed).uniform(0, 0.5, len(labels))
        return coreset.forgetting_scores(right) + ties

    def moderate() -> Any:
        return coreset.moderate_scores(over_data(features, trial.floats), labels)

    for score, trained in ((el2n, early[-1][2]), (forgetting, early[-1][2]), (moderate, 0)):
        start = time.perf_counter()
        yield score.__name__, np.asarray(score()), trained + time.perf_counter() - start


def clean(data: Any, held_out: Any, seed: int) -> Iterator[Row]:
    trial = Trial(data, held_out, seed, distil=True)
    whole = trial.run(fraction=1, method="random")
    yield trial.float_row()
    yield "all data", trial.figures(whole, trial.teaching)
    baselines = [*fixed_scores(trial, whole)]
    for fraction in (0.3, 0.1):
        for method in (*METHODS, "random"):
            run = trial.run(fraction=fraction, method=method)
            yield f"{method}, {fraction:.0%}", trial.figures(run, trial.teaching)
        for name, scores, cost in baselines:
            rest = np.delete(np.arange(EXAMPLES), coreset.select(scores, data.labels, fraction))
            run = trial.run(fraction=fraction, method="random", exclude=rest)
            yield f"{name}, {fraction:.0%}", trial.figures(run, trial.teaching + cost)


def noisy(data: Any, held_out: Any, seed: int) -> Iterator[Row]:
    """The float model, which is also the teacher, learns from the same wrong labels."""
    rng, labels = np.random.default_rng(seed), data.labels.copy()
    redrawn = rng.choice(EXAMPLES, EXAMPLES // 10, replace=False)
    labels[redrawn] = rng.integers(image_data.CLASSES, size=len(redrawn))
    wrong = labels != data.labels
    trial = Trial(data._replace(labels=labels), held_out, seed, distil=False)

    def row(name: str, **options: Any) -> Row:
        run = trial.run(**{"fraction": 0.3} | options)
        share = np.mean([wrong[indices].mean() for _, indices, _ in run])
        return name, {"accuracy": trial.figures(run, 0)["accuracy"], "wrong labels": 100 * share}

    yield trial.float_row()
    yield row("all data", fraction=1, method="random")
    yield from (row(method, method=method) for method in METHODS)
    for threshold in (1, 3):
        suspects = coreset.find_suspects(trial.logits, *trial.data, threshold=threshold).indices
        found, name = 100 * wrong[suspects].sum(), f"threshold {threshold}"
        yield name, {"recall": found / wrong.sum(), "precision": found / len(suspects)}
        yield from (row(f"{each}, {name}", method=each, exclude=suspects) for each in METHODS)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("labels", choices=("clean", "noisy"))
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    train, held_out = image_data.load(args.data)
    if args.validation:
        held_out = image_data.Split(*(part[-EXAMPLES:] for part in train))
    data = image_data.Split(*(part[:EXAMPLES] for part in train))
    table: Any = collections.defaultdict(lambda: collections.defaultdict(list))
    for seed in range(10 * args.validation, 10 * args.validation + SEEDS):
        rows = dict({"clean": clean, "noisy": noisy}[args.labels](data, held_out, seed))
        for name, figures in rows.items():
            if "seconds" in figures:
                figures["share of the time"] = figures["seconds"] / rows["all data"]["seconds"]
            print(
                f"seed {seed}, {name}:", *(f"{k} {v:.2f}" for k, v in figures.items()), flush=True
            )
            for key, value in figures.items():
                table[name][key].append(value)
    print("Means and standard deviations:")
    for name, columns in table.items():
        cells = (f"{key} {np.mean(v):.2f} ± {np.std(v, ddof=1):.2f}" for key, v in columns.items())
        print(name, *cells, sep="; ")


if __name__ == "__main__":
    main()
