"""Codecs: how the values of one factor are stored. A new one is a class here, and an entry in `CODECS`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from blrinfer.formats.base import FLOAT, Codec, Rounder, Tensors
from blrinfer.formats.layout import Layout
from blrinfer.formats.trellis import Trellis

__all__ = ["CODECS", "FLOAT", "Codec", "Fp8", "Int4", "Int8", "Rounder", "ScalarCodec", "Tensors"]


@dataclass(frozen=True)
class ScalarCodec(Codec, ABC):
    """Scalar quantization: a value is its *level* times the scale of its group of consecutive values.

    *Codes* are the levels as they are stored, in bytes.
    """

    suffixes = ("", "_scales")
    quantized = True
    bits: ClassVar[int]
    lowest: ClassVar[int]
    highest: ClassVar[int]
    headroom: ClassVar[float] = 1.0  # over a group's largest value, for what error feedback adds to it
    clips: ClassVar[tuple[float, ...]] = (1.0,)  # shares of that value to try as the end of the range
    in_order: ClassVar[bool] = False  # whether each group's codes simply follow those of the one before

    group: int | None  # None is the whole factor, which suits levels that have an exponent of their own

    @abstractmethod
    def pack(self, levels: Tensor) -> Tensor:
        """Return uint8 codes for levels [count], which fill whole bytes."""

    @abstractmethod
    def unpack(self, codes: Tensor) -> Tensor:
        """Undo `pack`. The levels may have any type that holds them."""

    def nearest(self, ratios: Tensor) -> Tensor:
        """Return the nearest levels to values that have been divided by their scales."""
        return ratios.clamp(self.lowest, self.highest).round()

    def group_size(self, count: int) -> int:
        return self.group or max(1, count)

    def bytes_per_value(self, itemsize: int) -> float:
        return self.bits / 8 + itemsize / (self.group or math.inf)

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensors:
        groups = -(-math.prod(shape) // (size := self.group_size(math.prod(shape))))
        return like.new_empty(-(-groups * size * self.bits // 8), dtype=torch.uint8), like.new_empty(groups)

    def _groups(self, values: Tensor) -> Tensor:
        size = self.group_size(values.numel())
        return pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)

    def _codes(self, levels: Tensor) -> Tensor:
        levels = self._groups(levels).flatten()
        return self.pack(pad(levels, (0, -len(levels) % (8 // math.gcd(8, self.bits)))))

    def _per_value(self, scales: Tensor, shape: tuple[int, ...]) -> Tensor:
        return scales.repeat_interleave(self.group_size(math.prod(shape)))[: math.prod(shape)].view(shape)

    def _scales(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Each scale's sign gives its group's largest value the lowest level, which has no opposite."""
        groups = self._groups(values)
        largest = groups.gather(1, groups.abs().argmax(1, keepdim=True)) * (self.headroom / self.lowest)
        tiny, trials, errors = torch.finfo(dtype).tiny * torch.finfo(dtype).eps, [], []
        for clip in self.clips:
            scales = (clip * largest).to(dtype).float()
            trials.append(scales := torch.where(scales.abs() > 1e-30, scales, max(tiny, 1e-30)).to(dtype).float())
            errors.append((self.nearest(groups / scales) * scales - groups).square().sum(1, keepdim=True))
        return torch.cat(trials, 1).gather(1, torch.cat(errors, 1).argmin(1, keepdim=True))[:, 0].to(dtype)

    def encode(self, values: Tensor, dtype: torch.dtype, rounder: Rounder | None = None) -> Tensors:
        each = self._per_value((scales := self._scales(values, dtype)).float(), values.shape)
        return self._codes(rounder(each, self.nearest) if rounder else self.nearest(values / each)), scales

    def decode(self, stored: Tensors, shape: tuple[int, ...]) -> Tensor:
        (codes, scales), size = stored, self.group_size(math.prod(shape))
        levels = self.unpack(codes)[: len(scales) * size].view(-1, size).to(scales.dtype)
        return (levels * scales[:, None]).flatten()[: math.prod(shape)].view(shape)

    def expand(self, stored: Tensors, shape: tuple[int, ...]) -> Tensors:
        return self.unpack(stored[0])[: math.prod(shape)].float().view(shape), self._per_value(stored[1], shape)

    def stacked(self, layout: Layout, other: Codec) -> Codec | None:
        whole_groups = self.group and not any(math.prod(shape) % self.group for shape in layout.coded_shapes)
        return self if other == self and self.in_order and whole_groups and self.group_size(0) % 8 == 0 else None

    def collapse(self, factors: Sequence[Tensors]) -> tuple[Codec, list[Tensors]]:
        """Groups shrink until none holds two scales."""
        scales = [each.flatten() for _, each in factors]
        changes = torch.cat([(each[1:] != each[:-1]).nonzero()[:, 0] + 1 for each in scales])
        codec = replace(self, group=math.gcd(self.group or 0, *changes.tolist()) or None)
        pairs = zip(factors, scales, strict=True)
        return codec, [(codec._codes(own[0]), each[:: codec.group_size(len(each))].clone()) for own, each in pairs]


class Int8(ScalarCodec):
    name, bits, lowest, highest = "int8", 8, -128, 127
    expected_error, headroom, in_order = 4.5e-5, 1.03, True

    def pack(self, levels: Tensor) -> Tensor:
        return levels.to(torch.int8).view(torch.uint8)

    def unpack(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8)


class Fp8(ScalarCodec):
    """E4M3. It is for speed: int8 is as small, and ten times as exact."""

    name, bits, lowest, highest = "fp8", 8, -448, 448
    expected_error, headroom, automatic = 5e-4, 2.0, False

    def nearest(self, ratios: Tensor) -> Tensor:
        return ratios.clamp(self.lowest, self.highest).to(torch.float8_e4m3fn).to(ratios.dtype)

    def pack(self, levels: Tensor) -> Tensor:
        return levels.to(torch.float8_e4m3fn).view(torch.uint8)

    def unpack(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn)


class Int4(ScalarCodec):
    name, bits, lowest, highest = "int4", 4, -8, 7
    expected_error, clips, allows_pivots, in_order = 9e-3, (1.0, 0.95, 0.9, 0.85), False, True

    def pack(self, levels: Tensor) -> Tensor:
        low, high = (levels - self.lowest).to(torch.uint8).view(-1, 2).unbind(1)
        return low | high << 4

    def unpack(self, codes: Tensor) -> Tensor:
        return torch.stack([codes & 15, codes >> 4], 1).flatten().view(torch.int8) + self.lowest


CODECS: dict[str, Codec] = {codec.name: codec for codec in (FLOAT, Int8(128), Fp8(None), Int4(64), Trellis())}
