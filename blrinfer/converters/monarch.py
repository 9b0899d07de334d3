"""Fitting a Monarch layer, whose tiles all take one rank."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blrinfer.converters.allocate import DENSE, Options
from blrinfer.converters.tiles import LayerFit
from blrinfer.formats.grid import Tiling

_SMALL_TILE = 32  # below this side, one aligned step of rank would store much of a tile


def _joined(tiles: Sequence[Options]) -> Options:
    """The ranks that every tile offers, with their values and losses summed."""
    count = min(len(tile.ranks) for tile in tiles) - 1
    shared = [*range(count), -1]
    values = torch.stack([tile.values[shared] for tile in tiles]).sum(0)
    losses = torch.stack([tile.losses[shared] for tile in tiles]).sum(0)
    others = {storage: _joined([tile.stored_as(storage) for tile in tiles]) for storage in tiles[0].others or ()}
    return Options([*tiles[0].ranks[:count], DENSE], values, losses, others or None)


class MonarchFit(LayerFit):
    def __init__(self, target: Tensor, gradients: Tensor, inputs: Tensor, tiling: Tiling, *_: object) -> None:
        small = min(*tiling.heights, *tiling.widths) < _SMALL_TILE
        super().__init__(target, gradients, inputs, tiling._replace(alignment=1) if small else tiling, False)
        self.values = [0]

    def independent_options(self) -> list[Options]:
        return [_joined(super().independent_options())]

    def sweep(self, ranks: Sequence[int]) -> list[Options]:
        return [_joined(super().sweep([ranks[0]] * len(self.frames)))]
