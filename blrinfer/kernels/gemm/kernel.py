"""A step as one Triton kernel, around the loop of the portable one. It serves GEMMs that are many and small."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.kernels.gemm.steps import Field, Step, Table
from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.portable.kernel import aligned, multiply
from blrinfer.kernels.tuning import PortableConfig

_FIELDS = tl.constexpr(len(Field))


@triton.jit
def _lines(
    start: tl.tensor, gemm: tl.tensor, lines: tl.tensor, ALONG_DEPTH: tl.constexpr, GRANULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return where an operand's rows or columns start, and their step in depth. `gemm` points to offset and stride."""
    start, stride = start + aligned(tl.load(gemm), GRANULE), aligned(tl.load(gemm + 1), GRANULE)
    if ALONG_DEPTH:
        pointers, step = start + lines * stride, 1
    else:
        pointers, step = start + lines, stride
    return pointers, step


@triton.jit(do_not_specialize=["gemms_at", "scatter_at", "blocks"])
def gemm_step(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    alpha: tl.float32,
    beta: tl.float32,
    gemms_at: tl.int64,
    scatter_at: tl.int64,
    blocks: tl.int32,
    LEFT_BY_COLUMNS: tl.constexpr,
    RIGHT_BY_COLUMNS: tl.constexpr,
    SCATTER: tl.constexpr,
    READ_OUT: tl.constexpr,
    GRANULE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Every GEMM gets `blocks` programs, as many as the largest needs."""
    gemm, block = table + gemms_at + (tl.program_id(0) // blocks).to(tl.int64) * _FIELDS, tl.program_id(0) % blocks
    m, n = aligned(tl.load(gemm).to(tl.int32), GRANULE), aligned(tl.load(gemm + 1).to(tl.int32), GRANULE)
    depth = aligned(tl.load(gemm + 2).to(tl.int32), GRANULE)
    down = tl.cdiv(m, BLOCK_M)
    rows, first = block % down * BLOCK_M + tl.arange(0, BLOCK_M), block // down * BLOCK_N
    columns = first + tl.arange(0, BLOCK_N)
    row_mask, column_mask = rows < m, columns < n
    lefts, left_step = _lines(left, gemm + 3, rows, not LEFT_BY_COLUMNS, GRANULE)
    rights, right_step = _lines(right, gemm + 5, columns, RIGHT_BY_COLUMNS, GRANULE)
    if SCATTER:
        places = tl.load(table + scatter_at + tl.load(gemm + 9) + rows, mask=row_mask, other=0)
    else:
        places = rows
    outs = out + aligned(tl.load(gemm + 7), GRANULE) + places * aligned(tl.load(gemm + 8), GRANULE)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    if first < n:
        total = multiply(
            lefts, rights, row_mask, column_mask, depth, left_step, right_step, BLOCK_K, 1, False, PRECISION
        )
        total *= alpha
        targets, mask = outs[:, None] + columns[None, :], row_mask[:, None] & column_mask[None, :]
        if READ_OUT:
            total += beta * tl.load(targets, mask=mask, other=0.0).to(tl.float32)
        tl.store(targets, total.to(out.dtype.element_ty), mask=mask)


def _blocks(gemms: np.ndarray, config: PortableConfig) -> np.ndarray:
    return -(-gemms[:, Field.M] // config.block_m) * -(-gemms[:, Field.N] // config.block_n)


def step_config(gemms: np.ndarray, itemsize: int, processors: int) -> PortableConfig:
    """Return the largest block that fills the card, with no more stages than the depth has steps. All fit in 99 KB."""
    depth = int(gemms[:, Field.K].max())
    block_k = 16 if itemsize > 2 else 32 if depth <= 256 else 64
    stages = 1 if depth <= block_k else 3
    large = PortableConfig(128, 128, block_k, 8 if itemsize > 2 else 4, stages)
    if _blocks(gemms, large).sum() >= processors and depth > 32:
        return large
    wide = PortableConfig(64, 128, block_k, 4, stages)
    return wide if _blocks(gemms, wide).sum() >= processors else PortableConfig(64, 64, block_k, 4, stages + 1)


class TritonStep:
    def __init__(
        self,
        step: Step,
        table: Table,
        scatter_at: int,
        config: PortableConfig,
        options: tuple[bool, bool, bool],
        variant: tuple[torch.device, torch.dtype],
    ) -> None:
        """`options` say whether all tensors are 16-byte aligned, whether to use TF32 and whether this is Hopper."""
        on_boundaries, tf32, overlap = options
        gemms = step.gemms if step.fused is None else step.fused
        granule = 16 // variant[1].itemsize
        constants = {
            "LEFT_BY_COLUMNS": step.by_columns[0],
            "RIGHT_BY_COLUMNS": step.by_columns[1],
            "SCATTER": step.fused is not None,
            "GRANULE": 1 if (gemms % granule).any() or not on_boundaries else granule,
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "PRECISION": "tf32" if tf32 else "ieee",
            "OVERLAP": overlap,
        }
        launch = {"num_warps": config.warps, "num_stages": config.stages, "launch_pdl": overlap}
        self._launchers = [
            Launcher(gemm_step, constants | {"READ_OUT": read}, launch, variant) for read in (False, True)
        ]
        blocks = int(_blocks(gemms, config).max())
        self._programs, self._sizes = len(gemms) * blocks, (table.append(gemms), scatter_at, blocks)

    def __call__(self, tensors: Sequence[Tensor], table: Tensor, alpha: float, beta: float) -> None:
        launcher, pointers = self._launchers[beta != 0], (*tensors, table)
        arguments = pointers if launcher.compiled is None else [tensor.data_ptr() for tensor in pointers]
        launcher(self._programs, table.get_device(), *arguments, alpha, beta, *self._sizes)
