"""A stand-in for `trellis_product` on experts, since the interpreter runs no Gluon. Only its loop is its own."""

import triton
import triton.language as tl

from blrinfer.formats.trellis import INCREMENT, MULTIPLIER
from blrinfer.kernels.trellis.strips import (
    find_expert_strip,
    load_scales,
    outputs_of,
    read_segment,
    rescaled,
    store_outputs,
)

_MULTIPLIER, _INCREMENT = tl.constexpr(MULTIPLIER), tl.constexpr(INCREMENT)


@triton.jit
def _levels(panel, blocks, bits, row, column, STATE_BITS: tl.constexpr):
    block, bit = panel + (row // 16 * blocks + column // 16) * 32 * bits, (row % 16 * 16 + column % 16) * bits
    window = bit.to(tl.int64) * 0
    for byte in tl.static_range(3):
        window += tl.load(block + (bit // 8 + byte) % (32 * bits)).to(tl.int64) << 8 * byte
    hashed = (window >> bit % 8 & 2**STATE_BITS - 1) * _MULTIPLIER + _INCREMENT
    return ((hashed & 255) + (hashed >> 8 & 255) + (hashed >> 16 & 255) + (hashed >> 24 & 255) + 3) // 4 - 128


@triton.jit
def plain_product(
    codes,
    scales,
    source,
    steps,
    bias,
    target,
    table,
    at,
    halvings,
    tokens,
    source_width,
    steps_width,
    target_width,
    routes,
    experts,
    stride,
    SORTED: tl.constexpr,
    STATE_BITS: tl.constexpr,
    GRANULE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
    AHEAD: tl.constexpr,
):
    job = tl.program_id(1), tl.program_id(0)
    first, end, top, band, segments, count = find_expert_strip((table, experts, stride), at, routes, job, ROWS, SORTED)
    if end == 0:
        return
    token, row = first + tl.arange(0, TOKENS)[:, None], top + tl.arange(0, ROWS)[None, :]
    sums = tl.zeros([TOKENS, ROWS], tl.float32 if steps is None else tl.int32)
    for number in range(count):
        start, blocks, depth, bits, left, rescales, _ = read_segment(segments, number)
        if rescales and steps is not None:
            sums = rescaled(sums, steps + token, steps + band[4] * steps_width + token)
        for column in range(0, depth, 64):
            down = tl.minimum(column + tl.arange(0, 64)[:, None], 16 * blocks - 1)
            levels = _levels(codes + start, blocks, bits, tl.minimum(row, band[1] - 1), down, STATE_BITS)
            given = tl.load(source + tl.minimum(token, end - 1) * source_width + left + column + tl.arange(0, 64))
            sums += tl.sum(given.to(sums.dtype)[:, :, None] * levels.to(sums.dtype), 1)
    ends = steps, steps_width, bias, target, end, target_width
    values = outputs_of(sums, load_scales(scales, band, row).to(tl.float32), ends, band, (token, row))
    store_outputs(values, ends, band, (token, row), halvings, GRANULE)
