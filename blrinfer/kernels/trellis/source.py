"""The pass that writes a part of the products' source: it scales, rotates, orders and rounds the columns."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.kernels.bands import CHUNK, Span
from blrinfer.kernels.prefetch import prefetch_run
from blrinfer.kernels.trellis.rounding import LEAST_RANGE, MOST_LEVEL

_CHUNK, _SPAN = tl.constexpr(CHUNK), tl.constexpr(len(Span._fields))
_LEAST_RANGE, _MOST_LEVEL = tl.constexpr(LEAST_RANGE), tl.constexpr(MOST_LEVEL)


@triton.jit
def _signs(dtype: tl.constexpr, SIDE: tl.constexpr, ROTATION: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Return Hadamard blocks of ±1. Unless W is 0, their columns are in the decoded operand's order, which is free."""
    row, column = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    if W:
        column = column // 64 * 64 + column // W % 4 * 16 + column % 64 // (4 * W) * W + column % W
    shared = row & column & (ROTATION - 1)
    odd = 0x6996 >> ((shared ^ shared >> 4) & 15) & 1  # the constant holds the parity of each four bits
    return tl.where((row ^ column) < ROTATION, 1.0 - 2.0 * odd, 0.0).to(dtype)


_SIZES = "spans_at", "first_span", "chunks_at", "runs", "parts", "tokens", "width", "source_width", "steps_width"


@triton.jit(do_not_specialize=_SIZES)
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
    ROTATION: tl.constexpr,
    GRANULE: tl.constexpr,
    SIDE: tl.constexpr,
    LINES: tl.constexpr,
    W: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write one of a span's `runs`, of LINES * SIDE columns, for some tokens. A span that is rounded has one run.

    An intermediate, which has no scales, is the sum of its `parts`.
    """
    if OVERLAP:
        gdc_launch_dependents()  # the product that follows fetches its codes meanwhile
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
            prefetch_run(scales, 2 * width * (tl.program_id(0) + tl.program_id(1) == 0))
        gdc_wait()
    if scales is not None:
        scale = tl.load(scales + left + column, mask=column < count, other=0.0)
    values += left + column
    following = tl.load(values + tl.program_id(0).to(tl.int64) * width, mask=column < count, other=0.0)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        given, more = values + tl.cast(token, tl.int64) * width, token + tl.num_programs(0) < tokens
        lines = following
        following = tl.load(given + tl.num_programs(0) * width, mask=(column < count) & more, other=0.0)
        if scales is None:
            total = lines.to(tl.float32)
            for part in tl.range(1, parts, loop_unroll_factor=3):
                total += tl.load(given + part * tokens * width, mask=column < count, other=0.0)
            rotated = tl.dot(total.to(lines.dtype), signs)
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
