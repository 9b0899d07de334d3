"""Layers whose first stage writes the intermediate in fp8, under a scale that is chosen before it runs."""

import pytest
import torch

from blrinfer.kernels.backends import card_of
from blrinfer.kernels.dispatch import KERNELS
from blrinfer.kernels.plan import JOB_WIDTHS
from blrinfer.kernels.tuning import HopperConfig
from tests.kernels.cases import ALIGNED, CodeCase, relative_error
from tests.kernels.test_quantized import FP8_TOLERANCE

pytestmark = pytest.mark.gpu


@pytest.fixture
def case():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    return CodeCase(ALIGNED["aligned-grid"], "fp8", torch.bfloat16, "cuda")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("width", JOB_WIDTHS)
def test_every_list_of_jobs(width, overlap, case):
    route = case.route_with([HopperConfig(width, overlap)] * 2, True, card_of(case.table.device).processors)
    assert route.kernels == (KERNELS["fp8-once"],)
    for x in map(case.input, (129, 5003)):
        case.check(x, case.run_layer(x, route.run), FP8_TOLERANCE)


def test_float16_after_bfloat16(case):
    for each in (case, CodeCase(case.layout, "fp8", torch.float16, "cuda")):
        each.check(x := each.input(300), each(x), FP8_TOLERANCE)


def test_each_token_keeps_its_precision_at_any_size(case):
    case.bias.zero_()
    x = case.input(256) * torch.logspace(-6, 6, 256, device="cuda").to(case.dtype)[:, None]
    x[1::2, 5] *= 1000
    x[0] = 0
    # The token with the largest sum that the first component can have.
    (_, inner), width = case.weight.factors(), case.layout.widths[0]
    x[2] = 0
    x[2, :width] = inner[:width].sign()
    y, expected = case(x), case.exact(x)
    assert not y[0].any() and max(map(relative_error, y[1:], expected[1:])) < 0.07
