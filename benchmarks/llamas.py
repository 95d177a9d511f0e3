"""Configs of Llama and its like, and checkpoints of random weights.

python -m benchmarks.llamas FOLDER HIDDEN MLP BLOCKS HEADS KV_HEADS VOCABULARY [TOKENS]
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jaxcomp.llm.models import spec as configs


def config(hidden: int, mlp: int, depth: int, heads: int, kv_heads: int, vocabulary: int) -> dict:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "dtype": "bfloat16",
    }


def with_experts(dense: dict, experts: int, active: int) -> dict:
    """A Qwen3-MoE whose experts each have the MLP of a `config`."""
    return dense | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "moe_intermediate_size": dense["intermediate_size"],
        "num_experts": experts,
        "num_experts_per_tok": active,
        "norm_topk_prob": True,
    }


QWEN3_235B = with_experts(config(4096, 1536, 94, 64, 4, 151936), 128, 8) | {"head_dim": 128}
LLAMA_8B = config(4096, 14336, 32, 32, 8, 128256)
LLAMA_70B = config(8192, 28672, 80, 64, 8, 128256)


def write_config(folder: Path, raw: dict) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def write(folder: Path, raw: dict, tokens: int = 100_000) -> Path:
    """Writes a shard per block, a tokenizer of letters, and text.txt to calibrate on."""
    write_config(folder, raw)
    shape, rng = configs.parse(raw), np.random.default_rng(0)

    def shard(name: str, sizes: dict, rng: np.random.Generator) -> None:
        def tensor(size: tuple[int, ...]) -> np.ndarray:
            values = rng.standard_normal(size, np.float32) * 0.02 + (len(size) == 1)
            return values.astype(jnp.bfloat16)

        save_file({key: tensor(size) for key, size in sizes.items()}, folder / name)

    table, block = (shape.vocabulary, shape.hidden), shape.blocks[0].shapes()
    ends = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    shards = {"ends.safetensors": ends | {"model.norm.weight": table[1:]}}
    for n in range(shape.depth):
        shards[f"{n}.safetensors"] = {f"model.layers.{n}.{key}": s for key, s in block.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(shard, shards, shards.values(), rng.spawn(len(shards))))
    places = {key: name for name, sizes in shards.items() for key in sizes}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    letters = [chr(0x4E00 + i) for i in range(min(shape.vocabulary, 4096))]
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(letters)}, "merges": []}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text.txt").write_text("".join(rng.choice(letters, tokens)), "utf-8")
    return folder


if __name__ == "__main__":
    write(Path(sys.argv[1]), config(*map(int, sys.argv[2:8])), *map(int, sys.argv[8:]))
