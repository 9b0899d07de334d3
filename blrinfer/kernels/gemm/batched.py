"""A step as strided batched GEMMs in torch, or as one grouped GEMM in cuBLAS with a group for each shape."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blrinfer.kernels.cublas.grouped import Group, GroupedGemm
from blrinfer.kernels.gemm.steps import Field, Step, Table

_OFFSETS = [Field.LEFT, Field.RIGHT, Field.OUT]
_SHAPE = [Field.M, Field.N, Field.K, Field.LEFT_STRIDE, Field.RIGHT_STRIDE, Field.OUT_STRIDE]
_setting = threading.RLock()


@contextmanager
def float32_precision(device: torch.device, dtype: torch.dtype, tf32: bool = False) -> Iterator[None]:
    """Multiply float32 in the precision that is asked for, whatever torch's process-wide setting says."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul
    if dtype != torch.float32 or (device.type != "cuda" and matmul.fp32_precision in ("none", "ieee")):
        yield
        return
    with _setting:
        earlier, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = earlier


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def batches(gemms: np.ndarray) -> list[range]:
    """Return the runs of GEMMs that differ only by a constant, forward step in their offsets."""
    steps = np.diff(gemms, axis=0)
    offsets = steps[:, _OFFSETS]
    joinable = np.all(np.delete(steps, _OFFSETS, axis=1) == 0, axis=1) & np.all(offsets >= 0, axis=1)
    repeats = np.all(np.diff(offsets, axis=0, prepend=-1) == 0, axis=1)
    found, start = [], 0
    for number in range(len(steps)):
        if not joinable[number] or (number > start and not repeats[number]):
            found.append(range(start, start := number + 1))
    return [*found, range(start, len(gemms))]


class BatchedStep:
    def __init__(self, step: Step) -> None:
        self._calls, rows = [], step.gemms.tolist()
        for batch in batches(step.gemms):
            row, views = rows[batch.start], []
            m, n, k = row[: Field.LEFT]
            for field, shape, by_columns in zip(_OFFSETS, ((m, k), (k, n), (m, n)), (*step.by_columns, 0), strict=True):
                view = _View(shape, (1, row[field + 1]) if by_columns else (row[field + 1], 1), row[field])
                if len(batch) > 1:
                    apart = rows[batch.start + 1][field] - row[field]
                    view = _View((len(batch), *shape), (apart, *view.strides), view.offset)
                views.append(view)
            self._calls.append((Tensor.baddbmm_ if len(batch) > 1 else Tensor.addmm_, views))

    def __call__(self, tensors: Sequence[Tensor], table: Tensor, alpha: float, beta: float) -> None:
        bases = [(tensor, tensor.storage_offset()) for tensor in tensors]
        for multiply, views in self._calls:
            left, right, out = (
                tensor.as_strided(view.shape, view.strides, start + view.offset)
                for (tensor, start), view in zip(bases, views, strict=True)
            )
            multiply(out, left, right, alpha=alpha, beta=beta)


def has_aligned_offsets(step: Step, itemsize: int) -> bool:
    return not (step.gemms[:, _OFFSETS] * itemsize % 16).any()


class GroupedStep:
    def __init__(self, step: Step, table: Table, tf32: bool) -> None:
        # A grouped call takes no GEMM without depth.
        deep = step.gemms[:, Field.K] > 0
        self._empty = None if deep.all() else BatchedStep(step._replace(gemms=step.gemms[~deep]))
        shapes, owners, sizes = np.unique(step.gemms[deep][:, _SHAPE], axis=0, return_inverse=True, return_counts=True)
        groups = [Group(*shape, size) for shape, size in zip(shapes.tolist(), sizes.tolist(), strict=True)]  # type: ignore[call-arg]
        self._gemm = GroupedGemm(groups, step.by_columns, tf32) if groups else None
        offsets = step.gemms[deep][np.argsort(owners.ravel(), kind="stable")][:, _OFFSETS].T
        self._at, self._count = table.append(offsets), offsets.shape[1]

    def __call__(self, tensors: Sequence[Tensor], table: Tensor, alpha: float, beta: float) -> None:
        if self._empty:
            self._empty(tensors, table, alpha, beta)
        if self._gemm:
            self._gemm(tensors, table.as_strided((3, self._count), (self._count, 1), self._at), alpha, beta)
