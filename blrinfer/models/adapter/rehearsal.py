"""A stand-in for a model whose weights are not at hand, on which a dry run tries all that depends only on its code."""

from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from blrinfer.models.experts import split_experts
from blrinfer.models.layers import copy_module, dense_layers, select_towers, shape_of, target_towers
from blrinfer.models.streaming import StreamedModel


def _banded(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return a tensor whose values differ, in the memory of the sum of its sides."""
    values = torch.randn(sum(shape) + 1, generator=torch.Generator().manual_seed(len(shape))).mul(0.1).to(dtype)
    return values.as_strided(shape, [1] * len(shape))


def _without_weights(outputs: int, x: Tensor) -> Tensor:
    """Stand in for a linear layer: each output depends on all inputs, at the cost of a copy."""
    return 0.5 * (x[..., torch.arange(1, outputs + 1, device=x.device) % x.shape[-1]] + x.mean(-1, keepdim=True))


def stand_in(meta_model: Any) -> StreamedModel:
    """Return a model of the meta model's class and towers that runs on a CPU in seconds, whatever its size."""
    with init_empty_weights(include_buffers=False):  # buffers hold tables, such as rotary frequencies
        model = type(meta_model)(meta_model.config).float().eval()
    model.tie_weights()
    split_experts(model)
    select_towers(model, list(target_towers(meta_model)))
    for layer in dense_layers(model).values():
        layer.forward = partial(_without_weights, shape_of(layer)[0])

    def value(_: str, tensor: Tensor) -> Tensor:
        return _banded(tensor.shape, tensor.dtype) if isinstance(tensor, nn.Parameter) else tensor

    found = StreamedModel.of(copy_module(model, value))
    found.dtype = meta_model.dtype  # which sizes are counted in
    return found
