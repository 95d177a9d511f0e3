"""Quantizes a checkpoint from disk to disk: plans the job, starts or resumes it, and reports."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxcomp.graph import hosts
from jaxcomp.llm import progress
from jaxcomp.llm.data import calibration, texts
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import companions, derived, destination, files
from jaxcomp.llm.io.hub import GGUF
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.staging import Staging
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.job import distributed, preparation, replay, report, resume
from jaxcomp.llm.job import fingerprint as fingerprints
from jaxcomp.llm.job.pipeline import Pipeline
from jaxcomp.llm.job.resume import Workspace
from jaxcomp.llm.job.snapshots import Snapshots
from jaxcomp.llm.memory import limits, planner
from jaxcomp.llm.memory.plan import Plan, needs
from jaxcomp.llm.models.dense import Flat
from jaxcomp.llm.options import JobOptions, Model
from jaxcomp.llm.progress import LOG, Track
from jaxcomp.llm.settings import Job
from jaxcomp.numerics.quantized_array import QuantizedArray
from jaxcomp.ptq.report import LayerReport
from jaxcomp.spelling import option


class Packed(NamedTuple):
    """A model that has been quantized, but not written.

    Attributes:
      block: reads one onto every host, with its smoothing not yet folded.
      tables: the embedding and the head, if they are packed.
      layers: how each fared. Only host 0 has them.
    """

    job: Job
    block: Callable[[int], Flat]
    tables: Mapping[str, QuantizedArray]
    layers: list[LayerReport]


def folder_of(out: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.realpath(files.local(out)))
    if folder.suffix.lower() == ".gguf":
        raise ValueError(
            f"{option('out')} is a folder. For a GGUF, pass {option('format', 'gguf')} and "
            f"{option('out', folder.stem)}, which writes {folder.stem}/{GGUF}."
        )
    return folder


def quantize(
    model: Model, out: str | os.PathLike[str], options: JobOptions, track: Track
) -> dict[str, Any] | None:
    """Writes a quantized checkpoint. Host 0 returns the report that lies beside it."""
    with contextlib.ExitStack() as stack:
        result = _run(stack, model, folder_of(out), options, track, publishes=True)
    assert not isinstance(result, Packed)
    return result


@contextlib.contextmanager
def unpublished(
    model: Checkpoint, out: Path, options: JobOptions, track: Track
) -> Iterator[Packed]:
    """Quantizes a model for further work. It stays in the progress of `out`, to be found again."""
    with contextlib.ExitStack() as stack:
        with progress.muted():
            packed = _run(stack, model, out, options, track, publishes=False)
        assert isinstance(packed, Packed)
        try:
            yield packed
        finally:
            with progress.muted():
                stack.close()


def _run(
    stack: contextlib.ExitStack,
    model: Model | Checkpoint,
    folder: Path,
    options: JobOptions,
    track: Track,
    publishes: bool,
) -> Packed | dict[str, Any] | None:
    """`stack` holds the claim on the progress folder."""
    started = time.monotonic()
    is_first = jax.process_index() == 0
    sharers = distributed.connect()  # It has a time limit, so it comes before any long work.
    stack.enter_context(jax.set_mesh(None))  # The options choose the devices, not the caller.
    servable = hosts.as_on_first(options.restart or Workspace(folder).is_servable())
    with hosts.together():
        text_file = texts.file_of(options.calibration)
        earlier = destination.earlier_result(folder) if is_first else None
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model, options.revision)
        devices = distributed.choose_devices(options.devices)
        job = Job.from_options(
            checkpoint,
            dataclasses.replace(options, devices=len(devices), hosts=jax.process_count()),
            limits.describe(None, options.memory_limit, options.host_memory_limit, sharers),
            servable=servable,
        )
        if job.dtype.itemsize == 2:  # Otherwise config.json may only have left the dtype out.
            _fitting(job)  # Before the weights are downloaded.
        tokenizer = Tokenizer(checkpoint)
        data = _given_text(job, options, tokenizer)
        job = job.for_weights(checkpoint)
        if checkpoint.copied:
            names = [*checkpoint.copied]
            LOG.info(
                "Copying %s tensors that the text model never reads, from %s on.",
                len(names),
                names[0],
            )
        planned = _fitting(job)
        space = stack.enter_context(resume.claim(folder))
        staging = Staging(space.folder, job.config.depth + 1)
        copied: dict[str, Path] = {}
        if is_first:
            copied = companions.of(checkpoint, [folder, text_file or folder])
            staging.check(copied)
        fingerprint = fingerprints.of(job, checkpoint, data, options.seed)
    fingerprint = fingerprints.shared(fingerprint, checkpoint)
    with hosts.together():
        result = None
        if options.restart:
            space.clear()
        elif earlier is not None and is_whole(earlier, files.digest_json(fingerprint), folder):
            made = job if job.budget is None else job.with_formats(report.formats_in(earlier))
            config = _writer(made, checkpoint, staging).config()
            (small := Staging(space.spill, 0)).start(config, copied)
            result = small.amend(earlier, folder)
        else:
            space.check(fingerprint)
    if hosts.from_each_host(result is not None)[0]:
        again = option("restart", True)
        LOG.info("%s already holds this result. %s would compute it again.", folder, again)
        with contextlib.suppress(ValueError):  # Another job's progress stays.
            space.check(fingerprint)
            space.clear()
        return result

    finished = hosts.as_on_first(space.finished())
    try:
        with hosts.together():
            if finished:
                LOG.info("Going on after block %s of %s.", finished, job.config.depth)
            else:
                space.clear()
            if is_first:
                staging.keep(finished + 1 if finished else 0, folder)
            space.start(fingerprint, job.servable)
            _require_disk(planned, space, checkpoint, copied)
            LOG.info("The plan: %s.", needs(planned))
            if data is None:
                data = _own_text(job, planned, checkpoint, tokenizer, space, options.seed, track)
        starts = tokenizer.starts() if job.openings else []
        del tokenizer
        prepared = preparation.of(job, checkpoint, data, space, finished > 0, track)
        job = job.with_formats(prepared.formats)
        if job.budget is not None:
            job.kind.warn(job.config, job.formats)
        output = _writer(job, checkpoint, staging)
        with hosts.together():
            if is_first:
                staging.start(output.config(), copied)
        pipeline = Pipeline(
            job,
            checkpoint,
            data,
            prepared,
            starts=starts,
            rooms=(planned.schedule.device_room, planned.schedule.host_room),
            devices=devices,
            space=space,
            snapshots=Snapshots(space.folder, files.digest_json(fingerprint)),
            writer=output if is_first else None,
        )
        with contextlib.closing(pipeline):
            if publishes or finished < job.config.depth:
                pipeline.start(finished, track)
                pipeline.run(finished, track)
            if not publishes:
                read = functools.partial(
                    replay.read_block, job, space.folder, writer=output if is_first else None
                )
                layers = [LayerReport(**row) for row in staging.layers()] if is_first else []
                return Packed(job, read, prepared.tables, layers)
            scores = pipeline.score()
        with hosts.together():
            if is_first:
                history = {
                    "job": files.digest_json(fingerprint),
                    "resumed_after": finished,
                    "seconds": round(time.monotonic() - started, 1),
                }
                content = report.of(job, options, checkpoint, data, scores)
                result = output.finish(content | history)
                staging.publish(folder)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(f"{folder} was not written, and nothing was changed: {error}") from error
    space.clear()
    return result


def is_whole(earlier: Mapping[str, Any], digest: str, out: Path) -> bool:
    """Whether a report has this job's fingerprint, and no shard of it is missing."""
    weights = (out / name for name in earlier["sha256"] if name.startswith("model"))
    return earlier.get("job") == digest and all(map(Path.exists, weights))


def _writer(job: Job, checkpoint: Checkpoint, staging: Staging) -> Writer:
    if job.scales_cache:
        checkpoint = copy.copy(checkpoint)
        checkpoint.config = job.config
    return job.kind(checkpoint, job.formats, job.ignored, staging)


def _fitting(job: Job) -> Plan:
    if (planned := planner.make(job)).problem is not None:
        raise ValueError(planned.problem)
    return planned


def _require_disk(
    planned: Plan, space: Workspace, checkpoint: Checkpoint, copied: Mapping[str, Path]
) -> None:
    needed = planned.disk_bytes - (planned.output_bytes if jax.process_index() else 0)
    needed += sum(path.stat().st_size for path in copied.values())
    if jax.process_index() == 0:  # A tensor that is expanded goes through a scratch file.
        unread = checkpoint.copied.values()
        needed += sum(derived.size(x) * (1 + isinstance(x, derived.Derived)) for x in unread)
    resume.require_room(space.folder, needed)


def _given_text(job: Job, options: JobOptions, tokenizer: Tokenizer) -> Calibration | None:
    if options.calibration is None:
        return None
    return calibration.from_text(
        options.calibration,
        tokenizer,
        job.reserved,
        job.length,
        column=options.column,
        calibrates=job.samples > 0,
        skip_repeats=job.servable,
    )


def _own_text(
    job: Job,
    planned: Plan,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    space: Workspace,
    seed: int,
    track: Track,
) -> Calibration:
    """Has the model write its text, unless it did so before a kill."""
    if (path := space.text).exists():
        return Calibration(**json.loads(path.read_bytes()))
    first, rows = tokenizer.first, planned.schedule.writing_rows
    if first is not None and rows and (checkpoint.predicts or job.samples):
        data = calibration.from_model(checkpoint, first, job.samples, job.length, rows, seed, track)
    elif job.samples:
        raise ValueError(
            f"{checkpoint.source.name} names no token that starts a text, so it cannot write its "
            f"own calibration text. Pass {option('calibration')}."
        )
    else:
        hint = option("calibration")
        LOG.warning("This model does not write text here. Pass %s to measure KL.", hint)
        data = Calibration([], [], False)
    files.write_json(path, data._asdict())
    return data
