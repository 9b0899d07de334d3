"""Interleaving the outputs of a layer's tile rows, as a Triton kernel.

A GEMM's own stores would each fill two bytes of a 32-byte sector. This pass fills whole lines, from the L2 cache.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.kernels.launch import Launcher

_VALUES = 4096  # that one program moves


@triton.jit
def interleave_rows(
    source: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * (ROWS * HEIGHT)
    position, row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, SLOTS)[None, :]
    inside, places = (position < HEIGHT) & (row < ROWS), position * ROWS + row
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    values = tl.load(source + start + row * HEIGHT + position, mask=inside)
    if bias is not None:
        values += tl.load(bias + places, mask=inside)
    tl.store(target + start + places, values, mask=inside)


class Interleaver:
    def __init__(self, rows: int, height: int, overlap: bool, variant: object) -> None:
        slots = triton.next_power_of_2(rows)
        block = min(max(1, _VALUES // slots), triton.next_power_of_2(height))
        constants = {"ROWS": rows, "HEIGHT": height, "SLOTS": slots, "BLOCK": block, "OVERLAP": overlap}
        self._launcher = Launcher(interleave_rows, constants, {"launch_pdl": overlap}, variant)
        self._blocks, self._features = -(-height // block), rows * height

    def __call__(self, source: Tensor, bias: Tensor | None, target: Tensor) -> None:
        self._launcher((source.numel() // self._features, self._blocks), source.get_device(), source, bias, target)
