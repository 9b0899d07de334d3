"""The kernel. Groups of warps work through the same items and share a ring of shared-memory slots:

- the loader fills one slot for each step of a job's depth, by TMA;
- two multipliers take 64 tokens each, then write their results into one more slot of the ring;
- the storer sends that slot out by TMA and frees it.

So the next job's operands arrive, and the last job's result leaves, while the tensor cores work. That is
what a stage needs and a dense GEMM does not: its depth is a rank, often only 8 to 16 steps. Meanwhile a
copier writes the columns that need no arithmetic: those of identity blocks and of empty tile rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from blrinfer.kernels.hopper.primitives import (
    Shared,
    barrier,
    instruction,
    new_barriers,
    reinterpret,
    tma_load,
    tma_store,
)
from blrinfer.kernels.hopper.schedule import locate, next_item, post, receive, release_next_kernel, wait_for_source
from blrinfer.kernels.plan import CHUNK
from blrinfer.kernels.tuning import HOPPER_BLOCK_M

_M = gl.constexpr(HOPPER_BLOCK_M)
_HALF = gl.constexpr(HOPPER_BLOCK_M // 2)
_CHUNK = gl.constexpr(CHUNK)
_SOURCE_BYTES = gl.constexpr(HOPPER_BLOCK_M * CHUNK * 2)
_PANEL_BYTES = gl.constexpr(CHUNK * CHUNK * 2)


@gluon.jit
def _field(job: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.load(job + INDEX).to(gl.int32)


@gluon.jit
def _slot(last: gl.tensor, position: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    """Return the slot of a job's step, or after the steps of its result. `last` is that of the result before."""
    return (last + 1 + position) % SLOTS


@gluon.jit
def _view(buffers: Shared, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> Shared:
    """View buffers of one chunk each as blocks [ROWS, COLUMNS]. A swizzled block is its chunks, one after another."""
    blocks: gl.constexpr = buffers.shape[0] * buffers.shape[1] * _CHUNK // (ROWS * COLUMNS)
    return reinterpret(buffers, buffers.dtype, [blocks, ROWS, COLUMNS], buffers.layout)


@gluon.jit
def _as_target(buffers: Shared, target: tma.tensor_descriptor) -> Shared:
    """View buffers in the target's type. In 8 bits each has twice the rows, and a result fills the first half."""
    rows: gl.constexpr = buffers.shape[1] * 16 // target.dtype.primitive_bitwidth
    return reinterpret(buffers, target.dtype, [buffers.shape[0], rows, _CHUNK], target.layout)


@gluon.jit
def _result_buffer(
    results: gl.tuple, slot: gl.tensor, INDEX: gl.constexpr, ROWS: gl.constexpr, PART: gl.constexpr
) -> Shared:
    """Return where a chunk of a result waits to be stored. A slot has room for three, the spare takes a fourth."""
    sources, panels, spare = results
    parts: gl.constexpr = spare.shape[0] * spare.shape[1] // ROWS
    if INDEX == 0:
        buffer = _view(sources, ROWS, _CHUNK).index(slot * parts + PART)
    elif INDEX == 3:
        buffer = _view(spare, ROWS, _CHUNK).index(PART)
    else:
        per_slot: gl.constexpr = panels.shape[0] // sources.shape[0] // 2
        buffer = _view(panels, ROWS, _CHUNK).index((slot * per_slot + INDEX - 1) * parts + PART)
    return buffer


@gluon.jit
def _first_rows(token: gl.tensor, tokens: gl.tensor, ROWS: gl.constexpr) -> gl.tuple:
    """Return where each TMA block of an item starts. A second one can move back, so that 64 tokens are in bounds."""
    if ROWS == _M:
        rows = (token,)
    else:
        rows = (token, gl.minimum(token + ROWS, gl.maximum(tokens - ROWS, 0)))  # type: ignore[assignment]
    return rows


@gluon.jit
def _load_steps(
    source: tma.tensor_descriptor,
    matrix: tma.tensor_descriptor,
    job: gl.tensor,
    rows: gl.tuple,
    ring: gl.tuple,
    last: gl.tensor,
    phases: gl.tensor,
    BY_WIDTH: gl.constexpr,
) -> gl.tensor:
    buffers, _, free, filled, _, _ = ring
    sources, panels, _ = buffers
    most: gl.constexpr = panels.shape[0] // sources.shape[0]
    chunks, depth, row, column = _field(job, 1), _field(job, 3), _field(job, 6), _field(job, 7)
    for step in range(_field(job, 0)):
        slot = _slot(last, step, sources.shape[0])
        arrival = filled.index(slot)
        phases ^= 1 << slot
        mbarrier.wait(free.index(slot), phases >> slot & 1)
        for chunk in gl.static_range(most):
            mbarrier.expect(arrival, _SOURCE_BYTES + (chunk + 1) * _PANEL_BYTES, pred=chunks == chunk + 1)
        for part in gl.static_range(len(rows)):
            buffer = _view(sources, _M // len(rows), _CHUNK).index(slot * len(rows) + part)
            tma_load(source, [rows[part], depth + step * _CHUNK], arrival, buffer)
        for chunk in gl.static_range(most):
            if BY_WIDTH:
                corner = [row + chunk * _CHUNK, step * _CHUNK]
            else:
                corner = [row + step * _CHUNK, column + chunk * _CHUNK]
            tma_load(matrix, corner, arrival, panels.index(slot * most + chunk), pred=chunks > chunk)
    return phases


@gluon.jit
def _loader(
    source: tma.tensor_descriptor,
    operand: tma.tensor_descriptor,
    matrices: gl.tuple,
    schedule: gl.tuple,
    overlap: gl.tuple,
    work: gl.tuple,
    ring: gl.tuple,
    INNER: gl.constexpr,
    BY_WIDTH: gl.constexpr,
    CHUNKS: gl.constexpr,
) -> None:
    buffers, _, free, filled, _, stored = ring
    table, tokens, mailbox = work
    early, counter = overlap
    # `phases` has one bit for each slot, which flips when the slot is used.
    turn, last, phases = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    at, token = locate(schedule, gl.program_id(0))
    while token < tokens:
        job, rows = table + at, _first_rows(token, tokens, source.block_shape[0])
        steps, carry, carry_from, which = _field(job, 0), _field(job, 2), _field(job, 4), _field(job, 5)
        wait_for_source(token, early, INNER)
        if INNER:
            gl.store(counter, 0, mask=(early > 0) & (turn + gl.program_id(0) == 0))
        post(mailbox, turn, at, token)
        for index in gl.static_range(len(matrices)):
            if which == index:
                phases = _load_steps(operand, matrices[index], job, rows, ring, last, phases, BY_WIDTH)
        item = next_item(turn + 1, counter, early, INNER)

        # The result's slot. Carried columns are loaded into it, and the product is added to them there.
        last = _slot(last, steps, free.shape[0])
        arrival = filled.index(last)
        phases ^= 1 << last
        mbarrier.wait(free.index(last), phases >> last & 1)
        mbarrier.wait(stored, (turn + 1) % 2)
        mbarrier.arrive(arrival, pred=carry == 0)
        if INNER:
            for chunk in gl.static_range(CHUNKS):
                mbarrier.expect(arrival, (chunk + 1) * _SOURCE_BYTES, pred=carry == chunk + 1)
            for chunk in gl.static_range(CHUNKS):
                for part in gl.static_range(len(rows)):
                    buffer = _result_buffer(buffers, last, chunk, _M // len(rows), part)
                    tma_load(source, [rows[part], carry_from + chunk * _CHUNK], arrival, buffer, pred=carry > chunk)

        turn += 1
        at, token = locate(schedule, item)
    wait_for_source(token, early, INNER)
    post(mailbox, turn, at, token)


@gluon.jit
def _write_chunks(
    total: gl.tensor, extras: gl.tuple, results: gl.tuple, slot: gl.tensor, FIRST: gl.constexpr, PART: gl.constexpr
) -> None:
    """Halve the accumulator until it is one chunk wide, which moves no data, and write the chunks."""
    half: gl.constexpr = total.shape[1] // 2
    if total.shape[1] > _CHUNK:
        left, right = total.reshape(_HALF, 2, half).permute(0, 2, 1).split()
        _write_chunks(left, extras, results, slot, FIRST, PART)
        _write_chunks(right, extras, results, slot, FIRST + half // _CHUNK, PART)
    else:
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _CHUNK, 16])
        chunk = gl.convert_layout(total, layout, assert_trivial=True)
        buffer = _result_buffer(results, slot, FIRST, _HALF, PART)
        if extras[3] is not None:
            chunk *= extras[3][:, None]
        if extras[2] is not None:
            columns = _field(extras[0], 8 + FIRST) // _CHUNK * _CHUNK + gl.arange(0, _CHUNK, gl.SliceLayout(0, layout))
            chunk += gl.load(extras[2] + columns).to(gl.float32)[None, :]
        if extras[1] is not None:
            chunk += gl.where(extras[1] > FIRST, buffer.load(layout).to(gl.float32), 0.0)
        buffer.store(chunk.to(buffer.dtype))


@gluon.jit
def _accumulator(N: gl.constexpr, FP8: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 32 if FP8 else 16])
    return hopper.warpgroup_mma_init(gl.zeros([_HALF, N], gl.float32, layout))


@gluon.jit
def _operand(buffers: Shared, index: gl.tensor, ROWS: gl.constexpr, FP8: gl.constexpr) -> Shared:
    """Return a block [ROWS, depth]. In 8 bits its rows are as many bytes, and twice the values."""
    blocks = _view(buffers, ROWS, _CHUNK)
    if FP8:
        layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
        block = reinterpret(blocks, gl.float8e4nv, [blocks.shape[0], ROWS, 2 * _CHUNK], layout).index(index)
    else:
        block = blocks.index(index)
    return block


@gluon.jit
def _panel(panels: Shared, chunk: gl.tensor, N: gl.constexpr, BY_WIDTH: gl.constexpr, FP8: gl.constexpr) -> Shared:
    """Return a block [depth, N], from the given chunk of the panel buffers on."""
    if BY_WIDTH:
        panel = _operand(panels, chunk // (N // _CHUNK), N, FP8).permute((1, 0))
    else:
        panel = _view(panels, _CHUNK, N).index(chunk // (N // _CHUNK))
    return panel


@gluon.jit
def _multiply_job(
    steps: gl.tensor,
    extras: gl.tuple,
    ring: gl.tuple,
    last: gl.tensor,
    phases: gl.tensor,
    BY_WIDTH: gl.constexpr,
    PART: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    buffers, results, free, filled, written, _ = ring
    sources, panels, _ = buffers
    slots: gl.constexpr = sources.shape[0]
    most: gl.constexpr = panels.shape[0] // slots
    FP8: gl.constexpr = extras[3] is not None
    # A block's sides are powers of two, so three chunks are two and one.
    N: gl.constexpr = (WIDTH - (WIDTH == 3)) * _CHUNK
    total, third, slot = _accumulator(N, FP8), _accumulator(_CHUNK, FP8), last
    for step in range(steps):
        earlier, slot = slot, _slot(last, step, slots)
        mbarrier.wait(filled.index(slot), phases >> slot & 1)
        phases ^= 1 << slot
        rows = _operand(sources, 2 * slot + PART, _HALF, FP8)
        total = hopper.warpgroup_mma(rows, _panel(panels, slot * most, N, BY_WIDTH, FP8), total, is_async=True)
        # Leave this step in flight. The one before is done, in all four warps once they have met.
        if WIDTH == 3:
            panel = _panel(panels, slot * most + 2, _CHUNK, BY_WIDTH, FP8)
            third = hopper.warpgroup_mma(rows, panel, third, is_async=True)
            pair = hopper.warpgroup_mma_wait(2, deps=(total, third))
            total, third = hopper.warpgroup_mma_init(pair[0]), hopper.warpgroup_mma_init(pair[1])
        else:
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
        barrier()
        mbarrier.arrive(free.index(earlier), pred=step > 0)
    if WIDTH == 3:
        result, rest = hopper.warpgroup_mma_wait(0, deps=(total, third))
    else:
        result = hopper.warpgroup_mma_wait(0, deps=(total,))
    barrier()
    mbarrier.arrive(free.index(slot))

    slot = _slot(last, steps, slots)
    mbarrier.wait(filled.index(slot), phases >> slot & 1)
    _write_chunks(result, extras, results, slot, 0, PART)
    if WIDTH == 3:
        _write_chunks(rest, extras, results, slot, 2, PART)
    hopper.fence_async_shared()
    barrier()
    mbarrier.arrive(written)
    return phases ^ 1 << slot


@gluon.jit
def _token_scales(scales: gl.tensor, first: gl.tensor, tokens: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _CHUNK, 16])
    own = first + gl.arange(0, _HALF, gl.SliceLayout(1, layout))
    return gl.load(scales + own, mask=own < tokens, other=0.0)


@gluon.jit
def _multiplier(
    bias: gl.tensor,
    scales: gl.tensor,
    work: gl.tuple,
    ring: gl.tuple,
    BY_WIDTH: gl.constexpr,
    CARRY: gl.constexpr,
    CHUNKS: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    table, tokens, mailbox = work
    turn, last, phases = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    at, token = receive(mailbox, turn, 4)
    while token < tokens:
        job = table + at
        steps, chunks = _field(job, 0), _field(job, 1)
        extras = (
            job,
            _field(job, 2) if CARRY else None,
            bias,
            None if scales is None else _token_scales(scales, token + PART * _HALF, tokens),
        )
        # Each width is straight-line code. With a branch while the accumulator is live, ptxas runs out of
        # registers and stops overlapping the multiplications.
        for width in gl.static_range((CHUNKS + 1) // 2, CHUNKS + 1):
            if gl.maximum(chunks, (CHUNKS + 1) // 2) == width:
                phases = _multiply_job(steps, extras, ring, last, phases, BY_WIDTH, PART, width)
        last = _slot(last, steps, ring[2].shape[0])
        turn += 1
        at, token = receive(mailbox, turn, 4)


@gluon.jit
def _storer(
    target: tma.tensor_descriptor,
    early: gl.tensor,
    work: gl.tuple,
    ring: gl.tuple,
    INNER: gl.constexpr,
    CHUNKS: gl.constexpr,
) -> None:
    _, results, free, _, written, stored = ring
    table, tokens, mailbox = work
    turn, slot = gl.to_tensor(0), gl.to_tensor(0)
    at, token = receive(mailbox, turn, 1)
    while token < tokens:
        release_next_kernel(token, early, INNER)
        job, rows = table + at, _first_rows(token, tokens, target.block_shape[0])
        steps, chunks = _field(job, 0), _field(job, 1)
        slot = _slot(slot, steps, free.shape[0])
        mbarrier.wait(written, turn % 2)
        for chunk in gl.static_range(CHUNKS):
            if chunks > chunk:
                for part in gl.static_range(len(rows)):
                    buffer = _result_buffer(results, slot, chunk, _M // len(rows), part)
                    tma_store(target, [rows[part], _field(job, 8 + chunk)], buffer)
        tma.store_wait(0)
        mbarrier.arrive(free.index(slot), count=2)
        mbarrier.arrive(stored)
        turn += 1
        at, token = receive(mailbox, turn, 1)
    release_next_kernel(token, early, INNER)


@gluon.jit
def _copier(source: gl.tensor, target: gl.tensor, bias: gl.tensor, copies: gl.tuple) -> None:
    """Each copy is a chunk's first column in the source, or -1 for zeros, and its first column in the target."""
    listed, count, tokens, source_width, target_width = copies
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0])
    rows = gl.arange(0, _HALF, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, _CHUNK, gl.SliceLayout(0, layout))[None, :]
    # Every term is written as a multiple of a chunk, from which the compiler sees that it may use vector loads.
    source_width, target_width = source_width // _CHUNK * _CHUNK, target_width // _CHUNK * _CHUNK
    instruction("griddepcontrol.wait; // $0")
    for item in range(gl.program_id(0), count * gl.cdiv(tokens, _HALF), gl.num_programs(0)):
        entry, token = listed + item % count * 2, (item // count * _HALF).to(gl.int64)
        start, end = _field(entry, 0), _field(entry, 1) // _CHUNK * _CHUNK
        inside = rows < (tokens - token).to(gl.int32)
        corner = source + token * source_width + start // _CHUNK * _CHUNK
        block = gl.load(corner + (rows * source_width + columns), mask=inside & (start >= 0), other=0.0)
        if bias is not None:
            block += gl.load(bias + end + columns)
        gl.store(target + token * target_width + end + (rows * target_width + columns), block, mask=inside)


_SIZES = ("tokens", "group", "early", "jobs_at", "count", "copies_at", "copy_count", "source_width", "target_width")


@gluon.jit(do_not_specialize=_SIZES)
def hopper_stage(
    source: tma.tensor_descriptor,
    target: tma.tensor_descriptor,
    matrix0: tma.tensor_descriptor,
    matrix1: tma.tensor_descriptor,
    matrix2: tma.tensor_descriptor,
    matrix3: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    scales: gl.tensor,
    source_start: gl.tensor,
    target_start: gl.tensor,
    bias: gl.tensor,
    table: gl.tensor,
    counter: gl.tensor,
    tokens: gl.int32,
    group: gl.int32,
    early: gl.int32,
    jobs_at: gl.int32,
    count: gl.int32,
    copies_at: gl.int32,
    copy_count: gl.int32,
    source_width: gl.int32,
    target_width: gl.int32,
    INNER: gl.constexpr,
    BY_WIDTH: gl.constexpr,
    CARRY: gl.constexpr,
    CHUNKS: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """With `codes`, the source in fp8, the matrices are fp8 too, and each token's result is multiplied by its scale.

    The target may be fp8 in a stage that carries and copies nothing.
    """
    operand = source if codes is None else codes
    if matrix1 is None:
        matrices = (matrix0,)
    else:
        matrices = (matrix0, matrix1, matrix2, matrix3)  # type: ignore[assignment]
    buffers = (
        gl.allocate_shared_memory(source.dtype, [SLOTS, _M, _CHUNK], source.layout),
        gl.allocate_shared_memory(source.dtype, [SLOTS * CHUNKS, _CHUNK, _CHUNK], source.layout),
        gl.allocate_shared_memory(source.dtype, [1, _M, _CHUNK], source.layout),
    )
    # The slots, as operands and as results. Free and filled, for each; then written and stored, for the result.
    ring = (
        buffers,
        (_as_target(buffers[0], target), _as_target(buffers[1], target), _as_target(buffers[2], target)),
        new_barriers(SLOTS, 2),
        new_barriers(SLOTS, 1),
        new_barriers(1, 2).index(0),
        new_barriers(1, 1).index(0),
    )
    letters = gl.allocate_shared_memory(gl.int64, [2, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    work = (table, tokens, (letters, new_barriers(2, 1)))
    hopper.fence_async_shared()
    schedule = (tokens, group, jobs_at, count)
    copies = (table + copies_at, copy_count, tokens, source_width, target_width)
    gl.warp_specialize(
        [
            (_multiplier, (bias, scales, work, ring, BY_WIDTH, CARRY, CHUNKS, 0)),
            (_multiplier, (bias, scales, work, ring, BY_WIDTH, CARRY, CHUNKS, 1)),
            (_copier, (source_start, target_start, bias, copies)),
            (_loader, (source, operand, matrices, schedule, (early, counter), work, ring, INNER, BY_WIDTH, CHUNKS)),
            (_storer, (target, early, work, ring, INNER, CHUNKS)),
        ],
        [4, 2, 1, 1],
        [216, 72, 72, 72],
    )
