"""From a layer's fitted tiles to the packed matrix that is stored."""

import torch
from torch import Tensor

from blrinfer.converters.pivoting import Pivoted, pivot, pivot_within
from blrinfer.converters.rounding import can_pivot, mixed, quantized
from blrinfer.converters.tiles import LayerFit, Tiled
from blrinfer.converters.whitening import Frame, Truncation
from blrinfer.formats.quantized import FLOAT, STORAGES, QuantizedTLR
from blrinfer.formats.tlr import Factors, PackedTLR, Side, TLRLayout, pack

Stored = PackedTLR | QuantizedTLR


def _dense_tile(dense: Tensor, side: Side) -> Pivoted:
    identity = torch.eye(dense.shape[side == "inner"], device=dense.device)
    return Pivoted(Factors(dense.T, identity) if side == "inner" else Factors(identity, dense), len(identity), 0.0)


def _pack(layout: TLRLayout, tiles: list[Pivoted], layer: Tiled, storage: str, dtype: torch.dtype) -> Stored:
    matrix = pack(layout, [tile.factors for tile in tiles])
    if storage != FLOAT:
        return quantized(matrix, layer.frames, STORAGES[storage], dtype)
    return PackedTLR(layout, matrix.outer.to(dtype), matrix.inner.to(dtype))


def _with_pivots(tile: Truncation, frame: Frame, side: Side, pivots: int, storage: str) -> Pivoted:
    found = pivot(tile, frame, side, pivots)
    return found if pivots or storage == FLOAT else found._replace(factors=mixed(tile, frame))


def _stored_tiles(fit: LayerFit, side: Side) -> list[Pivoted]:
    tiles = []
    for number, (frame, tile) in enumerate(zip(fit.frames, fit.tiles, strict=True)):
        if tile is None:
            tiles.append(_dense_tile(fit.weight[frame.rows, frame.columns], side))
        elif fit.pivoted and can_pivot(fit.storages[0]):
            tiles.append(pivot_within(tile, frame, side, fit.tiling.alignment, fit.values[number]))
        else:
            tiles.append(_with_pivots(tile, frame, side, 0, fit.storages[0]))
    return tiles


def packed(fit: LayerFit, dtype: torch.dtype) -> Stored:
    """Pivots go on whichever side adds less loss, where the grid allows both."""
    heights, widths, alignment = fit.tiling
    sides: tuple[Side, ...] = ("inner", "outer") if fit.pivoted and len(widths) == 1 else ("inner",)
    forms = {side: _stored_tiles(fit, side) for side in sides}
    side = min(sides, key=lambda side: sum(tile.loss for tile in forms[side]))
    rows = [forms[side][start : start + len(widths)] for start in range(0, len(fit.tiles), len(widths))]
    ranks = tuple(tuple(len(tile.factors.inner) for tile in row) for row in rows)
    pivots = tuple(tuple(tile.pivots for tile in row) for row in rows)
    return _pack(TLRLayout(heights, widths, ranks, pivots, side, alignment), forms[side], fit, fit.storages[0], dtype)


def repacked(layer: Tiled, layout: TLRLayout, storage: str, dtype: torch.dtype) -> Stored:
    """Tiles that have changed since they were read from a matrix, in that matrix's layout."""
    tiles = [
        _dense_tile(layer.weight[frame.rows, frame.columns], layout.pivot_side)
        if tile is None
        else _with_pivots(tile, frame, layout.pivot_side, layout.pivots[place.row][place.column], storage)
        for place, frame, tile in zip(layout.tiles, layer.frames, layer.tiles, strict=True)
    ]
    return _pack(layout, tiles, layer, storage, dtype)
