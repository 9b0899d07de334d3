"""One price for a stored value, at which every tile chooses its rank. This needs spectra, not weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blrinfer.formats.grid import spare_rank, tile_values

DENSE = -1  # in place of a rank


class Options(NamedTuple):
    """What one tile can be, from empty to dense: the rank, the values it stores and the loss it adds."""

    ranks: list[int]
    values: Tensor
    losses: Tensor
    others: dict[str, "Options"] | None = None  # in each storage, where there is a choice

    def stored_as(self, storage: str) -> "Options":
        return self.others[storage] if self.others else self


class Allocation(NamedTuple):
    ranks: list[int]
    values: list[int]
    price: float


def options(spectrum: Tensor, height: int, width: int, alignment: int, pivoted: bool, most: float = 1.0) -> Options:
    """`spectrum` holds the whitened tile's squared singular values, largest first. Factors store under `most` of it."""
    sizes = {
        rank: tile_values(height, width, rank, rank - spare_rank(rank, alignment) if pivoted else 0)
        for rank in range(0, min(height, width), alignment)
    }
    ranks = [rank for rank, size in sizes.items() if size < most * height * width]
    values = [*(sizes[rank] for rank in ranks), dense_values(height, width, alignment)]
    discarded = spectrum.flip(0).cumsum(0).flip(0)[ranks]
    return Options([*ranks, DENSE], torch.tensor(values).double(), torch.cat([discarded, discarded.new_zeros(1)]))


def with_noise(tile: Options, factored: float, dense: float) -> Options:
    """The options with the loss that rounding adds. An empty tile has nothing to round."""
    noise = [0.0 if rank == 0 else dense if rank == DENSE else factored for rank in tile.ranks]
    return tile._replace(losses=tile.losses + torch.tensor(noise, dtype=torch.float64))


def dense_values(height: int, width: int, alignment: int) -> int:
    """The most that a dense tile stores: one of its sides is padded to the alignment."""
    return max(-(-height // alignment) * alignment * width, -(-width // alignment) * alignment * height)


def padded(tiles: Sequence[Options]) -> tuple[Tensor, Tensor]:
    values = pad_sequence([tile.values for tile in tiles], batch_first=True, padding_value=torch.inf)
    return values, pad_sequence([tile.losses for tile in tiles], batch_first=True)


def cheapest(tiles: Sequence[Options]) -> Callable[[float], tuple[Tensor, Tensor]]:
    """A function from a price to the values and the loss of each tile's best choice."""
    values, losses = padded(tiles)

    def at(price: float) -> tuple[Tensor, Tensor]:
        chosen = (losses + price * values).argmin(1, keepdim=True)
        return values.gather(1, chosen)[:, 0], losses.gather(1, chosen)[:, 0]

    return at


def least_price(affordable: Callable[[float], bool]) -> float:
    low, high = -60.0, 30.0  # powers of ten
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if affordable(10**middle) else (middle, high)
    return 10**high


def allocate(tiles: Sequence[Options], budget: float) -> Allocation:
    """The choice for each tile that has the least total loss within the budget, to within one tile's step."""
    values, losses = padded(tiles)

    def at(price: float) -> Tensor:
        return (losses + price * values).argmin(1, keepdim=True)

    price = least_price(lambda price: values.gather(1, at(price)).sum().item() <= budget)
    chosen = at(price)

    # Sizes jump with the price, above all where a tile turns dense. Spend the rest where it helps most.
    while True:
        extra = values - values.gather(1, chosen)
        affordable = (extra > 0) & (extra <= budget - values.gather(1, chosen).sum())
        if not affordable.any():
            break
        gain = torch.where(affordable, (losses.gather(1, chosen) - losses) / extra, -1)
        tile, option = divmod(int(gain.argmax()), gain.shape[1])
        chosen[tile] = option
    ranks = [tile.ranks[option] for tile, option in zip(tiles, chosen[:, 0].tolist(), strict=True)]
    return Allocation(ranks, values.gather(1, chosen)[:, 0].long().tolist(), price)
