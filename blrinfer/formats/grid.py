"""Grids: how a matrix is cut into tiles, and what a tile of a given rank stores."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import cut

# The Hopper kernel moves blocks of 64 columns. A tile this large loses next to nothing when its rank
# moves in such steps; smaller tiles take steps of 8, the 16 bytes of a vector load.
_LARGE_TILE = 1024


class Tiling(NamedTuple):
    """A grid laid over one matrix."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]
    alignment: int


@dataclass(frozen=True)
class Grid:
    """Rows cut the outputs and columns the inputs. With `strips`, the rows cut the longer side instead."""

    rows: int = 1
    columns: int = 1
    strips: bool = False

    @classmethod
    def parse(cls, text: str) -> "Grid":
        if match := re.fullmatch(r"strips:0*([1-9]\d*)", text.strip().lower()):
            return cls(int(match[1]), strips=True)
        if match := re.fullmatch(r"0*([1-9]\d*)[x×]0*([1-9]\d*)", text.strip().lower()):
            return cls(int(match[1]), int(match[2]))
        raise BlrinferError(f"the grid {text!r} is neither strips:N nor ROWSxCOLS, such as strips:4 or 4x4")

    def __str__(self) -> str:
        return f"strips:{self.rows}" if self.strips else f"{self.rows}x{self.columns}"

    def over(self, height: int, width: int, rotated: bool = False) -> Tiling:
        """Tiles that may be `rotated` are cut at whole rotations, and their ranks fill the trellis code's blocks."""
        rows, columns = (1, self.rows) if self.strips and width > height else (self.rows, self.columns)
        large = min(height // rows, width // columns) >= _LARGE_TILE and height % 64 == width % 64 == 0
        alignment = 64 if large else 16 if rotated else 8
        down, across = (max(alignment, rotation_for(side) * rotated) for side in (height, width))
        return Tiling(cut(height, rows, down), cut(width, columns, across), alignment)


def rotation_for(width: int) -> int:
    """Return the size of the Hadamard blocks for that many inputs. Larger ones would limit where a layer is sliced."""
    return math.gcd(width, 64)


def spare_rank(rank: int, alignment: int) -> int:
    """Return how many of a pivoted tile's components have no pivot.

    The pivots are a tile's first channels, not the best ones. With as many pivots as components, the
    basis change is a near-singular square matrix; each spare component makes it better conditioned, and
    rounding errors grow only by about sqrt(rank / spare).
    """
    return min(rank, max(1, round(rank / 64 / alignment)) * alignment)


def tile_values(height: int, width: int, rank: int, pivots: int) -> int:
    return rank * (height + width - pivots)
