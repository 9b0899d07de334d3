"""A stage as one call of `cublasGemmGroupedBatchedEx`, in the cuBLAS that torch has already loaded."""

import ctypes
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels.reference import add_carry
from blrinfer.kernels.tables import Placed

_DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType_t
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_OP_N, _OP_T = 0, 1


@cache
def _function() -> Any:
    torch.cuda.current_blas_handle()  # makes torch load the library
    if sys.platform == "win32":
        name = f"cublas64_{str(torch.version.cuda).split('.')[0]}.dll"
    elif found := re.search(r"/.*/libcublas(-\w+)?\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.M):
        name = found[0]
    else:
        raise BlrinferError("the cublas back end needs a build of torch that loads cuBLAS as a library")
    function = getattr(ctypes.CDLL(name), "cublasGemmGroupedBatchedEx", None)
    if function is None:
        raise BlrinferError(f"the cublas back end needs cuBLAS 12.5 or later, and torch has loaded {name}")
    return function


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


class GroupedStage:
    """One stage as a group of GEMMs. cuBLAS is column-major, so each computes target.T = panel.T @ source.T."""

    def __init__(self, placed: Placed, dtype: torch.dtype) -> None:
        self._stage, self._pointers_at = placed.stage, placed.pointers_at
        self._gemms = [product for product in placed.stage.joined if product.depth]
        if any(start * dtype.itemsize % 16 for p in self._gemms for start in (p.offset, p.source, p.target)):
            raise BlrinferError("the cublas back end needs tiles and ranks that are aligned to 16 bytes")

    def __call__(self, source: Tensor, factor: Tensor, bias: Tensor | None, target: Tensor, table: Tensor) -> None:
        if self._gemms:
            self._multiply(source, factor, target, table)
        for product in self._stage.joined:
            if not product.depth:
                target.narrow(1, product.target, product.width).zero_()
            add_carry(product, source, target)
        if bias is not None:
            target.add_(bias)

    def _multiply(self, source: Tensor, factor: Tensor, target: Tensor, table: Tensor) -> None:
        stage, gemms, count = self._stage, self._gemms, len(self._gemms)
        # The pointer arrays are made on the device, so the call neither waits nor breaks a graph capture.
        pointers = table[self._pointers_at : self._pointers_at + 3 * count].view(3, count) * source.itemsize
        for row, tensor in zip(pointers, (factor, source, target), strict=True):
            row.add_(tensor.data_ptr())
        panels, sources, targets = (ctypes.c_void_p(row.data_ptr()) for row in pointers)
        double = source.dtype == torch.float64
        scalars = (ctypes.c_double if double else ctypes.c_float) * count
        data_type = _DATA_TYPES[source.dtype]
        status = _function()(
            ctypes.c_void_p(torch.cuda.current_blas_handle()),
            _integers([_OP_T if stage.inner else _OP_N] * count),
            _integers([_OP_N] * count),
            _integers([p.width for p in gemms]),
            _integers([source.shape[0]] * count),
            _integers([p.depth for p in gemms]),
            scalars(*[1.0] * count),
            panels,
            data_type,
            _integers([p.depth if stage.inner else p.width for p in gemms]),
            sources,
            data_type,
            _integers([stage.source_width] * count),
            scalars(*[0.0] * count),
            targets,
            data_type,
            _integers([stage.target_width] * count),
            count,
            _integers([1] * count),
            _COMPUTE_64F if double else _COMPUTE_32F,
        )
        if status:
            raise RuntimeError(f"cublasGemmGroupedBatchedEx failed with status {status}")
