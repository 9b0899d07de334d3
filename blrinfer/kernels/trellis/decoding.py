"""Decoding trellis codes in registers, straight into the left operand of a tensor-core product.

A thread takes two neighbouring rows of one block: 32 symbols, which fill BITS words. Their states reach into one more,
which it gets from the thread that has the next rows.

Tensor cores want other elements in that thread, but the order of a sum is free, and so is that of rows. So the operand
has rows and columns of the weight in another order, which the other operand and the epilogue follow:

- Row `8 h + g` of each 16 is the weight's row `2 g + h`.
- With W values in 32 bits, column `4 W (j // W) + W q + j % W` of each 64 is the weight's column `16 q + j`.

A weight costs under five instructions: up to two to extract its state, one to hash it, one to sum the hash's bytes, and
up to one to pack it. They are written as PTX, because a compiler takes many seconds to fold as much from tensors.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from blrinfer.formats.trellis import INCREMENT, MULTIPLIER
from blrinfer.kernels.hopper.primitives import instruction

_SYMBOLS = 32  # of one thread


@gluon.constexpr_function
def _state(words: list[str], symbol: int, bits: int, state_bits: int) -> str:
    """Return the PTX that puts a symbol's state in `h`. Where it can, one window gives a state at each end."""
    gap = 32 - state_bits
    top = gap % bits == 0 and symbol * bits // gap % 2
    word, shift = divmod(symbol * bits - gap * top, 32)
    window = f"shf.r.wrap.b32 h, {words[word]}, {words[word + 1]}, {shift};" if shift else f"mov.b32 h, {words[word]};"
    return window + (f" shr.u32 h, h, {gap};" if top else f" and.b32 h, h, {2**state_bits - 1};")


@gluon.constexpr_function
def _packing(result: str, dtype: gl.dtype) -> str:
    """Return the PTX that fills a register with levels, from the second byte of each sum."""
    if dtype.is_int():
        return f"prmt.b32 s0, s0, s1, 0x51; prmt.b32 s2, s2, s3, 0x51; prmt.b32 {result}, s0, s2, 0x5410;"
    # A lone low byte reads as a subnormal number, so one multiply-add gives a multiple of the level exactly.
    return f"prmt.b32 h, s0, s1, 0x6521; fma.rn.{'bf16' if dtype.is_bf16() else 'f16'}x2 {result}, h, scale, shift;"


@gluon.constexpr_function
def level_unit(dtype: gl.dtype) -> float:
    """Return the level that a decoded 1 stands for."""
    return 1.0 if dtype.is_int() else 64.0 if dtype.is_bf16() else 512.0


@gluon.constexpr_function
def _decoder(bits: int, state_bits: int, dtype: gl.dtype) -> tuple[str, str]:
    """Return the PTX and its constraints. Each word is given once for every result."""
    packed = 32 // dtype.primitive_bitwidth
    results = _SYMBOLS // packed
    words = [f"${results + results * number}" for number in range(bits)] + ["next"]
    scale, shift = (0x7F007F00, 0xC000C000) if dtype.is_bf16() else (0x78007800, 0xB400B400)
    lines = [
        "{ .reg .b32 h, s<4>, next, scale, shift;",
        f"mov.b32 scale, {scale}; mov.b32 shift, {shift};",
        f"mov.b32 h, %laneid; add.u32 h, h, 4; shfl.sync.idx.b32 next, {words[0]}, h, 31, -1;",
    ]
    for symbol in range(_SYMBOLS):
        lines.append(_state(words, symbol, bits, state_bits))
        lines.append(f"mad.lo.u32 h, h, {MULTIPLIER}, {INCREMENT};")
        # The second byte of 64 * (sum + 3) is the level plus 128. For int8, 128 more make it the level itself.
        lines.append(f"dp4a.u32.u32 s{symbol % packed}, h, 0x40404040, {192 + 0x8000 * dtype.is_int()};")
        if symbol % packed == packed - 1:
            lines.append(_packing(f"${symbol // packed}", dtype))
    return "\n".join([*lines, "}"]), ",".join(["=r"] * results + ["r"] * results * bits)


@gluon.constexpr_function
def _loader(bits: int, ahead: int) -> tuple[str, str]:
    """Return the PTX that loads a thread's words, as wide as their alignment allows, and its constraints."""
    width, own, lines = bits & -bits, f"${bits}", []
    kind = f"L1::{'no_allocate' if width == bits else 'evict_first'}{f'.v{width}' * (width > 1)}.b32"
    for first in range(0, bits, width):
        results = ", ".join(f"${number}" for number in range(first, first + width))
        lines.append(f"ld.global.nc.{kind} {{{results}}}, [{own} + {4 * first}];")
    if ahead:
        lines.append(f"prefetch.global.L2 [{own} + {ahead * 32 * bits}];")
    return "\n".join(lines), "=r," * bits + "l"


@gluon.constexpr_function
def _words(bits: int) -> tuple[gl.dtype, ...]:
    return (gl.int32,) * bits


@gluon.constexpr_function
def register_layout(split: int, warps: int, registers: int) -> gl.BlockedLayout:
    """Return the layout of [warps that share the depth, blocks down, pairs of rows, blocks across, registers]."""
    return gl.BlockedLayout([1, 1, 1, 1, registers], [1, 1, 8, 4, 1], [split, warps // split, 1, 1, 1], [4, 3, 2, 1, 0])


@gluon.jit
def positions(COUNT: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Return the positions along one axis of a layout. The other axes have one element."""
    LAST: gl.constexpr = LAYOUT.rank - 1
    if LAST == 0:
        found = gl.arange(0, COUNT, LAYOUT)
    elif AXIS == LAST:
        found = gl.expand_dims(positions(COUNT, AXIS - 1, gl.SliceLayout(0, LAYOUT)), 0)
    else:
        found = gl.expand_dims(positions(COUNT, AXIS, gl.SliceLayout(LAST, LAYOUT)), LAST)
    return found


@gluon.jit
def places_of(
    first: gl.tensor, top: gl.tensor, TOKENS: gl.constexpr, ROWS: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tuple:
    """Return the tokens and the rows of a block [TOKENS, ROWS]."""
    token, row = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))
    return first + token[:, None], top + row[None, :]


@gluon.jit
def new_cursor(
    panel: gl.tensor,
    blocks: gl.tensor,
    top: gl.tensor,
    used_rows: gl.tensor,
    BITS: gl.constexpr,
    SPLIT: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
) -> gl.tuple:
    """Return where each thread reads, for steps of DEPTH columns. SPLIT warps have the same rows.

    Rows and columns beyond the panel read its last block. Its levels are finite, and meet zeros or are not stored.
    """
    LAYOUT: gl.constexpr = gl.SliceLayout(4, register_layout(SPLIT, gl.num_warps(), 1))
    down = gl.minimum((top >> 4) + positions(ROWS // 16, 1, LAYOUT), used_rows - 1 >> 4)
    own = panel + (down * (8 * blocks) + positions(8, 2, LAYOUT)).to(gl.uint32).to(gl.int64) * (4 * BITS)
    return own, positions(SPLIT, 0, LAYOUT) * 0 + positions(DEPTH // 16, 3, LAYOUT), blocks - 1


@gluon.jit
def load_words(cursor: gl.tuple, column: gl.tensor, BITS: gl.constexpr, AHEAD: gl.constexpr) -> gl.tuple:
    """Load the step that starts at a column, and ask the L2 cache for the codes AHEAD blocks further on."""
    own, across, last = cursor
    offset = gl.minimum(across + (column >> 4), last).to(gl.uint32)
    PTX: gl.constexpr = _loader(BITS, AHEAD)
    offset = offset.to(gl.int64) * (32 * BITS)
    return gl.inline_asm_elementwise(PTX[0], PTX[1], [own + offset], _words(BITS), False, 1)


@gluon.jit
def decode(words: gl.tuple, STATE_BITS: gl.constexpr, DTYPE: gl.constexpr) -> gl.tensor:
    """Return the registers that hold one step's levels."""
    SPLIT: gl.constexpr = words[0].shape[0]
    COUNT: gl.constexpr = DTYPE.primitive_bitwidth
    PTX: gl.constexpr = _decoder(len(words), STATE_BITS, DTYPE)
    LAYOUT: gl.constexpr = register_layout(SPLIT, gl.num_warps(), COUNT)
    zeros, spread = gl.zeros([SPLIT, words[0].shape[1], 8, words[0].shape[3], COUNT], gl.int32, LAYOUT), ()
    for number in gl.static_range(len(words)):
        spread += (gl.convert_layout(words[number], gl.SliceLayout(4, LAYOUT), True)[:, :, :, :, None] + zeros,)  # type: ignore[assignment]
    return gl.inline_asm_elementwise(PTX[0], PTX[1], spread, gl.int32, False, COUNT)


@gluon.jit
def _values(registers: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Return each register's values along new axes, at no cost. A loop that carried them would unpack and pack them."""
    spread = gl.join(registers, registers)
    if DTYPE.is_int():
        spread = gl.join(spread, spread)
        values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [spread], DTYPE.value, True, 4)
    else:
        values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [spread], DTYPE.value, True, 2)
    return values


@gluon.jit
def weight_operand(decoded: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Return the left operand [SPLIT, ROWS, DEPTH] of decoded registers."""
    SPLIT: gl.constexpr = decoded.shape[0]
    DOWN: gl.constexpr = decoded.shape[1]
    CHUNKS: gl.constexpr = decoded.shape[3] // 4
    W: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    levels = _values(decoded, DTYPE).reshape(SPLIT * DOWN, 8, CHUNKS, 4, 2, 16 // W, W)
    return levels.permute(0, 4, 1, 2, 5, 3, 6).reshape(SPLIT, 16 * DOWN, 64 * CHUNKS)


@gluon.jit
def source_operand(loaded: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Return the right operand [SPLIT, 64, TOKENS] of the registers that it was loaded into."""
    SPLIT: gl.constexpr = loaded.shape[0]
    TOKENS: gl.constexpr = loaded.shape[2]
    W: gl.constexpr = 32 // DTYPE.primitive_bitwidth
    values = _values(loaded, DTYPE).reshape(SPLIT, 4, 16 // W, TOKENS, W)
    return values.permute(0, 2, 1, 4, 3).reshape(SPLIT, 64, TOKENS)


@gluon.jit
def in_row_order(sums: gl.tensor) -> gl.tensor:
    """Return [SPLIT, tokens, ROWS] in the weight's order of rows, of [SPLIT, ROWS, tokens] in the operand's."""
    SPLIT: gl.constexpr = sums.shape[0]
    ROWS: gl.constexpr = sums.shape[1]
    TOKENS: gl.constexpr = sums.shape[2]
    return sums.reshape(SPLIT, ROWS // 16, 2, 8, TOKENS).permute(0, 4, 1, 3, 2).reshape(SPLIT, TOKENS, ROWS)


@gluon.jit
def keep_order() -> None:
    """Issue an instruction that does nothing, but that ptxas moves no load past."""
    instruction("pmevent 0; // $0")
