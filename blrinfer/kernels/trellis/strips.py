"""What the product kernels do around their loop: finding a strip in the table, and scaling and storing its sums.

A short program spends much of its time here, so no number is divided but by a shift.
"""

import triton
import triton.language as tl

from blrinfer.kernels.bands import BEYOND, PADDING, Band, Segment

_BAND, _SEGMENT = tl.constexpr(len(Band._fields)), tl.constexpr(len(Segment._fields))
_BEYOND, _PADDING = tl.constexpr(BEYOND), tl.constexpr(PADDING)


@triton.jit
def quotient(number: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Divide a number that is not negative by a power of two."""
    return (number.to(tl.uint32) // DIVISOR).to(tl.int32)


@triton.jit
def aligned(number: tl.tensor, GRANULE: tl.constexpr) -> tl.tensor:
    """Return a multiple of the granule unchanged. This shows the compiler that it may move whole vectors."""
    return quotient(number, GRANULE) * GRANULE


@triton.jit
def _field(entry: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    return tl.load(entry + NUMBER).to(tl.int32)


@triton.jit
def find_strip(
    table: tl.tensor, at: tl.tensor, strip: tl.tensor, ROWS: tl.constexpr, FAR: tl.constexpr = False
) -> tl.tuple:
    """Return the strip's first row within its band, the band's first five fields, its segments and their count.

    If they are FAR, the offset of the scales has 64 bits.
    """
    band = table + at
    rows = _field(band, 0)
    while strip * ROWS >= rows:
        strip -= quotient(rows + (ROWS - 1), ROWS)
        band += _BAND
        rows = _field(band, 0)
    fields = rows, _field(band, 1), _field(band, 2), tl.load(band + 3) if FAR else _field(band, 3), _field(band, 4)
    return strip * ROWS, fields, table + _field(band, 5), _field(band, 6) * (strip * ROWS < fields[1])


@triton.jit
def find_block(directory: tl.tuple, routes: tl.tensor, block: tl.tensor, SORTED: tl.constexpr) -> tl.tuple:
    """Return the table of a block's expert, and the block's first row and its last plus one.

    `routes` is what `sort_pairs` wrote, or else each pair's expert, and then each pair is a block. It is complete
    before the first of the experts' kernels starts, so none of them has to wait before it reads it.
    """
    table, experts, stride = directory
    if SORTED:
        entry = routes + 1 + 3 * block
        expert, first, end = tl.where(block < tl.load(routes), tl.load(entry), -1), _field(entry, 1), _field(entry, 2)
    else:
        expert, first, end = tl.load(routes + block), block, block + 1
    known = (expert >= 0) & (expert < experts)
    return table + tl.where(known, expert, experts).to(tl.int32) * stride, first * known, end * known


@triton.jit
def find_expert_strip(
    directory: tl.tuple, field: tl.tensor, routes: tl.tensor, job: tl.tuple, ROWS: tl.constexpr, SORTED: tl.constexpr
) -> tl.tuple:
    """Return a block's rows, and then its strip as `find_strip` does. They end at 0 if its expert lacks the strip."""
    table, first, end = find_block(directory, routes, job[0], SORTED)
    top, band, segments, count = find_strip(table, tl.load(table + field).to(tl.int32), job[1], ROWS, True)
    return first, end * (band[0] != _BEYOND), top, band, segments, count


@triton.jit
def read_segment(segments: tl.tensor, number: tl.tensor) -> tl.tuple:
    entry = segments + number * _SEGMENT
    sizes = _field(entry, 1), _field(entry, 2), _field(entry, 3), _field(entry, 4), _field(entry, 5)
    return tl.load(entry), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], tl.load(entry + 6)


@triton.jit
def part_of(depth: tl.tensor, job: tl.tensor, halvings: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """Return the first and the last column, plus one, of a job's part of a segment. The job's low bits name it."""
    steps, part = quotient(depth + (STEP - 1), STEP), job & (1 << halvings) - 1
    return (steps * part >> halvings) * STEP, (steps * (part + 1) >> halvings) * STEP


@triton.jit
def first_line(start: tl.tensor, depth: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Return where the unpacked tiles that hold a row begin, in a segment that begins at line `start`."""
    return start + quotient(top, _PADDING) * aligned(depth + (_PADDING - 1), _PADDING)


@triton.jit
def line_of(row: tl.tensor) -> tl.tensor:
    """Return a row's line within an unpacked tile. Row `8 q + 2 j + e` of each 32 is line `8 j + 2 q + e`."""
    return row & (_PADDING - 31) | row >> 2 & 6 | (row & 6) << 2


@triton.jit
def rescaled(sums: tl.tensor, steps: tl.tensor, own_steps: tl.tensor) -> tl.tensor:
    """Bring int32 sums from the unit that `steps` points to, for each token, to that of `own_steps`."""
    return (sums.to(tl.float32) * (tl.load(steps) / tl.load(own_steps))).to(tl.int32)


@triton.jit
def load_scales(scales: tl.tensor, band: tl.tuple, row: tl.tensor) -> tl.tensor:
    return tl.load(scales + band[3] + row, mask=row < band[1], other=0.0)


@triton.jit
def outputs_of(sums: tl.tensor, scale: tl.tensor, ends: tl.tuple, band: tl.tuple, at: tl.tuple) -> tl.tensor:
    """Return the outputs of sums [tokens, rows]. `at` has their tokens and their rows within the band."""
    steps, steps_width, bias, target, _, _ = ends
    values = sums.to(tl.float32) * scale
    if steps is not None:
        values *= tl.load(steps + band[4] * aligned(steps_width, 16) + at[0])
    if bias is not None:
        values += tl.load(bias + band[2] + at[1], mask=at[1] < band[1], other=0.0).to(tl.float32)
    return values.to(target.dtype.element_ty)


@triton.jit
def store_outputs(
    values: tl.tensor, ends: tl.tuple, band: tl.tuple, at: tl.tuple, part: tl.tensor, GRANULE: tl.constexpr
) -> None:
    target, tokens, width = ends[3], ends[4], aligned(ends[5], GRANULE)
    start = target + ((part * tokens).to(tl.int64) * width + aligned(band[2], GRANULE)) + at[1]
    tl.store(start + at[0].to(tl.int64) * width, values, mask=(at[0] < tokens) & (at[1] < aligned(band[0], GRANULE)))


# Triton counts a function's globals in its caller's hash only once it has hashed that function. Without this, a
# kernel's place in the disk cache would depend on which kernel a process used first.
hash((find_strip, find_expert_strip, read_segment))
