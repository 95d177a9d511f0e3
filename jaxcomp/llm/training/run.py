"""Compresses a checkpoint from disk to disk: plans the run, starts or resumes it, and reports."""

import contextlib
import dataclasses
import functools
import os
import re
import time
from typing import Any

import jax
import numpy as np

from jaxcomp import spelling
from jaxcomp.graph import hosts, paths
from jaxcomp.llm import compression, progress, scoring
from jaxcomp.llm.compression import Compression
from jaxcomp.llm.data import batching, texts
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import destination, files, saving
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.stored_params import StoredBlock, StoredParams
from jaxcomp.llm.job import distributed, report, resume
from jaxcomp.llm.job import fingerprint as fingerprints
from jaxcomp.llm.job import run as quantization
from jaxcomp.llm.job.run import Packed
from jaxcomp.llm.memory import limits, training
from jaxcomp.llm.memory.plan import Plan, needs
from jaxcomp.llm.models.dense import Params
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.options import CompressOptions, Model
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.settings import Machine, stated_dtype
from jaxcomp.llm.training import rows, workspace
from jaxcomp.llm.training.devices import Devices
from jaxcomp.llm.training.phases import Outcome, Phases
from jaxcomp.llm.training.rows import Rows
from jaxcomp.llm.training.workspace import Workspace
from jaxcomp.spelling import option

_DRAFTING = re.compile(r"\bmtp\.|\beh_proj\.")


def compress(
    model: Model, out: str | os.PathLike[str], options: CompressOptions, track: Track
) -> dict[str, Any] | None:
    """Writes a pruned and quantized checkpoint. Host 0 returns the report that lies beside it."""
    started, folder = time.monotonic(), quantization.folder_of(out)
    sharers = distributed.connect()
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.set_mesh(None))
        stack.enter_context(spelling.renamed(calibration="data"))
        with hosts.together():
            text_file = texts.file_of(options.data)
            earlier = destination.earlier_result(folder) if jax.process_index() == 0 else None
            checkpoint = Checkpoint(model, revision=options.revision)
            devices = distributed.choose_devices(options.devices)
            options = dataclasses.replace(options, devices=len(devices), hosts=jax.process_count())
            machine = limits.describe(
                None, options.memory_limit, options.host_memory_limit, sharers
            )
            if stated_dtype(checkpoint.raw_config):  # Refusals come before the weights' download.
                with progress.muted():
                    _fitting(checkpoint, options, machine)
            tokenizer = Tokenizer(checkpoint)
            if not (checkpoint.tensors and checkpoint.predicts):
                raise ValueError(f"{checkpoint.source.name} has no head, so it can teach nothing.")
            run, planned = _fitting(checkpoint, options, machine)
            text = None
            if options.data is not None:
                text = rows.from_text(run, options.data, tokenizer, options.column)
            fingerprint = _fingerprint(run, checkpoint, text, options.seed)
            space = stack.enter_context(workspace.claim(folder))
        fingerprint = fingerprints.shared(fingerprint, checkpoint)
        digest = files.digest_json([fingerprint, run.rate])
        is_whole = earlier is not None and earlier.get("job") == digest
        is_whole = is_whole and all((folder / name).exists() for name in (earlier or {})["sha256"])
        if hosts.as_on_first(is_whole) and not options.restart:
            space.clear_if_of(fingerprint)  # A kill may have come just before that was done.
            LOG.info(
                "%s already holds this result. %s would make it again.",
                folder,
                option("restart", True),
            )
            return earlier

        space.start(fingerprint, options.restart)
        with hosts.together():
            resume.require_room(space.folder, planned.disk_bytes)
        shape = compression.described(run.sizes) or "every channel"
        LOG.info(
            "Keeping %s: %.1f%% of the blocks' parameters.", shape, 100 * run.share(run.job.config)
        )
        LOG.info("The plan: %s.", needs(planned))
        if run.sizes and any(map(_DRAFTING.search, checkpoint.copied)):
            LOG.warning("The draft head is copied as it is, and will not fit the pruned model.")
        text = text or _own_text(run, planned, checkpoint, tokenizer, space, options.seed, track)
        on = Devices.of(devices, jax.process_count(), run.gradient_bits is not None)
        phases, pruned = Phases(run, checkpoint, text, on, space, options.seed, track), checkpoint
        if run.sizes:
            if not hosts.as_on_first(space.pruned.exists()):
                phases.prune()
            pruned = Checkpoint(space.pruned)
        with _quantized(run, pruned, text, space, track) as packed:
            blocks, tuning = phases.finish(pruned, packed)

        data = _calibration(text, packed.job.samples)
        scores = _scores(checkpoint, Phases.ends(pruned, packed), packed, blocks, data, track)
        made = dataclasses.replace(packed.job, has_text=run.job.has_text)
        content = report.of(made, run.quantizing, checkpoint, data, scores)
        content |= {
            "training": _summary(run, made.config, text, space, tuning),
            "job": digest,
            "seconds": round(time.monotonic() - started, 1),
        }
        written = checkpoint.resized({})
        written.raw_config, written.config = pruned.raw_config, packed.job.config
        stored, private = _stored(pruned, packed, blocks), [text_file or folder]
        result = saving.write(
            written, stored, packed.job.kind, folder, content, packed.layers, private, space.folder
        )
        space.clear()
    return result


def _fitting(
    checkpoint: Checkpoint, options: CompressOptions, machine: Machine
) -> tuple[Compression, Plan]:
    run = Compression.from_options(checkpoint, options, machine)
    if (planned := training.make(run)).problem is not None:
        raise ValueError(planned.problem)
    return run, planned


def _fingerprint(
    run: Compression, checkpoint: Checkpoint, text: Rows | None, seed: int
) -> dict[str, Any]:
    """The rate is left out, so that a run which diverged can go on with a lower one."""
    found = fingerprints.of(run.job, checkpoint, None, seed)
    del found["the calibration text"]
    own = ("steps", "batch", "coreset", "gradient_bits")
    tokens = (
        None
        if text is None
        else [files.digest_json(x.tolist()) for x in text.training + text.held_out]
    )
    return found | {
        **{f"--{name.replace('_', '-')}": getattr(run, name) for name in own},
        "the shape": dict(run.sizes),
        "the text": files.digest_json(tokens),
    }


def _own_text(
    run: Compression,
    planned: Plan,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    space: Workspace,
    seed: int,
    track: Track,
) -> Rows:
    """Has the model write its text, unless it did so before a kill."""
    if (noted := space.note("text")) is not None:
        training, held_out = ([np.array(row.split(), np.int32) for row in x] for x in noted[:2])
        return Rows(training, held_out, noted[2])
    if tokenizer.first is None:
        raise ValueError(
            f"{checkpoint.source.name} names no token that starts a text, so it cannot write its "
            f"own. Pass {option('data')}."
        )
    at_once = planned.schedule.writing_rows
    text = rows.from_model(run, checkpoint, tokenizer.first, at_once, seed, track)
    lines = ([" ".join(map(str, row)) for row in some] for some in text[:2])
    space.keep("text", [*lines, text.is_new])
    return text


def _calibration(text: Rows, samples: int) -> Calibration:
    first, held_out = (
        [row.tolist() for row in x] for x in (text.training[:samples], text.held_out)
    )
    return Calibration(first, held_out, text.is_new)


def _quantized(
    run: Compression, pruned: Checkpoint, text: Rows, space: Workspace, track: Track
) -> contextlib.AbstractContextManager[Packed]:
    samples = min(run.job.reserved, len(text.training))
    options = dataclasses.replace(
        run.quantizing,
        calibration=[*text.training[:samples], *text.held_out],
        samples=samples,
        length=run.job.length,
        column=None,
    )
    return quantization.unpublished(pruned, space.packed, options, track)


def _scores(
    checkpoint: Checkpoint,
    ends: Params,
    packed: Packed,
    blocks: list[Params],
    data: Calibration,
    track: Track,
) -> scoring.Scores:
    """Scores what is to be stored, as `evaluate` will. Every host does so, on one device."""
    batches, spec = batching.batches(data.check, packed.job.length), packed.job.config

    def read(number: int) -> Params:
        return jax.device_put(hosts.gather(blocks[number]))

    own = scoring.through(spec, jax.device_put(ends), read, batches, track("Scoring", spec.depth))
    return scoring.score(batches, own, scoring.run(checkpoint, batches, track))


def _stored(pruned: Checkpoint, packed: Packed, blocks: list[Params]) -> StoredParams:
    job, stored = packed.job, []
    for number, (block, params) in enumerate(zip(job.config.blocks, blocks, strict=True)):
        flat = {name.replace("/", "."): x for name, x in paths.flatten(params).items()}
        fold = functools.partial(block.fold, format=job.folding_format(number), dtype=job.dtype)
        stored.append(StoredBlock({name: flat[name] for name in block.shapes()}, fold))
    ends: dict[str, Any] = {**pruned.read_ends(), **packed.tables}
    return StoredParams(ends, stored, dict(job.formats), job.ignored, job.dtype)


def _summary(
    run: Compression, result: Spec, text: Rows, space: Workspace, tuning: Outcome
) -> dict[str, Any]:
    pruning = space.note("pruned")
    before = {} if pruning is None else dict(zip(("untrained", "pruned"), pruning, strict=True))
    return {
        **{name: getattr(run, name) for name in ("steps", "batch", "coreset", "gradient_bits")},
        "sizes": dict(run.sizes),
        "share": run.share(result),
        "rates": space.note("rates") or [[0, run.rate]],
        "tokens": sum(map(len, text.training)),
        "kl": before | {"quantized": tuning.before, "tuned": tuning.after},
    }
