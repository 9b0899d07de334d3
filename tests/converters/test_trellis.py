"""Trellis coding of one layer, under statistics with outliers and a steep spectrum."""

from itertools import pairwise

import pytest
import torch

from blrinfer.converters.allocation.solver import DENSE
from blrinfer.converters.config import TRELLIS, Method
from blrinfer.converters.methods.ldlq import distortion
from blrinfer.converters.methods.rates import encoding
from blrinfer.converters.methods.tlr import TLRFit
from blrinfer.converters.methods.trellis import LayerEncoder, draft, input_scales, rotate_hessian
from blrinfer.converters.methods.whitening import damped
from blrinfer.converters.training.scales import in_float32
from blrinfer.formats.grid import Grid, rotation_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def problem(height, width, grid="1x1", device="cpu"):
    generator = torch.Generator().manual_seed(0)

    def moment(size):
        rows = torch.randn(size, size, generator=generator) * 0.96 ** torch.arange(size)[:, None]
        rows[:, 5] *= 10
        return damped(rows.T @ rows, 0.01)

    weight = torch.randn(height, width, generator=generator) * (0.2 + torch.rand(height, 1, generator=generator))
    parts = (own.to(device) for own in (weight, moment(height), moment(width)))
    return TLRFit(*parts, Grid.parse(grid).over(height, width, rotated=True))


def encode(fit, ranks, bits, dtype=torch.bfloat16):
    """Return the weight and its loss."""
    fit.sweep(ranks)
    scales = input_scales([fit.weight], fit.hessian, rotation := rotation_for(*fit.tiling.widths), dtype)
    rotate_hessian(hessian := fit.hessian.clone(), scales, rotation)
    encoder = LayerEncoder(fit.weight, fit.weight, fit.fisher, hessian, scales, rotation, Method())
    error = in_float32(weight := encoder.encode(fit.tiling, draft(fit), bits)) - fit.target
    return weight, ((fit.fisher @ error) * (error @ fit.hessian)).sum().item()


@pytest.mark.parametrize("device", DEVICES)
def test_feedback_helps_at_every_rate_and_each_bit_divides_the_loss(device):
    fit = problem(96, 128, device=device)
    without = (fit.fisher.diagonal() @ fit.target.square().mean(1) * fit.hessian.trace()).item()
    losses = [encode(fit, [DENSE], [bits])[1] for bits in range(1, 7)]
    assert all(loss < 0.3 * distortion(bits) * without for bits, loss in enumerate(losses[:4], 1))
    assert all(coarse > 2.2 * fine for coarse, fine in pairwise(losses))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "grid", "ranks", "bits"),
    [
        ((128, 128), "2x2", [DENSE, 16, 0, DENSE], [4, 3, 0, 2]),
        ((184, 72), "3x1", [DENSE, 16, DENSE], [3, 4, 2]),
        ((70, 187), "1x3", [16, 0, DENSE], [2, 0, 3]),
        ((128, 64), "2x1", [0, 16], [0, 3]),
        ((64, 64), "1x1", [0], [0]),
    ],
)
def test_bytes_and_loss_are_as_the_solver_was_told(shape, grid, ranks, bits, device):
    fit = problem(*shape, grid, device)
    told = encoding(fit, fit.spectra(), TRELLIS, 2)
    wanted = zip(told.tiles, ranks, bits, strict=True)
    picks = [(tile, list(zip(tile.ranks, tile.bits, strict=True)).index((rank, rate))) for tile, rank, rate in wanted]
    weight, loss = encode(fit, ranks, bits)
    assert sum(own.nbytes for own in weight.tensors.values()) == told.overhead + sum(t.nbytes[n] for t, n in picks)
    assert weight.layout.values <= sum(tile.values[n] for tile, n in picks)
    assert 0.9 * fit.loss() < loss < 1.5 * sum(tile.losses[n] for tile, n in picks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_and_columns_of_zeros_do_no_harm(dtype):
    plain, fit = encode(problem(64, 128), [DENSE], [3], dtype)[1], problem(64, 128)
    for matrix in (fit.target, fit.weight):
        matrix[16:35], matrix[:, 64:] = 0, 0
    assert encode(fit, [DENSE], [3], dtype)[1] < 1.5 * plain
    fit.target.zero_(), fit.weight.zero_()
    assert encode(fit, [16], [3], dtype)[1] < 1e-12


def test_a_huge_weight_on_a_huge_input_is_not_clipped():
    fit = problem(64, 1024)
    fit.target[3, 7] = 60
    fit.hessian[7, 7] *= 1e4
    fit = TLRFit(fit.target, fit.fisher, fit.hessian, fit.tiling)
    assert abs(in_float32(encode(fit, [DENSE], [4])[0])[3, 7] / 60 - 1) < 0.02


def gaussian_problem(height, width, device):
    """Return a weight and a Fisher matrix and Hessian that are the identity."""
    weight = torch.randn(height, width, generator=torch.Generator().manual_seed(0))
    return (own.to(device) for own in (weight, torch.eye(height), torch.eye(width)))


def coded_error(weight, fisher, hessian, bits):
    fit = TLRFit(weight, fisher, hessian, Grid().over(*weight.shape, rotated=True))
    return in_float32(encode(fit, [DENSE], [bits])[0]) - weight


@pytest.mark.parametrize("device", DEVICES)
def test_a_token_with_massive_activations_does_not_coarsen_the_code_for_the_others(device):
    weight, fisher, hessian = gaussian_problem(32, 1024, device)
    plain, token = coded_error(weight, fisher, hessian, 3).square().sum(), weight[0].flip(0)
    token[[7, 300, 700]] = token.new_tensor([2000, 300, 300])
    assert coded_error(weight, fisher, hessian + torch.outer(token, token), 3).square().sum() < 1.5 * plain


@pytest.mark.parametrize("device", DEVICES)
def test_rows_that_take_most_from_one_head_are_not_clipped(device):
    weight, fisher, hessian = gaussian_problem(64, 2048, device)
    weight[3, 64:128] *= 12
    weight[40, 512:576] *= 12
    fisher[3, 3] = fisher[40, 40] = 30
    errors = coded_error(weight, fisher, hessian, 5)[[3, 40]]
    assert errors.square().sum() < 20 * distortion(5) * weight[[3, 40]].square().sum()
