"""A TLR layer as two stages of plain matrix products. Pure functions of the layout.

Stage 1 multiplies the input by the inner factors into an intermediate, [tokens, total rank]. Its columns
are ordered by tile row, so stage 2 needs one product for each tile row, and the sum over input tiles is
that product's reduction.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

from blrinfer.formats.tlr import TLRLayout


class Product(NamedTuple):
    """`target[:, target:][:, :width] = source[:, source:][:, :depth] @ panel`, plus a carry.

    The panel starts at `offset` in the packed factor. The carry is what an identity block contributes:
    `carry` columns of the source, from `carry_from` on, are added to the first columns of the result.
    """

    width: int
    depth: int
    source: int
    target: int
    offset: int
    carry: int = 0
    carry_from: int = 0


@dataclass(frozen=True, eq=False)
class Stage:
    """Products that together write every column of the target once."""

    products: tuple[Product, ...]  # in the order of their panels in the packed factor
    inner: bool
    source_width: int
    target_width: int
    by_width: bool  # panels are stored [width, depth], as inner ones always are, and not [depth, width]

    @cached_property
    def joined(self) -> tuple[Product, ...]:
        """The products, with neighbours joined wherever the result is still one plain product."""
        return _join(self.products) if self.inner else self.products

    @cached_property
    def scatter(self) -> tuple[int, ...] | None:
        """Where each column of the `fused` products belongs in the target, or None if it stays in place."""
        columns = tuple(column for p in self.products for column in range(p.target, p.target + p.width))
        return None if columns == tuple(range(self.target_width)) else columns

    @cached_property
    def fused(self) -> tuple[Product, ...]:
        """The products of a kernel that can scatter its columns: one for each tile column's whole panel."""
        starts = accumulate((p.width for p in self.products), initial=0)
        in_order = [p._replace(target=start) for p, start in zip(self.products, starts, strict=False)]
        return _join(in_order) if self.inner else self.products

    @cached_property
    def uniform(self) -> bool:
        """Whether it is one batched GEMM, as Monarch's second stage is."""
        (width, depth, *_), count = self.products[0] if self.products else (0, 0), len(self.products)
        alike = (Product(width, depth, n * depth, n * width, n * width * depth) for n in range(count))
        return count > 1 and self.source_width == count * depth > 0 and self.products == tuple(alike)

    @cached_property
    def granule(self) -> int:
        """The largest power of two, up to 64, that divides every size, stride and offset."""
        return math.gcd(64, self.source_width, self.target_width, *(n for p in self.products for n in p))

    @cached_property
    def values(self) -> int:
        """Factor values that the stage reads, which is also its multiply-adds for each token."""
        return sum(p.width * p.depth for p in self.products)


def _join(products: Iterable[Product]) -> tuple[Product, ...]:
    joined: list[Product] = []
    for product in products:
        last = joined[-1] if joined else None
        if (
            last is not None
            and (product.source, product.depth) == (last.source, last.depth)
            and product.target == last.target + last.width
            and not product.carry
        ):
            joined[-1] = last._replace(width=last.width + product.width)
        else:
            joined.append(product)
    return tuple(joined)


def stages(layout: TLRLayout, turned: bool = False) -> tuple[Stage, Stage]:
    """`turned` is for outer panels as quantized layers store them."""
    out_features, in_features = layout.shape
    starts = list(accumulate((tile.stored_rank for tile in layout.tiles), initial=0))
    placed = list(zip(layout.tiles, starts, strict=False))

    first = []
    for tile, start in sorted(placed, key=lambda pair: pair[0].column):
        pivots, (rank, depth) = tile.inner_pivots, tile.inner_shape
        if rank:
            first.append(Product(rank, depth, tile.left + pivots, start, tile.inner_offset, pivots, tile.left))

    second = []
    for _, group in groupby(placed, key=lambda pair: pair[0].row):
        row = list(group)
        tile, start = row[0]
        pivots, depth = tile.outer_pivots, sum(member.stored_rank for member, _ in row)
        if pivots:
            second.append(Product(pivots, 0, start, tile.top, tile.outer_offset, pivots, start))
        if pivots < tile.height:
            second.append(Product(tile.height - pivots, depth, start, tile.top + pivots, tile.outer_offset))

    rank = starts[-1]
    return Stage(tuple(first), True, in_features, rank, True), Stage(tuple(second), False, rank, out_features, turned)
