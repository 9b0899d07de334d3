"""A BLAST matrix: the tiles of a row share one outer factor, and those of a column one inner factor.

Tile (i, j) is `outer[i] @ diag(mixing[:, i, j]) @ inner[j]`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import MAX_FEATURES, MAX_TILES


@dataclass(frozen=True)
class BlastLayout:
    """A grid of equal tiles, each `height` by `width`. An instance is always valid."""

    rows: int
    columns: int
    height: int
    width: int
    rank: int

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            least = int(name != "rank")
            if type(size) is not int or not least <= size <= MAX_FEATURES:
                raise BlrinferError(f"{name} is {size!r}, outside {least} to {MAX_FEATURES}")
        if self.rows * self.columns > MAX_TILES:
            raise BlrinferError(f"a {self.rows}x{self.columns} grid has more than the limit of {MAX_TILES} tiles")

    @property
    def grid(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows * self.height, self.columns * self.width

    @property
    def factor_shapes(self) -> tuple[tuple[int, int, int], ...]:
        """Of outer, inner and mixing."""
        return (self.rows, self.height, self.rank), (self.columns, self.rank, self.width), (self.rank, *self.grid)

    @property
    def values(self) -> int:
        return self.rank * (sum(self.shape) + self.rows * self.columns)

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "BlastLayout":
        try:
            return cls(*(record[field.name] for field in fields(cls)))
        except KeyError as error:
            raise BlrinferError(f"the field {error} is missing") from None


class Blast(NamedTuple):
    outer: Tensor  # [rows, height, rank]
    inner: Tensor  # [columns, rank, width]
    mixing: Tensor  # [rank, rows, columns]

    @property
    def layout(self) -> BlastLayout:
        (rows, height, _), (columns, rank, width) = self.outer.shape, self.inner.shape
        return BlastLayout(rows, columns, height, width, rank)

    def inner_panels(self) -> Tensor:
        """What each tile row's outer factor multiplies: [rows, rank, in]."""
        return (self.mixing.transpose(0, 1)[..., None] * self.inner.transpose(0, 1)).flatten(2)

    def to_dense(self) -> Tensor:
        """The matrix [out, in], in float32 or wider so that the products add no rounding of their own."""
        wide = self.to(torch.promote_types(self.outer.dtype, torch.float32))
        return (wide.outer @ wide.inner_panels()).flatten(0, 1)

    def to(self, dtype: torch.dtype) -> "Blast":
        return Blast(*(factor.to(dtype).contiguous() for factor in self))

    @property
    def T(self) -> "Blast":
        return Blast(self.inner.mT, self.outer.mT, self.mixing.mT)
