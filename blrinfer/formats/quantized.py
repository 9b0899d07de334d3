"""Factors in 8 or 4 bits. A packed factor is cut into groups of consecutive values, each with one scale.

Outer panels are *turned*, to [outputs, components]. Both stages then read along their depth, which tensor cores need
of 8-bit operands.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blrinfer.formats.layout import round_up
from blrinfer.formats.tlr import PackedTLR, TLRLayout

_FP8 = torch.float8_e4m3fn


class Storage(NamedTuple):
    """A value is its *level* times its group's scale. A *code* is a level as it is stored, in bytes."""

    name: str
    bits: int
    group: int | None  # None is the whole factor, which suits a type that has an exponent of its own
    lowest: int
    highest: int

    def group_size(self, values: int) -> int:
        return self.group or max(1, values)

    def groups(self, values: Tensor) -> Tensor:
        """values: [count] -> [groups, size], padded with zeros."""
        size = self.group_size(len(values))
        return pad(values, (0, round_up(len(values), size) - len(values))).view(-1, size)

    def sizes(self, values: int) -> tuple[int, int]:
        """Bytes of codes, and scales."""
        size = self.group_size(values)
        return round_up(values, size) * self.bits // 8, -(-values // size)

    def nearest(self, ratios: Tensor) -> Tensor:
        """The levels for values over their scales."""
        ratios = ratios.clamp(self.lowest, self.highest)
        return ratios.to(_FP8).to(ratios.dtype) if self.name == "fp8" else ratios.round()

    def encode(self, levels: Tensor) -> Tensor:
        levels = self.groups(levels).flatten()
        if self.bits == 8:
            return levels.to(_FP8 if self.name == "fp8" else torch.int8).view(torch.uint8)
        low, high = (levels - self.lowest).to(torch.uint8).view(-1, 2).unbind(1)
        return low | high << 4

    def decode(self, codes: Tensor, scales: Tensor, values: int) -> Tensor:
        """The packed factor, in the type of the scales."""
        if self.bits == 8:
            levels = codes.view(_FP8 if self.name == "fp8" else torch.int8)
        else:
            levels = torch.stack([codes & 15, codes >> 4], 1).view(torch.int8) + self.lowest
        return (levels.view(-1, self.group_size(values)).to(scales.dtype) * scales[:, None]).flatten()[:values]


STORAGES = {
    storage.name: storage
    for storage in (
        Storage("int8", 8, 128, -128, 127),
        Storage("fp8", 8, None, -448, 448),
        Storage("int4", 4, 64, -8, 7),
    )
}


FLOAT = "float"  # the storage of values in the model's own type


def bytes_a_value(name: str, itemsize: int) -> float:
    """With its share of a scale. `itemsize` is that of the model's type."""
    if name == FLOAT:
        return itemsize
    return STORAGES[name].bits / 8 + itemsize / (STORAGES[name].group or math.inf)


def transposed_panels(layout: TLRLayout, outer: Tensor, back: bool = False) -> Tensor:
    """The packed outer factor with each tile row's panel transposed."""
    columns = len(layout.widths)
    rows = [layout.tiles[start : start + columns] for start in range(0, len(layout.tiles), columns)]
    shapes = [(sum(tile.stored_rank for tile in row), row[0].outer_shape[1]) for row in rows]
    panels = zip(outer.split([depth * width for depth, width in shapes]), shapes, strict=True)
    return torch.cat([panel.view(shape[::-1] if back else shape).T.flatten() for panel, shape in panels])


class Codes(NamedTuple):
    """One factor."""

    codes: Tensor
    scales: Tensor


class QuantizedTLR(NamedTuple):
    layout: TLRLayout
    outer: Tensor  # codes
    inner: Tensor
    outer_scales: Tensor
    inner_scales: Tensor
    storage: Storage

    @classmethod
    def empty(cls, layout: TLRLayout, storage: Storage, like: Tensor) -> "QuantizedTLR":
        codes, scales = zip(*map(storage.sizes, (layout.outer_size, layout.inner_size)), strict=True)
        outer, inner = (like.new_empty(size, dtype=torch.uint8) for size in codes)
        return cls(layout, outer, inner, like.new_empty(scales[0]), like.new_empty(scales[1]), storage)

    def decoded(self) -> PackedTLR:
        outer = self.storage.decode(self.outer, self.outer_scales, self.layout.outer_size)
        inner = self.storage.decode(self.inner, self.inner_scales, self.layout.inner_size)
        return PackedTLR(self.layout, transposed_panels(self.layout, outer, back=True), inner)
