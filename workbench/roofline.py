"""The roofline of one layer: the time that its arithmetic and its memory traffic each need at the least."""

from typing import NamedTuple

import torch

from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.tlr import TLRLayout


class Ceilings(NamedTuple):
    operations_per_second: float
    bytes_per_second: float


class Work(NamedTuple):
    operations: int
    bytes: int

    def bound(self, ceilings: Ceilings) -> float:
        """Seconds that no kernel can beat, if all of the bytes come from or go to device memory."""
        return max(self.operations / ceilings.operations_per_second, self.bytes / ceilings.bytes_per_second)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """The rates of a large GEMM and of a large copy on this device, on random data."""
    side, length = (8192, 2**27) if device.type == "cuda" else (1024, 2**25)
    a, b, product = torch.randn(3, side, side, dtype=dtype, device=device)
    source, copy = torch.randn(2, length, dtype=dtype, device=device)
    calls = {"gemm": lambda: torch.mm(a, b.T, out=product), "copy": lambda: copy.copy_(source)}
    seconds = time_in_turn(calls, device, rounds=5)
    return Ceilings(2 * side**3 / seconds["gemm"], 2 * source.nbytes / seconds["copy"])


def tlr_work(layout: TLRLayout, tokens: int, itemsize: int) -> Work:
    """Operations without padding. Bytes count the intermediate twice: it is written, then read."""
    values = sum(tile.rank * (tile.outer_shape[1] + tile.inner_shape[1]) for tile in layout.tiles)
    rank = sum(tile.stored_rank for tile in layout.tiles)
    return Work(2 * tokens * values, itemsize * (layout.values + tokens * (sum(layout.shape) + 2 * rank)))


def blast_work(layout: BlastLayout, tokens: int, itemsize: int) -> Work:
    """Bytes count both intermediates twice. A kernel that keeps them in the L2 cache can beat this bound."""
    middle = 2 * layout.rank * sum(layout.grid)
    return Work(2 * tokens * layout.values, itemsize * (layout.values + tokens * (sum(layout.shape) + middle)))
