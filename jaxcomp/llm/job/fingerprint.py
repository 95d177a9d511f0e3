"""What tells one job from another, so that a run goes on only from its own progress."""

import dataclasses
from typing import Any

import jax

from jaxcomp.graph import hosts
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.io import files
from jaxcomp.llm.io.files import digest_json as digest
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.settings import Job


def settings(job: Job) -> dict[str, Any]:
    return {k: v for k, v in dataclasses.asdict(job.recipe).items() if k != "implementation"}


def of(job: Job, checkpoint: Checkpoint, data: Calibration | None, seed: int) -> dict[str, Any]:
    """All that decides the result's bytes, under the names that a user knows it by."""
    options = settings(job) | {"seed": None if data else seed}
    options |= {name: getattr(job, name) for name in ("samples", "length", "devices", "hosts")}
    options["layer_parallel"] = job.layer_parallel
    source, own_shards = checkpoint.source, checkpoint.shards[jax.process_index() :: job.hosts]
    small = files.digests(source.folder, map(str, source.essentials()))
    return {f"--{name.replace('_', '-')}": value for name, value in options.items()} | {
        "the layers to quantize": digest(job.ignored),
        "the calibration text": digest(data and [data.sequences, data.check, data.held_out]),
        "the weights": digest([*map(files.digest, own_shards)]),
        "the config or the tokenizer": digest([checkpoint.raw_config, small]),
        "the kind of hardware": [job.machine.platform, job.working_dtype.name],
    }


def shared(identity: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Joins the hosts' checksums of the weights, and refuses hosts that differ in all else."""
    layout = {name: (tensor.offset, tensor.shape) for name, tensor in checkpoint.tensors.items()}
    weights = "".join(hosts.json_from_each_host(identity["the weights"]))
    identity = identity | {"the weights": weights}
    if len({*hosts.json_from_each_host(digest([identity, layout]))}) > 1:
        raise ValueError("The hosts differ in their options, model or calibration text.")
    return identity
