"""Writes flags.md from the command's parser.

python docs/build_flags.py
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from jaxcomp.cli import arguments

PAGE = Path(__file__).with_name("flags.md")
INTRODUCTION = """# The command's flags

[Language models](language-models.md) explains the commands. In `jaxcomp.llm`, each flag is a
keyword of the same name: `--group-size 64` is `group_size=64`. Only `--json`, `--explain`,
`--coordinator` and `--host-index` have none. `python docs/build_flags.py` writes this page from the
parser."""


def rows(command: argparse.ArgumentParser) -> Iterator[str]:
    for action in command._actions:
        if action.dest == "help":
            continue
        value = action.metavar or ("NAME" if action.choices else "")
        value += " ..." if action.nargs == "+" else ""
        spellings = (f"`{f'{flag} {value}'.strip()}`" for flag in action.option_strings or [""])
        meaning = f"{action.help[0].upper()}{action.help[1:]}"
        if action.choices:
            meaning += f". One of {', '.join(f'`{choice}`' for choice in action.choices)}"
        if action.required and action.option_strings:
            meaning += ". Required"
        yield f"| {', '.join(spellings)} | {meaning} |"


def page() -> str:
    (commands,) = (each.choices for each in arguments.parser()._actions if each.dest == "command")
    parts, of_quantize = [INTRODUCTION], set(rows(commands["quantize"]))
    for name, command in commands.items():
        parts += [f"## jaxcomp {name}", command.description]
        listed = list(rows(command))
        if name == "compress":
            flags = (set(commands[x]._option_string_actions) for x in ("quantize", name))
            others = ", ".join(f"`{flag}`" for flag in sorted(next(flags) - next(flags)))
            parts[-1] += f" It takes these flags, and all of `quantize`'s except {others}."
            listed = [row for row in listed if row not in of_quantize]
        if name == "plan":
            parts[-1] += " It takes all the flags of both, and these."
            listed = [
                row for row in listed if row not in {*of_quantize, *rows(commands["compress"])}
            ]
        if listed:
            parts.append("\n".join(["| Argument | Meaning |", "|---|---|", *listed]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
