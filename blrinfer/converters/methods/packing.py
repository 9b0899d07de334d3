"""From a layer's fitted tiles to the weight that is stored."""

import torch

from blrinfer.converters.methods.blast import normalized
from blrinfer.converters.methods.pivoting import Pivoted, pivot, pivot_within
from blrinfer.converters.methods.quantization import incoherent_factors, quantize
from blrinfer.converters.methods.tlr import TiledWeight, TLRFit
from blrinfer.formats.codecs import Codec
from blrinfer.formats.tlr import Factors, Side, TLRLayout, pack
from blrinfer.formats.weight import Weight


def _factors(layer: TiledWeight, number: int, side: Side, pivots: int, codec: Codec) -> Pivoted:
    whitener, tile = layer.whiteners[number], layer.tiles[number]
    if tile is None:
        dense = layer.weight[whitener.span]
        identity = torch.eye(dense.shape[side == "inner"], device=dense.device)
        return Pivoted(Factors(dense.T, identity) if side == "inner" else Factors(identity, dense), len(identity), 0.0)
    found = pivot(tile, whitener, side, pivots)
    return found._replace(factors=incoherent_factors(tile, whitener)) if codec.quantized and not pivots else found


def _best_factors(fit: TLRFit, side: Side) -> list[Pivoted]:
    return [
        pivot_within(tile, fit.whiteners[number], side, fit.tiling.alignment, fit.values[number])
        if tile is not None and fit.pivoted and fit.codec.allows_pivots
        else _factors(fit, number, side, 0, fit.codec)
        for number, tile in enumerate(fit.tiles)
    ]


def pack_fit(fit: TLRFit, dtype: torch.dtype) -> Weight:
    """Return the stored weight. Pivots go on whichever side adds less loss, where the grid allows both."""
    if fit.blast is not None:
        return Weight.encode(fit.blast.layout, normalized(fit.blast), fit.codec, dtype)
    heights, widths, alignment = fit.tiling
    sides: tuple[Side, ...] = ("inner", "outer") if fit.pivoted and len(widths) == 1 else ("inner",)
    forms = {side: _best_factors(fit, side) for side in sides}
    side = min(sides, key=lambda side: sum(tile.loss for tile in forms[side]))
    rows = [forms[side][start : start + len(widths)] for start in range(0, len(fit.tiles), len(widths))]
    ranks = tuple(tuple(len(tile.factors.inner) for tile in row) for row in rows)
    pivots = tuple(tuple(tile.pivots for tile in row) for row in rows)
    layout = (TLRLayout if fit.is_dense else fit.layout_type)(heights, widths, ranks, pivots, side, alignment)
    return quantize(pack(layout, [tile.factors for tile in forms[side]]), fit.whiteners, fit.codec, dtype)


def repack(layer: TiledWeight, like: Weight) -> Weight:
    """Return tiles that have changed since they were read from a weight, in that weight's layout, codec and type."""
    layout, codec, _ = like
    if layer.blast is not None:
        return Weight.encode(layout, normalized(layer.blast), codec, like.dtype)
    assert isinstance(layout, TLRLayout)
    pivots = (count for row in layout.pivots for count in row)
    tiles = [_factors(layer, number, layout.pivot_side, count, codec).factors for number, count in enumerate(pivots)]
    return quantize(pack(layout, tiles), layer.whiteners, codec, like.dtype)
