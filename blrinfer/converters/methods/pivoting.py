"""Putting a fitted tile in pivoted form, where the first channels of one factor are the identity.

A rank-r product is unchanged by any r x r change of basis between its factors, and that freedom can make
up to r columns of one factor the identity, which need not be stored or multiplied, as in PIFA (Zhao et al.,
2025, arXiv:2501.19090). The change of basis amplifies rounding errors, so the other factor is fitted again with those
errors in its loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.converters.methods.whitening import Truncation, Whitener
from blrinfer.formats.grid import spare_rank, tile_values
from blrinfer.formats.layout import round_up
from blrinfer.formats.tlr import Factors, Side

# The relative RMS error of rounding to bfloat16. Every model is fitted for it, as any can be loaded in it.
_ROUNDING = 1.7e-3
# Bounds the basis change where pivot channels are dead or repeat each other, and so keeps it in float16's range.
_RIDGE = 1e-6


class Pivoted(NamedTuple):
    factors: Factors
    pivots: int
    loss: float  # added by the change of basis and by rounding


def balanced(factors: Factors, start: int = 0) -> Factors:
    """Give each component from `start` on the same RMS in both factors, the middle of float16's range."""
    outer, inner = (factor.square().mean(1, keepdim=True).sqrt() for factor in factors)
    scale = torch.where((outer > 0) & (inner > 0), (outer / inner).sqrt(), 1.0)
    scale[:start] = 1
    return Factors(factors.outer / scale, factors.inner * scale)


def _complement(columns: Tensor) -> Tensor:
    """Return orthonormal rows that are orthogonal to all of columns: [rank, pivots]."""
    return torch.linalg.qr(columns, mode="complete").Q[:, columns.shape[1] :].T


def _inner_factor(tile: Truncation, whitener: Whitener, side: Side, pivots: int) -> Tensor:
    """Return the inner factor in the new basis. Components without a pivot are zero on the pivot channels."""
    outer, inner = (factor.double() for factor in whitener.unwhiten_factors(tile.left, tile.right))
    if side == "outer":
        inner = tile.values[:, None] * inner
        return torch.cat([outer[:, :pivots].T, _complement(outer[:, :pivots])]) @ inner
    sizes = whitener.right.lower[:pivots].double().norm(dim=1)
    columns = inner[:, :pivots] * sizes
    identity = torch.eye(len(inner), pivots, dtype=inner.dtype, device=inner.device)
    inverse = torch.linalg.solve(columns.T @ columns + _RIDGE * identity[:pivots], columns.T)
    inner = torch.cat([sizes[:, None] * inverse, _complement(columns)]) @ inner
    inner[:, :pivots] = identity
    return inner


def pivot(tile: Truncation, whitener: Whitener, side: Side, pivots: int) -> Pivoted:
    """Return the whitened tile as factors with the given number of pivots."""
    if pivots == 0:
        factors = balanced(whitener.unwhiten_factors(tile.values[:, None] * tile.left, tile.right))
        return Pivoted(factors, 0, 3 * _ROUNDING**2 * tile.values.square().sum().item())
    inner, target = _inner_factor(tile, whitener, side, pivots), tile.dense().double()
    left, right = whitener.left.lower.double(), whitener.right.lower.double()
    whitened = inner @ right
    # Each component is disturbed by the rounding of its own value, and of the two factors' entries.
    stored = pivots if side == "inner" else 0
    entries = inner[:, stored:].square() @ right[stored:].square().sum(1)
    noise = _ROUNDING**2 * (2 * whitened.square().sum(1) + entries)
    covariance = whitened @ whitened.T + torch.diag(noise + 1e-100)
    outer = torch.linalg.solve(covariance, whitened @ target.T) @ whitener.left.inverse.double()
    if side == "outer":
        outer[:, :pivots] = torch.eye(len(outer), pivots, dtype=outer.dtype, device=outer.device)
    reach = outer @ left
    loss = (reach.T @ whitened - target).square().sum() + noise @ reach.square().sum(1)
    return Pivoted(balanced(Factors(outer.float(), inner.float()), pivots), pivots, loss.item())


def pivot_within(tile: Truncation, whitener: Whitener, side: Side, alignment: int, values: int) -> Pivoted:
    """Return the best form of the tile that stores at most `values`.

    Where the first channels make poor pivots, giving up some rank pays for more components without one.
    """
    height, width = tile.left.shape[1], tile.right.shape[1]
    rank, step, best = len(tile.values), alignment, None
    while True:
        pivots = rank - spare_rank(rank, alignment)
        if best is not None:
            pivots = round_up(max(0, -((values - tile_values(height, width, rank, 0)) // rank)), alignment)
        trial = pivot(tile.first(rank), whitener, side, pivots)
        rounding, discarded = trial.loss, tile.values[rank:].square().sum().item()
        if best is not None and rounding + discarded >= best.loss:
            return best
        best = trial._replace(loss=rounding + discarded)
        rank, step = rank - step, 2 * step
        if pivots == 0 or rank <= 0 or tile.values[rank:].square().sum() >= best.loss:
            return best
