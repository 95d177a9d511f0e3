"""What tells one job from another, so that a run goes on only from its own progress."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from jaxcomp.graph import hosts
from jaxcomp.llm.data.calibration import Calibration
from jaxcomp.llm.io import files
from jaxcomp.llm.io.files import digest_json as digest
from jaxcomp.llm.io.hub import ADAPTER
from jaxcomp.llm.io.reader import Checkpoint
from jaxcomp.llm.settings import Job
from jaxcomp.numerics import schemes
from jaxcomp.spelling import option


def settings(job: Job) -> dict[str, Any]:
    """The recipe's fields and the job's other choices, but for those at a default.

    A new field has the default that keeps results as they were. So it leaves every earlier
    fingerprint as it is, and strands no progress.
    """
    values = {field: getattr(job.recipe, field.name) for field in dataclasses.fields(job.recipe)}
    found = {
        field.name: value
        for field, value in values.items()
        if field.name != "implementation" and value != field.default
    }
    more: dict[str, Any] = {
        "rules": [*map(str, job.recipe.rules)],
        "embedding": [*job.tables],
        "kv_cache": job.scales_cache and "fp8",
    }
    if job.budget is not None:
        output = schemes.output_of(found.pop("scheme"))
        more |= {"format": output, "size": job.budget.size, "bits": job.budget.bits}
    return found | {name: value for name, value in more.items() if value}


def of(job: Job, checkpoint: Checkpoint, data: Calibration | None, seed: int) -> dict[str, Any]:
    """All that decides the result's bytes, by the name of an option's flag or by a phrase."""
    options = settings(job) | {"seed": None if data else seed}
    options |= {name: getattr(job, name) for name in ("samples", "length", "devices", "hosts")}
    options["layer_parallel"] = job.layer_parallel
    source, own_shards = checkpoint.base, checkpoint.shards[jax.process_index() :: job.hosts]
    text = None if data is None else [data.sequences, data.check, data.held_out]
    small = files.digests(source.folder, map(str, source.essentials()))
    if checkpoint.adapter is not None:
        own = checkpoint.source
        small |= files.digests(own.folder, [ADAPTER, *map(str, own.essentials())])
    return {f"--{name.replace('_', '-')}": value for name, value in options.items()} | {
        "the layers to quantize": digest(job.ignored),
        "the calibration text": digest(text),
        "the weights": digest([*map(files.digest, own_shards)]),
        "the config or the tokenizer": digest([checkpoint.raw_config, small]),
        "the kind of hardware": [job.machine.platform, job.working_dtype.name],
    }


def shared(fingerprint: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Joins the hosts' checksums of the weights, and refuses hosts that differ in all else."""
    layout = checkpoint.offsets
    weights = "".join(hosts.json_from_each_host(fingerprint["the weights"]))
    fingerprint = fingerprint | {"the weights": weights}
    if len({*hosts.json_from_each_host(digest([fingerprint, layout]))}) > 1:
        raise ValueError("The hosts differ in their options, model or calibration text.")
    return fingerprint


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Says what has changed between two fingerprints."""
    changes = []
    for key in {**now, **earlier}:
        old, new = (each.get(key, "at its default") for each in (earlier, now))
        if old != new and key.startswith("--"):
            changes.append(f"{option(key[2:].replace('-', '_'))} was {old} and is now {new}")
        elif old != new:
            changes.append(f"{key} changed")
    return changes
