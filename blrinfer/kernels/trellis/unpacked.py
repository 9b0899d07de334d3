"""The product with a factor whose levels have been unpacked, for a prefill on any card from Ampere on.

A program cannot hold the sums of enough tokens to pay for decoding its strip, unless it has Hopper's tensor cores.
"""

import triton
import triton.language as tl

from blrinfer.kernels.bands import PADDING
from blrinfer.kernels.trellis.strips import (
    aligned,
    find_strip,
    first_line,
    line_of,
    load_scales,
    outputs_of,
    part_of,
    read_segment,
    rescaled,
    store_outputs,
)

_PADDING = tl.constexpr(PADDING)


@triton.jit(do_not_specialize=["at", "halvings", "tokens", "source_width", "steps_width", "target_width"])
def unpacked_product(
    levels: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,
    steps: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    at: tl.int32,
    halvings: tl.int32,
    tokens: tl.int32,
    source_width: tl.int32,
    steps_width: tl.int32,
    target_width: tl.int32,
    UNIT: tl.constexpr,
    GRANULE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply TOKENS tokens by a strip of ROWS rows. Tokens beyond the last read it again."""
    job, across = tl.program_id(0), tl.arange(0, DEPTH)
    top, band, segments, count = find_strip(table, at, tl.program_id(1), ROWS)
    token, row = (job >> halvings) * TOKENS + tl.arange(0, TOKENS)[:, None], top + tl.arange(0, ROWS)[None, :]
    source += tl.minimum(token, tokens - 1).to(tl.int64) * aligned(source_width, _PADDING) + across[None, :]
    sums = tl.zeros([TOKENS, ROWS], tl.float32 if steps is None else tl.int32)
    for number in range(count):
        _, _, depth, _, left, rescales, start = read_segment(segments, number)
        if steps is not None:  # noqa: SIM102
            if rescales:
                sums = rescaled(sums, steps + token, steps + band[4] * steps_width + token)
        begin, end = part_of(depth, job, halvings, DEPTH)
        own = levels + (first_line(start, depth, top) + line_of(row)) * _PADDING + across[:, None]
        given = source + aligned(left, _PADDING)
        for column in range(begin, end, DEPTH):
            right = tl.load(own + (column // _PADDING * (_PADDING * (_PADDING - 1)) + column))
            sums = tl.dot(tl.load(given + column), right, sums, out_dtype=sums.dtype)
    ends = steps, steps_width, bias, target, tokens, target_width
    values = outputs_of(sums, load_scales(scales, band, row).to(tl.float32) * UNIT, ends, band, (token, row))
    store_outputs(values, ends, band, (token, row), job & (1 << halvings) - 1, GRANULE)
