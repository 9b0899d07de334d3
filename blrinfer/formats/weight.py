"""A weight is a structure times a codec. Slices and joins are exact, and are made in memory: no file holds one."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.codecs import CODECS, FLOAT, Codec, Tensors
from blrinfer.formats.layout import DenseLayout, Layout, overlaps
from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import MonarchLayout, TLRLayout
from blrinfer.formats.trellis import Symbols, Trellis

STRUCTURES: dict[str, type[Layout]] = {
    own.kind: own for own in (DenseLayout, TLRLayout, MonarchLayout, BlastLayout, RotatedLayout)
}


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
        codecs = [codec if number < len(layout.coded_shapes) else FLOAT for number in range(len(ordered))]
        return cls(layout, codec, [own.encode(f, dtype or f.dtype) for own, f in zip(codecs, ordered, strict=True)])

    @classmethod
    def from_tensors(cls, layout: Layout, codec: Codec, tensors: Sequence[Tensor]) -> "Weight":
        """Return the weight whose `tensors` have these values, in their order."""
        rest = iter(tensors)
        return cls(layout, codec, [tuple(next(rest) for _ in own.suffixes) for own in codec.for_factors(layout)])

    @classmethod
    def from_record(cls, record: Mapping[str, Any], like: Tensor) -> "Weight":
        """Return the uninitialised weight that a checkpoint's record describes, with the device and type of `like`."""
        layout, codec = STRUCTURES[record["kind"]].from_record(record), CODECS[record["storage"]].from_record(record)
        layout.check_stored()
        factors = zip(codec.for_factors(layout), layout.factor_shapes.values(), strict=True)
        return cls(layout, codec, [own.empty(shape, like) for own, shape in factors])

    def to_record(self) -> dict[str, Any]:
        return {
            "kind": self.layout.kind,
            "storage": self.codec.name,
            **self.layout.to_record(),
            **self.codec.to_record(),
        }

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
        factors = zip(self.layout.factor_shapes, self.codec.for_factors(self.layout), self.stored, strict=True)
        return {name + end: part for name, own, parts in factors for end, part in zip(own.suffixes, parts, strict=True)}

    @property
    def dtype(self) -> torch.dtype:
        """The type that it computes in."""
        return next(tensor.dtype for tensor in self.stored[0] if tensor.is_floating_point())

    def factors(self) -> list[Tensor]:
        """Decode the factors."""
        factors = zip(self.codec.for_factors(self.layout), self.stored, self.layout.factor_shapes.values(), strict=True)
        decoded = [own.decode(stored, shape) for own, stored, shape in factors]
        return self.layout.by_depth(decoded, back=True) if self.codec.quantized else decoded

    def to_dense(self) -> Tensor:
        return self.layout.to_dense(self.factors())

    def slice(self, dim: int, start: int, stop: int) -> "Weight":
        """Return outputs (`dim` 0) or inputs (`dim` 1) `start:stop`. A tile that is cut keeps all its other factor."""
        _check_span(self.shape, dim, start, stop)
        return Weight(*self.codec.slice(self.layout, self.stored, dim, start, stop))

    def enclosing(self, dim: int, start: int, stop: int) -> tuple[int, int]:
        """Return the start and stop of the shortest slice that can be made and holds `start:stop`."""
        _check_span(self.shape, dim, start, stop)
        edges = self.codec.edges(self.layout, dim)
        return edges[bisect_right(edges, start) - 1], edges[bisect_left(edges, stop)]

    def _tiled(self) -> "Weight":
        """Return a dense matrix of floats as one tile, whose inner factor it is. Any other weight stays as it is."""
        if not isinstance(self.layout, DenseLayout):
            return self
        (height, width), (matrix,) = self.shape, self.stored[0]
        tile = TLRLayout((height,), (width,), ((height,),), ((height,),), "outer", math.gcd(height, 64))
        return Weight.encode(tile, [matrix.new_empty(0), matrix.flatten()])

    def stack(self, other: "Weight") -> "Weight | None":
        """Return this weight above another as one whose coded tensors are theirs end to end, or None if none is.

        Each can then be a view of the result. Any other factor, such as the input's scales, must be equal in both.
        """
        if isinstance(self.layout, DenseLayout) != isinstance(other.layout, DenseLayout):
            return None if self.codec.quantized or other.codec.quantized else self._tiled().stack(other._tiled())
        layout, codec = self.layout.stacked(other.layout), self.codec.stacked(self.layout, other.codec)
        if layout is None or codec is None or self.dtype != other.dtype:
            return None
        pairs, count = list(zip(self.stored, other.stored, strict=True)), len(layout.coded_shapes)
        if not all(torch.equal(ours, theirs) for (ours,), (theirs,) in pairs[count:]):
            return None
        coded = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs[:count]]
        return Weight(layout, codec, [*coded, *self.stored[count:]])

    def merge(self, other: "Weight") -> "Weight | None":
        """Return this weight above another as one, or None if that would take another structure or more scales."""
        if (stacked := self.stack(other)) is not None:
            return stacked
        merged = self.codec.join(self.layout, self.stored, other) if self.dtype == other.dtype else None
        return None if merged is None else Weight(*merged)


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


def trellis_weight(
    layout: RotatedLayout,
    state_bits: int,
    bits: Sequence[Sequence[int]],
    symbols: Sequence[Symbols],
    outer_scales: Tensor,
    inner_scales: Tensor,
    input_scales: Tensor,
) -> Weight:
    """Pack a trellis search's result. `symbols` has each tile's pair of padded uint8 panels, row by row."""
    codec = Trellis(state_bits, tuple(map(tuple, bits)))
    outer, inner = codec.pack(layout, symbols, outer_scales.device)
    weight = Weight(layout, codec, [(outer, outer_scales), (inner, inner_scales), (input_scales,)])
    expected = Weight.from_record(weight.to_record(), outer_scales.new_empty(0, device="meta")).tensors
    for name, tensor in weight.tensors.items():
        if (found := (tensor.dtype, *tensor.shape)) != (needed := (expected[name].dtype, *expected[name].shape)):
            raise BlrinferError(f"{name} has the type and shape {found}, and the layer needs {needed}")
    return Weight.from_tensors(layout, codec, [tensor.contiguous() for tensor in weight.tensors.values()])


def parse_key(key: str) -> tuple[Layout, Codec]:
    """Undo `Weight.key`."""
    record, fields = json.loads(key)
    return STRUCTURES[record["kind"]].from_record(record), replace(CODECS[record["storage"]], **fields)


def _check_span(shape: tuple[int, int], dim: int, start: int, stop: int) -> None:
    if not 0 <= start < stop <= shape[dim]:
        raise BlrinferError(f"the slice {start}:{stop} is not within the {shape[dim]} {('outputs', 'inputs')[dim]}")
