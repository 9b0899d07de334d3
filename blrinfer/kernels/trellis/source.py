"""The pass that writes a part of the products' source: it scales, rotates, orders and rounds the columns."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.kernels.bands import CHUNK, FIELDS, VECTOR_BYTES, Span
from blrinfer.kernels.prefetch import prefetch_run
from blrinfer.kernels.trellis.rounding import LEAST_RANGE, MOST_LEVEL
from blrinfer.kernels.trellis.strips import find_block

_CHUNK, _SPAN = tl.constexpr(CHUNK), tl.constexpr(len(Span._fields))
_LEAST_RANGE, _MOST_LEVEL = tl.constexpr(LEAST_RANGE), tl.constexpr(MOST_LEVEL)
_INPUT_SCALES, _VECTOR = tl.constexpr(FIELDS.input_scales), tl.constexpr(VECTOR_BYTES // 2)


@triton.jit
def _signs(dtype: tl.constexpr, SIDE: tl.constexpr, ROTATION: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Return Hadamard blocks of ±1. Unless W is 0, their columns are in the decoded operand's order, which is free."""
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    if W:
        column = column // 64 * 64 + column // W % 4 * 16 + column % 64 // (4 * W) * W + column % W
    shared = row & column & (ROTATION - 1)
    odd = 0x6996 >> ((shared ^ shared >> 4) & 15) & 1  # the constant holds the parity of each four bits
    return tl.where((row ^ column) < ROTATION, 1.0 - 2.0 * odd, 0.0).to(dtype)


@triton.jit
def _routed_row(order: tl.tensor, token: tl.tensor, top_k: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Return the row of the values that a pair reads."""
    return (token // top_k if order is None else tl.load(order + token, mask=inside, other=0)).to(tl.int64)


_SIZES = "spans_at", "first_span", "chunks_at", "runs", "parts", "tokens", "width", "source_width", "steps_width"


@triton.jit(do_not_specialize=[*_SIZES, "experts", "stride", "top_k", "sharers"])
def write_source(
    values: tl.tensor,
    scales: tl.tensor,
    source: tl.tensor,
    steps: tl.tensor,
    table: tl.tensor,
    spans_at: tl.int32,
    first_span: tl.int32,
    chunks_at: tl.int32,
    runs: tl.int32,
    parts: tl.int32,
    tokens: tl.int32,
    width: tl.int32,
    source_width: tl.int32,
    steps_width: tl.int32,
    routes: tl.tensor,
    experts: tl.int32,
    stride: tl.int32,
    order: tl.tensor,
    top_k: tl.int32,
    sharers: tl.int32,
    SORTED: tl.constexpr,
    GATED: tl.constexpr,
    ROTATION: tl.constexpr,
    GRANULE: tl.constexpr,
    SIDE: tl.constexpr,
    LINES: tl.constexpr,
    W: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write one of a span's `runs`, of LINES * SIDE columns, for some tokens. A span that is rounded has one run.

    An intermediate, which has no scales, is the sum of its `parts`. With `routes`, the table is a directory of
    experts, and `sharers` programs take each block of pairs. GATED values are twice as wide, and go through SwiGLU.
    """
    if OVERLAP:
        gdc_launch_dependents()  # the product that follows fetches its codes meanwhile
    first, every = tl.program_id(0), tl.num_programs(0)
    if routes is not None:
        table, first, tokens = find_block((table, experts, stride), routes, first // sharers, SORTED)
        first, every = first + tl.program_id(0) % sharers, sharers
        spans, chunks_at = tl.load(table + spans_at + 1), tl.load(table + chunks_at).to(tl.int32)
        spans_at = tl.load(table + spans_at).to(tl.int32)
        if scales is not None:
            scales += tl.load(table + _INPUT_SCALES) * _VECTOR
        if OVERLAP:
            prefetch_run(table, 8 * stride)
        if (first >= tokens) | (tl.program_id(1) // runs >= spans):
            if OVERLAP:
                gdc_wait()  # or this kernel might end before the last, and let the next one read too soon
            return
    span = table + spans_at + tl.program_id(1) // runs * _SPAN
    line = (tl.program_id(1) % runs * LINES + tl.arange(0, LINES)[:, None]) * (SIDE // _CHUNK)
    chunk, inside = tl.load(span).to(tl.int32) + line, line < tl.load(span + 1).to(tl.int32)
    # Rounding to the granule changes no value, and shows the compiler that it may load whole vectors.
    left = tl.load(table + chunks_at + 2 * chunk, mask=inside, other=0).to(tl.int32) // GRANULE * GRANULE
    count = tl.load(table + chunks_at + 2 * chunk + 1, mask=inside, other=0).to(tl.int32) // GRANULE * GRANULE
    width, source_width = width // GRANULE * GRANULE, source_width // _CHUNK * _CHUNK
    column, signs = tl.arange(0, SIDE)[None, :], _signs(values.dtype.element_ty, SIDE, ROTATION, W)
    floored = tl.load(span + 2) != 0
    if OVERLAP:
        if scales is not None:
            sharer = tl.program_id(0) if routes is None else tl.program_id(0) % sharers
            prefetch_run(scales, 2 * width * (sharer + tl.program_id(1) == 0))
        gdc_wait()
    if scales is not None:
        scale = tl.load(scales + left + column, mask=column < count, other=0.0)
    values += left + column
    pitch, row = width * (1 + GATED), first.to(tl.int64) if routes is None else _routed_row(order, first, top_k, True)
    following = tl.load(values + row * pitch, mask=column < count, other=0.0)
    following_up = tl.load(values + row * pitch + width, mask=column < count, other=0.0) if GATED else following
    for token in range(first, tokens, every):
        given, more = values + tl.cast(token, tl.int64) * width, token + every < tokens
        if routes is None:
            ahead = given + every * width
        else:
            ahead = values + _routed_row(order, token + every, top_k, more) * pitch
        lines, following = following, tl.load(ahead, mask=column < count * more.to(tl.int32), other=0.0)
        if GATED:
            gate = lines.to(tl.float32)
            lines = (gate * tl.sigmoid(gate) * following_up).to(lines.dtype)
            following_up = tl.load(ahead + width, mask=column < count * more.to(tl.int32), other=0.0)
        if scales is None:
            total = lines.to(tl.float32)
            for part in tl.range(1, parts, loop_unroll_factor=3):
                total += tl.load(given + part * tokens * width, mask=column < count, other=0.0)
            rotated = tl.dot(total.to(lines.dtype), signs) if W else total.to(lines.dtype).to(tl.float32)
        else:
            rotated = tl.dot(lines * scale, signs)
        if steps is None:
            written = (rotated * ROTATION**-0.5).to(source.dtype.element_ty)
        else:
            # As integers, magnitudes keep their order, and NaN is above all. So it reaches the token's outputs.
            most = tl.max(rotated.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
            step = tl.maximum(most * ROTATION**-0.5, _LEAST_RANGE, tl.PropagateNan.ALL) / _MOST_LEVEL
            if scales is None:
                step = tl.maximum(step, tl.load(steps + token, mask=floored, other=0.0), tl.PropagateNan.ALL)
            tl.store(steps + (first_span + tl.program_id(1)) * steps_width + token, step)
            # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, several times faster than a conversion.
            written = (rotated * (ROTATION**-0.5 / step) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(source + tl.cast(token, tl.int64) * source_width + (chunk * _CHUNK + column), written, mask=inside)
