"""A weight is a structure times a codec. Slices and joins are exact, and are made in memory: no file holds one."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.codecs import CODECS, FLOAT, Codec, Tensors
from blrinfer.formats.layout import DenseLayout, Layout, overlaps
from blrinfer.formats.tlr import MonarchLayout, TLRLayout

STRUCTURES: dict[str, type[Layout]] = {own.kind: own for own in (DenseLayout, TLRLayout, MonarchLayout, BlastLayout)}


class Weight(NamedTuple):
    """A matrix [out, in]. `stored` has the codec's tensors for each of the layout's factors."""

    layout: Layout
    codec: Codec
    stored: Sequence[Tensors]

    @classmethod
    def encode(
        cls, layout: Layout, factors: Sequence[Tensor], codec: Codec = FLOAT, dtype: torch.dtype | None = None
    ) -> "Weight":
        """Store the factors, each value at its nearest level, for a model of `dtype`: by default their own type."""
        ordered = layout.by_depth(factors) if codec.quantized else factors
        return cls(layout, codec, [codec.encode(factor, dtype or factor.dtype) for factor in ordered])

    @classmethod
    def from_tensors(cls, layout: Layout, codec: Codec, tensors: Sequence[Tensor]) -> "Weight":
        """Return the weight whose `tensors` have these values, in their order."""
        count = len(codec.suffixes)
        return cls(layout, codec, [tuple(tensors[start : start + count]) for start in range(0, len(tensors), count)])

    @classmethod
    def from_record(cls, record: Mapping[str, Any], like: Tensor) -> "Weight":
        """Return the uninitialised weight that a checkpoint's record describes, with the device and type of `like`."""
        layout, codec = STRUCTURES[record["kind"]].from_record(record), CODECS[record["storage"]]
        layout.check_stored()
        return cls(layout, codec, [codec.empty(shape, like) for shape in layout.factor_shapes.values()])

    def to_record(self) -> dict[str, Any]:
        return {"kind": self.layout.kind, "storage": self.codec.name, **self.layout.to_record()}

    @property
    def key(self) -> str:
        """The layout and the codec as a string, which a torch operator can take as an argument."""
        return json.dumps([self.to_record(), asdict(self.codec)], separators=(",", ":"))

    @property
    def shape(self) -> tuple[int, int]:
        return self.layout.shape

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The stored tensors, by their names in a layer."""
        factors = zip(self.layout.factor_shapes, self.stored, strict=True)
        return {name + end: part for name, own in factors for end, part in zip(self.codec.suffixes, own, strict=True)}

    @property
    def dtype(self) -> torch.dtype:
        """The type that it computes in."""
        return next(tensor.dtype for tensor in self.stored[0] if tensor.is_floating_point())

    def factors(self) -> list[Tensor]:
        """Decode the factors."""
        return self._in_layout_order(map(self.codec.decode, self.stored, self.layout.factor_shapes.values()))

    def to_dense(self) -> Tensor:
        return self.layout.to_dense(self.factors())

    def slice(self, dim: int, start: int, stop: int) -> "Weight":
        """Return outputs (`dim` 0) or inputs (`dim` 1) `start:stop`. A tile that is cut keeps all its other factor."""
        _check_span(self.shape, dim, start, stop)
        return self._collapse([self.layout.slice(factors, dim, start, stop) for factors in self._expand()])

    def _in_layout_order(self, factors: Iterable[Tensor]) -> list[Tensor]:
        return self.layout.by_depth(list(factors), back=True) if self.codec.quantized else list(factors)

    def _expand(self) -> list[list[Tensor]]:
        """Return a list of factors for each kind of tensor that the codec expands to, such as levels and scales."""
        expanded = map(self.codec.expand, self.stored, self.layout.factor_shapes.values())
        return [self._in_layout_order(factors) for factors in zip(*expanded, strict=True)]

    def _collapse(self, moved: Sequence[tuple[Layout, list[Tensor]]]) -> "Weight":
        ordered = [layout.by_depth(factors) if self.codec.quantized else factors for layout, factors in moved]
        return Weight(moved[0][0], *self.codec.collapse(list(zip(*ordered, strict=True))))

    def merge(self, other: "Weight") -> "Weight | None":
        """Return this weight above another as one, or None if that would take another structure or more scales."""
        if (self.codec, self.dtype) != (other.codec, other.dtype):
            return None
        pairs = zip(self._expand(), other._expand(), strict=True)
        moved = [self.layout.join(ours, other.layout, theirs) for ours, theirs in pairs]
        return merged if moved[0] and (merged := self._collapse(moved)).codec == self.codec else None


class JoinedWeight(NamedTuple):
    """Weights that read one input and cannot merge, with their outputs one after another."""

    members: Sequence[Weight]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(member.shape[0] for member in self.members), self.members[0].shape[1]

    def to_dense(self) -> Tensor:
        return torch.cat([member.to_dense() for member in self.members])

    def slice(self, dim: int, start: int, stop: int) -> "Weight | JoinedWeight":
        _check_span(self.shape, dim, start, stop)
        if dim:
            return join([member.slice(1, start, stop) for member in self.members])
        spans = overlaps([member.shape[0] for member in self.members], start, stop)
        return join([self.members[number].slice(0, span.start, span.stop) for number, span in spans.items()])


def join(weights: Sequence[Weight | JoinedWeight]) -> Weight | JoinedWeight:
    """Join weights that read one input, such as q, k and v. Neighbours merge where they can, and then run as one."""
    if len(widths := {weight.shape[1] for weight in weights}) != 1:
        raise BlrinferError(f"weights that are joined must take one number of inputs, and these take {sorted(widths)}")
    members: list[Weight] = []
    for member in (own for weight in weights for own in getattr(weight, "members", [weight])):
        merged = members[-1].merge(member) if members else None
        members = [*members, member] if merged is None else [*members[:-1], merged]
    return members[0] if len(members) == 1 else JoinedWeight(members)


def parse_key(key: str) -> tuple[Layout, Codec]:
    """Undo `Weight.key`."""
    record, fields = json.loads(key)
    return STRUCTURES[record["kind"]].from_record(record), replace(CODECS[record["storage"]], **fields)


def _check_span(shape: tuple[int, int], dim: int, start: int, stop: int) -> None:
    if not 0 <= start < stop <= shape[dim]:
        raise BlrinferError(f"the slice {start}:{stop} is not within the {shape[dim]} {('outputs', 'inputs')[dim]}")
