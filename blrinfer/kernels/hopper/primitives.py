"""What the Hopper kernels share: TMA descriptors, barriers, and Gluon's names across its releases."""

from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from blrinfer.compat import shared_reinterpret
from blrinfer.kernels.plan import CHUNK

Shared: TypeAlias = gl.shared_memory_descriptor

# Triton renamed these after 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = shared_reinterpret()


@gluon.jit
def instruction(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def column_runs(block: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Return an accumulator's columns in runs of that width. This moves no data."""
    if block.shape[1] > WIDTH:
        left, right = block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()
        found = column_runs(left, WIDTH) + column_runs(right, WIDTH)
    else:
        found = (block,)
    return found


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@cache
def _template(dtype: torch.dtype, rows: int, columns: int, swizzle: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=8 * dtype.itemsize, rank=2)
    return TensorDescriptor.from_tensor(torch.empty(rows, columns, dtype=dtype, device="cpu"), [rows, columns], layout)


def descriptor(
    base: Tensor, rows: int, columns: int, block_rows: int, block_columns: int = CHUNK, swizzle: int = 0
) -> TensorDescriptor:
    """Describe a matrix to TMA. The `swizzle`, in bytes, is by default that of one chunk."""
    # The constructor repeats checks that the plan has made. They, or `copy.copy`, cost as much as the launch.
    found = object.__new__(TensorDescriptor)
    vars(found).update(vars(_template(base.dtype, block_rows, block_columns, swizzle or CHUNK * base.itemsize)))
    found.base, found.shape, found.strides = base, [rows, columns], [columns, 1]
    return found
