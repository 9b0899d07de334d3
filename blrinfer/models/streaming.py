"""A model whose blocks are read when they are needed, so that it never has to be whole in any memory."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.models.devices import running_dtype
from blrinfer.models.experts import experts_in, split_experts
from blrinfer.models.layers import find_blocks


def named_tensors(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Parameters and buffers, a tied one under each of its names."""
    both = (find(prefix, remove_duplicate=False) for find in (module.named_parameters, module.named_buffers))
    return dict(chain(*both))


def _copy_with(module: Any, prefix: str, value: Callable[[str, Tensor], Tensor], config: Any = None) -> Any:
    """A copy with other tensors. `config` is shared with it."""
    memo: dict[int, Any] = {id(config): config}
    for name, tensor in named_tensors(module, prefix).items():
        if id(tensor) not in memo:
            new = value(name, tensor).detach()
            memo[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
    return copy.deepcopy(module, memo)


def blocks_path(model: nn.Module) -> str:
    """The full name of the list of blocks."""
    blocks = find_blocks(model)[1]
    return next(name for name, module in model.named_modules() if module is blocks)


class StreamedModel:
    """`outline` is the model with its blocks' parameters on the meta device, and `read` gives one by its full name.

    Its copies share memory with what was read, wherever that needs no conversion.
    """

    def __init__(self, meta_model: Any, read: Callable[[str], Tensor]) -> None:
        self.meta_model, self.read = meta_model, read
        self.path, self.blocks = blocks_path(meta_model), find_blocks(meta_model)[1]
        self.config, self.dtype = meta_model.config, meta_model.dtype

    @classmethod
    def of(cls, model: Any) -> "StreamedModel":
        """Of a model in memory, which is left as it is."""
        inside = {id(parameter) for parameter in find_blocks(model)[1].parameters()}
        meta_model = _copy_with(model, "", lambda _, tensor: tensor.to("meta") if id(tensor) in inside else tensor)
        return cls(meta_model.eval(), named_tensors(model).__getitem__)

    def variant(self, read: Callable[[str], Tensor]) -> "StreamedModel":
        """One with an outline and a config of its own, which the caller may change."""
        return StreamedModel(_copy_with(self.meta_model, "", lambda _, tensor: tensor), read)

    def with_split_experts(self) -> "StreamedModel":
        """The same model, with every expert's matrices as linear layers."""

        def read(name: str) -> Tensor:
            if (owner := next((owner for owner in experts if name.startswith(f"{owner}.")), None)) is None:
                return self.read(name)
            return experts[owner].part_of(name.removeprefix(f"{owner}."), lambda stack: self.read(f"{owner}.{stack}"))

        split_experts((split := self.variant(read)).meta_model)
        experts = experts_in(split.meta_model)
        return split

    def value(self, name: str, tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None = None) -> Tensor:
        """What a tensor of the outline stands for. Only parameters take the type."""
        cast = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        return (self.read(name) if tensor.is_meta else tensor).to(device).to(dtype if cast and dtype else tensor.dtype)

    def _dtype_on(self, device: torch.device) -> torch.dtype | None:
        dtype = running_dtype(self.dtype, device)
        return None if dtype == self.dtype else dtype

    def block(self, index: int, device: torch.device, dtype: torch.dtype | None = None) -> nn.Module:
        """By default in the type that the model runs in on that device."""
        dtype = dtype or self._dtype_on(device)
        block = _copy_with(
            self.blocks[index], f"{self.path}.{index}", partial(self.value, device=device, dtype=dtype), self.config
        )
        return block.to(device)

    def whole(self, device: torch.device) -> Any:
        """An ordinary model, which shares no memory."""
        return _copy_with(self.meta_model, "", lambda name, tensor: self.value(name, tensor, device).clone()).to(device)

    def on(self, device: torch.device, resident: int) -> Any:
        """A model to call. The blocks after the first `resident` are read at each call, and then let go."""

        def outside(name: str, tensor: Tensor) -> Tensor:
            inside = name.startswith(f"{self.path}.")
            return tensor if inside else self.value(name, tensor, device, self._dtype_on(device))

        def visitor(index: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.block(index, device)(*args, **kwargs)

        model = _copy_with(self.meta_model, "", outside, self.config).requires_grad_(False)
        blocks = model.get_submodule(self.path)
        for index in range(len(blocks)):
            if index < resident:
                blocks[index] = self.block(index, device)
            else:
                blocks[index].forward = visitor(index)
        return model
