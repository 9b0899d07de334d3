"""The sizes from which a language model's need of memory follows. They come from its structure, not its weights."""

from typing import Any, NamedTuple

import torch

from blrinfer.models.devices import running_dtype
from blrinfer.models.layer import CompressedLinear
from blrinfer.models.walk import find_blocks, is_dense, shape_of


class Footprint(NamedTuple):
    """Counts of values."""

    blocks: int
    block: int  # in the largest
    ends: int  # outside the blocks
    layers: list[tuple[int, int]]  # the largest block's linear layers, [out, in]
    hidden: int
    vocabulary: int
    itemsize: int  # of the type that it runs in

    @property
    def widest(self) -> int:
        return max(map(max, self.layers))

    @property
    def bytes(self) -> int:
        return (self.blocks * self.block + self.ends) * self.itemsize


def _values(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def footprint(model: Any, device: torch.device) -> Footprint:
    blocks, config = find_blocks(model)[1], model.config.get_text_config()
    largest, dtype = max(blocks, key=_values), running_dtype(model.dtype, device) or torch.float32
    layers = [shape_of(layer) for layer in largest.modules() if is_dense(layer) or isinstance(layer, CompressedLinear)]
    ends = _values(model) - _values(blocks)
    return Footprint(len(blocks), _values(largest), ends, layers, config.hidden_size, config.vocab_size, dtype.itemsize)
