"""Tables and charts, as text for a terminal and as HTML for a notebook."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

# A line's value in each block, or None where it has none.
Series = Mapping[str, Sequence[float | None]]
Rows = Sequence[Sequence[str]]

_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 64
# Okabe and Ito's, which colour-blind readers can tell apart. Further lines are dashed.
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999"
_LEFT, _RIGHT, _TOP, _BOTTOM, _WIDTH, _LINE = 52, 580, 28, 228, 760, 18
_MOST_TICKS = 8


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def text_table(rows: Rows) -> str:
    """Aligns the first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )


def html_table(rows: Rows) -> str:
    """The same, with the first row as its headings."""

    def line(tag: str, row: Sequence[str]) -> str:
        cells = (
            f'<{tag} style="text-align:{"right" if i else "left"}">{escape(cell)}</{tag}>'
            for i, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"


def html_lines(lines: Iterable[str]) -> str:
    return f"<p>{'<br/>'.join(map(escape, lines))}</p>"


def text_chart(title: str, series: Series) -> str:
    """A row of bars for each line, on a log scale between its own least and greatest values."""
    rows = []
    for name, values in series.items():
        step = math.ceil(len(values) / _MOST_BARS)
        tops = [max(_drawn(values[i : i + step]), default=0) for i in range(0, len(values), step)]
        low, high = min(_drawn(values), default=0), max(tops)
        span = math.log(high / low) if high > low else 1
        bars = (
            _BARS[round((len(_BARS) - 1) * math.log(top / low) / span)] if top else " "
            for top in tops
        )
        rows.append([name, "".join(bars), f"{low:.1e}", "to", f"{high:.1e}"])
    return f"{title}:\n{text_table(rows)}"


def svg_chart(title: str, series: Series) -> str:
    """A line for each series, on one log scale. It takes the colour of its text from the page."""
    everything = [value for values in series.values() for value in _drawn(values)]
    low = math.floor(math.log10(min(everything)))
    high = max(math.ceil(math.log10(max(everything))), low + 1)
    blocks = max(map(len, series.values()))

    def x(block: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (block + 0.5) / blocks, 1)

    def y(power: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (power - low) / (high - low), 1)

    parts = [
        _label(_LEFT, 14, title),
        _label((_LEFT + _RIGHT) / 2, _BOTTOM + 34, "block", "middle"),
    ]
    for power in range(low, high + 1, math.ceil((high - low) / _MOST_TICKS)):
        parts.append(f'<path d="M{_LEFT} {y(power)}H{_RIGHT}" stroke="currentColor" opacity=".2"/>')
        parts.append(_label(_LEFT - 6, y(power) + 4, f"1e{power}", "end"))
    for block in range(0, blocks, math.ceil(blocks / _MOST_TICKS)):
        parts.append(_label(x(block), _BOTTOM + 16, str(block), "middle"))
    for i, (name, values) in enumerate(series.items()):
        colour, dash = _COLOURS[i % len(_COLOURS)], 3 * (i // len(_COLOURS))
        pen = f'fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dash}"'
        path, was_drawn = "", False
        for block, value in enumerate(values):
            if value is not None and _is_drawn(value):
                across, down = x(block), y(math.log10(value))
                path += f"{'L' if was_drawn else 'M'}{across} {down}"
                parts.append(
                    f'<circle cx="{across}" cy="{down}" r="2.5" fill="{colour}">'
                    f"<title>{escape(name)} in block {block}: {value:.2e}</title></circle>"
                )
            was_drawn = value is not None and _is_drawn(value)
        key = _TOP + _LINE * i
        parts.append(f'<path d="{path}M{_RIGHT + 12} {key}h18" {pen}/>')
        parts.append(_label(_RIGHT + 36, key + 4, name))
    height = max(_BOTTOM + 40, _TOP + _LINE * len(series))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" '
        f'style="max-width:100%" role="img" aria-label="{escape(title)}" font-family="sans-serif" '
        f'font-size="12" fill="currentColor">{"".join(parts)}</svg>'
    )


def has_points(series: Series) -> bool:
    return any(True for values in series.values() for _ in _drawn(values))


def _is_drawn(value: float) -> bool:
    return 0 < value < math.inf


def _drawn(values: Iterable[float | None]) -> Iterator[float]:
    """The values that a log scale can show."""
    return (value for value in values if value is not None and _is_drawn(value))


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'
