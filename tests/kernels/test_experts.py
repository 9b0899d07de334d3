"""Grouped launches of experts, against float64, and when they give way to the loop."""

import copy

import pytest
import torch

from blrinfer.errors import BlrinferError
from blrinfer.formats.codecs import CODECS, FLOAT
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import backends, dispatch
from blrinfer.kernels.backends import Card
from blrinfer.kernels.experts import grouped
from blrinfer.models.linear import CompressedLinear
from tests.kernels.cases import layout, rotated
from tests.kernels.test_trellis import INT8
from workbench.graphs import captured
from workbench.synthetic import experts_of, random_weight

ODD, EVEN = (150, 46), (256, 192)  # the hidden size and the neurons
INTERPRETED = [("Qwen3Moe", EVEN, 1, 6), ("Qwen3Moe", ODD, 9, 3), ("GptOss", ODD, 30, 2), ("Qwen3Moe", EVEN, 135, 3)]
TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 3e-3}  # for any one token, after three layers
INT8_TOLERANCE = 5e-2


def on_a_card(monkeypatch, major, processors):
    for module in (backends, dispatch):
        monkeypatch.setattr(module, "card_of", lambda _: Card(major, processors))


def mixed_experts(family, hidden, neurons, dtype, device, mixed=True):
    """Return six experts that differ in grid, ranks and bits, and if `mixed` in state bits and activations too."""
    step = 64 if hidden % 64 == 0 else 2

    def weight(height, width, ranks, number):
        if ranks is None:
            return random_weight(layout([height], [width], [[0]]), dtype, device, FLOAT)
        heights, widths = [height - 17, 17] if step == 2 else [height - 64, 64], [width - 2 * step, 2 * step]
        tiles = heights if len(ranks) > 1 else [height], widths if len(ranks[0]) > 1 else [width]
        codec = {3: Trellis(14, (), "int8"), 4: Trellis(12)}.get(number, INT8) if mixed else INT8
        return random_weight(rotated(*tiles, ranks, step, 1 if step == 2 else 16), dtype, device, codec)

    tables = [
        ([[None]], [[None]], [[None]]),
        ([[21]], [[None], [9]], [[None, 3], [13, 0]]),
        (None, None, None),
        ([[19, None], [0, 0]], [[None, 2]], [[33]]),
        (None, [[40]], [[None]]),
        ([[None], [16]], [[30]], [[0], [None]]),
    ]
    tables[4] = ([[None]], *tables[4][1:]) if family == "Qwen3Moe" else tables[4]  # a gate of zeros would hide it
    shapes = (neurons, hidden), (neurons, hidden), (hidden, neurons)
    weights = [[weight(*s, own, n) for s, own in zip(shapes, row, strict=True)] for n, row in enumerate(tables)]
    return experts_of(weights, family)


def routed_input(experts, tokens, top_k):
    """Return tokens whose choices favour the first expert, and now and then name none."""
    layer, count = experts.each[0]["gating"], len(experts.each)
    device, scores = layer.outer.device, torch.rand(tokens, count + 2)
    scores[:, 1] += 0.5
    x = torch.randn(tokens, layer.in_features, dtype=layer.dtype, device=device)
    return x, scores.topk(top_k).indices.to(device) - 1, torch.rand(tokens, top_k, device=device).to(x.dtype) + 0.5


def exact(experts, x, choices, weights):
    total = torch.zeros_like(x := x.cpu().double())
    for number, expert in enumerate(copy.deepcopy(experts.each).cpu().double()):
        layers = [(own.compressed_weight.to_dense(), own.bias) for own in expert.values()]
        neurons = experts._activate(torch.cat([torch.nn.functional.linear(x, *own) for own in layers[:2]], 1))
        total += torch.nn.functional.linear(neurons, *layers[2]) * (weights * (choices == number)).sum(1, True).cpu()
    return total


@torch.no_grad()
def check_experts(experts, tokens, top_k, choices=None):
    given, names = routed_input(experts, tokens, top_k), experts.kernels(tokens, top_k)
    given = given if choices is None else (given[0], choices, given[2])
    assert all(name.startswith("grouped") for name in names), names
    y, expected = experts(*given), exact(experts, *given)
    errors = (y.cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(expected.norm() / tokens**0.5)
    assert errors.max() < (INT8_TOLERANCE if "int8" in names[0] else TOLERANCE[y.dtype])
    return given, y


@pytest.fixture
def experts(monkeypatch):
    on_a_card(monkeypatch, 8, 2)
    return mixed_experts("Qwen3Moe", *EVEN, torch.float16, "cpu")


def test_on_a_cpu_the_loop_runs_and_says_so():
    experts = mixed_experts("GptOss", *ODD, torch.float64, "cpu")
    given = routed_input(experts, 9, 3)
    with torch.no_grad():
        torch.testing.assert_close(experts(*given), exact(experts, *given))
    assert "one after another" in experts.kernels(9, 3)[0] and "NVIDIA GPU" in experts.grouped()


def test_the_launch_follows_the_layers(experts):
    before = experts.grouped()
    assert experts.grouped() is before and copy.deepcopy(experts).grouped() is not before
    experts.load_state_dict(copy.deepcopy(experts.state_dict()))
    assert experts.grouped() is before
    codes = experts.each[3]["out"].outer
    codes.data = codes.data.clone()
    assert isinstance(experts.grouped(), grouped.GroupedExperts) and experts.grouped() is not before
    assert experts.bfloat16().grouped().variant.dtype == torch.bfloat16


def test_what_the_launch_would_miss_keeps_the_loop(experts, monkeypatch):
    given, layer = routed_input(experts, 3, 2), experts.each[1]["upward"]
    with monkeypatch.context() as patch:
        patch.setenv("BLRINFER_BACKEND", "torch")
        assert "BLRINFER_BACKEND" in experts.grouped()
    with layer.register_forward_hook(print):
        assert "hook" in experts.grouped()
    assert not isinstance(experts.grouped(), str)
    layer.input_scales.data.mul_(2)
    assert experts._grouped_for(given[0]) is None  # a call with gradients, which is what training makes
    assert "input scales" in experts.grouped()
    in_int8 = random_weight(layout([192], [256], [[8]]), torch.float16, "cpu", CODECS["int8"])
    experts.each[1]["upward"] = CompressedLinear(in_int8, None)
    assert "stored as int8" in experts.grouped()
    experts.each[1]["upward"] = torch.nn.Linear(256, 192)
    assert "dense" in experts.grouped()


@torch.no_grad()
def test_routing_of_the_wrong_shape_is_refused(experts):
    x, choices, weights = routed_input(experts, 3, 2)
    with pytest.raises(BlrinferError, match=r"\[tokens, 256\]"):
        experts(x, choices[:2], weights[:2])
    assert experts(x[:0], choices[:0], weights[:0]).shape == (0, 256)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "family", "shape", "dtype", "mixed", "tokens"),
    [
        ("triton", "Qwen3Moe", EVEN, torch.bfloat16, True, 1),
        ("triton", "Qwen3Moe", EVEN, torch.bfloat16, False, 7),
        ("triton", "Qwen3Moe", EVEN, torch.bfloat16, True, 4300),
        ("triton", "Qwen3Moe", ODD, torch.float16, False, 1),
        ("triton", "Qwen3Moe", ODD, torch.float16, False, 13),
        ("triton", "Qwen3Moe", ODD, torch.float16, False, 301),
        ("triton", "GptOss", EVEN, torch.float16, False, 29),
        ("triton-portable", "Qwen3Moe", EVEN, torch.bfloat16, False, 301),
    ],
)
@torch.no_grad()
def test_on_a_gpu_and_in_a_graph(backend, family, shape, dtype, mixed, tokens, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", backend)
    experts, results = mixed_experts(family, *shape, dtype, "cuda", mixed), []
    given, y = check_experts(experts, tokens, 6 if tokens == 1 else 3)
    static = routed_input(experts, *given[1].shape)
    replay = captured([lambda: results.append(experts(*static))] * 3)
    for own, new in zip(static, given, strict=True):
        own.copy_(new)
    replay()
    assert all(torch.equal(result, y) for result in results[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [(257, 64, 9, 65, 320, 321), (129, 1, 0, 64, 65, 30)], ids=str)
def test_last_blocks_on_both_sides_of_the_narrow_width(counts):
    experts = mixed_experts("Qwen3Moe", *EVEN, torch.bfloat16, "cuda")
    choices = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(sum(counts)), None]
    check_experts(experts, len(choices), 1, choices.cuda())
