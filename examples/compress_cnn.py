"""Prunes and quantizes a ResNet-8 in one training run, saves it, and loads it again.

python examples/compress_cnn.py                 # scikit-learn's digits
python examples/compress_cnn.py --data DIR      # Fashion-MNIST's IDX or CIFAR-10's binary files
"""

import argparse
from pathlib import Path
from typing import Any

import image_data
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from matplotlib.figure import Figure
from resnet import ResNet
from rich.console import Console
from rich.progress import Progress

import jaxcomp

BATCH = 32


@jax.jit
def train_step(
    state: TrainState, stats: Any, x: jax.Array, y: jax.Array
) -> tuple[TrainState, Any, jax.Array]:
    """An ordinary Flax step, with nothing of jaxcomp in it."""

    def loss_fn(params: Any) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": stats}
        logits, updated = state.apply_fn(variables, x, train=True, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated

    (loss, updated), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), updated["batch_stats"], loss


def train(state: TrainState, stats: Any, data: image_data.Split, steps: int) -> dict[str, Any]:
    rng, per_epoch = np.random.default_rng(0), len(data.labels) // BATCH
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("compiling", total=steps)
        for step in range(steps):
            if step % per_epoch == 0:
                order = rng.permutation(len(data.labels))
            rows = order[step % per_epoch * BATCH :][:BATCH]
            state, stats, loss = train_step(state, stats, data.images[rows], data.labels[rows])
            if step % 20 == 0 or step == steps - 1:
                status = f"{jaxcomp.progress(state.opt_state)}, loss {loss:.2f}"
                bar.update(task, completed=step + 1, description=status)
    return {"params": state.params, "batch_stats": stats}


def accuracy(model: Any, variables: dict[str, Any], data: image_data.Split) -> float:
    predict, starts = jax.jit(model.apply), range(0, len(data.labels), 500)
    logits = np.concatenate([predict(variables, data.images[i : i + 500]) for i in starts])
    return float(np.mean(logits.argmax(-1) == data.labels))


def plot(summary: Any, path: Path) -> None:
    rows = summary.layers
    names = [row.name.removesuffix("/kernel") for row in rows]
    figure = Figure(figsize=(9, 4), layout="constrained")
    widths, bits = figure.subplots(1, 2, sharey=True)
    widths.barh(names, [row.original_width for row in rows], color="0.85", label="original")
    widths.bar_label(widths.barh(names, [row.width for row in rows], label="kept"), padding=2)
    series = {"weights": [row.weight_bits for row in rows]}
    if any(row.activation_bits < 32 for row in rows):
        series["inputs"] = [row.activation_bits for row in rows]
    for index, (label, values) in enumerate(series.items()):
        height = 0.8 / len(series)
        places = np.arange(len(rows)) - 0.4 + height * (index + 0.5)
        bits.bar_label(
            bits.barh(places, values, height, label=label, color=f"C{index + 1}"), padding=2
        )
    widths.set(xlabel="output channels", xmargin=0.1)
    bits.set(xlabel="bits", xmargin=0.1)
    widths.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, metavar="DIR", help="default: scikit-learn's digits")
    parser.add_argument("--epochs", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--macs", type=float, default=0.4, help="the share to keep (%(default)s)")
    parser.add_argument("--activations", action="store_true", help="quantize activations too")
    parser.add_argument("--out", type=Path, default=Path("out/cnn"), help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1.")
    try:
        train_data, test_data = image_data.load(args.data)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(train_data.labels) < BATCH:
        parser.error(f"{args.data} has fewer training images than one batch of {BATCH}.")

    x, steps = train_data.images[:256], args.epochs * (len(train_data.labels) // BATCH)
    variables = jax.jit(ResNet().init)(jax.random.key(0), x)
    rate = optax.warmup_cosine_decay_schedule(0.0, 4e-3, steps // 30, steps)

    # Before training: add quantizers, find what can be pruned, and wrap the optimizer.
    activations = jaxcomp.LearnedBits() if args.activations else None
    model, variables = jaxcomp.linen.fake_quantize(
        ResNet(), variables, x, activations=activations, kwargs={"train": True}
    )
    groups = jaxcomp.linen.find_groups(model, variables, x)
    try:
        tx = jaxcomp.geta(
            optax.adamw(rate, weight_decay=0.02),
            groups,
            steps=steps,
            macs=args.macs,
            multiple_of=8,
            bits=(2, 8),
            mean_bits=4,
        )
    except ValueError as error:
        parser.error(str(error))

    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx)
    variables = train(state, variables["batch_stats"], train_data, steps)

    # After training: cut out the zero channels, pack the weights, and keep the result.
    small, small_variables = jaxcomp.linen.pack(*jaxcomp.linen.shrink(model, variables, groups))
    jaxcomp.linen.save(args.out / "model", small, small_variables)
    reloaded = jaxcomp.linen.load(args.out / "model", ResNet())

    summary = jaxcomp.linen.summary(*reloaded, x[:1])
    plot(summary, args.out / "layers.png")
    size = sum(file.stat().st_size for file in (args.out / "model").rglob("*") if file.is_file())
    print(summary)
    print(f"\nTest accuracy as trained: {accuracy(model, variables, test_data):.2%}")
    print(f"Test accuracy reloaded:   {accuracy(*reloaded, test_data):.2%}")
    print(f"Saved {args.out / 'model'}: {size:,} bytes, from {summary.original_bytes:,} of floats")
    print(f"Drew {args.out / 'layers.png'}")


if __name__ == "__main__":
    main()
