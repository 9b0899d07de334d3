"""The BLAST operator on the CPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import BlastLayout
from blrinfer.kernels import ops
from blrinfer.kernels.blast import layer
from blrinfer.kernels.launch import Variant
from tests.kernels.cases import BLASTS, BlastCase

layouts = st.builds(BlastLayout, *[st.integers(1, 6)] * 4, st.integers(0, 9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", BLASTS)
def test_matches_float64(name, dtype):
    case = BlastCase(BLASTS[name], dtype)
    x = case.input(3, 7).transpose(0, 1)
    case.check(x, case(x))


@given(layouts, st.integers(0, 5), st.booleans())
def test_any_layout(layout, tokens, bias):
    case = BlastCase(layout, torch.float64, bias=bias)
    x = case.input(tokens)
    case.check(x, case(x))
    torch.testing.assert_close(x @ case.weight.to_dense().T + (case.bias if bias else 0), case.exact(x))


@given(layouts)
def test_gradients_match_the_dense_matrix(layout):
    case = BlastCase(layout, torch.float64)
    x, grad = case.input(2, 3), torch.randn(2, 3, layout.shape[0], dtype=torch.float64)
    leaves = [tensor.requires_grad_() for tensor in (x, *case.tensors, case.bias)]
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (case(x), case.exact(x))))


def test_operator_is_registered_correctly():
    case = BlastCase(BLASTS["odd"], torch.float32)
    x, *tensors, bias = (tensor.requires_grad_() for tensor in (case.input(5), *case.tensors, case.bias))
    results = torch.library.opcheck(torch.ops.blrinfer.linear, (x, tensors, bias, case.table, case.key))
    assert set(results.values()) == {"SUCCESS"}


def test_long_inputs_go_in_runs_that_fit_the_cache(monkeypatch):
    monkeypatch.setattr(layer, "_cache_bytes", lambda _: 512 * 4 * 40 * 4)
    case = BlastCase(BLASTS["square"], torch.float32)
    x = case.input(1100)
    assert layer.runs(case.layout, 1100, Variant(x.device, x.dtype, True)) == (384, 384, 332)
    case.check(x, case(x))


def test_mistakes_are_named(monkeypatch):
    case = BlastCase(BLASTS["odd"], torch.float32)
    x = case.input(2)
    with pytest.raises(BlrinferError, match="has 34 features"):
        case(x[:, 1:])
    with pytest.raises(BlrinferError, match="where its ranks need"):
        ops.linear(x, [*case.tensors[:2], case.tensors[2][1:]], None, case.table, case.key)
    monkeypatch.setenv("BLRINFER_BACKEND", "triton")
    with pytest.raises(BlrinferError, match="triton cannot run"):
        case(x)
