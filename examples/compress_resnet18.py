"""Takes a pretrained ResNet-18 to half its MACs at 8 bits, and writes it as ONNX.

    python examples/compress_resnet18.py [--images FOLDER]

The float model is the teacher, so no labels are needed. It needs the `examples` and `onnx` extras,
and downloads 47 MB from the Hugging Face Hub.

By default it trains on crops of three photographs that scikit-learn and Matplotlib ship. Those show
how the pipeline runs, and how small and fast the result is. They say nothing of accuracy: the
student forgets whatever they do not show. For a model to use, give it pictures like yours.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_images

import jaxcomp

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class ResNet18(nn.Module):
    """Its layers have timm's names. BatchNorm keeps the statistics that it was trained with."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def conv(x: jax.Array, names: tuple[str, str], width: int, size: int, stride: int) -> Any:
            x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=names[0])(x)
            return nn.BatchNorm(use_running_average=True, name=names[1])(x)

        x = nn.relu(conv(x, ("conv1", "bn1"), 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, block in np.ndindex(4, 2):
            at, width = f"layer{stage + 1}.{block}", 64 << stage
            stride = 1 if width == x.shape[-1] else 2
            y = nn.relu(conv(x, (f"{at}.conv1", f"{at}.bn1"), width, 3, stride))
            y = conv(y, (f"{at}.conv2", f"{at}.bn2"), width, 3, 1)
            if stride == 2:
                x = conv(x, (f"{at}.downsample.0", f"{at}.downsample.1"), width, 1, 2)
            x = nn.relu(x + y)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def pretrained() -> dict[str, Any]:
    flat = {}
    for key, x in load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")).items():
        layer, part = key.rsplit(".", 1)
        if part.startswith("running_"):
            flat["batch_stats", layer, part.removeprefix("running_")] = x
        elif x.ndim > 1:  # PyTorch has [outputs, inputs, *window].
            flat["params", layer, "kernel"] = x.transpose(*range(2, x.ndim), 1, 0)
        elif x.ndim:
            flat["params", layer, "scale" if part == "weight" else "bias"] = x
    return jax.device_put(unflatten_dict(flat))


def pictures(folder: Path | None) -> list[Any]:
    if folder:
        return sorted(x for x in folder.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return [*load_sample_images().filenames, cbook.get_sample_data("grace_hopper.jpg", False)]


def crops(files: list[Any], batch: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """Yields batches of random squares from the pictures, normalized."""
    rng = np.random.default_rng(seed)

    def one(file: Any) -> Image.Image:
        image = Image.open(file).convert("RGB")
        side = min(image.size) * rng.uniform(0.4, 1)
        left, top = rng.uniform(0, np.subtract(image.size, side))
        return image.resize((size, size), box=(left, top, left + side, top + side))

    while True:
        images = np.float32([one(files[i]) for i in rng.integers(len(files), size=batch)])
        yield (images / 255 - MEAN) / DEVIATION


def compress(floats: Any, batches: Iterator[np.ndarray], steps: int) -> tuple[Any, Any]:
    x, teacher = next(batches), jaxcomp.Teacher(ResNet18().apply, floats)
    weights, inputs = jaxcomp.LearnedBits(8, per_channel=True), jaxcomp.LearnedBits(8)
    model, variables = jaxcomp.linen.fake_quantize(
        ResNet18(), floats, x, weights=weights, activations=inputs
    )
    groups = jaxcomp.linen.find_groups(model, variables, x)
    adam = optax.adam(optax.cosine_decay_schedule(3e-4, steps))
    tx = jaxcomp.prune(adam, groups, steps=steps, macs=0.5, multiple_of=16, max_pruned=0.5)

    @jax.jit
    def step(params: Any, state: Any, teacher: Any, x: jax.Array) -> tuple[Any, Any, jax.Array]:
        def loss(params: Any) -> jax.Array:
            # This model was trained with a sigmoid for each class, so match logits, not a softmax.
            return optax.l2_loss(model.apply(variables | {"params": params}, x), teacher(x)).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    params, state = variables["params"], tx.init(variables["params"])
    for done in range(1, steps + 1):
        params, state, loss = step(params, state, teacher, next(batches))
        if done % 10 == 0:
            print(f"Step {done}: loss {loss:.3f}, {jaxcomp.progress(state)}", flush=True)
    return jaxcomp.linen.pack(*jaxcomp.linen.shrink(model, variables | {"params": params}, groups))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--images", type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--out", type=Path, default=Path("out/resnet18"))
    args = parser.parse_args()
    if not (files := pictures(args.images)):
        parser.error(f"{args.images} holds no JPEG or PNG file.")

    floats, batches = pretrained(), crops(files, args.batch, args.size, seed=0)
    small = compress(floats, batches, args.steps)
    jaxcomp.linen.save(args.out, *small)
    calibration = [(next(batches),) for _ in range(8)]
    jaxcomp.linen.export(args.out / "small.onnx", *small, *calibration[0], calibration=calibration)

    x = next(crops(files, 16, args.size, seed=1))
    ours, theirs = (jax.jit(m.apply)(v, x).argmax(-1) for m, v in (small, (ResNet18(), floats)))
    print(jaxcomp.linen.summary(*small, x[:1]))
    print(f"On new crops of the same pictures, it gives {np.mean(ours == theirs):.0%} of the")
    print(f"teacher's answers. The file is {args.out / 'small.onnx'}.")


if __name__ == "__main__":
    main()
