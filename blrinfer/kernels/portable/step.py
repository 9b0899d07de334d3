"""A stage for a decode step, without tensor cores, in Triton's Gluon dialect.

A thread reads 16 bytes of each of a few columns. That gives work to all of a card's warps, which a narrow stage needs,
and so do codes: each takes one instruction to cut it out as a float, one to centre it and one to multiply.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.plan import Product
from blrinfer.kernels.portable.kernel import stage_arguments
from blrinfer.kernels.prefetch import prefetch_run
from blrinfer.kernels.quantized.codes import prefetch_codes
from blrinfer.kernels.tuning import Request, StepConfig

_FIELDS = gl.constexpr(len(Product._fields))


@gluon.jit
def _levels(
    words: gl.tensor, place: gl.tensor, dtype: gl.constexpr, BITS: gl.constexpr, FLOATING: gl.constexpr
) -> gl.tensor:
    """Return the level at each place of each word, in float32."""
    if dtype == gl.bfloat16:
        found = (words >> 16 * place << 16).to(gl.float32, bitcast=True)
    elif dtype == gl.float16:
        found = (words >> 16 * place).to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
    elif FLOATING:
        found = (words << 24 - 8 * place >> 4 & -0x78100000).to(gl.float32, bitcast=True) * 2.0**120
    else:
        # A float with the right exponent has a level's bits, where they lie, as its ones.
        shift, exponent = place * BITS % 16, 150 - place * BITS % 16 << 23
        zero = exponent | 1 << BITS - 1 << shift
        operands = [words >> place * BITS - shift, (1 << BITS) - 1 << shift, exponent if BITS == 4 else zero]
        # (a & b) ^ c, which with two constants the compiler would make two instructions.
        found = gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0x6a;", "=r,r,r,r", operands, gl.float32, True, 1)
        found -= zero.to(gl.float32, bitcast=True)
    return found


@gluon.jit
def _own_product(products: gl.tensor, count: gl.tensor, BLOCK_N: gl.constexpr, SLOTS: gl.constexpr) -> gl.tuple:
    """Return the product that owns this program's columns, and the first of them."""
    slots = gl.arange(0, SLOTS, gl.BlockedLayout([SLOTS // 32], [32], [gl.num_warps()], [0]))
    blocks = gl.cdiv(gl.load(products + slots * _FIELDS, mask=slots < count, other=0).to(gl.int32), BLOCK_N)
    before = gl.associative_scan(blocks, 0, _add) <= gl.program_id(0)
    product = products + gl.sum(before.to(gl.int32), 0) * _FIELDS
    return product, (gl.program_id(0) - gl.sum(gl.where(before, blocks, 0), 0)) * BLOCK_N


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit(do_not_specialize=["source_width", "target_width", "fused_at", "count", "scatter_at"])
def decode_stage(
    source: gl.tensor,
    codes: gl.tensor,
    scales: gl.tensor,
    bias: gl.tensor,
    target: gl.tensor,
    table: gl.tensor,
    source_width: gl.int32,
    target_width: gl.int32,
    fused_at: gl.int32,
    count: gl.int32,
    scatter_at: gl.int32,
    BITS: gl.constexpr,
    FLOATING: gl.constexpr,
    GROUP: gl.constexpr,
    CARRY: gl.constexpr,
    SCATTER: gl.constexpr,
    SLOTS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    THREADS: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Every size is a multiple of 64. THREADS share a column's depth. Without scales, the codes are 16-bit floats."""
    PER: gl.constexpr = 32 // BITS  # levels in a word
    LANES: gl.constexpr = min(THREADS, 32)
    warps: gl.constexpr = [gl.num_warps() * LANES // THREADS, THREADS // LANES, 1, 1]
    # Columns, threads, words and levels.
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4, PER], [32 // LANES, LANES, 1, 1], warps, [3, 2, 1, 0])
    of_words: gl.constexpr = gl.SliceLayout(3, layout)
    of_threads: gl.constexpr = gl.SliceLayout(2, of_words)

    product, first = _own_product(table + fused_at, count, BLOCK_N, SLOTS)
    width, depth = gl.load(product).to(gl.int32), gl.load(product + 1).to(gl.int32)
    start, offset = gl.load(product + 2), gl.load(product + 4) + first.to(gl.int64) * depth
    own = gl.arange(0, BLOCK_N, gl.SliceLayout(1, of_threads))
    columns = first + own
    places = gl.load(product + 3) + columns
    if SCATTER:
        places = gl.load(table + scatter_at + places, mask=columns < width, other=0)
    if CARRY:
        carry, carry_from = gl.load(product + 5), gl.load(product + 6)
    if OVERLAP:
        # This kernel may start while the one before it still runs. Its weights do not depend on that one.
        values = gl.minimum(width - first, BLOCK_N) * depth
        if scales is None:
            prefetch_run(codes + offset, 2 * values)
        else:
            prefetch_codes(codes, scales, offset, values, BITS, GROUP)
        gl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1
        )

    # From here on, a unit is a thread's 16 bytes of codes.
    UNIT: gl.constexpr = 4 * PER
    units, source = depth // UNIT, source + gl.program_id(1).to(gl.int64) * (source_width // 64 * 64)
    thread = gl.arange(0, THREADS, gl.SliceLayout(0, of_threads))[None, :]
    word = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, of_words)))[None, :][:, None, :]
    place = gl.arange(0, PER, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, layout))))
    place = place[None, :][:, None, :][:, :, None, :]
    runs = offset // UNIT + gl.minimum(own, width - first - 1)[:, None] * units
    total = gl.zeros([BLOCK_N, THREADS], gl.float32, of_threads)
    for done in range(0, units, THREADS):
        unit = gl.minimum(done + thread, units - 1)
        words = gl.load(codes.to(gl.pointer_type(gl.int32)) + (runs + unit)[:, :, None] * 4 + word)
        if scales is not None:
            scale = gl.load(scales + (0 if GROUP is None else (runs + unit).to(gl.uint64) // (GROUP // UNIT)))
        inputs = gl.load(source + start // 64 * 64 + (unit[:, :, None] * 4 + word)[:, :, :, None] * PER + place)
        levels = _levels(words[:, :, :, None], place, codes.dtype.element_ty, BITS, FLOATING)
        sums = gl.sum(gl.sum(levels * inputs.to(gl.float32), 3), 2)
        total += sums * gl.where(done + thread < units, 1.0 if scales is None else scale.to(gl.float32), 0.0)

    result = gl.sum(total, 1)
    if CARRY:
        result += gl.load(source + carry_from + columns, mask=columns < carry, other=0.0).to(gl.float32)
    if bias is not None:
        result += gl.load(bias + places, mask=columns < width, other=0.0).to(gl.float32)
    out = target + gl.program_id(1).to(gl.int64) * target_width + places
    gl.store(out, result.to(target.dtype.element_ty), mask=columns < width)


class StepStage:
    """One stage, bound to one configuration of the kernel."""

    def __init__(self, request: Request, config: StepConfig) -> None:
        constants, self._sizes, self._blocks = stage_arguments(request, config.block_n)
        options, self._codes = {"num_warps": config.warps, "launch_pdl": request.hopper}, request.codec.quantized
        self.launcher = Launcher(decode_stage, constants | {"THREADS": config.threads}, options, request.variant)

    def __call__(self, source: Tensor, factor: Any, bias: Tensor | None, target: Tensor, table: Tensor) -> None:
        grid, stored = (self._blocks, target.numel() // self._sizes[1]), factor if self._codes else (factor, None)
        self.launcher(grid, source.get_device(), source, *stored, bias, target, table, *self._sizes)
