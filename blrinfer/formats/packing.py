"""Packing tiles into the two flat factor tensors, and reading them back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import Tile, TLRLayout


class Factors(NamedTuple):
    """One tile as `outer.T @ inner`, with outer: [rank, height] and inner: [rank, width]."""

    outer: Tensor
    inner: Tensor


class PackedTLR(NamedTuple):
    """A TLR matrix as it is stored: outer factors packed by tile row, inner factors by tile column."""

    layout: TLRLayout
    outer: Tensor
    inner: Tensor

    def stored(self, tile: Tile) -> Factors:
        """Views of a tile's stored values: padded in rank, and without the identity columns."""
        return Factors(
            _view(self.outer, tile.outer_offset, tile.outer_shape),
            _view(self.inner, tile.inner_offset, tile.inner_shape),
        )

    def factors(self, tile: Tile) -> Factors:
        """A tile's whole factors."""
        outer, inner = self.stored(tile)
        return Factors(
            _with_identity(outer[: tile.rank], tile.outer_pivots), _with_identity(inner[: tile.rank], tile.inner_pivots)
        )

    def to_dense(self) -> Tensor:
        """The matrix [out, in], in float32 or wider so that the products add no rounding of their own."""
        dtype = torch.promote_types(self.outer.dtype, torch.float32)
        dense = self.outer.new_empty(self.layout.shape, dtype=dtype)
        for tile in self.layout.tiles:
            outer, inner = self.factors(tile)
            rows, columns = slice(tile.top, tile.top + tile.height), slice(tile.left, tile.left + tile.width)
            dense[rows, columns] = outer.to(dtype).T @ inner.to(dtype)
        return self.layout.in_output_order(dense.T).T


def _view(packed: Tensor, offset: int, shape: tuple[int, int]) -> Tensor:
    return packed[offset : offset + shape[0] * shape[1]].view(shape)


def _with_identity(stored: Tensor, pivots: int) -> Tensor:
    identity = torch.eye(len(stored), pivots, dtype=stored.dtype, device=stored.device)
    return torch.cat([identity, stored], dim=1)


def pack(layout: TLRLayout, factors: Sequence[Factors]) -> PackedTLR:
    """Pack whole factors, given row by row. Pivot columns are taken to hold the identity and are dropped."""
    like = factors[0].outer
    packed = PackedTLR(layout, like.new_zeros(layout.outer_size), like.new_zeros(layout.inner_size))
    for tile, (outer, inner) in zip(layout.tiles, factors, strict=True):
        if outer.shape != (tile.rank, tile.height) or inner.shape != (tile.rank, tile.width):
            raise BlrinferError(
                f"factors of shapes {tuple(outer.shape)} and {tuple(inner.shape)} do not fit tile "
                f"({tile.row}, {tile.column}), which is {tile.height}x{tile.width} with rank {tile.rank}"
            )
        stored = packed.stored(tile)
        stored.outer[: tile.rank] = outer[:, tile.outer_pivots :]
        stored.inner[: tile.rank] = inner[:, tile.inner_pivots :]
    return packed
