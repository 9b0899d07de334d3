"""`x @ W.T + bias` for a TLR matrix W in 8 or 4 bits, as a torch operator with a gradient."""

from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.quantized import Codes
from blrinfer.kernels.linear import gradients, run_plan
from blrinfer.kernels.operators import autocast, check_operands, is_traced, vector_ready
from blrinfer.kernels.quantized.dispatch import quantized_plan_for


def _run(
    x: Tensor,
    outer_scales: Tensor,
    inner_scales: Tensor,
    bias: Tensor | None,
    outer: Tensor,
    inner: Tensor,
    table: Tensor,
    key: str,
) -> Tensor:
    plan = quantized_plan_for(key)
    (height, width), (outer_size, inner_size) = plan.layout.shape, plan.sizes
    check_operands(x, width, ((outer_scales, outer_size[1]), (inner_scales, inner_size[1]), (bias, height)))
    for codes, (size, _) in ((outer, outer_size), (inner, inner_size)):
        if codes.nbytes != size or codes.device != x.device:
            raise BlrinferError(f"the layer needs {size} bytes of codes on {x.device}, and has others")
    outer_codes = Codes(vector_ready(outer), vector_ready(outer_scales))
    return run_plan(plan, x, outer_codes, Codes(vector_ready(inner), vector_ready(inner_scales)), bias, table)


_operator = torch.library.custom_op("blrinfer::quantized_linear", _run, mutates_args=())


@_operator.register_fake
def _output_like(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], quantized_plan_for(others[-1]).layout.shape[0]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[4:6])
    ctx.key = inputs[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The factors are unpacked again, not kept."""
    x, outer_scales, inner_scales, outer, inner = ctx.saved_tensors
    plan = quantized_plan_for(ctx.key)
    storage, layout = plan.storage, plan.layout
    sides = ((outer, outer_scales, layout.outer_size), (inner, inner_scales, layout.inner_size))
    outer, inner = (storage.decode(*side) for side in sides)
    for_x, *for_factors, for_bias = gradients(plan, x, outer, inner, grad, ctx.needs_input_grad[:4])
    for_scales = (
        None if found is None else storage.groups(found * storage.decode(codes, torch.ones_like(scales), size)).sum(1)
        for found, (codes, scales, size) in zip(for_factors, sides, strict=True)
    )
    return for_x, *for_scales, for_bias, None, None, None, None


_operator.register_autograd(_backward, setup_context=_save)


def quantized_linear(x: Tensor, outer: Codes, inner: Codes, bias: Tensor | None, table: Tensor, key: str) -> Tensor:
    """x: [..., in_features] -> [..., out_features]. `key` is from `key_of`, and `table` is its plan's."""
    x, outer_scales, inner_scales, bias = autocast(x, outer.scales, inner.scales, bias)
    return (_operator if is_traced(x) else _run)(
        x, outer_scales, inner_scales, bias, outer.codes, inner.codes, table, key
    )
