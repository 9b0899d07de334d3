"""What the layers' torch operators have in common."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError


def vector_ready(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and 16-byte aligned. It is copied only if it is not."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def check_operands(x: Tensor, features: int, sized: Iterable[tuple[Tensor | None, int]]) -> None:
    """The kernels follow a layout without looking at the tensors' sizes, so those are checked here."""
    dtype, device = x.dtype, x.device
    if x.size(-1) != features:
        raise BlrinferError(f"the input has {x.size(-1)} features, and the layer takes {features}")
    for tensor, size in sized:
        if tensor is None:
            continue
        if tensor.dtype is not dtype or tensor.device != device:
            raise BlrinferError(f"the input is {dtype} on {device}, the layer {tensor.dtype} on {tensor.device}")
        if tensor.numel() != size:
            raise BlrinferError(f"the layer has a tensor of {tensor.numel()} values where its ranks need {size}")


def autocast(x: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The operands, in the type of autocast where that is on."""
    kind = "cuda" if x.is_cuda else x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind) or x.dtype == torch.float64:
        return (x, *others)
    dtype = torch.get_autocast_dtype(kind)
    return tuple(None if tensor is None else tensor.to(dtype) for tensor in (x, *others))


def is_traced(x: Tensor) -> bool:
    """With nothing to record or trace, torch's dispatcher would only add to the host time of a decode step."""
    return torch.compiler.is_compiling() or torch.is_grad_enabled() or type(x) is not Tensor or x.is_meta
