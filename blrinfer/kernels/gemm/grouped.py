"""A step as one grouped GEMM in cuBLAS, with one group for each shape."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from blrinfer.kernels.cublas import Group, GroupedGemm
from blrinfer.kernels.gemm.batched import BatchedStep
from blrinfer.kernels.gemm.steps import Field, Step
from blrinfer.kernels.gemm.table import Table

_OFFSETS = [Field.LEFT, Field.RIGHT, Field.OUT]
_SHAPE = [Field.M, Field.N, Field.K, Field.LEFT_STRIDE, Field.RIGHT_STRIDE, Field.OUT_STRIDE]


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
