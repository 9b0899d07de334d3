import pytest
import torch

from blrinfer.converters.methods.ldlq import distortion
from blrinfer.formats.trellis import BITS, levels
from blrinfer.kernels.viterbi.search import search

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gaussians(count, table):
    return torch.randn(count, 256, generator=torch.Generator().manual_seed(0)) * table.std()


@pytest.mark.parametrize("device", DEVICES)
def test_paths_close_on_themselves_at_every_rate_in_one_call(device):
    table, bits = levels(9).float(), torch.tensor([*BITS, 0, *BITS])
    states = search(gaussians(len(bits), table).to(device), bits.to(device), table.to(device)).cpu()
    kept = (1 << (9 - bits[:, None])) - 1
    assert torch.equal(states >> bits[:, None], states.roll(-1, 1) & kept)
    assert not states[bits == 0].any() and states[bits > 0].any(1).all()


@pytest.mark.parametrize(
    ("device", "bits"), [("cpu", 2), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in BITS)]
)
def test_the_error_is_the_one_that_the_solver_expects(device, bits):
    table = levels(14).float()
    values, rates = gaussians(4 if device == "cpu" else 200, table).to(device), torch.full((200,), bits, device=device)
    errors = []
    for gain in (0.87, 1.0, 1.1, 1.2):
        found = table.to(device)[search(values / gain, rates[: len(values)], table.to(device))] * gain
        errors.append(((found - values).square().mean() / values.square().mean()).item())
    assert 4.0**-bits < min(errors) == pytest.approx(distortion(bits), rel=0.15)


@pytest.mark.parametrize(("device", "bits"), [("cpu", 1), ("cpu", 4), pytest.param("cuda", 3, marks=pytest.mark.gpu)])
def test_a_sequence_of_the_code_is_found_again(device, bits):
    table, symbols = levels(8).float(), torch.randint(2**bits, (4, 256), generator=torch.Generator().manual_seed(1))
    values = table[sum(symbols.roll(-n, 1) << n * bits for n in range(8)) & 255]
    found = search(values.to(device), torch.full((4,), bits, device=device), table.to(device))
    assert torch.equal(table[found.cpu()], values)
