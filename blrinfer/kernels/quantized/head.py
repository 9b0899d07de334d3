"""The product with a quantized head, which reads only its codes and unpacks them in registers.

A row holds int8 levels, or else its codes' low four bits and then the rest, as `models/embeddings.py` packs them.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from blrinfer.kernels.launch import Launcher, Variant, vector_ready


@triton.jit
def _floats(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _level_pairs(
    low: tl.tensor, high: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Return the level at this place in each half of each word, side by side.

    Both halves become floats at once: their bits go into the mantissa of BASE, whose last place is worth one.
    """
    BASE: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
    BASES: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
    if BITS == 8:
        own = low >> 8 * PLACE
        levels = _floats(own & 0x7F007F | BASES, dtype) - _floats(own & 0x800080 | BASES, dtype)
    else:
        odd = low >> 4 * PLACE << 1 & 0x1E001E | BASES + 0x10001
        if BITS > 4:
            odd |= high >> (BITS - 4) * PLACE << 5 & (2**BITS - 16) * 0x20002
        levels = _floats(odd, dtype) - (BASE + 2**BITS)
    return levels


@triton.jit(do_not_specialize=["tokens", "rows"])
def multiply_head(
    source: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    target: tl.tensor,
    tokens: tl.int32,
    rows: tl.int32,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write ROWS logits of TOKENS tokens, from STEP words of each row at a time. `multiply` has the source's order."""
    dtype: tl.constexpr = source.dtype.element_ty
    PLACES: tl.constexpr = 2 if BITS == 8 else 4
    WORDS: tl.constexpr = WIDTH // (2 * PLACES)
    blocks = tl.cdiv(tokens, TOKENS)  # which read the same codes, and so run side by side
    token = (tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[None, :]
    row = (tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    source, codes = source + token * WIDTH, codes + tl.minimum(row, rows - 1) * (WIDTH * BITS // 8)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for done in range(0, WORDS, STEP):
        word, k = done + tl.arange(0, STEP)[None, :], 2 * done + tl.arange(0, 2 * STEP)[:, None]
        low = tl.load(codes.to(tl.pointer_type(tl.uint32)) + word, mask=word < WORDS, other=0)
        high = low
        if BITS == 5 or BITS == 6:
            rest = (codes + WIDTH // 2).to(tl.pointer_type(tl.uint8 if BITS == 5 else tl.uint16))
            high = tl.load(rest + word, mask=word < WORDS, other=0).to(tl.uint32)
            high |= high << 16 - 4 * (BITS - 4)  # the last four codes' bits move to the upper half
        for place in tl.static_range(PLACES):
            inputs = tl.load(source + place * 2 * WORDS + k, mask=(k < 2 * WORDS) & (token < tokens), other=0.0)
            total = tl.dot(_level_pairs(low, high, place, BITS, dtype), inputs, total)
    total *= tl.load(scales + row, mask=row < rows, other=0.0).to(tl.float32)
    tl.store(target + token * rows + row, total.to(dtype), mask=(row < rows) & (token < tokens))


def _tile(tokens: int) -> tuple[int, int, int]:
    """Return a program's tokens, rows, and words a step."""
    return (16, 64, 32) if tokens <= 16 else (32 if tokens <= 32 else 64, 128, 16)


@cache
def _launcher(bits: int, width: int, tile: tuple[int, int, int], variant: Variant) -> Launcher:
    constants = dict(zip(("BITS", "WIDTH", "TOKENS", "ROWS", "STEP"), (bits, width, *tile), strict=True))
    return Launcher(multiply_head, constants, {"num_warps": 4, "num_stages": 3}, variant)


def multiply(x: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return x [..., width] times the rows' levels and scales, as [..., rows]. A row must be whole 32-bit words."""
    rows, width, target = len(codes), x.shape[-1], x.new_empty(*x.shape[:-1], len(codes))
    tile = _tile(tokens := x.numel() // width)
    # The channels go in the order in which their levels are unpacked: by place, then by word, then by half.
    source = vector_ready(x.reshape(tokens, -1, 2, 2 if bits == 8 else 4).permute(0, 3, 1, 2))
    programs = triton.cdiv(tokens, tile[0]) * triton.cdiv(rows, tile[1])
    arguments = source, vector_ready(codes), vector_ready(scales), target, tokens, rows
    _launcher(bits, width, tile, Variant(x.device, x.dtype, False))(programs, x.get_device(), *arguments)
    return target
