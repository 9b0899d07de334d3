"""The pass that adds the results of programs that shared a product's depth. Its order is fixed, as atomics' is not."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit(do_not_specialize=["parts", "size", "width"])
def add_parts(
    results: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    parts: tl.int32,
    size: tl.int32,
    width: tl.int32,
    GRANULE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Rounding to the granule changes no value, and shows the compiler that it may move whole vectors.
    at, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), size // GRANULE * GRANULE
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    total = tl.zeros([BLOCK], tl.float32) if bias is None else tl.load(bias + at % width).to(tl.float32)
    for part in tl.range(parts, loop_unroll_factor=4):
        total += tl.load(results + part * size + at, mask=at < size)
    tl.store(target + at, total, mask=at < size)
