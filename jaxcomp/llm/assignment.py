"""Decides the kind of output and the format of each layer, or the menu that a size chooses from."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxcomp.llm import selection
from jaxcomp.llm.io import serving, writer
from jaxcomp.llm.io.writer import Writer
from jaxcomp.llm.models.spec import Spec
from jaxcomp.llm.options import JobOptions
from jaxcomp.llm.progress import LOG
from jaxcomp.numerics import catalog, schemes
from jaxcomp.numerics.formats import Format
from jaxcomp.ptq import rules
from jaxcomp.ptq.recipe import Recipe
from jaxcomp.ptq.rules import Choice, Rule
from jaxcomp.spelling import option

# Unless a rule says otherwise, the tables have at least these bits. The head makes the logits.
_EMBEDDING_BITS, _HEAD_BITS = 4, 6

Menus = dict[tuple[str, ...], tuple[Format, ...]]


class Assignment(NamedTuple):
    """What becomes of each layer, by its name in the checkpoint.

    Attributes:
      recipe: the job's, with its group size chosen.
      kind: the writer.
      formats: those that are settled.
      menus: for a target size, the formats that each group of the other layers may take.
      notes: why a layer is not in the format that was asked for.
    """

    recipe: Recipe
    kind: type[Writer]
    formats: dict[str, Format]
    menus: Menus
    notes: dict[str, str]


def assign(spec: Spec, recipe: Recipe, options: JobOptions, servable: bool) -> Assignment:
    kind = writer.choose({"": recipe.format}, options.output)
    fused, widths = kind.fused(spec), dict.fromkeys(spec.tables(), spec.hidden) | kind.widths(spec)
    chosen = selection.layers(spec, options.ignore, fused, servable)
    tables = selection.tables(spec, options.ignore)
    if options.quantizes_tables:
        chosen += tables

    def matching(pattern: str) -> Collection[str]:
        found = selection.matching(spec, pattern)
        return found.intersection(chosen) or found.intersection(tables)

    ruled = _with_partners(rules.first_matches(recipe.rules, matching), fused)
    chosen += [name for name in tables if name in ruled and name not in chosen]
    notes = {n: "its engine reads it only as float" for n in chosen if not widths[n]}
    if unfit := [name for name in notes if name in ruled]:
        raise ValueError(f"The rule {ruled[unfit[0]]} names {unfit[0]}, but {notes[unfit[0]]}.")
    free = [name for name in chosen if name not in ruled and name not in notes]
    menus = _menus(spec, kind, free, widths) if options.has_target else {}
    if not options.has_target and (plain := {n: widths[n] for n in free if n not in tables}):
        recipe = serving.with_group_size(recipe, spec, plain, servable)

    formats, offered = dict[str, Format](), {name for group in menus for name in group}
    common = {name: math.gcd(*map(widths.__getitem__, group)) for group in fused for name in group}
    for name in chosen:
        if name in notes or name in offered:
            continue
        default = _of_table(spec, kind, name, recipe.format) if name in tables else recipe.format
        choice = rules.choose(name, widths[name], rule := ruled.get(name), default)
        if (width := common.get(name, widths[name])) != widths[name]:
            choice = _alike(choice, rules.nearest(rule.format if rule else default, width))
        formats |= {} if choice.format is None else {name: choice.format}
        notes |= {} if choice.note is None else {name: choice.note}
    if not formats and not menus:
        name, note = next(iter(notes.items()))
        raise ValueError(f"No layer can be quantized. For {name}, {note}.")
    if notes:
        name, note = next(iter(notes.items()))
        more = f" {len(notes) - 1} more layers have such a note." * (len(notes) > 1)
        LOG.warning("For %s, %s.%s", name, note, more)
    return Assignment(recipe, kind, formats, menus, notes)


def check(recipe: Recipe, options: JobOptions) -> None:
    """Refuses schemes that do not belong in the kind of output."""
    for format_ in (recipe.format, *(rule.format for rule in recipe.rules)):
        if schemes.output_of(format_.name) != options.output:
            own = (name for name in schemes.TABLE if schemes.output_of(name) == options.output)
            raise ValueError(
                f"{format_.name} needs {option('format', schemes.output_of(format_.name))}. The "
                f"schemes of {options.output} are {', '.join(own)}."
            )


def _alike(own: Choice, shared: Choice) -> Choice:
    """Gives a layer the format that also fits those which are fused with it."""
    if shared.note is None or shared.format == own.format:
        return own._replace(format=shared.format)
    outcome = "float" if shared.format is None else catalog.label(shared.format)
    return Choice(shared.format, f"a layer that is fused with it does not fit, so it is {outcome}")


def _of_table(spec: Spec, kind: type[Writer], name: str, scheme: Format) -> Format:
    """The leanest on the menu with the blocks' bits or, for a head that is stored once, more."""
    menu = kind.EMBEDDING_MENU
    fitting = [x for x in (_nearest(each, spec.hidden) for each in menu) if x is not None]
    bits = max(scheme.grid.bits, _HEAD_BITS if name == spec.head_table else _EMBEDDING_BITS)
    if kind.copies(spec, name) > 1:  # Twice 8 bits would save nothing.
        LOG.info("No engine ties a head to a packed embedding, so the table is stored twice.")
        bits = _EMBEDDING_BITS
    return next((x for x in fitting if x.grid.bits >= bits), catalog.parse(menu[-1]))


def _with_partners(ruled: dict[str, Rule], fused: list[tuple[str, ...]]) -> dict[str, Rule]:
    """Extends each rule to the layers that the engine fuses with its own."""
    added: dict[str, Rule] = {}
    for group in fused:
        found = {ruled[name].format: name for name in group if name in ruled}
        if len(found) > 1:
            first, second = [*found.values()][:2]
            raise ValueError(
                f"vLLM fuses {first} with {second}, so they need one format. The rules "
                f"{ruled[first]} and {ruled[second]} give them two."
            )
        added |= {n: ruled[first] for first in found.values() for n in group if n not in ruled}
    if kinds := sorted({name.rpartition(".")[2] for name in added}):
        LOG.warning("The rules also apply to %s, where vLLM fuses them.", ", ".join(kinds))
    return ruled | added


@functools.cache
def _nearest(scheme: str, inputs: int) -> Format | None:
    return rules.nearest(catalog.parse(scheme), inputs).format


def _menus(spec: Spec, kind: type[Writer], free: list[str], widths: Mapping[str, int]) -> Menus:
    group_of = {name: group for group in kind.fused(spec) for name in group}
    menus, known = Menus(), set(free)
    own = {name: kind.DENSE_MENU for name, layer in spec.layers().items() if not layer.experts}
    own[spec.names.embedding] = kind.EMBEDDING_MENU
    for name in free:
        group = tuple(each for each in group_of.get(name, (name,)) if each in known)
        menu = own.get(name, kind.MENU)
        found = (_nearest(each, widths[name]) for each in menu)
        fitting = (x for x in found if x and not any(widths[n] % x.block for n in group))
        if formats := tuple(dict.fromkeys(fitting)):
            menus[group] = formats
    return menus
