"""A stage as one Triton kernel on tensor cores, with one program for each block of the result."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.plan import Product
from blrinfer.kernels.prefetch import prefetch
from blrinfer.kernels.quantized.codes import code_constants, multiply_codes, prefetch_codes
from blrinfer.kernels.tuning import PortableConfig, Request

_FIELDS = tl.constexpr(len(Product._fields))
# Token blocks that walk over the column blocks together, so that they share each panel in the L2 cache.
_GROUP = tl.constexpr(16)


@triton.jit
def aligned(value: tl.tensor, GRANULE: tl.constexpr) -> tl.tensor:
    """Return the value itself, in a form from which the compiler sees that it may use vector loads."""
    return value // GRANULE * GRANULE


@triton.jit
def _find_product(
    products: tl.tensor, count: tl.tensor, block: tl.tensor, BLOCK_N: tl.constexpr, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the product that owns a column block, and the block's first column within that product."""
    slots = tl.arange(0, SLOTS)
    widths = tl.load(products + slots * _FIELDS, mask=slots < count, other=0).to(tl.int32)
    blocks = tl.cdiv(widths, BLOCK_N)
    before = tl.cumsum(blocks, 0) <= block
    product = products + tl.sum(before.to(tl.int32)) * _FIELDS
    return product, (block - tl.sum(tl.where(before, blocks, 0))) * BLOCK_N


@triton.jit
def _prefetch_corner(
    start: tl.tensor, stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Ask the L2 cache for the corner [ROWS, COLUMNS] of a matrix [rows, columns], 64 bytes a request."""
    row = tl.minimum(tl.arange(0, ROWS), rows - 1)
    column = tl.minimum(tl.arange(0, (COLUMNS + 31) // 32) * 32, columns - 1)
    prefetch(start + row[:, None].to(tl.int64) * stride + column[None, :])


@triton.jit
def multiply(
    left: tl.tensor,
    right: tl.tensor,
    left_mask: tl.tensor,
    right_mask: tl.tensor,
    depth: tl.tensor,
    left_step: tl.tensor,
    right_step: tl.tensor,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    PRECISION: tl.constexpr = None,
) -> tl.tensor:
    """Multiply the rows that `left` points to by the columns that `right` points to, in float32."""
    if SPLIT == 1:
        k = tl.arange(0, BLOCK_K)
        left_k, right_k = k[None, :], k[:, None]
        left, left_mask = left[:, None] + left_k * left_step, left_mask[:, None]
        right, right_mask = right[None, :] + right_k * right_step, right_mask[None, :]
        total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    else:
        # A few tokens give a block too small to share among warps, so each warp takes part of the depth.
        part: tl.constexpr = BLOCK_K // SPLIT
        k = tl.arange(0, SPLIT)[:, None] * part + tl.arange(0, part)[None, :]
        left_k, right_k = k[:, None, :], k[:, :, None]
        left, left_mask = left[None, :, None] + left_k * left_step, left_mask[None, :, None]
        right, right_mask = right[None, None, :] + right_k * right_step, right_mask[None, None, :]
        total = tl.zeros((SPLIT, left.shape[1], right.shape[2]), tl.float32)
    for done in range(0, depth, BLOCK_K):
        if WHOLE_STEPS:
            a, b = tl.load(left, mask=left_mask, other=0.0), tl.load(right, mask=right_mask, other=0.0)
        else:
            a = tl.load(left, mask=left_mask & (left_k < depth - done), other=0.0)
            b = tl.load(right, mask=right_mask & (right_k < depth - done), other=0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        left += BLOCK_K * left_step
        right += BLOCK_K * right_step
    if SPLIT > 1:
        result = tl.sum(total, 0)
    else:
        result = total
    return result


@triton.jit(do_not_specialize=["tokens", "source_stride", "target_stride", "fused_at", "count", "scatter_at", "blocks"])
def portable_stage(
    source: tl.tensor,
    factor: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    tokens: tl.int32,
    source_stride: tl.int32,
    target_stride: tl.int32,
    fused_at: tl.int32,
    count: tl.int32,
    scatter_at: tl.int32,
    blocks: tl.int32,
    BY_WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    CARRY: tl.constexpr,
    SCATTER: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    GRANULE: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    WHOLE_STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    group, within = tl.program_id(0) // (_GROUP * blocks), tl.program_id(0) % (_GROUP * blocks)
    group_size = tl.minimum(tl.cdiv(tokens, BLOCK_M) - group * _GROUP, _GROUP)
    rows = (group * _GROUP + within % group_size) * BLOCK_M + tl.arange(0, BLOCK_M)

    product, first = _find_product(table + fused_at, count, within // group_size, BLOCK_N, SLOTS)
    width = aligned(tl.load(product).to(tl.int32), GRANULE)
    depth = aligned(tl.load(product + 1).to(tl.int32), GRANULE)
    source_column = aligned(tl.load(product + 2), GRANULE)
    target_column = aligned(tl.load(product + 3), GRANULE)
    offset = aligned(tl.load(product + 4), GRANULE)
    panel = factor + offset
    columns = first + tl.arange(0, BLOCK_N)
    row_mask, column_mask = rows < tokens, columns < width

    if OVERLAP:
        # This kernel may start while the one before it still runs. Its weights do not depend on that one.
        if scales is not None:
            rows_here = tl.minimum(width - first, BLOCK_N)
            prefetch_codes(factor, scales, offset + first.to(tl.int64) * depth, rows_here * depth, BITS, GROUP)
        elif PREFETCH > 0:
            if depth > 0:
                if BY_WIDTH:
                    _prefetch_corner(panel + first.to(tl.int64) * depth, depth, width - first, depth, BLOCK_N, PREFETCH)
                else:
                    _prefetch_corner(panel + first, width, depth, width - first, PREFETCH, BLOCK_N)
        gdc_wait()
        gdc_launch_dependents()

    if BLOCK_M >= 128:
        # Reading some rows twice costs a large block less than masks in its loop.
        read_rows, read_columns = tl.minimum(rows, tokens - 1), tl.where(column_mask, columns, columns % GRANULE)
        read_columns = tl.max_contiguous(tl.multiple_of(read_columns, GRANULE), GRANULE)
        left_mask, right_mask = tl.full([BLOCK_M], 1, tl.int1), tl.full([BLOCK_N], 1, tl.int1)
    else:
        read_rows, read_columns, left_mask, right_mask = rows, columns, row_mask, column_mask
    source_rows = source + read_rows.to(tl.int64) * aligned(source_stride, GRANULE)
    left = source_rows + source_column
    if scales is not None:
        right = offset + read_columns.to(tl.int64) * depth
        masks = (left_mask, right_mask)
        total = multiply_codes(
            left, right, factor, scales, masks, depth, BITS, FLOATING, GROUP, GRANULE, BLOCK_K, SPLIT
        )
    elif BY_WIDTH:
        right = panel + read_columns.to(tl.int64) * depth
        total = multiply(left, right, left_mask, right_mask, depth, 1, 1, BLOCK_K, SPLIT, WHOLE_STEPS)
    else:
        total = multiply(
            left, panel + read_columns, left_mask, right_mask, depth, 1, width, BLOCK_K, SPLIT, WHOLE_STEPS
        )

    if CARRY:
        carry = aligned(tl.load(product + 5).to(tl.int32), GRANULE)
        carried = source_rows[:, None] + aligned(tl.load(product + 6), GRANULE) + columns[None, :]
        total += tl.load(carried, mask=row_mask[:, None] & (columns < carry)[None, :], other=0.0)
    if INTERLEAVE > 1:
        places = columns * INTERLEAVE + target_column // width
    else:
        places = target_column + columns
    if bias is not None:
        total += tl.load(bias + places, mask=column_mask, other=0.0)[None, :]
    if SCATTER:
        places = tl.load(table + scatter_at + places, mask=column_mask, other=0)
        places = tl.max_contiguous(tl.multiple_of(places, GRANULE), GRANULE)
    out = target + rows.to(tl.int64)[:, None] * aligned(target_stride, GRANULE) + places[None, :]
    tl.store(out, total.to(target.dtype.element_ty), mask=row_mask[:, None] & column_mask[None, :])


def stage_arguments(request: Request, block_n: int) -> tuple[dict[str, Any], tuple[int, ...], int]:
    """Return what this kernel shares with the step kernel: constants, integer arguments and its column blocks."""
    placed, stage = request.placed, request.placed.stage
    constants = code_constants(request.codec) | {
        "CARRY": any(product.carry for product in stage.fused),
        "SCATTER": stage.scatter is not None,
        "SLOTS": max(32, triton.next_power_of_2(len(stage.fused))),
        "BLOCK_N": block_n,
        "OVERLAP": request.hopper,  # programmatic dependent launch
    }
    sizes = (stage.source_width, stage.target_width, placed.fused_at, len(stage.fused), placed.scatter_at)
    return constants, sizes, sum(-(-product.width // block_n) for product in stage.fused)


class PortableStage:
    """One stage, bound to one configuration of the kernel."""

    def __init__(self, request: Request, config: PortableConfig) -> None:
        stage, self._codes, self._block_m = request.placed.stage, request.codec.quantized, config.block_m
        constants, self._sizes, self._blocks = stage_arguments(request, config.block_n)
        constants |= {
            "BY_WIDTH": stage.by_width,
            "INTERLEAVE": len(stage.fused) if request.interleave else 1,
            "GRANULE": 64 if self._codes and stage.granule == 64 else 8 if stage.granule >= 8 else 1,
            "BLOCK_M": config.block_m,
            "BLOCK_K": config.block_k,
            "SPLIT": config.split,
            "WHOLE_STEPS": stage.granule % config.block_k == 0,
            "PREFETCH": config.prefetch if request.hopper else 0,
        }
        options = {"num_warps": config.warps, "num_stages": config.stages, "launch_pdl": request.hopper}
        self.launcher = Launcher(portable_stage, constants, options, request.variant)

    def __call__(self, source: Tensor, factor: Any, bias: Tensor | None, target: Tensor, table: Tensor) -> None:
        launcher, sizes, blocks = self.launcher, self._sizes, self._blocks
        tokens = target.numel() // sizes[1]
        values, scales = factor if self._codes else (factor, None)
        tensors: Sequence[Any] = (source, values, scales, bias, target, table)
        if launcher.compiled is not None:  # given a tensor, Triton asks the driver about its address on every call
            tensors = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        launcher(-(-tokens // self._block_m) * blocks, source.get_device(), *tensors, tokens, *sizes, blocks)
