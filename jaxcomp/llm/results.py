"""What `quantize` and `evaluate` return. Each prints as text, and shows as HTML in a notebook."""

import collections
import copy
import dataclasses
import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxcomp.llm import display
from jaxcomp.llm.io.checksums import REPORT
from jaxcomp.llm.io.hub import GGUF
from jaxcomp.ptq.report import LayerReport

_MOST_NOTES = 5
# The first number in a layer's name is its block's.
_IN_BLOCK = re.compile(r"\.(\d+)\.([^[]+)")
_CHART = "Mean squared error of each layer's output, by block"


class Score(NamedTuple):
    """How one model did on a text. The last four fields are None without a reference.

    Attributes:
      model: its name or folder.
      bytes: the size of its tensors.
      tokens: how many it predicted.
      perplexity: on those tokens.
      reference_perplexity: that of the reference.
      kl: the mean KL divergence from the reference, in nats a token.
      kl_standard_error: from the spread between sequences. None if there was only one.
      top1_agreement: the share of tokens at which its likeliest token is the reference's.
    """

    model: str
    bytes: int
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """Several models' scores on the same tokens. It prints as a table.

    Attributes:
      scores: one for each model, in the order given.
      reference: the reference's own score, or None.
    """

    scores: tuple[Score, ...]
    reference: Score | None = None

    def as_dict(self) -> dict[str, Any]:
        """Returns what `jaxcomp evaluate --json` prints. A lone model's keys are at the top too."""
        models = [score._asdict() for score in self.scores]
        reference = None if self.reference is None else self.reference._asdict()
        return (models[0] if len(models) == 1 else {}) | {"models": models, "reference": reference}

    def _rows(self) -> list[list[str]]:
        rows = [["model", "size", "perplexity", "KL", "standard error", "top-1 agreement"]]
        scores = list(self.scores)
        if self.reference is not None:
            scores.insert(0, self.reference._replace(model=f"{self.reference.model} (reference)"))
        for score in scores:
            figures = (
                (score.perplexity, ".3f"),
                (score.kl, ".5f"),
                (score.kl_standard_error, ".5f"),
                (score.top1_agreement, ".1%"),
            )
            cells = ("" if value is None else format(value, form) for value, form in figures)
            rows.append([score.model, display.megabytes(score.bytes), *cells])
        return [row[:3] for row in rows] if self.reference is None else rows

    def _footer(self) -> str:
        return f"Scored on {self.scores[0].tokens:,} tokens."

    def __repr__(self) -> str:
        return f"{display.text_table(self._rows())}\n{self._footer()}"

    def _repr_html_(self) -> str:
        return display.html_table(self._rows()) + display.html_lines([self._footer()])


class Report:
    """What `quantize` or `compress` wrote. It prints as a summary, with a chart of errors by depth.

    It also stands for its folder wherever a path is taken, as in `evaluate([report], ...)`.

    Attributes:
      out: the folder.
      bytes: the size of the result's tensors, or of a GGUF file.
      original_bytes: the size of the float model's.
      layers: for each quantized layer, its `name`, `method`, `error`, `rtn_error`, `note`,
        `tokens` and `scheme`. An expert has its own, with its number in brackets.
      quality: the score against the float model, or None if there was no text to score.
    """

    def __init__(self, out: Path, content: Mapping[str, Any]) -> None:
        self._content = content
        self.out: Path = out
        self.bytes: int = content["bytes"]
        self.original_bytes: int = content["original_bytes"]
        self.layers: list[LayerReport] = [
            LayerReport(**_fields(row, LayerReport._fields)) for row in content["layers"]
        ]
        self.quality: Score | None = None
        if (quality := content["quality"]) is not None:
            self.quality = Score(str(out), self.bytes, **_fields(quality, Score._fields))

    def as_dict(self) -> dict[str, Any]:
        """Returns the content of jaxcomp-report.json."""
        return copy.deepcopy(dict(self._content))

    def __fspath__(self) -> str:
        return str(self.out)

    def _summary(self) -> Iterator[str]:
        settings = self._content["settings"]
        schemes = collections.Counter(layer.scheme or settings["scheme"] for layer in self.layers)
        is_mixed, first = len(schemes) > 1, next(iter(schemes), "").partition(":")[0]
        written = self.out / GGUF if GGUF in self._content.get("sha256", ()) else self.out
        yield (
            f"Wrote {written}: {len(self.layers)} layers "
            f"in {'mixed schemes' if is_mixed else first} by "
            f"{settings['method']}{' and tuning' * ('tune' in settings)}, "
            f"{display.megabytes(self.bytes)} from "
            f"{display.megabytes(self.original_bytes)}."
        )
        if is_mixed:
            yield f"Layers: {', '.join(f'{n} in {name}' for name, n in schemes.most_common())}."
        if (training := self._content.get("training")) is not None:
            stages = (f"{kl:.4f} {stage}" for stage, kl in training["kl"].items())
            yield (
                f"It keeps {training['share']:.1%} of the blocks' parameters, after "
                f"{training['steps']:,} steps on {training['tokens']:,} tokens of text. Held-out "
                f"KL on the way: {', '.join(stages)}."
            )
        if tokens := self._content["calibration"]["tokens"]:
            yield f"Calibrated on {tokens:,} tokens."
        if counts := [x.tokens for x in self.layers if x.name[-1] == "]" and x.tokens is not None]:
            yield (
                f"An expert saw from {min(counts):,} to {max(counts):,} tokens, and the median "
                f"{statistics.median_low(counts):,}, counting those that also ran as first tokens."
            )
        if (score := self.quality) is not None:
            kind = "held-out" if self._content["quality"]["held_out"] else "calibration"
            error, agreement = score.kl_standard_error, score.top1_agreement
            yield (
                f"On {score.tokens:,} {kind} tokens: KL {score.kl:.4f}"
                + ("" if error is None else f" (standard error {error:.4f})")
                + ("" if agreement is None else f", top-1 agreement {agreement:.1%}")
                + f", perplexity {score.perplexity:.2f} (float {score.reference_perplexity:.2f})."
            )
        if shares := {
            layer.name: layer.error / layer.rtn_error
            for layer in self.layers
            if layer.error is not None and layer.rtn_error
        }:
            worst, median = max(shares, key=shares.__getitem__), statistics.median(shares.values())
            yield (
                f"Layer error against plain rounding: median {median:.2f}, "
                f"worst {shares[worst]:.2f} ({worst})."
            )
        notes = [f"{layer.name}: {layer.note}." for layer in self.layers if layer.note]
        notes += [f"{name}: {note}." for name, note in self._content.get("left_float", {}).items()]
        yield from notes[:_MOST_NOTES]
        if len(notes) > _MOST_NOTES:
            yield f"{len(notes) - _MOST_NOTES} more layers have notes."
        yield f"The report is {self.out / REPORT}."

    def _errors(self) -> display.Series:
        """Each kind of layer's error in each block. That of experts is their median."""
        found: dict[str, dict[int, list[float]]] = {}
        for layer in self.layers:
            if match := _IN_BLOCK.search(layer.name):
                errors = found.setdefault(match[2], {}).setdefault(int(match[1]), [])
                errors += [] if layer.error is None else [layer.error]
        blocks = range(1 + max(map(max, found.values()), default=0))
        return {
            kind: [statistics.median(own[n]) if own.get(n) else None for n in blocks]
            for kind, own in found.items()
        }

    def __repr__(self) -> str:
        lines = list(self._summary())
        if display.has_points(errors := self._errors()):
            lines.insert(0, display.text_chart(_CHART, errors) + "\n")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        errors = self._errors()
        chart = display.svg_chart(_CHART, errors) if display.has_points(errors) else ""
        return display.html_lines(self._summary()) + chart


def _fields(stored: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """A stored report may have more keys than these, or lack the newer ones."""
    return {name: stored[name] for name in names if name in stored}
