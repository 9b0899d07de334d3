"""A rectangle of C as a few steps, each a set of independent GEMMs on views of the operands and the workspace.

| Step | For each | It computes |
|---|---|---|
| Stage 1 | k | S[k] = V[I, k]ᵀ W[k, J] |
| Stage 2 | i, k, j | T[i][k, j] = S[k][i, j] Z[k, j]ᵀ, or V[i, k]ᵀ B[k, j] where that tile of B is dense |
| Stage 3 | i | C[i, J] = α U[i, :] T[i] + β C[i, J] |
| A's diagonal | i, j | C[i, j] += α A[i, i] B[i, j] |

So β meets each element of C once, and B's diagonal costs no pass over C.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blrinfer.formats.layout import round_up
from blrinfer.kernels.gemm.operands import Compressed, Dense, Operand, starts
from blrinfer.kernels.gemm.schedule import PADDING, Rectangle

Numbers = np.ndarray | int


class Buffer(IntEnum):
    """A product's tensors. A dense operand is all three of its own."""

    A_OUTER, A_INNER, A_DIAGONAL, B_OUTER, B_INNER, B_DIAGONAL, C, WORKSPACE = range(8)


# In Cᵀ = Bᵀ Aᵀ the operands change places, and so do the two factors of each.
_MIRROR = [Buffer(n) for n in (4, 3, 5, 1, 0, 2, 6, 7)]


class Field(IntEnum):
    """The columns of a table of GEMMs: out [M, N] = left [M, K] @ right [K, N]. Offsets are in elements."""

    M, N, K, LEFT, LEFT_STRIDE, RIGHT, RIGHT_STRIDE, OUT, OUT_STRIDE, SCATTER = range(10)


class Step(NamedTuple):
    """`out` is row-major."""

    buffers: tuple[Buffer, Buffer, Buffer]  # left, right, out
    by_columns: tuple[bool, bool]  # left, right
    mode: Literal["set", "scale", "add"]  # out = product; α product + β out; α product + out
    gemms: np.ndarray  # [count, fields]
    # The same work for a back end that can scatter rows, with all tile rows in one GEMM. Its row m goes to row
    # `scatter[SCATTER + m]` of `out`, by the scatter of the operand whose order this is.
    fused: np.ndarray | None = None


class _View(NamedTuple):
    """Many matrices in one buffer. Arrays broadcast against those of the step's other views and sizes."""

    buffer: Buffer
    offset: Numbers
    stride: Numbers
    by_columns: bool = False

    @property
    def T(self) -> "_View":
        return self._replace(by_columns=not self.by_columns)


def _step(
    sizes: tuple[Numbers, Numbers, Numbers],
    views: tuple[_View, _View, _View],
    mode: Literal["set", "scale", "add"] = "set",
    where: np.ndarray | bool = True,
    scatter: Numbers = 0,
) -> Step:
    (m, n, k), (left, right, out) = sizes, views
    if out.by_columns:
        m, n, left, right = n, m, right.T, left.T
    *fields, wanted = np.broadcast_arrays(m, n, k, *left[1:3], *right[1:3], *out[1:3], scatter, where)
    gemms = np.stack([field[wanted] for field in fields], axis=1).astype(np.int64)
    gemms = gemms[(gemms[:, Field.M] > 0) & (gemms[:, Field.N] > 0) & ((gemms[:, Field.K] > 0) | (mode != "add"))]
    return Step((left.buffer, right.buffer, out.buffer), (left.by_columns, right.by_columns), mode, gemms)


def _diagonal(matrix: Compressed, buffer: Buffer, k: np.ndarray) -> _View:
    """Return the view of diagonal tiles k. For k past the diagonal's end it must not be used."""
    k = np.minimum(k, len(matrix.diagonal_offsets) - 2)
    strides = np.array(matrix.heights if matrix.diagonal_by_columns else matrix.widths)
    return _View(buffer, matrix.diagonal_offsets[k], strides[k], matrix.diagonal_by_columns)


class _RightOrder:
    """Arrays here have the axes (i, k, j), as far as they depend on them."""

    def __init__(self, a: Compressed, b: Operand, c: Dense, rows: range, columns: range, corner: bool) -> None:
        self.a, self.b, self.c, self.first_row, self.first_column = a, b, c, rows.start, columns.start
        self.i, self.k, self.j = np.ix_(rows, range(len(a.widths)), columns)
        self.heights, self.depths = np.array(a.heights)[self.i], np.array(a.widths)[self.k]
        self.widths = np.array(b.widths)[self.j]
        self.width = int(self.widths.sum())
        self.tops, self.lefts = starts(a.heights)[self.i], starts(b.widths)[self.j]
        self.top, self.left = int(self.tops.min()), int(self.lefts.min())
        self.origin = c.offset(self.top, self.left) if corner else 0
        self.stride = round_up(self.width, PADDING)
        self.ranks = a.ranks[self.i, self.k]
        self.stacked = self.ranks.sum(0, keepdims=True)
        self.first_place = int(a.places[rows.start, 0])

    def _in_c(self, left: Numbers) -> _View:
        return _View(Buffer.C, self.c.offset(self.tops, left) - self.origin, self.c.stride, self.c.by_columns)

    def _v(self, i: Numbers) -> _View:
        return _View(Buffer.A_INNER, self.a.inner_offsets[i, self.k], self.depths)

    def _into_terminal(
        self, left: tuple[_View, _View], right: _View, depth: Numbers, tiles: bool, where: np.ndarray | bool = True
    ) -> Step:
        """`left` is for each tile row and for all of them. Without `tiles`, `right` spans the whole rectangle."""
        width, column = (self.widths, self.lefts - self.left) if tiles else (self.width, 0)
        out = _View(Buffer.WORKSPACE, column - self.first_place * self.stride, self.stride)
        placed = out._replace(offset=out.offset + self.a.places[self.i, self.k] * self.stride)
        scatter = self.a.column_places[self.first_row, self.k]
        fused = _step((self.stacked, width, depth), (left[1], right, out), where=where, scatter=scatter)
        return _step((self.ranks, width, depth), (left[0], right, placed), where=where)._replace(fused=fused.gemms)

    def first_stages(self) -> Iterator[Step]:
        b, k, j, v = self.b, self.k, self.j, (self._v(self.i), self._v(self.first_row))
        if isinstance(b, Dense):
            rows = _View(Buffer.B_INNER, b.offset(starts(b.heights)[k], self.left), b.stride, b.by_columns)
            yield self._into_terminal(v, rows, self.depths, tiles=False)
            return
        ranks = b.ranks[k, j]
        across = ranks.sum(2, keepdims=True)
        after_terminal = int(self.stacked.sum()) * self.stride
        s = _View(Buffer.WORKSPACE, after_terminal + _before(self.stacked * across, 1), across)
        w = _View(Buffer.B_OUTER, b.outer_offsets[k, self.first_column], self.depths, by_columns=True)
        yield _step((self.stacked, across, self.depths), (v[1], w, s))
        column = s._replace(offset=s.offset + _before(ranks, 2))
        block = column._replace(offset=column.offset + _before(self.ranks, 0) * across)
        z = _View(Buffer.B_INNER, b.inner_offsets[k, j], self.widths)
        yield self._into_terminal((block, column), z, ranks, tiles=True, where=(k != j) | (not b.diagonal))
        if b.diagonal:
            yield self._into_terminal(v, _diagonal(b, Buffer.B_DIAGONAL, k), self.depths, tiles=True, where=k == j)

    def last_stage(self) -> Step:
        u = _View(Buffer.A_OUTER, self.a.outer_offsets[self.i, 0], self.heights, by_columns=True)
        terminal = _View(Buffer.WORKSPACE, (self.a.places[self.i, 0] - self.first_place) * self.stride, self.stride)
        sizes = (self.heights, self.width, self.ranks.sum(1, keepdims=True))
        return _step(sizes, (u, terminal, self._in_c(self.left)), "scale")

    def diagonal_of_a(self) -> Iterator[Step]:
        a, b, j, on = self.a, self.b, self.j, self.i < len(self.a.widths)
        k = np.minimum(self.i, len(a.widths) - 1)
        d, depths = _diagonal(a, Buffer.A_DIAGONAL, k), np.array(a.widths)[k]
        if isinstance(b, Dense):
            rows = _View(Buffer.B_INNER, b.offset(starts(b.heights)[k], self.left), b.stride, b.by_columns)
            yield _step((self.heights, self.width, depths), (d, rows, self._in_c(self.left)), "add", on)
            return
        ranks, tiles = b.ranks[k, j] * on, self._in_c(self.lefts)
        across = ranks.sum(2, keepdims=True)
        y = _View(Buffer.WORKSPACE, _before(self.heights * across, 0), across)
        w = _View(Buffer.B_OUTER, b.outer_offsets[k, self.first_column], depths, by_columns=True)
        yield _step((self.heights, across, depths), (d, w, y))
        z = _View(Buffer.B_INNER, b.inner_offsets[k, j], self.widths)
        block = y._replace(offset=y.offset + _before(ranks, 2))
        yield _step((self.heights, self.widths, ranks), (block, z, tiles), "add")
        if b.diagonal:
            both = (d, _diagonal(b, Buffer.B_DIAGONAL, k), tiles)
            yield _step((self.heights, self.widths, depths), both, "add", on & (k == j))


def _before(sizes: np.ndarray, axis: int) -> np.ndarray:
    return sizes.cumsum(axis) - sizes


def steps_of(a: Operand, b: Operand, c: Dense, rectangle: Rectangle, corner: bool = False) -> list[list[Step]]:
    """Return the steps that fill the workspace, then those that write C. With `corner`, C is the rectangle alone."""
    rows, columns, left = rectangle
    if left:
        a, b, c, rows, columns = b.T, a.T, c.T, columns, rows
    assert isinstance(a, Compressed)
    order = _RightOrder(a, b, c, rows, columns, corner)
    halves = (order.first_stages(), [order.last_stage(), *(order.diagonal_of_a() if a.diagonal else ())])
    return [[_mirrored(step) if left else step for step in half if len(step.gemms)] for half in halves]


def _mirrored(step: Step) -> Step:
    left, right, out = step.buffers
    return step._replace(buffers=(_MIRROR[left], _MIRROR[right], out))


class Table:
    """The integers that a product's kernels read on the device."""

    def __init__(self) -> None:
        self._parts, self._length = [np.zeros(0, np.int64)], 0
        self._scatters: dict[Compressed, int] = {}

    def append(self, values: np.ndarray) -> int:
        """Add the values, and return their place."""
        self._parts.append(values.ravel())
        self._length += values.size
        return self._length - values.size

    def scatter_of(self, matrix: Compressed) -> int:
        if matrix not in self._scatters:
            self._scatters[matrix] = self.append(matrix.scatter)
        return self._scatters[matrix]

    def to_tensor(self, device: torch.device) -> Tensor:
        return torch.from_numpy(np.concatenate(self._parts)).to(device)


def most_bytes(a: Operand, b: Operand) -> int:
    """Return a bound, for any schedule, on the table and the pointers that a grouped call makes of it."""
    tiles, depth = len(a.heights) * len(b.widths), len(a.widths)
    compressed = [operand for operand in (a, b) if isinstance(operand, Compressed)]
    gemms = tiles * (depth * len(compressed) + 1 + 4 * any(operand.diagonal for operand in compressed))
    return 8 * (len(Field) * gemms + sum(int(operand.ranks.sum()) for operand in compressed))
