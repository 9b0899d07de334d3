"""`x @ W.T + bias` for a TLR matrix W, as a torch operator with a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels import reference
from blrinfer.kernels.dispatch import Plan, plan_for
from blrinfer.kernels.operators import autocast, check_operands, is_traced, vector_ready


def run_plan(plan: Plan, x: Tensor, outer: Any, inner: Any, bias: Tensor | None, table: Tensor) -> Tensor:
    """A decode step without a CUDA graph waits for this function, so the usual path makes no views."""
    device, dtype = x.device, x.dtype
    if x.is_cuda and device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return run_plan(plan, x, outer, inner, bias, table)
    out_features, in_features = plan.layout.shape
    if table.device != device or table.numel() != len(plan.table):
        raise BlrinferError("the table is not this layer's, or is on another device than the input")
    x, bias = vector_ready(x), None if bias is None else vector_ready(bias)
    tokens, length = x.numel() // in_features, plan.run_length(dtype.itemsize)
    y = x.new_empty(*x.shape[:-1], out_features)
    # Each call has its own intermediate from torch's allocator, so threads and streams share nothing.
    middle = x.new_empty(min(tokens, length), plan.rank)
    if tokens > length:
        for rows, out in zip(x.view(tokens, -1).split(length), y.view(tokens, -1).split(length), strict=True):
            route = plan.route(len(rows), device, dtype, bias is not None)
            route.run(rows, inner, outer, bias, middle[: len(rows)], out, table)
    elif tokens:
        plan.route(tokens, device, dtype, bias is not None).run(x, inner, outer, bias, middle, y, table)
    return y


def _run(x: Tensor, outer: Tensor, inner: Tensor, bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    plan = plan_for(key)
    layout = plan.layout
    check_operands(
        x, layout.shape[1], ((outer, layout.outer_size), (inner, layout.inner_size), (bias, layout.shape[0]))
    )
    return run_plan(plan, x, vector_ready(outer), vector_ready(inner), bias, table)


_operator = torch.library.custom_op("blrinfer::tlr_linear", _run, mutates_args=())


@_operator.register_fake
def _output_like(x: Tensor, outer: Tensor, inner: Tensor, bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], plan_for(key).layout.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.key = inputs[5]


def gradients(
    plan: Plan, x: Tensor, outer: Tensor, inner: Tensor, grad: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Of x, outer, inner and the bias."""
    first, second = plan.first.stage, plan.second.stage
    source, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
    for_x, for_outer, for_inner, for_bias = wanted
    bias_grad = grad.sum(0) if for_bias else None
    grad = plan.layout.by_tile_rows(grad)
    middle_grad = reference.source_gradient(second, outer, grad)
    return (
        reference.source_gradient(first, inner, middle_grad).view(x.shape) if for_x else None,
        # The intermediate is computed again, not kept: it can be larger than the input.
        reference.factor_gradient(second, reference.forward(first, source, inner), grad) if for_outer else None,
        reference.factor_gradient(first, source, middle_grad) if for_inner else None,
        bias_grad,
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, outer, inner = ctx.saved_tensors
    return *gradients(plan_for(ctx.key), x, outer, inner, grad, ctx.needs_input_grad[:4]), None, None


_operator.register_autograd(_backward, setup_context=_save)


def tlr_linear(x: Tensor, outer: Tensor, inner: Tensor, bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    """x: [..., in_features] -> [..., out_features]. `key` is the layout's, and `table` its plan's."""
    x, outer, inner, bias = autocast(x, outer, inner, bias)
    return (_operator if is_traced(x) else _run)(x, outer, inner, bias, table, key)
