"""The BLAST structure (Lee et al., 2024, arXiv:2410.21262).

The tiles of a row share one outer factor, and those of a column one inner factor.
Tile (i, j) is `outer[i] @ diag(mixing[:, i, j]) @ inner[j]`.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import MAX_FEATURES, MAX_TILES, Layout, overlaps


@dataclass(frozen=True)
class BlastLayout(Layout):
    """A grid of equal tiles, each `height` by `width`. The factors are those of `Blast`."""

    kind: ClassVar[str] = "blast"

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
    def factor_shapes(self) -> dict[str, tuple[int, ...]]:
        outer, inner = (self.rows, self.height, self.rank), (self.columns, self.rank, self.width)
        return {"outer": outer, "inner": inner, "mixing": (self.rank, *self.grid)}

    def to_dense(self, factors: Sequence[Tensor]) -> Tensor:
        return Blast(*factors).to_dense()

    def slice(self, factors: Sequence[Tensor], dim: int, start: int, stop: int) -> tuple[Layout, list[Tensor]]:
        """Tiles stay equal, so an edge inside one cuts them all finer."""
        outer, inner, mixing = Blast(*factors).T if dim else factors
        count, size, rank = outer.shape
        step = math.gcd(*map(len, overlaps([size] * count, start, stop).values()))
        owners = torch.arange(start, stop, step) // size
        part = Blast(outer.flatten(0, 1)[start:stop].reshape(len(owners), step, rank), inner, mixing[:, owners])
        part = part.T if dim else part
        return part.layout, list(part)

    def summary(self) -> dict[str, Any]:
        return {"grid": list(self.grid), "ranks": [[self.rank]], "tiles": {"blast": self.rows * self.columns}}


class Blast(NamedTuple):
    outer: Tensor  # [rows, height, rank]
    inner: Tensor  # [columns, rank, width]
    mixing: Tensor  # [rank, rows, columns]

    @property
    def layout(self) -> BlastLayout:
        (rows, height, _), (columns, rank, width) = self.outer.shape, self.inner.shape
        return BlastLayout(rows, columns, height, width, rank)

    def inner_panels(self) -> Tensor:
        """Return what each tile row's outer factor multiplies: [rows, rank, in]."""
        return (self.mixing.transpose(0, 1)[..., None] * self.inner.transpose(0, 1)).flatten(2)

    def to_dense(self) -> Tensor:
        """Return the matrix [out, in], in float32 or wider so that the products add no rounding of their own."""
        wide = self.to(torch.promote_types(self.outer.dtype, torch.float32))
        return (wide.outer @ wide.inner_panels()).flatten(0, 1)

    def to(self, dtype: torch.dtype) -> "Blast":
        return Blast(*(factor.to(dtype).contiguous() for factor in self))

    @property
    def T(self) -> "Blast":
        return Blast(self.inner.mT, self.outer.mT, self.mixing.mT)
