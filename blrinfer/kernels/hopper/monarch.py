"""Both stages of a Monarch layer as one kernel, whose intermediate never leaves the registers.

A program takes 128 tokens and up to 256 outputs of one tile row, and walks along that row. For each tile it multiplies
by the inner factor, and the result at once by the outer one. A taller row takes several programs, and each of them
repeats the first product.
"""

from collections.abc import Sequence
from typing import cast

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.hopper.primitives import (
    barrier,
    column_runs,
    descriptor,
    instruction,
    new_barriers,
    reinterpret,
    tma_load,
)
from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.plan import CHUNK
from blrinfer.kernels.tuning import HOPPER_BLOCK_M, MonarchConfig, Request

_M = gl.constexpr(HOPPER_BLOCK_M)
_HALF = gl.constexpr(HOPPER_BLOCK_M // 2)
_CHUNK = gl.constexpr(CHUNK)


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _span(column: gl.tensor, width: gl.tensor) -> gl.tuple:
    """Return how far before its tile a walk starts, to read the source in whole cache lines, and its steps."""
    early = column * width % _CHUNK
    # If ptxas saw a way past the loop over them, it would wait after every multiplication at some ranks.
    return early, gl.maximum(gl.cdiv(early + width, _CHUNK), 1)


@gluon.jit
def _load_inner(source: tma.tensor_descriptor, inners: gl.tuple, ring: gl.tuple, walk: gl.tuple) -> None:
    """Fill a slot for each chunk of each tile's width. Past it the inner factor is out of bounds, and so zero."""
    sources, panels, free, filled = ring
    token, row, _, rows, columns, _, width, rank = walk
    height: gl.constexpr = _M + panels[0].shape[1] + (len(panels) - 1) * panels[0].shape[1] // 2
    position = gl.to_tensor(0)
    instruction("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
    for column in range(columns):
        early, steps = _span(column, width)
        for step in range(steps):
            slot, depth = position % free.shape[0], step * _CHUNK - early
            arrival = filled.index(slot)
            mbarrier.wait(free.index(slot), (position // free.shape[0] + 1) % 2)
            mbarrier.expect(arrival, 2 * height * _CHUNK)
            buffer = reinterpret(sources, sources.dtype, [free.shape[0], _M, _CHUNK], sources.layout).index(slot)
            tma_load(source, [token, column * width + depth], arrival, buffer)
            for part in gl.static_range(len(panels)):
                corner = [(column * rows + row) * rank + part * panels[0].shape[1], depth]
                tma_load(inners[part], corner, arrival, panels[part].index(slot))
            position += 1


@gluon.jit
def _load_outer(outer: tma.tensor_descriptor, ring: gl.tuple, walk: gl.tuple) -> None:
    """Fill a slot for each tile."""
    pieces, free, filled = ring
    _, row, first, _, columns, _, _, rank = walk
    count: gl.constexpr = pieces.shape[0] // free.shape[0]
    instruction("griddepcontrol.wait; // $0")
    for column in range(columns):
        slot = column % free.shape[0]
        mbarrier.wait(free.index(slot), (column // free.shape[0] + 1) % 2)
        mbarrier.expect(filled.index(slot), count * outer.block_type.nbytes)
        for piece in gl.static_range(count):
            corner = [(row * columns + column) * rank + piece * pieces.shape[1], first]
            tma_load(outer, corner, filled.index(slot), pieces.index(slot * count + piece))


@gluon.jit
def _zeros(N: gl.constexpr) -> gl.tensor:
    return gl.zeros([_HALF, N], gl.float32, _layout(N))


@gluon.jit
def _first_product(
    ring: gl.tuple, start: gl.tensor, steps: gl.tensor, PIECE: gl.constexpr, PART: gl.constexpr
) -> gl.tuple:
    """Return the intermediate of one tile, in pieces."""
    sources, panels, free, filled = ring
    R: gl.constexpr = panels[0].shape[1]
    total, rest, slot = hopper.warpgroup_mma_init(_zeros(R)), hopper.warpgroup_mma_init(_zeros(max(16, R // 2))), start
    for step in range(steps):
        earlier, slot = slot, (start + step) % free.shape[0]
        mbarrier.wait(filled.index(slot), (start + step) // free.shape[0] % 2)
        left = sources.index(2 * slot + PART)
        total = hopper.warpgroup_mma(left, panels[0].index(slot).permute((1, 0)), total, is_async=True)
        if len(panels) == 2:
            rest = hopper.warpgroup_mma(left, panels[1].index(slot).permute((1, 0)), rest, is_async=True)
            pair = hopper.warpgroup_mma_wait(2, deps=(total, rest))
            total, rest = hopper.warpgroup_mma_init(pair[0]), hopper.warpgroup_mma_init(pair[1])
        else:
            total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
        barrier()
        mbarrier.arrive(free.index(earlier), pred=step > 0)
    if len(panels) == 2:
        result, last = hopper.warpgroup_mma_wait(0, deps=(total, rest))
        pieces = column_runs(result.to(sources.dtype), PIECE) + column_runs(last.to(sources.dtype), PIECE)
    else:
        pieces = column_runs(hopper.warpgroup_mma_wait(0, deps=(total,)).to(sources.dtype), PIECE)
    barrier()
    mbarrier.arrive(free.index(slot))
    return pieces


@gluon.jit
def _multiplier(ends: gl.tuple, inner_ring: gl.tuple, outer_ring: gl.tuple, walk: gl.tuple, PART: gl.constexpr) -> None:
    bias, target, tokens = ends
    pieces, free, filled = outer_ring
    token, row, first, rows, columns, height, width, _ = walk
    N: gl.constexpr = pieces.shape[2]
    count: gl.constexpr = pieces.shape[0] // free.shape[0]
    total, position = _zeros(N), gl.to_tensor(0)
    for column in range(columns):
        steps, slot = _span(column, width)[1], column % free.shape[0]
        parts = _first_product(inner_ring, position, steps, pieces.shape[1], PART)
        position, running = position + steps, hopper.warpgroup_mma_init(total)
        mbarrier.wait(filled.index(slot), column // free.shape[0] % 2)
        for piece in gl.static_range(count):
            left = gl.convert_layout(parts[piece], gl.DotOperandLayout(0, _layout(N), 2))
            running = hopper.warpgroup_mma(left, pieces.index(slot * count + piece), running, is_async=True)
        total = hopper.warpgroup_mma_wait(0, deps=(running,))
        barrier()
        mbarrier.arrive(free.index(slot))

    first, height = first // 8 * 8, height // 8 * 8  # from which the compiler sees that it may use vector stores
    if bias is not None:
        outputs = first + gl.arange(0, N, gl.SliceLayout(0, _layout(N)))
        total += gl.load(bias + row * height + outputs, mask=outputs < height, other=0.0).to(gl.float32)[None, :]
    # The result goes through this half's own rows of the slots, to be stored in whole lines.
    lines: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    own = token + PART * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, lines))[:, None]
    chunks = column_runs(total.to(pieces.dtype), _CHUNK)
    for chunk in gl.static_range(len(chunks)):
        inner_ring[0].index(2 * chunk + PART).store(chunks[chunk])
    barrier()
    for chunk in gl.static_range(len(chunks)):
        outputs = first + chunk * _CHUNK + gl.arange(0, _CHUNK, gl.SliceLayout(0, lines))[None, :]
        values = inner_ring[0].index(2 * chunk + PART).load(lines)
        places = target + (own.to(gl.int64) * rows + row) * height + outputs
        gl.store(places, values, mask=(own < tokens) & (outputs < height))


@gluon.jit
def _slots(matrix: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(matrix.dtype, [COUNT, matrix.block_shape[0], matrix.block_shape[1]], matrix.layout)


@gluon.jit(do_not_specialize=["tokens", "rows", "columns", "height", "width", "rank"])
def monarch_layer(
    source: tma.tensor_descriptor,
    inner: tma.tensor_descriptor,
    inner_rest: tma.tensor_descriptor,
    outer: tma.tensor_descriptor,
    bias: gl.tensor,
    target: gl.tensor,
    tokens: gl.int32,
    rows: gl.int32,
    columns: gl.int32,
    height: gl.int32,
    width: gl.int32,
    rank: gl.int32,
    PIECES: gl.constexpr,
    SLOTS: gl.constexpr,
    OUTER_SLOTS: gl.constexpr,
) -> None:
    N: gl.constexpr = outer.block_shape[1]
    blocks = gl.cdiv(height, N)
    token, row, first = gl.program_id(1) * _M, gl.program_id(0) // blocks, gl.program_id(0) % blocks * N
    walk = (token, row, first, rows, columns, height, width, rank)
    sources = gl.allocate_shared_memory(source.dtype, [2 * SLOTS, _HALF, _CHUNK], source.layout)
    inners, panels = (inner,), (_slots(inner, SLOTS),)
    if inner_rest is not None:
        inners, panels = (inner, inner_rest), (panels[0], _slots(inner_rest, SLOTS))  # type: ignore[assignment]
    pieces = _slots(outer, OUTER_SLOTS * PIECES)
    inner_ring = (sources, panels, new_barriers(SLOTS, 2), new_barriers(SLOTS, 1))
    outer_ring = (pieces, new_barriers(OUTER_SLOTS, 2), new_barriers(OUTER_SLOTS, 1))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiplier, ((bias, target, tokens), inner_ring, outer_ring, walk, 0)),
            (_multiplier, ((bias, target, tokens), inner_ring, outer_ring, walk, 1)),
            (_load_inner, (source, inners, inner_ring, walk)),
            (_load_outer, (outer, outer_ring, walk)),
        ],
        [4, 1, 1],
        [232, 40, 40],
    )


class MonarchLayer:
    """The kernel, bound to one layout. It needs no intermediate and no table."""

    def __init__(self, request: Request, config: MonarchConfig) -> None:
        self._layout, self._config = cast(TLRLayout, request.plan.layout), config
        constants = {"PIECES": config.rank // config.piece, "SLOTS": config.slots, "OUTER_SLOTS": config.outer_slots}
        options = {"num_warps": 4, "launch_pdl": True}
        self.launcher = Launcher(monarch_layer, constants, options, (request.variant, config))

    def __call__(self, buffers: Sequence[Tensor], factors: Sequence[Tensor], bias: Tensor | None, _: Tensor) -> None:
        x, y, (outer, inner) = buffers[0], buffers[-1], factors
        config, (rows, columns), tile = self._config, self._layout.grid, self._layout.tiles[0]
        tokens, components = x.numel() // (columns * tile.width), rows * columns * tile.stored_rank
        first, rest = config.parts
        self.launcher(
            (rows * -(-tile.height // config.block_n), -(-tokens // HOPPER_BLOCK_M)),
            x.get_device(),
            descriptor(x, tokens, columns * tile.width, HOPPER_BLOCK_M),
            descriptor(inner, components, tile.width, first),
            descriptor(inner, components, tile.width, rest) if rest else None,
            descriptor(outer, components, tile.height, config.piece, config.block_n),
            *(bias, y, tokens, rows, columns, tile.height, tile.width, tile.stored_rank),
        )
