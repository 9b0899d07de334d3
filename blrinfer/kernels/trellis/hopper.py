"""The product with a trellis-coded factor for a prefill on Hopper.

The weight is the left operand, which `wgmma` takes from registers, so decoded values never pass through memory. One
warp loads the source by TMA. Two warpgroups each take half of a strip, and one decodes while the other
multiplies. A program stays on its multiprocessor, and takes strips in turn.

Decoding a step during the same warpgroup's last multiplication gains nothing, because the two share the registers'
bandwidth.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from blrinfer.formats.trellis import BITS
from blrinfer.kernels.hopper.primitives import barrier, instruction, new_barriers, tma_load
from blrinfer.kernels.prefetch import prefetch
from blrinfer.kernels.trellis.decoding import (
    decode,
    in_row_order,
    level_unit,
    load_words,
    new_cursor,
    places_of,
    positions,
    weight_operand,
)
from blrinfer.kernels.trellis.strips import (
    find_expert_strip,
    find_strip,
    load_scales,
    outputs_of,
    part_of,
    read_segment,
    rescaled,
    store_outputs,
)
from blrinfer.kernels.trellis.tuning import HOPPER_STRIP

_ROWS, _HALF, _MOST_BITS = gl.constexpr(HOPPER_STRIP), gl.constexpr(HOPPER_STRIP // 2), gl.constexpr(max(BITS))
_NARROW = gl.constexpr(64)  # tokens. An expert's last block often has few, and then only these are multiplied
_AHEAD = gl.constexpr(32)  # blocks of codes, which is about the latency of the card's memory


@gluon.jit
def _find_job(work: gl.tuple, routes: gl.tensor, job: gl.tensor, TOKENS: gl.constexpr) -> gl.tuple:
    """Return a job's first token, the end of those that it may store, and its strip as `find_strip` does."""
    directory, at, tokens, across, halvings, _ = work
    slow, fast = (job >> halvings) // across, (job >> halvings) % across
    if routes is None:
        top, band, segments, count = find_strip(directory[0], at, slow, _ROWS)
        found = fast * TOKENS, tokens, top, band, segments, count
    else:  # a block's strips run together, since they read the same rows
        found = find_expert_strip(directory, at, routes, (slow, fast), _ROWS, True)
    return found


@gluon.jit
def _load(source: tma.tensor_descriptor, ring: gl.tuple, work: gl.tuple, routes: gl.tensor) -> None:
    slots, free, filled = ring
    halvings, jobs = work[4], work[5]
    instruction("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
    position = gl.to_tensor(0)
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        first, _tokens, _top, _band, segments, count = _find_job(work, routes, job, slots.shape[1])
        for number in range(count):
            _start, _blocks, depth, _bits, left, _rescales, _levels = read_segment(segments, number)
            begin, end = part_of(depth, job, halvings, slots.shape[2])
            for column in range(left + begin, left + end, slots.shape[2]):
                slot = position % slots.shape[0]
                mbarrier.wait(free.index(slot), (position // slots.shape[0] + 1) % 2)
                mbarrier.expect(filled.index(slot), source.block_type.nbytes)
                tma_load(source, [first, column], filled.index(slot), slots.index(slot))
                position += 1


@gluon.jit
def _multiply(
    sums: gl.tensor,
    cursor: gl.tuple,
    ring: gl.tuple,
    position: gl.tensor,
    columns: gl.tuple,
    BITS: gl.constexpr,
    STATE_BITS: gl.constexpr,
) -> gl.tensor:
    """Add the product with some of a segment's columns to the sums [rows, tokens]."""
    slots, free, filled = ring
    DEPTH: gl.constexpr = slots.shape[2]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 32 // slots.dtype.primitive_bitwidth)
    words = load_words(cursor, columns[0], BITS, _AHEAD)
    for column in range(columns[0], columns[1], DEPTH):
        levels = weight_operand(decode(words, STATE_BITS, slots.dtype), slots.dtype)
        left = gl.convert_layout(levels.reshape(_HALF, DEPTH), OPERAND, True)
        words = load_words(cursor, column + DEPTH, BITS, _AHEAD)
        slot = (position % slots.shape[0]).to(gl.int32)
        mbarrier.wait(filled.index(slot), (position // slots.shape[0] % 2).to(gl.int32))
        right = slots.index(slot).slice(0, sums.shape[1]).permute((1, 0))
        running = hopper.warpgroup_mma(left, right, sums, is_async=True)
        sums = hopper.warpgroup_mma_wait(0, deps=(running,))
        barrier()
        mbarrier.arrive(free.index(slot))
        position += 1
    return sums


@gluon.jit
def _run_job(
    shared: gl.tuple,
    steps: gl.tensor,
    bias: gl.tensor,
    ring: gl.tuple,
    position: gl.tensor,
    job: gl.tuple,
    STATE_BITS: gl.constexpr,
    GRANULE: gl.constexpr,
    TOKENS: gl.constexpr,
) -> gl.tensor:
    """Store half of a strip's outputs for the first TOKENS of a block, and return the ring's next position."""
    codes, scales, steps_width, target, target_width = shared
    number, halvings, first, tokens, top, band, segments, count = job
    DEPTH: gl.constexpr = ring[0].shape[2]
    WIDEST: gl.constexpr = 256 if steps is None else 128  # Triton has no wider instruction for int8
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(TOKENS, WIDEST), DEPTH // 4])
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    sums = gl.zeros([_HALF, TOKENS], gl.float32 if steps is None else gl.int32, MMA)
    prefetch(scales + band[3] + top)
    for segment in range(count):
        start, blocks, depth, bits, _, rescales, _ = read_segment(segments, segment)
        if steps is not None:  # noqa: SIM102
            if rescales:
                instruction("griddepcontrol.wait; // $0")
                own = steps + first + positions(TOKENS, 1, MMA)
                sums = rescaled(sums, own, own + band[4] * steps_width)
        columns = part_of(depth, number, halvings, DEPTH)
        for RATE in gl.static_range(1, _MOST_BITS + 1):
            if bits == RATE:
                cursor = new_cursor(codes + start, blocks, top, band[1], RATE, 1, _HALF, DEPTH)
                sums = _multiply(sums, cursor, ring, position, columns, RATE, STATE_BITS)
        position += (columns[1] - columns[0]).to(gl.uint32) // DEPTH
    # Codes do not depend on the kernel before, so a job starts while that one is running.
    instruction("griddepcontrol.wait; // $0")
    ends = steps, steps_width, bias, target, tokens, target_width
    total = in_row_order(sums.reshape(1, _HALF, TOKENS)).reshape(TOKENS, _HALF)
    IN_REGISTERS: gl.constexpr = total.type.layout
    places = places_of(first, top, TOKENS, _HALF, IN_REGISTERS)
    scale = load_scales(scales, band, places[1]).to(gl.float32) * level_unit(ring[0].dtype)
    values = outputs_of(total, scale, ends, band, places)
    part, places = number & (1 << halvings) - 1, places_of(first, top, TOKENS, _HALF, STORED)
    store_outputs(gl.convert_layout(values, STORED), ends, band, places, part, GRANULE)
    return position


@gluon.jit
def _multiplier(
    shared: gl.tuple,
    steps: gl.tensor,
    bias: gl.tensor,
    ring: gl.tuple,
    work: gl.tuple,
    routes: gl.tensor,
    STATE_BITS: gl.constexpr,
    GRANULE: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    halvings, jobs = work[4], work[5]
    TOKENS: gl.constexpr = ring[0].shape[1]
    position = gl.to_tensor(0).to(gl.uint32)
    for number in range(gl.program_id(0), jobs, gl.num_programs(0)):
        first, tokens, top, band, segments, count = _find_job(work, routes, number, TOKENS)
        job = number, halvings, first, tokens, top + GROUP * _HALF, band, segments, count
        if routes is None or TOKENS <= _NARROW:
            position = _run_job(shared, steps, bias, ring, position, job, STATE_BITS, GRANULE, TOKENS)
        elif tokens - first <= _NARROW:
            position = _run_job(shared, steps, bias, ring, position, job, STATE_BITS, GRANULE, _NARROW)
        else:
            position = _run_job(shared, steps, bias, ring, position, job, STATE_BITS, GRANULE, TOKENS)


@gluon.jit(do_not_specialize=["at", "halvings", "tokens", "strips", "steps_width", "target_width", "experts", "stride"])
def trellis_product_on_hopper(
    codes: gl.tensor,
    scales: gl.tensor,
    source: tma.tensor_descriptor,
    steps: gl.tensor,
    bias: gl.tensor,
    target: gl.tensor,
    table: gl.tensor,
    at: gl.int32,
    halvings: gl.int32,
    tokens: gl.int32,
    strips: gl.int32,
    steps_width: gl.int32,
    target_width: gl.int32,
    routes: gl.tensor,
    experts: gl.int32,
    stride: gl.int32,
    STATE_BITS: gl.constexpr,
    GRANULE: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """The source's columns must be in the order of the decoded operand's.

    With `routes`, which are sorted, the table is a directory of experts, and each block of tokens has one expert.
    """
    TOKENS: gl.constexpr = source.block_shape[0]
    slots = gl.allocate_shared_memory(source.dtype, [SLOTS, TOKENS, source.block_shape[1]], source.layout)
    ring = slots, new_barriers(SLOTS, 2), new_barriers(SLOTS, 1)
    hopper.fence_async_shared()
    token_blocks = gl.cdiv(tokens, TOKENS) if routes is None else gl.load(routes)
    across = token_blocks if routes is None else strips
    work = (table, experts, stride), at, tokens, across, halvings, token_blocks * strips << halvings
    shared = codes, scales, steps_width, target, target_width
    gl.warp_specialize(
        [
            (_multiplier, (shared, steps, bias, ring, work, routes, STATE_BITS, GRANULE, 0)),
            (_multiplier, (shared, steps, bias, ring, work, routes, STATE_BITS, GRANULE, 1)),
            (_load, (source, ring, work, routes)),
        ],
        [4, 1],
        [240, 24],
    )
