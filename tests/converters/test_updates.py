"""The coordinates of a frozen recovery's low-rank updates."""

import pytest
import torch

from blrinfer.converters.training.updates import ROUNDS, LowRankUpdates
from blrinfer.distributed import SINGLE_PROCESS

SHAPES = [(70, 300), (5, 9), (200, 64)]
RANK = 48


def correlated(size):
    """Return the root of a moment whose scales differ, with three quarters of its correlation in three directions."""
    return torch.cat([torch.randn(size, 3), torch.eye(size)], 1) * torch.logspace(-1, 0, size)[:, None]


def measured(roots, samples=40):
    """Return updates that have seen gradients with these roots of their rows' and their columns' moments."""
    updates = LowRankUpdates([(len(rows), len(columns)) for rows, columns in roots], RANK)
    for turn in range(ROUNDS):
        for number, (rows, columns) in list(enumerate(roots)) * samples:
            updates.note(number, rows @ torch.randn(rows.shape[1], columns.shape[1]) @ columns.T)
        updates.end_round(SINGLE_PROCESS, None if turn else torch.Generator().manual_seed(0))
    updates.set_units((ROUNDS * samples) ** 0.5, [torch.tensor(1e6)] * len(roots))
    return updates


def after_a_random_step(updates):
    for left in updates._split(updates.sides)[::2]:
        left.normal_()
    updates.refresh(torch.float32)
    return updates


@torch.no_grad()
def test_they_start_at_zero_and_each_step_costs_about_its_unit():
    roots = [tuple(map(correlated, shape)) for shape in SHAPES]
    (updates := measured(roots)).refresh(torch.float32)
    assert not any(updates.product(number).any() for number in range(len(roots)))
    after_a_random_step(updates)
    for number, (rows, columns) in enumerate(roots):
        cost = (rows.T @ updates.product(number) @ columns).square().sum() / (RANK * len(rows))
        assert 0.2 < cost < 2


@torch.no_grad()
def test_no_direction_takes_most_of_a_step():
    """Scaled by the diagonal alone, three directions would have three quarters of the cost."""
    rows, columns = torch.eye(200), correlated(300)
    update = after_a_random_step(measured([(rows, columns)])).product(0)
    costs = torch.linalg.svdvals(update @ columns).square()
    assert costs[:3].sum() < 0.3 * costs.sum() and costs[RANK] < 1e-8 * costs[0]


@torch.no_grad()
@pytest.mark.parametrize("factor", [0, torch.inf])
def test_a_matrix_without_a_usable_gradient_stays_and_harms_no_other(factor):
    roots = [tuple(map(correlated, shape)) for shape in SHAPES]
    roots[0][0][7] = 0
    roots[1][0].mul_(factor)
    first, second, third = map(after_a_random_step(measured(roots, 2)).product, range(3))
    assert not second.any() and not first[7].any() and first[8].all()
    assert first.isfinite().all() and third.isfinite().all()
