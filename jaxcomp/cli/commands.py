"""Runs each command, and prints its result."""

import argparse
import json
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxcomp import memory
from jaxcomp.cli import kernels, processes, terminal
from jaxcomp.llm import malloc, scoring
from jaxcomp.llm.io import checksums, files
from jaxcomp.llm.job.run import quantize
from jaxcomp.llm.models import generation
from jaxcomp.ptq.recipe import Recipe

_MOST_NOTES = 5
_CURES = {"generate": "--max-tokens", "quantize": "--memory-limit"}
_MODELS, _PATHS = ("model", "reference"), ("out", "calibration", "text")
_RECIPE = "group_size", "fast", "act_order", "search", "correction", "smooth", "damping"
_JOB = (
    "samples",
    "length",
    "ignore",
    "devices",
    "layer_parallel",
    "memory_limit",
    "host_memory_limit",
)


def run(args: argparse.Namespace) -> None:
    commands = {
        "quantize": _quantize,
        "plan": _plan,
        "evaluate": _evaluate,
        "generate": _generate,
        "kernels": lambda _: kernels.run(),
    }
    for name in _MODELS:
        if given := getattr(args, name, None):
            files.local(given)
    for name in _PATHS:
        if given := getattr(args, name, None):
            setattr(args, name, files.local(given))
    with terminal.messages():
        try:
            terminal.show(commands[args.command](args))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                cure = _CURES.get(args.command, "--length, or use fewer sequences")
                raise OSError(f"The device ran out of memory. Lower {cure}.") from error
            if jax.process_count() == 1:
                raise
            cause = str(error).partition("\n")[0]
            raise OSError(
                f"A host failed. Run the command again on all of them. {cause}"
            ) from error


def _options(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _quantize(args: argparse.Namespace) -> str:
    recipe = Recipe.of(args.scheme, args.method, **_options(args, _RECIPE))
    malloc.use_one_arena()
    processes.start(args)
    options = _options(args, (*_JOB, "column", "seed", "restart"))
    report = quantize(
        args.model, args.out, recipe, text=args.calibration, track=terminal.track, **options
    )
    if report is None:
        return f"Host {jax.process_index()} is done. Host 0 wrote the model."
    return "\n".join(_digest(report, args.out))


def _plan(args: argparse.Namespace) -> str:
    options = _options(
        args, ("scheme", "method", "calibration", "hosts", "platform", *_RECIPE, *_JOB)
    )
    plan = memory.plan_quantization(args.model, **options)
    return json.dumps(plan.as_dict()) if args.json else str(plan)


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
    yield f"The report is {out / checksums.REPORT}."


def _evaluate(args: argparse.Namespace) -> str:
    settings = args.text, args.reference, args.windows, args.length
    scores = scoring.evaluate(
        args.model, *settings, track=terminal.track, column=args.column
    )._asdict()
    if args.json:
        return json.dumps(scores)
    lines = (f"{key} {round(value, 5)}" for key, value in scores.items() if value is not None)
    return "\n".join(lines)


def _generate(args: argparse.Namespace) -> str:
    settings = args.max_tokens, args.temperature, args.seed
    return generation.generate(args.model, args.prompt, *settings, chat=not args.raw)
