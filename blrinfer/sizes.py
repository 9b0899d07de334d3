"""Parsing and formatting of byte counts and fractions."""

import re

from blrinfer.errors import BlrinferError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)b\s*", re.IGNORECASE)


def parse_size(size: str | int | None, name: str) -> int | None:
    """Return the number of bytes in a size such as "8GB". An error calls the option `name`."""
    if size is None or (type(size) is int and size > 0):
        return size
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        number, prefix, binary = found.groups()
        if count := int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")):
            return count
    raise BlrinferError(f"{name} takes a size such as 8GB or 7.5GiB, and {size!r} was given")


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
