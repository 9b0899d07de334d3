"""The parts of the fit, each against what linear algebra says it must give."""

from itertools import product

import pytest
import torch

import blrinfer
from blrinfer.converters.allocation.solver import allocate
from blrinfer.converters.calibration.drift import corrected
from blrinfer.converters.config import Config
from blrinfer.converters.methods import whitening
from blrinfer.converters.methods.packing import pack_fit
from blrinfer.converters.methods.tlr import TLRFit, fit_together, rate_distortion
from blrinfer.converters.tasks import LanguageModeling
from blrinfer.converters.training.parameters import TrainableTiles
from blrinfer.formats.grid import Grid
from tests import tiny


def moment(size):
    samples = torch.randn(4 * size, size) @ (torch.eye(size) + torch.randn(size, size) / size**0.5)
    return samples.T @ samples / len(samples) + 0.01 * torch.eye(size)


def layer_fit(height, width, grid, pivoted=False):
    return TLRFit(torch.randn(height, width), moment(height), moment(width), grid.over(height, width), pivoted)


def test_one_tile_reaches_the_least_two_sided_loss():
    fit = layer_fit(48, 80, Grid())
    fit.sweep([16])
    left, right = (torch.linalg.cholesky(m.double()) for m in (fit.fisher, fit.hessian))
    least = torch.linalg.svdvals(left.T @ fit.target.double() @ right)[16:].square().sum()
    assert fit.loss() == pytest.approx(least.item(), rel=1e-4)


def test_sweeps_lower_the_loss():
    fit, losses = layer_fit(64, 96, Grid(2, 2)), []
    for _ in range(4):
        fit.sweep([8, 16, 0, 8])
        losses.append(fit.loss())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]


def test_allocation_is_near_the_best_within_its_budget():
    squares, sizes = 0.9 ** torch.arange(64.0).double(), {rank: 128 * rank for rank in range(0, 32, 8)}
    tiles = [rate_distortion(scale * squares, sizes, 64 * 64, (0, 0)) for scale in (1, 10, 1000)]
    choices = [list(zip(tile.values.tolist(), tile.losses.tolist(), strict=True)) for tile in tiles]
    best = min(sum(c[1] for c in chosen) for chosen in product(*choices) if sum(c[0] for c in chosen) <= 7200)
    found = allocate(tiles, 7200)
    loss = sum(tile.losses[tile.ranks.index(rank)] for tile, rank in zip(tiles, found.ranks, strict=True))
    assert sum(found.values) <= 7200 and loss <= 1.05 * best


@pytest.mark.parametrize("dead_pivots", [False, True])
@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 1.01), (torch.float16, 1.01)], ids=str)
@pytest.mark.parametrize("shape", [(384, 128), (128, 384)], ids=str)
def test_storing_pivoted_strips_adds_little_loss(shape, dtype, most, dead_pivots):
    fit = layer_fit(*shape, Grid(3, strips=True), pivoted=True)
    if dead_pivots:
        fit.target[:4] = fit.target[:, :4] = 0
    budget = 0.6 * fit.target.numel()
    fit_together([fit], [48] * 3, budget, sweeps=3)
    fitted, matrix = fit.loss(), pack_fit(fit, dtype)
    fit.weight = matrix.to_dense()
    assert matrix.layout.values <= budget and any(tile.kind == "pivoted" for tile in matrix.layout.tiles)
    assert fit.loss() < (1.25 if dead_pivots else most) * fitted


def test_drift_correction_undoes_a_linear_drift():
    weight, clean = torch.randn(8, 16), torch.randn(4000, 16)
    drifted = clean @ (torch.eye(16) + 0.05 * torch.randn(16, 16))
    error = (clean - drifted) @ weight.T
    better = corrected(weight, drifted.T @ drifted / 4000, error.T @ drifted / 4000, damping=1e-4)
    assert (drifted @ better.T - clean @ weight.T).norm() < 0.01 * error.norm()


def test_a_trained_change_keeps_the_ranks_and_is_written_back():
    fit = layer_fit(64, 96, Grid(2, 2))
    fit.sweep([8, 16, 0, -1])
    tiles = TrainableTiles({"layer": fit}, torch.device("cpu"))
    torch.testing.assert_close(tiles()["layer"], fit.weight)
    for change in tiles.parameters():
        change.detach().normal_()
    changed = tiles()["layer"].detach()
    tiles.write_back()
    matrix = pack_fit(fit, torch.float32)
    assert matrix.layout.ranks == ((8, 16), (0, 48))
    torch.testing.assert_close(matrix.to_dense(), changed, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("position_matters", [False, True])
def test_neurons_are_sorted_only_where_that_changes_nothing(position_matters):
    model = tiny.model()
    if position_matters:
        model.model.layers[0].mlp.act_fn = torch.nn.LayerNorm(184)
        model.model.layers[0].mlp.act_fn.weight.detach().normal_()
    compressed = blrinfer.compress(model, 0.99, structure="tlr", **tiny.QUICK)
    sorted_mlps = {"layers.1.mlp.down_proj", *["layers.0.mlp.down_proj"] * (not position_matters)}
    assert set(compressed.config.quantization_config.reordered) == sorted_mlps
    assert (tiny.logits(compressed) - tiny.logits(model)).norm() < 0.02 * tiny.logits(model).norm()


def test_the_gradient_of_the_next_token_loss_is_autograds():
    tokens, logits = torch.randint(96, (3, 16)), torch.randn(1, 16, 96, requires_grad=True)
    torch.nn.functional.cross_entropy(logits[0, :-1], tokens[2, 1:], reduction="sum").backward()
    (gradient,) = LanguageModeling(Config(), None).loss_gradient([logits.detach()], tokens, 2)
    torch.testing.assert_close(gradient, logits.grad)


@pytest.mark.parametrize("shift", [1e-5, -1e-3])  # the second is not definite, and takes a retry
def test_a_wide_moment_is_factored_in_panels_as_well_as_whole(shift, monkeypatch):
    torch.manual_seed(0)
    rows = torch.randn(150, 203) * torch.logspace(-2, 2, 203)
    (moment := rows.T @ rows).diagonal().mul_(1 + shift)
    whole = whitening.cholesky(moment)
    monkeypatch.setattr(whitening, "WIDE", 64)
    lower, scales = whitening.cholesky(moment), moment.diagonal().double().sqrt()
    assert lower.dtype == torch.float32 and torch.equal(lower, lower.tril())
    assert ((lower.double() @ lower.double().T - whole @ whole.T) / scales / scales[:, None]).abs().max() < 2e-7
    wanted = torch.cholesky_solve((right := rows[:5].T).double(), whole)
    assert (whole.T @ (whitening.solve(moment, right) - wanted)).norm() < 1e-3 * (whole.T @ wanted).norm()


@pytest.mark.parametrize("count", [0, 50, 300])
def test_a_submatrix_is_the_same_whole_and_in_panels(count, monkeypatch):
    monkeypatch.setattr(whitening, "WIDE", 64)
    matrix, rows, columns = torch.randn(300, 300), torch.randperm(300)[:count], torch.randperm(300)[:70]
    assert torch.equal(whitening.submatrix(matrix, rows, columns), matrix[rows[:, None], columns])
    assert torch.equal(whitening.submatrix(matrix, rows), matrix[rows[:, None], rows])
