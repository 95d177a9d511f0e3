"""`geta` on SmolLM2-135M, against pruning by magnitude, fine-tuning and rounding in turn.

python -m benchmarks.pruned_language_model TRAIN.txt TEST.txt [--arms geta magnitude float]
python -m benchmarks.pruned_language_model --grouping    # a Llama-8B shape, traced and grouped
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jaxcomp
from benchmarks import llamas
from benchmarks.scripts import example
from jaxcomp.llm.models import decoder
from jaxcomp.llm.models import spec as configs

script = example("compress_language_model")
STEPS, LENGTH, WINDOWS, REMOVED, BITS = 200, 512, 32, 0.2, 6


def with_geta(model: Any, windows: np.ndarray) -> Any:
    return script.compress(model, windows, STEPS, REMOVED)


def with_floats(model: Any, windows: np.ndarray) -> Any:
    return model[0], script.finetune(model, model, script.adafactor(STEPS), windows, STEPS)


def by_magnitude(model: Any, windows: np.ndarray) -> Any:
    """Each block loses its lightest MLP channels. Its three groups of heads are too coarse."""
    params, x = jax.tree.map(np.array, model[1]), windows[:1, :-1]
    for block in params["layers"]:
        gate, up, down = (block["mlp"][f"{name}_proj"]["weight"] for name in ("gate", "up", "down"))
        size = sum(leaf.size for leaf in jax.tree.leaves(block) if leaf.ndim == 2)
        order = np.square(np.hstack([gate, up, down.T])).sum(1).argsort()
        lightest = order[: int(REMOVED * size / (3 * gate.shape[1]))]
        gate[lightest] = up[lightest] = 0
    small = jaxcomp.shrink(model[0], params, jaxcomp.find_groups(*model, x))
    small = small[0], script.finetune(small, model, script.adafactor(STEPS), windows, STEPS)
    rounding = jaxcomp.LearnedBits(BITS, per_channel=True)  # Untrained, it rounds to nearest.
    return jaxcomp.pack(*jaxcomp.fake_quantize(*small, x, weights=rounding))


ARMS = {
    "pretrained": lambda model, _: model,
    "float": with_floats,
    "magnitude": by_magnitude,
    "geta": with_geta,
}


def grouping() -> None:
    config = configs.parse(llamas.LLAMA_8B)
    table = config.vocabulary, config.hidden
    block = config.blocks[0].shapes()

    def abstract(shapes: dict[str, Any]) -> Any:
        leaves = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}
        return traverse_util.unflatten_dict(leaves, ".")

    params = abstract(
        {"embed_tokens.weight": table, "lm_head.weight": table, "norm.weight": table[1:]}
    )
    params["layers"] = [abstract(block)] * config.depth
    tokens, start = jax.ShapeDtypeStruct((1, 2048), jnp.int32), time.perf_counter()
    groups = jaxcomp.find_groups(functools.partial(decoder.model, config), params, tokens)
    seconds, size = time.perf_counter() - start, sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{size:,} parameters: {repr(groups).splitlines()[0]}, in {seconds:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("texts", type=Path, nargs="*")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--grouping", action="store_true")
    args = parser.parse_args()
    if args.grouping:
        return grouping()
    train, test = (script.read_windows(script.MODEL, text, LENGTH) for text in args.texts)
    model = jaxcomp.llm.load(script.MODEL, dtype=jnp.float32)
    for name in args.arms:
        result = ARMS[name](model, train)
        summary = jaxcomp.summary(*result, test[:1, :1])
        in_blocks = sum(layer.macs for layer in summary.layers[:-1])
        print(
            f"{name}: perplexity {script.perplexity(result, test[:WINDOWS]):.2f}, "
            f"{in_blocks:,} parameters in blocks, {summary.bytes:,} bytes",
            flush=True,
        )


if __name__ == "__main__":
    main()
