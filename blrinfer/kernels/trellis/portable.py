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
    in_row_order,
    keep_order,
    level_unit,
    load_words,
    new_cursor,
    places_of,
    positions,
    source_operand,
    weight_operand,
)
from blrinfer.kernels.trellis.strips import (
    find_expert_strip,
    find_strip,
    load_scales,
    outputs_of,
    part_of,
    quotient,
    read_segment,
    rescaled,
    store_outputs,
)

_CHUNK, _MOST_BITS = gl.constexpr(CHUNK), gl.constexpr(max(BITS))


@gluon.constexpr_function
def _store_layout(split: int, tokens: int, rows: int, warps: int) -> gl.BlockedLayout:
    """Return the layout of [split, tokens, rows] in which a thread has all parts of a sum, for neighbouring rows."""
    vector = max(1, min(8, tokens * rows // (32 * warps)))
    lanes = min(32, rows // vector)
    return gl.BlockedLayout([split, 1, vector], [1, 32 // lanes, lanes], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _own_split(SPLIT: gl.constexpr) -> gl.tensor:
    """Return the warp's place among those that share the depth. Only a loop without barriers may depend on it."""
    PTX: gl.constexpr = "mov.b32 $0, %tid.x; shfl.sync.idx.b32 $0, $0, 0, 31, -1;"
    thread = gl.inline_asm_elementwise(PTX, "=r", [], gl.uint32, False, 1)
    return (thread // (32 * gl.num_warps() // SPLIT) % SPLIT).to(gl.int32)


@gluon.jit
def _prefetch_start(
    codes: gl.tensor,
    segment: gl.tuple,
    top: gl.tensor,
    used_rows: gl.tensor,
    job: gl.tensor,
    halvings: gl.tensor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> None:
    """Ask the L2 cache for a program's first columns. A request for all would hold up the codes that are needed now."""
    start, blocks, depth, bits, _, _, _ = segment
    begin, end = part_of(depth, job, halvings, _CHUNK)
    for down in gl.static_range(ROWS // 16):
        block = gl.minimum((top >> 4) + down, used_rows - 1 >> 4).to(gl.int64) * blocks + (begin >> 4)
        prefetch_run(
            codes + start + block * (32 * bits), gl.minimum(gl.minimum(end, depth) - begin, COLUMNS) * 2 * bits
        )


@gluon.jit
def _load(cursor: gl.tuple, source: gl.tensor, column: gl.tensor, BITS: gl.constexpr, AHEAD: gl.constexpr) -> gl.tuple:
    packed = gl.load(source + quotient(column, _CHUNK) * source.shape[1])
    loaded = packed, load_words(cursor, column, BITS, AHEAD * source.shape[0] * _CHUNK // 16)
    keep_order()
    return loaded


@gluon.jit
def _add_product(sums: gl.tensor, loaded: gl.tuple, DTYPE: gl.constexpr, STATE_BITS: gl.constexpr) -> gl.tensor:
    W: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    left = weight_operand(decode(loaded[1], STATE_BITS, DTYPE), DTYPE)
    left = gl.convert_layout(left, gl.DotOperandLayout(0, sums.type.layout, W), True)
    right = gl.convert_layout(source_operand(loaded[0], DTYPE), gl.DotOperandLayout(1, sums.type.layout, W), True)
    return mma_v2(left, right, sums)


@gluon.jit
def _multiply(
    sums: gl.tensor,
    cursor: gl.tuple,
    source: gl.tensor,
    columns: gl.tuple,
    DTYPE: gl.constexpr,
    BITS: gl.constexpr,
    STATE_BITS: gl.constexpr,
    AHEAD: gl.constexpr,
) -> gl.tensor:
    """Add the product with some of a segment's columns to the sums [SPLIT, ROWS, TOKENS].

    Each step is loaded while the one before is multiplied. The loop takes two, so that no register is copied.
    """
    STEP: gl.constexpr = sums.shape[0] * _CHUNK
    begin, end = columns
    even = _load(cursor, source, begin, BITS, AHEAD)
    for column in range(begin + STEP, end + STEP, 2 * STEP):
        odd = _load(cursor, source, gl.minimum(column, end - _CHUNK), BITS, AHEAD)
        sums = _add_product(sums, even, DTYPE, STATE_BITS)
        even = _load(cursor, source, gl.minimum(column + STEP, end - _CHUNK), BITS, AHEAD)
        if column < end:
            sums = _add_product(sums, odd, DTYPE, STATE_BITS)
    return sums


@gluon.jit(
    do_not_specialize=["at", "halvings", "tokens", "source_width", "steps_width", "target_width", "experts", "stride"]
)
def trellis_product(
    codes: gl.tensor,
    scales: gl.tensor,
    source: gl.tensor,
    steps: gl.tensor,
    bias: gl.tensor,
    target: gl.tensor,
    table: gl.tensor,
    at: gl.int32,
    halvings: gl.int32,
    tokens: gl.int32,
    source_width: gl.int32,
    steps_width: gl.int32,
    target_width: gl.int32,
    routes: gl.tensor,
    experts: gl.int32,
    stride: gl.int32,
    SORTED: gl.constexpr,
    STATE_BITS: gl.constexpr,
    GRANULE: gl.constexpr,
    ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    SPLIT: gl.constexpr,
    OVERLAP: gl.constexpr,
    AHEAD: gl.constexpr,
) -> None:
    """Multiply TOKENS tokens by a strip of ROWS rows. With OVERLAP it may start before the last kernel has ended.

    With `routes`, the table is a directory of experts, and the tokens are a block of one expert's pairs.
    """
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SPLIT, gl.num_warps() // SPLIT, 1], [1, 16, 8])
    W: gl.constexpr = 32 // source.dtype.element_ty.primitive_bitwidth
    LOADED: gl.constexpr = gl.DotOperandLayout(1, MMA, 16 // W)
    STORED: gl.constexpr = _store_layout(SPLIT, TOKENS, ROWS, gl.num_warps())
    job, split = gl.program_id(0), _own_split(SPLIT)
    if routes is None:
        first = (job >> halvings) * TOKENS
        top, band, segments, count = find_strip(table, at, gl.program_id(1), ROWS)
    else:  # a block's strips run together, since they read the same rows
        found = find_expert_strip((table, experts, stride), at, routes, (gl.program_id(1), job), ROWS, SORTED)
        first, tokens, top, band, segments, count = found
        job = gl.to_tensor(0)
    if OVERLAP:
        if (split == 0) & (count > 0) & (first == 0 if routes is None else tokens > 0):
            _prefetch_start(codes, read_segment(segments, 0), top, band[1], job, halvings, ROWS, AHEAD * SPLIT * _CHUNK)
        instruction("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
    if routes is not None:  # noqa: SIM102
        if tokens == 0:
            return
    places = places_of(first, top, TOKENS, ROWS, gl.SliceLayout(0, STORED))
    scale = load_scales(scales, band, places[1])

    # Tokens beyond the last read it again.
    token = gl.minimum(first + positions(TOKENS, 2, LOADED), tokens - 1).to(gl.int64)
    across = positions(SPLIT, 0, LOADED) * 0 + positions(_CHUNK // W, 1, LOADED)
    DTYPE: gl.constexpr = source.dtype.element_ty
    source = source.to(gl.pointer_type(gl.int32)) + (token * (quotient(source_width, _CHUNK) * (_CHUNK // W)) + across)

    sums = gl.zeros([SPLIT, ROWS, TOKENS], gl.float32 if steps is None else gl.int32, MMA)
    for number in range(count):
        start, blocks, depth, bits, left, rescales, _ = read_segment(segments, number)
        if steps is not None:  # noqa: SIM102
            if rescales:
                own = first + positions(TOKENS, 2, MMA)
                sums = rescaled(sums, steps + own, steps + band[4] * steps_width + own)
        begin, end = part_of(depth, job, halvings, _CHUNK)
        begin += split * _CHUNK
        for RATE in gl.static_range(1, _MOST_BITS + 1):
            if bits * (begin < end) == RATE:
                cursor = new_cursor(codes + start, blocks, top, band[1], RATE, SPLIT, ROWS, _CHUNK)
                given = source + quotient(left, _CHUNK) * (_CHUNK // W)
                sums = _multiply(sums, cursor, given, (begin, end), DTYPE, RATE, STATE_BITS, AHEAD)

    ends = steps, steps_width, bias, target, tokens, target_width
    total = gl.sum(gl.convert_layout(in_row_order(sums), STORED), 0)
    values = outputs_of(total, scale.to(gl.float32) * level_unit(DTYPE), ends, band, places)
    store_outputs(values, ends, band, places, job & (1 << halvings) - 1, GRANULE)
