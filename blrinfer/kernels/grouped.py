"""A stage as one grouped GEMM in cuBLAS."""

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels.cublas import Group, GroupedGemm
from blrinfer.kernels.reference import add_carry
from blrinfer.kernels.tables import Placed


class GroupedStage:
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
        groups = (
            Group(
                len(source),
                p.width,
                p.depth,
                stage.source_width,
                p.depth if stage.by_width else p.width,
                target.size(1),
            )
            for p in gemms
        )
        offsets = table[self._pointers_at : self._pointers_at + 3 * count].view(3, count)
        GroupedGemm(groups, (False, stage.by_width))((source, factor, target), offsets)
