"""Cutting C into rectangles of tiles that fit a workspace, and choosing each one's order of association.

With A's tiles U Vᵀ and B's tiles W Zᵀ, the right order is U ((Vᵀ W) Zᵀ) and ends with one GEMM for each tile row.
The left order is the right order of Cᵀ = Bᵀ Aᵀ, so everything here and in `steps` is written for the right one.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from blrinfer.formats.layout import round_up
from blrinfer.kernels.gemm.operands import Compressed, Operand, starts

PADDING = 8  # rows of the terminal matrix start at multiples of this, which is 16 bytes or more


class Rectangle(NamedTuple):
    rows: range  # of tiles
    columns: range
    left: bool  # the order of association


class Cost(NamedTuple):
    """Multiply-adds of the stages that differ between the orders, and elements of workspace."""

    second: int
    last: int
    terminal: tuple[int, int]  # the shape of what stage 3 reads
    elements: int


class _RightOrder:
    """The cost of any rectangle, from prefix sums of the ranks."""

    def __init__(self, a: Compressed, b: Operand) -> None:
        self._a, self._lefts = a, starts(b.widths)
        self._down = np.apply_along_axis(starts, 0, a.ranks)
        self._outer = starts(a.ranks.sum(1) * a.heights)
        ranks = b.ranks if isinstance(b, Compressed) else np.zeros((len(b.heights), len(b.widths)), np.int64)
        self._across = np.apply_along_axis(starts, 1, ranks)
        self._inner = np.apply_along_axis(starts, 1, ranks * b.widths)

    def cost(self, rows: range, columns: range) -> Cost:
        down = self._down[rows.stop] - self._down[rows.start]
        across, inner = (sums[:, columns.stop] - sums[:, columns.start] for sums in (self._across, self._inner))
        rank, width = int(down.sum()), int(self._lefts[columns.stop] - self._lefts[columns.start])
        elements = rank * round_up(width, PADDING) + int(down @ across)
        if self._a.diagonal:  # its products with B's outer factors take the workspace after stage 3
            own = across[rows.start : rows.stop]
            elements = max(elements, int(own @ np.array(self._a.heights[rows.start :][: len(own)], np.int64)))
        last = int(self._outer[rows.stop] - self._outer[rows.start]) * width
        return Cost(int(down @ inner), last, (rank, width), elements)


class Scheduler:
    """Workspaces are counted in elements. A dense operand leaves one order."""

    def __init__(self, a: Operand, b: Operand) -> None:
        self._rows, self._columns = range(len(a.heights)), range(len(b.widths))
        self._orders = {
            left: _RightOrder(first, second)
            for left, (first, second) in ((False, (a, b)), (True, (b.T, a.T)))
            if isinstance(first, Compressed)
        }
        # Cutting the TLR operand of a mixed product would read the dense one again for each piece.
        self._columns_last = not isinstance(b, Compressed)

    def cost(self, rectangle: Rectangle) -> Cost:
        rows, columns, left = rectangle
        if not left:
            return self._orders[left].cost(rows, columns)
        cost = self._orders[left].cost(columns, rows)
        return cost._replace(terminal=cost.terminal[::-1])

    def _best(self, rows: range, columns: range, budget: float) -> Rectangle | None:
        """Return the cheaper of the orders that fit."""
        costs = {rectangle: self.cost(rectangle) for rectangle in (Rectangle(rows, columns, n) for n in self._orders)}
        fitting = (rectangle for rectangle, cost in costs.items() if cost.elements <= budget)
        return min(fitting, key=lambda rectangle: costs[rectangle].second + costs[rectangle].last, default=None)

    def least(self) -> int:
        tiles = ((self._rows[i : i + 1], self._columns[j : j + 1]) for i in self._rows for j in self._columns)
        return max(min(self.cost(Rectangle(*tile, left)).elements for left in self._orders) for tile in tiles)

    def most(self) -> int:
        """Return enough elements for all of C at once, in its cheaper order."""
        return self.cost(self.whole(self._rows, self._columns)).elements

    def whole(self, rows: range, columns: range) -> Rectangle:
        rectangle = self._best(rows, columns, np.inf)
        assert rectangle is not None
        return rectangle

    def rectangles(self, budget: int) -> list[Rectangle]:
        """Cut C into the widest blocks of tile columns in which every row fits, and each into its longest runs."""
        wide, long = (self._rows, self._columns) if self._columns_last else (self._columns, self._rows)

        def best(block: range, run: range) -> Rectangle | None:
            return self._best(block, run, budget) if self._columns_last else self._best(run, block, budget)

        found = []
        for block in _cuts(wide, lambda block: all(best(block, long[n : n + 1]) for n in long)):
            found += [best(block, run) for run in _cuts(long, partial(best, block))]
        return [rectangle for rectangle in found if rectangle]

    def for_runs(self, runs: int) -> int:
        """Return a budget that gives at most that many rectangles, where one element less gives more."""
        budgets = range(self.least(), self.most())
        return budgets.start + bisect_left(budgets, True, key=lambda budget: len(self.rectangles(budget)) <= runs)


def _cuts(whole: range, fits: Callable[[range], object]) -> Iterator[range]:
    """Yield pieces from the start on, each the longest that fits."""
    while whole:
        length = _longest(whole, fits)
        if not length:
            raise ValueError("the budget is under the least")
        yield whole[:length]
        whole = whole[length:]


def _longest(whole: range, fits: Callable[[range], object]) -> int:
    return bisect_left(range(len(whole)), True, key=lambda last: not fits(whole[: last + 1]))
