"""Lays a table out as text and as HTML."""

import io
from html import escape
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


class Page(NamedTuple):
    """A table of text with notes under it. The first column is set left, and the others right."""

    headings: list[str]
    rows: list[list[str]]
    totals: list[list[str]]
    notes: list[str]


def text(page: Page) -> str:
    columns = [Column(heading, justify="right") for heading in page.headings[1:]]
    table = Table(
        page.headings[0], *columns, box=box.HORIZONTALS, show_edge=False, padding=(0, 0, 0, 1)
    )
    for section in (page.rows, page.totals):
        for row in section:
            table.add_row(*map(Text, row))
        table.add_section()
    printed = io.StringIO()
    Console(file=printed, width=1000, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*map(str.rstrip, printed.getvalue().splitlines()), *page.notes])


def html(page: Page) -> str:
    def section(tag: str, cell: str, rows: list[list[str]]) -> str:
        def line(row: list[str]) -> str:
            return "".join(
                f'<{cell} style="text-align:{"right" if i else "left"}">{escape(item)}</{cell}>'
                for i, item in enumerate(row)
            )

        return f"<{tag}>{''.join(f'<tr>{line(row)}</tr>' for row in rows)}</{tag}>"

    table = section("thead", "th", [page.headings]) + section("tbody", "td", page.rows)
    notes = "".join(f"<li>{escape(note)}</li>" for note in page.notes)
    return f"<table>{table}{section('tfoot', 'th', page.totals)}</table><ul>{notes}</ul>"
