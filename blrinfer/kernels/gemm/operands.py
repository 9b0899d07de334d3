"""What the planner knows of an operand: where its tiles lie, and nothing of their values."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.plan import stages


def starts(sizes: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Return the prefix sums, from zero to the total."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


class Dense(NamedTuple):
    """A dense matrix with one unit stride. It borrows its tiles from the other operands."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]
    stride: int
    by_columns: bool

    @property
    def T(self) -> "Dense":
        return Dense(self.widths, self.heights, self.stride, not self.by_columns)

    def offset(self, row: np.ndarray | int, column: np.ndarray | int) -> np.ndarray | int:
        return column * self.stride + row if self.by_columns else row * self.stride + column


@dataclass(frozen=True)
class Compressed:
    """A layout without pivots, as arrays [tile rows, tile columns].

    A dense diagonal is a third flat tensor, of row-major tiles or of column-major ones. Its tiles have rank 0 here.
    """

    layout: TLRLayout
    diagonal: bool = False
    diagonal_by_columns: bool = False

    @cached_property
    def T(self) -> "Compressed":
        return compressed(self.layout.transposed, self.diagonal, self.diagonal and not self.diagonal_by_columns)

    @property
    def heights(self) -> tuple[int, ...]:
        return self.layout.heights

    @property
    def widths(self) -> tuple[int, ...]:
        return self.layout.widths

    def _of_tiles(self, field: str) -> np.ndarray:
        return np.array([getattr(tile, field) for tile in self.layout.tiles], np.int64).reshape(self.layout.grid)

    @cached_property
    def ranks(self) -> np.ndarray:
        """The ranks as stored, with their padding."""
        return self._of_tiles("stored_rank")

    @cached_property
    def outer_offsets(self) -> np.ndarray:
        return self._of_tiles("outer_offset")

    @cached_property
    def inner_offsets(self) -> np.ndarray:
        return self._of_tiles("inner_offset")

    @cached_property
    def places(self) -> np.ndarray:
        """Each tile's first component, counted tile row by tile row as a Linear layer's intermediate has them."""
        return starts(self.ranks.ravel())[:-1].reshape(self.ranks.shape)

    @cached_property
    def column_places(self) -> np.ndarray:
        """The same, counted tile column by tile column. `scatter` leads from this order to the other."""
        return starts(self.ranks.T.ravel())[:-1].reshape(self.ranks.T.shape).T

    @cached_property
    def scatter(self) -> np.ndarray:
        first = stages(self.layout)[0]
        return np.array(first.scatter or range(first.target_width), np.int64)

    @cached_property
    def diagonal_offsets(self) -> np.ndarray:
        return starts(tuple(height * width for height, width in zip(self.heights, self.widths, strict=False)))


# One object for each structure, so that its arrays are made once.
compressed = lru_cache(maxsize=256)(Compressed)

Operand = Compressed | Dense
