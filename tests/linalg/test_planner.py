"""Schedules and steps, which depend on ranks alone."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import blrinfer
from blrinfer.kernels.gemm.batched import batches
from blrinfer.kernels.gemm.operands import Compressed, Dense
from blrinfer.kernels.gemm.schedule import Rectangle, Scheduler
from blrinfer.kernels.gemm.steps import Field, most_bytes, steps_of
from blrinfer.linalg.checks import describe
from tests.kernels.cases import layout
from tests.linalg.cases import products, random_tlr

# A's tile rows have ranks that add up to 96 and 80, and B's tile columns to 96, 96 and 112.
A = Compressed(layout([256] * 2, [256] * 3, [[16, 48, 32], [48, 16, 16]]))
B = Compressed(layout([256] * 3, [256] * 3, [[16, 48, 32], [32, 16, 16], [48, 32, 64]]))
C = Dense(A.heights, B.widths, 768, False)
RIGHT, LEFT = (Rectangle(range(2), range(3), left) for left in (False, True))


def shapes(gemms):
    return [tuple(row) for row in gemms[:, : Field.LEFT].tolist()]


def test_worked_example_chooses_the_right_order():
    scheduler = Scheduler(A, B)
    right, left = scheduler.cost(RIGHT), scheduler.cost(LEFT)
    assert (right.last, left.last) == (256**2 * 528, 256**2 * 608) and right.second == left.second
    assert (right.terminal, left.terminal) == ((176, 768), (512, 304))
    assert scheduler.rectangles(10**9) == [RIGHT]
    assert Scheduler(B.T, A.T).rectangles(10**9) == [Rectangle(range(3), range(2), True)]


def test_worked_example_has_three_stages():
    (first, second), (last,) = steps_of(A, B, C, RIGHT)
    assert shapes(first.gemms) == [(64, 96, 256), (64, 64, 256), (48, 144, 256)]
    assert len(second.gemms) == 18 and len(second.fused) == 9
    assert shapes(last.gemms) == [(256, 768, 96), (256, 768, 80)]


def test_each_rectangle_has_an_order_of_its_own():
    a = Compressed(layout([64] * 2, [64], [[8], [56]]))
    scheduler = Scheduler(a, Compressed(layout([64], [64], [[32]])))
    assert [rectangle.left for rectangle in scheduler.rectangles(scheduler.least())] == [False, True]


def test_equal_ranks_make_the_first_and_last_stage_one_strided_batch():
    a = Compressed(layout([64] * 4, [64] * 4, [[8] * 4] * 4))
    (first, second), (last,) = steps_of(a, a, Dense(a.heights, a.widths, 256, False), Rectangle(range(4), range(4), 0))
    assert [len(batches(step.gemms)) for step in (first, second, last)] == [1, 16, 1]


@settings(max_examples=150)
@given(products())
def test_rectangles_cover_c_once_within_the_budget_and_the_bound_on_tables(case):
    a, b, c, *_ = describe(*case.operands(torch.float64, "cpu"), None, *case.transposes)[0]
    scheduler = Scheduler(a, b)
    budget = scheduler.least() + int(case.budget * (scheduler.most() - scheduler.least()))
    rectangles = scheduler.rectangles(budget)
    covered = Counter(tile for rows, columns, _ in rectangles for tile in product(rows, columns))
    assert covered == Counter(np.ndindex(len(c.heights), len(c.widths)))
    assert all(scheduler.cost(rectangle).elements <= budget for rectangle in rectangles)
    steps = [step for rectangle in rectangles for half in steps_of(a, b, c, rectangle) for step in half]
    assert sum(step.gemms.nbytes for step in steps) <= most_bytes(a, b)


@pytest.mark.parametrize("runs", [1, 2, 3, 7, 30, 1000])
def test_workspace_queries(runs):
    a, b = random_tlr([32] * 6, [32] * 4, np.arange(24).reshape(6, 4)), random_tlr([32] * 4, [32] * 5, 11)
    memory = blrinfer.gemm_workspace(a, b)
    budget = memory.for_runs(runs)
    assert memory.least <= budget <= memory.most and blrinfer.analyze_gemm(a, b, workspace_bytes=budget).runs <= runs
    if budget > memory.least:
        assert blrinfer.analyze_gemm(a, b, workspace_bytes=budget - 1).runs > runs
    else:
        with pytest.raises(blrinfer.BlrinferError, match=f"needs at least {memory.least}"):
            blrinfer.gemm(a, b, workspace_bytes=budget - 1)
