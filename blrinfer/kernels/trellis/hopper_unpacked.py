"""The product with a factor whose levels have been unpacked, for a long prefill on Hopper.

`hopper.py` decodes a strip again for each 256 tokens, which slows the tensor cores. Here both operands come by TMA, and
each of two warpgroups takes half of the tokens. The levels' rows are in an order that leaves a thread with eight
neighbouring outputs, so that it stores them straight from its registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from blrinfer.kernels.bands import PADDING
from blrinfer.kernels.hopper.primitives import barrier, instruction, new_barriers, tma_load
from blrinfer.kernels.trellis.decoding import level_unit, places_of
from blrinfer.kernels.trellis.strips import (
    find_strip,
    first_line,
    load_scales,
    outputs_of,
    quotient,
    read_segment,
    rescaled,
    store_outputs,
)

_SIDE = gl.constexpr(PADDING)


@gluon.constexpr_function
def _output_layout(tokens: int) -> gl.DistributedLinearLayout:
    """Return the layout of a warpgroup's sums [tokens, rows] once their rows are in order."""
    registers = [[0, 1], [0, 2], [0, 4], [0, 32], [0, 64], [8, 0], *[[64, 0]] * (tokens > 64)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [tokens, PADDING])


@gluon.jit
def _find_job(work: gl.tuple, job: gl.tensor, TOKENS: gl.constexpr) -> gl.tuple:
    """Return a job's first token, and its strip as `find_strip` does."""
    table, at, _, token_blocks, _ = work
    top, band, segments, count = find_strip(table, at, job // token_blocks, _SIDE)
    return job % token_blocks * TOKENS, top, band, segments, count


@gluon.jit
def _load(source: tma.tensor_descriptor, levels: tma.tensor_descriptor, ring: gl.tuple, work: gl.tuple) -> None:
    halves, weights, free, filled = ring
    SLOTS: gl.constexpr = weights.shape[0]
    HALF: gl.constexpr = halves.shape[1]
    instruction("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
    position = gl.to_tensor(0).to(gl.uint32)
    for job in range(gl.program_id(0), work[4], gl.num_programs(0)):
        first, top, _band, segments, count = _find_job(work, job, 2 * HALF)
        for number in range(count):
            _codes, _blocks, depth, _bits, left, _rescales, start = read_segment(segments, number)
            line = first_line(start, depth, top).to(gl.int32)
            for column in range(0, depth, weights.shape[2]):
                slot, within = (position % SLOTS).to(gl.int32), column & (_SIDE - 1)
                arrival = filled.index(slot)
                mbarrier.wait(free.index(slot), ((position // SLOTS + 1) % 2).to(gl.int32))
                mbarrier.expect(arrival, 2 * source.block_type.nbytes + levels.block_type.nbytes)
                tma_load(levels, [line + column - within, within], arrival, weights.index(slot))
                for group in gl.static_range(2):
                    tma_load(source, [first + group * HALF, left + column], arrival, halves.index(2 * slot + group))
                position += 1


@gluon.jit
def _multiply(sums: gl.tensor, ring: gl.tuple, position: gl.tensor, depth: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """Add the product with a segment to the sums [tokens, rows], and return them with the ring's next position."""
    halves, weights, free, filled = ring
    SLOTS: gl.constexpr = weights.shape[0]
    running, slot = hopper.warpgroup_mma_init(sums), gl.to_tensor(0)
    # No segment is empty. If ptxas saw a way around this loop, it would wait after every int8 multiplication.
    for column in range(0, gl.maximum(depth, 1), weights.shape[2]):
        earlier, slot = slot, (position % SLOTS).to(gl.int32)
        mbarrier.wait(filled.index(slot), (position // SLOTS % 2).to(gl.int32))
        right = weights.index(slot).permute((1, 0))
        running = hopper.warpgroup_mma(halves.index(2 * slot + GROUP), right, running, is_async=True)
        # Leave this step in flight. The one before is done, in all four warps once they have met.
        running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(running,)))
        barrier()
        mbarrier.arrive(free.index(earlier), pred=column > 0)
        position += 1
    sums = hopper.warpgroup_mma_wait(0, deps=(running,))
    barrier()
    mbarrier.arrive(free.index(slot))
    return sums, position


@gluon.jit
def _multiplier(
    shared: gl.tuple,
    steps: gl.tensor,
    bias: gl.tensor,
    ring: gl.tuple,
    work: gl.tuple,
    GRANULE: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    scales, steps_width, target, target_width = shared
    HALF: gl.constexpr = ring[0].shape[1]
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _SIDE, ring[0].shape[2] // 4])
    STORED: gl.constexpr = _output_layout(HALF)
    ends, position = (steps, steps_width, bias, target, work[2], target_width), gl.to_tensor(0).to(gl.uint32)
    instruction("griddepcontrol.wait; // $0")
    for job in range(gl.program_id(0), work[4], gl.num_programs(0)):
        first, top, band, segments, count = _find_job(work, job, 2 * HALF)
        first += GROUP * HALF
        places = places_of(first, top, HALF, _SIDE, STORED)
        scale = load_scales(scales, band, places[1])
        sums = gl.zeros([HALF, _SIDE], gl.float32 if steps is None else gl.int32, MMA)
        for number in range(count):
            _codes, _blocks, depth, _bits, _left, rescales, _start = read_segment(segments, number)
            if steps is not None:  # noqa: SIM102
                if rescales:
                    own = steps + places_of(first, top, HALF, _SIDE, MMA)[0]
                    sums = rescaled(sums, own, own + band[4] * steps_width)
            sums, position = _multiply(sums, ring, position, depth, GROUP)
        in_order = sums.reshape(HALF, _SIDE // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(HALF, _SIDE)
        in_order = gl.convert_layout(in_order, STORED)
        values = outputs_of(in_order, scale.to(gl.float32) * level_unit(ring[0].dtype), ends, band, places)
        store_outputs(values, ends, band, places, gl.to_tensor(0), GRANULE)


@gluon.jit(do_not_specialize=["at", "tokens", "strips", "steps_width", "target_width"])
def unpacked_product_on_hopper(
    levels: tma.tensor_descriptor,
    scales: gl.tensor,
    source: tma.tensor_descriptor,
    steps: gl.tensor,
    bias: gl.tensor,
    target: gl.tensor,
    table: gl.tensor,
    at: gl.int32,
    tokens: gl.int32,
    strips: gl.int32,
    steps_width: gl.int32,
    target_width: gl.int32,
    GRANULE: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """Multiply the source, of which a block has one warpgroup's tokens, by `strips` strips of the levels."""
    HALF: gl.constexpr = source.block_shape[0]
    DEPTH: gl.constexpr = source.block_shape[1]
    halves = gl.allocate_shared_memory(source.dtype, [2 * SLOTS, HALF, DEPTH], source.layout)
    weights = gl.allocate_shared_memory(source.dtype, [SLOTS, _SIDE, DEPTH], levels.layout)
    ring = halves, weights, new_barriers(SLOTS, 2), new_barriers(SLOTS, 1)
    hopper.fence_async_shared()
    token_blocks = quotient(tokens + (2 * HALF - 1), 2 * HALF)
    work, shared = (table, at, tokens, token_blocks, token_blocks * strips), (scales, steps_width, target, target_width)
    gl.warp_specialize(
        [
            (_multiplier, (shared, steps, bias, ring, work, GRANULE, 0)),
            (_multiplier, (shared, steps, bias, ring, work, GRANULE, 1)),
            (_load, (source, levels, ring, work)),
        ],
        [4, 1],
        [232, 40],
    )
