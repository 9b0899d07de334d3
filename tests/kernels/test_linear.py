"""The operator on the CPU, through the torch back end."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blrinfer.errors import BlrinferError
from blrinfer.kernels import ops, plan
from tests.kernels.cases import SMALL, Case, layouts, relative_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", SMALL)
def test_matches_float64(name, dtype):
    case = Case(SMALL[name], dtype)
    x = case.input(3, 7)
    case.check(x, case(x))


@given(layouts(), st.integers(0, 9), st.booleans())
def test_any_layout(layout, tokens, bias):
    case = Case(layout, torch.float64, bias=bias)
    x = case.input(tokens)
    case.check(x, case(x))


@given(layouts())
def test_gradients_match_the_dense_matrix(layout):
    case = Case(layout, torch.float64)
    x = case.input(2, 3)
    leaves = [t.requires_grad_() for t in (x, *case.tensors, case.bias)]
    grad = torch.randn(2, 3, layout.shape[0], dtype=torch.float64)
    expected = torch.autograd.grad(x @ case.weight.to_dense().T + case.bias, leaves, grad)
    for actual, wanted in zip(torch.autograd.grad(case(x), leaves, grad), expected, strict=True):
        torch.testing.assert_close(actual, wanted)


def test_operator_is_registered_correctly():
    case = Case(SMALL["outer-pivots"], torch.float32)
    x, *tensors, bias = (t.requires_grad_() for t in (case.input(5), *case.tensors, case.bias))
    results = torch.library.opcheck(torch.ops.blrinfer.linear, (x, tensors, bias, case.table, case.key))
    assert set(results.values()) == {"SUCCESS"}


def test_long_inputs_go_in_runs(monkeypatch):
    monkeypatch.setattr(plan, "WORKSPACE_BYTES", 1)
    case = Case(SMALL["ragged"], torch.float32)
    assert case.plan.run_length(4) == 1024
    x = case.input(2500)
    case.check(x, case(x))


def test_strided_input():
    case = Case(SMALL["grid"], torch.float32)
    x = case.input(4, 6).transpose(0, 1)
    case.check(x, case(x))


def test_autocast():
    case = Case(SMALL["grid"], torch.float32)
    x = case.input(5)
    with torch.autocast("cpu", torch.bfloat16):
        y = case(x)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, case(x).double()) < 1e-2


@pytest.mark.parametrize("backend", ["triton", "triton-portable", "cublas"])
def test_forced_back_end_that_cannot_run_is_an_error(backend, monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", backend)
    case = Case(SMALL["whole"], torch.bfloat16)
    with pytest.raises(BlrinferError, match=f"{backend} cannot run: it needs an NVIDIA GPU"):
        case(case.input(2))


def test_unknown_back_end(monkeypatch):
    monkeypatch.setenv("BLRINFER_BACKEND", "cuda")
    case = Case(SMALL["whole"], torch.float32)
    with pytest.raises(BlrinferError, match="must be one of auto, triton"):
        case(case.input(2))


def test_tensors_that_do_not_fit_are_refused():
    case = Case(SMALL["whole"], torch.float32)
    x = case.input(2)
    with pytest.raises(BlrinferError, match="has 199 features"):
        case(x[:, 1:])
    with pytest.raises(BlrinferError, match=r"input is torch\.float64"):
        case(x.double())
    with pytest.raises(BlrinferError, match="where its ranks need"):
        ops.linear(x, [case.tensors[0][1:], case.tensors[1]], None, case.table, case.key)
    with pytest.raises(BlrinferError, match=r"metadata has 3 entries on cpu; this layer needs \d+ on cpu"):
        ops.linear(x, case.tensors, None, case.table[:3], case.key)


@pytest.mark.parametrize("bias", [True, False])
def test_uniform_second_stage_is_one_batched_product(bias):
    case = Case(SMALL["interleaved"], torch.float64, bias=bias)
    x, plain = case.input(5), Case(dataclasses.replace(case.layout, interleaved=False), torch.float64, bias=bias)
    assert [placed.stage.uniform for placed in plain.plan.stages] == [False, True]
    plain.check(x, plain(x))
