"""What compressed gradients cost in training, on the two examples.

python -m benchmarks.compressed_training variance TEXT      # of each kind of levels
python -m benchmarks.compressed_training transformer TEXT   # 4 bits against floats
python -m benchmarks.compressed_training wgan DIR           # 5 bits against floats
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.scripts import EXAMPLES, example

SEEDS = 3


def run(script: str, out: Path, bits: int, seed: int, *words: object) -> str:
    options = *words, "--out", out, "--bits", bits, "--seed", seed, "--save-every", 10**6
    return subprocess.check_output(
        [sys.executable, EXAMPLES / script, *map(str, options)], text=True
    )


def variance(text: Path, out: Path) -> None:
    """The squared error of each way to round the gradients of steps 201 to 300 of a float run."""
    import jax
    import optax

    import jaxcomp

    transformer, rng = example("transformer"), np.random.default_rng(0)
    rows, params, adam = (
        transformer.read_rows(text)[0],
        transformer.initial_params(0),
        optax.adam(2e-3),
    )

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> Any:
        grads = jax.grad(transformer.loss_of)(params, batch)
        updates, state = adam.update(grads, state)
        return optax.apply_updates(params, updates), state, grads

    state, gradients = adam.init(params), []
    for _ in range(300):
        params, state, grads = step(
            params, state, rows[rng.integers(len(rows), size=transformer.BATCH)]
        )
        gradients = [*gradients[-109:], grads]
    arms = {kind: {"levels": kind} for kind in ("uniform", "exponential", "fitted")}
    arms["chosen bits"] = {"bits": jaxcomp.choose_bits(gradients[:10], 5)}
    mesh, sizes = jax.make_mesh((1,), ("d",)), [leaf.size for leaf in jax.tree.leaves(params)]
    for name, options in arms.items():
        tx = jaxcomp.compressed_mean("d", **{"bits": 5} | options)

        def error(grads: Any, state: Any, tx: Any = tx) -> Any:
            means, state = tx.update(jax.lax.pcast(grads, "d", to="varying"), state)
            return optax.tree.norm(optax.tree.sub(means, grads)) / optax.tree.norm(grads), state

        mapped = jax.jit(jax.shard_map(error, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
        state, errors = tx.init(params), []
        for grads in gradients:
            relative, state = mapped(grads, state)
            errors.append(float(relative) ** 2)
        widths = np.broadcast_to(jax.tree.leaves(options.get("bits", 5)), len(sizes))
        bits = np.average(widths, weights=np.where(np.array(sizes) >= 1024, sizes, 0))
        print(
            f"{name}: {np.mean(errors[10:]):.5f} of the squared norm, at {bits:.2f} bits",
            flush=True,
        )


def transformer(text: Path, out: Path) -> None:
    for seed, bits in itertools.product(range(SEEDS), (32, 4)):
        lines = run(
            "transformer.py", out / f"{bits}-{seed}", bits, seed, "--text", text
        ).splitlines()
        print(f"seed {seed}, {bits} bits:", *lines[-2:], flush=True)


def wgan(data: Path, out: Path) -> None:
    """Fréchet distances from the test images, in the last hidden layer of a classifier."""
    import scipy.linalg
    from sklearn.neural_network import MLPClassifier

    train, test = example("image_data").load(data)
    known, real = (example("wgan").pixels_of(split.images) for split in (train, test))
    classifier = MLPClassifier((256, 64), max_iter=5, random_state=0).fit(known, train.labels)

    def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for weight, bias in zip(classifier.coefs_[:2], classifier.intercepts_[:2], strict=True):
            x = np.maximum(x @ weight + bias, 0)
        return x.mean(0), np.cov(x.T)

    def distance(samples: np.ndarray) -> float:
        (m, a), (n, b) = moments(samples), moments(real)
        roots = np.sqrt(scipy.linalg.eigvals(a @ b).real.clip(0))
        return np.square(m - n).sum() + np.trace(a + b) - 2 * roots.sum()

    print(f"Accuracy {classifier.score(real, test.labels):.1%}.")
    print(f"Training images: {distance(known[:10_000]):.2f}", flush=True)
    for seed, bits in itertools.product(range(SEEDS), (32, 5)):
        start = time.perf_counter()
        run("wgan.py", folder := out / f"{bits}-{seed}", bits, seed, "--data", data)
        seconds, score = time.perf_counter() - start, distance(np.load(folder / "samples.npy"))
        print(f"seed {seed}, {bits} bits: {score:.2f} after {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = {part.__name__: part for part in (variance, transformer, wgan)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        parts[args.part](args.data, Path(out))


if __name__ == "__main__":
    main()
