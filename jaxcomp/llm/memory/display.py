"""Lays out sizes, times and tables for a terminal or a notebook."""

import html
import io
from collections.abc import Sequence

import rich.console
import rich.table

Rows = Sequence[Sequence[str]]


def size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def text_table(rows: Rows) -> str:
    """Aligns the columns, and wraps long cells."""
    table = rich.table.Table(box=None, pad_edge=False, show_header=False)
    for row in rows:
        table.add_row(*row)
    rich.console.Console(
        file=(text := io.StringIO()),
        width=130,
        markup=False,
        color_system=None,
        force_jupyter=False,
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def html_table(rows: Rows) -> str:
    cells = (
        "".join(f'<td style="text-align: left">{html.escape(cell)}</td>' for cell in row)
        for row in rows
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
