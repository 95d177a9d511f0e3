"""Runs each command, and prints its result."""

import argparse
import json
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxcomp.cli import terminal
from jaxcomp.llm import generation, output, quantization, scoring
from jaxcomp.ptq.recipe import Recipe

_MOST_NOTES = 5


def run(args: argparse.Namespace) -> None:
    command = {"quantize": _quantize, "evaluate": _evaluate, "generate": _generate}[args.command]
    with terminal.messages():
        try:
            print(command(args))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            cure = (
                "--max-tokens" if args.command == "generate" else "--length, or use fewer sequences"
            )
            raise OSError(f"The device ran out of memory. Lower {cure}.") from error


def _quantize(args: argparse.Namespace) -> str:
    options = "group_size", "fast", "act_order", "search", "correction", "smooth", "damping"
    report = quantization.quantize(
        args.model,
        args.out,
        Recipe.of(args.scheme, args.method, **{name: getattr(args, name) for name in options}),
        text=args.calibration,
        samples=args.samples,
        length=args.length,
        ignore=args.ignore,
        seed=args.seed,
        track=terminal.track,
    )
    return "\n".join(_digest(report, args.out))


def _digest(report: Mapping[str, Any], out: Path) -> Iterator[str]:
    layers, settings, quality = report["layers"], report["settings"], report["quality"]
    yield (
        f"Wrote {out}: {len(layers)} layers in {settings['scheme']} by {settings['method']}, "
        f"{report['bytes'] / 1e6:,.1f} MB from {report['original_bytes'] / 1e6:,.1f} MB."
    )
    if tokens := report["calibration"]["tokens"]:
        yield f"Calibrated on {tokens:,} tokens."
    if quality:
        kind = "held-out" if quality["held_out"] else "calibration"
        yield (
            f"On {quality['tokens']:,} {kind} tokens: "
            f"KL {quality['kl']:.4f}, perplexity {quality['perplexity']:.2f} "
            f"(float {quality['reference_perplexity']:.2f})."
        )
    if shares := {
        row["name"]: row["error"] / row["rtn_error"] for row in layers if row["rtn_error"]
    }:
        worst = max(shares, key=shares.__getitem__)
        yield (
            f"Layer error against plain rounding: median {statistics.median(shares.values()):.2f}, "
            f"worst {shares[worst]:.2f} ({worst})."
        )
    notes = [f"{row['name']}: {row['note']}." for row in layers if row["note"]]
    yield from notes[:_MOST_NOTES]
    if len(notes) > _MOST_NOTES:
        yield f"{len(notes) - _MOST_NOTES} more layers have notes."
    yield f"The report is {out / output.REPORT}."


def _evaluate(args: argparse.Namespace) -> str:
    settings = args.text, args.reference, args.windows, args.length
    scores = scoring.evaluate(args.model, *settings, track=terminal.track)._asdict()
    if args.json:
        return json.dumps(scores)
    lines = (f"{key} {round(value, 5)}" for key, value in scores.items() if value is not None)
    return "\n".join(lines)


def _generate(args: argparse.Namespace) -> str:
    settings = args.max_tokens, args.temperature, args.seed
    return generation.generate(args.model, args.prompt, *settings, chat=not args.raw)
