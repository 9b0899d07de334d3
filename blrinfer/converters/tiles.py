"""Fitting the tiles of a layer to its weight under the two-sided loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from blrinfer.converters.allocate import DENSE, Options, allocate, options, with_noise
from blrinfer.converters.rounding import can_pivot, expected_noise
from blrinfer.converters.whitening import Frame, Root, Truncation, diagonal_blocks, frames, spectrum, truncate
from blrinfer.formats.blast import Blast
from blrinfer.formats.grid import Grid, Tiling
from blrinfer.formats.quantized import FLOAT


@dataclass(eq=False)
class Tiled:
    """A layer's tiles, row by row, and the weight [out, in] that they make up."""

    tiling: Tiling
    frames: list[Frame]
    tiles: list[Truncation | None]  # whitened; None is dense
    weight: Tensor
    blast: Blast | None = None  # in place of the tiles

    @property
    def row_roots(self) -> list[Root]:
        return [frame.left for frame in self.frames[:: len(self.tiling.widths)]]

    @property
    def column_roots(self) -> list[Root]:
        return [frame.right for frame in self.frames[: len(self.tiling.widths)]]

    def move(self, device: torch.device) -> None:
        """BLAST's roots are small, and stay where they are."""
        if self.blast is None:
            rows, columns = ([root.to(device) for root in roots] for roots in (self.row_roots, self.column_roots))
            pairs = zip(self.frames, product(rows, columns), strict=True)
            self.frames = [frame._replace(left=left, right=right) for frame, (left, right) in pairs]
            self.tiles = [None if tile is None else tile.to(device) for tile in self.tiles]
            self.weight = self.weight.to(device)


class LayerFit(Tiled):
    """A layer's tiles as they stand, and the weight that they aim at. G and H come damped."""

    storages: tuple[str, ...] = (FLOAT,)  # its own, and any others that it could take

    def __init__(
        self, target: Tensor, gradients: Tensor, inputs: Tensor, tiling: Tiling, pivoted: bool, most: float = 1.0
    ) -> None:
        found = frames(diagonal_blocks(gradients, tiling.heights), diagonal_blocks(inputs, tiling.widths))
        # Starting from the target itself lets later tiles absorb the errors of earlier ones.
        super().__init__(tiling, found, [None] * len(found), target.clone())
        self.target, self.gradients, self.inputs, self.pivoted = target, gradients, inputs, pivoted
        self.most = most  # the share of a tile that its factors may store
        self.values = [0] * len(self.frames)  # what each tile may store, or each set of tiles that take one rank

    @property
    def coupled(self) -> bool:
        """Whether the options change from sweep to sweep."""
        return len(self.frames) > 1

    def values_at(self, rank: int) -> int:
        """The size that a recipe means by a total rank."""
        return rank * sum(self.target.shape)

    def _options(self, frame: Frame, squares: Tensor) -> Options:
        target = self.target[frame.rows, frame.columns]
        (height, width), found = target.shape, {}
        for storage in self.storages:
            pivoted = self.pivoted and can_pivot(storage)
            found[storage] = options(squares, height, width, self.tiling.alignment, pivoted, self.most)
            if storage != FLOAT:
                found[storage] = with_noise(found[storage], *expected_noise(target, frame, storage, pivoted))
        return found[self.storages[0]]._replace(others=found if len(found) > 1 else None)

    def independent_options(self) -> list[Options]:
        """Each tile's options, were it the only one to be compressed."""
        return [self._options(f, spectrum(f.whiten(self.target[f.rows, f.columns]))) for f in self.frames]

    def _best_tile(self, frame: Frame) -> Tensor:
        """The whitened tile that minimises the loss while the others stay as they are."""
        error = self.target - self.weight
        pull = torch.linalg.multi_dot([self.gradients[frame.rows], error, self.inputs[:, frame.columns]])
        return frame.whiten(self.weight[frame.rows, frame.columns]) + frame.left.inverse @ pull @ frame.right.inverse.T

    def sweep(self, ranks: Sequence[int]) -> list[Options]:
        """Fit each tile in turn at the given rank. Gives the options that each had at its turn."""
        found = []
        for number, (frame, rank) in enumerate(zip(self.frames, ranks, strict=True)):
            best = self._best_tile(frame)
            if rank == DENSE:
                self.tiles[number], squares = None, spectrum(best)
            else:
                truncation, squares = truncate(best, rank)
                self.tiles[number], best = truncation, truncation.dense()
            self.weight[frame.rows, frame.columns] = frame.unwhiten(best)
            found.append(self._options(frame, squares))
        return found

    def loss(self) -> float:
        error = self.target - self.weight
        return ((self.gradients @ error) * (error @ self.inputs)).sum().item()

    def noise(self) -> float:
        """The loss that rounding is expected to add."""
        if (storage := self.storages[0]) == FLOAT:
            return 0.0
        pivoted = self.pivoted and can_pivot(storage)
        return sum(
            expected_noise(self.target[frame.rows, frame.columns], frame, storage, pivoted)[tile is None]
            for frame, tile in zip(self.frames, self.tiles, strict=True)
            if tile is None or len(tile.values)
        )

    def settle(self) -> float:
        """End the sweeps, and let go of what only they need. Gives the loss."""
        loss = self.loss()
        del self.target, self.gradients, self.inputs
        return loss

    @property
    def is_dense(self) -> bool:
        return self.blast is None and all(tile is None for tile in self.tiles)


def fit_together(fits: Sequence[LayerFit], ranks: Sequence[int], budget: float, sweeps: int) -> float:
    """Fit layers that share a budget, starting from the given ranks of all their tiles. Gives the price.

    Tiles are coupled through G and H, so ranks are chosen anew between sweeps. They rest for the last third.
    """
    if not any(fit.coupled for fit in fits):
        # With nothing to couple, the ranks can be chosen at once.
        ranks, sweeps = allocate([fit.independent_options()[0] for fit in fits], budget).ranks, 1
    for sweep in range(sweeps):
        found: list[Options] = []
        for fit in fits:
            own = ranks[len(found) :][: len(fit.values)]
            tiles = fit.sweep(own)
            fit.values = [int(tile.values[tile.ranks.index(rank)]) for tile, rank in zip(tiles, own, strict=True)]
            found += tiles
        allocation = allocate(found, budget)
        if sweep + 1 < sweeps - sweeps // 3:
            ranks = allocation.ranks
    return allocation.price


def whole_if_better(fit: LayerFit, price: float) -> LayerFit:
    """The layer as one tile, if that stores no more and costs less in loss and values together."""
    if len(fit.frames) == 1 or fit.is_dense:
        return fit
    whole = LayerFit(fit.target, fit.gradients, fit.inputs, Grid().over(*fit.target.shape), fit.pivoted, fit.most)
    whole.storages = fit.storages
    (tile,) = whole.independent_options()
    costs = torch.where(tile.values <= sum(fit.values), tile.losses + price * tile.values, torch.inf)
    if costs.min() >= fit.loss() + fit.noise() + price * sum(fit.values):
        return fit
    best = int(costs.argmin())
    whole.sweep([tile.ranks[best]])
    whole.values = [int(tile.values[best])]
    return whole
