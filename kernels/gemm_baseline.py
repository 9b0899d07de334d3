"""The accumulate family, as in KBLAS: every rank padded to the largest, and one pass over C for each k."""

import torch
from torch import Tensor

from blrinfer import TLRMatrix


def _padded(matrix: TLRMatrix) -> Tensor:
    """[2, tile rows, tile columns, rank, side], of square tiles."""
    side, ranks = matrix.heights[0], matrix.ranks
    stacked = torch.zeros(2, *ranks.shape, int(ranks.max()), side, dtype=matrix.dtype, device=matrix.device)
    for i, j in torch.nonzero(ranks).tolist():
        for own, factor in zip(stacked, matrix.factors(i, j), strict=True):
            own[i, j, : factor.shape[1]] = factor.T
    return stacked


class AccumulateLoop:
    """A is stored by tile column and B by tile row, so that each k's coupling products are one GEMM."""

    def __init__(self, a: TLRMatrix, b: TLRMatrix) -> None:
        (self._v, self._u), (self._w, self._z) = _padded(a.T), _padded(b)

    def __call__(self, out: Tensor) -> Tensor:
        (_, rows, rank, side), columns = self._u.shape, self._w.shape[1]
        terminal = out.new_empty(rows * rank, columns, side)
        for k, (u, v, w, z) in enumerate(zip(self._u, self._v, self._w, self._z, strict=True)):
            coupling = v.view(-1, side) @ w.view(-1, side).T
            torch.bmm(coupling.view(rows * rank, columns, -1).transpose(0, 1), z, out=terminal.transpose(0, 1))
            out.view(rows, side, -1).baddbmm_(u.mT, terminal.view(rows, rank, -1), beta=int(k > 0))
        return out
