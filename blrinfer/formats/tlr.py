"""The tile-low-rank (TLR) structure: its grid, its ranks and where each factor is stored.

Tile (i, j) of a matrix [out, in] is `outer.T @ inner`, with outer: [rank, height] and inner: [rank, width].
In a pivoted tile the first `pivots` columns of one factor are those of the identity and are not stored.
A dense tile is the limit of that, where the whole factor is the identity. An empty tile has rank 0.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import MAX_FEATURES, MAX_TILES, Layout, overlaps, round_up

ALIGNMENTS = (1, 2, 4, 8, 16, 32, 64)

Side = Literal["inner", "outer"]
Table = tuple[tuple[int, ...], ...]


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
class TLRLayout(Layout):
    """A grid of tiles, each with a rank of its own. The factors are `outer` and `inner`, both flat."""

    kind: ClassVar[str] = "tlr"

    heights: tuple[int, ...]
    widths: tuple[int, ...]
    ranks: Table
    pivots: Table
    pivot_side: Side = "inner"
    alignment: int = 8
    interleaved: bool = False  # output `position * rows + row` comes from that position of that tile row
    outer_rows: tuple[int, ...] = ()  # tile rows with their pivots on the outer side, where a join has mixed the sides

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
        side = width if self.side_of(i) == "inner" else height
        if type(pivots) is not int or not 0 <= pivots <= side:
            raise BlrinferError(f"tile ({i}, {j}) has {pivots!r} pivots, outside 0 to {side}")
        if type(rank) is not int or rank < pivots:
            raise BlrinferError(f"tile ({i}, {j}) has rank {rank!r}, and needs a whole number from {pivots} up")
        if pivots % self.alignment and pivots != side:
            raise BlrinferError(f"tile ({i}, {j}) has {pivots} pivots, no multiple of the alignment")
        # Otherwise a tile row's outer factors differ in length, and its sum is no longer one reduction.
        if pivots and self.side_of(i) == "outer" and len(self.widths) > 1:
            raise BlrinferError("pivots on the outer side need a grid with one column")

    def side_of(self, row: int) -> Side:
        """Return the side of a tile row's pivots."""
        return "outer" if row in self.outer_rows else self.pivot_side

    def check_stored(self) -> None:
        if self.outer_rows:
            raise BlrinferError("a stored layer has all its pivots on one side")
        for tile in self.tiles:
            pivots = tile.outer_pivots + tile.inner_pivots
            if tile.rank > (most := pivots if tile.kind == "dense" else min(tile.height, tile.width)):
                raise BlrinferError(f"tile {tile[:2]} has rank {tile.rank}, outside {pivots} to {most}")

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
                outer, inner = (pivots, 0) if self.side_of(i) == "outer" else (0, pivots)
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

    @cached_property
    def factor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"outer": (self.outer_size,), "inner": (self.inner_size,)}

    @cached_property
    def transposed(self) -> "TLRLayout":
        """The layout of the transpose, which reads the same two factors with their roles exchanged."""
        ranks, pivots = (tuple(zip(*table, strict=True)) for table in (self.ranks, self.pivots))
        side: Side = "outer" if self.pivot_side == "inner" and any(map(any, pivots)) else "inner"
        return TLRLayout(self.widths, self.heights, ranks, pivots, side, self.alignment)

    def in_output_order(self, values: Tensor) -> Tensor:
        """Put values [..., out] that come tile row by tile row into the order of the outputs."""
        return values.unflatten(-1, (len(self.heights), -1)).mT.flatten(-2) if self.interleaved else values

    def by_tile_rows(self, values: Tensor) -> Tensor:
        """Undo `in_output_order`."""
        return values.unflatten(-1, (-1, len(self.heights))).mT.flatten(-2) if self.interleaved else values

    def to_dense(self, factors: Sequence[Tensor]) -> Tensor:
        return PackedTLR(self, *factors).to_dense()

    def by_depth(self, factors: Sequence[Tensor], back: bool = False) -> list[Tensor]:
        """Transpose each tile row's outer panel to [outputs, components], or `back`."""
        (outer, inner), columns = factors, len(self.widths)
        rows = [self.tiles[start : start + columns] for start in range(0, len(self.tiles), columns)]
        shapes = [(sum(tile.stored_rank for tile in row), row[0].outer_shape[1]) for row in rows]
        panels = zip(outer.split([depth * width for depth, width in shapes]), shapes, strict=True)
        return [torch.cat([panel.view(shape[::-1] if back else shape).T.flatten() for panel, shape in panels]), inner]

    def edges(self, dim: int) -> Sequence[int]:
        return range(0, self.shape[dim] + 1, len(self.heights) if self.interleaved and dim == 0 else 1)

    def slice(self, factors: Sequence[Tensor], dim: int, start: int, stop: int) -> tuple[Layout, list[Tensor]]:
        sizes = [self.heights, self.widths]
        spans, rows = overlaps(sizes[dim], start, stop), len(self.heights)
        if self.interleaved and dim == 0:
            if start % rows or stop % rows:
                raise BlrinferError(f"interleaved outputs are sliced at multiples of {rows}, not at {start} and {stop}")
            spans = dict.fromkeys(range(rows), range(start // rows, stop // rows))
        packed, tiles = PackedTLR(self, *factors), []
        for tile in (tile for tile in self.tiles if tile[dim] in spans):
            span, parts, pivots = spans[tile[dim]], list(packed.stored(tile)), [tile.outer_pivots, tile.inner_pivots]
            parts[dim] = parts[dim][:, max(0, span.start - pivots[dim]) : max(0, span.stop - pivots[dim])]
            pivots[dim] = max(0, min(span.stop, pivots[dim]) - span.start)
            if pivots[dim]:
                # The components whose pivots remain come first. In a span of pivots alone, the others add nothing.
                parts = [part.roll(-span.start, 0)[: len(span) if pivots[dim] == len(span) else None] for part in parts]
            tiles.append((Factors(*parts), sum(pivots)))
        sizes[dim] = tuple(map(len, spans.values()))
        sides = [self.side_of(row) for row in (range(rows) if dim else spans)]
        return self._assemble(sizes[0], sizes[1], sides, tiles)

    def join(self, factors: Sequence[Tensor], other: Layout, others: Sequence[Tensor]) -> Any:
        if not isinstance(other, TLRLayout) or other.widths != self.widths or self.interleaved or other.interleaved:
            return None
        if len(others) != len(factors):  # the other is rotated
            return None
        both = PackedTLR(self, *factors), PackedTLR(other, *others)
        tiles = [(own.stored(tile), tile.outer_pivots + tile.inner_pivots) for own in both for tile in own.layout.tiles]
        return self._assemble(self.heights + other.heights, self.widths, self._sides() + other._sides(), tiles)

    def stacked(self, other: Layout) -> Layout | None:
        return self._above(other) if isinstance(other, TLRLayout) and len(other.factor_shapes) == 2 else None

    def _above(self, other: "TLRLayout") -> "TLRLayout | None":
        # With more columns, the inner factors of the two would alternate.
        if other.widths != self.widths or len(self.widths) > 1 or self.interleaved or other.interleaved:
            return None
        ranks, pivots = self.ranks + other.ranks, self.pivots + other.pivots
        sides, alignment = self._sides() + other._sides(), min(self.alignment, other.alignment)
        layout = self._with_sides(self.heights + other.heights, self.widths, ranks, pivots, sides, alignment)
        return layout if layout.values == self.values + other.values else None  # a finer alignment may drop padding

    def _sides(self) -> list[Side]:
        return [self.side_of(row) for row in range(len(self.heights))]

    def _with_sides(
        self,
        heights: tuple[int, ...],
        widths: tuple[int, ...],
        ranks: Table,
        pivots: Table,
        sides: Sequence[Side],
        alignment: int,
    ) -> "TLRLayout":
        """Return a layout whose tile rows have their pivots on these sides."""
        used = {row: side for row, side in enumerate(sides) if any(pivots[row])}
        mixed = len(set(used.values())) > 1
        side: Side = "inner" if mixed else next(iter(used.values()), self.pivot_side)
        outer_rows = tuple(row for row, own in used.items() if own != side)
        return TLRLayout(heights, widths, ranks, pivots, side, alignment, self.interleaved, outer_rows)

    def _assemble(
        self, heights: tuple[int, ...], widths: tuple[int, ...], sides: list[Side], tiles: list[tuple["Factors", int]]
    ) -> tuple[Layout, list[Tensor]]:
        """Pack each tile's stored factors and pivots, given row by row, under an alignment that adds no padding."""
        rows = [tiles[start : start + len(widths)] for start in range(0, len(tiles), len(widths))]
        ranks = tuple(tuple(len(factors.inner) for factors, _ in row) for row in rows)
        pivots = tuple(tuple(count for _, count in row) for row in rows)
        alignment = math.gcd(self.alignment, *(count for row in ranks + pivots for count in row))
        outer = torch.cat([factors.outer.flatten() for factors, _ in tiles])
        inner = torch.cat([factors.inner.flatten() for column in zip(*rows, strict=True) for factors, _ in column])
        return self._with_sides(heights, widths, ranks, pivots, sides, alignment), [outer, inner]

    def summary(self) -> dict[str, Any]:
        kinds = Counter(tile.kind for tile in self.tiles)
        return {"grid": list(self.grid), "ranks": [list(row) for row in self.ranks], "tiles": dict(kinds)}

    def to_record(self) -> dict[str, Any]:
        return {
            "heights": list(self.heights),
            "widths": list(self.widths),
            "ranks": [list(row) for row in self.ranks],
            "pivots": [list(row) for row in self.pivots],
            "pivot_side": self.pivot_side,
            "alignment": self.alignment,
            **({"interleaved": True} if self.interleaved else {}),
            **({"outer_rows": list(self.outer_rows)} if self.outer_rows else {}),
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
                tuple(record.get("outer_rows", ())),
            )
        except KeyError as error:
            raise BlrinferError(f"the field {error} is missing") from None
        except TypeError:
            raise BlrinferError("heights and widths must be lists, ranks and pivots lists of lists") from None

    @cached_property
    def key(self) -> str:
        """The layout as a string, which a torch operator can take as an argument."""
        return json.dumps(self.to_record(), separators=(",", ":"))


class MonarchLayout(TLRLayout):
    """TLR with one rank for all tiles and no pivots (Dao et al., 2022, arXiv:2204.00595)."""

    kind = "monarch"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len({tile.rank for tile in self.tiles}) > 1 or any(map(any, self.pivots)):
            raise BlrinferError("a Monarch layer has one rank for all tiles, and no pivots")


class Factors(NamedTuple):
    """One tile as `outer.T @ inner`, with outer: [rank, height] and inner: [rank, width]."""

    outer: Tensor
    inner: Tensor


class PackedTLR(NamedTuple):
    """A TLR matrix as it is stored: outer factors packed by tile row, inner factors by tile column."""

    layout: TLRLayout
    outer: Tensor
    inner: Tensor

    def stored(self, tile: Tile) -> Factors:
        """Return views of a tile's stored values: padded in rank, and without the identity columns."""
        return Factors(
            _view(self.outer, tile.outer_offset, tile.outer_shape),
            _view(self.inner, tile.inner_offset, tile.inner_shape),
        )

    def factors(self, tile: Tile) -> Factors:
        """Return a tile's whole factors, with their identity columns and without padding."""
        outer, inner = self.stored(tile)
        return Factors(
            _with_identity(outer[: tile.rank], tile.outer_pivots), _with_identity(inner[: tile.rank], tile.inner_pivots)
        )

    def to_dense(self) -> Tensor:
        """Return the matrix [out, in], in float32 or wider so that the products add no rounding of their own."""
        dtype = torch.promote_types(self.outer.dtype, torch.float32)
        dense = self.outer.new_empty(self.layout.shape, dtype=dtype)
        for tile in self.layout.tiles:
            outer, inner = self.factors(tile)
            rows, columns = slice(tile.top, tile.top + tile.height), slice(tile.left, tile.left + tile.width)
            dense[rows, columns] = outer.to(dtype).T @ inner.to(dtype)
        return self.layout.in_output_order(dense.T).T


def _view(packed: Tensor, offset: int, shape: tuple[int, int]) -> Tensor:
    return packed[offset : offset + shape[0] * shape[1]].view(shape)


def _with_identity(stored: Tensor, pivots: int) -> Tensor:
    identity = torch.eye(len(stored), pivots, dtype=stored.dtype, device=stored.device)
    return torch.cat([identity, stored], dim=1)


def pack(layout: TLRLayout, factors: Sequence[Factors]) -> PackedTLR:
    """Pack whole factors, given row by row. Pivot columns are taken to hold the identity and are dropped."""
    like = factors[0].outer
    packed = PackedTLR(layout, like.new_zeros(layout.outer_size), like.new_zeros(layout.inner_size))
    for tile, (outer, inner) in zip(layout.tiles, factors, strict=True):
        if outer.shape != (tile.rank, tile.height) or inner.shape != (tile.rank, tile.width):
            raise BlrinferError(
                f"factors of shapes {tuple(outer.shape)} and {tuple(inner.shape)} do not fit tile "
                f"({tile.row}, {tile.column}), which is {tile.height}x{tile.width} with rank {tile.rank}"
            )
        stored = packed.stored(tile)
        stored.outer[: tile.rank] = outer[:, tile.outer_pivots :]
        stored.inner[: tile.rank] = inner[:, tile.inner_pivots :]
    return packed
