"""A model whose blocks are read when they are needed, so that it never has to be whole in any memory."""

import copy
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import has_offloaded_params
from torch import Tensor, nn

from blrinfer.models.checkpoint import load_complete, stored_skeleton
from blrinfer.models.devices import running_dtype
from blrinfer.models.experts import experts_in, split_experts
from blrinfer.models.opening import Source
from blrinfer.models.shards import check_shapes
from blrinfer.models.walk import find_blocks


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


class Streamed:
    """`outline` is the model with its blocks' parameters on the meta device, and `read` gives one by its full name.

    Its copies share memory with what was read, wherever that needs no conversion.
    """

    def __init__(self, outline: Any, read: Callable[[str], Tensor]) -> None:
        self.outline, self.read = outline, read
        self.path, self.blocks = blocks_path(outline), find_blocks(outline)[1]
        self.config, self.dtype = outline.config, outline.dtype

    @classmethod
    def of(cls, model: Any) -> "Streamed":
        """Of a model in memory, which is left as it is."""
        inside = {id(parameter) for parameter in find_blocks(model)[1].parameters()}
        outline = _copy_with(model, "", lambda _, tensor: tensor.to("meta") if id(tensor) in inside else tensor)
        return cls(outline.eval(), named_tensors(model).__getitem__)

    def variant(self, read: Callable[[str], Tensor]) -> "Streamed":
        """One with an outline and a config of its own, which the caller may change."""
        return Streamed(_copy_with(self.outline, "", lambda _, tensor: tensor), read)

    def with_split_experts(self) -> "Streamed":
        """The same model, with every expert's matrices as linear layers."""

        def read(name: str) -> Tensor:
            if (owner := next((owner for owner in experts if name.startswith(f"{owner}.")), None)) is None:
                return self.read(name)
            return experts[owner].part_of(name.removeprefix(f"{owner}."), lambda stack: self.read(f"{owner}.{stack}"))

        split_experts((split := self.variant(read)).outline)
        experts = experts_in(split.outline)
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
        return _copy_with(self.outline, "", lambda name, tensor: self.value(name, tensor, device).clone()).to(device)

    def on(self, device: torch.device, resident: int) -> Any:
        """A model to call. The blocks after the first `resident` are read at each call, and then let go."""

        def outside(name: str, tensor: Tensor) -> Tensor:
            inside = name.startswith(f"{self.path}.")
            return tensor if inside else self.value(name, tensor, device, self._dtype_on(device))

        def visitor(index: int) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.block(index, device)(*args, **kwargs)

        model = _copy_with(self.outline, "", outside, self.config).requires_grad_(False)
        blocks = model.get_submodule(self.path)
        for index in range(len(blocks)):
            if index < resident:
                blocks[index] = self.block(index, device)
            else:
                blocks[index].forward = visitor(index)
        return model


def _blocks_on_disk(model: nn.Module) -> dict[str, str]:
    """A device map that leaves the blocks in their files, and puts all else on the host."""
    places, parents = {(path := blocks_path(model)): "disk"}, path.split(".")
    for depth, step in enumerate(parents):
        parent = model.get_submodule(".".join(parents[:depth]))
        own = chain(parent.named_children(), parent.named_parameters(recurse=False), parent.named_buffers("", False))
        places |= {".".join([*parents[:depth], name]): "cpu" for name, _ in own if name != step}
    return places


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    earlier, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = earlier


@contextmanager
def opened(source: Source, scratch: Path | None = None) -> Iterator[Streamed]:
    """A stored model. Weights that transformers rearranges as it loads, such as experts, pass through `scratch`."""
    with tempfile.TemporaryDirectory(prefix="rearranged-", dir=scratch) as folder:
        places = _blocks_on_disk(stored_skeleton(source))
        with _quiet("accelerate.big_modeling"):  # it warns that weights are on disk
            model = load_complete(source, device_map=places, offload_folder=folder)
        weights = next(filter(has_offloaded_params, model.modules()))._hf_hook.weights_map.dataset
        on_disk = {name: tensor for name, tensor in model.named_parameters() if tensor.is_meta}
        check_shapes(on_disk, {name: tuple(weights[name].shape) for name in on_disk if name in weights.index})
        remove_hook_from_module(model, recurse=True)
        del model.hf_device_map
        for module in model.modules():
            # accelerate leaves each a bound method of its own, and that cycle would keep a block's copies in memory.
            vars(module).pop("forward", None)
        yield Streamed(model, weights.__getitem__)
