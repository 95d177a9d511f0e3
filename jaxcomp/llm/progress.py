"""How long jobs tell their caller where they are: in a terminal, a notebook or a log."""

import contextlib
import datetime
import html
import logging
import time
from collections.abc import Callable, Iterable, Iterator

import rich.console
import rich.markup
import rich.progress

LOG = logging.getLogger("jaxcomp")
_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_UPDATES = 10, 0.5

# Given a description and a number of steps, it counts from 0 up to that number.
Track = Callable[[str, int], Iterable[int]]


def silently(description: str, steps: int) -> Iterable[int]:
    return range(steps)


@contextlib.contextmanager
def messages(quiet: bool = False) -> Iterator[None]:
    """For the command: sends messages to standard error alone. With `quiet`, only warnings."""
    handler, level, propagate = logging.StreamHandler(), LOG.level, LOG.propagate
    LOG.addHandler(handler)
    LOG.setLevel(logging.WARNING if quiet else logging.INFO)
    LOG.propagate = False
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        LOG.setLevel(level)
        LOG.propagate = propagate


@contextlib.contextmanager
def audible(quiet: bool = False) -> Iterator[None]:
    """Lets the package's messages through, to the application's handlers if it has any.

    A level that the application set on the "jaxcomp" logger stays.
    """
    with contextlib.ExitStack() as stack:
        if not LOG.hasHandlers():
            LOG.addHandler(handler := logging.StreamHandler())
            stack.callback(LOG.removeHandler, handler)
        if LOG.level == logging.NOTSET:
            LOG.setLevel(logging.WARNING if quiet else logging.INFO)
            stack.callback(LOG.setLevel, logging.NOTSET)
        yield


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops the messages of work that is only tried, or that has been told of already."""

    def nothing(_: logging.LogRecord) -> bool:
        return False

    LOG.addFilter(nothing)
    try:
        yield
    finally:
        LOG.removeFilter(nothing)


def visibly(description: str, steps: int) -> Iterable[int]:
    """Counts steps, with a bar in a terminal or a notebook, and with occasional lines in a log."""
    console = rich.console.Console(stderr=True)
    if console.is_jupyter:
        return _in_notebook(description, steps)
    if console.is_terminal and not console.is_dumb_terminal:
        return _in_terminal(console, description, steps)

    def line(done: int, status: str) -> None:
        console.out(f"{description}: {status}", highlight=False)

    return _timed(steps, line, _SECONDS_BETWEEN_LINES)


def _in_terminal(console: rich.console.Console, description: str, steps: int) -> Iterator[int]:
    columns = rich.progress.Progress.get_default_columns()
    # One step may take minutes, so the estimate must look far back.
    with rich.progress.Progress(
        *columns, console=console, speed_estimate_period=3600, refresh_per_second=1
    ) as bar:
        yield from bar.track(range(steps), description=rich.markup.escape(description))


def _in_notebook(description: str, steps: int) -> Iterator[int]:
    """Updates one output in place. rich's own bar would need ipywidgets."""
    from IPython.display import DisplayHandle

    def content(done: int, status: str) -> dict[str, str]:
        bar = f'<progress value="{done}" max="{steps}"></progress>'
        return {
            "text/plain": f"{description}: {status}",
            "text/html": f"{html.escape(description)} {bar} {status}",
        }

    def update(done: int, status: str) -> None:
        output.update(content(done, status), raw=True)

    output = DisplayHandle()
    output.display(content(0, f"0/{steps}"), raw=True)
    return _timed(steps, update, _SECONDS_BETWEEN_UPDATES)


def _timed(steps: int, show: Callable[[int, str], None], interval: float) -> Iterator[int]:
    """Shows the count and the time left after the second step, the last, and each interval."""
    first = shown = time.monotonic()
    for step in range(steps):
        yield step
        now = time.monotonic()
        if step == 0:
            first = now  # The first step compiles, so it says little about the rest.
        if step in (1, steps - 1) or (step and now - shown >= interval):
            seconds = (now - first) / max(step, 1) * (steps - step - 1)
            show(step + 1, f"{step + 1}/{steps}, {datetime.timedelta(seconds=round(seconds))} left")
            shown = now
