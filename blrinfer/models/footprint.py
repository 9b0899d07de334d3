"""The sizes that determine how much memory a language model needs. Its meta model is enough to find them."""

from typing import Any, NamedTuple

import torch

from blrinfer.models.devices import running_dtype
from blrinfer.models.layers import find_blocks, is_dense, shape_of
from blrinfer.models.linear import CompressedLinear


class Footprint(NamedTuple):
    blocks: int
    block: int  # values in the largest
    block_bytes: int
    end_bytes: int  # outside the blocks
    layers: list[tuple[int, int]]  # the largest block's linear layers, [out, in]
    hidden: int
    vocabulary: int
    itemsize: int  # of the type that it runs in

    @property
    def widest(self) -> int:
        return max(map(max, self.layers))

    @property
    def bytes(self) -> int:
        return self.blocks * self.block_bytes + self.end_bytes


def footprint(model: Any, device: torch.device) -> Footprint:
    blocks, config = find_blocks(model)[1], model.config.get_text_config()
    itemsize = (running_dtype(model.dtype, device) or torch.float32).itemsize

    def bytes_of(module: Any) -> int:
        return sum(p.numel() * itemsize if p.is_floating_point() else p.nbytes for p in module.parameters())

    largest = max(blocks, key=bytes_of)
    layers = [shape_of(layer) for layer in largest.modules() if is_dense(layer) or isinstance(layer, CompressedLinear)]
    sizes = sum(p.numel() for p in largest.parameters()), bytes_of(largest), bytes_of(model) - bytes_of(blocks)
    return Footprint(len(blocks), *sizes, layers, config.hidden_size, config.vocab_size, itemsize)
