"""Whitening: the coordinates in which the loss tr(G E H Eᵀ) of an error E is a plain sum of squares.

H is the layer's Hessian and G its Fisher matrix. There the best tile of a rank is a truncated SVD, as in SVD-LLM (Wang
et al., 2024, arXiv:2403.07378), which whitens by H alone.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.grid import Tiling
from blrinfer.formats.layout import round_up
from blrinfer.formats.tlr import Factors

# Up to this size a host decomposes a matrix faster than a GPU, which spends its time on launches.
_HOST_SIZE = 768
_COLUMNS_AT_ONCE = 256  # at the least. A whole inverse in float64 would be the converter's peak of memory
WIDE = 2**13  # channels. A larger moment is too large to copy freely, so it is worked on in panels
_PANELS = 16


def panel_size(channels: int) -> int:
    """Return how many rows of a moment to work on at once."""
    return channels if channels <= WIDE else round_up(channels // _PANELS, 8)


def submatrix(matrix: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    """Return those rows and columns, which by default are the same.

    To index both sides at once, a GPU would make two int64 tensors of the result's size.
    """
    rows, columns = (own.to(matrix.device) for own in (rows, rows if columns is None else columns))
    result, step = matrix.new_empty(len(rows), len(columns)), max(1, panel_size(len(rows)))
    for own, out in zip(rows.split(step), result.split(step), strict=True):
        out.copy_(matrix[own][:, columns])
    return result


def damped(moment: Tensor, share: float, device: torch.device | None = None) -> Tensor:
    """Return the moment, on that device, plus a share of its median diagonal, which makes it positive definite.

    The median ignores outlier channels. Each channel also gets a trace of its own size, against the
    rounding errors of the sum, and the floor serves moments that are mostly or wholly zero.
    """
    diagonal = (result := moment.to(device or moment.device, copy=True)).diagonal()
    floor = torch.maximum(diagonal.median(), 1e-4 * diagonal.mean()).clamp_min(1e-20)
    diagonal.add_(share * floor + 1e-5 * diagonal)
    return result


def _factored(moment: Tensor, extra: float) -> Tensor | None:
    """Return the lower factor once the diagonal has grown by a share, or None if there is none. It looks left."""
    step = panel_size(len(moment))
    if step == len(moment):
        (moment := moment.to(torch.float64, copy=True)).diagonal().mul_(1 + extra)
        root, failed = torch.linalg.cholesky_ex(moment)
        return None if failed else root
    root = moment.new_zeros(moment.shape)
    for start in range(0, len(moment), step):
        own = slice(start, start + step)
        (panel := moment[start:, own].to(torch.float64, copy=True)).diagonal().mul_(1 + extra)
        for before in range(0, start, step):
            done = root[start:, before : before + step].double()
            panel.addmm_(done, done[:step].T, alpha=-1)
        root[own, own], failed = corner = torch.linalg.cholesky_ex(panel[:step])
        if failed:
            return None
        root[own.stop :, own] = torch.linalg.solve_triangular(corner[0].T, panel[step:], upper=True, left=False)
    return root


def cholesky(moment: Tensor) -> Tensor:
    """Return the lower factor, computed in float64.

    That of a wide moment is stored in the moment's type, which loses about as much as the moment's own rounding did.
    """
    for extra in (0.0, 1e-4, 1e-2):
        if (root := _factored(moment, extra)) is not None:
            return root
    raise BlrinferError("the calibration statistics are not positive definite")


def solve(moment: Tensor, right: Tensor) -> Tensor:
    """Return `inverse(moment) @ right` in float32. torch's `cholesky_solve` would copy the factor."""
    lower = cholesky(moment)
    half = torch.linalg.solve_triangular(lower, right.to(lower.dtype), upper=False)
    return torch.linalg.solve_triangular(lower.T, half, upper=True).float()


class Root(NamedTuple):
    """A moment's Cholesky factor, `moment = lower @ lower.T`, and its inverse."""

    lower: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, moment: Tensor) -> "Root":
        lower = cholesky(moment)
        inverse = torch.eye(len(lower), device=lower.device)
        for columns in inverse.split(max(_COLUMNS_AT_ONCE, len(lower) // 8), 1):
            columns.copy_(torch.linalg.solve_triangular(lower, columns.to(lower.dtype), upper=False))
        return cls(lower.float(), inverse)

    def to(self, device: torch.device) -> "Root":
        return Root(self.lower.to(device), self.inverse.to(device))


class Whitener(NamedTuple):
    """One tile's place in its matrix, and the Cholesky factors of its diagonal blocks of G and H."""

    rows: slice
    columns: slice
    left: Root
    right: Root

    @property
    def span(self) -> tuple[slice, slice]:
        return self.rows, self.columns

    def to(self, device: torch.device) -> "Whitener":
        return self._replace(left=self.left.to(device), right=self.right.to(device))

    def whiten(self, tile: Tensor) -> Tensor:
        return self.left.lower.T @ tile @ self.right.lower

    def unwhiten(self, tile: Tensor) -> Tensor:
        return self.left.inverse.T @ tile @ self.right.inverse

    def unwhiten_factors(self, outer: Tensor, inner: Tensor) -> Factors:
        return Factors(outer @ self.left.inverse, inner @ self.right.inverse)


def tile_whiteners(fisher: Tensor, hessian: Tensor, tiling: Tiling) -> list[Whitener]:
    """Return each tile's whitener, row by row."""

    def roots(moment: Tensor, sizes: Sequence[int]) -> list[tuple[slice, Root]]:
        spans = (slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0)))
        return [(span, Root.of(moment[span, span])) for span in spans]

    pairs = product(roots(fisher, tiling.heights), roots(hessian, tiling.widths))
    return [Whitener(rows, columns, left, right) for (rows, left), (columns, right) in pairs]


def _gram(matrix: Tensor) -> Tensor:
    """Return the Gram matrix of the shorter side. Its eigenvectors cost a tenth of an SVD, but need float64."""
    wide = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T).double()
    gram = wide @ wide.T
    return gram.cpu() if len(gram) <= _HOST_SIZE else gram


def spectrum(matrix: Tensor) -> Tensor:
    """Return the squared singular values, largest first, on the host."""
    return torch.linalg.eigvalsh(_gram(matrix)).flip(0).clamp_min(0).cpu()


class Truncation(NamedTuple):
    """`left.T @ diag(values) @ right`, where the rows of left and of right are orthonormal."""

    left: Tensor
    values: Tensor
    right: Tensor

    def first(self, rank: int) -> "Truncation":
        return Truncation(self.left[:rank], self.values[:rank], self.right[:rank])

    def to(self, device: torch.device) -> "Truncation":
        return Truncation(*(part.to(device) for part in self))

    def dense(self) -> Tensor:
        return (self.left.T * self.values) @ self.right


def truncate(matrix: Tensor, rank: int) -> tuple[Truncation, Tensor]:
    """Return the best approximation of the given rank, and the matrix's whole spectrum."""
    squares, vectors = torch.linalg.eigh(_gram(matrix))
    short = vectors.flip(1)[:, :rank].T.to(matrix.device)
    wide = matrix.shape[0] <= matrix.shape[1]
    long = short @ (matrix if wide else matrix.T).double()
    values = long.norm(dim=1)
    short, long = short.float(), (long / values[:, None].clamp_min(1e-300)).float()
    left, right = (short, long) if wide else (long, short)
    return Truncation(left, values.float(), right), squares.flip(0).clamp_min(0).cpu()
