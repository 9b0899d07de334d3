"""From the arguments of a product to the planner's operands, with an error for whatever does not fit."""

from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.tlr import PackedTLR
from blrinfer.kernels.gemm.operands import Dense, Operand, compressed
from blrinfer.linalg.tiles import check_matrix, cut_evenly

_FREE_TILE = 256  # the pieces in which a dense operand's free side may be cut, at the least


class PackedMatrix:
    """The part of a TLRMatrix that a product reads."""

    def __init__(self, packed: PackedTLR, diagonal: Tensor | None, by_columns: bool = False) -> None:
        if not isinstance(packed, PackedTLR):
            raise BlrinferError("make a TLRMatrix with from_dense, from_factors or load")
        self._packed, self._diagonal = packed, diagonal
        self._operand = compressed(packed.layout, diagonal is not None, by_columns)

    @property
    def dtype(self) -> torch.dtype:
        return self._packed.outer.dtype

    @property
    def device(self) -> torch.device:
        return self._packed.outer.device


Matrix = PackedMatrix | Tensor


class Problem(NamedTuple):
    """Everything about a product that its analysis depends on."""

    a: Operand
    b: Operand
    c: Dense
    device: torch.device
    dtype: torch.dtype
    aligned: bool


def _dense(matrix: Tensor, name: str, heights: tuple[int, ...], widths: tuple[int, ...]) -> Dense:
    (height, width), (down, across) = matrix.shape, matrix.stride()
    if ((across == 1 or width == 1) and (down >= width or height == 1)) or not matrix.numel():
        return Dense(heights, widths, max(down, width), False)
    if (down == 1 or height == 1) and (across >= height or width == 1):
        return Dense(heights, widths, max(across, height), True)
    raise BlrinferError(f"{name} has strides {(down, across)}, and needs whole rows or columns; use .contiguous()")


def _span(tensor: Tensor) -> int:
    """Return the number of elements from the tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(out: Tensor, other: Tensor) -> bool:
    """Return whether they share memory: exactly for flat tensors and blocks of one matrix, otherwise by their spans."""
    start = (other.data_ptr() - out.data_ptr()) // out.itemsize
    if not out.numel() or not other.numel() or not -_span(other) < start < _span(out):
        return False
    if other.dim() == 1 or sorted(out.stride()) != sorted(other.stride()) or min(out.stride()) != 1:
        return True
    # Both are runs that repeat at one stride, and their spans meet. So they meet if their runs do.
    stride, (ours, theirs) = max(out.stride()), (t.shape[t.stride(1) == 1] for t in (out, other))
    return start % stride < ours or start % stride + theirs > stride


def check_kind(matrix: Matrix, name: str, a: Matrix) -> None:
    if matrix.device != a.device:
        raise BlrinferError(f"a is on the device {a.device} and {name} on {matrix.device}; move one with .to()")
    if matrix.dtype != a.dtype:
        raise BlrinferError(f"a has the type {a.dtype} and {name} {matrix.dtype}; convert one with .to()")


def _operands(a: Matrix, b: Matrix, trans_a: bool, trans_b: bool) -> tuple[Operand, Operand]:
    first, second = (
        (m._operand.T if flag else m._operand) if isinstance(m, PackedMatrix) else m.T if flag else m
        for m, flag in ((a, trans_a), (b, trans_b))
    )
    (height, depth), (inner, width) = (m.shape if isinstance(m, Tensor) else m.layout.shape for m in (first, second))
    if depth != inner:
        raise BlrinferError(f"the shapes do not match: op(a) is {height}x{depth} and op(b) {inner}x{width}")
    if isinstance(first, Tensor):
        assert not isinstance(second, Tensor)
        return _dense(first, "a", cut_evenly(height, max(_FREE_TILE, second.heights[0])), second.heights), second
    if isinstance(second, Tensor):
        return first, _dense(second, "b", first.widths, cut_evenly(width, max(_FREE_TILE, first.widths[0])))
    if first.widths != second.heights:
        raise BlrinferError(
            f"the tilings do not match: op(a)'s tiles are {_listed(first.widths)} wide, "
            f"and op(b)'s {_listed(second.heights)} high"
        )
    return first, second


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes if len(sizes) <= 6 else (*sizes[:4], "...", sizes[-1])))


def describe(a: Matrix, b: Matrix, out: Tensor | None, trans_a: bool, trans_b: bool) -> tuple[Problem, list[Tensor]]:
    """Return the problem, and the operands' six buffers. Without `out`, C is taken to be contiguous."""
    for name, matrix in (("a", a), ("b", b)):
        if not isinstance(matrix, PackedMatrix):
            check_matrix(matrix, f"{name}, if it is no TLRMatrix,")
    if not isinstance(a, PackedMatrix) and not isinstance(b, PackedMatrix):
        raise BlrinferError("neither operand is a TLRMatrix; multiply dense matrices with torch")
    check_kind(b, "b", a)
    first, second = _operands(a, b, trans_a, trans_b)
    shape, tensors = (sum(first.heights), sum(second.widths)), []
    for matrix, flag in ((a, trans_a), (b, trans_b)):
        outer, inner = (matrix, matrix) if isinstance(matrix, Tensor) else matrix._packed[1:]
        diagonal = outer if isinstance(matrix, Tensor) or matrix._diagonal is None else matrix._diagonal
        tensors += [inner, outer, diagonal] if flag else [outer, inner, diagonal]
    if out is None:
        c, given = Dense(first.heights, second.widths, shape[1], False), tensors
    else:
        check_matrix(out, "out")
        check_kind(out, "out", a)
        if out.shape != shape:
            raise BlrinferError(f"out has the shape {tuple(out.shape)}, and the product {shape}")
        c, given = _dense(out, "out", first.heights, second.widths), [*tensors, out]
        for number, tensor in enumerate(tensors):
            if _overlap(out, tensor):
                raise BlrinferError(f"out overlaps {'ab'[number // 3]} in memory; give the result a tensor of its own")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given):
        raise BlrinferError("the product has no gradient; detach the tensors, or call it under torch.no_grad()")
    aligned = not any(tensor.data_ptr() % 16 for tensor in given)
    return Problem(first, second, c, a.device, a.dtype, aligned), tensors
