"""Sharing the budget among the layers, and holding the fit to those shares."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from blrinfer.converters.allocation.solver import DENSE, INDEX_BYTES, Candidate, Encoding, allocate, solve
from blrinfer.errors import BlrinferError, option
from blrinfer.models.checkpoint.summary import VALUES_AN_INDEX

Key = tuple[int, str]  # a block's index, and a name within it


class Share(NamedTuple):
    """A layer's codec and its part of the budget, with the ranks from which its fit starts."""

    encoding: Encoding
    ranks: list[int]
    values: int
    bits: tuple[int, ...] = ()  # of each tile, under a codec with a choice of rates. The ranks then stay as they are
    fixed_bytes: float = 0  # beside those that go with the values
    loss: float = 0.0  # that the solver expects

    @property
    def truncates(self) -> bool:
        return set(self.ranks) != {DENSE}

    @classmethod
    def of(cls, encoding: Encoding, picks: Sequence[int]) -> "Share":
        """Return the share of a layer whose tiles take the options with these numbers."""
        pairs = list(zip(encoding.tiles, picks, strict=True))
        return cls(
            encoding,
            [tile.ranks[n] for tile, n in pairs],
            sum(int(tile.values[n]) for tile, n in pairs),
            tuple(tile.bits[n] for tile, n in pairs if tile.bits),
            encoding.overhead + sum(float(tile.nbytes[n]) for tile, n in pairs if tile.nbytes is not None),
            sum(float(tile.losses[n]) for tile, n in pairs),
        )


def at_least(encoding: Encoding, floor: float, in_bytes: bool) -> Encoding:
    """Rule out each tile's options under `floor` values or bytes for each dense weight, but never its largest."""
    tiles = []
    for tile, nbytes in zip(encoding.tiles, encoding.nbytes(), strict=True):
        sizes = nbytes if in_bytes else tile.values
        least = min(floor * float(tile.values.max()), float(sizes.max()))
        tiles.append(tile._replace(losses=tile.losses.masked_fill(sizes < least, math.inf)))
    return encoding._replace(tiles=tiles)


def trellis_or_empty(encodings: Sequence[Encoding]) -> list[Encoding]:
    """If a layer may take the trellis code, rule out all that its other codecs offer but to store nothing."""

    def emptied(encoding: Encoding) -> Encoding:
        tiles = [tile._replace(losses=tile.losses.masked_fill(tile.values > 0, math.inf)) for tile in encoding.tiles]
        return encoding._replace(tiles=tiles)

    coded = [bool(encoding.tiles[0].bits) for encoding in encodings]
    return [own if kept or not any(coded) else emptied(own) for own, kept in zip(encodings, coded, strict=True)]


class Budget:
    """Each layer's share, and the spare values and bytes. What a layer leaves goes to those that are fitted later."""

    def __init__(
        self,
        units: Mapping[Key, Sequence[Candidate]],
        limits: tuple[float, float],
        compete: bool,
        fixed: dict[Key, int],
        flag: str,
    ) -> None:
        """`limits` are the values and bytes for all units. Layers `compete` for those, or keep equal shares of them.

        Layers with `fixed` sizes, from a recipe's ranks, ignore the limits and pass nothing on. `flag` names the
        option that set the bytes.
        """
        self.spare, self._carries = limits, not fixed
        self.chosen = {key: unit[0] for key, unit in units.items()}
        self.shares = {
            (index, name): Share(encodings[0], [], 0)
            for (index, _), candidate in self.chosen.items()
            for name, encodings in candidate.layers.items()
        }
        if not self.shares:
            raise BlrinferError("no linear layer is left to compress: each must be selected, and run once in a pass")
        choices = solve(list(units.values()), *limits, flag) if compete else ()
        for (index, unit), choice in zip(units, choices, strict=False):
            self.chosen[index, unit] = choice.candidate
            self.shares |= {(index, name): Share.of(*own) for name, own in choice.layers.items()}
        neurons = sum(candidate.neurons for candidate in self.chosen.values())
        fixed_bytes = sum(share.fixed_bytes for share in self.shares.values())
        self.spare = limits[0] - VALUES_AN_INDEX * neurons, limits[1] - INDEX_BYTES * neurons - fixed_bytes
        if self.spare[0] <= 0 and not fixed:
            raise BlrinferError(f"{option('keep')} is too small for the layers that cannot be compressed; raise it")
        if limits[1] == math.inf:
            self._share_values([list(self.shares)] if compete else [[key] for key in self.shares], fixed)
        for key, share in self.shares.items():
            self.spend(key, share.values)
        self.undrawn = {key for key, share in self.shares.items() if not share.bits}

    def _share_values(self, pools: list[list[Key]], fixed: dict[Key, int]) -> None:
        """Give each pool of layers its part of the values, and spend all of it on their tiles."""
        dense = {key: sum(int(tile.values[-1]) for tile in share.encoding.tiles) for key, share in self.shares.items()}
        spare, whole = self.spare[0], sum(dense.values())
        for pool in pools:
            size, start = sum(dense[key] for key in pool), 0
            tiles = [tile for key in pool for tile in self.shares[key].encoding.tiles]
            ranks, values, _ = allocate(tiles, fixed.get(pool[0], spare * size / whole))
            for key in pool:
                own = slice(start, start := start + len((encoding := self.shares[key].encoding).tiles))
                self.shares[key] = Share(encoding, ranks[own], fixed.get(key, sum(values[own])))
            spare, whole = spare - sum(values), whole - size

    def draw(self, keys: Sequence[Key]) -> tuple[list[int], float]:
        """Return the starting ranks of some layers of one codec, and all the values that they may `spend`."""
        self.spare = self.spare if self._carries else (0, math.inf)
        for key in keys:
            self.spend(key, -self.shares[key].values)
            self.undrawn.remove(key)
        width = max(self.shares[key].encoding.bytes_per_value for key in keys)
        return [rank for key in keys for rank in self.shares[key].ranks], min(self.spare[0], self.spare[1] / width)

    def spend(self, key: Key, values: int) -> None:
        """Record a layer's values as spent, or give them back if negative."""
        self.spare = self.spare[0] - values, self.spare[1] - values * self.shares[key].encoding.bytes_per_value

    def finish_block(self, index: int, spare: tuple[float, float]) -> None:
        """Leave a block behind with that much spare, whether it was fitted now or in an earlier run."""
        self.spare, self.undrawn = spare, {key for key in self.undrawn if key[0] != index}
