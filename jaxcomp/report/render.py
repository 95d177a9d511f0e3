"""Lays a summary out as text and as HTML."""

import io
from html import escape
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

if TYPE_CHECKING:
    from jaxcomp.report.summary import Summary

_HEADINGS = ("layer", "width", "w bits", "x bits", "MACs", "BOPs", "bytes")


def _headings(summary: "Summary") -> list[str]:
    return [*_HEADINGS, *["group"] * bool(summary.group_sizes)]


def _rows(summary: "Summary") -> tuple[list[list[str]], list[list[str]]]:
    """Returns the rows of the layers and those of the totals."""
    layers = [
        [
            row.name,
            f"{row.width}/{row.original_width}",
            *(
                f"{n:,}"
                for n in (row.weight_bits, row.activation_bits, row.macs, row.bops, row.bytes)
            ),
            *([str(summary.group_sizes[row.name])] if row.name in summary.group_sizes else []),
        ]
        for row in summary.layers
    ]
    others = summary.bytes - sum(row.bytes for row in summary.layers)
    now = (summary.macs, summary.bops, summary.bytes)
    before = (summary.original_macs, summary.original_bops, summary.original_bytes)
    shares = (f"{a / b:.2%}" if b else "" for a, b in zip(now, before, strict=True))
    return [*layers, ["other arrays", *[""] * 5, f"{others:,}"]], [
        ["total", "", "", "", *(f"{n:,}" for n in now)],
        ["of original", "", "", "", *shares],
    ]


def _notes(summary: "Summary") -> list[str]:
    notes = []
    for name in {**summary.left_whole, **summary.left_float}:
        whole, kept_float = summary.left_whole.get(name), summary.left_float.get(name)
        if whole == kept_float:
            notes.append(f"{name} is left whole and unquantized: {whole}.")
        else:
            pairs = (("whole", whole), ("unquantized", kept_float))
            notes += [f"{name} is left {how}: {reason}." for how, reason in pairs if reason]
    return notes


def text(summary: "Summary") -> str:
    columns = [Column(heading, justify="right") for heading in _headings(summary)[1:]]
    table = Table(
        _HEADINGS[0], *columns, box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1)
    )
    for section in _rows(summary):
        for row in section:
            table.add_row(*map(Text, row))
        table.add_section()
    page = io.StringIO()
    Console(file=page, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*map(str.rstrip, page.getvalue().splitlines()), *_notes(summary)])


def html(summary: "Summary") -> str:
    def section(tag: str, cell: str, rows: list[list[str]]) -> str:
        def line(row: list[str]) -> str:
            return "".join(
                f'<{cell} style="text-align:{"right" if i else "left"}">{escape(item)}</{cell}>'
                for i, item in enumerate(row)
            )

        return f"<{tag}>{''.join(f'<tr>{line(row)}</tr>' for row in rows)}</{tag}>"

    layers, totals = _rows(summary)
    table = section("thead", "th", [_headings(summary)]) + section("tbody", "td", layers)
    notes = "".join(f"<li>{escape(note)}</li>" for note in _notes(summary))
    return f"<table>{table}{section('tfoot', 'th', totals)}</table><ul>{notes}</ul>"
