"""Decides whether a job fits, where its activations wait, and what would make it fit."""

import dataclasses
import io
import math
from collections.abc import Iterator
from typing import Any

import rich.console
import rich.table

from jaxcomp.llm.data import calibration
from jaxcomp.llm.memory import estimates
from jaxcomp.llm.memory.estimates import Symbol, Term
from jaxcomp.llm.settings import Job

_CACHED = "cached activations"
# Activations fill only this share of a limit, since the other terms may be slightly low.
_FILL = 0.95
_MOST_ROWS, _MOST_DEVICES, _SHORTEST = 64, 64, 128
# A larger model does not write text merely to measure KL on.
_LARGEST_TO_CHECK = 2**31


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `jaxcomp quantize` will need. Print it to see the formulas.

    Attributes:
      peak_host_bytes: the peak resident size of each process. On a CPU it includes the devices'.
      peak_device_bytes: the peak on each device.
      disk_bytes: the result, the saved progress and the spilled activations, beside the source.
      output_bytes: the result alone.
      host_limit_bytes: what each process may use, if that is known.
      device_limit_bytes: what each device may use, or None on a CPU.
      problem: why the job cannot run, and which options would cure that. None if it fits.
      terms: each has a `name`, a `place`, a `formula`, its `numbers` and its `bytes`.
      stages: the names of the terms that are in memory together.
      symbols: the `value` and `meaning` of each letter in the formulas.
    """

    peak_host_bytes: int
    peak_device_bytes: int
    disk_bytes: int
    output_bytes: int
    host_limit_bytes: int | None
    device_limit_bytes: int | None
    problem: str | None
    terms: list[Term]
    stages: dict[str, list[str]]
    symbols: dict[str, Symbol]
    # The bytes of each device's activations that may wait on it, and on its host.
    _rooms: tuple[int, int]
    # How many sequences the model writes at once, or 0 if it writes none.
    _writing_rows: int

    @property
    def fits(self) -> bool:
        """Whether the job can run within the limits."""
        return self.problem is None

    def as_dict(self) -> dict[str, Any]:
        """Returns what `jaxcomp plan --json` prints."""
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return public | {
            "fits": self.fits,
            "terms": [term._asdict() for term in self.terms],
            "symbols": {name: symbol._asdict() for name, symbol in self.symbols.items()},
        }

    def _headline(self) -> str:
        host, device, disk = map(
            _size, (self.peak_host_bytes, self.peak_device_bytes, self.disk_bytes)
        )
        return f"The plan: {host} on the host, {device} on each device, and {disk} of disk."

    def __str__(self) -> str:
        def limit(size: int | None) -> str:
            return f"of {_size(size)}" if size else ""

        sizes = [(t.name, t.place, _size(t.bytes), t.formula, t.numbers) for t in self.terms]
        tables: list[list[Any]] = [
            [("Term", "On each", "Size", "Formula", "Numbers"), *sizes],
            [("Symbol", "Value", "Meaning")]
            + [(name, f"{value:,}", meaning) for name, (value, meaning) in self.symbols.items()],
            [("Stage", "Terms"), *((name, ", ".join(each)) for name, each in self.stages.items())],
            [
                ("Total", "Size", "Limit"),
                ("Peak host memory", _size(self.peak_host_bytes), limit(self.host_limit_bytes)),
                ("Peak per device", _size(self.peak_device_bytes), limit(self.device_limit_bytes)),
                ("Disk", _size(self.disk_bytes), ""),
                ("Output", _size(self.output_bytes), ""),
            ],
        ]
        console = rich.console.Console(file=(text := io.StringIO()), width=130, markup=False)
        for headings, *rows in tables:
            table = rich.table.Table(*headings, box=None, pad_edge=False)
            for row in rows:
                table.add_row(*row)
            console.print(table, "")
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        return "\n".join([*lines, self.problem or "It fits."])


def _size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def make(job: Job) -> Plan:
    rows = _writing_rows(job)
    plan = _place(job, rows)
    lacks_text = job.samples and not job.has_text and not rows
    if shortfall := _shortfall(plan):
        cures = "; ".join(_cures(job, plan))
        both = "--calibration FILE and " if lacks_text else ""
        problem = f"This job needs {shortfall}. It would fit with {both}one of: {cures}."
        return dataclasses.replace(plan, problem=problem)
    if lacks_text:
        cause = "too large to write its own calibration text in this memory"
        cause = "on several hosts, and cannot write its own text" if job.hosts > 1 else cause
        problem = f"The model is {cause}. The job fits with --calibration FILE."
        return dataclasses.replace(plan, problem=problem)
    return plan


def _writing_rows(job: Job) -> int:
    if job.has_text or job.hosts > 1:
        return 0
    most = min(job.samples + calibration.HELD_OUT, _MOST_ROWS)
    # With fewer, one block at a time also has a cache for the whole batch.
    for rows in range(most, min(-(-most // job.config.depth), most - 1), -1):
        found = estimates.terms(job, estimates.symbols(job), rows)
        size, limit = found["own text"].bytes, job.machine.device_limit
        if job.machine.platform == "cpu":
            size, limit = size + found["runtime"].bytes, job.machine.host_limit
        if size <= _FILL * (limit or math.inf) and (job.samples or size <= _LARGEST_TO_CHECK):
            return rows
    return 0


def _place(job: Job, writing_rows: int) -> Plan:
    """Puts as many activations as there is room for on the devices, and then on the host."""
    machine, local = job.machine, job.devices // job.hosts
    symbols, stages = estimates.symbols(job), estimates.stages(job, writing_rows > 0)
    found, on_cpu = estimates.terms(job, symbols, writing_rows), machine.platform == "cpu"
    in_blocks = [stage for stage, names in stages.items() if "block weights" in names]

    def total(stage: str, place: str) -> int:
        return sum(found[name].bytes for name in stages[stage] if found[name].place == place)

    def host(stage: str) -> int:
        shared = total(stage, "device") * (local if stage in in_blocks else 1) if on_cpu else 0
        return found["runtime"].bytes + total(stage, "host") + shared

    def room(limit: int | None, used: int, sharers: int, wanted: int) -> int:
        return (
            wanted if limit is None else min(max(int(_FILL * limit) - used, 0) // sharers, wanted)
        )

    cached, device_used = found[_CACHED].bytes, max(total(stage, "device") for stage in in_blocks)
    # The embedding is in memory while the first activations are made.
    first = symbols["a"].value * symbols["h"].value / symbols["c"].value
    host_used = max(map(host, in_blocks))
    on_device = 0 if on_cpu else room(machine.device_limit, device_used, 1, cached)
    on_host = room(machine.host_limit, host_used, local, cached - on_device)
    early = room(machine.host_limit, host("embedding"), local, cached)
    on_host = min(on_host, int(early / first))
    on_disk = cached - on_device - on_host
    if on_cpu:  # The host's memory is the devices'.
        on_device, on_host = on_host, 0

    share = dict.fromkeys(in_blocks, 1.0) | {"embedding": first}
    waiting = local * (on_device if on_cpu else on_host)
    peak_host = max(host(stage) + share.get(stage, 0) * waiting for stage in stages)
    peak_device = max(total(stage, "device") + share.get(stage, 0) * on_device for stage in stages)

    listed = {name for names in stages.values() for name in names} | {
        "runtime",
        "progress",
        _CACHED,
    }
    shown = [term for name, term in found.items() if name in listed]
    for place, size in (("host", on_host), ("disk", on_disk)):
        if size:
            formula = f"{_CACHED} that spill here, from {local} device{'s' * (local > 1)}"
            shown.append(
                Term(f"spilled to {place}", place, formula, f"{local} * {size}", local * size)
            )
    output = estimates.output_bytes(job)
    return Plan(
        math.ceil(peak_host),
        math.ceil(peak_device),
        output + found["progress"].bytes + local * on_disk,
        output,
        machine.host_limit,
        machine.device_limit,
        None,
        shown,
        {name: ["runtime", *[_CACHED] * (name in share), *each] for name, each in stages.items()},
        symbols,
        (on_device, on_host),
        writing_rows,
    )


def _shortfall(plan: Plan) -> str:
    peaks = (
        ("on each device", plan.peak_device_bytes, plan.device_limit_bytes),
        ("on the host", plan.peak_host_bytes, plan.host_limit_bytes),
    )
    return " and ".join(
        f"{_size(peak)} {place}, where the limit is {_size(limit)}"
        for place, peak, limit in peaks
        if limit and peak > limit
    )


def _cures(job: Job, plan: Plan) -> Iterator[str]:
    def fits(**changes: Any) -> bool:
        return not _shortfall(_place(dataclasses.replace(job, **changes), 0))

    recipe = job.recipe
    if job.layer_parallel and fits(layer_parallel=False):
        yield "no --layer-parallel"
    counts = (2**i for i in range(_MOST_DEVICES.bit_length()) if 2**i % job.hosts == 0)
    if count := next((count for count in counts if fits(devices=count)), None):
        yield f"--devices {count}"
    if recipe.correction and fits(recipe=dataclasses.replace(recipe, correction=0.0)):
        yield "--fast"
    lengths = (job.length >> i for i in range(1, (job.length // _SHORTEST).bit_length()))
    if length := next((length for length in lengths if fits(length=length)), None):
        yield f"--length {length}"
    rtn = dataclasses.replace(recipe, method="rtn", act_order=False, search=False, correction=0.0)
    if recipe.method != "rtn" and fits(recipe=rtn, samples=job.samples * rtn.needs_data):
        yield "--method rtn"
    host_option = "--memory-limit" if job.machine.platform == "cpu" else "--host-memory-limit"
    limits = (
        ("--memory-limit", plan.peak_device_bytes, plan.device_limit_bytes),
        (host_option, plan.peak_host_bytes, plan.host_limit_bytes),
    )
    raised = (
        f"{name} {-(-peak // 2**20)}MiB" for name, peak, limit in limits if limit and peak > limit
    )
    yield f"{' '.join(raised)}, if the machine has that much"
