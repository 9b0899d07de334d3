"""Budgets in bytes: what a product allocates beside its operands and its result."""

from bisect import bisect_right
from functools import cached_property
from numbers import Integral
from typing import Any

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import round_up
from blrinfer.kernels.gemm.schedule import PADDING, Rectangle, Scheduler
from blrinfer.kernels.gemm.table import most_bytes
from blrinfer.linalg.checks import Problem

_DEFAULT_BYTES = 2**30


def _allocated(size: int) -> int:
    """The most that torch's CUDA allocator counts for a request: it does not split off a rest of 1 MiB or less."""
    return round_up(size, 512) + (2**20 if size > 2**20 else 0)


def positive(value: Any, name: str, least: int) -> int:
    if not (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())) or int(value) < least:
        raise BlrinferError(f"{name} must be a whole number from {least} up, and {value!r} was given")
    return int(value)


class GemmWorkspace:
    """The values of `workspace_bytes` that matter for one product. `gemm_workspace` makes it."""

    def __init__(self, problem: Problem, overlap: bool) -> None:
        self._problem, self._arenas = problem, 1 + overlap
        self._empty = not problem.c.heights or not problem.c.widths
        # The kernels' table stays on a GPU, and a grouped call makes a second tensor of part of it.
        table = most_bytes(problem.a, problem.b)
        self._fixed = 2 * _allocated(table) - table + 512 if problem.device.type == "cuda" else 0

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self._problem.a, self._problem.b)

    def _bytes(self, elements: int) -> int:
        size = self._arenas * round_up(elements, PADDING) * self._problem.dtype.itemsize
        return self._fixed + (_allocated(size) if self._fixed else size)

    @cached_property
    def least(self) -> int:
        """The smallest budget that is accepted: enough for any one tile of C."""
        return 0 if self._empty else self._bytes(self._scheduler.least())

    @cached_property
    def most(self) -> int:
        """Enough for all of C in one run. More is never used."""
        return 0 if self._empty else self._bytes(self._scheduler.most())

    def for_runs(self, runs: int) -> int:
        """A budget, as small as a bisection finds, with which C takes at most that many runs."""
        runs = positive(runs, "runs", 1)
        return 0 if self._empty else self._bytes(self._scheduler.for_runs(runs))

    def _schedule(self, budget: Any) -> tuple[list[Rectangle], int]:
        """The rectangles within a budget, and the elements of an arena for them."""
        budget = max(self.least, _DEFAULT_BYTES) if budget is None else positive(budget, "workspace_bytes", 0)
        if budget < self.least:
            raise BlrinferError(f"workspace_bytes is {budget}, and this product needs at least {self.least}")
        if self._empty:
            return [], 0
        elements = bisect_right(range(self._scheduler.most() + 1), budget, key=self._bytes) - 1
        rectangles = self._scheduler.rectangles(elements)
        return rectangles, round_up(max(self._scheduler.cost(r).elements for r in rectangles), PADDING)
