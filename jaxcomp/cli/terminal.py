"""Progress and messages on standard error, and results on standard output."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Iterator

import rich.console
import rich.markup
import rich.progress

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def messages() -> Iterator[None]:
    log, handler = logging.getLogger("jaxcomp"), logging.StreamHandler()
    before = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


def show(result: str) -> None:
    """Prints to standard output, whose encoding may lack a character of a path or an answer."""
    encoding = sys.stdout.encoding or "utf-8"
    print(result.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def track(description: str, steps: int) -> Iterator[int]:
    """Counts steps, with a bar on a terminal and with occasional lines in a log."""
    console = rich.console.Console(stderr=True)
    if console.is_terminal and not console.is_dumb_terminal:
        columns = rich.progress.Progress.get_default_columns()
        # One step may take minutes, so the estimate must look far back.
        with rich.progress.Progress(
            *columns, console=console, speed_estimate_period=3600, refresh_per_second=1
        ) as bar:
            yield from bar.track(range(steps), description=rich.markup.escape(description))
        return
    first = shown = time.monotonic()
    for step in range(steps):
        yield step
        now = time.monotonic()
        if step == 0:
            first = now  # The first step compiles, so it says little about the rest.
        elif now - shown >= _SECONDS_BETWEEN_LINES or step in (1, steps - 1):
            left = datetime.timedelta(seconds=round((now - first) / step * (steps - step - 1)))
            console.out(f"{description}: {step + 1}/{steps}, {left} left", highlight=False)
            shown = now
