"""Rounding factors to 8 or 4 bits, with each error fed forward to the values that are not yet rounded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blrinfer.converters.pivoting import balanced
from blrinfer.converters.whitening import Frame, Truncation, cholesky
from blrinfer.formats.quantized import QuantizedTLR, Storage, transposed_panels
from blrinfer.formats.tlr import Factors, PackedTLR, Tile

_DAMPING = 1e-3  # of a moment's own diagonal
_CLIPS = (1.0, 0.95, 0.9, 0.85)  # shares of a group's largest value that a scale of 4 bits may reach
_HEADROOM = {"int8": 1.03, "fp8": 2.0, "int4": 1.0}  # for what the feedback adds to a value

# The loss of a dense tile over `_unit`, and how many times that factors lose, as found on SmolLM2-135M's layers.
_NOISE = {"int8": 4.5e-5, "fp8": 5e-4, "int4": 9e-3}
_PLAIN, _PIVOTED = 2, 12


def can_pivot(storage: str) -> bool:
    """In 4 bits, the noise of a pivoted basis outweighs the rank that it buys."""
    return storage != "int4"


def _unit(tile: Tensor, frame: Frame) -> float:
    """The loss of errors as large as the weights, after feedback."""
    left, right = (root.lower.diagonal().square().sum() for root in (frame.left, frame.right))
    return (tile.square().mean().double() * left * right).item()


def expected_noise(tile: Tensor, frame: Frame, storage: str, pivoted: bool) -> tuple[float, float]:
    """The loss that rounding will add to the tile as factors, and as a dense one."""
    dense = _NOISE[storage] * _unit(tile, frame)
    return dense * (_PIVOTED if pivoted else _PLAIN), dense


def mixed(tile: Truncation, frame: Frame) -> Factors:
    """Factors whose components are all alike, each a fixed mixture of the singular ones.

    Feedback then brings the noise down to the geometric mean of the spectrum, from its arithmetic mean.
    """
    roots, rank = tile.values.sqrt()[:, None], len(tile.values)
    draws = torch.randn(rank, rank, generator=torch.Generator().manual_seed(0))
    rotation = torch.linalg.qr(draws.to(roots.device)).Q
    return balanced(frame.unwhiten_factors(rotation @ (roots * tile.left), rotation @ (roots * tile.right)))


def scales_for(values: Tensor, storage: Storage, dtype: torch.dtype) -> Tensor:
    """One for each group. It has the sign that gives the largest value the lowest level, which has no opposite."""
    groups = storage.groups(values)
    largest = groups.gather(1, groups.abs().argmax(1, keepdim=True)) * (_HEADROOM[storage.name] / storage.lowest)
    tiny, trials, errors = torch.finfo(dtype).tiny * torch.finfo(dtype).eps, [], []
    for clip in _CLIPS if storage.bits == 4 else _CLIPS[:1]:
        scales = (clip * largest).to(dtype).float()
        trials.append(scales := torch.where(scales.abs() > 1e-30, scales, max(tiny, 1e-30)).to(dtype).float())
        errors.append((storage.nearest(groups / scales) * scales - groups).square().sum(1, keepdim=True))
    return torch.cat(trials, 1).gather(1, torch.cat(errors, 1).argmin(1, keepdim=True))[:, 0].to(dtype)


def _feedback(moment: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An order, the costliest channel first, and in that order a unit lower A with `moment = A.T @ diagonal @ A`."""
    order = (moment.diagonal() * weights).argsort(stable=True)
    moment = moment[order[:, None], order]
    moment.diagonal().mul_(1 + _DAMPING).add_(1e-12 * moment.diagonal().mean() + 1e-30)
    root = cholesky(moment)
    return order.flip(0), (root / root.diagonal()).T.flip(0, 1).float()


def rounded(values: Tensor, scales: Tensor, left: Tensor, right: Tensor, storage: Storage) -> Tensor:
    """Levels for values and scales [m, n], whose error E has a small tr(left E right Eᵀ).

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
        chosen = levels.diagonal(offset).copy_(storage.nearest((wanted + along + above) / scale))
        error = torch.addcmul(wanted, chosen, scale, value=-1, out=errors.diagonal(offset))
        torch.add(along, error, out=passed.diagonal(-offset))
    return torch.empty_like(levels).index_put_(places, levels)


def _moment(lower: Tensor) -> Tensor:
    return lower @ lower.T


def quantized(matrix: PackedTLR, frames: Sequence[Frame], storage: Storage, dtype: torch.dtype) -> QuantizedTLR:
    """The factor on the pivot side is rounded first. The other is then fitted again to it, and rounded in its turn."""
    layout, first = matrix.layout, int(matrix.layout.pivot_side == "inner")
    source = PackedTLR(layout, matrix.outer.float().clone(), matrix.inner.float().clone())
    tiles = [(tile, (frame.left, frame.right)) for tile, frame in zip(layout.tiles, frames, strict=True) if tile.rank]
    levels = PackedTLR(layout, torch.zeros_like(source.outer), torch.zeros_like(source.inner))
    scales: dict[int, Tensor] = {}

    def stored(packed: PackedTLR, tile: Tile, side: int) -> Tensor:
        return packed.stored(tile)[side][: tile.rank]

    for side in (first, 1 - first):
        flat = source.inner if side else transposed_panels(layout, source.outer)
        scales[side] = scales_for(flat, storage, dtype)
        each = scales[side].float().repeat_interleave(storage.group_size(len(flat)))[: len(flat)]
        spread = PackedTLR(
            layout, *((source.outer, each) if side else (transposed_panels(layout, each, True), source.inner))
        )
        for tile, roots in tiles:
            if not (values := stored(source, tile, side)).numel():
                continue
            own, other = (root.lower for root in (roots[side], roots[1 - side]))
            before, scale = source.factors(tile), stored(spread, tile, side)
            moments = _moment(before[1 - side].double() @ other.double()), _moment(own[-values.shape[1] :].double())
            values.copy_(stored(levels, tile, side).copy_(rounded(values, scale, *moments, storage)) * scale)
            if side == first:
                old, new = ((factors[side] @ own).double() for factors in (before, source.factors(tile)))
                (gram := _moment(new)).diagonal().mul_(1 + 1e-7).add_(1e-30)
                change = torch.cholesky_solve(new @ (old - new).T, cholesky(gram))
                stored(source, tile, 1 - side).add_(change.float() @ before[1 - side])
    outer, inner = storage.encode(transposed_panels(layout, levels.outer)), storage.encode(levels.inner)
    return QuantizedTLR(layout, outer, inner, scales[0], scales[1], storage)
