"""A stage as one persistent, warp-specialized kernel for Hopper, in Triton's Gluon dialect.

Groups of warps walk the same list of jobs and share a ring of shared-memory slots:

- the loader fills one slot for each step of a job's depth, by TMA;
- two multipliers take 64 tokens each, then write their results into one more slot of the ring;
- the storer sends that slot out by TMA and frees it.

So the next job's operands arrive, and the last job's result leaves, while the tensor cores work. That is
what a stage needs and a dense GEMM does not: its depth is a rank, often only 8 to 16 steps. Meanwhile a
copier writes the columns that need no arithmetic: those of identity blocks and of empty tile rows.
"""

import copy
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.tables import CHUNK, MAX_MATRICES, Placed
from blrinfer.kernels.tuning import HOPPER_BLOCK_M, HopperConfig, row_group

_M = gl.constexpr(HOPPER_BLOCK_M)
_HALF = gl.constexpr(HOPPER_BLOCK_M // 2)
_CHUNK = gl.constexpr(CHUNK)
_SOURCE_BYTES = gl.constexpr(HOPPER_BLOCK_M * CHUNK * 2)
_PANEL_BYTES = gl.constexpr(CHUNK * CHUNK * 2)
_FIELDS = gl.constexpr(12)  # of a Job, with its four targets

# Triton renamed these after 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_Shared: TypeAlias = gl.shared_memory_descriptor
_reinterpret = getattr(_Shared, "reinterpret", None) or _Shared._reinterpret


@gluon.jit
def _instruction(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def _turns(schedule: gl.tuple) -> gl.tensor:
    """How many items this program has. Items are dealt out left to right, then right to left, and so on."""
    _, count, row_blocks, _ = schedule
    whole = count * row_blocks // gl.num_programs(0)
    return whole + (_item(whole) < count * row_blocks).to(gl.int32)


@gluon.jit
def _item(turn: gl.tensor) -> gl.tensor:
    seat = gl.where(turn % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    return turn * gl.num_programs(0) + seat


@gluon.jit
def _job(schedule: gl.tuple, turn: gl.tensor) -> gl.tuple:
    """The job's fields and the first token of this program's item in a turn."""
    jobs, count, row_blocks, group = schedule
    item = _item(turn)
    first, within = item // (group * count) * group, item % (group * count)
    size = gl.minimum(row_blocks - first, group)
    return jobs + within // size * _FIELDS, (first + within % size) * _M


@gluon.jit
def _field(job: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.load(job + INDEX).to(gl.int32)


@gluon.jit
def _slot(last: gl.tensor, position: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    """The slot of a job's step, or after the steps of its result. `last` is that of the result before."""
    return (last + 1 + position) % SLOTS


@gluon.jit
def _view(buffers: _Shared, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> _Shared:
    """Buffers of one chunk each as blocks [ROWS, COLUMNS]. A swizzled block is its chunks, one after another."""
    blocks: gl.constexpr = buffers.shape[0] * buffers.shape[1] * _CHUNK // (ROWS * COLUMNS)
    return _reinterpret(buffers, buffers.dtype, [blocks, ROWS, COLUMNS], buffers.layout)


@gluon.jit
def _result_buffer(
    buffers: gl.tuple, slot: gl.tensor, INDEX: gl.constexpr, ROWS: gl.constexpr = _M, PART: gl.constexpr = 0
) -> _Shared:
    """Where one chunk of a result waits to be stored. A slot has room for three, the spare takes a fourth."""
    sources, panels, spare = buffers
    parts: gl.constexpr = _M // ROWS
    if INDEX == 0:
        buffer = _view(sources, ROWS, _CHUNK).index(slot * parts + PART)
    elif INDEX == 3:
        buffer = _view(spare, ROWS, _CHUNK).index(PART)
    else:
        per_slot: gl.constexpr = panels.shape[0] // sources.shape[0] // 2
        buffer = _view(panels, ROWS, _CHUNK).index((slot * per_slot + INDEX - 1) * parts + PART)
    return buffer


@gluon.jit
def _load_steps(
    source: tma.tensor_descriptor,
    matrix: tma.tensor_descriptor,
    job: gl.tensor,
    token: gl.tensor,
    ring: gl.tuple,
    last: gl.tensor,
    phases: gl.tensor,
    INNER: gl.constexpr,
) -> gl.tensor:
    buffers, free, filled, _, _ = ring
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
        _tma_load(source, [token, depth + step * _CHUNK], arrival, sources.index(slot))
        for chunk in gl.static_range(most):
            if INNER:
                corner = [row + chunk * _CHUNK, step * _CHUNK]
            else:
                corner = [row + step * _CHUNK, column + chunk * _CHUNK]
            _tma_load(matrix, corner, arrival, panels.index(slot * most + chunk), pred=chunks > chunk)
    return phases


@gluon.jit
def _loader(
    source: tma.tensor_descriptor,
    matrices: gl.tuple,
    schedule: gl.tuple,
    ring: gl.tuple,
    INNER: gl.constexpr,
    CHUNKS: gl.constexpr,
) -> None:
    buffers, free, filled, _, stored = ring
    # Every access to the source and the target, but the copier's, comes after a load. So one wait orders them.
    _instruction("griddepcontrol.wait; // $0")
    _instruction("griddepcontrol.launch_dependents; // $0")
    last, phases = gl.to_tensor(0), gl.to_tensor(0)  # one bit for each slot, which flips when it is used
    for turn in range(_turns(schedule)):
        job, token = _job(schedule, turn)
        carry, carry_from, which = _field(job, 2), _field(job, 4), _field(job, 5)
        for index in gl.static_range(len(matrices)):
            if which == index:
                phases = _load_steps(source, matrices[index], job, token, ring, last, phases, INNER)

        # The result's slot. Carried columns are loaded into it, and the product is added to them there.
        last = _slot(last, _field(job, 0), free.shape[0])
        arrival = filled.index(last)
        phases ^= 1 << last
        mbarrier.wait(free.index(last), phases >> last & 1)
        mbarrier.wait(stored, (turn + 1) % 2)
        mbarrier.arrive(arrival, pred=carry == 0)
        if INNER:
            for chunk in gl.static_range(CHUNKS):
                mbarrier.expect(arrival, (chunk + 1) * _SOURCE_BYTES, pred=carry == chunk + 1)
            for chunk in gl.static_range(CHUNKS):
                corner = [token, carry_from + chunk * _CHUNK]
                _tma_load(source, corner, arrival, _result_buffer(buffers, last, chunk), pred=carry > chunk)


@gluon.jit
def _write_chunks(
    total: gl.tensor, extras: gl.tuple, buffers: gl.tuple, slot: gl.tensor, FIRST: gl.constexpr, PART: gl.constexpr
) -> None:
    """Halve the accumulator until it is one chunk wide, which moves no data, and write the chunks."""
    half: gl.constexpr = total.shape[1] // 2
    if total.shape[1] > _CHUNK:
        left, right = total.reshape(_HALF, 2, half).permute(0, 2, 1).split()
        _write_chunks(left, extras, buffers, slot, FIRST, PART)
        _write_chunks(right, extras, buffers, slot, FIRST + half // _CHUNK, PART)
    else:
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _CHUNK, 16])
        chunk = gl.convert_layout(total, layout, assert_trivial=True)
        buffer = _result_buffer(buffers, slot, FIRST, _HALF, PART)
        if extras[2] is not None:
            columns = _field(extras[0], 8 + FIRST) // _CHUNK * _CHUNK + gl.arange(0, _CHUNK, gl.SliceLayout(0, layout))
            chunk += gl.load(extras[2] + columns).to(gl.float32)[None, :]
        if extras[1] is not None:
            chunk += gl.where(extras[1] > FIRST, buffer.load(layout).to(gl.float32), 0.0)
        buffer.store(chunk.to(buffer.dtype))


@gluon.jit
def _accumulator(N: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16])
    return hopper.warpgroup_mma_init(gl.zeros([_HALF, N], gl.float32, layout))


@gluon.jit
def _panel(panels: _Shared, chunk: gl.tensor, N: gl.constexpr, INNER: gl.constexpr) -> _Shared:
    """[depth, N], from the given chunk of the panel buffers on."""
    if INNER:
        panel = _view(panels, N, _CHUNK).index(chunk // (N // _CHUNK)).permute((1, 0))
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
    INNER: gl.constexpr,
    PART: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    buffers, free, filled, written, _ = ring
    sources, panels, _ = buffers
    slots: gl.constexpr = sources.shape[0]
    most: gl.constexpr = panels.shape[0] // slots
    # A block's sides are powers of two, so three chunks are two and one.
    N: gl.constexpr = (WIDTH - (WIDTH == 3)) * _CHUNK
    total, third, slot = _accumulator(N), _accumulator(_CHUNK), last
    for step in range(steps):
        earlier, slot = slot, _slot(last, step, slots)
        mbarrier.wait(filled.index(slot), phases >> slot & 1)
        phases ^= 1 << slot
        rows = _view(sources, _HALF, _CHUNK).index(2 * slot + PART)
        total = hopper.warpgroup_mma(rows, _panel(panels, slot * most, N, INNER), total, is_async=True)
        # Leave this step in flight. The one before is done, in all four warps once they have met.
        if WIDTH == 3:
            third = hopper.warpgroup_mma(rows, _panel(panels, slot * most + 2, _CHUNK, INNER), third, is_async=True)
            pair = hopper.warpgroup_mma_wait(2, deps=(total, third))
            total, third = hopper.warpgroup_mma_init(pair[0]), hopper.warpgroup_mma_init(pair[1])
        else:
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
        _barrier()
        mbarrier.arrive(free.index(earlier), pred=step > 0)
    if WIDTH == 3:
        result, rest = hopper.warpgroup_mma_wait(0, deps=(total, third))
    else:
        result = hopper.warpgroup_mma_wait(0, deps=(total,))
    _barrier()
    mbarrier.arrive(free.index(slot))

    slot = _slot(last, steps, slots)
    mbarrier.wait(filled.index(slot), phases >> slot & 1)
    _write_chunks(result, extras, buffers, slot, 0, PART)
    if WIDTH == 3:
        _write_chunks(rest, extras, buffers, slot, 2, PART)
    hopper.fence_async_shared()
    _barrier()
    mbarrier.arrive(written)
    return phases ^ 1 << slot


@gluon.jit
def _multiplier(
    bias: gl.tensor,
    schedule: gl.tuple,
    ring: gl.tuple,
    INNER: gl.constexpr,
    CARRY: gl.constexpr,
    CHUNKS: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    last, phases = gl.to_tensor(0), gl.to_tensor(0)
    for turn in range(_turns(schedule)):
        job, _ = _job(schedule, turn)
        steps, chunks = _field(job, 0), _field(job, 1)
        extras = (job, _field(job, 2) if CARRY else None, bias)
        # Each width is straight-line code. With a branch while the accumulator is live, ptxas runs out of
        # registers and stops overlapping the multiplications.
        for width in gl.static_range((CHUNKS + 1) // 2, CHUNKS + 1):
            if gl.maximum(chunks, (CHUNKS + 1) // 2) == width:
                phases = _multiply_job(steps, extras, ring, last, phases, INNER, PART, width)
        last = _slot(last, steps, ring[1].shape[0])


@gluon.jit
def _storer(target: tma.tensor_descriptor, schedule: gl.tuple, ring: gl.tuple, CHUNKS: gl.constexpr) -> None:
    buffers, free, _, written, stored = ring
    slot = gl.to_tensor(0)
    for turn in range(_turns(schedule)):
        job, token = _job(schedule, turn)
        steps, chunks = _field(job, 0), _field(job, 1)
        slot = _slot(slot, steps, free.shape[0])
        mbarrier.wait(written, turn % 2)
        for chunk in gl.static_range(CHUNKS):
            if chunks > chunk:
                _tma_store(target, [token, _field(job, 8 + chunk)], _result_buffer(buffers, slot, chunk))
        tma.store_wait(0)
        mbarrier.arrive(free.index(slot), count=2)
        mbarrier.arrive(stored)


@gluon.jit
def _copier(source: gl.tensor, target: gl.tensor, bias: gl.tensor, copies: gl.tuple) -> None:
    """Each copy is a chunk's first column in the source, or -1 for zeros, and its first column in the target."""
    listed, count, tokens, source_width, target_width = copies
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [2, 1], [1, 0])
    rows = gl.arange(0, _HALF, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, _CHUNK, gl.SliceLayout(0, layout))[None, :]
    # Every term is written as a multiple of a chunk, from which the compiler sees that it may use vector loads.
    source_width, target_width = source_width // _CHUNK * _CHUNK, target_width // _CHUNK * _CHUNK
    _instruction("griddepcontrol.wait; // $0")
    for item in range(gl.program_id(0), count * gl.cdiv(tokens, _HALF), gl.num_programs(0)):
        entry, token = listed + item % count * 2, (item // count * _HALF).to(gl.int64)
        start, end = _field(entry, 0), _field(entry, 1) // _CHUNK * _CHUNK
        inside = rows < (tokens - token).to(gl.int32)
        corner = source + token * source_width + start // _CHUNK * _CHUNK
        block = gl.load(corner + (rows * source_width + columns), mask=inside & (start >= 0), other=0.0)
        if bias is not None:
            block += gl.load(bias + end + columns)
        gl.store(target + token * target_width + end + (rows * target_width + columns), block, mask=inside)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> _Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit(
    do_not_specialize=["jobs_at", "count", "group", "copies_at", "copy_count", "tokens", "source_width", "target_width"]
)
def hopper_stage(
    source: tma.tensor_descriptor,
    target: tma.tensor_descriptor,
    matrix0: tma.tensor_descriptor,
    matrix1: tma.tensor_descriptor,
    matrix2: tma.tensor_descriptor,
    matrix3: tma.tensor_descriptor,
    source_start: gl.tensor,
    target_start: gl.tensor,
    bias: gl.tensor,
    table: gl.tensor,
    tokens: gl.int32,
    group: gl.int32,
    jobs_at: gl.int32,
    count: gl.int32,
    copies_at: gl.int32,
    copy_count: gl.int32,
    source_width: gl.int32,
    target_width: gl.int32,
    INNER: gl.constexpr,
    CARRY: gl.constexpr,
    CHUNKS: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    if matrix1 is None:
        matrices = (matrix0,)
    else:
        matrices = (matrix0, matrix1, matrix2, matrix3)  # type: ignore[assignment]
    buffers = (
        gl.allocate_shared_memory(source.dtype, [SLOTS, _M, _CHUNK], source.layout),
        gl.allocate_shared_memory(source.dtype, [SLOTS * CHUNKS, _CHUNK, _CHUNK], source.layout),
        gl.allocate_shared_memory(source.dtype, [1, _M, _CHUNK], source.layout),
    )
    # Free and filled, for each slot; then written and stored, for the result.
    ring = (buffers, _barriers(SLOTS, 2), _barriers(SLOTS, 1), _barriers(1, 2).index(0), _barriers(1, 1).index(0))
    hopper.fence_async_shared()
    schedule = (table + jobs_at, count, gl.cdiv(tokens, _M), group)
    copies = (table + copies_at, copy_count, tokens, source_width, target_width)
    gl.warp_specialize(
        [
            (_multiplier, (bias, schedule, ring, INNER, CARRY, CHUNKS, 0)),
            (_multiplier, (bias, schedule, ring, INNER, CARRY, CHUNKS, 1)),
            (_copier, (source_start, target_start, bias, copies)),
            (_loader, (source, matrices, schedule, ring, INNER, CHUNKS)),
            (_storer, (target, schedule, ring, CHUNKS)),
        ],
        [4, 2, 1, 1],
        [216, 72, 72, 72],
    )


@cache
def _template(dtype: torch.dtype, rows: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    return TensorDescriptor.from_tensor(torch.empty(rows, CHUNK, dtype=dtype, device="cpu"), [rows, CHUNK], layout)


def _descriptor(base: Tensor, rows: int, columns: int, block_rows: int) -> TensorDescriptor:
    # The constructor repeats checks that the plan has made, and they cost as much as the launch.
    descriptor = copy.copy(_template(base.dtype, block_rows))
    descriptor.base, descriptor.shape, descriptor.strides = base, [rows, columns], [columns, 1]
    return descriptor


class HopperStage:
    """One stage, bound to one configuration of the kernel."""

    def __init__(self, placed: Placed, config: HopperConfig, processors: int, variant: object) -> None:
        stage, listed = placed.stage, placed.jobs[config.width]
        constants = {
            "INNER": stage.inner,
            "CARRY": any(job.carry for job in listed.jobs),
            "CHUNKS": config.chunks,
            "SLOTS": config.slots,
        }
        options = {"num_warps": 4, "launch_pdl": True}
        self.launcher = Launcher(hopper_stage, constants, options, (variant, len(placed.matrices) > 1))
        self._matrices, self._processors = placed.matrices, processors
        self._work = max(len(listed.jobs), placed.copy_count)
        self._sizes = (
            listed.at,
            len(listed.jobs),
            placed.copies_at,
            placed.copy_count,
            stage.source_width,
            stage.target_width,
        )

    def __call__(self, source: Tensor, factor: Tensor, bias: Tensor | None, target: Tensor, table: Tensor) -> None:
        tokens = source.shape[0]
        row_blocks = -(-tokens // HOPPER_BLOCK_M)
        matrices = [
            _descriptor(factor[offset:] if offset else factor, rows, columns, CHUNK)
            for offset, rows, columns in self._matrices
        ]
        unused = [matrices[0] if len(matrices) > 1 else None] * (MAX_MATRICES - len(matrices))
        self.launcher(
            min(self._processors, self._work * row_blocks),
            source.get_device(),
            _descriptor(source, tokens, source.shape[1], HOPPER_BLOCK_M),
            _descriptor(target, tokens, target.shape[1], HOPPER_BLOCK_M),
            *matrices,
            *unused,
            source,
            target,
            bias,
            table,
            tokens,
            row_group(row_blocks),
            *self._sizes,
        )
