"""From the arguments of a product to the planner's operands, with an error for whatever does not fit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels.gemm.operands import Dense, Operand
from blrinfer.linalg.matrix import TLRMatrix
from blrinfer.linalg.tiles import check_matrix, cut_evenly

Matrix = TLRMatrix | Tensor

_FREE_TILE = 256  # the pieces in which a dense operand's free side may be cut, at the least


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
    """Elements from its first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(out: Tensor, other: Tensor) -> bool:
    """Exact for flat tensors and for blocks of one matrix. Other views count as overlapping if their spans do."""
    start = (other.data_ptr() - out.data_ptr()) // out.itemsize
    if not out.numel() or not other.numel() or not -_span(other) < start < _span(out):
        return False
    if other.dim() == 1 or sorted(out.stride()) != sorted(other.stride()) or min(out.stride()) != 1:
        return True
    # Both are runs that repeat at one stride, and their spans meet. So they meet if their runs do.
    stride, (ours, theirs) = max(out.stride()), (t.shape[t.stride(1) == 1] for t in (out, other))
    return start % stride < ours or start % stride + theirs > stride


def _check_pair(a: Any, b: Any) -> None:
    for name, matrix in (("a", a), ("b", b)):
        if not isinstance(matrix, TLRMatrix):
            check_matrix(matrix, f"{name}, if it is no TLRMatrix,")
    if not isinstance(a, TLRMatrix) and not isinstance(b, TLRMatrix):
        raise BlrinferError("neither operand is a TLRMatrix; multiply dense matrices with torch")
    check_kind(b, "b", a)


def check_kind(matrix: Matrix, name: str, a: Matrix) -> None:
    if matrix.device != a.device:
        raise BlrinferError(f"a is on the device {a.device} and {name} on {matrix.device}; move one with .to()")
    if matrix.dtype != a.dtype:
        raise BlrinferError(f"a has the type {a.dtype} and {name} {matrix.dtype}; convert one with .to()")


def _operands(a: Matrix, b: Matrix, trans_a: bool, trans_b: bool) -> tuple[Operand, Operand]:
    first, second = (
        (m._operand.T if flag else m._operand) if isinstance(m, TLRMatrix) else m.T if flag else m
        for m, flag in ((a, trans_a), (b, trans_b))
    )
    (height, depth), (inner, width) = (m.shape if isinstance(m, Tensor) else m.layout.shape for m in (first, second))
    if depth != inner:
        raise BlrinferError(f"the shapes do not match: op(a) is {height}x{depth} and op(b) {inner}x{width}")
    if isinstance(first, Tensor):
        assert not isinstance(second, Tensor)
        return _dense(first, "a", _free_side(height, second.heights), second.heights), second
    if isinstance(second, Tensor):
        return first, _dense(second, "b", first.widths, _free_side(width, first.widths))
    if first.widths != second.heights:
        raise BlrinferError(
            f"the tilings do not match: op(a)'s tiles are {_listed(first.widths)} wide, "
            f"and op(b)'s {_listed(second.heights)} high"
        )
    return first, second


def _free_side(length: int, shared: tuple[int, ...]) -> tuple[int, ...]:
    return cut_evenly(length, max(_FREE_TILE, shared[0]))


def _listed(sizes: tuple[int, ...]) -> str:
    return ", ".join(map(str, sizes if len(sizes) <= 6 else (*sizes[:4], "...", sizes[-1])))


def buffers_of(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(matrix, Tensor):
        return matrix, matrix, matrix
    _, outer, inner = matrix._packed
    return outer, inner, outer if matrix._diagonal is None else matrix._diagonal


def describe(a: Matrix, b: Matrix, out: Tensor | None, trans_a: bool, trans_b: bool) -> tuple[Problem, list[Tensor]]:
    """The problem, and the operands' six buffers. Without `out`, C is taken to be contiguous."""
    _check_pair(a, b)
    first, second = _operands(a, b, trans_a, trans_b)
    shape, tensors = (sum(first.heights), sum(second.widths)), []
    for matrix, flag in ((a, trans_a), (b, trans_b)):
        outer, inner, diagonal = buffers_of(matrix)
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
