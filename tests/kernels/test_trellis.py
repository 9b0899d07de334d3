"""Rotated and trellis-coded layers, against float64."""

import pytest
import torch

from blrinfer.formats.trellis import BITS, Trellis
from blrinfer.kernels import dispatch
from blrinfer.models.linear import CompressedLinear
from tests.kernels.cases import ROTATED, Case, CodeCase, rotated
from tests.kernels.test_quantized import check_on_a_gpu

LAYOUTS = ROTATED | {
    "wide": rotated([512, 200], [5504, 5504], [[None, 128], [192, None]], 128, 64),
    "tall": rotated([11008], [576], [[256]], 64, 64),
}


def trellis_case(layout, bits, state_bits, dtype, device):
    table = [[rank and bits for rank in row] for row in layout.ranks]
    return Case(layout, dtype, device, codec=Trellis(state_bits, table))


def check_unpacking(case):
    """The kernel gives the very values that torch does."""
    for number in case.plan.unpacking:
        decode, stored = dispatch._decoder(case.request(1, False), number), case.weight.stored[number]
        assert type(decode).__name__ == "TrellisUnpacker"
        expected = case.plan.codecs[number].decode(stored, case.plan.factor_shapes[number])
        assert torch.equal(decode(stored, case.table), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_in_plain_torch(name, dtype):
    case = CodeCase(LAYOUTS[name], "trellis", dtype)
    with torch.no_grad():
        case.check(x := case.input(2, 3), case(x))


@pytest.mark.parametrize("frozen", ["input_scales", "outer_scales", ""])
def test_a_layer_compiles_whole_with_some_parameters_frozen(frozen):
    layer = CompressedLinear(CodeCase(ROTATED["padded"], "trellis", torch.float64).weight, None)
    (getattr(layer, frozen) if frozen else layer).requires_grad_(False)
    x = torch.randn(3, layer.in_features, dtype=torch.float64, requires_grad=True)
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    results = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), x @ layer.compressed_weight.to_dense().T
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in results))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("name", ["odd", "padded", "wide"])
def test_unpacking_on_a_gpu(name, bits):
    check_unpacking(trellis_case(LAYOUTS[name], bits, 10 + bits, torch.bfloat16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "storage", "dtype"),
    [
        *((name, "trellis", torch.bfloat16) for name in LAYOUTS),
        *(("padded", "trellis", dtype) for dtype in (torch.float16, torch.float32)),
        *(("aligned", storage, torch.bfloat16) for storage in ("float", "int8")),
    ],
    ids=str,
)
def test_on_a_gpu(name, storage, dtype):
    check_on_a_gpu(CodeCase(LAYOUTS[name], storage, dtype, "cuda"), (1, 13, 301))
