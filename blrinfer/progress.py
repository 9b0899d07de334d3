"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

Item = TypeVar("Item")

_SECONDS_BETWEEN_LINES = 20
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the newline


def printable(text: str, encoding: str | None = None) -> str:
    """Return text with escapes for control characters, which a terminal would obey, and for what `encoding` lacks.

    Newlines and tabs stay, and carriage returns are dropped.
    """
    text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")


def say(line: str, show: bool = True) -> None:
    if show:
        print(printable(line), file=sys.stderr, flush=True)


def track(items: Sequence[Item], description: str, show: bool = True) -> Iterator[Item]:
    """Yield the items, and show how many are done and the time left."""
    console = Console(stderr=True, highlight=False, markup=False)
    if not show:
        yield from items
    elif console.is_terminal:
        label, bar_column, _, time_left = Progress.get_default_columns()
        columns = (label, bar_column, MofNCompleteColumn(), time_left, "left")
        with Progress(*columns, console=console, speed_estimate_period=3600) as bar:
            yield from bar.track(items, description=description)
    else:
        start = last = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if now - last > _SECONDS_BETWEEN_LINES or done in (1, len(items)):
                left, last = timedelta(seconds=round((now - start) / done * (len(items) - done))), now
                console.print(f"{description}: {done}/{len(items)}, {left} left")
