"""Decides where activations wait, and finds the peaks of memory that follow."""

import math
import sys
from typing import NamedTuple

from jaxcomp.llm.memory import constants, estimates
from jaxcomp.llm.memory.estimates import BLOCK_STAGES, CACHED, PROGRESS, RUNTIME, Estimates, Part
from jaxcomp.llm.memory.quantity import named
from jaxcomp.llm.settings import Job


class Schedule(NamedTuple):
    """What a job takes from its plan.

    Attributes:
      device_room: the bytes of each device's activations that may wait on it.
      host_room: those that may wait on its host. The rest are offloaded to disk.
      writing_rows: how many sequences the model writes at once, or 0 if it writes none.
    """

    device_room: int
    host_room: int
    writing_rows: int


class Placement(NamedTuple):
    """A job's memory. `stages` names the parts that are in memory together."""

    schedule: Schedule
    parts: list[Part]
    stages: dict[str, list[str]]
    peak_host: int
    peak_device: int


def place(job: Job, writing_rows: int) -> Placement:
    """Puts as many activations as there is room for on the devices, and then on the host."""
    machine, local, on_cpu = job.machine, job.devices // job.hosts, job.machine.platform == "cpu"
    sizes, stages = Estimates(job), estimates.stages(job, writing_rows > 0)
    parts = sizes.parts(writing_rows)

    def total(stage: str, place: str) -> int:
        return sum(math.ceil(parts[n].size) for n in stages[stage] if parts[n].place == place)

    def host(stage: str) -> int:
        shared = total(stage, "device") * (local if stage in BLOCK_STAGES else 1) if on_cpu else 0
        return math.ceil(parts[RUNTIME].size) + total(stage, "host") + shared

    # How much of the activations exists in each stage that has any.
    in_blocks = [stage for stage in stages if stage in BLOCK_STAGES]
    share = dict.fromkeys(in_blocks, 1.0) | {"embedding": sizes.embedded_share()}
    host_room = min(int(_room(machine.host_limit, host(s)) / local / share[s]) for s in share)
    device_room = _room(machine.device_limit, max(total(s, "device") for s in in_blocks))
    if on_cpu:  # The host's memory is the devices'.
        device_room, host_room = host_room, 0
    cached = math.ceil(parts[CACHED].size)
    on_device = min(device_room, cached)
    on_host = min(host_room, cached - on_device)
    waiting = local * (on_device if on_cpu else on_host)

    listed = {RUNTIME, CACHED, PROGRESS}.union(*stages.values())
    shown = [part for name, part in parts.items() if name in listed]
    devices = named("local_devices", local, "devices on each host")
    if on_host:
        size = named("on_host", on_host, "bytes of a device's activations that wait on its host")
        shown.append(Part("spilled to host", "host", devices * size))
    if on_disk := cached - on_device - on_host:
        size = named("on_disk", on_disk, "bytes of a device's activations that wait on disk")
        shown.append(Part("spilled to disk", "disk", devices * size))
    return Placement(
        schedule=Schedule(device_room, host_room, writing_rows),
        parts=shown,
        stages={s: [RUNTIME, *[CACHED] * (s in share), *names] for s, names in stages.items()},
        peak_host=math.ceil(max(host(s) + share.get(s, 0) * waiting for s in stages)),
        peak_device=math.ceil(
            max(total(s, "device") + share.get(s, 0) * on_device for s in stages)
        ),
    )


def _room(limit: int | None, used: int) -> int:
    return sys.maxsize if limit is None else max(int(constants.FILL * limit) - used, 0)
