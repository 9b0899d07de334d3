"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from blrinfer.sizes import duration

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


def _time_left(spent: float, done: int, count: int, later: float) -> str:
    if done == count:
        return f"in {duration(spent)}"
    left = spent / done * (count - done)
    return f"{duration(left)} left" + f", and roughly {duration(left + later)} for the whole run" * (later > 0)


def track(items: Sequence[Item], description: str, show: bool = True, later: float = 0) -> Iterator[Item]:
    """Yield the items, and show how many are done and the time left. `later` is the seconds of the steps to come."""
    if not show:
        yield from items
        return
    console = Console(stderr=True, highlight=False, markup=False)
    bar = Progress("{task.description}", BarColumn(20), MofNCompleteColumn(), "{task.fields[left]}", console=console)
    task = bar.add_task(description, total=len(items), left="")
    with bar if console.is_terminal else nullcontext():
        start = last = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            bar.update(task, completed=done, left=(left := _time_left(now - start, done, len(items), later)))
            if not console.is_terminal and (now - last > _SECONDS_BETWEEN_LINES or done in (1, len(items))):
                say(f"{description}: {done}/{len(items)}, {left}")
                last = now
