"""A model whose blocks are read when they are needed, so that it never has to be whole in any memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blrinfer.compat import disable_fused_encoder
from blrinfer.models.devices import running_dtype
from blrinfer.models.experts import experts_in, split_experts
from blrinfer.models.layers import copy_module, find_blocks, find_towers, named_tensors


def blocks_path(model: nn.Module) -> str:
    """Return the full name of the list of blocks, or an empty one if the model has none."""
    blocks = find_blocks(model)[1] if find_towers(model) else model
    return next(name for name, module in model.named_modules() if module is blocks)


class StreamedModel:
    """`meta_model` has at least its blocks' parameters on the meta device, and `read` returns one by its full name.

    The copies that it makes share memory with what was read, wherever that needs no conversion.
    """

    def __init__(self, meta_model: Any, read: Callable[[str], Tensor]) -> None:
        self.meta_model, self.read, self.path = meta_model, read, blocks_path(meta_model)
        self.blocks = meta_model.get_submodule(self.path) if self.path else nn.ModuleList()
        self.config: Any = meta_model.config if isinstance(meta_model, PreTrainedModel) else None
        self.dtype = next(parameter.dtype for parameter in meta_model.parameters() if parameter.is_floating_point())

    @classmethod
    def of(cls, model: Any) -> "StreamedModel":
        """Wrap a model that is in memory, and leave it as it is."""
        lazy = set(map(id, (find_blocks(model)[1] if isinstance(model, PreTrainedModel) else model).parameters()))

        def value(_: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter):
                return tensor.clone()  # a forward pass may write to a buffer
            return tensor.to("meta") if id(tensor) in lazy else tensor

        disable_fused_encoder(meta_model := copy_module(model, value).eval())
        return cls(meta_model, named_tensors(model).__getitem__)

    def variant(self, read: Callable[[str], Tensor]) -> "StreamedModel":
        """Return one with a meta model and a config of its own, which the caller may change."""
        return StreamedModel(copy_module(self.meta_model), read)

    def with_split_experts(self) -> "StreamedModel":
        """Return the same model with every expert's matrices as linear layers."""

        def read(name: str) -> Tensor:
            if (owner := next((owner for owner in experts if name.startswith(f"{owner}.")), None)) is None:
                return self.read(name)
            return experts[owner].part_of(name.removeprefix(f"{owner}."), lambda stack: self.read(f"{owner}.{stack}"))

        split_experts((split := self.variant(read)).meta_model)
        experts = experts_in(split.meta_model)
        return split

    def value(self, name: str, tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None = None) -> Tensor:
        """Return what a tensor of the meta model stands for. Only floating-point parameters take `dtype`."""
        cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        return (self.read(name) if tensor.is_meta else tensor).to(device).to(dtype if cast and dtype else tensor.dtype)

    def _values_on(self, device: torch.device, dtype: torch.dtype | None) -> Callable[[str, Tensor], Tensor]:
        running = running_dtype(self.dtype, device)
        return partial(self.value, device=device, dtype=dtype or (None if running == self.dtype else running))

    def block(self, index: int, device: torch.device, dtype: torch.dtype | None = None) -> nn.Module:
        """Read one block: by default in the type that the model runs in on that device."""
        values = self._values_on(device, dtype)
        return copy_module(self.blocks[index], values, f"{self.path}.{index}", self.config).to(device)

    def whole(self, device: torch.device) -> Any:
        """Return an ordinary model, which shares no memory."""
        return copy_module(self.meta_model, lambda name, tensor: self.value(name, tensor, device).clone()).to(device)

    def on(self, device: torch.device, resident: int, dtype: torch.dtype | None = None) -> Any:
        """Return a model to call. The blocks after the first `resident` are read at each call, and then let go."""

        def outside(name: str, tensor: Tensor) -> Tensor:
            return tensor if name.startswith(f"{self.path}.") else self._values_on(device, dtype)(name, tensor)

        def reading(index: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.block(index, device, dtype)(*args, **kwargs)

        model = copy_module(self.meta_model, outside, shared=self.config).requires_grad_(False)
        blocks = model.get_submodule(self.path)
        for index in range(len(self.blocks)):
            if index < resident:
                blocks[index] = self.block(index, device, dtype)
            else:
                blocks[index].forward = reading(index)
        return model
