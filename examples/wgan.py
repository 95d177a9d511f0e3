"""Trains a Wasserstein GAN with optimistic Adam, on processes that exchange 5-bit gradients.

python examples/wgan.py --data DIR      # Fashion-MNIST's IDX files
python examples/wgan.py                 # scikit-learn's digits

It draws samples.png. After an interruption, the same command goes on from the last checkpoint.
"""

import argparse
import functools
import io
from pathlib import Path
from typing import Any

import data_parallel
import flax.linen as nn
import image_data
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import image

import jaxcomp

NOISE, WIDTH, BATCH, PENALTY = 32, 256, 32, 10
CRITIC = nn.Sequential(
    [nn.Dense(WIDTH), nn.leaky_relu, nn.Dense(WIDTH), nn.leaky_relu, nn.Dense(1)]
)


def generator(pixels: int) -> nn.Module:
    return nn.Sequential(
        [nn.Dense(WIDTH), nn.relu, nn.Dense(WIDTH), nn.relu, nn.Dense(pixels), nn.sigmoid]
    )


def value_of(params: Any, real: jax.Array, key: jax.Array) -> jax.Array:
    """What the generator lowers and the critic raises. Both step at once, on its one gradient."""
    keys, critic = jax.random.split(key), functools.partial(CRITIC.apply, params["critic"])
    noise = jax.random.normal(keys[0], (len(real), NOISE))
    fake = generator(real.shape[1]).apply(params["generator"], noise)
    between = real + jax.random.uniform(keys[1], (len(real), 1)) * jax.lax.stop_gradient(
        fake - real
    )
    slopes = jnp.linalg.norm(jax.grad(lambda x: critic(x).sum())(between), axis=1)
    return critic(real).mean() - critic(fake).mean() - PENALTY * jnp.square(slopes - 1).mean()


def pixels_of(images: np.ndarray) -> np.ndarray:
    return ((images - images.min()) / np.ptp(images)).reshape(len(images), -1)


def main(args: argparse.Namespace) -> None:
    images = image_data.load(args.data)[0].images
    rows, keys = pixels_of(images), jax.random.split(jax.random.key(args.seed))
    model, noise = generator(rows.shape[1]), np.random.default_rng(0).normal(size=(10_000, NOISE))
    params = {"generator": model.init(keys[0], noise[:1]), "critic": CRITIC.init(keys[1], rows[:1])}
    optimizer = jaxcomp.qoda_adam(
        5e-4, maximize={"generator": False, "critic": True}, averaging=0.99
    )
    _, state = data_parallel.train(args, value_of, params, optimizer, rows, BATCH)
    if jax.process_index() == 0:
        samples = np.asarray(model.apply(jaxcomp.averaged_params(state)["generator"], noise))
        sheet = np.hstack(np.hstack(samples[:96].reshape(6, 16, *images.shape[1:]))).squeeze()
        image.imsave(
            picture := io.BytesIO(), sheet.repeat(2, 0).repeat(2, 1), cmap="gray", format="png"
        )
        (args.out / "samples.png").write_bytes(picture.getvalue())
        with (args.out / "samples.npy").open("wb") as file:
            np.save(file, samples)
        print(f"The samples are in {args.out / 'samples.png'}.")


if __name__ == "__main__":
    parser = data_parallel.parser(__doc__, "out/wgan", bits=5, steps=10_000)
    parser.add_argument("--data", type=Path, help="a folder of Fashion-MNIST's or CIFAR-10's files")
    data_parallel.run(main, parser.parse_args())
