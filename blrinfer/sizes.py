"""Parsing and formatting of byte counts, fractions and durations."""

import re
from decimal import Decimal

from blrinfer.errors import BlrinferError

_SIZE = re.compile(r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?(b?)\s*", re.IGNORECASE)
_LEAST_PLAIN = 1000  # a smaller number with no unit is surely not meant in bytes


def parse_size(size: str | float | None, name: str) -> int | None:
    """Return the number of bytes in a size such as "8GB", "8G" or "8000000000". An error calls the option `name`."""
    if size is None or (type(size) is int and size > 0):
        return size
    if found := _SIZE.fullmatch(str(size)):
        number, prefix, binary, unit = found.groups("")
        count = int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " "))
        if count >= (1 if prefix or unit else _LEAST_PLAIN):
            return count
    raise BlrinferError(f"{name} takes a size such as 8GB, 7.5GiB or a count of bytes, and {size!r} was given")


def parse_share(share: str | float | None, name: str) -> float | None:
    try:
        if isinstance(share, str) and share.strip().endswith("%"):
            return float(share.strip()[:-1]) / 100
        return None if share is None else float(share)
    except (TypeError, ValueError):
        raise BlrinferError(f"{name} takes a share such as 0.8 or 80%, and {share!r} was given") from None


def size(count: float) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:.4g} {unit}"


def duration(seconds: float) -> str:
    """Format a rough length of time in the unit that suits it."""
    for unit, scale, most in (("s", 1, 90), ("min", 60, 100), ("h", 3600, 48)):
        if seconds / scale < most:
            return f"{max(1, round(seconds / scale, 1 if unit == 'h' else None)):g} {unit}"
    return f"{seconds / 86400:.0f} days"
