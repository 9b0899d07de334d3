"""`cublasGemmGroupedBatchedEx`, in the cuBLAS that torch has already loaded."""

import ctypes
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels.plan import Placed, Stage
from blrinfer.kernels.reference import add_carry

_DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType_t
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77


@cache
def _function() -> Any:
    torch.cuda.current_blas_handle()  # makes torch load the library
    # Another package may have loaded a cuBLAS too. On Linux a look-up in torch's library reaches the one that it links.
    name = f"cublas64_{str(torch.version.cuda).split('.')[0]}.dll" if sys.platform == "win32" else "libtorch_cuda.so"
    function = getattr(ctypes.CDLL(name), "cublasGemmGroupedBatchedEx", None)
    if function is None:
        raise BlrinferError("the cublas back end needs a build of torch that loads cuBLAS 12.5 or later as a library")
    return function


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


class Group(NamedTuple):
    """`size` GEMMs out [m, n] = left [m, k] @ right [k, n], with `out` row-major."""

    m: int
    n: int
    k: int
    left_stride: int
    right_stride: int
    out_stride: int
    size: int = 1


class GroupedGemm:
    """Groups of GEMMs as one call. cuBLAS is column-major, so each computes out.T = right.T @ left.T."""

    def __init__(self, groups: Iterable[Group], by_columns: tuple[bool, bool], tf32: bool = False) -> None:
        """`by_columns` says whether left and right are column-major."""
        m, n, k, *self._strides, self._sizes = map(_integers, zip(*groups, strict=True))
        self._shapes = (*(_integers([int(flag)] * len(m)) for flag in by_columns[::-1]), n, m, k)
        self._tf32 = tf32

    def __call__(self, tensors: Sequence[Tensor], offsets: Tensor, alpha: float = 1.0, beta: float = 0.0) -> None:
        """offsets: [3, GEMMs], in elements of the left, right and out tensors. Each must give an aligned pointer."""
        # The pointer arrays are made on the device, so the call neither waits nor breaks a graph capture.
        dtype, count = tensors[0].dtype, len(self._sizes)
        pointers = offsets * dtype.itemsize
        for row, tensor in zip(pointers, tensors, strict=True):
            row.add_(tensor.data_ptr())
        left, right, out = (
            (ctypes.c_void_p(row.data_ptr()), _DATA_TYPES[dtype], strides)
            for row, strides in zip(pointers, self._strides, strict=True)
        )
        scalars = (ctypes.c_double if dtype == torch.float64 else ctypes.c_float) * count
        compute = _COMPUTE_64F if dtype == torch.float64 else _COMPUTE_TF32 if self._tf32 else _COMPUTE_32F
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        alphas, betas = scalars(*[alpha] * count), scalars(*[beta] * count)
        status = _function()(handle, *self._shapes, alphas, *right, *left, betas, *out, count, self._sizes, compute)
        if status:
            raise RuntimeError(f"cublasGemmGroupedBatchedEx failed with status {status}")


class GroupedStage:
    """A layer's stage as one grouped GEMM."""

    def __init__(self, placed: Placed) -> None:
        self._gemms, self._at = [product for product in placed.stage.joined if product.depth], placed.pointers_at

    def __call__(self, stage: Stage, x: Tensor, factor: Tensor, bias: Tensor | None, y: Tensor, table: Tensor) -> None:
        if count := len(self._gemms):
            groups = (
                Group(len(x), p.width, p.depth, x.size(1), p.depth if stage.by_width else p.width, y.size(1))
                for p in self._gemms
            )
            offsets = table[self._at : self._at + 3 * count].view(3, count)
            GroupedGemm(groups, (False, stage.by_width))((x, factor, y), offsets)
        for product in stage.joined:
            if not product.depth:
                y.narrow(1, product.target, product.width).zero_()
            add_carry(product, x, y)
        if bias is not None:
            y.add_(bias)
