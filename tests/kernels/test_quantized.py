"""Layers in 8 and 4 bits, against float64."""

import pytest
import torch

from blrinfer.errors import BlrinferError
from blrinfer.formats.grid import Grid
from blrinfer.formats.quantized import STORAGES, Codes, QuantizedTLR
from blrinfer.kernels.quantized.linear import quantized_linear
from tests.kernels.cases import ALIGNED, SMALL, CodeCase, relative_error
from workbench.graphs import captured
from workbench.synthetic import varied_layout

LAYOUTS = SMALL | ALIGNED
FP8_TOLERANCE = 0.045  # each stage's source is rounded by 2.7%

pytestmark = pytest.mark.parametrize("storage", STORAGES)


@pytest.mark.parametrize("name", LAYOUTS)
def test_in_plain_torch(name, storage):
    case = CodeCase(LAYOUTS[name], storage, torch.float32)
    x = case.input(2, 3)
    case.check(x, case(x))


@pytest.mark.parametrize("name", ["outer-pivots", "ragged", "interleaved"])
def test_gradients_are_those_of_the_unpacked_matrix(name, storage):
    case = CodeCase(SMALL[name], storage, torch.float64)
    (inner, outer), x = case.factors, case.input(5)
    leaves = [tensor.requires_grad_() for tensor in (x, outer.scales, inner.scales, case.bias)]
    matrix = QuantizedTLR(case.layout, outer.codes, inner.codes, outer.scales, inner.scales, STORAGES[storage])
    results = case(x), x @ matrix.decoded().to_dense().T + case.bias
    for ours, expected in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in results), strict=True):
        assert relative_error(ours, expected) < 1e-12


def test_codes_of_another_size_are_refused(storage):
    case = CodeCase(SMALL["grid"], storage, torch.float32)
    inner, outer = case.factors
    with pytest.raises(BlrinferError, match="bytes of codes"):
        quantized_linear(case.input(1), Codes(outer.codes[1:], outer.scales), inner, None, case.table, case.key)


def check_on_a_gpu(case, counts):
    """Gives the names of the kernels that ran."""
    names = set()
    for tokens in counts:
        x, results = case.input(tokens), []
        route = case.plan.route(tokens, x.device, x.dtype, case.bias is not None)
        tolerance = FP8_TOLERANCE if "tensor cores" in route.names[0] else None
        case.check(x, case.run_layer(x, route.run), tolerance)
        replay = captured([lambda x=x, results=results: results.append(case(x))] * 3)
        x.normal_()
        replay()
        case.check(x, results[-1], tolerance)
        names |= set(route.names)
    return names


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "bias"),
    [
        *((name, torch.float16, True) for name in ("ragged", "outer-pivots", "interleaved", "all-empty")),
        *((name, torch.bfloat16, True) for name in ALIGNED),
    ],
    ids=str,
)
def test_on_a_gpu(name, dtype, bias, storage):
    check_on_a_gpu(CodeCase(LAYOUTS[name], storage, dtype, "cuda", bias), (1, 2, 13, 50, 301))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton-portable", "cublas", "torch"])
def test_large_layer_on_a_gpu(backend, storage, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", backend)
    case = CodeCase(varied_layout(8192, 2048, Grid(4, strips=True), 0.5), storage, torch.bfloat16, "cuda", False)
    names = check_on_a_gpu(case, (1, 16, 4099))
    fp8_cores = backend == "auto" and storage == "fp8" and torch.cuda.get_device_capability()[0] == 9
    assert any("tensor cores" in name for name in names) == fp8_cores
    assert any("unpacking" not in name for name in names) == (backend in ("auto", "triton-portable"))
