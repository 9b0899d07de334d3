"""The compressed Linear layer."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor, nn

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import TLRLayout
from blrinfer.formats.packing import PackedTLR
from blrinfer.kernels.dispatch import plan_for
from blrinfer.kernels.linear import tlr_linear


class TLRLinear(nn.Module):
    """`x @ W.T + bias`, with W held as packed tile-low-rank factors and never as a dense matrix."""

    KIND = "tlr"
    weight: Tensor

    def __init__(self, matrix: PackedTLR, bias: Tensor | None) -> None:
        super().__init__()
        self.layout = matrix.layout
        self.out_features, self.in_features = matrix.layout.shape
        self.outer, self.inner = nn.Parameter(matrix.outer), nn.Parameter(matrix.inner)
        self.bias = None if bias is None else nn.Parameter(bias)
        # Without blrinfer, transformers would fill a missing weight with random values. One of the wrong
        # shape makes it stop. Some models also read their layers' weight for its type and device.
        self.register_buffer("weight", matrix.outer.new_empty(0))
        self._key = matrix.layout.key
        # Not a buffer: loaders leave those uninitialised or offload them, and kernels trust this one.
        self._table = plan_for(self._key).new_table("cpu")
        self.place_table()

    @classmethod
    def from_record(cls, record: Mapping[str, Any], weight: Tensor, bias: bool) -> "TLRLinear":
        """A layer on the meta device, to take the place of one with the given weight [out, in]."""
        layout = TLRLayout.from_record(record)
        if layout.shape != weight.shape:
            raise BlrinferError(f"its tiles cover {layout.shape}, and the layer is {tuple(weight.shape)}")
        outer, inner, offsets = (
            weight.new_empty(size, device="meta") for size in (layout.outer_size, layout.inner_size, len(weight))
        )
        return cls(PackedTLR(layout, outer, inner), offsets if bias else None)

    def to_record(self) -> dict[str, Any]:
        return {"kind": self.KIND, "storage": "float", **self.layout.to_record()}

    @property
    def matrix(self) -> PackedTLR:
        return PackedTLR(self.layout, self.outer, self.inner)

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

    def extra_repr(self) -> str:
        rows, columns = self.layout.grid
        keep = self.layout.values / (self.in_features * self.out_features)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"grid={rows}x{columns}, keep={keep:.3f}, bias={self.bias is not None}"
        )
