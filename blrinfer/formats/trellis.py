"""Trellis-coded quantization with the bitshift trellis of QTIP (Tseng et al., 2024, arXiv:2406.11235).

A tile's outer *panel* is [height, stored rank], and its inner one [stored rank, width]. Each is padded and cut into
blocks of 16x16 symbols of k bits. The *state* at a symbol is the L bits that start there, wrapping round within the
block, and a hash of the state gives the level. A value is its level times the scale of its panel's row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.base import FLOAT, Codec, Parts, Rounder, Tensors
from blrinfer.formats.layout import Layout, overlaps, round_up
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import Table, Tile

MULTIPLIER = 0x92AD3BB4
INCREMENT = 0x5A61C6F2
BLOCK = 16
BITS = range(1, 7)
STATE_BITS = range(8, 17)
ACTIVATIONS = ("float", "int8")
FLOAT_TOKENS = 32  # a call of no more than these never rounds its activations

_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**22  # values decoded at a time, which bounds the temporaries

Symbols = tuple[Tensor, Tensor | None] | None  # a tile's outer and inner panels


def as_int32(value: int) -> int:
    """Return the signed integer that has the same low 32 bits."""
    return (value + 2**31) % 2**32 - 2**31


def levels(state_bits: int, device: torch.device | None = None) -> Tensor:
    """Return the int8 level of each state, [2**state_bits]: the mean of its hash's four bytes, rounded up, less 128."""
    hashes = torch.arange(2**state_bits, device=device) * MULTIPLIER + INCREMENT
    return ((sum((hashes >> shift & 255 for shift in (8, 16, 24)), hashes & 255) + 3) // 4 - 128).to(torch.int8)


def panel_bytes(rows: int, columns: int, bits: int) -> int:
    """Return the size of a panel's codes, padding included."""
    return round_up(rows, BLOCK) * round_up(columns, BLOCK) * bits // 8


def _pack(symbols: Tensor, bits: int) -> Tensor:
    """Return the codes of a padded panel. Eight symbols fill `bits` bytes."""
    eights = symbols.reshape(len(symbols) // BLOCK, BLOCK, -1, BLOCK).transpose(1, 2).reshape(-1, 8)
    words = sum((eights[:, n].long() << n * bits for n in range(1, 8)), eights[:, 0].long())
    return words.view(torch.uint8).view(-1, 8)[:, :bits].flatten()


def _unpack(blocks: Tensor, table: Tensor) -> Tensor:
    """Return the `table`'s levels [16 * rows, 2 * columns, 8] of blocks [rows, columns, 32 * bits].

    The states of eight symbols lie within the 64 bits that start at the first. Torch is slow along short axes, so the
    columns stay innermost until the end.
    """
    bits = blocks.shape[2] // 32
    words = blocks.clone().view(torch.int64).mT.contiguous()
    starts = torch.arange(0, 256 * bits, 8 * bits, device=blocks.device)
    at, shift = starts // 64, starts[:, None] % 64
    low = (words.index_select(1, at) >> shift) & ~(-2 << (63 - shift))  # the mask clears copies of the sign
    high = words.index_select(1, (at + 1) % (4 * bits)) << 1 << (63 - shift)
    windows = torch.stack((low | high).view(-1, 2, blocks.shape[1]).unbind(1), 2).flatten(1)
    states = windows.new_empty((8, *windows.shape), dtype=torch.int32)
    for number in range(8):
        states[number] = windows >> number * bits
    return table.index_select(0, states.bitwise_and_(len(table) - 1).view(-1)).view(states.shape).permute(1, 2, 0)


class Panel(NamedTuple):
    """A panel's place in a factor's codes, its scales and its decoded values."""

    codes: int
    scales: int
    target: int
    stride: int  # between rows of the decoded values
    rows: int
    columns: int
    used_rows: int  # components beyond the tile's rank decode to zero, whatever their symbols
    used_columns: int
    bits: int

    @property
    def size(self) -> int:
        return panel_bytes(self.rows, self.columns, self.bits)

    def blocks(self, codes: Tensor) -> Tensor:
        """Return a view [block rows, block columns, 32 * bits] of the factor's codes."""
        return codes[self.codes : self.codes + self.size].view(-(-self.rows // BLOCK), -1, 32 * self.bits)


@dataclass(frozen=True)
class TrellisFactor(Codec):
    """The trellis code of one factor of one layout. It decodes to the order of `Layout.by_depth`."""

    name, suffixes, quantized, searched = "trellis", ("", "_scales"), True, True

    state_bits: int
    tiles: tuple[Tile, ...]  # those that have a panel
    panels: tuple[Panel, ...]
    matrices: tuple[tuple[int, int], ...]  # the shapes that make up the decoded factor; each row has one scale

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensors:
        codes = like.new_empty(sum(panel.size for panel in self.panels), dtype=torch.uint8)
        return codes, like.new_empty(sum(rows for rows, _ in self.matrices))

    def decode(self, stored: Tensors, shape: tuple[int, ...]) -> Tensor:
        codes, scales = stored
        if not self.matrices:
            return scales.clone()  # which is as empty as the values, and has a gradient
        values, chunk = scales.new_zeros(shape), _CPU_CHUNK if codes.is_cpu else _GPU_CHUNK
        table = levels(self.state_bits, codes.device).to(scales.dtype)
        for panel in self.panels:
            target = values.as_strided((panel.used_rows, panel.used_columns), (panel.stride, 1), panel.target)
            blocks, step = panel.blocks(codes), max(1, chunk // (BLOCK * panel.columns))
            for top in range(0, panel.used_rows, step * BLOCK):
                part = target[top : top + step * BLOCK]
                found = _unpack(blocks[top // BLOCK :][:step], table)
                part.copy_(found.flatten(1)[: len(part), : panel.used_columns])
        parts = values.split([rows * columns for rows, columns in self.matrices])
        pairs = zip(parts, scales.split([rows for rows, _ in self.matrices]), self.matrices, strict=True)
        if torch.is_grad_enabled() and scales.requires_grad:
            return torch.cat([(part.view(size) * own[:, None]).flatten() for part, own, size in pairs])
        for part, own, size in pairs:
            part.view(size).mul_(own[:, None])
        return values


class _Coded(NamedTuple):
    """One tile's codes, as blocks. A dense tile has no inner ones, and an empty tile none at all."""

    rank: int
    pivots: int
    bits: int
    outer: Any
    inner: Any
    inner_scales: Any


@dataclass(frozen=True)
class Trellis(Codec):
    """The trellis code of a rotated layer, with `bits` for each symbol of each tile, and 0 for an empty tile.

    With int8 `activations`, a call of many tokens rounds the source of each product to that type.
    """

    name, suffixes, quantized, searched = "trellis", ("", "_scales"), True, True
    allows_pivots, automatic = False, False

    state_bits: int = 12
    bits: Table = ()
    activations: str = "float"

    def __post_init__(self) -> None:
        if type(self.state_bits) is not int or self.state_bits not in STATE_BITS:
            raise BlrinferError(f"state_bits is {self.state_bits!r}, outside {STATE_BITS[0]} to {STATE_BITS[-1]}")
        if not isinstance(self.bits, list | tuple) or not all(isinstance(row, list | tuple) for row in self.bits):
            raise BlrinferError("bits must be a list of lists")
        if self.activations not in ACTIVATIONS:
            raise BlrinferError(f"activations is {self.activations!r}, and neither 'float' nor 'int8'")
        object.__setattr__(self, "bits", tuple(map(tuple, self.bits)))  # JSON gives lists

    def to_record(self) -> dict[str, Any]:
        return {
            "state_bits": self.state_bits,
            "bits": [list(row) for row in self.bits],
            "activations": self.activations,
        }

    def from_record(self, record: Mapping[str, Any]) -> "Trellis":
        try:
            return Trellis(record["state_bits"], record["bits"], record["activations"])
        except KeyError as error:
            raise BlrinferError(f"the field {error} is missing") from None

    def bytes_per_value(self, itemsize: int) -> float:
        raise BlrinferError("a trellis code's size depends on each tile's bits and shape, and not on its values alone")

    def encode(self, values: Tensor, dtype: torch.dtype, rounder: Rounder | None = None) -> Tensors:
        raise BlrinferError("a trellis code has no nearest level to round to; the converter's Viterbi search makes it")

    def _checked(self, layout: Layout) -> RotatedLayout:
        if not isinstance(layout, RotatedLayout):
            raise BlrinferError(f"the storage 'trellis' needs the kind 'rotated', not {layout.kind!r}")
        rows, columns = layout.grid
        if len(self.bits) != rows or any(len(row) != columns for row in self.bits):
            raise BlrinferError(f"bits do not form a {rows}x{columns} table, as the grid does")
        for tile in layout.tiles:
            if type(bits := self.bits[tile.row][tile.column]) is not int or bits not in (BITS if tile.rank else (0,)):
                needed = f"{BITS[0]} to {BITS[-1]}" if tile.rank else "0, since it is empty"
                raise BlrinferError(f"tile {tile[:2]} has {bits!r} bits, and needs {needed}")
        return layout

    def for_factor(self, layout: Layout, number: int) -> Any:
        layout = self._checked(layout)
        return FLOAT if number > 1 else self._inner(layout) if number else self._outer(layout)

    def _outer(self, layout: RotatedLayout) -> TrellisFactor:
        panels, matrices, codes, columns = {}, [], 0, len(layout.widths)
        for row in (layout.tiles[start : start + columns] for start in range(0, len(layout.tiles), columns)):
            *lefts, depth = accumulate((tile.stored_rank for tile in row), initial=0)
            matrices.append((row[0].height, depth))
            for tile, left, bits in zip(row, lefts, self.bits[row[0].row], strict=True):
                if bits:
                    shapes = tile.height, tile.stored_rank, tile.height, tile.inner_pivots or tile.rank
                    panels[tile] = Panel(codes, tile.top, row[0].outer_offset + left, depth, *shapes, bits)
                    codes += panels[tile].size
        return TrellisFactor(self.state_bits, tuple(panels), tuple(panels.values()), tuple(matrices))

    def _inner(self, layout: RotatedLayout) -> TrellisFactor:
        panels, codes, scales = {}, 0, 0
        for tile in sorted((tile for tile in layout.tiles if tile.kind == "low-rank"), key=lambda tile: tile.column):
            shapes, bits = (*tile.inner_shape, tile.rank, tile.width), self.bits[tile.row][tile.column]
            panels[tile] = Panel(codes, scales, tile.inner_offset, tile.width, *shapes, bits)
            codes, scales = codes + panels[tile].size, scales + tile.stored_rank
        return TrellisFactor(
            self.state_bits, tuple(panels), tuple(panels.values()), tuple(t.inner_shape for t in panels)
        )

    def pack(self, layout: Layout, symbols: Sequence[Symbols], device: torch.device) -> list[Tensor]:
        """Return the outer and the inner codes, from each tile's padded panels of symbols, given row by row."""
        given = dict(zip(self._checked(layout).tiles, symbols, strict=True))
        packed = []
        for number in range(2):
            factor, parts = self.for_factor(layout, number), [torch.empty(0, dtype=torch.uint8, device=device)]
            for tile, panel in zip(factor.tiles, factor.panels, strict=True):
                own = (given[tile] or (None, None))[number]
                shape = round_up(panel.rows, BLOCK), round_up(panel.columns, BLOCK)
                if own is None or own.shape != shape or own.dtype != torch.uint8 or own.max() >> panel.bits:
                    raise BlrinferError(f"tile {tile[:2]} needs a uint8 panel {shape} of {panel.bits}-bit symbols")
                parts.append(_pack(own, panel.bits).to(device))
            packed.append(torch.cat(parts))
        return packed

    def _by_tile(self, layout: RotatedLayout, stored: Sequence[Tensors]) -> list[list[_Coded]]:
        outer, inner = (dict(zip(f.tiles, f.panels, strict=True)) for f in (self._outer(layout), self._inner(layout)))
        rows: list[list[_Coded]] = [[] for _ in layout.heights]
        for tile in layout.tiles:
            left, right = outer.get(tile), inner.get(tile)
            blocks = left and left.blocks(stored[0][0]), right and right.blocks(stored[1][0])
            scales = right and stored[1][1][right.scales :][: right.rows]
            rows[tile.row].append(_Coded(tile.rank, tile.inner_pivots, left.bits if left else 0, *blocks, scales))
        return rows

    def _assemble(
        self, like: RotatedLayout, rows: list[list[_Coded]], outer_scales: Tensor, input_scales: Tensor, **fields: Any
    ) -> Parts:
        """Pack the tiles under `like` with other `fields`. A finer alignment drops needless padding."""
        ranks, pivots, bits = (tuple(tuple(tile[field] for tile in row) for row in rows) for field in range(3))
        layout, none = replace(like, ranks=ranks, pivots=pivots, **fields), outer_scales.new_empty(0, dtype=torch.uint8)
        outer, inner, scales = [none], [none], [outer_scales[:0]]
        for tile in layout.tiles:
            if tile.rank:
                outer.append(rows[tile.row][tile.column].outer[:, : -(-tile.stored_rank // BLOCK)].flatten())
        for tile in sorted(layout.tiles, key=lambda tile: tile.column):
            if (own := rows[tile.row][tile.column]).inner is not None:
                inner.append(own.inner[: -(-tile.stored_rank // BLOCK)].flatten())
                scales.append(own.inner_scales[: tile.stored_rank])
        stored = (
            (torch.cat(outer), outer_scales.clone()),
            (torch.cat(inner), torch.cat(scales)),
            (input_scales.clone(),),
        )
        return layout, replace(self, bits=bits), list(stored)

    def edges(self, layout: Layout, dim: int) -> Sequence[int]:
        layout = self._checked(layout)
        tiles = pairwise(accumulate((layout.heights, layout.widths)[dim], initial=0))
        return [*(edge for tile in tiles for edge in range(*tile, _slice_step(layout, dim))), layout.shape[dim]]

    def slice(self, layout: Layout, stored: Sequence[Tensors], dim: int, start: int, stop: int) -> Parts:
        layout = self._checked(layout)
        sizes, step = (layout.heights, layout.widths)[dim], _slice_step(layout, dim)
        spans, rows = overlaps(sizes, start, stop), self._by_tile(layout, stored)
        if any(span.start % step or (span.stop % step and span.stop < sizes[n]) for n, span in spans.items()):
            raise BlrinferError(
                f"trellis-coded {('outputs', 'inputs')[dim]} are sliced at the edges of tiles or at multiples of "
                f"{step} within one, not at {start} and {stop}"
            )
        cuts, alignment = tuple(map(len, spans.values())), layout.alignment
        outer_scales, input_scales = stored[0][1], stored[2][0]
        if dim == 0:
            rows = [[_cut_outputs(tile, span) for tile in rows[n]] for n, span in spans.items()]
            return self._assemble(layout, rows, outer_scales[start:stop], input_scales, heights=cuts)
        rows = [[_cut_inputs(row[n], span) for n, span in spans.items()] for row in rows]
        alignment = math.gcd(alignment, *(tile.pivots for row in rows for tile in row))
        return self._assemble(layout, rows, outer_scales, input_scales[start:stop], widths=cuts, alignment=alignment)

    def stacked(self, layout: Layout, other: Codec) -> Codec | None:
        if not isinstance(other, Trellis) or replace(other, bits=self.bits) != self:
            return None
        return replace(self, bits=self.bits + other.bits)

    def join(self, layout: Layout, stored: Sequence[Tensors], other: Parts) -> Parts | None:
        layout, (below, codec, theirs) = self._checked(layout), other
        if not isinstance(codec, Trellis) or replace(codec, bits=self.bits) != self:
            return None
        if not layout.shares_input(stored[2][0], below := codec._checked(below), theirs[2][0]):
            return None
        rows, scales = self._by_tile(layout, stored) + codec._by_tile(below, theirs), [stored[0][1], theirs[0][1]]
        heights, alignment = layout.heights + below.heights, min(layout.alignment, below.alignment)
        return self._assemble(layout, rows, torch.cat(scales), stored[2][0], heights=heights, alignment=alignment)


def _blocks_of(span: range) -> slice:
    return slice(span.start // BLOCK, -(-span.stop // BLOCK))


def _slice_step(layout: RotatedLayout, dim: int) -> int:
    return max(BLOCK, layout.rotation) if dim else BLOCK


def _cut_outputs(tile: _Coded, span: range) -> _Coded:
    return tile._replace(outer=tile.outer[_blocks_of(span)]) if tile.rank else tile


def _cut_inputs(tile: _Coded, span: range) -> _Coded:
    if tile.pivots:
        return tile._replace(rank=len(span), pivots=len(span), outer=tile.outer[:, _blocks_of(span)])
    return tile._replace(inner=tile.inner[:, _blocks_of(span)]) if tile.rank else tile
