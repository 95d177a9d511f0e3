"""Quantizes a checkpoint from disk to disk: plans the job, starts or resumes it, and reports."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxcomp.graph import hosts
from jaxcomp.llm.data import calibration
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.data.tokenizer import Tokenizer
from jaxcomp.llm.io import companions, compressed_tensors, destination, files
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.io.staging import Draft
from jaxcomp.llm.job import distributed, fingerprint, resume
from jaxcomp.llm.job.pipeline import Pipeline
from jaxcomp.llm.job.resume import Workspace
from jaxcomp.llm.memory import limits, planner
from jaxcomp.llm.memory.planner import Plan
from jaxcomp.llm.progress import LOG, Track, silently
from jaxcomp.llm.settings import Job
from jaxcomp.ptq.recipe import Recipe

REPORT_VERSION = 1


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: Recipe,
    *,
    text: Path | None = None,
    column: str | None = None,
    samples: int | None = None,
    length: int | None = None,
    ignore: Iterable[str] = (),
    seed: int = 0,
    devices: int | None = None,
    layer_parallel: bool = False,
    memory_limit: int | str | None = None,
    host_memory_limit: int | str | None = None,
    restart: bool = False,
    track: Track = silently,
) -> dict[str, Any] | None:
    """Writes a compressed-tensors checkpoint. Host 0 returns the report that lies beside it."""
    started, folder = time.monotonic(), Path(os.path.realpath(files.local(out)))
    if column is not None and text is None:
        raise ValueError("--column names a column of the --calibration file, and there is none.")
    sharers = distributed.connect()  # It has a time limit, so it comes before any long work.
    with contextlib.ExitStack() as stack:
        with hosts.together():
            earlier = None if jax.process_index() else destination.earlier_result(folder)
            checkpoint, chosen = Checkpoint(model), distributed.choose_devices(devices)
            job = Job.of(
                checkpoint,
                recipe,
                limits.describe(None, memory_limit, host_memory_limit, sharers),
                has_text=text is not None,
                samples=samples,
                length=length,
                ignore=ignore,
                devices=len(chosen),
                hosts=jax.process_count(),
                layer_parallel=layer_parallel,
                servable=restart or Workspace(folder).is_servable(),
            )
            if job.dtype.itemsize == 2:  # Otherwise config.json may only have left the dtype out.
                _fitting(job)  # Before the weights are downloaded.
            tokenizer = Tokenizer(checkpoint)
            amount = job.samples, job.length, column, job.servable
            data = calibration.from_file(text, tokenizer, *amount) if text else None
            job = dataclasses.replace(job, dtype=checkpoint.dtype)
            planned = _fitting(job)
            space = stack.enter_context(resume.claim(folder))
            draft = None if jax.process_index() else Draft(space.folder, job.config.depth + 1)
            copied: dict[str, Path] = {}
            if draft:
                copied = companions.find(checkpoint.source, [folder, text or folder])
                draft.check(copied)
            identity = fingerprint.of(job, checkpoint, data, seed)
        identity = fingerprint.shared(identity, checkpoint)
        with hosts.together():
            report = None
            if restart:
                space.clear()
            elif earlier and _is_whole(earlier, identity, folder):
                (small := Draft(space.spill, 0)).start(_config(job, checkpoint), copied)
                report = small.amend(earlier, folder)
            else:
                space.check(identity)
        if hosts.from_each_host(report is not None)[0]:
            LOG.info("%s already holds this result. --restart would compute it again.", folder)
            with contextlib.suppress(ValueError):  # Another job's progress stays.
                space.check(identity)
                space.clear()
            return report

        finished = _finished_everywhere(space)
        try:
            with hosts.together():
                _prepare(job, planned, space, identity, finished, copied)
                if draft:
                    draft.keep(finished and finished + 1, folder)
                    draft.start(_config(job, checkpoint), copied)
                data = data or _own_text(job, planned, checkpoint, tokenizer, space, seed, track)
                pipeline = Pipeline(job, planned, checkpoint, data, chosen, space, draft)
                pipeline.restore(finished) if finished else pipeline.embed()
            del tokenizer
            pipeline.run(finished, track)
            scores = pipeline.score()
            with hosts.together():
                if draft:
                    report = _report(job, checkpoint, data, text, column, seed) | {
                        "job": files.digest_json(identity),
                        "quality": scores and {**scores._asdict(), "held_out": data.held_out},
                        "resumed_after": finished,
                        "seconds": round(time.monotonic() - started, 1),
                    }
                    report = draft.finish(report)
                    draft.publish(folder)
        except OSError as error:
            if not error.errno:
                raise
            raise OSError(f"{folder} was not written, and nothing was changed: {error}") from error
        space.clear()
    return report if draft else None


def _is_whole(report: Mapping[str, Any], identity: Mapping[str, Any], out: Path) -> bool:
    """Whether a report is this job's, and no shard of it is missing."""
    weights = (out / name for name in report["sha256"] if name.startswith("model"))
    return report.get("job") == files.digest_json(identity) and all(map(Path.exists, weights))


def _config(job: Job, checkpoint: Checkpoint) -> dict[str, Any]:
    ignored = job.ignored
    if job.config.bare:  # AutoModel names its layers without the prefix.
        ignored = [*dict.fromkeys(ignored + [name.removeprefix("model.") for name in ignored])]
    settings = compressed_tensors.to_config(job.recipe.format, job.recipe.group_size, ignored)
    return checkpoint.quantized_config(settings)


def _fitting(job: Job) -> Plan:
    if (planned := planner.make(job)).problem:
        raise ValueError(planned.problem)
    return planned


def _finished_everywhere(space: Workspace) -> int:
    counts = hosts.from_each_host(space.finished())
    if max(counts) - min(counts) > 1:  # A kill leaves them at most one block apart.
        raise ValueError(
            f"The hosts have finished {counts} blocks, so host {counts.index(min(counts))} has "
            "lost its progress. Bring its folder back, or pass --restart."
        )
    return min(counts)


def _prepare(
    job: Job,
    planned: Plan,
    space: Workspace,
    identity: dict[str, Any],
    finished: int,
    copied: Mapping[str, Path],
) -> None:
    """Puts the workspace in its state after `finished` blocks."""
    if finished:
        LOG.info("Going on after block %s of %s.", finished, job.config.depth)
    else:
        space.clear()
    space.start(identity, finished, job.servable)
    used = sum(path.lstat().st_size for path in space.folder.rglob("*"))
    needed = planned.disk_bytes - (planned.output_bytes if jax.process_index() else 0) - used
    needed += sum(path.stat().st_size for path in copied.values())
    if (free := shutil.disk_usage(space.folder).free) < needed:
        raise OSError(
            f"The result and its progress need {needed / 1e6:,.1f} MB, but the disk of "
            f"{space.folder.parent} has {free / 1e6:,.1f} MB free. Make room, or choose "
            "another --out."
        )
    LOG.info(planned._headline())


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
    if (
        tokenizer.first is not None
        and planned._writing_rows
        and (checkpoint.predicts or job.samples)
    ):
        amount = job.samples, job.length, planned._writing_rows
        data = calibration.from_model(checkpoint, tokenizer.first, *amount, seed, track)
    elif job.samples:
        raise ValueError(
            f"{checkpoint.source.name} names no token that starts a text, so it cannot write its "
            "own calibration text. Pass --calibration FILE."
        )
    else:
        LOG.warning("This model does not write text here. Pass --calibration to measure KL.")
        data = Calibration([], [], False)
    files.write_json(path, data._asdict())
    return data


def _report(
    job: Job,
    checkpoint: Checkpoint,
    data: Calibration,
    text: Path | None,
    column: str | None,
    seed: int,
) -> dict[str, Any]:
    return {
        "jaxcomp_report_version": REPORT_VERSION,
        "model": checkpoint.source.name,
        "settings": fingerprint.settings(job)
        | {"devices": job.devices, "layer_parallel": job.layer_parallel},
        "calibration": {
            "file": text and str(text),
            "column": column,
            "seed": None if text else seed,
            "sequences": len(data.sequences),
            "length": job.length,
            "tokens": sum(map(len, data.sequences)),
            "dtype": job.working_dtype.name,
        },
        "original_bytes": sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        "skipped": job.ignored,
        "unused": checkpoint.unused,
    }
