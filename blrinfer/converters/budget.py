"""The second pass: sharing the budget among the layers, and holding the last pass to those shares."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from blrinfer.converters.allocate import allocate
from blrinfer.converters.narrowing import Width, choose_widths
from blrinfer.converters.settings import Settings
from blrinfer.converters.sizing import choose
from blrinfer.converters.survey import BlockSurvey
from blrinfer.errors import BlrinferError
from blrinfer.formats.quantized import bytes_a_value
from blrinfer.models.checkpoint.summary import VALUES_AN_INDEX


class Share(NamedTuple):
    """A layer's part of the budget, and the ranks from which its fit starts."""

    ranks: list[int]
    values: int


def _narrowed(surveys: Sequence[BlockSurvey], budget: float) -> list[BlockSurvey]:
    """The surveys with the width of every MLP settled. `budget` is for the layers that they have options for."""
    mlps = [widths for survey in surveys for widths in survey.widths.values()]
    if not mlps:
        return list(surveys)
    others = []
    for survey in surveys:
        others += [tile for name, tiles in survey.options.items() if name not in survey.narrowable for tile in tiles]
    chosen = iter(choose_widths(mlps, others, budget))
    return [survey.narrowed({name: next(chosen) for name in survey.widths}) for survey in surveys]


class Budget:
    """Each layer's share. What a layer leaves unspent goes to those that are fitted after it."""

    _spare_bytes = math.inf

    def __init__(self, surveys: Sequence[BlockSurvey], total: float, fixed: int, global_price: bool) -> None:
        """`total` is for all linear layers of the blocks, and `fixed` values of it go to those left dense."""
        fixed += VALUES_AN_INDEX * sum(len(r.order) for survey in surveys for r in survey.reorderings)
        if total <= fixed:
            raise BlrinferError("keep is too small for the layers and indices that cannot be compressed; raise it")
        layers = {(index, name): tiles for index, s in enumerate(surveys) for name, tiles in s.options.items()}
        self._spare, self._shares = total - fixed, {}
        dense = sum(tile.values[-1].item() for tiles in layers.values() for tile in tiles)
        for pool in [list(layers)] if global_price else [[key] for key in layers]:
            tiles = [tile for key in pool for tile in layers[key]]
            size = sum(tile.values[-1].item() for tile in tiles)
            allocation, start = allocate(tiles, self._spare * size / dense), 0
            for key in pool:
                own = slice(start, start := start + len(layers[key]))
                self._shares[key] = Share(allocation.ranks[own], sum(allocation.values[own]))
            self._spare, dense = self._spare - sum(allocation.values), dense - size

    def draw(self, index: int, names: Sequence[str], cost: float) -> tuple[list[int], float]:
        """The starting ranks of these layers' tiles, and all the values that they may spend, at `cost` bytes each.

        `spend` must follow.
        """
        shares = [self._shares.pop((index, name)) for name in names]
        self.spend(-sum(share.values for share in shares), cost)
        return [rank for share in shares for rank in share.ranks], min(self._spare, self._spare_bytes / cost)

    @property
    def all_drawn(self) -> bool:
        return not self._shares

    @property
    def spare(self) -> tuple[float, float]:
        """Values and bytes."""
        return self._spare, self._spare_bytes

    def go_past(self, index: int, spare: Sequence[float]) -> None:
        """Leave a block behind with that much spare, whether it was fitted now or in an earlier run."""
        self._shares = {key: share for key, share in self._shares.items() if key[0] != index}
        self._spare, self._spare_bytes = spare

    def spend(self, values: int, cost: float) -> None:
        """Record values as spent, or give them back if negative."""
        self._spare -= values
        self._spare_bytes -= values * cost


class _RecipeBudget(Budget):
    """Each layer has the size that its rank gives it, and passes nothing on."""

    def __init__(self, surveys: Sequence[BlockSurvey]) -> None:
        self._spare, self._shares = 0, {}
        for index, survey in enumerate(surveys):
            for name, size in survey.sizes.items():
                self._shares[index, name] = Share(allocate(survey.options[name], size).ranks, size)

    def draw(self, index: int, names: Sequence[str], cost: float) -> tuple[list[int], float]:
        self._spare = 0
        return super().draw(index, names, cost)


class _SizeBudget(Budget):
    """Within bytes as well as values. `surveys` have their MLPs' widths and their layers' storages settled."""

    def __init__(
        self, surveys: Sequence[BlockSurvey], settings: Settings, itemsize: int, limits: tuple[float, float]
    ) -> None:
        """`limits` are the values and the bytes for the layers that the surveys cover."""
        units = []
        for survey in surveys:
            others = {name: tiles for name, tiles in survey.options.items() if name not in survey.narrowable}
            sorted_only = sum(mlp.neurons for mlp in survey.reorderings if mlp.consumer not in survey.widths)
            units += [*survey.widths.values(), [Width(sorted_only, 0.0, others)]]
        sized = iter(choose(units, settings.storages, itemsize, limits[1], limits[0]))
        (self._spare, self._spare_bytes), self._shares, self.surveys = limits, {}, []
        for index, survey in enumerate(surveys):
            own = list(islice(sized, len(survey.widths) + 1))
            layers = {name: choice for unit in own for name, choice in unit.layers.items()}
            narrowed = survey.narrowed({name: unit.width for name, unit in zip(survey.widths, own, strict=False)})
            self.surveys.append(replace(narrowed, storages={name: choice.storage for name, choice in layers.items()}))
            self.spend(VALUES_AN_INDEX * sum(unit.width.neurons for unit in own), 4 / VALUES_AN_INDEX)
            for name, choice in layers.items():
                self._shares[index, name] = Share(choice.ranks, choice.values)
                self.spend(choice.values, bytes_a_value(choice.storage, itemsize))


def budget_for(
    surveys: Sequence[BlockSurvey],
    total: int,
    fitted: int,
    settings: Settings,
    most_bytes: float = math.inf,
    itemsize: int = 2,
) -> tuple[list[BlockSurvey], Budget]:
    """The surveys with their MLPs' widths settled, and the budget. Of `total` dense values, they cover `fitted`.

    `most_bytes` is for all of those, and `itemsize` is that of the model's type.
    """
    if not fitted:
        raise BlrinferError("no linear layer is left to compress")
    if settings.recipe.ranks:
        return list(surveys), _RecipeBudget(surveys)
    if most_bytes < math.inf:
        most_values = math.inf if settings.keep == 1 else settings.keep * total - (total - fitted)
        budget = _SizeBudget(surveys, settings, itemsize, (most_values, most_bytes - (total - fitted) * itemsize))
        return budget.surveys, budget
    surveys = _narrowed(surveys, settings.keep * total - (total - fitted))
    return surveys, Budget(surveys, settings.keep * total, total - fitted, settings.global_price)
