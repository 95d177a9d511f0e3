"""Writes api.md from the signatures and docstrings of the public names.

python docs/build_api.py
"""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = ["jaxcomp", *(f"jaxcomp.{name}" for name in ("linen", "nnx", "coreset", "llm", "memory"))]
# Public functions return these. Users read them, and neither import nor construct them.
RESULTS = [
    "jaxcomp.report.summary.Summary",
    "jaxcomp.report.summary.LayerSummary",
    "jaxcomp.qat.state.Progress",
    "jaxcomp.comm.mean.CompressedMeanState",
    "jaxcomp.graph.pruning.groups.Family",
    "jaxcomp.linen.CompressedModule",
    "jaxcomp.nnx.CompressedModule",
]
INTRODUCTION = """# API reference

These names, the `jaxcomp` command and the stored formats keep working in later releases. Everything
else is private, `pallas_kernels` included. `python docs/build_api.py` writes this page from the
docstrings.
"""
_WIDTH = 96


def signature(name: str, node: ast.FunctionDef, method: bool = False) -> str:
    """As the source spells it, so that every version of JAX gives one page. Types are left out."""
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    node.args.args = node.args.args[method:]
    text = f"{name}({ast.unparse(node.args)})"
    return f"```text\n{textwrap.fill(text, _WIDTH, subsequent_indent='    ')}\n```"


def markdown(docstring: str) -> str:
    """Turns sections such as `Args:` into lists, and fences examples."""

    def paragraph(text: str) -> str:
        if text.startswith(">>>"):
            return f"```pycon\n{text}\n```"
        if not (section := re.fullmatch(r"(\w+):\n( .*)", text, re.S)):
            return text
        entries = [" ".join(e.split()) for e in re.split(r"\n(?=\S)", textwrap.dedent(section[2]))]
        if section[1] == "Returns":
            return f"Returns: {' '.join(entries)}"
        items = (re.sub(r"^([*\w]+):", r"`\1`:", entry) for entry in entries)
        return f"{section[1]}:\n" + "\n".join(f"- {item}" for item in items)

    return "\n\n".join(map(paragraph, docstring.split("\n\n")))


def describe(name: str, value: Any, constructed: bool = True) -> Iterator[str]:
    # A default that the source names privately is shown by its value.
    constants = vars(inspect.getmodule(value))
    source = re.sub(
        r"(?<== )_[A-Z]+\b", lambda found: repr(constants[found[0]]), inspect.getsource(value)
    )
    node: Any = ast.parse(source).body[0]
    docstring = ast.get_docstring(node) or ""
    yield f"### {name}"
    if isinstance(node, ast.FunctionDef):
        yield from (signature(name, node), markdown(docstring))
        return
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    if "__init__" in methods and constructed:
        yield signature(name, methods["__init__"], method=True)
    elif fields := [each for each in node.body if isinstance(each, ast.AnnAssign)]:
        shown = (
            "=".join(map(ast.unparse, filter(None, (field.target, field.value))))
            for field in fields
        )
        public = ", ".join(f"`{field}`" for field in shown if field[0] != "_")
        if public and ("=" in public or "Attributes:" not in docstring):
            yield f"Fields: {public}."
    yield markdown(docstring)
    for own, method in methods.items():
        if not own.startswith(("_", "tree_")):
            is_property = "property" in "".join(map(ast.unparse, method.decorator_list))
            yield f"#### {name.rpartition('.')[2]}.{own}"
            yield from [signature(own, method, method=True)] * (not is_property)
            yield markdown(ast.get_docstring(method) or "")


def page() -> str:
    parts = [INTRODUCTION.strip()]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## {module.__name__}", markdown(inspect.getdoc(module) or "")]
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                parts += describe(f"{module.__name__}.{name}", value)
    parts += ["## Results", "Functions return these. Their fields are public, and their homes not."]
    for home, _, name in (result.rpartition(".") for result in RESULTS):
        title = f"{home}.{name}".removeprefix("jaxcomp.") if home in MODULES else name
        parts += describe(title, getattr(importlib.import_module(home), name), constructed=False)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
