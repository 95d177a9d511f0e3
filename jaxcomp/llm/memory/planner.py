"""Puts a job's plan together."""

import functools
import math
import re
from collections.abc import Mapping

from jaxcomp.llm.data import calibration, own_text
from jaxcomp.llm.memory import constants, hints, placement, quantity, timing
from jaxcomp.llm.memory.estimates import Estimates, Part
from jaxcomp.llm.memory.plan import Plan, Term
from jaxcomp.llm.memory.quantity import Symbol
from jaxcomp.llm.settings import Job

# A larger model does not write text merely to measure KL on.
_LARGEST_TO_CHECK = 2**31


def make(job: Job) -> Plan:
    """Plans a job from its shapes alone. Nothing runs on a device."""
    rows, formats = writing_rows(job), job.formats
    placed = placement.place(job, rows)
    output = job.kind.nbytes(job.config, formats, job.dtype) + job.overhead
    # Shards are joined into one file, and packed tables are also kept with the progress.
    shape = job.config.vocabulary, job.config.hidden
    staged = output * job.kind.IS_ONE_FILE + sum(
        x.nbytes(shape, job.dtype) for x in job.tables.values()
    )
    terms, symbols = described(placed.parts, {})
    return Plan(
        peak_host_bytes=placed.peak_host,
        peak_device_bytes=placed.peak_device,
        disk_bytes=output + staged + sum(term.bytes for term in terms if term.place == "disk"),
        output_bytes=output,
        host_limit_bytes=job.machine.host_limit,
        device_limit_bytes=job.machine.device_limit,
        problem=hints.problem(job, placed),
        terms=terms,
        stages=placed.stages,
        symbols=symbols,
        schedule=placed.schedule,
        timing=functools.partial(timing.estimate, job, rows, output),
    )


def writing_rows(job: Job) -> int:
    """The most sequences that the model has the memory to write at once."""
    if job.has_text or job.hosts > 1:
        return 0
    sizes, most = Estimates(job), min(max(job.samples, calibration.HELD_OUT), own_text.WIDEST)
    used, limit = 0.0, job.machine.device_limit
    if job.machine.platform == "cpu":
        used, limit = sizes.runtime().size, job.machine.host_limit
    room = math.inf if limit is None else constants.FILL * limit
    room = room if job.samples else min(room, _LARGEST_TO_CHECK)
    return next((n for n in range(most, 0, -1) if used + sizes.own_text(n).size <= room), 0)


def described(
    parts: list[Part], known: Mapping[str, Symbol]
) -> tuple[list[Term], dict[str, Symbol]]:
    """Describes the parts. Where they come from different layers, a name gets a suffix."""
    terms, symbols = [], dict(known)
    for part in parts:
        description = quantity.describe(part.size)
        formula = description.formula
        for name, symbol in description.symbols.items():
            free, count = name, 1
            while symbols.get(free, symbol) != symbol:
                count += 1
                free = f"{name}{count}"
            symbols[free], formula = symbol, re.sub(rf"\b{name}\b", free, formula)
        terms.append(
            Term(part.name, part.place, formula, description.numbers, math.ceil(part.size))
        )
    return terms, symbols
