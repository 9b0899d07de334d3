"""The pass that unpacks a factor's levels for one call.

A strip of a segment becomes a run of square tiles, and a tile's rows become *lines*, in the order of `strips.line_of`.
All of a factor's lines form one matrix, so that one TMA descriptor serves panels of any widths.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from blrinfer.formats.trellis import BITS
from blrinfer.kernels.bands import PADDING
from blrinfer.kernels.hopper.primitives import instruction
from blrinfer.kernels.trellis.decoding import decode, load_words, new_cursor, positions, register_layout
from blrinfer.kernels.trellis.strips import find_strip, first_line, line_of, part_of, read_segment

_PADDING, _MOST_BITS = gl.constexpr(PADDING), gl.constexpr(max(BITS))


@gluon.jit(do_not_specialize=["at", "halvings"])
def write_levels(
    codes: gl.tensor,
    levels: gl.tensor,
    table: gl.tensor,
    at: gl.int32,
    halvings: gl.int32,
    STATE_BITS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Write a part of a strip's columns. Each warp has 16 rows."""
    DTYPE: gl.constexpr = levels.dtype.element_ty
    LINE: gl.constexpr = DTYPE.primitive_bitwidth // 2  # registers in a row of a block
    LAYOUT: gl.constexpr = register_layout(1, gl.num_warps(), 2 * LINE)
    top, band, segments, count = find_strip(table, at, gl.program_id(1), _PADDING)
    register = positions(2 * LINE, 4, LAYOUT)
    row = 16 * positions(_PADDING // 16, 1, LAYOUT) + 2 * positions(8, 2, LAYOUT) + register // LINE
    # Four threads write 64 bytes in a row. For 16-bit levels that needs the source in the order for W = 8.
    block = positions(_PADDING // 16, 3, LAYOUT)
    across = block // 4 * (4 * LINE) + register // 4 % (LINE // 4) * 16 + block % 4 * 4 + register % 4
    if OVERLAP:
        instruction("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
    for number in range(count):
        first, blocks, depth, bits, _, _, start = read_segment(segments, number)
        lines = first_line(start, depth, top) + line_of(row)
        own = levels.to(gl.pointer_type(gl.int32)) + (lines * (_PADDING // 16 * LINE) + across)
        begin, end = part_of(depth, gl.program_id(0), halvings, _PADDING)
        for RATE in gl.static_range(1, _MOST_BITS + 1):
            if bits == RATE:
                cursor = new_cursor(codes + first, blocks, top, band[1], RATE, 1, _PADDING, _PADDING)
                for column in range(begin, end, _PADDING):
                    found = decode(load_words(cursor, column, RATE, 16), STATE_BITS, DTYPE)
                    gl.store(own + column * (_PADDING // 16 * LINE), found)
