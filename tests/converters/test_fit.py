"""The parts of the fit, each against what linear algebra says it must give."""

from itertools import product

import pytest
import torch

from blrinfer.converters.allocate import allocate, options
from blrinfer.converters.blocks import Runner
from blrinfer.converters.drift import corrected
from blrinfer.converters.neurons import sort_neurons
from blrinfer.converters.statistics import backward_pass, loss_gradient, trace
from blrinfer.converters.storing import packed
from blrinfer.converters.tiles import LayerFit, fit_together
from blrinfer.converters.trainable import TrainableTiles
from blrinfer.formats.grid import Grid
from blrinfer.models.streaming import StreamedModel
from tests import tiny


def moment(size):
    samples = torch.randn(4 * size, size) @ (torch.eye(size) + torch.randn(size, size) / size**0.5)
    return samples.T @ samples / len(samples) + 0.01 * torch.eye(size)


def layer_fit(height, width, grid, pivoted=False):
    return LayerFit(torch.randn(height, width), moment(height), moment(width), grid.over(height, width), pivoted)


def test_one_tile_reaches_the_least_two_sided_loss():
    fit = layer_fit(48, 80, Grid())
    fit.sweep([16])
    left, right = (torch.linalg.cholesky(m.double()) for m in (fit.gradients, fit.inputs))
    least = torch.linalg.svdvals(left.T @ fit.target.double() @ right)[16:].square().sum()
    assert fit.loss() == pytest.approx(least.item(), rel=1e-4)


def test_sweeps_lower_the_loss():
    fit, losses = layer_fit(64, 96, Grid(2, 2)), []
    for _ in range(4):
        fit.sweep([8, 16, 0, 8])
        losses.append(fit.loss())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]


def test_allocation_is_near_the_best_within_its_budget():
    tiles = [options(scale * 0.9 ** torch.arange(64.0).double(), 64, 64, 8, False) for scale in (1, 10, 1000)]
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
    fitted, matrix = fit.loss(), packed(fit, dtype)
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
    matrix = packed(fit, torch.float32)
    assert matrix.layout.ranks == ((8, 16), (0, 48))
    torch.testing.assert_close(matrix.to_dense(), changed, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("position_matters", [False, True])
def test_neurons_are_sorted_only_where_that_changes_nothing(position_matters):
    model = tiny.model()
    if position_matters:
        model.model.layers[0].mlp.act_fn = torch.nn.LayerNorm(184)
        model.model.layers[0].mlp.act_fn.weight.detach().normal_()
    runner = Runner(StreamedModel.of(model), torch.device("cpu"), 16)
    block, hidden = runner.block(0), runner.embed(torch.randint(96, (4, 16)))
    wiring = trace(runner, 0, block, hidden)
    before = runner.run(0, block, hidden)
    statistics, _ = backward_pass(runner, 0, block, wiring, hidden, torch.randn_like(hidden), True)
    done = sort_neurons(runner, 0, block, wiring, statistics, hidden)
    assert [reordering.consumer for reordering in done] == ([] if position_matters else ["mlp.down_proj"])
    torch.testing.assert_close(runner.run(0, block, hidden), before)


def test_the_gradient_at_the_last_block_is_autograds():
    runner, tokens = Runner(StreamedModel.of(tiny.model()), torch.device("cpu"), 16), torch.randint(96, (3, 16))
    hidden = torch.randn(3, 16, 64, requires_grad=True)
    logits = runner.logits(tokens, hidden)[:, :-1].flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum").backward()
    torch.testing.assert_close(loss_gradient(runner, tokens, hidden), hidden.grad)
