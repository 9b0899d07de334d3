"""Calls of one size are replayed. `test_launch.py` checks Triton's launches without a GPU."""

import weakref

import pytest
import torch

from blrinfer import BlrinferError
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import dispatch, ops
from blrinfer.kernels.replay import REPEATS
from tests.kernels.cases import ALIGNED, SMALL, Case, CodeCase


@pytest.fixture(autouse=True)
def new_routes():
    dispatch._route.cache_clear()
    with torch.no_grad():
        yield


def recorded(case, tokens):
    """Repeat a call until it has been recorded and replayed, and return its route's replay."""
    for _ in range(REPEATS + 1):
        case(case.input(tokens))
    return case.route(tokens).replayer.latest[2]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("bias", [False, True])
def test_a_replay_gives_the_same_bits_for_other_tensors(name, bias):
    first, other = (Case(SMALL[name], torch.float32, bias=bias) for _ in range(2))
    expected = other(x := other.input(14)[4:])
    assert recorded(first, 10) or first.plan.interleaved
    assert torch.equal(other(x), expected)
    other.check(x[:9], other(x[:9]))


def test_a_replay_works_nothing_out_and_holds_no_tensor(monkeypatch):
    recorded(case := Case(SMALL["grid"], torch.float32), 5)
    factor, case = weakref.ref(case.tensors[0]), Case(SMALL["grid"], torch.float32)
    monkeypatch.setattr(torch.Tensor, "narrow", None)
    y = case(x := case.input(5))
    monkeypatch.undo()
    case.check(x, y)
    assert factor() is None


def test_a_call_that_does_more_than_multiply_is_never_replayed():
    case = CodeCase(SMALL["grid"], "int4", torch.float32)
    assert not recorded(case, 5)
    case.check(x := case.input(5), case(x))


def test_other_tensors_are_still_checked_and_copied():
    case = Case(SMALL["grid"], torch.float32)
    assert recorded(case, 5)
    factor, x = case.tensors[0], case.input(5)
    for case.tensors[0] in (factor[:-1], factor.view(torch.int32), factor.to("meta")):
        with pytest.raises(BlrinferError):
            case(x)
    for case.tensors[0] in (factor.repeat_interleave(2)[::2], torch.cat([factor[:1], factor])[1:]):
        for _ in range(REPEATS + 1):
            case.check(x, case(x))


def test_a_call_like_the_last_one_looks_no_route_up(monkeypatch):
    cases = [Case(SMALL["grid"], torch.float32, bias=bias) for bias in (False, True)]
    assert all(recorded(case, 5) for case in cases)
    monkeypatch.setattr(ops, "route_for", None)
    for case in cases:
        first, second = case(x := case.input(5)), case(-x)
        case.check(x, first)
        case.check(-x, second)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_other_inputs_and_settings_are_still_seen(monkeypatch):
    case = Case(SMALL["grid"], torch.float32)
    x = case.input(5)
    for other in (x[None], x[:4], x.T.contiguous().T, torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)):
        assert recorded(case, 5)
        case.check(other, case(other))
    assert recorded(case, 5)
    for other in (x.double(), x.view(torch.int32), x.view(10, -1)):
        with pytest.raises(BlrinferError):
            case(other)
    for other in (x.to_sparse(), torch.nested.as_nested_tensor(list(x))):
        with pytest.raises(RuntimeError):
            case(other)
    with torch.autocast("cpu"):
        assert case(x).dtype == torch.bfloat16
    assert recorded(case, 5)
    monkeypatch.setenv("BLRINFER_BACKEND", "triton")
    with pytest.raises(BlrinferError, match="cannot run"):
        case(x)


def test_a_parameter_that_changes_at_its_address_is_still_checked():
    case = Case(SMALL["grid"], torch.float32)
    assert recorded(case, 5)
    case.tensors[0].data = case.tensors[0].data[:-1]
    with pytest.raises(BlrinferError, match="where its ranks need"):
        case(case.input(5))


def test_a_shortcut_ends_with_its_replay():
    assert recorded(case := Case(SMALL["grid"], torch.float32), 5) and (case.key, False) in ops._shortcuts
    dispatch._route.cache_clear()
    assert (case.key, False) not in ops._shortcuts


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 50, 300, 2001])
@pytest.mark.parametrize("storage", ["float", "int4", "fp8", "trellis"])
def test_on_a_gpu_a_replay_gives_the_same_bits_on_any_stream(storage, tokens):
    def make():
        if storage != "trellis":
            return CodeCase(ALIGNED["aligned-grid"], storage, torch.bfloat16, "cuda")
        layout = RotatedLayout((256, 128), (2048,), ((64,), (2048,)), ((0,), (2048,)), alignment=64, rotation=64)
        return Case(layout, torch.bfloat16, "cuda", codec=Trellis(bits=((3,), (4,)), activations="int8"))

    first, other = make(), make()
    expected = other(x := other.input(tokens))
    assert recorded(first, tokens)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(other(x), expected)
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    other(x)
    assert torch.cuda.memory_allocated() == before
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = other(x)
    graph.replay()
    assert torch.equal(y, expected)
