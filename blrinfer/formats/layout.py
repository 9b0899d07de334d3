"""The layout of a tile-low-rank (TLR) matrix: its grid, its ranks and where each factor is stored.

Tile (i, j) of a matrix [out, in] is `outer.T @ inner`, with outer: [rank, height] and inner: [rank, width].
In a pivoted tile the first `pivots` columns of one factor are those of the identity and are not stored.
A dense tile is the limit of that, where the whole factor is the identity. An empty tile has rank 0.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from blrinfer.errors import BlrinferError

if TYPE_CHECKING:
    from torch import Tensor

Side = Literal["inner", "outer"]
Table = tuple[tuple[int, ...], ...]

ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64)
MAX_FEATURES = 2**24
MAX_TILES = 2**16


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def cut(length: int, parts: int, alignment: int) -> tuple[int, ...]:
    """Cut `length` into `parts` near-equal pieces, each starting at a multiple of `alignment`.

    Gives fewer pieces where `length` holds fewer aligned units than that.
    """
    units = -(-length // alignment)
    parts = min(parts, units)
    bounds = [min(length, -(-units * part // parts) * alignment) for part in range(parts + 1)]
    return tuple(bounds[part + 1] - bounds[part] for part in range(parts))


class Tile(NamedTuple):
    """One tile's place in the matrix and in the two packed factors."""

    row: int
    column: int
    top: int
    left: int
    height: int
    width: int
    rank: int
    stored_rank: int  # the rank, rounded up to the alignment with zero components
    outer_pivots: int
    inner_pivots: int
    outer_offset: int
    inner_offset: int

    @property
    def outer_shape(self) -> tuple[int, int]:
        return self.stored_rank, self.height - self.outer_pivots

    @property
    def inner_shape(self) -> tuple[int, int]:
        return self.stored_rank, self.width - self.inner_pivots

    @property
    def kind(self) -> str:
        if self.rank == 0:
            return "empty"
        if self.outer_pivots == self.height or self.inner_pivots == self.width:
            return "dense"
        return "pivoted" if self.outer_pivots or self.inner_pivots else "low-rank"


@dataclass(frozen=True)
class TLRLayout:
    """Everything about a TLR matrix but its values. An instance is always valid."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]
    ranks: Table
    pivots: Table
    pivot_side: Side = "inner"
    alignment: int = 8
    interleaved: bool = False  # output `position * rows + row` comes from that position of that tile row

    def __post_init__(self) -> None:
        self._check_grid()
        for i, height in enumerate(self.heights):
            for j, width in enumerate(self.widths):
                self._check_tile(i, j, height, width)

    def __hash__(self) -> int:
        return hash(self.key)  # a string keeps its hash, and a tuple does not

    def _check_grid(self) -> None:
        for name, sizes in (("heights", self.heights), ("widths", self.widths)):
            if not sizes or any(type(size) is not int or size < 1 for size in sizes):
                raise BlrinferError(f"tile {name} must be positive integers")
            if sum(sizes) > MAX_FEATURES:
                raise BlrinferError(f"tile {name} add up to more than the limit of {MAX_FEATURES}")
        rows, columns = self.grid
        if rows * columns > MAX_TILES:
            raise BlrinferError(f"a {rows}x{columns} grid has more than the limit of {MAX_TILES} tiles")
        for name, table in (("ranks", self.ranks), ("pivots", self.pivots)):
            if len(table) != rows or any(len(row) != columns for row in table):
                raise BlrinferError(f"{name} do not form a {rows}x{columns} table, as the grid does")
        if type(self.alignment) is not int or self.alignment not in ALIGNMENTS:
            raise BlrinferError(f"alignment {self.alignment!r} is not one of {ALIGNMENTS}")
        if self.pivot_side not in ("inner", "outer"):
            raise BlrinferError(f"pivot side {self.pivot_side!r} is neither 'inner' nor 'outer'")

        if type(self.interleaved) is not bool:
            raise BlrinferError(f"interleaved is {self.interleaved!r}, and neither true nor false")
        if self.interleaved and (len(set(self.heights)) > 1 or any(map(any, self.pivots))):
            raise BlrinferError("interleaved outputs need tile rows of one height, and no pivots")

    def _check_tile(self, i: int, j: int, height: int, width: int) -> None:
        rank, pivots = self.ranks[i][j], self.pivots[i][j]
        side = width if self.pivot_side == "inner" else height
        if type(pivots) is not int or not 0 <= pivots <= side:
            raise BlrinferError(f"tile ({i}, {j}) has {pivots!r} pivots, outside 0 to {side}")
        most = side if pivots == side else min(height, width)
        if type(rank) is not int or not pivots <= rank <= most:
            raise BlrinferError(f"tile ({i}, {j}) has rank {rank!r}, outside {pivots} to {most}")
        if pivots % self.alignment and pivots != side:
            raise BlrinferError(f"tile ({i}, {j}) has {pivots} pivots, no multiple of the alignment")
        # Otherwise a tile row's outer factors differ in length, and its sum is no longer one reduction.
        if pivots and self.pivot_side == "outer" and len(self.widths) > 1:
            raise BlrinferError("pivots on the outer side need a grid with one column")

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.heights), len(self.widths)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return sum(self.heights), sum(self.widths)

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        """All tiles, row by row. Outer factors are packed in this order, inner factors column by column."""
        tops, lefts = [0, *accumulate(self.heights)], [0, *accumulate(self.widths)]
        tiles, offset = {}, 0
        for i, height in enumerate(self.heights):
            for j, width in enumerate(self.widths):
                rank, pivots = self.ranks[i][j], self.pivots[i][j]
                stored = round_up(rank, self.alignment)
                outer, inner = (pivots, 0) if self.pivot_side == "outer" else (0, pivots)
                tiles[j, i] = Tile(i, j, tops[i], lefts[j], height, width, rank, stored, outer, inner, offset, 0)
                offset += stored * (height - outer)
        offset = 0
        for position, tile in sorted(tiles.items()):
            tiles[position] = tile._replace(inner_offset=offset)
            offset += tile.stored_rank * tile.inner_shape[1]
        return tuple(tiles.values())

    @cached_property
    def outer_size(self) -> int:
        return sum(tile.stored_rank * tile.outer_shape[1] for tile in self.tiles)

    @cached_property
    def inner_size(self) -> int:
        return sum(tile.stored_rank * tile.inner_shape[1] for tile in self.tiles)

    @property
    def values(self) -> int:
        """Values stored, padding included."""
        return self.outer_size + self.inner_size

    @cached_property
    def transposed(self) -> "TLRLayout":
        """The layout of the transpose, whose outer factors are this one's inner factors as they lie, and so on."""
        ranks, pivots = (tuple(zip(*table, strict=True)) for table in (self.ranks, self.pivots))
        side: Side = "outer" if self.pivot_side == "inner" and any(map(any, pivots)) else "inner"
        return TLRLayout(self.widths, self.heights, ranks, pivots, side, self.alignment)

    def in_output_order(self, values: "Tensor") -> "Tensor":
        """values: [..., out], tile row by tile row."""
        return values.unflatten(-1, (len(self.heights), -1)).mT.flatten(-2) if self.interleaved else values

    def by_tile_rows(self, values: "Tensor") -> "Tensor":
        """The inverse of `in_output_order`."""
        return values.unflatten(-1, (-1, len(self.heights))).mT.flatten(-2) if self.interleaved else values

    def to_record(self) -> dict[str, Any]:
        return {
            "heights": list(self.heights),
            "widths": list(self.widths),
            "ranks": [list(row) for row in self.ranks],
            "pivots": [list(row) for row in self.pivots],
            "pivot_side": self.pivot_side,
            "alignment": self.alignment,
            **({"interleaved": True} if self.interleaved else {}),
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "TLRLayout":
        try:
            return cls(
                tuple(record["heights"]),
                tuple(record["widths"]),
                tuple(tuple(row) for row in record["ranks"]),
                tuple(tuple(row) for row in record["pivots"]),
                record["pivot_side"],
                record["alignment"],
                record.get("interleaved", False),
            )
        except KeyError as error:
            raise BlrinferError(f"the field {error} is missing") from None
        except TypeError:
            raise BlrinferError("heights and widths must be lists, ranks and pivots lists of lists") from None

    @cached_property
    def key(self) -> str:
        """The layout as a string, which a torch operator can take as an argument."""
        return json.dumps(self.to_record(), separators=(",", ":"))
