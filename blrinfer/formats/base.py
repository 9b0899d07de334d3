"""What every codec has in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from blrinfer.formats.layout import Layout

Tensors = tuple[Tensor, ...]
Rounder = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]  # (each value's scale, `nearest`) -> levels
Parts = tuple[Layout, "Codec", Sequence[Tensors]]  # the fields of a `Weight`


@dataclass(frozen=True)
class Codec:
    """The codec that stores values as they are, in the model's own type. Every other one is a subclass."""

    name: ClassVar[str] = "float"  # its `storage` in a checkpoint
    suffixes: ClassVar[tuple[str, ...]] = ("",)  # after a factor's name, for each tensor that stores it
    quantized: ClassVar[bool] = False  # if so, factors are stored in the order of `Layout.by_depth`
    expected_error: ClassVar[float] = 0.0  # squared, over the values' mean square, as measured on SmolLM2-135M
    allows_pivots: ClassVar[bool] = True  # a pivoted basis amplifies that error
    automatic: ClassVar[bool] = True  # whether the allocator may choose it unasked
    searched: ClassVar[bool] = False  # if so, the converter searches for its codes, and `encode` cannot make them

    def for_factor(self, layout: Layout, number: int) -> "Codec":
        """Return the codec that stores the layout's numbered factor."""
        return self if number < len(layout.coded_shapes) else FLOAT

    def for_factors(self, layout: Layout) -> list["Codec"]:
        return [self.for_factor(layout, number) for number in range(len(layout.factor_shapes))]

    def to_record(self) -> dict[str, Any]:
        """Return the fields that a layer's record has beside `storage`."""
        return {}

    def from_record(self, record: Mapping[str, Any]) -> "Codec":
        """Return this codec with the fields of a layer's record."""
        return self

    def bytes_per_value(self, itemsize: int) -> float:
        """Return the size of one value, with its share of any scale. `itemsize` is that of the model's type."""
        return itemsize

    def empty(self, shape: tuple[int, ...], like: Tensor) -> Tensors:
        """Return uninitialised tensors for a factor, on the device of `like` and for a model of its type."""
        return (like.new_empty(shape),)

    def encode(self, values: Tensor, dtype: torch.dtype, rounder: Rounder | None = None) -> Tensors:
        """Return the tensors that store a factor. A `rounder` chooses the levels, in place of the nearest ones."""
        return (values.to(dtype).contiguous(),)

    def decode(self, stored: Tensors, shape: tuple[int, ...]) -> Tensor:
        """Return the factor in the model's type, with a gradient for each floating-point tensor."""
        return stored[0]

    def expand(self, stored: Tensors, shape: tuple[int, ...]) -> Tensors:
        """Return tensors of the factor's shape whose entries at one place determine the value there."""
        return stored

    def collapse(self, factors: Sequence[Tensors]) -> tuple["Codec", list[Tensors]]:
        """Undo `expand` for a matrix whose values have moved, with no new rounding. The codec may have to change."""
        return self, [(values.contiguous(),) for (values,) in factors]

    def edges(self, layout: Layout, dim: int) -> Sequence[int]:
        """Return those of the layout's edges at which its codes can be sliced."""
        return layout.edges(dim)

    def slice(self, layout: Layout, stored: Sequence[Tensors], dim: int, start: int, stop: int) -> Parts:
        """Return outputs (`dim` 0) or inputs (`dim` 1) `start:stop` of a weight, with no new rounding."""
        return self._collapse_all([layout.slice(own, dim, start, stop) for own in self._expand_all(layout, stored)])

    def join(self, layout: Layout, stored: Sequence[Tensors], other: Parts) -> Parts | None:
        """Return one weight above another as one, or None if that would take another structure or more scales."""
        if other[1] != self:
            return None
        pairs = zip(self._expand_all(layout, stored), self._expand_all(other[0], other[2]), strict=True)
        moved = [layout.join(ours, other[0], theirs) for ours, theirs in pairs]
        return merged if moved[0] and (merged := self._collapse_all(moved))[1] == self else None

    def stacked(self, layout: Layout, other: "Codec") -> "Codec | None":
        """Return the codec that reads the tensors of a layout and then those of another weight as one, if any does."""
        return self if other == self and not self.quantized else None

    def _expand_all(self, layout: Layout, stored: Sequence[Tensors]) -> list[list[Tensor]]:
        """Return a list of factors for each kind of tensor that `expand` gives, such as levels and scales."""
        plain = [values for (values,) in stored[len(layout.coded_shapes) :]]
        kinds = ([*coded, *plain] for coded in zip(*map(self.expand, stored, layout.coded_shapes), strict=True))
        return [layout.by_depth(factors, back=True) if self.quantized else factors for factors in kinds]

    def _collapse_all(self, moved: Sequence[tuple[Layout, list[Tensor]]]) -> Parts:
        ordered = [own.by_depth(factors) if self.quantized else factors for own, factors in moved]
        count = len((layout := moved[0][0]).coded_shapes)
        codec, stored = self.collapse(list(zip(*ordered, strict=True))[:count])
        return layout, codec, [*stored, *((values.clone(),) for values in ordered[0][count:])]


FLOAT = Codec()
