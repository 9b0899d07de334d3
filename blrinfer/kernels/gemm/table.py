"""The integers that a product's kernels read on the device."""

import numpy as np
import torch
from torch import Tensor

from blrinfer.kernels.gemm.operands import Compressed, Operand
from blrinfer.kernels.gemm.steps import Field


class Table:
    def __init__(self) -> None:
        self._parts, self._length = [np.zeros(0, np.int64)], 0
        self._scatters: dict[Compressed, int] = {}

    def append(self, values: np.ndarray) -> int:
        """Gives their place."""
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
    """A bound, for any schedule, on the table and the pointers that a grouped call makes of it."""
    tiles, depth = len(a.heights) * len(b.widths), len(a.widths)
    compressed = [operand for operand in (a, b) if isinstance(operand, Compressed)]
    gemms = tiles * (depth * len(compressed) + 1 + 4 * any(operand.diagonal for operand in compressed))
    return 8 * (len(Field) * gemms + sum(int(operand.ranks.sum()) for operand in compressed))
