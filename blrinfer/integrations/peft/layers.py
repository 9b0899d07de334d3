"""peft's LoRA layers over compressed ones. Their parameters are exactly those that the dense model's would have."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import Linear, ParamWrapper
from torch import Tensor, nn

from blrinfer.errors import BlrinferError


class _Unmergeable:
    def merge(self, *_: Any, **__: Any) -> None:
        raise BlrinferError(
            "an adapter cannot be merged into compressed or sorted layers; keep it beside them, or save it and run "
            "`blrinfer export MODEL --adapter DIR -o DENSE`, whose dense result can be compressed again"
        )


def check_mergeable(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, _Unmergeable):
            module.merge()


class LoraLinear(_Unmergeable, Linear):
    """LoRA on a compressed layer, or on a dense one of a sorted MLP."""

    def _cast_input_dtype(self, x: Any, dtype: torch.dtype) -> Any:
        """Under autocast, skip the float32 copy that the product would only round back, as peft does for NF4."""
        if x is not None and dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
            return x
        return super()._cast_input_dtype(x, dtype)


def placeholder(module: nn.Module, *shape: int) -> nn.Parameter:
    """Return zeros of that shape that take no memory, with the type and the device of the module."""
    like = next(parameter for parameter in module.parameters() if parameter.is_floating_point())
    return nn.Parameter(like.new_zeros(()).expand(shape), requires_grad=False)


def _with_update(layer: Callable[[Tensor], Tensor], a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    y = layer(x)
    return (y + x.to(a.dtype) @ a.T @ b.T).to(y.dtype)


class LoraExperts(_Unmergeable, ParamWrapper):
    """LoRA on one stacked parameter of experts that are stored as layers. Each expert adds its own part."""

    def get_param(self) -> nn.Parameter:
        experts = self.get_base_layer()
        return placeholder(experts, *experts.stack(self.parameter_name).shape)

    def forward(self, *args: Any, each: list[Mapping[str, Any]] | None = None, **kwargs: Any) -> Tensor:
        """Run the experts. peft nests a wrapper for each stack, so the outer passes on its layers as `each`."""
        if kwargs.pop("adapter_names", None) is not None:
            raise BlrinferError("a batch cannot mix adapters on the experts of a mixture")
        _, names, transposed = (experts := self.get_base_layer()).stack(self.parameter_name)
        layers = [dict(expert.items()) for expert in each or experts.each]
        for adapter in [] if self.disable_adapters else filter(self.lora_A.__contains__, self.active_adapters):
            all_a = self.lora_A[adapter].weight.unflatten(0, (len(layers), -1))
            all_b = (self.lora_B[adapter].weight * self.scaling[adapter]).unflatten(1, (-1, len(layers)))
            for expert, a, b in zip(layers, all_a, all_b.unbind(2), strict=True):
                if transposed != experts.is_transposed:  # peft then takes the inputs for the outputs
                    a, b = b.T, a.T
                for name, part in zip(names, b.chunk(len(names)), strict=True):
                    expert[name] = partial(_with_update, expert[name], a, part)
        if self.base_layer is not experts:
            return self.base_layer(*args, each=layers, **kwargs)
        vars(adapted := copy.copy(experts))["each"] = layers
        return type(experts).forward(adapted, *args, **kwargs)
