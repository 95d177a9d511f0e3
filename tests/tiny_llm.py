"""Tiny language models on disk, made without transformers."""

import json

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxcomp.cli import main
from jaxcomp.llm.models import spec

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "tie_word_embeddings": True,
    "mlp_bias": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "dtype": "float32",
}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOKENS = np.random.default_rng(0).integers(0, 96, (2, 24))
TEXT = "".join(np.random.default_rng(0).choice(list("the quick brown fox\n"), 2000))


def weights(dtype="float32"):
    """Random weights for CONFIG, with an outlier in each norm."""
    rng = np.random.default_rng(0)
    shapes = {"embed_tokens.weight": (96, 64), "norm.weight": (64,)}
    for block in ("layers.0", "layers.1"):
        shapes |= {
            f"{block}.{name}_layernorm.weight": (64,) for name in ("input", "post_attention")
        }
        shapes |= {f"{block}.self_attn.{name}_proj.weight": (64, 64) for name in "qkvo"}
        for name in ("gate", "up", "down"):
            shapes |= {
                f"{block}.mlp.{name}_proj.weight": (64, 64),
                f"{block}.mlp.{name}_proj.bias": (64,),
            }
    tensors = {f"model.{name}": rng.normal(size=shape) / 8 for name, shape in shapes.items()}
    for name in tensors:
        if "norm" in name:
            tensors[name] += np.where(np.arange(64) == 5, 6, 1)
    return {name: tensor.astype(jnp.dtype(dtype)) for name, tensor in tensors.items()}


def write_tokenizer(folder):
    """One token for each ASCII character."""
    characters = ["<s>", "\n", *map(chr, range(32, 126))]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {character: i for i, character in enumerate(characters)},
            "merges": [],
            "unk_token": "?",
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))


def write(folder, tensors=None, **changes):
    """Writes a model in two shards, which a block spans."""
    tensors = weights(changes.get("dtype", "float32")) if tensors is None else tensors
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    places = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        part = {name: tensors[name] for name in tensors if places[name] == shard}
        save_file(part, folder / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(folder)
    (folder / "text.txt").write_text(TEXT)
    return folder


def write_family(folder, **config):
    """Writes a model of any family, in which the experts of a layer are one stack."""
    described = spec.parse(config := CONFIG | config)
    rng, tensors = np.random.default_rng(0), {}
    shapes = {name: s for name, s in described.outer_shapes().items() if name != described.head}
    for number, block in enumerate(described.blocks):
        shapes |= {described.prefix(number) + name: s for name, s in block.shapes().items()}
    for name, shape in shapes.items():
        tensors[name] = rng.normal(size=shape).astype(np.float32) / 8 + ("norm" in name)
    return write(folder, tensors, **config)


def quantize(model, out, *options):
    """Runs the command on the model's own text.txt, unless the options name another file."""
    amount = ["--calibration", model / "text.txt", "--samples", 4, "--length", 64]
    return main([*map(str, ["quantize", model, "--out", out, *amount, *options])])


def report(out):
    return json.loads((out / "jaxcomp-report.json").read_text())


def shards(out):
    return {path.name: path.read_bytes() for path in out.glob("*.safetensors")}
