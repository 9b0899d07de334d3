"""The product with a trellis-coded factor on the tensor cores of any card from Ampere on.

Both operands go from global memory to registers, so the loop has no barrier. With few tokens, a program's warps share
the depth of one short strip, which fills the card without a further pass.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from blrinfer.formats.trellis import BITS
from blrinfer.kernels.bands import CHUNK
from blrinfer.kernels.hopper.primitives import instruction
from blrinfer.kernels.prefetch import prefetch_run
from blrinfer.kernels.trellis.decoding import (
    decode,
    in_operand_order,
    in_row_order,
    level_unit,
    load_words,
    new_cursor,
    positions,
)
from blrinfer.kernels.trellis.strips import find_strip, outputs_of, part_of, read_segment, rescaled, store_outputs

_CHUNK, _MOST_BITS = gl.constexpr(CHUNK), gl.constexpr(max(BITS))


@gluon.constexpr_function
def _store_layout(split: int, tokens: int, rows: int, warps: int) -> gl.BlockedLayout:
    """Return the layout of [split, tokens, rows] in which a thread has all parts of a sum, for neighbouring rows."""
    vector = max(1, min(8, tokens * rows // (32 * warps)))
    lanes = min(32, rows // vector)
    return gl.BlockedLayout([split, 1, vector], [1, 32 // lanes, lanes], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _multiply(
    sums: gl.tensor,
    cursor: gl.tuple,
    source: gl.tensor,
    offsets: gl.tensor,
    columns: gl.tuple,
    BITS: gl.constexpr,
    STATE_BITS: gl.constexpr,
) -> gl.tensor:
    """Add the product with some of a segment's columns to the sums [SPLIT, ROWS, TOKENS]."""
    STEP: gl.constexpr = sums.shape[0] * _CHUNK
    DTYPE: gl.constexpr = source.dtype.element_ty
    W: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    LOADED: gl.constexpr = offsets.type.layout
    warp = positions(sums.shape[0], 0, LOADED)
    following = load_words(cursor, columns[0], BITS, 0)
    for column in range(columns[0], columns[1], STEP):
        if STEP > _CHUNK:
            right = gl.load(source + column + offsets, mask=warp * _CHUNK < columns[1] - column, other=0)
        else:
            right = gl.load(source + column + offsets)
        words, following = following, load_words(cursor, column + STEP, BITS, 0)
        instruction("pmevent 0; // $0")  # does nothing, but ptxas moves no load past it
        left = gl.convert_layout(decode(words, STATE_BITS, DTYPE), gl.DotOperandLayout(0, sums.type.layout, W), True)
        ordered = gl.convert_layout(in_operand_order(right), gl.DotOperandLayout(1, sums.type.layout, W), True)
        sums = mma_v2(left, ordered, sums)
    return sums


@gluon.jit(do_not_specialize=["at", "parts", "tokens", "source_width", "steps_width", "target_width"])
def trellis_product(
    codes: gl.tensor,
    scales: gl.tensor,
    source: gl.tensor,
    steps: gl.tensor,
    bias: gl.tensor,
    target: gl.tensor,
    table: gl.tensor,
    at: gl.int32,
    parts: gl.int32,
    tokens: gl.int32,
    source_width: gl.int32,
    steps_width: gl.int32,
    target_width: gl.int32,
    STATE_BITS: gl.constexpr,
    GRANULE: gl.constexpr,
    ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    SPLIT: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Multiply TOKENS tokens by a strip of ROWS rows. With OVERLAP it may start before the last kernel has ended."""
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SPLIT, gl.num_warps() // SPLIT, 1], [1, 16, 8])
    LOADED: gl.constexpr = gl.DotOperandLayout(1, MMA, 16)
    first, part = gl.program_id(0) // parts * TOKENS, gl.program_id(0) % parts
    top, band, segments, count = find_strip(table, at, gl.program_id(1), ROWS)
    if OVERLAP:
        for number in range(count * (gl.program_id(0) == 0)):
            start, blocks, _, bits, _, _ = read_segment(segments, number)
            line = blocks.to(gl.int64) * bits * 32
            prefetch_run(codes + start + top // 16 * line, gl.minimum(gl.cdiv(band[1] - top, 16), ROWS // 16) * line)
        instruction("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")

    # Tokens beyond the last read it again.
    token = gl.minimum(positions(TOKENS, 2, LOADED), tokens - 1 - first)
    source_width = source_width // _CHUNK * _CHUNK
    offsets = token * source_width + positions(SPLIT, 0, LOADED) * _CHUNK + positions(_CHUNK, 1, LOADED)
    source += first.to(gl.int64) * source_width

    sums = gl.zeros([SPLIT, ROWS, TOKENS], gl.float32 if steps is None else gl.int32, MMA)
    for number in range(count):
        start, blocks, depth, bits, left, rescales = read_segment(segments, number)
        if steps is not None:  # noqa: SIM102
            if rescales:
                own = first + positions(TOKENS, 2, MMA)
                sums = rescaled(sums, steps + own, steps + band[4] * steps_width + own)
        columns = part_of(depth, part, parts, SPLIT * _CHUNK)
        for RATE in gl.static_range(1, _MOST_BITS + 1):
            if bits == RATE:
                cursor = new_cursor(codes + start, blocks, top, band[1], RATE, SPLIT, ROWS, _CHUNK)
                sums = _multiply(sums, cursor, source + left // _CHUNK * _CHUNK, offsets, columns, RATE, STATE_BITS)

    ends = scales, steps, steps_width, bias, target, tokens, target_width
    total = gl.sum(gl.convert_layout(in_row_order(sums), _store_layout(SPLIT, TOKENS, ROWS, gl.num_warps())), 0)
    values = outputs_of(total, ends, band, (first, top, part), level_unit(source.dtype.element_ty))
    store_outputs(values, ends, band, (first, top, part), GRANULE)
