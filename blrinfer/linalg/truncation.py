"""Low-rank factors of tiles, to a rank or to a tolerance for the whole matrix."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.tlr import Factors
from blrinfer.kernels.gemm.batched import float32_precision

METHODS = ("auto", "svd", "randomized")
_LARGE_TILE = 256  # above this side, `auto` is randomized
_OVERSAMPLING = 16
# The share of the squared tolerance that tiles may spend one at a time, before the others' spectra are known.
_FIRST_SHARE = 0.1
# In units of a type's epsilon: the error of rounding both factors, and for the wide types of the arithmetic too.
_ROUNDING = {torch.bfloat16: 1, torch.float16: 1, torch.float32: 4, torch.float64: 128}

Place = tuple[int, int]


class Spectrum(NamedTuple):
    """A tile as `left.T @ diag(values) @ right`, and the squared norm of what that leaves out."""

    left: Tensor
    values: Tensor
    right: Tensor
    rest: float

    def first(self, rank: int) -> "Spectrum":
        rest = self.rest + self.values[rank:].double().square().sum().item()
        return Spectrum(self.left[:rank].clone(), self.values[:rank], self.right[:rank].clone(), rest)

    def factors(self, dtype: torch.dtype) -> Factors:
        """Return factors that each take the root of the singular values, which suits float16's range."""
        root = self.values.sqrt()[:, None]
        return Factors((root * self.left).to(dtype), (root * self.right).to(dtype))


def norm_of(tile: Tensor) -> float:
    """Return the Frobenius norm, scaling first so that the squares neither overflow nor vanish."""
    largest = tile.abs().max().item()
    if not math.isfinite(largest):
        raise BlrinferError("the matrix has values that are not finite")
    return largest and largest * torch.linalg.vector_norm(tile.double() / largest).item()


def _svd(tile: Tensor) -> Spectrum:
    # The default on a GPU, Jacobi's method, stops some orders of magnitude short of the type's accuracy.
    left, values, right = torch.linalg.svd(tile, full_matrices=False, driver="gesvd" if tile.is_cuda else None)
    return Spectrum(left.T, values, right, 0.0)


def _range(tile: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return orthonormal columns near the tile's leading left singular vectors, by two steps of subspace iteration."""
    probes = torch.randn(tile.shape[1], count, generator=generator, dtype=tile.dtype, device=tile.device)
    basis = torch.linalg.qr(tile @ probes).Q
    for _ in range(2):
        basis = torch.linalg.qr(tile @ torch.linalg.qr(tile.T @ basis).Q).Q
    return basis


def _randomized(tile: Tensor, count: int, allowance: float, generator: torch.Generator) -> Spectrum:
    """Run a randomized SVD, doubling its basis until the measured residual is within `allowance`."""
    basis, residual = tile.new_empty(len(tile), 0), tile
    while 2 * (basis.shape[1] + count) <= min(tile.shape):
        basis = torch.linalg.qr(torch.cat([basis, _range(residual, count, generator)], dim=1)).Q
        projected = basis.T @ tile
        residual, count = torch.addmm(tile, basis, projected, alpha=-1), basis.shape[1]
        if (rest := torch.linalg.vector_norm(residual).item() ** 2) <= allowance:
            small = _svd(projected)
            return small._replace(left=small.left @ basis.T, rest=rest)
    return _svd(tile)  # which costs no more at such a rank


class Truncator:
    """Turns the tiles of one matrix into factors of the given type."""

    def __init__(self, dtype: torch.dtype, device: torch.device, method: str, seed: int) -> None:
        if method not in METHODS:
            raise BlrinferError(f"the method {method!r} is not one of {', '.join(METHODS)}")
        self.dtype, self._method = dtype, method
        self._generator = torch.Generator(device).manual_seed(seed)

    def _spectrum(self, tile: Tensor, count: int, allowance: float) -> Spectrum:
        with float32_precision(tile.device, tile.dtype), torch.autocast(tile.device.type, enabled=False):
            if self._method == "svd" or (self._method == "auto" and min(tile.shape) <= _LARGE_TILE):
                return _svd(tile)
            return _randomized(tile, count, allowance, self._generator)

    def to_rank(self, tile: Tensor, rank: int) -> Factors:
        scale = norm_of(tile) or 1.0
        tile = tile.to(torch.promote_types(self.dtype, torch.float32)) / scale
        found = self._spectrum(tile, rank + _OVERSAMPLING, math.inf).first(rank)
        return found._replace(values=found.values.double() * scale).factors(self.dtype)

    def to_tolerance(
        self, tile_at: Callable[[Place], Tensor], places: list[Place], norm: float, budget: float
    ) -> dict[Place, Factors]:
        """Truncate the tiles at `places`, of a matrix of this norm, to the fewest values within a `squared_budget`."""
        work = torch.float32 if budget >= 1e-6 and self.dtype != torch.float64 else torch.float64
        allowance, found = _FIRST_SHARE * budget / max(1, len(places)), {}
        for place in places:
            whole = self._spectrum(tile_at(place).to(work) / (norm or 1.0), 32, allowance)
            tails = whole.values.double().square().flip(0).cumsum(0) + whole.rest
            found[place] = whole.first(int((tails > allowance).sum()))
        ranks = _ranks(list(found.values()), budget - sum(tile.rest for tile in found.values()))
        kept = (tile.first(rank) for tile, rank in zip(found.values(), ranks, strict=True))
        factors = (tile._replace(values=tile.values.double() * norm).factors(self.dtype) for tile in kept)
        return dict(zip(found, factors, strict=True))


def squared_budget(tol: float, dtype: torch.dtype) -> float:
    """Return what truncation may spend of a relative tolerance, once rounding has had its part."""
    rounding = _ROUNDING[dtype] * torch.finfo(dtype).eps
    if not 2 * rounding <= tol < math.inf:
        raise BlrinferError(f"tol is {tol:g}, and factors of {dtype} need at least {2 * rounding:.2g}")
    return tol**2 - rounding**2


def _ranks(tiles: list[Spectrum], budget: float) -> list[int]:
    """Drop the components that lose least for each value that they store, until the budget is spent."""
    if not tiles:
        return []
    squares = [tile.values.double().square().cpu() for tile in tiles]
    worth = torch.cat([own / (t.left.shape[1] + t.right.shape[1]) for own, t in zip(squares, tiles, strict=True)])
    order = worth.argsort()
    kept = order[torch.cat(squares)[order].cumsum(0) > budget]
    owners = torch.arange(len(tiles)).repeat_interleave(torch.tensor([len(own) for own in squares]))
    return owners[kept].bincount(minlength=len(tiles)).tolist()
