"""Fitting a layer's tiles by block coordinate descent. Each step is a truncated SVD in whitened coordinates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from blrinfer.converters.allocation.solver import DENSE, Options, allocate
from blrinfer.converters.methods.quantization import expected_loss
from blrinfer.converters.methods.whitening import Root, Truncation, Whitener, spectrum, tile_whiteners, truncate
from blrinfer.formats.blast import Blast
from blrinfer.formats.codecs import FLOAT, Codec
from blrinfer.formats.grid import Grid, Tiling, spare_rank, tile_values
from blrinfer.formats.layout import round_up
from blrinfer.formats.tlr import MonarchLayout, TLRLayout

_SMALL_TILE = 32  # below this side, one aligned step of rank would store much of a Monarch tile


@dataclass(eq=False)
class TiledWeight:
    """A layer's tiles, row by row, and the weight [out, in] that they make up."""

    tiling: Tiling
    whiteners: list[Whitener]
    tiles: list[Truncation | None]  # whitened; None is dense
    weight: Tensor
    blast: Blast | None = None  # in place of the tiles

    @property
    def row_roots(self) -> list[Root]:
        return [whitener.left for whitener in self.whiteners[:: len(self.tiling.widths)]]

    @property
    def column_roots(self) -> list[Root]:
        return [whitener.right for whitener in self.whiteners[: len(self.tiling.widths)]]

    @property
    def is_dense(self) -> bool:
        return self.blast is None and all(tile is None for tile in self.tiles)

    def move(self, device: torch.device) -> None:
        """Move the tiles to a device. BLAST's roots are small, so it stays where it is."""
        if self.blast is None:
            rows, columns = ([root.to(device) for root in roots] for roots in (self.row_roots, self.column_roots))
            pairs = zip(self.whiteners, product(rows, columns), strict=True)
            self.whiteners = [whitener._replace(left=left, right=right) for whitener, (left, right) in pairs]
            self.tiles = [None if tile is None else tile.to(device) for tile in self.tiles]
            self.weight = self.weight.to(device)


def rate_distortion(squares: Tensor, sizes: dict[int, int], dense: int, noise: tuple[float, float]) -> Options:
    """Return the options with these `sizes` by rank, and the dense one. `squares` are the squared singular values.

    `noise` is the loss that quantization adds to factors and to a dense tile. An empty tile has nothing to round.
    """
    discarded = squares.flip(0).cumsum(0).flip(0)[list(sizes)] + squares.new_tensor([noise[0] * bool(r) for r in sizes])
    values = torch.tensor([*sizes.values(), dense]).double()
    return Options([*sizes, DENSE], values, torch.cat([discarded, squares.new_tensor(noise[1:])]))


class TLRFit(TiledWeight):
    """A layer's tiles as they stand, and the `target` that they aim at. Both statistics come damped.

    Factors may store less than `most` of a tile.
    """

    layout_type: type[TLRLayout] = TLRLayout
    codec: Codec = FLOAT

    def __init__(
        self, target: Tensor, fisher: Tensor, hessian: Tensor, tiling: Tiling, pivoted: bool = False, most: float = 1.0
    ) -> None:
        whiteners = tile_whiteners(fisher, hessian, tiling)
        # Starting from the target itself lets later tiles absorb the errors of earlier ones.
        super().__init__(tiling, whiteners, [None] * len(whiteners), target.clone())
        self.target, self.fisher, self.hessian, self.pivoted, self.most = target, fisher, hessian, pivoted, most
        self.values = [0] * len(whiteners)  # what each tile may store, or each set of tiles that take one rank
        self.device = self.shelf = target.device

    def move(self, device: torch.device) -> None:
        super().move(device)
        if hasattr(self, "target") and self.blast is None:
            self.target, self.fisher, self.hessian = (
                own.to(device) for own in (self.target, self.fisher, self.hessian)
            )

    def rest_on(self, shelf: torch.device) -> None:
        """Keep the fit on another device from now on, but for the time that it is `at_work`."""
        self.shelf = shelf
        self.move(shelf)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        self.move(self.device)
        yield
        self.move(self.shelf)

    @property
    def coupled(self) -> bool:
        """Whether the options change from sweep to sweep."""
        return len(self.whiteners) > 1

    def values_at(self, rank: int) -> int:
        """Return the size that a recipe means by a total rank."""
        return rank * sum(self.target.shape)

    def spectra(self) -> list[Tensor]:
        """Return each tile's squared singular values, were it the only one to be compressed."""
        return [spectrum(own.whiten(self.target[own.span])) for own in self.whiteners]

    def options(self, spectra: Sequence[Tensor], codec: Codec) -> list[Options]:
        found, pivoted, step = [], self.pivoted and codec.allows_pivots, self.tiling.alignment
        for whitener, squares in zip(self.whiteners, spectra, strict=True):
            height, width = (tile := self.target[whitener.span]).shape
            ranks = range(0, min(height, width), step)
            sizes = {
                rank: tile_values(height, width, rank, (rank - spare_rank(rank, step)) * pivoted) for rank in ranks
            }
            sizes = {rank: size for rank, size in sizes.items() if size < self.most * height * width}
            dense = max(round_up(height, step) * width, round_up(width, step) * height)  # one side is padded
            found.append(rate_distortion(squares, sizes, dense, expected_loss(tile, whitener, codec, pivoted)))
        return found

    def sweep(self, ranks: Sequence[int]) -> list[Tensor]:
        """Fit each tile in turn at its rank while the others stay, and return the spectrum that each had then."""
        spectra = []
        for number, (own, rank) in enumerate(zip(self.whiteners, ranks, strict=True)):
            pull = torch.linalg.multi_dot(
                [self.fisher[own.rows], self.target - self.weight, self.hessian[:, own.columns]]
            )
            best = own.whiten(self.weight[own.span]) + own.left.inverse @ pull @ own.right.inverse.T
            tile, squares = (None, spectrum(best)) if rank == DENSE else truncate(best, rank)
            self.tiles[number], self.weight[own.span] = tile, own.unwhiten(best if tile is None else tile.dense())
            spectra.append(squares)
        return spectra

    def settle(self, ranks: Sequence[int], sweeps: int) -> None:
        """Fit the tiles at ranks that do not change."""
        with self.at_work():
            for _ in range(sweeps if self.coupled else 1):
                self.sweep(ranks)

    def loss(self) -> float:
        error = self.target - self.weight
        return ((self.fisher @ error) * (error @ self.hessian)).sum().item()

    def quantization_loss(self) -> float:
        pivoted = self.pivoted and self.codec.allows_pivots
        return sum(
            expected_loss(self.target[whitener.span], whitener, self.codec, pivoted)[tile is None]
            for whitener, tile in zip(self.whiteners, self.tiles, strict=True)
            if tile is None or len(tile.values)
        )

    def finish(self) -> float:
        """End the sweeps, free what only they need, and return the loss."""
        loss = self.loss()
        del self.target, self.fisher, self.hessian
        return loss


class MonarchFit(TLRFit):
    """All tiles take one rank."""

    layout_type = MonarchLayout

    def __init__(self, target: Tensor, fisher: Tensor, hessian: Tensor, tiling: Tiling, *_: object) -> None:
        small = min(*tiling.heights, *tiling.widths) < _SMALL_TILE
        super().__init__(target, fisher, hessian, tiling._replace(alignment=1) if small else tiling)
        self.values = [0]

    def options(self, spectra: Sequence[Tensor], codec: Codec) -> list[Options]:
        """Return the ranks that every tile offers, with their values and losses summed."""
        tiles = super().options(spectra, codec)
        shared = [*range(min(len(tile.ranks) for tile in tiles) - 1), -1]
        values, losses = torch.stack([torch.stack([tile.values, tile.losses])[:, shared] for tile in tiles]).sum(0)
        return [Options([tiles[0].ranks[number] for number in shared], values, losses)]

    def sweep(self, ranks: Sequence[int]) -> list[Tensor]:
        return super().sweep([ranks[0]] * len(self.whiteners))


def fit_together(fits: Sequence[TLRFit], ranks: Sequence[int], budget: float, sweeps: int) -> float:
    """Fit layers that share a budget from the given ranks of all their tiles, and return the Lagrange multiplier.

    The statistics couple a layer's tiles, so ranks are chosen anew between sweeps. They rest for the last third.
    """

    def options(fit: TLRFit, ranks: Sequence[int] | None) -> list[Options]:
        with fit.at_work():
            return fit.options(fit.spectra() if ranks is None else fit.sweep(ranks), fit.codec)

    if not any(fit.coupled for fit in fits):
        ranks, sweeps = allocate([options(fit, None)[0] for fit in fits], budget).ranks, 1
    for sweep in range(sweeps):
        found: list[Options] = []
        for fit in fits:
            own = ranks[len(found) :][: len(fit.values)]
            tiles = options(fit, own)
            fit.values = [int(tile.values[tile.ranks.index(rank)]) for tile, rank in zip(tiles, own, strict=True)]
            found += tiles
        allocation = allocate(found, budget)
        if sweep + 1 < sweeps - sweeps // 3:
            ranks = allocation.ranks
    return allocation.multiplier


def one_tile_if_better(fit: TLRFit, multiplier: float) -> TLRFit:
    """Return the layer as one tile if that stores no more and has a lower Lagrangian cost, and else as it is."""
    if len(fit.whiteners) == 1 or fit.is_dense:
        return fit
    with fit.at_work():
        (better := _as_one_tile(fit, multiplier) or fit).rest_on(fit.shelf)
    return better


def _as_one_tile(fit: TLRFit, multiplier: float) -> TLRFit | None:
    cost = fit.loss() + fit.quantization_loss() + multiplier * sum(fit.values)
    TiledWeight.move(fit, fit.shelf)  # its tiles make room
    whole = TLRFit(fit.target, fit.fisher, fit.hessian, Grid().over(*fit.target.shape), fit.pivoted, fit.most)
    (tile,) = whole.options(whole.spectra(), fit.codec)
    costs = torch.where(tile.values <= sum(fit.values), tile.losses + multiplier * tile.values, torch.inf)
    if costs.min() >= cost:
        return None
    whole.sweep([tile.ranks[best := int(costs.argmin())]])
    whole.values, whole.codec = [int(tile.values[best])], fit.codec
    return whole
