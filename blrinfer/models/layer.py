"""The compressed Linear layers, one for each structure."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.layout import TLRLayout
from blrinfer.formats.packing import PackedTLR
from blrinfer.kernels.blast.linear import backend_for, blast_linear
from blrinfer.kernels.dispatch import plan_for
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.linear import tlr_linear


class CompressedLinear(nn.Module):
    """`x @ W.T + bias`, with W held as factors and never as a dense matrix."""

    KIND: ClassVar[str]
    weight: Tensor

    def __init__(self, matrix: PackedTLR | Blast, bias: Tensor | None) -> None:
        super().__init__()
        self.layout = matrix.layout
        self.out_features, self.in_features = matrix.layout.shape
        self.outer, self.inner = nn.Parameter(matrix.outer), nn.Parameter(matrix.inner)
        self.bias = None if bias is None else nn.Parameter(bias)
        # Without blrinfer, transformers would fill a missing weight with random values. One of the wrong
        # shape makes it stop. Some models also read their layers' weight for its type and device.
        self.register_buffer("weight", matrix.outer.new_empty(0))

    @classmethod
    def from_record(cls, record: Mapping[str, Any], weight: Tensor, bias: bool) -> Self:
        """A layer on the meta device, to take the place of one with the given weight [out, in]."""
        like = weight.new_empty(len(weight), device="meta")
        matrix = cls._empty(record, like)
        if matrix.layout.shape != weight.shape:
            raise BlrinferError(f"its tiles cover {matrix.layout.shape}, and the layer is {tuple(weight.shape)}")
        return cls(matrix, like if bias else None)

    @staticmethod
    def _empty(record: Mapping[str, Any], like: Tensor) -> PackedTLR | Blast:
        raise NotImplementedError

    def to_record(self) -> dict[str, Any]:
        return {"kind": self.KIND, "storage": "float", **self.layout.to_record()}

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
            f"grid={rows}x{columns}, keep={keep:.3f}, bias={self.bias is not None}"
        )


class TLRLinear(CompressedLinear):
    KIND = "tlr"
    layout: TLRLayout

    def __init__(self, matrix: PackedTLR, bias: Tensor | None) -> None:
        super().__init__(matrix, bias)
        self._key = matrix.layout.key
        # Not a buffer: loaders leave those uninitialised or offload them, and kernels trust this one.
        self._table = plan_for(self._key).new_table("cpu")
        self.place_table()

    @staticmethod
    def _empty(record: Mapping[str, Any], like: Tensor) -> PackedTLR:
        layout = TLRLayout.from_record(record)
        return PackedTLR(layout, like.new_empty(layout.outer_size), like.new_empty(layout.inner_size))

    @property
    def matrix(self) -> PackedTLR:
        return PackedTLR(self.layout, self.outer, self.inner)

    def tile_summary(self) -> dict[str, Any]:
        kinds = Counter(tile.kind for tile in self.layout.tiles)
        return {"ranks": [list(row) for row in self.layout.ranks], "tiles": dict(kinds)}

    def kernels(self, tokens: int) -> tuple[str, ...]:
        plan, factor = plan_for(self._key), self.outer
        count = min(tokens, plan.run_length(factor.itemsize))
        return plan.route(count, factor.device, factor.dtype, self.bias is not None).names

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
        return tlr_linear(x, self.outer, self.inner, self.bias, table, self._key)


class MonarchLinear(TLRLinear):
    """TLR with one rank for all tiles."""

    KIND = "monarch"

    def __init__(self, matrix: PackedTLR, bias: Tensor | None) -> None:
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
        return Blast(*map(like.new_empty, BlastLayout.from_record(record).factor_shapes))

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
