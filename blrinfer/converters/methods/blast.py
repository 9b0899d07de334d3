"""Fitting a BLAST layer: alternating least squares under the whitened loss, from the best low-rank matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blrinfer.converters.allocation.solver import DENSE, Options
from blrinfer.converters.methods.tlr import TLRFit, rate_distortion
from blrinfer.converters.methods.whitening import Root, damped, solve, spectrum, tile_whiteners, truncate
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.codecs import Codec
from blrinfer.formats.grid import Grid, Tiling

_ROUNDS = 8
_RIDGE = 1e-4  # on each step, which keeps it finite where components vanish
_ALIGNMENT = 8


def _equal_parts(length: int, most: int) -> tuple[int, ...]:
    count = next(count for count in range(most, 0, -1) if length % count == 0)
    return (length // count,) * count


def _solved(gram: Tensor, pull: Tensor) -> Tensor:
    return solve(damped(gram, _RIDGE), pull)


def _refit_inner(matrix: Blast, error: Tensor, fisher: Tensor, hessian: Tensor, roots: Sequence[Root]) -> None:
    """Give each tile column in turn its best inner factor. `matrix` and its `error` change in place."""
    count = len(matrix.inner)
    columns = zip(matrix.T.inner_panels(), matrix.inner, error.chunk(count, 1), hessian.chunk(count, 1), strict=True)
    for (panel, inner, own_error, own_hessian), root in zip(columns, roots, strict=True):
        weighted = panel @ fisher
        step = _solved(weighted @ panel.T, weighted @ (error @ own_hessian)) @ root.inverse.T @ root.inverse
        inner += step
        own_error -= panel.T @ step


def _refit_mixing(matrix: Blast, error: Tensor, fisher: Tensor, hessian: Tensor) -> None:
    """Give each tile in turn its best diagonal. `matrix` and its `error` change in place."""
    (_, height, _), (_, _, width) = matrix.outer.shape, matrix.inner.shape
    spans = [slice(start, start + width) for start in range(0, len(hessian), width)]
    rights = [inner @ hessian[span, span] @ inner.T for inner, span in zip(matrix.inner, spans, strict=True)]
    for i, outer in enumerate(matrix.outer):
        rows = slice(i * height, (i + 1) * height)
        own, weighted = fisher[rows, rows], fisher[rows] @ error
        left = outer.T @ own @ outer
        for j, (inner, span, right) in enumerate(zip(matrix.inner, spans, rights, strict=True)):
            pull = (outer.T @ (weighted @ hessian[:, span]) * inner).sum(1, keepdim=True)
            step = _solved(left * right, pull)
            matrix.mixing[:, i, j] += step[:, 0]
            change = outer @ (step * inner)
            error[rows, span] -= change
            weighted[:, span] -= own @ change


def normalized(matrix: Blast) -> Blast:
    """Return the same matrix with components of unit length, so that the mixing holds all of the scale."""
    outer, inner = matrix.outer.norm(dim=1, keepdim=True), matrix.inner.norm(dim=2, keepdim=True)
    mixing = matrix.mixing * outer.permute(2, 0, 1) * inner.permute(1, 2, 0)
    return Blast(matrix.outer / outer.where(outer > 0, 1), matrix.inner / inner.where(inner > 0, 1), mixing)


class BlastFit(TLRFit):
    """A BLAST layer's options are those of one low-rank tile, whose loss at a rank bounds its own."""

    def __init__(self, target: Tensor, fisher: Tensor, hessian: Tensor, tiling: Tiling, *_: object) -> None:
        heights, widths = (_equal_parts(sum(sizes), len(sizes)) for sizes in (tiling.heights, tiling.widths))
        super().__init__(target, fisher, hessian, Tiling(heights, widths, _ALIGNMENT))
        self.values, (self._whole,) = [0], tile_whiteners(fisher, hessian, Grid().over(*target.shape))

    @property
    def coupled(self) -> bool:
        return False

    def values_at(self, rank: int) -> int:
        heights, widths, _ = self.tiling
        return rank * BlastLayout(len(heights), len(widths), heights[0], widths[0], 1).values

    def spectra(self) -> list[Tensor]:
        return [spectrum(self._whole.whiten(self.target))]

    def options(self, spectra: Sequence[Tensor], codec: Codec) -> list[Options]:
        ranks, dense = range(0, len(spectra[0]), _ALIGNMENT), self.target.numel()
        sizes = {rank: size for rank in ranks if (size := self.values_at(rank)) < dense}
        return [rate_distortion(spectra[0], sizes, dense, (0.0, 0.0))]

    def finish(self) -> float:
        del self._whole
        return super().finish()

    def sweep(self, ranks: Sequence[int]) -> list[Tensor]:
        (rank,), (rows, columns) = ranks, map(len, self.tiling[:2])
        start, squares = truncate(self._whole.whiten(self.target), max(rank, 0))
        if rank == DENSE:
            self.blast, self.weight = None, self.target.clone()
            return [squares]
        outer, inner = self._whole.unwhiten_factors(start.left, start.right)
        mixing = start.values[:, None, None].repeat(1, rows, columns)
        matrix = Blast(torch.stack(outer.T.chunk(rows)), torch.stack(inner.chunk(columns, 1)), mixing)
        for _ in range(_ROUNDS if rank else 0):
            matrix = normalized(matrix)
            error = self.target - matrix.to_dense()
            _refit_mixing(matrix, error, self.fisher, self.hessian)
            _refit_inner(matrix, error, self.fisher, self.hessian, self.column_roots)
            _refit_inner(matrix.T, error.T, self.hessian, self.fisher, self.row_roots)
        self.blast, self.weight = matrix, matrix.to_dense()
        return [squares]
