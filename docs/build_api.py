"""Writes api.md from the signatures and docstrings of the public names.

    python docs/build_api.py

griffe reads types and defaults as the source spells them, so every version of Python and JAX gives
the same page. Docstrings and keywords that are composed at import come from the live object.
"""

import importlib
import inspect
import re
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

PAGE = Path(__file__).with_name("api.md")
MODULES = ["jaxcomp", *(f"jaxcomp.{name}" for name in ("llm", "linen", "nnx", "coreset", "memory"))]
# Flax cannot load NNX with every JAX, so this module is read and never imported.
NOT_IMPORTED = "jaxcomp.nnx"
# Public functions return these. Users read them, and neither import nor construct them.
RESULTS = {
    "llm.Report": "jaxcomp.llm.results.Report",
    "llm.Evaluation": "jaxcomp.llm.results.Evaluation",
    "llm.Score": "jaxcomp.llm.results.Score",
    "Summary": "jaxcomp.report.summary.Summary",
    "LayerSummary": "jaxcomp.report.summary.LayerSummary",
    "Progress": "jaxcomp.qat.state.Progress",
    "CompressedMeanState": "jaxcomp.comm.mean.CompressedMeanState",
    "Family": "jaxcomp.graph.pruning.groups.Family",
    "linen.CompressedModule": "jaxcomp.linen.CompressedModule",
    "nnx.CompressedModule": "jaxcomp.nnx.module.CompressedModule",
}
# The package's other modules use these. Their types are private, so users are not promised them.
INTERNAL = {f"QuantizedArray.{name}" for name in ("grid", "input_rounding", "with_input_rounding")}
INTRODUCTION = """# API reference

These names, the `jaxcomp` command and the stored formats keep working in later releases. Everything
else is private. `python docs/build_api.py` writes this page from the docstrings.

The tests run every function's example. There, `apply` and `params` are a model, `x` is a batch of
its inputs, `model` is a Flax module, and `original` is that before it was compressed."""
_WIDTH = 96


class Entry(NamedTuple):
    """A function or class: its public name, its source, and the live object if it is imported."""

    name: str
    source: griffe.Object
    live: object = None

    @property
    def heading(self) -> str:
        return f"class {self.name}" if self.source.is_class else self.name

    def link(self, text: str) -> str:
        return f"[`{text}`](#{self.heading.lower().replace('.', '').replace(' ', '-')})"


class Section(NamedTuple):
    title: str
    docstring: str
    entries: list[Entry]


def spell(expression: griffe.Expr | str, scope: griffe.Object) -> str:
    """The source of a type or a default, with the package's aliases and constants written out."""
    if isinstance(expression, str):
        return expression
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return "".join(spell(part, scope) for part in expression.iterate(flat=False))
    try:
        named = scope.modules_collection[expression.canonical_path]
        value = named.value if named.is_attribute else None
    except (KeyError, griffe.AliasResolutionError):  # It is Python's, or another library's.
        value = None
    if value is None or str(value).startswith(("Any", "TypeVar")):  # "PyTree" says more than "Any".
        return str(expression)
    return spell(value, scope)


def spell_live(annotation: object) -> str:
    """A type that has no source, without the module names and `Optional` of its repr."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(spell_live, arguments))
    if origin is typing.Annotated:
        return spell_live(arguments[0])
    if origin is not None:
        each = repr if origin is typing.Literal else spell_live
        return f"{origin.__name__}[{', '.join(map(each, arguments))}]"
    if isinstance(annotation, list):
        return f"[{', '.join(map(spell_live, annotation))}]"
    if annotation is types.NoneType:
        return "None"
    return "..." if annotation is ... else getattr(annotation, "__name__", str(annotation))


def declaration(name: str, annotation: str | None, default: str | None) -> str:
    typed = name if annotation is None else f"{name}: {annotation}"
    return typed if default is None else f"{typed} = {default}"


def parameters(function: griffe.Function, live: object) -> Iterator[str]:
    """Each parameter as it is declared. Keywords of `live` replace a `**options` of the source."""
    kinds, starred = griffe.ParameterKind, False
    composed = getattr(live, "__signature__", None)
    for each in function.parameters:
        if each.name in ("self", "cls"):
            continue
        is_options = each.kind is kinds.var_keyword and composed is not None
        if (each.kind is kinds.keyword_only or is_options) and not starred:
            yield "*"
        starred |= each.kind in (kinds.keyword_only, kinds.var_positional)
        if is_options:
            for added in composed.parameters.values():
                if added.name not in function.parameters:
                    typed, optional = (
                        x is not added.empty for x in (added.annotation, added.default)
                    )
                    annotation = spell_live(added.annotation) if typed else None
                    yield declaration(
                        added.name, annotation, repr(added.default) if optional else None
                    )
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        annotation = None if each.annotation is None else spell(each.annotation, function)
        default = None if stars or each.default is None else spell(each.default, function)
        yield declaration(stars + each.name, annotation, default)


def signature(name: str, function: griffe.Function, live: object = None) -> str:
    listed = list(parameters(function, live))
    is_shown = function.returns is not None and function.name != "__init__"
    returns = f" -> {spell(function.returns, function)}" if is_shown else ""
    text = f"{name}({', '.join(listed)}){returns}"
    if len(text) > _WIDTH:
        lines = [""]
        for each in listed:
            if lines[-1] and len(lines[-1]) + len(each) > _WIDTH - 5:
                lines.append("")
            lines[-1] += f" {each},"
        text = "\n   ".join([f"{name}(", *lines]) + f"\n){returns}"
    return f"```python notest\n{text}\n```"


def has_constructor(source: griffe.Object) -> bool:
    """Whether a class writes its own `__init__`. griffe gives a dataclass one, on line 0."""
    return "__init__" in source.members and bool(source["__init__"].lineno)


def field(name: str, owner: griffe.Object) -> str:
    """An attribute of a class, with its type and its default if it has them."""
    member = owner.all_members.get(name)
    if member is None or not member.is_attribute or member.annotation is None:
        return name
    is_plain = member.value is not None and "field(" not in str(member.value)
    default = spell(member.value, owner) if is_plain and not has_constructor(owner) else None
    return declaration(name, spell(member.annotation, owner), default)


def paragraphs(text: str) -> Iterator[str]:
    for paragraph in text.strip("\n").split("\n\n"):
        is_example = paragraph.lstrip().startswith(">>>")
        yield f"```pycon\n{textwrap.dedent(paragraph)}\n```" if is_example else paragraph


def markdown(docstring: str, owner: griffe.Object) -> Iterator[str]:
    """Turns sections such as `Args:` into lists, and fences examples."""
    sections = griffe.parse_google(
        griffe.Docstring(docstring),
        returns_multiple_items=False,
        returns_named_value=True,
        warn_missing_types=False,
    )
    for section in sections:
        match section:
            case griffe.DocstringSectionText():
                yield from paragraphs(section.value)
            case griffe.DocstringSectionExamples():
                yield from paragraphs("\n\n".join(text for _, text in section.value))
            case griffe.DocstringSectionAdmonition():
                yield from (f"{section.title}:", *paragraphs(section.value.contents))
            case griffe.DocstringSectionReturns() | griffe.DocstringSectionYields():
                (item,) = section.value
                label = "Returns" if section.kind.value == "returns" else "Yields"
                named = f"{item.name}: " if item.name else ""
                yield f"{label}: {named}{' '.join(item.description.split())}"
            case _:
                lines = [f"{section.kind.value.capitalize()}:"]
                for item in section.value:
                    name = field(item.name, owner) if hasattr(item, "name") else item.annotation
                    lines.append(f"- `{name}`: {' '.join(item.description.split())}")
                yield "\n".join(lines)


def docstring_of(source: griffe.Object, live: object = None) -> str:
    if live is not None:
        return inspect.getdoc(live) or ""
    return "" if source.docstring is None else source.docstring.value


def describe(entry: Entry) -> Iterator[str]:
    name, source, live = entry
    docstring = docstring_of(source, live)
    if source.is_function:
        yield from (signature(name, source, live), *markdown(docstring, source))
        return
    if has_constructor(source) and name not in RESULTS:
        yield signature(name, source["__init__"])
    yield from markdown(docstring, source)
    public = [
        each
        for own, each in source.members.items()
        if not own.startswith(("_", "tree_")) and f"{source.name}.{own}" not in INTERNAL
    ]
    methods = [each for each in public if each.is_function or "property" in each.labels]
    fields = [each.name for each in public if each not in methods and each.annotation is not None]
    if fields and "Attributes:" not in docstring and "Args:" not in docstring:
        yield "Attributes:\n" + "\n".join(f"- `{field(each, source)}`" for each in fields)
    for method in methods:
        yield f"#### {source.name}.{method.name}"
        is_called = method.is_function
        yield signature(method.name, method) if is_called else f"`{field(method.name, source)}`"
        yield from markdown(docstring_of(method), method)


def sections() -> Iterator[Section]:
    loader = griffe.GriffeLoader(search_paths=[PAGE.parents[1]], allow_inspection=False)
    for package in ("pallas_kernels", "jaxcomp"):
        loader.load(package)
    sources = loader.modules_collection
    for path in MODULES:
        if path == NOT_IMPORTED:
            names = sources[path].exports
            entries = [Entry(f"{path}.{name}", sources[path][name]) for name in names]
        else:
            module = importlib.import_module(path)
            names = [name for name in module.__all__ if f"{path}.{name}" not in MODULES]
            entries = [
                Entry(f"{path}.{name}", sources[f"{live.__module__}.{live.__qualname__}"], live)
                for name, live in ((name, getattr(module, name)) for name in names)
            ]
        yield Section(path, docstring_of(sources[path]), entries)
    about = (
        "Functions return these. Their fields are public, and the modules that define them are not."
    )
    yield Section("Results", about, [Entry(name, sources[path]) for name, path in RESULTS.items()])


def page() -> str:
    index, parts, first = ["| Section | Names |", "|---|---|"], [], {}
    by_name = {}
    for title, docstring, entries in sections():
        links = ", ".join(each.link(each.name.removeprefix(f"{title}.")) for each in entries)
        index.append(f"| [{title}](#{title.lower().replace('.', '')}) | {links} |")
        parts += [f"## {title}", *paragraphs(docstring)]
        for entry in entries:
            by_name[entry.name] = entry
            parts.append(f"### {entry.heading}")
            original = first.setdefault(entry.source.path, entry)
            parts += describe(entry) if original is entry else [f"The same as `{original.name}`."]

    def linked(mention: re.Match[str]) -> str:
        name = mention[1]
        return by_name[name].link(name) if name in by_name else mention[0]

    parts = [re.sub(r"`(jaxcomp\.[\w.]+)`", linked, part) for part in parts if part]
    return "\n\n".join([INTRODUCTION, "\n".join(index), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
