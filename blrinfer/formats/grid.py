"""Grids: how a matrix is cut into tiles, and what a tile of a given rank stores."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import cut

# The Hopper kernel moves blocks of 64 columns. A tile this large loses next to nothing when its rank
# moves in such steps; smaller tiles take steps of 8, the 16 bytes of a vector load.
_LARGE_TILE = 1024
_LARGE_SHARD = 256  # the shortest shard of such a tile that keeps its steps


class Tiling(NamedTuple):
    """A grid laid over one matrix."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]
    alignment: int


class Shards(NamedTuple):
    """How tensor parallelism cuts a layer's outputs (`dim` 0) or inputs (`dim` 1).

    That side holds projections whose sizes are in the proportion of `members`, and each is cut into `count` shards.
    """

    count: int  # type: ignore[assignment]
    dim: int
    members: tuple[int, ...] = (1,)

    def sizes(self, length: int, step: int) -> list[int]:
        """Return the lengths of all shards of a side, with their edges at the nearest multiples of `step`."""
        parts = [member for member in self.members for _ in range(self.count)]
        edges = {round(length * edge / sum(parts) / step) * step for edge in accumulate(parts[:-1], initial=0)}
        return [stop - start for start, stop in pairwise([*sorted(e for e in edges if e < length), length])]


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

    def over(self, height: int, width: int, rotated: bool = False, shards: Shards | None = None) -> Tiling:
        """Return the tiles of a matrix. None of them crosses an edge of the `shards`.

        Tiles that may be `rotated` are cut at whole rotations, and their ranks fill the trellis code's blocks.
        """
        rows, columns = (1, self.rows) if self.strips and width > height else (self.rows, self.columns)
        large = min(height // rows, width // columns) >= _LARGE_TILE and height % 64 == width % 64 == 0
        least, sides = 16 if rotated else 8, [[height], [width]]
        if shards is not None:
            sides[shards.dim] = sizes = shards.sizes((height, width)[shards.dim], least)
            large = large and min(sizes) >= _LARGE_SHARD and math.gcd(*sizes) % 64 == 0
        alignment = 64 if large else least

        def tiles(sizes: list[int], count: int) -> tuple[int, ...]:
            step = max(alignment, rotation_for(*sizes) * rotated)
            return tuple(piece for size in sizes for piece in cut(size, -(-count // len(sizes)), step))

        return Tiling(tiles(sides[0], rows), tiles(sides[1], columns), alignment)


def rotation_for(*widths: int) -> int:
    """Return the size of the Hadamard blocks for tiles this wide. Larger ones would limit where a layer is sliced."""
    return math.gcd(*widths, 64)


def spare_rank(rank: int, alignment: int) -> int:
    """Return how many of a pivoted tile's components have no pivot.

    The pivots are a tile's first channels, not the best ones. With as many pivots as components, the
    basis change is a near-singular square matrix; each spare component makes it better conditioned, and
    rounding errors grow only by about sqrt(rank / spare).
    """
    return min(rank, max(1, round(rank / 64 / alignment)) * alignment)


def tile_values(height: int, width: int, rank: int, pivots: int) -> int:
    return rank * (height + width - pivots)
