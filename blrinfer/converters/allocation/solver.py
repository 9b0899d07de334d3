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
    """A tile's rate-distortion curve, from empty to dense: each rank, the values it stores and the loss it adds.

    Under a codec with a choice of rates, a rank comes once for each, and an option has its `bits` and its `nbytes`.
    """

    ranks: list[int]
    values: Tensor
    losses: Tensor
    bits: list[int] | None = None
    nbytes: Tensor | None = None


class Encoding(NamedTuple):
    """The options of a layer's tiles under one codec."""

    codec: str
    bytes_per_value: float
    tiles: list[Options]
    overhead: int = 0  # bytes, at the most, that the layer stores whatever its tiles do

    def nbytes(self) -> list[Tensor]:
        return [tile.values * self.bytes_per_value if tile.nbytes is None else tile.nbytes for tile in self.tiles]


class Candidate(NamedTuple):
    """Some layers and their encodings. For a sorted MLP, also the neurons that it keeps and the loss of the others."""

    layers: dict[str, list[Encoding]]
    neurons: int = 0
    loss: float = 0.0
    groups: Sequence[Sequence[str]] = ()  # the layers of each read one input, and take one codec to run as one product


class Allocation(NamedTuple):
    """Each tile's rank and values, and the multiplier at which they were chosen."""

    ranks: list[int]
    values: list[int]
    multiplier: float


class Choice(NamedTuple):
    candidate: Candidate
    layers: dict[str, tuple[Encoding, list[int]]]  # with the number of each tile's option


def _padded(rows: list[Tensor], padding: float = 0.0) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=padding)


def _table(tiles: Sequence[Options]) -> tuple[Tensor, Tensor]:
    """Return the values and losses [tiles, options]. An option that a tile lacks has an infinite loss."""
    return _padded([tile.values for tile in tiles]), _padded([tile.losses for tile in tiles], math.inf)


def _fill(losses: Tensor, chosen: Tensor, sizes: Sequence[Tensor], spare: Sequence[float]) -> None:
    """Spend what is spare of each size greedily, the first being the one to be thrifty with, by changing `chosen`.

    Sizes jump with the multiplier, above all where a tile turns dense, so the best multiplier leaves some.
    """
    limits = [size.gather(1, chosen).sum() + more for size, more in zip(sizes, spare, strict=True)]
    while True:
        extras = [size - size.gather(1, chosen) for size in sizes]
        affordable = (extras[0] > 0) & ((saved := losses.gather(1, chosen) - losses) >= 0)
        for size, extra, limit in zip(sizes, extras, limits, strict=True):
            affordable &= extra <= limit - size.gather(1, chosen).sum()
        if not affordable.any():
            return
        tile, pick = divmod(int(torch.where(affordable, saved / extras[0], -1).argmax()), losses.shape[1])
        chosen[tile] = pick


def _least_multiplier(is_feasible: Callable[[float], bool]) -> float:
    low, high = -60.0, 30.0  # powers of ten
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if is_feasible(10**middle) else (middle, high)
    return 10**high


def _groups(candidates: Sequence[Candidate]) -> tuple[Tensor, Tensor]:
    """Return the group of each layer and the candidate of each group. A layer in no group is one of its own."""
    numbers: dict[tuple[int, str], int] = {}
    group_of_layer = []
    for number, candidate in enumerate(candidates):
        first = {name: group[0] for group in candidate.groups for name in group}
        group_of_layer += [
            numbers.setdefault((number, first.get(name, name)), len(numbers)) for name in candidate.layers
        ]
    return torch.tensor(group_of_layer), torch.tensor([number for number, _ in numbers])


def allocate(tiles: Sequence[Options], budget: float) -> Allocation:
    """Return the ranks with the least total loss within a budget of values, to within one tile's step."""
    values, losses = _table(tiles)

    def best(multiplier: float) -> Tensor:
        return (losses + multiplier * values).argmin(1, keepdim=True)

    multiplier = _least_multiplier(lambda trial: values.gather(1, best(trial)).sum().item() <= budget)
    chosen = best(multiplier)
    _fill(losses, chosen, [values], [budget - values.gather(1, chosen).sum().item()])
    pairs = list(zip(tiles, chosen[:, 0].tolist(), strict=True))
    return Allocation([tile.ranks[n] for tile, n in pairs], [int(tile.values[n]) for tile, n in pairs], multiplier)


def solve(units: Sequence[Sequence[Candidate]], most_values: float, most_bytes: float, flag: str) -> list[Choice]:
    """Choose each unit's candidate, each group's codec and each tile's option, within both limits.

    A layer that stores nothing takes the codec with the least overhead instead. `flag` names the option that set the
    bytes.
    """
    candidates = [candidate for unit in units for candidate in unit]
    layers = [(number, name) for number, candidate in enumerate(candidates) for name in candidate.layers]
    encodings = [encoding for number, name in layers for encoding in candidates[number].layers[name]]
    values, losses = _table([tile for encoding in encodings for tile in encoding.tiles])
    nbytes = _padded([own for encoding in encodings for own in encoding.nbytes()])
    encoding_of_tile = torch.tensor([number for number, encoding in enumerate(encodings) for _ in encoding.tiles])
    group_of_layer, candidate_of_group = _groups(candidates)
    fixed = [(own.loss, INDEX_BYTES * own.neurons, VALUES_AN_INDEX * own.neurons) for own in candidates]
    starts, codecs = list(accumulate(map(len, units), initial=0)), len(encodings) // len(layers)
    overheads = values.new_tensor([encoding.overhead for encoding in encodings]).view(-1, codecs)
    least, empty_kinds = overheads.min(1, keepdim=True)

    def of_layers(picks: Tensor) -> Tensor:
        """Return the loss, bytes and values [layers, codecs, 3]."""
        tiles = torch.cat([own.gather(1, picks) for own in (losses, nbytes, values)], 1)
        each = tiles.new_zeros(len(encodings), 3).index_add(0, encoding_of_tile, tiles).view(-1, codecs, 3)
        each[..., 1] += torch.where(each[..., 2] == 0, least, overheads)
        return each

    def of_groups(picks: Tensor) -> Tensor:
        return values.new_zeros(len(candidate_of_group), codecs, 3).index_add(0, group_of_layer, of_layers(picks))

    emptied = of_layers(torch.zeros_like(encoding_of_tile[:, None]))

    def best(per_byte: float, per_value: float) -> tuple[list[int], Tensor, Tensor, list[float]]:
        """Return each unit's candidate, each group's codec, each tile's option, and total loss, bytes and values."""
        multipliers = torch.tensor([1, per_byte, per_value], dtype=torch.float64)
        picks = losses.add(nbytes, alpha=per_byte).add_(values, alpha=per_value).argmin(1, keepdim=True)
        # What its tiles gain may not pay for a layer's overhead.
        picks[(emptied @ multipliers < of_layers(picks) @ multipliers).flatten()[encoding_of_tile]] = 0
        kinds = ((ways := of_groups(picks)) @ multipliers).argmin(1)
        totals = ways.new_tensor(fixed).index_add(0, candidate_of_group, ways[torch.arange(len(ways)), kinds])
        costs = (totals @ multipliers).split([len(unit) for unit in units])
        chosen = [start + int(cost.argmin()) for start, cost in zip(starts, costs, strict=False)]
        return chosen, kinds, picks, totals[chosen].sum(0).tolist()

    def within_bytes(per_value: float) -> tuple[list[int], Tensor, Tensor, list[float]]:
        if most_bytes == math.inf:
            return best(0, per_value)
        return best(_least_multiplier(lambda per_byte: best(per_byte, per_value)[3][1] <= most_bytes), per_value)

    per_value = 0.0
    if most_bytes == math.inf or within_bytes(0)[3][2] > most_values:
        per_value = _least_multiplier(lambda trial: within_bytes(trial)[3][2] <= most_values)
    chosen, kinds, picks, (_, total_bytes, total_values) = within_bytes(per_value)
    if total_bytes > most_bytes or total_values > most_values:
        limit = option(flag if total_bytes > most_bytes else "keep")
        raise BlrinferError(f"{limit} is too small for the layers and indices that cannot be compressed; raise it")

    live = torch.isin(candidate_of_group, torch.tensor(chosen))
    if most_bytes < math.inf:
        # What is spare goes to the tiles, and what they cannot use to dearer codecs.
        before, empty = of_groups(picks), of_layers(picks)[..., 2] == 0
        # An empty layer has not paid its codec's overhead, so it stays empty.
        growing = (kinds[group_of_layer, None] == torch.arange(codecs)) & ~(empty & (overheads > least))
        rows = (growing & live[group_of_layer, None]).flatten()[encoding_of_tile]
        spare = values.new_tensor([most_bytes - total_bytes, most_values - total_values])
        _fill(losses[rows], filled := picks[rows], [nbytes[rows], values[rows]], spare.tolist())
        picks[rows] = filled
        after = of_groups(picks)
        spare -= (after - before)[..., 1:].sum((0, 1))
        loss, *sizes = after[live].unbind(2)
        _fill(loss, filled := kinds[live, None], sizes, spare.tolist())
        kinds[live] = filled[:, 0]
    empty = of_layers(picks)[..., 2].gather(1, kinds := kinds[group_of_layer, None]) == 0
    choices = {number: Choice(candidates[number], {}) for number in chosen}
    for layer, (number, name) in enumerate(layers):
        if number in choices:
            own = layer * codecs + int(kinds[layer])
            encoding = encodings[layer * codecs + int(empty_kinds[layer]) if empty[layer] else own]
            choices[number].layers[name] = encoding, picks[encoding_of_tile == own, 0].tolist()
    return list(choices.values())
