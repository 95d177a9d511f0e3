"""What a quantization will need, and how that is shown."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import rich.console
import rich.table

from jaxcomp.llm import display
from jaxcomp.llm.display import Rows
from jaxcomp.llm.memory.placement import Schedule
from jaxcomp.llm.memory.quantity import Symbol
from jaxcomp.llm.memory.timing import Duration
from jaxcomp.llm.memory.units import duration, size


class Term(NamedTuple):
    """Bytes on each "device", on each "host", or on its "disk", and the arithmetic behind them."""

    name: str
    place: str
    formula: str
    numbers: str
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What a job will need. Print it for the verdict, or `explain()` for the formulas.

    Attributes:
      peak_host_bytes: the peak resident size of each process. On a CPU it includes the devices'.
      peak_device_bytes: the peak on each device.
      disk_bytes: the result, the saved progress and the spilled activations, beside the source.
      output_bytes: the result alone.
      host_limit_bytes: what each process may use, if that is known.
      device_limit_bytes: what each device may use, or None on a CPU.
      problem: why the job cannot run, and with which options it would. None if it fits.
      terms: each has a `name`, a `place`, a `formula`, its `numbers` and its `bytes`.
      stages: the names of the terms that are in memory together.
      symbols: the `value` and `meaning` of each name in the formulas.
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
    # These two are for jaxcomp's own use. The second is a function, as it may time a product.
    schedule: Schedule
    timing: Callable[[], Duration] = dataclasses.field(compare=False)

    @property
    def fits(self) -> bool:
        """Whether the job can run within the limits."""
        return self.problem is None

    @property
    def seconds(self) -> float:
        """An estimate of the job's time, from its FLOPs and the speed of a device.

        For this machine, the first use times a matrix product for a fraction of a second. For a
        named `platform` the speed is nominal. The figures for accelerators are rough.
        """
        return sum(self.timing().steps.values())

    def as_dict(self) -> dict[str, Any]:
        """Returns what `jaxcomp plan --json` prints."""
        return {k: v for k, v in vars(self).items() if k not in ("schedule", "timing")} | {
            "fits": self.fits,
            "seconds": round(self.seconds, 1),
            "terms": [term._asdict() for term in self.terms],
            "symbols": {name: symbol._asdict() for name, symbol in self.symbols.items()},
        }

    def explain(self) -> str:
        """Returns the printed plan, and then each term's formula and each step's time."""
        return "\n\n".join([str(self), *map(_wrapped, self._details())])

    def __str__(self) -> str:
        return f"{self._verdict()}\n\n{display.text_table(self._totals())}\n\n{self._caveat()}"

    def __repr__(self) -> str:
        return f"<Plan that {'fits' if self.fits else 'does not fit'}: {needs(self)}>"

    def _repr_html_(self) -> str:
        details = "".join(map(display.html_table, self._details()))
        return (
            f"<div>{display.html_lines([self._verdict()])}{display.html_table(self._totals())}"
            f"{display.html_lines([self._caveat()])}"
            f"<details><summary>Formulas</summary>{details}</details></div>"
        )

    def _verdict(self) -> str:
        return "It fits." if self.problem is None else f"It does not fit. {self.problem}"

    def _caveat(self) -> str:
        return f"The time is an estimate, from {self.timing().basis}."

    def _totals(self) -> Rows:
        def limit(count: int | None) -> str:
            return "" if count is None else size(count)

        return [
            ("", "Needed", "Limit"),
            ("Time", f"about {duration(self.seconds)}", ""),
            ("Peak host memory", size(self.peak_host_bytes), limit(self.host_limit_bytes)),
            ("Peak per device", size(self.peak_device_bytes), limit(self.device_limit_bytes)),
            ("Disk", size(self.disk_bytes), ""),
            ("Output", size(self.output_bytes), ""),
        ]

    def _details(self) -> list[Rows]:
        terms = [(t.name, t.place, size(t.bytes), t.formula, t.numbers) for t in self.terms]
        symbols = [(name, f"{s.value:,}", s.meaning) for name, s in self.symbols.items()]
        steps = [(step, duration(s)) for step, s in self.timing().steps.items()]
        return [
            [("Term", "On each", "Size", "Formula", "Numbers"), *terms],
            [("Symbol", "Value", "Meaning"), *symbols],
            [("Stage", "Terms"), *((name, ", ".join(each)) for name, each in self.stages.items())],
            [("Step", "Time"), *steps],
        ]


def _wrapped(rows: Rows) -> str:
    """A table whose long cells take several lines."""
    table = rich.table.Table(*rows[0], box=None, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*row)
    text = io.StringIO()
    rich.console.Console(
        file=text, width=130, markup=False, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def needs(plan: Plan) -> str:
    """A plan's memory and disk in one phrase, for which nothing is timed."""
    host, device, disk = map(size, (plan.peak_host_bytes, plan.peak_device_bytes, plan.disk_bytes))
    return f"{host} on the host, {device} on each device, and {disk} of disk"
