"""The commands and their options."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import jaxcomp

SCHEMES = "w4a16", "w4a16-asym", "w8a16", "w8a8", "fp8", "fp8-dynamic"


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not least <= (value := kind(text)) <= most:
            limit = f"from {least} to {most}" if most < math.inf else f"at least {least}"
            raise argparse.ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    convert.__name__ = kind.__name__
    return convert


def _group_size(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


def _name(text: str) -> str:
    """Takes other tools' spelling too, such as FP8_DYNAMIC."""
    return text.lower().replace("_", "-")


def _path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        "jaxcomp", description="Quantize, score and run language models."
    )
    root.add_argument("--version", action="version", version=f"jaxcomp {jaxcomp.__version__}")
    commands = root.add_subparsers(dest="command", required=True)
    seed: dict[str, Any] = {"type": _number(int, 0, 2**31 - 1), "default": 0, "metavar": "N"}
    count: dict[str, Any] = {"type": _number(int, 1), "metavar": "N"}
    length: dict[str, Any] = {"type": _number(int, 2), "metavar": "L"}
    share: dict[str, Any] = {"type": _number(float, 0, 1), "metavar": "ALPHA"}
    switch = argparse.BooleanOptionalAction
    files = "plain text, or records in JSON, JSON Lines, CSV, TSV or Parquet"
    column: dict[str, Any] = {
        "metavar": "NAME",
        "help": "the field of a record that holds its text",
    }

    def command(name: str, description: str) -> Callable[..., Any]:
        own = commands.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )
        own.add_argument(
            "model", type=_path, metavar="MODEL", help="a folder, or a name on the Hugging Face Hub"
        )
        return own.add_argument

    def job_options(add: Callable[..., Any]) -> None:
        add(
            "--scheme",
            type=_name,
            choices=SCHEMES,
            default="w4a16",
            help="the number format (default: w4a16)",
        )
        add(
            "--method",
            type=_name,
            choices=["gptq", "rtn"],
            default="gptq",
            help="how to round (default: gptq)",
        )
        add("--fast", action="store_true", help="one pass: GPTQ without the correction")
        add(
            "--group-size",
            type=_group_size,
            metavar="G",
            help="inputs per scale, or `channel` (default: 128, 64 or 32, to suit vLLM)",
        )
        add(
            "--calibration",
            type=_path,
            metavar="FILE",
            help=f"{files} (default: the model writes it)",
        )
        add("--column", **column)
        add(
            "--samples", **count, help="calibration sequences (default: 32 on a CPU, otherwise 512)"
        )
        add("--length", **length, help="tokens in each (default: 512 on a CPU, otherwise 2048)")
        add("--smooth", **share, help="SmoothQuant's strength (default: 0.5 for w8a8, otherwise 0)")
        add(
            "--correction",
            **share,
            help="share of inherited error to undo (default: 0.5; fp8: 0)",
        )
        add(
            "--act-order",
            action=switch,
            help="round the most active inputs first (default with gptq)",
        )
        add("--search", action=switch, help="search for the best scales (default with gptq)")
        add(
            "--damping",
            type=float,
            default=0.01,
            metavar="D",
            help="of the Hessian (default: 0.01)",
        )
        add(
            "--ignore",
            action="append",
            default=[],
            metavar="PATTERN",
            help="layers to leave float, such as down_proj, 'layers.0.*' or 're:.*mlp'; repeatable",
        )
        add("--seed", **seed, help="for the text that the model writes (default: 0)")
        add("--devices", **count, help="on all hosts together (default: every accelerator)")
        add("--hosts", **count, default=1, help="processes that share the job (default: 1)")
        add("--layer-parallel", action="store_true", help="give each device a block of its own")
        add(
            "--memory-limit",
            metavar="SIZE",
            help="for each device, or on a CPU for the process, such as 8GiB (default: detected)",
        )
        add("--host-memory-limit", metavar="SIZE", help="for each process (default: detected)")
        add("--coordinator", metavar="ADDRESS:PORT", help="where host 0 listens, with --hosts")
        add("--host-index", type=_number(int, 0), metavar="I", help="of this process, from 0")
        add("--restart", action="store_true", help="discard saved progress, and start again")

    add = command("quantize", "Write a compressed-tensors checkpoint for transformers and vLLM.")
    add("--out", type=_path, required=True, metavar="DIR", help="the folder to create")
    job_options(add)

    add = command("plan", "Work out the memory and disk that quantize needs, from config.json.")
    add("--out", type=_path, metavar="DIR", help="ignored, so that one command line serves both")
    job_options(add)
    add("--platform", choices=["cpu", "gpu", "tpu"], help="to plan for (default: this machine's)")
    add("--json", action="store_true", help="print one JSON object")

    add = command("evaluate", "Measure perplexity, and KL divergence from a reference.")
    add("--text", type=_path, required=True, metavar="FILE", help=files)
    add("--column", **column)
    add(
        "--reference",
        type=_path,
        metavar="MODEL",
        help="the model to compare with, usually the float one",
    )
    add("--windows", **count, help="sequences to score (default: up to 32)")
    add("--length", **length, default=512, help="tokens in each (default: 512)")
    add("--json", action="store_true", help="print one JSON object")

    add = command("generate", "Answer or continue a prompt.")
    add("--prompt", required=True, metavar="TEXT")
    add("--max-tokens", **count, default=128, help="the longest answer (default: 128)")
    add("--temperature", type=_number(float, 0, 100), default=0.0, metavar="T", help="0 is greedy")
    add("--seed", **seed, help="for sampling (default: 0)")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")

    description = "Check each Pallas kernel against its reference on this machine, and time both."
    commands.add_parser("kernels", help=description, description=description)
    return root
