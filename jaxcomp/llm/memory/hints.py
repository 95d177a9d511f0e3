"""Says why a job does not fit, and finds the options with which it would."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxcomp.llm.memory import placement
from jaxcomp.llm.memory.placement import Placement
from jaxcomp.llm.memory.units import size
from jaxcomp.llm.settings import Job
from jaxcomp.spelling import option

_MOST_DEVICES, _SHORTEST = 64, 128


class Excess(NamedTuple):
    """A peak that is above its limit, and the option that sets the limit."""

    where: str
    peak: int
    limit: int
    option: str


def problem(job: Job, placed: Placement) -> str | None:
    """Returns why the job cannot run, with hints, or None if it can."""
    lacks_text = job.samples and not job.has_text and not placed.schedule.writing_rows
    text = option("calibration", "FILE")
    if found := excesses(job, placed.peak_host, placed.peak_device):
        return explained(found, [*_hints(job)], f"{text} and " if lacks_text else "")
    return without_text(job, text) if lacks_text else None


def explained(found: list[Excess], hints: list[str], also: str = "") -> str:
    needs = " and ".join(
        f"{size(each.peak)} {each.where}, where the limit is {size(each.limit)}" for each in found
    )
    raised = (option(each.option, f"{-(-each.peak // 2**20)}MiB") for each in found)
    hints = [*hints, f"{' and '.join(raised)}, if the machine has that much"]
    return f"This job needs {needs}. It would fit with {also}one of: {'; '.join(hints)}."


def without_text(job: Job, hint: str) -> str:
    cause = "too large to write its own calibration text in this memory"
    cause = "on several hosts, and cannot write its own text" if job.hosts > 1 else cause
    return f"The model is {cause}. The job fits with {hint}."


def excesses(job: Job, host: int, device: int) -> list[Excess]:
    host_option = "memory_limit" if job.machine.platform == "cpu" else "host_memory_limit"
    peaks = (
        ("on each device", device, job.machine.device_limit, "memory_limit"),
        ("on the host", host, job.machine.host_limit, host_option),
    )
    return [
        Excess(where, peak, limit, name)
        for where, peak, limit, name in peaks
        if limit is not None and peak > limit
    ]


def _hints(job: Job) -> Iterator[str]:
    """Each change of one option with which the job fits."""

    def fits(changed: Job) -> bool:
        placed = placement.place(changed, 0)
        return not excesses(changed, placed.peak_host, placed.peak_device)

    recipe, replace = job.recipe, dataclasses.replace
    if job.layer_parallel and fits(replace(job, layer_parallel=False)):
        yield option("layer_parallel", False)
    counts = (2**i for i in range(_MOST_DEVICES.bit_length()) if 2**i % job.hosts == 0)
    if count := next((count for count in counts if fits(replace(job, devices=count))), None):
        yield option("devices", count)
    if recipe.correction and fits(replace(job, recipe=replace(recipe, correction=0.0))):
        yield option("fast", True)
    if recipe.tune and fits(replace(job, recipe=replace(recipe, tune=0))):
        yield option("tune", False)
    lengths = (job.length >> i for i in range(1, (job.length // _SHORTEST).bit_length()))
    if length := next((length for length in lengths if fits(replace(job, length=length))), None):
        yield option("length", length)
    rtn = replace(recipe, method="rtn", act_order=False, search=False, correction=0.0, tune=0)
    samples = job.samples if rtn.needs_data else 0
    if recipe.method != "rtn" and fits(replace(job, recipe=rtn, samples=samples)):
        yield option("method", "rtn")
