"""The rate-distortion solver: every choice minimises its loss plus a Lagrange multiplier times its size.

Bisection finds the multiplier that meets a budget (Shoham and Gersho, 1988). Bytes and values each have their own.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blrinfer.errors import BlrinferError, option
from blrinfer.models.checkpoint.summary import VALUES_AN_INDEX

DENSE = -1  # in place of a rank
INDEX_BYTES = 4  # of a neuron's entry in the order of a sorted MLP


class Options(NamedTuple):
    """A tile's rate-distortion curve, from empty to dense: each rank, the values it stores and the loss it adds."""

    ranks: list[int]
    values: Tensor
    losses: Tensor


class Encoding(NamedTuple):
    """The options of a layer's tiles under one codec."""

    codec: str
    bytes_per_value: float
    tiles: list[Options]


class Candidate(NamedTuple):
    """Some layers and their encodings. For a sorted MLP, also the neurons that it keeps and the loss of the others."""

    layers: dict[str, list[Encoding]]
    neurons: int = 0
    loss: float = 0.0


class Allocation(NamedTuple):
    """Each tile's rank and values, and the multiplier at which they were chosen."""

    ranks: list[int]
    values: list[int]
    multiplier: float


class Choice(NamedTuple):
    candidate: Candidate
    layers: dict[str, tuple[Encoding, Allocation]]


def _padded(tiles: Sequence[Options]) -> tuple[Tensor, Tensor]:
    values = pad_sequence([tile.values for tile in tiles], batch_first=True, padding_value=torch.inf)
    return values, pad_sequence([tile.losses for tile in tiles], batch_first=True)


def _allocation(tiles: Sequence[Options], picks: Sequence[int], multiplier: float) -> Allocation:
    pairs = list(zip(tiles, picks, strict=True))
    return Allocation([tile.ranks[n] for tile, n in pairs], [int(tile.values[n]) for tile, n in pairs], multiplier)


def _least_multiplier(is_feasible: Callable[[float], bool]) -> float:
    low, high = -60.0, 30.0  # powers of ten
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if is_feasible(10**middle) else (middle, high)
    return 10**high


def allocate(tiles: Sequence[Options], budget: float) -> Allocation:
    """Return the ranks with the least total loss within a budget of values, to within one tile's step."""
    values, losses = _padded(tiles)

    def best(multiplier: float) -> Tensor:
        return (losses + multiplier * values).argmin(1, keepdim=True)

    multiplier = _least_multiplier(lambda trial: values.gather(1, best(trial)).sum().item() <= budget)
    chosen = best(multiplier)
    # Sizes jump with the multiplier, above all where a tile turns dense. Spend the rest greedily.
    while True:
        extra = values - values.gather(1, chosen)
        affordable = (extra > 0) & (extra <= budget - values.gather(1, chosen).sum())
        if not affordable.any():
            return _allocation(tiles, chosen[:, 0].tolist(), multiplier)
        gain = torch.where(affordable, (losses.gather(1, chosen) - losses) / extra, -1)
        tile, pick = divmod(int(gain.argmax()), gain.shape[1])
        chosen[tile] = pick


def solve(units: Sequence[Sequence[Candidate]], most_values: float, most_bytes: float) -> list[Choice]:
    """Choose one candidate of each unit, a codec for each of its layers and each tile's rank, within both limits."""
    candidates = [candidate for unit in units for candidate in unit]
    layers = [(number, name) for number, candidate in enumerate(candidates) for name in candidate.layers]
    encodings = [encoding for number, name in layers for encoding in candidates[number].layers[name]]
    values, losses = _padded([tile for encoding in encodings for tile in encoding.tiles])
    encoding_of_tile = torch.tensor([number for number, encoding in enumerate(encodings) for _ in encoding.tiles])
    candidate_of_layer = torch.tensor([number for number, _ in layers])
    widths = torch.tensor([encoding.bytes_per_value for encoding in encodings], dtype=torch.float64)[encoding_of_tile]
    fixed = [(own.loss, INDEX_BYTES * own.neurons, VALUES_AN_INDEX * own.neurons) for own in candidates]
    starts, codecs = list(accumulate(map(len, units), initial=0)), len(encodings) // len(layers)

    def best(per_byte: float, per_value: float) -> tuple[list[int], Tensor, Tensor, list[float]]:
        """Return each unit's candidate, each layer's codec, each tile's option, and total loss, bytes and values."""
        multipliers = torch.tensor([1, per_byte, per_value], dtype=torch.float64)
        picks = (losses + (per_byte * widths + per_value)[:, None] * values).argmin(1, keepdim=True)
        stored = values.gather(1, picks)[:, 0]
        tiles = torch.stack([losses.gather(1, picks)[:, 0], widths * stored, stored], 1)
        ways = tiles.new_zeros(len(encodings), 3).index_add(0, encoding_of_tile, tiles).view(len(layers), codecs, 3)
        kinds = (ways @ multipliers).argmin(1)
        totals = ways.new_tensor(fixed).index_add(0, candidate_of_layer, ways[torch.arange(len(layers)), kinds])
        costs = (totals @ multipliers).split([len(unit) for unit in units])
        chosen = [start + int(cost.argmin()) for start, cost in zip(starts, costs, strict=False)]
        return chosen, kinds, picks[:, 0], totals[chosen].sum(0).tolist()

    def within_bytes(per_value: float) -> tuple[list[int], Tensor, Tensor, list[float]]:
        if most_bytes == math.inf:
            return best(0, per_value)
        return best(_least_multiplier(lambda per_byte: best(per_byte, per_value)[3][1] <= most_bytes), per_value)

    per_value = 0.0
    if most_bytes == math.inf or within_bytes(0)[3][2] > most_values:
        per_value = _least_multiplier(lambda trial: within_bytes(trial)[3][2] <= most_values)
    chosen, kinds, picks, (_, total_bytes, total_values) = within_bytes(per_value)
    if total_bytes > most_bytes or total_values > most_values:
        limit = option("max_size" if total_bytes > most_bytes else "keep")
        raise BlrinferError(f"{limit} is too small for the layers and indices that cannot be compressed; raise it")

    by_encoding = picks.split([len(encoding.tiles) for encoding in encodings])
    choices = {number: Choice(candidates[number], {}) for number in chosen}
    for layer, ((number, name), kind) in enumerate(zip(layers, kinds.tolist(), strict=True)):
        if number in choices:
            encoding, own = encodings[layer * codecs + kind], by_encoding[layer * codecs + kind].tolist()
            choices[number].layers[name] = encoding, _allocation(encoding.tiles, own, per_value)
    return list(choices.values())
