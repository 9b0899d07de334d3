"""The errors that a user can fix. The command line prints them without a traceback."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

on_command_line = ContextVar("on_command_line", default=False)


def option(keyword: str, value: object = None) -> str:
    """Spell an option as the user would: `max_size` or `device='cpu'` in Python, and as a flag in a command."""
    if on_command_line.get():
        return f"--{keyword.replace('_', '-')}" + ("" if value is None or value is True else f" {value}")
    return keyword if value is None else f"{keyword}={value!r}"


class BlrinferError(Exception):
    """A request that cannot be carried out. The message names the cause and, where there is one, the fix."""


class CheckpointError(BlrinferError):
    """A checkpoint that is damaged, incomplete or written by a newer release."""


class CannotWrite(BlrinferError):
    """A write that failed, as on a full disk. Files that were finished before it are intact."""


def is_out_of_memory(error: Exception) -> bool:
    """Return whether a GPU or the host ran out of memory. torch has no exception class for the host."""
    return type(error).__name__ in ("OutOfMemoryError", "MemoryError") or "DefaultCPUAllocator" in str(error)


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """Re-raise any exception as a `BlrinferError` that starts with `failure`, for a library that reads user files."""
    try:
        yield
    except Exception as error:
        if isinstance(error, BlrinferError) or is_out_of_memory(error):
            raise
        reason = repr(error) if isinstance(error, LookupError) else " ".join(str(error).split("\n")[:2])
        raise BlrinferError(f"{failure}: {textwrap.shorten(reason, 240) or repr(error)}") from error
