"""Rotated and trellis-coded layers, against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from blrinfer.formats.trellis import BITS, FLOAT_TOKENS, Trellis
from blrinfer.kernels import dispatch
from blrinfer.kernels.trellis.rounding import run_rounded
from blrinfer.kernels.trellis.tuning import LongConfig, StripConfig, UnpackedConfig, WarpgroupConfig
from blrinfer.models.linear import CompressedLinear
from tests.kernels.cases import ROTATED, Case, CodeCase, relative_error, rotated
from tests.kernels.test_gpu import needs_hopper
from tests.kernels.test_quantized import check_on_a_gpu
from workbench.graphs import captured

LAYOUTS = ROTATED | {
    "wide": rotated([512, 200], [5504, 5504], [[None, 128], [192, None]], 128, 64),
    "tall": rotated([11008], [576], [[256]], 64, 64),
}
INT8 = Trellis(activations="int8")
INT8_ERRORS = 3e-3, 1.6e-2  # rounding a Gaussian source costs 0.5% to 0.9%, and a low-rank tile's is rounded twice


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


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "empty"])
def test_int8_activations_are_rounded_in_long_calls_alone(name):
    case = Case(LAYOUTS[name], torch.float32, bias=False, codec=INT8)
    x = case.input(FLOAT_TOKENS + 1) * torch.logspace(-3, 3, FLOAT_TOKENS + 1)[:, None]  # each token has its own step
    errors = (case(x) - (exact := case.exact(x))).norm(dim=1) / exact.norm(dim=1)
    assert INT8_ERRORS[0] < errors.mean() < INT8_ERRORS[1] and errors.max() < 2 * INT8_ERRORS[1]
    case.check(x[1:], case(x[1:]))
    assert "int8 activations" in case.route(len(x)).names[0] and not case(0 * x).any()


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


def check_product(case, tokens, route):
    """With int8 activations, the kernels are held to the definition of their rounding too."""
    x = case.input(tokens)
    y = case.run_layer(x, route.run, ())
    if "int8" in route.names[0]:
        case.check(x, y, INT8_ERRORS[1])
        assert relative_error(y, case.run_layer(x, partial(run_rounded, case.plan), ()).double()) < 4e-3
    else:
        case.check(x, y)
    return x, y


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "triton-portable"])
@pytest.mark.parametrize(
    ("name", "dtype", "codec"),
    [
        ("odd", torch.float16, INT8),
        ("padded", torch.float16, Trellis(16)),
        *((name, torch.bfloat16, INT8) for name in ("aligned", "wide", "tall")),
    ],
    ids=str,
)
def test_products_as_chosen(name, dtype, codec, backend, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", backend)
    case = Case(LAYOUTS[name], dtype, "cuda", dtype == torch.float16, codec)
    for tokens in (1, 13, 29, 50, 77, 301, 1025):
        assert case.route(tokens).kernels[0].rotates
        check_product(case, tokens, case.route(tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [29, 777])
@pytest.mark.parametrize(
    "config",
    [StripConfig(32, 32, 8, 8), UnpackedConfig(128, 128, 128, 8, 3), WarpgroupConfig(128), LongConfig()],
    ids=str,
)
def test_every_rate_in_parts_and_in_a_graph(config, tokens):
    """Seven programs take many jobs each, and a kernel may start before the last has ended."""
    if hopper := isinstance(config, WarpgroupConfig | LongConfig):
        needs_hopper()
    for bits, parts in zip(BITS, (1, 2, 4) * 2, strict=True):
        table = [[bits, bits], [7 - bits, bits]]
        case, results = Case(LAYOUTS["wide"], torch.bfloat16, "cuda", False, replace(INT8, bits=table)), []
        own = config if isinstance(config, LongConfig) else config._replace(parts=parts)
        route = case.route_with([own] * 2, hopper, 7, tokens)
        x, y = check_product(case, tokens, route)
        captured([lambda c=case, x=x, run=route.run, own=results: own.append(c.run_layer(x, run, ()))] * 4)()
        assert all(torch.equal(result, y) for result in results)
