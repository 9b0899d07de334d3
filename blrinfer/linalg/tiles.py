"""From what a user gives, a tile size or each tile's factors, to a checked layout and its packed tensors."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.tlr import Factors, PackedTLR, TLRLayout, pack

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Pair = tuple[Tensor, Tensor]


def check_matrix(matrix: Any, name: str) -> None:
    if not isinstance(matrix, Tensor) or matrix.dim() != 2 or matrix.layout != torch.strided:
        found = f"has shape {tuple(matrix.shape)}" if isinstance(matrix, Tensor) else f"is a {type(matrix).__name__}"
        raise BlrinferError(f"{name} must be a dense torch tensor with two dimensions, and it {found}")
    if matrix.dtype not in DTYPES:
        raise BlrinferError(f"{name} is {matrix.dtype}; it must be float64, float32, float16 or bfloat16")


def cut_evenly(length: int, size: int) -> tuple[int, ...]:
    """Cut `length` into pieces of `size`, and one of what is left."""
    return (size,) * (length // size) + (length % size,) * bool(length % size)


def grid_of(shape: Sequence[int], tile: Any) -> TLRLayout:
    sizes = tuple(tile) if isinstance(tile, tuple | list) else (tile, tile)
    if len(sizes) != 2 or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise BlrinferError(f"tile must be a positive integer or a pair of them, and {tile!r} was given")
    if 0 in shape:
        raise BlrinferError(f"a matrix of shape {tuple(shape)} has no tiles")
    return empty_layout(*(cut_evenly(length, int(size)) for length, size in zip(shape, sizes, strict=True)))


def empty_layout(heights: Sequence[int], widths: Sequence[int]) -> TLRLayout:
    return _layout(heights, widths, [[0] * len(widths)] * len(heights), 1)


def _layout(heights: Sequence[int], widths: Sequence[int], ranks: Sequence[Sequence[int]], alignment: int) -> TLRLayout:
    pivots = ((0,) * len(widths),) * len(heights)
    return TLRLayout(tuple(heights), tuple(widths), tuple(map(tuple, ranks)), pivots, "inner", alignment)


def _one_size(sizes: set[int], what: str) -> int:
    if len(sizes) != 1:
        found = f"the sizes {sorted(sizes)}" if sizes else "no size; give one of its empty tiles as factors of rank 0"
        raise BlrinferError(f"{what} has {found}")
    return sizes.pop()


def packed_tiles(
    factors: Sequence[Sequence[Pair | None]], diagonal: Sequence[Tensor] | None
) -> tuple[PackedTLR, Tensor | None]:
    """Return the packed factors and the flat diagonal, from the arguments of `TLRMatrix.from_factors`."""
    rows, columns = len(factors), len(factors[0]) if len(factors) else 0
    if not columns or any(len(row) != columns for row in factors):
        raise BlrinferError("factors must be a list of tile rows that all have the same, positive length")
    if diagonal is not None and len(diagonal) != min(rows, columns):
        raise BlrinferError(f"a {rows}x{columns} grid has {min(rows, columns)} diagonal tiles, not {len(diagonal)}")
    dense = [] if diagonal is None else list(diagonal)
    pairs = {(i, j): pair for i, row in enumerate(factors) for j, pair in enumerate(row) if pair is not None}
    shapes = {}
    for i, tile in enumerate(dense):
        check_matrix(tile, f"diagonal tile {i}")
        shapes[i, i] = tuple(tile.shape)
    for place, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise BlrinferError(f"tile {place} must be a pair of factors, or None")
        for factor in pair:
            check_matrix(factor, f"a factor of tile {place}")
        if pair[0].shape[1] != pair[1].shape[1]:
            raise BlrinferError(f"the factors of tile {place} have {pair[0].shape[1]} and {pair[1].shape[1]} columns")
        if place in shapes and pair[0].shape[1]:
            raise BlrinferError(f"tile {place} is on the dense diagonal, so its factors must be None")
        shapes.setdefault(place, (len(pair[0]), len(pair[1])))
    in_rows, in_columns = [set[int]() for _ in range(rows)], [set[int]() for _ in range(columns)]
    for (i, j), (height, width) in shapes.items():
        in_rows[i].add(height)
        in_columns[j].add(width)
    heights = [_one_size(sizes, f"tile row {i}") for i, sizes in enumerate(in_rows)]
    widths = [_one_size(sizes, f"tile column {j}") for j, sizes in enumerate(in_columns)]

    tensors = [*dense, *(factor for pair in pairs.values() for factor in pair)]
    if len(kinds := {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}) > 1:
        raise BlrinferError(f"all tiles need one type and device, and they are {' and '.join(sorted(kinds))}")
    tiles = [
        Factors(*(factor.detach().T for factor in pairs[i, j]))
        if (i, j) in pairs
        else Factors(tensors[0].new_empty(0, height), tensors[0].new_empty(0, width))
        for i, height in enumerate(heights)
        for j, width in enumerate(widths)
    ]
    ranks = [[len(tile.outer) for tile in tiles[start : start + columns]] for start in range(0, len(tiles), columns)]
    # Ranks are padded to 16 bytes, so that every panel starts where a vector load can.
    layout = _layout(heights, widths, ranks, 16 // tensors[0].dtype.itemsize)
    layout.check_stored()
    return pack(layout, tiles), torch.cat([tile.detach().flatten() for tile in dense]) if dense else None
