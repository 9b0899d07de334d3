"""Fitting a BLAST layer: alternating least squares under the two-sided loss, from the best whole matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blrinfer.converters.allocate import DENSE, Options
from blrinfer.converters.tiles import LayerFit, Tiled
from blrinfer.converters.whitening import Root, cholesky, damped, frames, spectrum, truncate
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.grid import Tiling

_ROUNDS = 8
_RIDGE = 1e-4  # on each step, which keeps it finite where components vanish
_ALIGNMENT = 8


def _equal_parts(length: int, most: int) -> tuple[int, ...]:
    count = next(count for count in range(most, 0, -1) if length % count == 0)
    return (length // count,) * count


def _solved(gram: Tensor, pull: Tensor) -> Tensor:
    return torch.cholesky_solve(pull.double(), cholesky(damped(gram, _RIDGE))).float()


def _refit_inner(matrix: Blast, error: Tensor, gradients: Tensor, inputs: Tensor, roots: Sequence[Root]) -> None:
    """Give each tile column in turn its best inner factor. `matrix` and its `error` change in place."""
    count = len(matrix.inner)
    columns = zip(matrix.T.inner_panels(), matrix.inner, error.chunk(count, 1), inputs.chunk(count, 1), strict=True)
    for (panel, inner, own_error, own_inputs), root in zip(columns, roots, strict=True):
        weighted = panel @ gradients
        step = _solved(weighted @ panel.T, weighted @ (error @ own_inputs)) @ root.inverse.T @ root.inverse
        inner += step
        own_error -= panel.T @ step


def _refit_mixing(matrix: Blast, error: Tensor, gradients: Tensor, inputs: Tensor) -> None:
    """The same, for each tile's diagonal."""
    (_, height, _), (_, _, width) = matrix.outer.shape, matrix.inner.shape
    spans = [slice(start, start + width) for start in range(0, len(inputs), width)]
    rights = [inner @ inputs[span, span] @ inner.T for inner, span in zip(matrix.inner, spans, strict=True)]
    for i, outer in enumerate(matrix.outer):
        rows = slice(i * height, (i + 1) * height)
        own, weighted = gradients[rows, rows], gradients[rows] @ error
        left = outer.T @ own @ outer
        for j, (inner, span, right) in enumerate(zip(matrix.inner, spans, rights, strict=True)):
            pull = (outer.T @ (weighted @ inputs[:, span]) * inner).sum(1, keepdim=True)
            step = _solved(left * right, pull)
            matrix.mixing[:, i, j] += step[:, 0]
            change = outer @ (step * inner)
            error[rows, span] -= change
            weighted[:, span] -= own @ change


def normalized(matrix: Blast) -> Blast:
    """The same matrix with components of unit length, so that the mixing holds all of the scale."""
    outer, inner = matrix.outer.norm(dim=1, keepdim=True), matrix.inner.norm(dim=2, keepdim=True)
    mixing = matrix.mixing * outer.permute(2, 0, 1) * inner.permute(1, 2, 0)
    return Blast(matrix.outer / outer.where(outer > 0, 1), matrix.inner / inner.where(inner > 0, 1), mixing)


def packed_blast(layer: Tiled, dtype: torch.dtype) -> Blast:
    assert layer.blast is not None
    return normalized(layer.blast).to(dtype)


class BlastFit(LayerFit):
    """Its options are those of the whole matrix, whose loss at a rank bounds its own."""

    def __init__(self, target: Tensor, gradients: Tensor, inputs: Tensor, tiling: Tiling, *_: object) -> None:
        heights, widths = (_equal_parts(sum(sizes), len(sizes)) for sizes in (tiling.heights, tiling.widths))
        super().__init__(target, gradients, inputs, Tiling(heights, widths, _ALIGNMENT), False)
        self.values, (self._whole,) = [0], frames([gradients], [inputs])

    @property
    def coupled(self) -> bool:
        return False

    def values_at(self, rank: int) -> int:
        heights, widths, _ = self.tiling
        return rank * BlastLayout(len(heights), len(widths), heights[0], widths[0], 1).values

    def _whole_options(self, squares: Tensor) -> list[Options]:
        dense = self.target.numel()
        ranks = [rank for rank in range(0, len(squares), _ALIGNMENT) if self.values_at(rank) < dense]
        values = torch.tensor([*map(self.values_at, ranks), dense]).double()
        discarded = squares.flip(0).cumsum(0).flip(0)[ranks]
        return [Options([*ranks, DENSE], values, torch.cat([discarded, discarded.new_zeros(1)]))]

    def independent_options(self) -> list[Options]:
        return self._whole_options(spectrum(self._whole.whiten(self.target)))

    def settle(self) -> float:
        del self._whole
        return super().settle()

    def sweep(self, ranks: Sequence[int]) -> list[Options]:
        (rank,), (rows, columns) = ranks, map(len, self.tiling[:2])
        start, squares = truncate(self._whole.whiten(self.target), max(rank, 0))
        if rank == DENSE:
            self.blast, self.weight = None, self.target.clone()
            return self._whole_options(squares)
        outer, inner = self._whole.unwhiten_factors(start.left, start.right)
        mixing = start.values[:, None, None].repeat(1, rows, columns)
        matrix = Blast(torch.stack(outer.T.chunk(rows)), torch.stack(inner.chunk(columns, 1)), mixing)
        for _ in range(_ROUNDS if rank else 0):
            matrix = normalized(matrix)
            error = self.target - matrix.to_dense()
            _refit_mixing(matrix, error, self.gradients, self.inputs)
            _refit_inner(matrix, error, self.gradients, self.inputs, self.column_roots)
            _refit_inner(matrix.T, error.T, self.inputs, self.gradients, self.row_roots)
        self.blast, self.weight = matrix, matrix.to_dense()
        return self._whole_options(squares)
