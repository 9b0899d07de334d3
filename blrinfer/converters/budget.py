"""The second pass: sharing the budget among the layers, and holding the last pass to those shares."""

from collections.abc import Sequence
from typing import NamedTuple

from blrinfer.converters.allocate import allocate
from blrinfer.converters.narrowing import choose_widths
from blrinfer.converters.settings import Settings
from blrinfer.converters.survey import BlockSurvey
from blrinfer.errors import BlrinferError
from blrinfer.models.summary import VALUES_AN_INDEX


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
        taken = {name for widths in survey.widths.values() for name in widths[0].options}
        others += [tile for name, tiles in survey.options.items() if name not in taken for tile in tiles]
    chosen = iter(choose_widths(mlps, others, budget))
    return [survey.narrowed({name: next(chosen) for name in survey.widths}) for survey in surveys]


class Budget:
    """Each layer's share. What a layer leaves unspent goes to those that are fitted after it."""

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

    def draw(self, index: int, names: Sequence[str]) -> tuple[list[int], float]:
        """The starting ranks of these layers' tiles, and all that they may spend. `spend` must follow."""
        shares = [self._shares.pop((index, name)) for name in names]
        self._spare += sum(share.values for share in shares)
        return [rank for share in shares for rank in share.ranks], self._spare

    @property
    def all_drawn(self) -> bool:
        return not self._shares

    @property
    def spare(self) -> float:
        return self._spare

    def go_past(self, index: int, spare: float) -> None:
        """Leave a block behind with that much spare, whether it was fitted now or in an earlier run."""
        self._shares = {key: share for key, share in self._shares.items() if key[0] != index}
        self._spare = spare

    def spend(self, values: int) -> None:
        """Record values as spent, or give them back if negative."""
        self._spare -= values


class _RecipeBudget(Budget):
    """Each layer has the size that its rank gives it, and passes nothing on."""

    def __init__(self, surveys: Sequence[BlockSurvey]) -> None:
        self._spare, self._shares = 0, {}
        for index, survey in enumerate(surveys):
            for name, size in survey.sizes.items():
                self._shares[index, name] = Share(allocate(survey.options[name], size).ranks, size)

    def draw(self, index: int, names: Sequence[str]) -> tuple[list[int], float]:
        self._spare = 0
        return super().draw(index, names)


def budget_for(
    surveys: Sequence[BlockSurvey], total: int, fitted: int, settings: Settings
) -> tuple[list[BlockSurvey], Budget]:
    """The surveys with their MLPs' widths settled, and the budget. Of `total` dense values, they cover `fitted`."""
    if not fitted:
        raise BlrinferError("no linear layer is left to compress")
    if settings.recipe.ranks:
        return list(surveys), _RecipeBudget(surveys)
    surveys = _narrowed(surveys, settings.keep * total - (total - fitted))
    return surveys, Budget(surveys, settings.keep * total, total - fitted, settings.global_price)
