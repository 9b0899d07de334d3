"""A model whose blocks are read when they are needed, so that it never has to be whole in any memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blrinfer.compat import disable_fused_encoder
from blrinfer.models.devices import running_dtype
from blrinfer.models.experts import experts_in, split_experts
from blrinfer.models.layers import copy_module, find_towers, named_tensors, select_towers, target_towers


def tower_paths(model: nn.Module) -> list[str]:
    """Return the full names of the target towers. A plain module may have none."""
    names = {id(module): name for name, module in model.named_modules()}
    return [names[id(tower)] for tower in target_towers(model).values()] if find_towers(model) else []


class StreamedModel:
    """`meta_model` has at least its blocks' parameters on the meta device, and `read` returns one by its full name.

    The copies that it makes share memory with what was read, wherever that needs no conversion.
    """

    def __init__(self, meta_model: Any, read: Callable[[str], Tensor]) -> None:
        self.meta_model, self.read = meta_model, read
        self.paths: list[str] = []  # the full name of each block, through all the target towers
        self.towers: list[range] = []  # each tower's indices among those
        for tower in tower_paths(meta_model):
            start = len(self.paths)
            self.paths += [f"{tower}.{number}" for number in range(len(meta_model.get_submodule(tower)))]
            self.towers.append(range(start, len(self.paths)))
        self.blocks = nn.ModuleList(map(meta_model.get_submodule, self.paths))
        self.config: Any = meta_model.config if isinstance(meta_model, PreTrainedModel) else None
        self.dtype = next(parameter.dtype for parameter in meta_model.parameters() if parameter.is_floating_point())

    @classmethod
    def of(cls, model: Any) -> "StreamedModel":
        """Wrap a model that is in memory, and leave it as it is."""
        owners = target_towers(model).values() if isinstance(model, PreTrainedModel) else [model]
        lazy = {id(parameter) for owner in owners for parameter in owner.parameters()}

        def value(_: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, nn.Parameter):
                return tensor.clone()  # a forward pass may write to a buffer
            return tensor.to("meta") if id(tensor) in lazy else tensor

        disable_fused_encoder(meta_model := copy_module(model, value).eval())
        return cls(meta_model, named_tensors(model).__getitem__)

    def variant(self, read: Callable[[str], Tensor]) -> "StreamedModel":
        """Return one with a meta model and a config of its own, which the caller may change."""
        return StreamedModel(copy_module(self.meta_model), read)

    def with_towers(self, names: Sequence[str]) -> "StreamedModel":
        """Return the same model with these towers as its targets."""
        select_towers(chosen := copy_module(self.meta_model), names)
        lazy = {id(parameter) for tower in target_towers(chosen).values() for parameter in tower.parameters()}
        tensors, meta_model = (
            named_tensors(chosen),
            copy_module(chosen, lambda _, t: t.to("meta") if id(t) in lazy else t),
        )
        return StreamedModel(meta_model, lambda name: self.value(name, tensors[name], None))

    def with_split_experts(self) -> "StreamedModel":
        """Return the same model with every expert's matrices as linear layers."""

        def read(name: str) -> Tensor:
            if (owner := next((owner for owner in experts if name.startswith(f"{owner}.")), None)) is None:
                return self.read(name)
            return experts[owner].part_of(name.removeprefix(f"{owner}."), lambda stack: self.read(f"{owner}.{stack}"))

        split_experts((split := self.variant(read)).meta_model)
        experts = experts_in(split.meta_model)
        return split

    def index_of(self, name: str) -> int | None:
        """Return the index of the block that holds the tensor of that full name, if one does."""
        return next((index for index, path in enumerate(self.paths) if name.startswith(f"{path}.")), None)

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
        return copy_module(self.blocks[index], values, self.paths[index], self.config).to(device)

    def whole(self, device: torch.device) -> Any:
        """Return an ordinary model, which shares no memory."""
        return copy_module(self.meta_model, lambda name, tensor: self.value(name, tensor, device).clone()).to(device)

    def on(self, device: torch.device, resident: int, dtype: torch.dtype | None = None) -> Any:
        """Return a model to call. The blocks after the first `resident` are read at each call, and then let go."""

        def outside(name: str, tensor: Tensor) -> Tensor:
            return tensor if name.startswith(inside) else self._values_on(device, dtype)(name, tensor)

        def reading(index: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.block(index, device, dtype).requires_grad_(False)(*args, **kwargs)

        inside = tuple(f"{path}." for path in self.paths)
        model = copy_module(self.meta_model, outside, shared=self.config).requires_grad_(False)
        for index, path in enumerate(self.paths):
            if index < resident:
                model.set_submodule(path, self.block(index, device, dtype))
            else:
                model.get_submodule(path).forward = reading(index)
        return model
