"""Trellis coding of a whole layer: scale and rotate its inputs, code the inner factors, then fit and code the outer."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from blrinfer.converters.config import Method
from blrinfer.converters.methods.ldlq import Coded, quantize_matrix
from blrinfer.converters.methods.quantization import incoherent_factors
from blrinfer.converters.methods.tlr import TiledWeight
from blrinfer.converters.methods.whitening import panel_size, solve, submatrix
from blrinfer.formats.grid import Tiling
from blrinfer.formats.layout import round_up
from blrinfer.formats.rotated import RotatedLayout, rotate
from blrinfer.formats.tlr import Factors, Tile
from blrinfer.formats.trellis import BLOCK
from blrinfer.formats.weight import Weight, trellis_weight
from blrinfer.kernels.viterbi.search import searches_on

_LEAST_OVERLAP = 4  # bits of state beyond a symbol's. With fewer, the code is little better than rounding
_WIDEST_SCALE = 2.0**7  # either way from 1, so that scaled inputs stay in float16's range


def _unit_rows(matrix: Tensor) -> Tensor:
    return matrix / matrix.square().mean(1, keepdim=True).sqrt().clamp_min(1e-18)


def input_scales(weights: Sequence[Tensor], hessian: Tensor, rotation: int, dtype: torch.dtype) -> Tensor:
    """Return the scales for layers that read one input. They share them, and so can share one rotation of it.

    A channel with large inputs gets finer steps. Each rotated block then has one variance, and random signs keep the
    rotation from meeting a pattern.
    """
    variances, energies = torch.cat([_unit_rows(own).square() for own in weights]).mean(0), hessian.diagonal()
    variances = variances + 1e-3 * variances.mean() + 1e-30
    squares = (variances.double() ** 0.75 / energies.double() ** 0.25).view(-1, rotation)
    logs = (squares * (variances.view_as(squares) / squares).mean(1, keepdim=True)).log().flatten() / 2
    signs = torch.randint(2, logs.shape, generator=torch.Generator().manual_seed(0)).to(logs.device) * 2 - 1
    return ((logs - logs.mean()).exp().clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE) * signs).to(dtype)


def draft(layer: TiledWeight) -> list[Factors | None]:
    """Return the factors to code for each fitted tile, or None for a dense one."""
    return [tile and incoherent_factors(tile, own) for tile, own in zip(layer.tiles, layer.whiteners, strict=True)]


def _solve(moment: Tensor, right: Tensor) -> Tensor:
    (moment := moment.clone()).diagonal().mul_(1 + 1e-6).add_(1e-9 * moment.diagonal().mean() + 1e-30)
    return solve(moment, right)


class LayerEncoder:
    """One layer in rotated coordinates. `hessian` is in those already, and `fitted` is what the tiles give."""

    def __init__(
        self,
        target: Tensor,
        fitted: Tensor,
        fisher: Tensor,
        hessian: Tensor,
        scales: Tensor,
        rotation: int,
        method: Method,
    ) -> None:
        self.fisher, self.hessian, self.scales = fisher, hessian, scales
        self.state_bits = method.state_bits if searches_on(target.device) else method.host_state_bits
        self.rotation = rotation
        self.target, self.current = self._rotated(target), self._rotated(fitted)

    def _rotated(self, matrix: Tensor) -> Tensor:
        return rotate(matrix / self.scales.float(), self.rotation)

    def _quantize(self, target: Tensor, left: Tensor, right: Tensor, bits: Tensor) -> Coded:
        return quantize_matrix(target, left, right, bits.to(target.device), self.state_bits, self.scales.dtype)

    def _inner(self, tile: Tile, factors: Factors, bits: int, row: Sequence[Tile]) -> Coded:
        """Code the inner factor at the size that gives its outer factor the variance of the row's dense tiles."""
        rows, columns = _span(tile)
        dense = [self.current[_span(own)].square().mean() for own in row if own.kind == "dense"]
        wanted = torch.stack(dense).mean() if dense else factors.outer.square().mean()
        sizes = ((factors.outer.square().mean(1, keepdim=True) + 1e-30) / (wanted + 1e-30)).sqrt()
        outer, inner = (
            factors.outer / sizes,
            rotate(factors.inner * sizes / self.scales[columns].float(), self.rotation),
        )
        table = torch.full((_blocks(tile.rank), _blocks(tile.width)), bits)
        return self._quantize(inner, outer @ self.fisher[rows, rows] @ outer.T, self.hessian[columns, columns], table)

    def _aim(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best values for some rows while the others stay as they are, and their Fisher matrix."""
        if len(rows) == len(self.fisher):
            return self.target, self.fisher
        pull, own = self.fisher[rows] @ (self.target - self.current), submatrix(self.fisher, rows)
        return self.current[rows] + _solve(own, pull), own

    def _outer(self, tiles: Sequence[Sequence[Tile]], bits: dict[Tile, int], inners: dict[Tile, Coded]) -> Coded:
        """Fit and code the outer factors of one tile row, or of several that are all dense."""
        device, first = self.target.device, [tile for tile in tiles[0] if tile.rank]
        rows = torch.cat([torch.arange(row[0].top, row[0].top + row[0].height, device=device) for row in tiles])

        def reduced(matrix: Tensor) -> Tensor:
            """Multiply by the transposed inner factors."""
            if all(tile.kind == "dense" for tile in tiles[0]):
                return matrix
            parts = ((matrix[:, _span(tile)[1]], inners.get(tile)) for tile in first)
            return torch.cat(
                [part if own is None else part @ own.values[:, : part.shape[1]].T for part, own in parts], 1
            )

        (target, left), right = self._aim(rows), reduced(across := reduced(self.hessian).T)
        pull = across @ target.T if any(tile.kind != "dense" for tile in tiles[0]) else None
        del across
        if pull is not None:
            target = _solve(right, pull).T
        del pull
        table = torch.cat(
            [
                torch.tensor([bits[tile] for tile in row for _ in range(_blocks(tile.rank))]).expand(
                    _blocks(row[0].height), -1
                )
                for row in tiles
            ]
        )
        coded = self._quantize(target, left, right, table)
        for tile, part in zip(first, coded.values[:, : len(right)].split([own.rank for own in first], 1), strict=True):
            self.current[rows, _span(tile)[1]] = part @ inners[tile].values[:, : tile.width] if tile in inners else part
        return coded

    def encode(self, tiling: Tiling, factors: Sequence[Factors | None], rates: Sequence[int], top: int = 0) -> Weight:
        """Return the stored weight, from each tile's factors, or None if it is dense, and its bits.

        `top` is the highest rate among the layers that read this input. They need one trellis to run as one.
        """
        heights, widths, alignment = tiling
        self.state_bits = max(self.state_bits, max(top, *rates) + _LEAST_OVERLAP)
        pivots = [width * (own is None) for own, width in zip(factors, widths * len(heights), strict=True)]
        ranks = [count if own is None else len(own.inner) for own, count in zip(factors, pivots, strict=True)]

        def by_rows(values: Sequence[Any]) -> Any:
            return tuple(tuple(values[start : start + len(widths)]) for start in range(0, len(values), len(widths)))

        layout = RotatedLayout(
            heights, widths, by_rows(ranks), by_rows(pivots), "inner", alignment, rotation=self.rotation
        )
        grid, bits = by_rows(layout.tiles), dict(zip(layout.tiles, rates, strict=True))
        inners = {
            tile: self._inner(tile, own, bits[tile], grid[tile.row])
            for tile, own in zip(layout.tiles, factors, strict=True)
            if own is not None and tile.rank
        }
        # Dense rows go last and together, since they can make up for the errors of the others.
        dense = [row for row in grid if all(tile.kind == "dense" for tile in row)]
        others = [[row] for row in grid if row not in dense and any(tile.rank for tile in row)]
        outers, scales = dict[Tile, Tensor](), self.scales.new_zeros(sum(heights))
        for rows in others + [dense] * bool(dense):
            coded = self._outer(rows, bits, inners)
            for row, (top, bottom) in zip(
                rows, pairwise(accumulate((r[0].height for r in rows), initial=0)), strict=True
            ):
                scales[_span(row[0])[0]] = coded.scales[top:bottom]
                parts = coded.symbols[top : round_up(bottom, BLOCK)].split([round_up(t.rank, BLOCK) for t in row], 1)
                outers |= zip(row, parts, strict=True)
        symbols = [(outers[t], inners[t].symbols if t in inners else None) if t.rank else None for t in layout.tiles]
        by_columns = [scales[:0], *(inners[tile].scales for tile in sorted(inners, key=lambda tile: tile.column))]
        return trellis_weight(
            layout, self.state_bits, by_rows(rates), symbols, scales, torch.cat(by_columns), self.scales.clone()
        )


def rotate_hessian(hessian: Tensor, scales: Tensor, rotation: int) -> None:
    """Turn a Hessian, in place, into that of the scaled and rotated inputs."""
    for side in (hessian.T, hessian):
        for rows in side.split(panel_size(len(hessian))):
            rows.copy_(rotate(rows * scales.float(), rotation))


def _span(tile: Tile) -> tuple[slice, slice]:
    return slice(tile.top, tile.top + tile.height), slice(tile.left, tile.left + tile.width)


def _blocks(size: int) -> int:
    return math.ceil(size / BLOCK)
