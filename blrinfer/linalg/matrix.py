"""The public TLR matrix, and the two ways to compress one tile by tile: from a dense matrix or from a product."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.tlr import PackedTLR, Table, Tile, TLRLayout
from blrinfer.kernels.backends import requested_backend
from blrinfer.kernels.gemm.batched import float32_precision
from blrinfer.kernels.gemm.program import Program
from blrinfer.kernels.gemm.schedule import Scheduler
from blrinfer.linalg import files
from blrinfer.linalg.checks import Matrix, PackedMatrix, check_kind, describe
from blrinfer.linalg.product import gemm, on_device, scalar, target_of
from blrinfer.linalg.tiles import Pair, check_matrix, empty_layout, grid_of, packed_tiles
from blrinfer.linalg.truncation import Place, Truncator, norm_of, squared_budget


class TLRMatrix(PackedMatrix):
    """A matrix cut into tiles, each stored as `u @ v.T` at a rank of its own. The diagonal tiles may be dense.

    Make one with `from_dense`, `from_factors` or `load`. It carries no gradient.
    """

    @classmethod
    def from_dense(
        cls,
        matrix: Tensor,
        tile: int | tuple[int, int] = 256,
        *,
        rank: int | Sequence[Sequence[int]] | None = None,
        tol: float | None = None,
        dense_diagonal: bool = False,
        method: str = "auto",
        seed: int = 0,
    ) -> "TLRMatrix":
        """Compress a matrix, on its device and in its type. Give `rank` or `tol`.

        Args:
            tile: The side of a tile, or its height and width. Tiles on the boundary may be smaller.
            rank: One rank for all tiles, or a table of them. A tile's shorter side caps its rank.
            tol: A bound on the Frobenius norm of the error, over that of the whole matrix.
            dense_diagonal: Whether to keep the tiles (i, i) as they are.
            method: "svd", "randomized", or "auto", which is randomized for tiles larger than 256.
            seed: For the randomized method.
        """
        check_matrix(matrix, "the matrix")
        grid = grid_of(matrix.shape, tile)
        truncator = Truncator(matrix.dtype, matrix.device, method, seed)
        return _approximate(lambda place: matrix.detach()[_span(place)], grid, truncator, rank, tol, dense_diagonal)

    @classmethod
    def from_factors(
        cls, factors: Sequence[Sequence[Pair | None]], diagonal: Sequence[Tensor] | None = None
    ) -> "TLRMatrix":
        """Pack a copy of the given tiles.

        Args:
            factors: For each tile row, its tiles: (u, v), with u [height, rank] and v [width, rank], or None for an
                empty one.
            diagonal: The dense tiles (i, i). Their factors must be None.
        """
        return cls(*packed_tiles(factors, diagonal))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "cpu") -> "TLRMatrix":
        """Read a file that `save` wrote. A damaged one raises CheckpointError."""
        return cls(*files.read(Path(path), torch.device(device)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file."""
        tiles = self.diagonal_tiles
        files.write(Path(path), self._packed, None if tiles is None else torch.cat([t.flatten() for t in tiles]))

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._packed.layout.shape)

    @property
    def heights(self) -> tuple[int, ...]:
        """The heights of the tile rows."""
        return self._packed.layout.heights

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths of the tile columns."""
        return self._packed.layout.widths

    @property
    def ranks(self) -> Tensor:
        """The ranks [tile rows, tile columns], on the CPU. A tile of the dense diagonal has no factors, and so 0."""
        return torch.tensor(self._packed.layout.ranks)

    @property
    def nbytes(self) -> int:
        """The bytes of all stored values, with the padding of each rank to 16 bytes."""
        return sum(tensor.nbytes for tensor in (*self._packed[1:], self._diagonal) if tensor is not None)

    @property
    def T(self) -> "TLRMatrix":
        """The transpose, on the same storage."""
        (layout, outer, inner), by_columns = self._packed, self._operand.T.diagonal_by_columns
        return TLRMatrix(PackedTLR(layout.transposed, inner, outer), self._diagonal, by_columns)

    def factors(self, row: int, column: int) -> Pair:
        """Return views (u, v) of one tile's factors."""
        rows, columns = self._packed.layout.grid
        if not (0 <= row < rows and 0 <= column < columns):
            raise BlrinferError(f"a {rows}x{columns} grid has no tile ({row}, {column})")
        tile = self._packed.layout.tiles[row * columns + column]
        outer, inner = self._packed.stored(tile)
        return outer[: tile.rank].T, inner[: tile.rank].T

    @property
    def diagonal_tiles(self) -> list[Tensor] | None:
        """Views of the dense diagonal's tiles, if there is one."""
        if self._diagonal is None:
            return None
        shapes = list(zip(self.heights, self.widths, strict=False))
        parts = zip(self._diagonal.split([math.prod(shape) for shape in shapes]), shapes, strict=True)
        by_columns = self._operand.diagonal_by_columns
        return [part.view(shape[::-1]).T if by_columns else part.view(shape) for part, shape in parts]

    def _dense_tile(self, tile: Tile) -> Tensor:
        if tile.row == tile.column and (diagonal := self.diagonal_tiles):
            return diagonal[tile.row]
        u, v = self.factors(tile.row, tile.column)
        with float32_precision(self.device, self.dtype), torch.autocast(self.device.type, enabled=False):
            return u @ v.T

    def to_dense(self) -> Tensor:
        dense = self._packed.outer.new_empty(self.shape)
        for tile in self._packed.layout.tiles:
            dense[_span(tile)] = self._dense_tile(tile)
        return dense

    def to(self, *args: Any, **kwargs: Any) -> "TLRMatrix":
        """Return the matrix on another device or in another type, given the arguments of `Tensor.to`."""
        (layout, outer, inner), diagonal = self._packed, self._diagonal
        packed = PackedTLR(layout, outer.to(*args, **kwargs), inner.to(*args, **kwargs))
        diagonal = None if diagonal is None else diagonal.to(*args, **kwargs)
        moved = TLRMatrix(packed, diagonal, self._operand.diagonal_by_columns)
        if moved.dtype == self.dtype:
            return moved
        rows, columns = map(range, layout.grid)
        return TLRMatrix.from_factors([[moved.factors(i, j) for j in columns] for i in rows], moved.diagonal_tiles)

    def __matmul__(self, other: "TLRMatrix | Tensor") -> Tensor:
        """Return `gemm(self, other)`. `other` may also be a vector."""
        return (self @ other[:, None])[:, 0] if isinstance(other, Tensor) and other.dim() == 1 else gemm(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return self.T @ other if isinstance(other, Tensor) and other.dim() == 1 else gemm(other, self)

    def __repr__(self) -> str:
        (height, width), (rows, columns), ranks = self.shape, self._packed.layout.grid, self.ranks
        return (
            f"TLRMatrix({height}x{width}, grid={rows}x{columns}, ranks={ranks.min()} to {ranks.max()}, "
            f"dense_diagonal={self._diagonal is not None}, dtype={self.dtype}, device={self.device})"
        )


def _span(tile: Tile) -> tuple[slice, slice]:
    return slice(tile.top, tile.top + tile.height), slice(tile.left, tile.left + tile.width)


def _rank_table(rank: Any, grid: TLRLayout) -> Table:
    rows, columns = grid.grid
    try:
        table = torch.as_tensor(rank)
    except (TypeError, ValueError, RuntimeError):
        table = torch.tensor(math.nan)
    if table.is_floating_point() or table.shape not in ((), (rows, columns)) or (table < 0).any():
        raise BlrinferError(f"rank must be an integer from 0 up, or a {rows}x{columns} table of them")
    return tuple(map(tuple, table.expand(rows, columns).tolist()))


def _approximate(
    values_of: Callable[[Tile], Tensor],
    grid: TLRLayout,
    truncator: Truncator,
    rank: Any,
    tol: float | None,
    dense_diagonal: bool,
) -> TLRMatrix:
    """Compress a matrix that is given a tile at a time. With `tol` each is asked for twice, first for its norm."""
    if (rank is None) == (tol is None):
        raise BlrinferError(f"give either rank or tol, and {'neither was' if rank is None else 'both were'} given")
    tiles = {(tile.row, tile.column): tile for tile in grid.tiles}
    places: list[Place] = [(i, j) for i, j in tiles if i != j or not dense_diagonal]
    if tol is None:
        ranks = _rank_table(rank, grid)
        found = {(i, j): truncator.to_rank(values_of(tiles[i, j]), ranks[i][j]) for i, j in places}
    else:
        budget = squared_budget(tol, truncator.dtype)
        norm = math.hypot(*(norm_of(values_of(tile)) for tile in grid.tiles))
        found = truncator.to_tolerance(lambda place: values_of(tiles[place]), places, norm, budget)
    rows, columns = map(range, grid.grid)
    factors = [[(found[i, j].outer.T, found[i, j].inner.T) if (i, j) in found else None for j in columns] for i in rows]
    diagonal = [values_of(tiles[i, i]) for i in range(min(grid.grid))] if dense_diagonal else None
    return TLRMatrix.from_factors(factors, diagonal)


def gemm_compressed(
    a: Matrix,
    b: Matrix,
    c: TLRMatrix | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    tol: float,
    dense_diagonal: bool = False,
    method: str = "auto",
    seed: int = 0,
) -> TLRMatrix:
    """Return `alpha * op(a) @ op(b) + beta * c` as a new TLRMatrix. No more than one of its tiles is ever dense.

    It has the tile rows of op(a) and the tile columns of op(b), and so must `c`. The keywords are those of
    `TLRMatrix.from_dense`, and `tol` is relative to the product as `gemm` computes it.
    """
    problem, tensors = describe(a, b, None, trans_a, trans_b)
    alpha, beta, grid = scalar(alpha, "alpha"), scalar(beta, "beta"), empty_layout(*problem.c[:2])
    if c is None and beta != 0:
        raise BlrinferError(f"beta is {beta:g}, and there is no c for it to scale")
    if c is not None:
        if not isinstance(c, TLRMatrix) or (c.heights, c.widths) != (grid.heights, grid.widths):
            raise BlrinferError("c must be a TLRMatrix with the tile rows of op(a) and the tile columns of op(b)")
        check_kind(c, "c", a)
    scheduler, target = Scheduler(problem.a, problem.b), target_of(problem, requested_backend(), False)

    def values_of(tile: Tile) -> Tensor:
        rectangle = scheduler.whole(range(tile.row, tile.row + 1), range(tile.column, tile.column + 1))
        place = problem.c._replace(stride=tile.width)
        program = Program(problem.a, problem.b, place, [rectangle], target, corner=True)
        out = tensors[0].new_empty(tile.height, tile.width)
        if c is not None and beta != 0:
            out.copy_(c._dense_tile(tile))
        program((*tensors, out), [out.new_empty(scheduler.cost(rectangle).elements)], alpha, beta)
        return out

    with on_device(problem.device):
        return _approximate(values_of, grid, Truncator(a.dtype, a.device, method, seed), None, tol, dense_diagonal)
