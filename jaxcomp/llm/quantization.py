"""Quantizes a checkpoint block by block, from disk to disk."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxcomp.graph import paths
from jaxcomp.graph.inputs import Inputs
from jaxcomp.llm import (
    batching,
    calibration,
    compressed_tensors,
    decoder,
    folding,
    output,
    scoring,
    selection,
)
from jaxcomp.llm.batching import Tokens
from jaxcomp.llm.calibration import Calibration
from jaxcomp.llm.checkpoint import Checkpoint, prefix
from jaxcomp.llm.decoder import Params
from jaxcomp.llm.output import Draft
from jaxcomp.llm.progress import LOG, Track, silently
from jaxcomp.llm.tokenizer import Tokenizer
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq.engine import Batch, Engine
from jaxcomp.ptq.layers import LayerReport
from jaxcomp.ptq.recipe import Recipe

REPORT_VERSION = 1
_RTN_CHECK_LENGTH = 128


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe,
    *,
    text: Path | None = None,
    samples: int | None = None,
    length: int | None = None,
    ignore: Iterable[str] = (),
    seed: int = 0,
    track: Track = silently,
) -> dict[str, Any]:
    """Writes a compressed-tensors checkpoint, and returns the report that lies beside it."""
    started, folder = time.monotonic(), Path(out).expanduser().resolve()
    output.check_destination(folder)
    checkpoint = Checkpoint(model)
    if checkpoint.raw_config.get("quantization_config"):
        raise ValueError(f"{model} is already quantized. Start from the float model.")
    config, tokenizer = checkpoint.config, Tokenizer(checkpoint)
    chosen, ignored = selection.select(config, ignore)
    asked, recipe = recipe, recipe.for_layers({name: n for name, (_, n) in chosen.items()})
    if recipe != asked:
        LOG.info(
            "Using groups of %s, the largest size that divides every layer.", recipe.group_size
        )

    usual_samples, usual_length = calibration.default_amount(config)
    if not recipe.needs_data:
        LOG.info("This recipe needs no calibration. Text is used only to measure KL.")
        samples = 0
        usual_length = usual_length if text else min(usual_length, _RTN_CHECK_LENGTH)
    count, length = usual_samples if samples is None else samples, length or usual_length
    config.check_length(length)
    data = calibration.from_file(text, tokenizer, count, length) if text else None
    writes = tokenizer.first is not None and calibration.rows_that_fit(checkpoint, length)
    if data or writes:
        lengths = [*map(len, data.sequences)] if data else [length] * count
        streams = 2 if recipe.correction else 1
        count = calibration.samples_that_fit(checkpoint, lengths, streams, samples is not None)
    data = data and data._replace(sequences=data.sequences[:count])

    with output.drafting(folder, config.depth + 1, _size(checkpoint, recipe, chosen)) as draft:
        settings = compressed_tensors.to_config(recipe.format, recipe.group_size, ignored)
        draft.write_json("config.json", {**checkpoint.raw_config, "quantization_config": settings})
        draft.copy_companions(checkpoint.source)
        if data is None and not count and not writes:
            LOG.warning("This model cannot write text here. Pass --calibration to measure KL.")
            data = Calibration([], [], False)
        data = data or calibration.from_model(checkpoint, tokenizer, count, length, seed, track)
        layers, scores = _quantize_blocks(checkpoint, recipe, chosen, data, length, draft, track)
        report = {
            "jaxcomp_report_version": REPORT_VERSION,
            "model": os.fspath(model),
            "settings": {
                k: v for k, v in dataclasses.asdict(recipe).items() if k != "implementation"
            },
            "calibration": {
                "file": text and str(text),
                "seed": None if text else seed,
                "sequences": len(data.sequences),
                "length": length,
                "tokens": sum(map(len, data.sequences)),
                "dtype": decoder.working_dtype(checkpoint.dtype).name,
            },
            "quality": scores and {**scores._asdict(), "held_out": data.held_out},
            "bytes": draft.size,
            "original_bytes": sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
            "seconds": round(time.monotonic() - started, 1),
            "skipped": ignored,
            "layers": [layer._asdict() for layer in layers],
        }
        draft.finish(report)
    return report


def _size(checkpoint: Checkpoint, recipe: Recipe, chosen: Mapping[str, tuple[int, int]]) -> int:
    """The bytes that the result will take, or slightly more."""
    source = checkpoint.source
    total = sum((source.folder / name).stat().st_size for name in source.companions())
    for name, tensor in checkpoint.tensors.items():
        size = tensor.nbytes
        if shape := chosen.get(name.removesuffix(".weight")):
            scales = shape[0] * recipe.groups(shape[1]) * (tensor.dtype.itemsize + 0.5)
            size = math.ceil(math.prod(shape) * recipe.format.grid.bits / 8 + scales)
        total += size + 1024  # Its lines in the header, the index and the report.
    return total


def _quantize_blocks(
    checkpoint: Checkpoint,
    recipe: Recipe,
    chosen: Mapping[str, Any],
    data: Calibration,
    length: int,
    draft: Draft,
    track: Track,
) -> tuple[list[LayerReport], scoring.Scores | None]:
    config = checkpoint.config
    fitted = batching.batches(data.sequences, length)
    # The engine needs some batch to find the layers with.
    checked = batching.batches(data.check if data.check or fitted else [[0]], length)
    batches = _embed(checkpoint, draft, fitted, checked, exact=recipe.correction > 0)
    places = folding.pairs(recipe.format, checkpoint.dtype)
    smoothed = {reader for readers in places.values() for reader in readers}
    leaves = {name: f"{name}.weight".replace(".", "/") for name in config.projections()}
    unsmoothed = [leaf for name, leaf in leaves.items() if recipe.smooth and name not in smoothed]

    engine, reports = Engine(functools.partial(decoder.block, config)), list[LayerReport]()
    for number in track("Quantizing", config.depth):
        params, start = checkpoint.block(number), prefix(number)
        names = [leaf for name, leaf in leaves.items() if start + name in chosen]
        for i, tokens in enumerate(fitted + checked):
            batches[i] = _as_inputs(batches[i], config.windows[number], tokens)
        label = functools.partial(_module, start)
        packed, layers, batches = engine.run(recipe, params, batches, names, unsmoothed, label)
        reports += layers
        block = folding.fold(_dotted(paths.replace(params, packed)), places)
        draft.write_shard({start + name: t for name, t in _tensors(recipe, block).items()})

    if not any(len(sequence) > 1 for sequence in data.check):
        return reports, None
    ends, batches = checkpoint.ends(), batches[len(fitted) :]
    quantized = scoring.Hidden(config, ends, [batch.quantized for batch in batches])
    exact = scoring.Hidden(config, ends, [batch.exact for batch in batches])
    return reports, scoring.score(checked, quantized, exact)


def _embed(
    checkpoint: Checkpoint, draft: Draft, fitted: list[Tokens], checked: list[Tokens], exact: bool
) -> list[Batch]:
    """Copies the tensors outside the blocks to the draft, and returns the first block's inputs."""
    ends, dtype = checkpoint.ends(), decoder.working_dtype(checkpoint.dtype)
    named = _dotted(ends).items()
    draft.write_shard({name if "lm_head" in name else f"model.{name}": t for name, t in named})
    embed = jax.jit(lambda ends, ids: decoder.embed(ends, ids).astype(dtype))
    batches = []
    for number, tokens in enumerate(fitted + checked):
        x, held_out = embed(ends, jnp.asarray(tokens.ids)), number >= len(fitted)
        batches.append(Batch(x, x if exact or held_out else None, held_out))
    return batches


def _as_inputs(batch: Batch, window: int | None, tokens: Tokens) -> Batch:
    quantized, exact = (
        None if x is None else Inputs((x, window, tokens.mask), {}) for x in batch[:2]
    )
    return Batch(quantized, exact, batch.held_out)


def _module(start: str, leaf: str) -> str:
    return start + leaf.removesuffix("/weight").replace("/", ".")


def _dotted(params: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep=".")


def _tensors(recipe: Recipe, block: Mapping[str, Any]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, leaf in block.items():
        if isinstance(leaf, QuantizedArray):
            parts = compressed_tensors.to_tensors(recipe.format, leaf)
            tensors |= {name.removesuffix("weight") + part: t for part, t in parts.items()}
        else:
            tensors[name] = leaf
    return tensors
