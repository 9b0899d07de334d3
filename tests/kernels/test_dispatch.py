"""Any structure in any codec runs, whole, sliced or joined, and the list of kernels says why it declines."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.codecs import CODECS, Int8
from blrinfer.formats.layout import DenseLayout
from blrinfer.formats.weight import STRUCTURES, join
from blrinfer.kernels import backends, dispatch
from blrinfer.kernels.backends import Card
from blrinfer.kernels.dispatch import KERNELS
from blrinfer.models.linear import CompressedLinear
from tests.formats.test_weight import LAYOUTS, PAIRS, ROUNDED, edges_of
from tests.kernels.cases import ALIGNED, BLASTS, MONARCH, SMALL, Case, CodeCase, layout, rotated
from tests.kernels.test_quantized import check_on_a_gpu
from workbench.synthetic import random_weight

EXAMPLES = {"dense": DenseLayout(24, 40), "tlr": SMALL["outer-pivots"], "blast": BLASTS["odd"]}


class Reversed(Int8):
    """A codec that no kernel knows, though its base class is one that they do."""

    name = "reversed"

    def pack(self, levels):
        return super().pack(levels).flip(0)

    def unpack(self, codes):
        return super().unpack(codes.flip(0))


@pytest.fixture(autouse=True)
def unknown_codec(monkeypatch):
    monkeypatch.setitem(CODECS, "reversed", Reversed(64))


ALL_CODECS = [*ROUNDED, "reversed"]


def leaves_of(case, x):
    return [tensor.requires_grad_() for tensor in (x, *case.tensors, case.bias) if tensor.is_floating_point()]


@pytest.mark.parametrize(("structure", "codec"), [*PAIRS, *((structure, "reversed") for structure in STRUCTURES)])
@settings(max_examples=12)
@given(data=st.data())
def test_slices_and_joins_run_and_have_gradients(structure, codec, data):
    whole = random_weight(data.draw(LAYOUTS[structure]), torch.float64, "cpu", CODECS[codec])
    weights = [whole]
    for dim in range(2):
        edges = edges_of(whole, dim)
        start = data.draw(st.integers(0, len(edges) - 2))
        weights.append(whole.slice(dim, edges[start], edges[data.draw(st.integers(start + 1, len(edges) - 1))]))
    weights += getattr(joined := join(weights[:2]), "members", [joined])
    for weight in weights:
        case = Case(weight, torch.float64)
        leaves = leaves_of(case, x := case.input(2, 3))
        results, grad = (case(x), case.exact(x)), torch.randn(2, 3, weight.shape[0], dtype=torch.float64)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad, materialize_grads=True) for y in results))


@pytest.mark.parametrize("codec", ["trellis", "int8", "int4"])
@pytest.mark.parametrize(("heights", "widths"), [((48, 16, 32), (64,)), ((32,), (64, 128)), ((32, 16), (64, 64))])
def test_the_gradients_of_coded_dense_tiles_take_one_stage(heights, widths, codec):
    layout = rotated(heights, widths, [[None] * len(widths)] * len(heights), 16)
    case = Case(random_weight(layout, torch.float64, "cpu", CODECS[codec]), torch.float64)
    assert len(case.plan.gradient_stages) == 1
    leaves = leaves_of(case, x := case.input(2, 3))
    results, grad = (case(x), case.exact(x)), torch.randn(2, 3, layout.shape[0], dtype=torch.float64)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad, materialize_grads=True) for y in results))


@pytest.mark.parametrize(("structure", "codec"), PAIRS)
@settings(max_examples=4)
@given(data=st.data())
def test_a_frozen_layer_saves_no_tensor_and_passes_the_gradient_on(structure, codec, data):
    case = Case(random_weight(data.draw(LAYOUTS[structure]), torch.float64, "cpu", CODECS[codec]), torch.float64)
    case.tensors, saved = [torch.nn.Parameter(own, False) for own in case.tensors], []
    leaves = (x := case.input(2, 3)).requires_grad_(), case.bias.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = case(x)
    assert not saved
    grad = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(own, leaves, grad) for own in (y, case.exact(x))))


@pytest.mark.parametrize("structure", EXAMPLES)
def test_operator_is_registered_correctly_for_codes(structure):
    case = CodeCase(EXAMPLES[structure], "int4", torch.float32)
    x = leaves_of(case, case.input(5))[0]
    results = torch.library.opcheck(torch.ops.blrinfer.linear, (x, case.tensors, case.bias, case.table, case.key))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("frozen", ["outer_scales", "inner_scales", ""])
def test_a_layer_compiles_whole_with_some_parameters_frozen(frozen):
    layer = CompressedLinear(random_weight(EXAMPLES["tlr"], torch.float32, "cpu", CODECS["int8"]), None)
    (getattr(layer, frozen) if frozen else layer).requires_grad_(False)
    x = torch.randn(3, layer.in_features, requires_grad=True)
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    results = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), x @ layer.compressed_weight.to_dense().T
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in results), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("codec", "group", "kernel", "reason"),
    [
        ("reversed", 64, "portable-on-codes", "does not read reversed"),
        ("int8", 32, "portable-on-codes", "groups of codes"),
        ("int4", 1, "step-on-codes", "groups of codes"),
        ("fp8", 128, "fp8", "one scale for each factor"),
    ],
)
def test_kernels_decline_codes_that_they_cannot_read(codec, group, kernel, reason, monkeypatch):
    monkeypatch.setattr(backends, "card_of", lambda _: Card(9, 132))
    case = Case(ALIGNED["aligned-grid"], torch.bfloat16, codec=type(CODECS[codec])(group))
    request = case.request(512 if codec == "fp8" else 1, True)
    assert reason in KERNELS[kernel].configure(request)
    assert not dispatch.choose(request)


@pytest.mark.parametrize(
    ("width", "tokens", "hopper", "on_cublas"),
    [
        (4096, 32, True, False),
        (4096, 1024, True, False),
        (4096, 1152, True, True),
        (4096, 32, False, True),
        (8192, 32, True, True),
        (8192, 1024, True, False),
    ],
)
def test_on_hopper_a_short_prompt_calls_cublas_only_to_split_a_long_depth(
    width, tokens, hopper, on_cublas, monkeypatch
):
    monkeypatch.setattr(backends, "card_of", lambda _: Card(9 if hopper else 8, 132))
    case = Case(layout([512], [width], [[256]], alignment=64), torch.bfloat16)
    (first, _), _ = dispatch.choose(case.request(tokens, hopper))
    assert (first is KERNELS["torch"]) == on_cublas


def test_each_stage_is_named():
    cases = (CodeCase(shape, "int8", torch.float32) for shape in EXAMPLES.values())
    names = [(f"{name} after unpacking int8",) * n for n, name in enumerate(("torch", "torch", "blast-torch"), 1)]
    assert [case.route(1).names for case in cases] == names


ON_A_GPU = {
    "dense": (DenseLayout(1024, 512), None),
    "dense-cut": (DenseLayout(1024, 512), (1, 3, 100)),
    "blast": (BlastLayout(4, 4, 64, 64, 32), None),
    "blast-cut": (BlastLayout(4, 4, 64, 64, 32), (0, 32, 160)),
    "tlr": (ALIGNED["aligned-grid"], None),
    "tlr-shard": (ALIGNED["aligned-outer-pivots"], (0, 128, 1024)),
    "tlr-cut": (ALIGNED["aligned-inner-pivots"], (1, 101, 1000)),
    "monarch-shard": (MONARCH, (0, 1024, 2048)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ALL_CODECS)
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(name, codec):
    shape, span = ON_A_GPU[name]
    weight = random_weight(shape, torch.bfloat16, "cuda", CODECS[codec])
    check_on_a_gpu(Case(weight.slice(*span) if span else weight, torch.bfloat16, "cuda"), (1, 13, 301))


@pytest.mark.gpu
@pytest.mark.parametrize("codec", ["float", "int4"])
def test_merged_weights_on_a_gpu(codec):
    weights = [random_weight(ALIGNED["aligned-grid"], torch.bfloat16, "cuda", CODECS[codec]) for _ in range(3)]
    check_on_a_gpu(Case(join(weights), torch.bfloat16, "cuda"), (1, 13, 301))
