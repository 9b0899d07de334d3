"""Quantizing factors with error feedback: each rounding error is made up for by the values not yet rounded.

This is GPTQ (Frantar et al., 2022, arXiv:2210.17323) with feedback along both sides, as in YAQA (Tseng et al., 2025,
arXiv:2505.22988).
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from blrinfer.converters.methods.pivoting import balanced
from blrinfer.converters.methods.whitening import Truncation, Whitener, cholesky, submatrix
from blrinfer.formats.codecs import Codec
from blrinfer.formats.tlr import Factors, PackedTLR, Tile
from blrinfer.formats.weight import Weight

Nearest = Callable[[Tensor], Tensor]

_DAMPING = 1e-3  # of a moment's own diagonal
_PLAIN, _PIVOTED = 2, 12  # how many times a dense tile's loss factors have, as measured on SmolLM2-135M's layers


def expected_loss(tile: Tensor, whitener: Whitener, codec: Codec, pivoted: bool) -> tuple[float, float]:
    """Return the loss that quantization will add to the tile as factors, and as a dense one."""
    if not codec.expected_error:
        return 0.0, 0.0
    left, right = (root.lower.diagonal().square().sum() for root in (whitener.left, whitener.right))
    dense = codec.expected_error * (tile.square().mean().double() * left * right).item()
    return dense * (_PIVOTED if pivoted else _PLAIN), dense


def incoherent_factors(tile: Truncation, whitener: Whitener) -> Factors:
    """Return factors whose components are all alike, each a random rotation of the singular ones.

    Feedback then brings the noise down to the geometric mean of the spectrum, from its arithmetic mean.
    """
    roots, rank = tile.values.sqrt()[:, None], len(tile.values)
    draws = torch.randn(rank, rank, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(draws.to(roots.device)).Q
    return balanced(whitener.unwhiten_factors(rotation @ (roots * tile.left), rotation @ (roots * tile.right)))


def _feedback(moment: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return an order, costliest channel first, and in it a unit lower A with `moment = A.T @ diagonal @ A`."""
    order = (moment.diagonal() * weights).argsort(stable=True)
    moment = submatrix(moment, order)
    moment.diagonal().mul_(1 + _DAMPING).add_(1e-12 * moment.diagonal().mean() + 1e-30)
    root = cholesky(moment)
    return order.flip(0), (root / root.diagonal()).T.flip(0, 1).float()


def round_with_feedback(values: Tensor, scales: Tensor, left: Tensor, right: Tensor, nearest: Nearest) -> Tensor:
    """Return levels for values and scales [m, n], whose error E has a small tr(left E right Eᵀ).

    With both moments factored, that loss is a weighted sum of the squares of A E Bᵀ, for unit lower A and B. An entry
    of it depends only on errors above and to the left, so each antidiagonal can be rounded at once, to make it small.
    """
    (rows, a), (columns, b) = _feedback(left, scales.square().mean(1)), _feedback(right, scales.square().mean(0))
    # With the columns in reverse, an antidiagonal is a diagonal, and its rows and its columns are both slices.
    places, b, (m, n) = (rows[:, None], columns.flip(0)), b.flip(0, 1), values.shape
    values, scales = values[places], scales[places]
    levels, errors, passed = torch.empty_like(values), torch.zeros_like(values), values.new_zeros(n, m)  # (E Bᵀ)ᵀ
    for offset in range(n - 1, -m, -1):
        top, first = max(0, -offset), max(0, offset)
        bottom = top + (count := min(m - top, n - first))
        along = torch.linalg.vecdot(errors[top:bottom, first:], b[first : first + count, first:])
        above = torch.linalg.vecdot(a[top:bottom, :bottom], passed[first : first + count, :bottom])
        wanted, scale = values.diagonal(offset), scales.diagonal(offset)
        chosen = levels.diagonal(offset).copy_(nearest((wanted + along + above) / scale))
        error = torch.addcmul(wanted, chosen, scale, value=-1, out=errors.diagonal(offset))
        torch.add(along, error, out=passed.diagonal(-offset))
    return torch.empty_like(levels).index_put_(places, levels)


def _moment(lower: Tensor) -> Tensor:
    return lower @ lower.T


def quantize(matrix: PackedTLR, whiteners: Sequence[Whitener], codec: Codec, dtype: torch.dtype) -> Weight:
    """Encode the factor on the pivot side first. The other is then fitted again to it, and encoded in its turn."""
    layout, first = matrix.layout, int(matrix.layout.pivot_side == "inner")
    if not codec.quantized:
        return Weight.encode(layout, matrix[1:], codec, dtype)
    source = PackedTLR(layout, matrix.outer.float().clone(), matrix.inner.float().clone())
    levels = PackedTLR(layout, torch.zeros_like(source.outer), torch.zeros_like(source.inner))

    def stored(packed: PackedTLR, tile: Tile, side: int) -> Tensor:
        return packed.stored(tile)[side][: tile.rank]

    def rounder(side: int, scales: Tensor, nearest: Nearest) -> Tensor:
        spread = PackedTLR(layout, *layout.by_depth([source.outer, scales] if side else [scales, source.inner], True))
        for tile, whitener in zip(layout.tiles, whiteners, strict=True):
            if not (values := stored(source, tile, side)).numel():
                continue
            own, other = (root.lower for root in (whitener.left, whitener.right)[:: -1 if side else 1])
            before, scale = source.factors(tile), stored(spread, tile, side)
            moments = _moment(before[1 - side].double() @ other.double()), _moment(own[-values.shape[1] :].double())
            values.copy_(
                stored(levels, tile, side).copy_(round_with_feedback(values, scale, *moments, nearest)) * scale
            )
            if side == first:
                old, new = ((factors[side] @ own).double() for factors in (before, source.factors(tile)))
                (gram := _moment(new)).diagonal().mul_(1 + 1e-7).add_(1e-30)
                change = torch.cholesky_solve(new @ (old - new).T, cholesky(gram))
                stored(source, tile, 1 - side).add_(change.float() @ before[1 - side])
        return layout.by_depth(levels[1:])[side]

    sides = (first, 1 - first)
    encoded = {side: codec.encode(layout.by_depth(source[1:])[side], dtype, partial(rounder, side)) for side in sides}
    return Weight(layout, codec, [encoded[0], encoded[1]])
