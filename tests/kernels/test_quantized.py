"""Layers in 8 and 4 bits, against float64."""

import pytest
import torch

from blrinfer.errors import BlrinferError
from blrinfer.formats.grid import Grid
from blrinfer.kernels import ops
from tests.kernels.cases import ALIGNED, SMALL, STORAGES, CodeCase, relative_error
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
    ((_, outer_scales), (_, inner_scales)), x = case.weight.stored, case.input(5)
    leaves = [tensor.requires_grad_() for tensor in (x, outer_scales, inner_scales, case.bias)]
    results = case(x), x @ case.weight.to_dense().T + case.bias
    for ours, expected in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in results), strict=True):
        assert relative_error(ours, expected) < 1e-12


def test_codes_of_another_size_are_refused(storage):
    case = CodeCase(SMALL["grid"], storage, torch.float32)
    with pytest.raises(BlrinferError, match="bytes of codes"):
        ops.linear(case.input(1), [case.tensors[0][1:], *case.tensors[1:]], None, case.table, case.key)


def check_on_a_gpu(case, counts):
    """Check each token count, in a CUDA graph too, and return the kernels that ran."""
    kernels = set()
    for tokens in counts:
        x, results = case.input(tokens), []
        route = case.route(tokens)
        tolerance = FP8_TOLERANCE if route.rounds_source else None
        case.check(x, case.run_layer(x, route.run, route.intermediates), tolerance)
        replay = captured([lambda x=x, results=results: results.append(case(x))] * 3)
        x.normal_()
        replay()
        case.check(x, results[-1], tolerance)
        kernels |= set(route.kernels)
    return kernels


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
    kernels = check_on_a_gpu(case, (1, 16, 4099))
    fp8_cores = backend == "auto" and storage == "fp8" and torch.cuda.get_device_capability()[0] == 9
    assert any(kernel.rounds_source for kernel in kernels) == fp8_cores
    assert any(type(case.plan.codec) in kernel.codecs for kernel in kernels) == (backend in ("auto", "triton-portable"))
