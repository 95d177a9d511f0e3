"""Runs each command by calling `jaxcomp.llm`, and prints its result."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxcomp import spelling
from jaxcomp.cli import processes
from jaxcomp.llm import api, malloc, options, progress
from jaxcomp.llm.io import files
from jaxcomp.ptq.options import listed
from jaxcomp.ptq.recipe import Recipe

_FILES = "out", "calibration", "data", "text"


def run(args: argparse.Namespace) -> None:
    commands: dict[str, Callable[[argparse.Namespace], str]] = {
        "quantize": functools.partial(_write, api.quantize, options.JobOptions),
        "compress": functools.partial(_write, api.compress, options.CompressOptions),
        "plan": _plan,
        "evaluate": _evaluate,
        "generate": _generate,
        "kernels": _kernels,
    }
    for name in _FILES:
        if (given := getattr(args, name, None)) is not None:
            setattr(args, name, files.local(given))
    with spelling.as_flags(), progress.messages(getattr(args, "quiet", False)):
        _show(commands[args.command](args))


def _keywords(args: argparse.Namespace, kind: type) -> dict[str, Any]:
    return {option.name: getattr(args, option.name) for option in listed(kind)}


def _write(verb: Callable[..., object], kind: type, args: argparse.Namespace) -> str:
    keywords = _keywords(args, kind)
    Recipe.of(kind(**keywords))  # A mistake should not wait for other hosts.
    malloc.use_one_arena()  # Joining them starts threads.
    processes.start(args)
    report = verb(args.model, args.out, **keywords)
    if host := jax.process_index():
        return f"Host {host} is done. Host 0 wrote the model."
    return str(report)


def _plan(args: argparse.Namespace) -> str:
    plan = api.plan(args.model, **_keywords(args, options.PlanOptions))
    if args.json:
        return json.dumps(plan.as_dict())
    return plan.explain() if args.explain else str(plan)


def _evaluate(args: argparse.Namespace) -> str:
    result = api.evaluate(args.models, args.text, **_keywords(args, options.EvaluateOptions))
    return json.dumps(result.as_dict()) if args.json else str(result)


def _generate(args: argparse.Namespace) -> str:
    return api.generate(args.model, args.prompt, **_keywords(args, options.GenerateOptions))


def _kernels(args: argparse.Namespace) -> str:
    from jaxcomp.cli import kernels  # No other command needs every kernel.

    return kernels.run(args.json)


def _show(result: str) -> None:
    """Prints to standard output, whose encoding may lack a character of a path or an answer."""
    encoding = sys.stdout.encoding or "utf-8"
    print(result.encode(encoding, "backslashreplace").decode(encoding), flush=True)
