"""The Triton kernels of a BLAST layer: the mixing between two batched GEMMs, and two kernels for decoding."""

from typing import Any, cast

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.prefetch import prefetch
from blrinfer.kernels.tuning import Request

_MIX_TOKENS = 256
_DECODE_VALUES = 4096  # weights that a program has in flight
_DECODE_ROWS = 4  # outputs of one program


@triton.jit
def _mixing_of(mixing: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """Return the grid's weights for this program's component, padded with zeros."""
    row, column = tl.arange(0, SLOTS)[:, None], tl.arange(0, SLOTS)[None, :]
    own = mixing + tl.program_id(0).to(tl.int64) * (ROWS * COLUMNS)
    return tl.load(own + row * COLUMNS + column, mask=(row < ROWS) & (column < COLUMNS), other=0.0)


@triton.jit(do_not_specialize=["rank", "eighths"])
def blast_mix(
    middle: tl.tensor,
    mixing: tl.tensor,
    rank: tl.int32,
    eighths: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Mix middle [blocks, rank, 8 * eighths tokens] in place, so that only one intermediate has to stay in L2."""
    block = tl.arange(0, SLOTS)[:, None]
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    places = middle + (block * rank + tl.program_id(0)).to(tl.int64) * (8 * eighths) + token
    inside = token < 8 * eighths
    values = tl.load(places, mask=inside & (block < COLUMNS), other=0.0)
    mixed = tl.dot(_mixing_of(mixing, ROWS, COLUMNS, SLOTS), values)
    tl.store(places, mixed.to(values.dtype), mask=inside & (block < ROWS))


@triton.jit
def _dots(
    weights: tl.tensor,
    vectors: tl.tensor,
    wanted: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """Return the dot product of each run of weights with its vector, in float32."""
    k = tl.arange(0, BLOCK)[None, :]
    if OVERLAP:
        # This kernel may start while the one before it still runs, and can fetch its weights into L2 meanwhile.
        lines = tl.minimum(tl.arange(0, triton.next_power_of_2((DEPTH + 31) // 32)) * 32, DEPTH - 1)
        prefetch(weights[:, None] + lines[None, :])
        gdc_wait()
        gdc_launch_dependents()
    weights, vectors, wanted = weights[:, None] + k, vectors[:, None] + k, wanted[:, None]
    total = tl.zeros(weights.shape, tl.float32)
    for done in tl.static_range(0, DEPTH, BLOCK):
        mask = wanted & (k < DEPTH - done)
        total += tl.load(weights + done, mask, 0.0).to(tl.float32) * tl.load(vectors + done, mask, 0.0)
    return tl.sum(total, 1)


@triton.jit
def blast_inner(
    x: tl.tensor,
    inner: tl.tensor,
    mixing: tl.tensor,
    middle: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Take one component of one token through all inner factors and the mixing, into middle [tokens, rows, rank]."""
    component, token, block = tl.program_id(0), tl.program_id(1), tl.arange(0, SLOTS)
    runs = inner + (tl.minimum(block, COLUMNS - 1) * RANK + component).to(tl.int64) * WIDTH
    parts = _dots(runs, x + (token * COLUMNS + block) * WIDTH, block < COLUMNS, WIDTH, BLOCK, OVERLAP)
    weights = _mixing_of(mixing, ROWS, COLUMNS, SLOTS).to(tl.float32)
    mixed = tl.sum(weights * parts[None, :], 1).to(middle.dtype.element_ty)
    tl.store(middle + (token * ROWS + block) * RANK + component, mixed, mask=block < ROWS)


@triton.jit
def blast_outer(
    middle: tl.tensor,
    outer: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    RANK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    output, token = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1)
    wanted, vectors = output < ROWS * HEIGHT, middle + (token * ROWS + output // HEIGHT) * RANK
    total = _dots(outer + tl.where(wanted, output, 0).to(tl.int64) * RANK, vectors, wanted, RANK, BLOCK, OVERLAP)
    if bias is not None:
        total += tl.load(bias + output, mask=wanted, other=0.0)
    tl.store(y + token * ROWS * HEIGHT + output, total.to(y.dtype.element_ty), mask=wanted)


class BlastKernels:
    """The kernels, bound to one layout."""

    def __init__(self, request: Request) -> None:
        layout, overlap, variant = cast(BlastLayout, request.plan.layout), request.hopper, request.variant
        self._layout, slots = layout, triton.next_power_of_2(max(layout.grid))
        grid, options = {"ROWS": layout.rows, "COLUMNS": layout.columns}, {"num_warps": 4, "launch_pdl": overlap}

        def decoding(kernel: Any, runs: int, depth: int, **sizes: int) -> Launcher:
            block = min(_DECODE_VALUES // runs, triton.next_power_of_2(depth))
            return Launcher(kernel, sizes | {"RANK": layout.rank, "BLOCK": block, "OVERLAP": overlap}, options, variant)

        self._mix = Launcher(blast_mix, grid | {"SLOTS": max(16, slots), "BLOCK": _MIX_TOKENS}, {}, variant)
        self._inner = decoding(blast_inner, slots, layout.width, **grid, WIDTH=layout.width, SLOTS=slots)
        self._outer = decoding(
            blast_outer, _DECODE_ROWS, layout.rank, ROWS=layout.rows, HEIGHT=layout.height, OUTPUTS=_DECODE_ROWS
        )

    def mix(self, middle: Tensor, mixing: Tensor) -> None:
        _, rank, tokens = middle.shape
        self._mix((rank, -(-tokens // _MIX_TOKENS)), middle.get_device(), middle, mixing, rank, tokens // 8)

    def decode(self, x: Tensor, matrix: Blast, bias: Tensor | None, y: Tensor) -> None:
        layout, device, tokens = self._layout, x.get_device(), len(x)
        middle = x.new_empty(tokens, layout.rows, layout.rank)
        self._inner((layout.rank, tokens), device, x, matrix.inner, matrix.mixing, middle)
        self._outer((-(-layout.shape[0] // _DECODE_ROWS), tokens), device, middle, matrix.outer, bias, y)
