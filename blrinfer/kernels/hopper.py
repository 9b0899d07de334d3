"""A stage as one persistent, warp-specialized kernel for Hopper, in Triton's Gluon dialect.

Three groups of warps walk the same list of jobs and share a ring of shared-memory slots:

- the loader fills one slot for each step of a job's depth, by TMA;
- eight warps multiply, then write the result into one more slot of the ring;
- the storer sends that slot out by TMA and frees it.

So the next job's operands arrive, and the last job's result leaves, while the tensor cores work. That is
what a stage needs and a dense GEMM does not: its depth is a rank, often only 8 to 16 steps.
"""

import copy
from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.tables import CHUNK, MAX_MATRICES, Placed
from blrinfer.kernels.tuning import HOPPER_BLOCK_M, HopperConfig

_M = gl.constexpr(HOPPER_BLOCK_M)
_CHUNK = gl.constexpr(CHUNK)
_SOURCE_BYTES = gl.constexpr(HOPPER_BLOCK_M * CHUNK * 2)
_PANEL_BYTES = gl.constexpr(CHUNK * CHUNK * 2)
_FIELDS = gl.constexpr(12)  # of a Job, with its four targets

# Triton renamed these after 3.6.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_Shared = gl.shared_memory_descriptor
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
def _view(
    panels: gl.shared_memory_descriptor, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The panel buffers as blocks [ROWS, COLUMNS]. A swizzled block is its chunks, one after another."""
    blocks: gl.constexpr = panels.shape[0] * _CHUNK * _CHUNK // (ROWS * COLUMNS)
    return _reinterpret(panels, panels.dtype, [blocks, ROWS, COLUMNS], panels.layout)


@gluon.jit
def _result_buffer(buffers: gl.tuple, slot: gl.tensor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    """Where one chunk of a result waits to be stored. A slot has room for three, the spare takes a fourth."""
    sources, panels, spare = buffers
    if INDEX == 0:
        buffer = sources.index(slot)
    elif INDEX == 3:
        buffer = spare
    else:
        per_slot: gl.constexpr = panels.shape[0] // sources.shape[0] // 2
        buffer = _view(panels, _M, _CHUNK).index(slot * per_slot + INDEX - 1)
    return buffer


@gluon.jit
def _load_steps(
    source: tma.tensor_descriptor,
    matrix: tma.tensor_descriptor,
    job: gl.tensor,
    token: gl.tensor,
    ring: gl.tuple,
    used: gl.tensor,
    INNER: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    buffers, free, filled, _, _ = ring
    sources, panels, _ = buffers
    slots: gl.constexpr = sources.shape[0]
    depth, row, column = _field(job, 3), _field(job, 6), _field(job, 7)
    for step in range(_field(job, 0)):
        slot = (used + step) % slots
        arrival = filled.index(slot)
        mbarrier.wait(free.index(slot), ((used + step) // slots + 1) % 2)
        mbarrier.expect(arrival, _SOURCE_BYTES + WIDTH * _PANEL_BYTES)
        _tma_load(source, [token, depth + step * _CHUNK], arrival, sources.index(slot))
        for chunk in gl.static_range(WIDTH):
            buffer = panels.index(slot * (panels.shape[0] // slots) + chunk)
            if INNER:
                _tma_load(matrix, [row + chunk * _CHUNK, step * _CHUNK], arrival, buffer)
            else:
                _tma_load(matrix, [row + step * _CHUNK, column + chunk * _CHUNK], arrival, buffer)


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
    slots: gl.constexpr = free.shape[0]
    # Every access to the source and the target comes after a load, so one wait orders them all.
    _instruction("griddepcontrol.wait; // $0")
    _instruction("griddepcontrol.launch_dependents; // $0")
    used = 0
    for turn in range(_turns(schedule)):
        job, token = _job(schedule, turn)
        chunks, carry, carry_from, which = _field(job, 1), _field(job, 2), _field(job, 4), _field(job, 5)
        for index in gl.static_range(len(matrices)):
            if which == index:
                if (carry > 0) | (2 * chunks > CHUNKS):
                    _load_steps(source, matrices[index], job, token, ring, used, INNER, CHUNKS)
                else:
                    _load_steps(source, matrices[index], job, token, ring, used, INNER, (CHUNKS + 1) // 2)
        used += _field(job, 0)

        # The result's slot. Carried columns are loaded into it, and the product is added to them there.
        slot = used % slots
        mbarrier.wait(free.index(slot), (used // slots + 1) % 2)
        mbarrier.wait(stored, (turn + 1) % 2)
        if carry > 0:
            mbarrier.expect(filled.index(slot), CHUNKS * _SOURCE_BYTES)
            for chunk in gl.static_range(CHUNKS):
                corner = [token, carry_from + chunk * _CHUNK]
                _tma_load(source, corner, filled.index(slot), _result_buffer(buffers, slot, chunk))
        else:
            mbarrier.arrive(filled.index(slot))
        used += 1


@gluon.jit
def _write_chunks(
    total: gl.tensor,
    job: gl.tensor,
    carry: gl.tensor,
    bias: gl.tensor,
    buffers: gl.tuple,
    slot: gl.tensor,
    FIRST: gl.constexpr,
) -> None:
    """Halve the accumulator until it is one chunk wide, which moves no data, and write the chunks."""
    half: gl.constexpr = total.shape[1] // 2
    if total.shape[1] > _CHUNK:
        left, right = total.reshape(_M, 2, half).permute(0, 2, 1).split()
        _write_chunks(left, job, carry, bias, buffers, slot, FIRST)
        _write_chunks(right, job, carry, bias, buffers, slot, FIRST + half // _CHUNK)
    else:
        layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, _CHUNK, 16])
        chunk = gl.convert_layout(total, layout, assert_trivial=True)
        buffer = _result_buffer(buffers, slot, FIRST)
        if bias is not None:
            columns = _field(job, 8 + FIRST) // _CHUNK * _CHUNK + gl.arange(0, _CHUNK, gl.SliceLayout(0, layout))
            chunk += gl.load(bias + columns).to(gl.float32)[None, :]
        if carry is not None:
            chunk += gl.where(carry > FIRST, buffer.load(layout).to(gl.float32), 0.0)
        buffer.store(chunk.to(buffer.dtype))


@gluon.jit
def _multiply_job(
    job: gl.tensor,
    steps: gl.tensor,
    carry: gl.tensor,
    bias: gl.tensor,
    ring: gl.tuple,
    used: gl.tensor,
    INNER: gl.constexpr,
    N: gl.constexpr,
) -> None:
    buffers, free, filled, written, _ = ring
    sources, panels, _ = buffers
    slots: gl.constexpr = sources.shape[0]
    per_slot: gl.constexpr = panels.shape[0] * _CHUNK // (slots * N)
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, N, 16])
    result = gl.zeros([_M, N], gl.float32, layout)
    if steps > 0:
        total = hopper.warpgroup_mma_init(result)
        for step in range(steps):
            slot = (used + step) % slots
            mbarrier.wait(filled.index(slot), (used + step) // slots % 2)
            if INNER:
                panel = _view(panels, N, _CHUNK).index(slot * per_slot).permute((1, 0))
            else:
                panel = _view(panels, _CHUNK, N).index(slot * per_slot)
            total = hopper.warpgroup_mma(sources.index(slot), panel, total, is_async=True)
            # Leave this step in flight. The one before is done, in both warp groups once they have met.
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
            _barrier()
            mbarrier.arrive(free.index((used + step + slots - 1) % slots), pred=step > 0)
        result = hopper.warpgroup_mma_wait(0, deps=(total,))
        _barrier()
        mbarrier.arrive(free.index((used + steps - 1) % slots))
    used += steps
    mbarrier.wait(filled.index(used % slots), used // slots % 2)
    _write_chunks(result, job, carry, bias, buffers, used % slots, 0)
    hopper.fence_async_shared()
    _barrier()
    mbarrier.arrive(written)


@gluon.jit
def _multiplier(bias: gl.tensor, schedule: gl.tuple, ring: gl.tuple, INNER: gl.constexpr, CHUNKS: gl.constexpr) -> None:
    used = 0
    for turn in range(_turns(schedule)):
        job, _ = _job(schedule, turn)
        steps, chunks, carry = _field(job, 0), _field(job, 1), _field(job, 2)
        # Each kind of job is straight-line code. With a branch while the accumulator is live, ptxas
        # runs out of registers and stops overlapping the multiplications.
        if carry > 0:
            _multiply_job(job, steps, carry, bias, ring, used, INNER, CHUNKS * _CHUNK)
        elif 2 * chunks > CHUNKS:
            _multiply_job(job, steps, None, bias, ring, used, INNER, CHUNKS * _CHUNK)
        else:
            _multiply_job(job, steps, None, bias, ring, used, INNER, (CHUNKS + 1) // 2 * _CHUNK)
        used += steps + 1


@gluon.jit
def _storer(target: tma.tensor_descriptor, schedule: gl.tuple, ring: gl.tuple, CHUNKS: gl.constexpr) -> None:
    buffers, free, _, written, stored = ring
    used = 0
    for turn in range(_turns(schedule)):
        job, token = _job(schedule, turn)
        used += _field(job, 0)
        chunks, slot = _field(job, 1), used % free.shape[0]
        mbarrier.wait(written, turn % 2)
        for chunk in gl.static_range(CHUNKS):
            if chunks > chunk:
                _tma_store(target, [token, _field(job, 8 + chunk)], _result_buffer(buffers, slot, chunk))
        tma.store_wait(0)
        mbarrier.arrive(free.index(slot))
        mbarrier.arrive(stored)
        used += 1


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=1)
    return barriers


@gluon.jit(do_not_specialize=["jobs_at", "count", "row_blocks", "group"])
def hopper_stage(
    source: tma.tensor_descriptor,
    target: tma.tensor_descriptor,
    matrix0: tma.tensor_descriptor,
    matrix1: tma.tensor_descriptor,
    matrix2: tma.tensor_descriptor,
    matrix3: tma.tensor_descriptor,
    bias: gl.tensor,
    table: gl.tensor,
    jobs_at: gl.int32,
    count: gl.int32,
    row_blocks: gl.int32,
    group: gl.int32,
    INNER: gl.constexpr,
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
        gl.allocate_shared_memory(source.dtype, [_M, _CHUNK], source.layout),
    )
    ring = (buffers, _barriers(SLOTS), _barriers(SLOTS), _barriers(1).index(0), _barriers(1).index(0))
    hopper.fence_async_shared()
    schedule = (table + jobs_at, count, row_blocks, group)
    gl.warp_specialize(
        [
            (_multiplier, (bias, schedule, ring, INNER, CHUNKS)),
            (_loader, (source, matrices, schedule, ring, INNER, CHUNKS)),
            (_storer, (target, schedule, ring, CHUNKS)),
        ],
        [1, 1],
        [56, 56],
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
        constants = {"INNER": placed.stage.inner, "CHUNKS": config.chunks, "SLOTS": config.slots}
        options = {"num_warps": 8, "launch_pdl": True}
        self.launcher = Launcher(hopper_stage, constants, options, (variant, len(placed.matrices) > 1))
        self._matrices, self._jobs = placed.matrices, placed.jobs[config.chunks]
        self._group, self._processors = config.group, processors

    def __call__(self, source: Tensor, factor: Tensor, bias: Tensor | None, target: Tensor, table: Tensor) -> None:
        tokens, count = source.shape[0], len(self._jobs.jobs)
        row_blocks = -(-tokens // HOPPER_BLOCK_M)
        matrices = [
            _descriptor(factor[offset:] if offset else factor, rows, columns, CHUNK)
            for offset, rows, columns in self._matrices
        ]
        unused = [matrices[0] if len(matrices) > 1 else None] * (MAX_MATRICES - len(matrices))
        self.launcher(
            min(self._processors, count * row_blocks),
            source.get_device(),
            _descriptor(source, tokens, source.shape[1], HOPPER_BLOCK_M),
            _descriptor(target, tokens, target.shape[1], HOPPER_BLOCK_M),
            *matrices,
            *unused,
            bias,
            table,
            self._jobs.at,
            count,
            row_blocks,
            self._group,
        )
