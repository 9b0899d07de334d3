"""Recipes: TOML files that choose a structure, a grid, and layers by the patterns of their names."""

import os
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path

from blrinfer.errors import BlrinferError


def _matches(pattern: str, name: str) -> bool:
    """Return whether a layer's name matches the pattern, which may leave out its leading parts."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


@dataclass(frozen=True)
class Recipe:
    structure: str | None = None
    grid: str | None = None
    keep: float | None = None
    exclude: list[str] = field(default_factory=list)
    ranks: dict[str, int] = field(default_factory=dict)  # with any, the layers that none matches stay dense

    def __post_init__(self) -> None:
        for name in ("structure", "grid"):
            if not isinstance(getattr(self, name), str | None):
                raise BlrinferError(f"{name} must be a string")
        if self.keep is not None and (type(self.keep) not in (int, float) or self.ranks):
            raise BlrinferError("keep must be a number, and cannot stand beside ranks")
        if not isinstance(self.exclude, list) or not all(isinstance(pattern, str) for pattern in self.exclude):
            raise BlrinferError("exclude must be a list of patterns")
        if not isinstance(self.ranks, dict) or any(type(rank) is not int or rank < 1 for rank in self.ranks.values()):
            raise BlrinferError('ranks must be a table of positive integers, its patterns in quotes: "mlp.*" = 64')

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Recipe":
        try:
            table = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
            known = [key.name for key in fields(cls)]
            if unknown := table.keys() - known:
                raise BlrinferError(f"it has the key {min(unknown)!r}, which is not one of {', '.join(known)}")
            return cls(**table)
        except (OSError, ValueError, BlrinferError) as error:
            raise BlrinferError(f"cannot use the recipe {path}: {error}") from None

    def check(self, names: Collection[str]) -> None:
        for pattern in (*self.exclude, *self.ranks):
            if not any(_matches(pattern, name) for name in names):
                examples = ", ".join(list(names)[:8])
                raise BlrinferError(f"the recipe's pattern {pattern!r} matches no layer; the first are {examples}")

    def rank_of(self, name: str) -> int | None:
        """Return the rank of the first pattern that matches the layer."""
        return next((rank for pattern, rank in self.ranks.items() if _matches(pattern, name)), None)

    def selects(self, name: str) -> bool:
        excluded = any(_matches(pattern, name) for pattern in self.exclude)
        return not excluded and (not self.ranks or self.rank_of(name) is not None)
