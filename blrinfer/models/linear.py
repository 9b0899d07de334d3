"""The compressed Linear layers, one for each structure."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.quantized import FLOAT, STORAGES, Codes, QuantizedTLR
from blrinfer.formats.tlr import PackedTLR, TLRLayout
from blrinfer.kernels.blast.linear import backend_for, blast_linear
from blrinfer.kernels.dispatch import Plan, plan_for
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.linear import tlr_linear
from blrinfer.kernels.quantized.dispatch import key_of, quantized_plan_for
from blrinfer.kernels.quantized.linear import quantized_linear

Matrix = PackedTLR | QuantizedTLR | Blast


class CompressedLinear(nn.Module):
    """`x @ W.T + bias`, with W held as factors and never as a dense matrix."""

    KIND: ClassVar[str]
    STORAGES: ClassVar[tuple[str, ...]] = (FLOAT,)
    weight: Tensor

    def __init__(self, matrix: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.layout, self.storage, like = matrix.layout, FLOAT, matrix.outer
        self.out_features, self.in_features = matrix.layout.shape
        self.outer, self.inner = (nn.Parameter(part, part.is_floating_point()) for part in (matrix.outer, matrix.inner))
        if isinstance(matrix, QuantizedTLR):
            self.storage, like = matrix.storage.name, matrix.outer_scales
            self.outer_scales, self.inner_scales = nn.Parameter(matrix.outer_scales), nn.Parameter(matrix.inner_scales)
        self.bias = None if bias is None else nn.Parameter(bias)
        # Without blrinfer, transformers would fill a missing weight with random values. One of the wrong
        # shape makes it stop. Some models also read their layers' weight for its type and device.
        self.register_buffer("weight", like.new_empty(0))

    @property
    def dtype(self) -> torch.dtype:
        """The one that it computes in."""
        return (self.outer if self.storage == FLOAT else self.outer_scales).dtype

    @classmethod
    def from_record(cls, record: Mapping[str, Any], weight: Tensor, bias: bool) -> Self:
        """A layer on the meta device, to take the place of one with the given weight [out, in]."""
        like = weight.new_empty(len(weight), device="meta")
        matrix = cls._empty(record, like)
        matrix.layout.check_stored()
        if matrix.layout.shape != weight.shape:
            raise BlrinferError(f"its tiles cover {matrix.layout.shape}, and the layer is {tuple(weight.shape)}")
        return cls(matrix, like if bias else None)

    @staticmethod
    def _empty(record: Mapping[str, Any], like: Tensor) -> Matrix:
        raise NotImplementedError

    def to_record(self) -> dict[str, Any]:
        return {"kind": self.KIND, "storage": self.storage, **self.layout.to_record()}

    @property
    def matrix(self) -> PackedTLR | Blast:
        raise NotImplementedError

    def tile_summary(self) -> dict[str, Any]:
        """`ranks`, as a table, and `tiles`, a count of each kind."""
        raise NotImplementedError

    def kernels(self, tokens: int) -> tuple[str, ...]:
        """The back end of each stage, at this token count."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        rows, columns = self.layout.grid
        keep = self.layout.values / (self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"grid={rows}x{columns}, keep={keep:.3f}, storage={self.storage}, bias={self.bias is not None}"
        )


class TLRLinear(CompressedLinear):
    KIND = "tlr"
    STORAGES = (FLOAT, *STORAGES)
    layout: TLRLayout

    def __init__(self, matrix: PackedTLR | QuantizedTLR, bias: Tensor | None) -> None:
        super().__init__(matrix, bias)
        self._key = matrix.layout.key if isinstance(matrix, PackedTLR) else key_of(matrix.layout, matrix.storage)
        # Not a buffer: loaders leave those uninitialised or offload them, and kernels trust this one.
        self._table = self._plan.new_table("cpu")
        self.place_table()

    @staticmethod
    def _empty(record: Mapping[str, Any], like: Tensor) -> PackedTLR | QuantizedTLR:
        layout = TLRLayout.from_record(record)
        if record["storage"] != FLOAT:
            return QuantizedTLR.empty(layout, STORAGES[record["storage"]], like)
        return PackedTLR(layout, like.new_empty(layout.outer_size), like.new_empty(layout.inner_size))

    @property
    def _plan(self) -> Plan:
        return plan_for(self._key) if self.storage == FLOAT else quantized_plan_for(self._key)

    @property
    def matrix(self) -> PackedTLR:
        if self.storage == FLOAT:
            return PackedTLR(self.layout, self.outer, self.inner)
        scales = self.outer_scales, self.inner_scales
        return QuantizedTLR(self.layout, self.outer, self.inner, *scales, STORAGES[self.storage]).decoded()

    def tile_summary(self) -> dict[str, Any]:
        kinds = Counter(tile.kind for tile in self.layout.tiles)
        return {"ranks": [list(row) for row in self.layout.ranks], "tiles": dict(kinds)}

    def kernels(self, tokens: int) -> tuple[str, ...]:
        count = min(tokens, self._plan.run_length(self.dtype.itemsize))
        return self._plan.route(count, self.outer.device, self.dtype, self.bias is not None).names

    def place_table(self) -> None:
        """Put the kernels' table beside the factors now, so that no call has to copy it."""
        if not self.outer.is_meta:
            self._table = self._table.to(self.outer.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.place_table()
        return self

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features] -> [..., out_features]"""
        table = self._table
        if table.device != x.device:
            table = table.to(x.device)
            if not x.is_meta:  # the factors were offloaded, and have come to the input's device for this call
                self._table = table
        if self.storage == FLOAT:
            return tlr_linear(x, self.outer, self.inner, self.bias, table, self._key)
        outer, inner = Codes(self.outer, self.outer_scales), Codes(self.inner, self.inner_scales)
        return quantized_linear(x, outer, inner, self.bias, table, self._key)


class MonarchLinear(TLRLinear):
    """TLR with one rank for all tiles."""

    KIND = "monarch"

    def __init__(self, matrix: PackedTLR | QuantizedTLR, bias: Tensor | None) -> None:
        if len({tile.rank for tile in matrix.layout.tiles}) > 1 or any(map(any, matrix.layout.pivots)):
            raise BlrinferError("a Monarch layer has one rank for all tiles, and no pivots")
        super().__init__(matrix, bias)


class BlastLinear(CompressedLinear):
    KIND = "blast"
    layout: BlastLayout

    def __init__(self, matrix: Blast, bias: Tensor | None) -> None:
        super().__init__(matrix, bias)
        self.mixing = nn.Parameter(matrix.mixing)

    @staticmethod
    def _empty(record: Mapping[str, Any], like: Tensor) -> Blast:
        return Blast(*map(like.new_empty, BlastLayout.from_record(record).factor_shapes.values()))

    @property
    def matrix(self) -> Blast:
        return Blast(self.outer, self.inner, self.mixing)

    def tile_summary(self) -> dict[str, Any]:
        return {"ranks": [[self.layout.rank]], "tiles": {"blast": self.layout.rows * self.layout.columns}}

    def kernels(self, tokens: int) -> tuple[str, ...]:
        variant = Variant(self.outer.device, self.outer.dtype, self.bias is not None)
        return (f"blast-{backend_for(self.layout, variant)}",) * 2

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., in_features] -> [..., out_features]"""
        return blast_linear(x, self.outer, self.inner, self.mixing, self.bias)


KINDS: dict[str, type[CompressedLinear]] = {kind.KIND: kind for kind in (TLRLinear, MonarchLinear, BlastLinear)}
