"""The commands and their flags. Those that Python has too come from its lists of options."""

import argparse
import functools
import typing
from collections.abc import Callable, Iterable

import jaxcomp
from jaxcomp import spelling
from jaxcomp.llm import options
from jaxcomp.numerics import schemes
from jaxcomp.ptq.options import Description, Option, listed

_MODEL = "a folder, or a name on the Hugging Face Hub"
_READ = "a folder, a GGUF file of jaxcomp's, or a name on the Hugging Face Hub"
_JSON = "print one JSON object"
COMMANDS = {
    "quantize": "Write a compressed-tensors checkpoint for transformers and vLLM, or a GGUF.",
    "compress": "Prune, quantize and retrain a model, and write it as quantize does.",
    "plan": "Work out the memory, disk and time of quantize or compress, from config.json.",
    "evaluate": "Measure models' perplexity, and their KL divergence from a reference.",
    "generate": "Answer or continue a prompt.",
    "kernels": "Check each Pallas kernel against its reference on this machine, and tune it.",
}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        "jaxcomp", description="Quantize, prune, score and run language models."
    )
    root.add_argument("--version", action="version", version=f"jaxcomp {jaxcomp.__version__}")
    commands = root.add_subparsers(dest="command", required=True)
    quantize, compress, plan, evaluate, generate, kernels = (
        commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in COMMANDS.items()
    )
    for command in quantize, compress, plan, generate:
        command.add_argument(
            "model", type=_filled, metavar="MODEL", help=_READ if command is generate else _MODEL
        )

    for command, kind in (quantize, options.JobOptions), (compress, options.CompressOptions):
        command.add_argument(
            "--out", type=_filled, required=True, metavar="DIR", help="the folder to create"
        )
        _add_options(command, kind)
    plan.add_argument(
        "--out", type=_filled, metavar="DIR", help="ignored, so that one command line serves both"
    )
    _add_options(plan, options.PlanOptions)
    for command in quantize, compress, plan:
        command.add_argument(
            "--coordinator", metavar="ADDRESS:PORT", help="where host 0 listens, with --hosts"
        )
        index = Description("of this process, from 0", "I", least=0)
        _add(command, Option("host_index", int, None, index))
    output = plan.add_mutually_exclusive_group()
    output.add_argument("--explain", action="store_true", help="show what each figure is made of")
    output.add_argument("--json", action="store_true", help=_JSON)

    evaluate.add_argument("models", type=_filled, nargs="+", metavar="MODEL", help=_READ)
    evaluate.add_argument(
        "--text", type=_filled, required=True, metavar="FILE", help=f"a file of {options.FILES}"
    )
    _add_options(evaluate, options.EvaluateOptions)
    evaluate.add_argument("--json", action="store_true", help=_JSON)

    generate.add_argument("--prompt", required=True, metavar="TEXT", help="what the user says")
    _add_options(generate, options.GenerateOptions)
    kernels.add_argument("--json", action="store_true", help=_JSON)
    return root


def _add_options(command: argparse.ArgumentParser, kind: type) -> None:
    for option in listed(kind):
        _add(command, option)


def _add(command: argparse.ArgumentParser, option: Option) -> None:
    """Adds an option's flag, of the kind that its type calls for."""
    flag, help = f"--{option.name.replace('_', '-')}", option.help
    kinds, about = {option.type, *typing.get_args(option.type)}, option.description
    if option.type is bool:
        command.add_argument(flag, action="store_true", help=help)
    elif bool in kinds:
        command.add_argument(flag, action=argparse.BooleanOptionalAction, help=help)
    elif Iterable[str] in kinds:
        command.add_argument(
            flag, action="append", default=[], metavar=about.metavar, help=f"{help}; repeatable"
        )
    else:
        command.add_argument(
            flag,
            type=_converter(kinds, about),
            choices=about.choices or None,
            default=option.default,
            metavar=about.metavar,
            help=help,
        )


def _converter(kinds: set[object], about: Description) -> Callable[[str], object]:
    if about.choices == tuple(schemes.TABLE):
        return _scheme
    if about.choices:
        return functools.partial(schemes.spelled, known=about.choices)
    if str in kinds:
        return _filled
    if any(typing.get_origin(kind) is typing.Literal for kind in kinds):
        return _count_or_name
    kind = int if int in kinds else float

    def number(text: str) -> float:
        if objection := about.objection(value := kind(text)):
            raise argparse.ArgumentTypeError(f"{objection}, not {text}")
        return value

    number.__name__ = kind.__name__  # argparse says "invalid int value".
    return number


def _scheme(text: str) -> str:
    if (name := schemes.spelled(text)) not in schemes.TABLE:
        with spelling.as_flags():
            raise argparse.ArgumentTypeError(schemes.unknown(text))
    return name


def _count_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


def _filled(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text
