"""Asking the L2 cache for weights ahead of their use."""

import triton
import triton.language as tl


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_run(start: tl.tensor, size: tl.tensor) -> None:
    """Prefetch `size` bytes, less any unaligned ends, in one request of one thread. It needs Hopper."""
    first = (start.to(tl.int64) + 15) // 16 * 16
    size = ((start.to(tl.int64) + size - first) // 16 * 16).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r",
        [first, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )
