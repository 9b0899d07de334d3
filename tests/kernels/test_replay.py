"""Calls of one size are replayed. `test_launch.py` checks Triton's launches without a GPU."""

import weakref

import pytest
import torch

from blrinfer import BlrinferError
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.kernels import dispatch
from blrinfer.kernels.replay import REPEATS
from tests.kernels.cases import ALIGNED, SMALL, Case, CodeCase


@pytest.fixture(autouse=True)
def new_routes():
    dispatch._route.cache_clear()
    with torch.no_grad():
        yield


def recorded(case, tokens):
    """Repeat a call until it is recorded, and return its route's replay."""
    for _ in range(REPEATS):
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
