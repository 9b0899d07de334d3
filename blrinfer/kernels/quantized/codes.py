"""Reading codes in a Triton kernel. Offsets count values.

A code has BITS bits, and is E4M3 if FLOATING or else an integer. GROUP values share a scale, or all do if it is None.
"""

from typing import Any

import triton
import triton.language as tl

from blrinfer.formats.codecs import Codec, Fp8, ScalarCodec
from blrinfer.kernels.prefetch import prefetch_run


def code_constants(codec: Codec) -> dict[str, Any]:
    if isinstance(codec, ScalarCodec):
        return {"BITS": codec.bits, "FLOATING": isinstance(codec, Fp8), "GROUP": codec.group}
    return {"BITS": 16, "FLOATING": True, "GROUP": None}


@triton.jit
def levels(
    codes: tl.tensor, dtype: tl.constexpr, BITS: tl.constexpr, FLOATING: tl.constexpr, HIGH: tl.constexpr
) -> tl.tensor:
    """Return the level in each byte. Of two in a byte, that is the first or the HIGH one."""
    if BITS == 4:
        found = ((codes >> 4 if HIGH else codes & 15).to(tl.int8) - 8).to(dtype)
    elif not FLOATING:
        found = codes.to(tl.int8, bitcast=True).to(dtype)
    else:
        # Cards before Ada have no fp8. Moved into a float16, its bits give a 256th of the value.
        bits = codes.to(tl.uint16)
        found = (((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True) * 256).to(dtype)
    return found


@triton.jit
def prefetch_codes(
    codes: tl.tensor, scales: tl.tensor, offset: tl.tensor, count: tl.tensor, BITS: tl.constexpr, GROUP: tl.constexpr
) -> None:
    PER: tl.constexpr = 8 // BITS
    prefetch_run(codes + offset // PER, count // PER)
    if GROUP is not None:
        prefetch_run(scales + offset // GROUP, count // GROUP * 2)


@triton.jit
def _dot(
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    for high in tl.static_range(8 // BITS):
        left, right = inputs, levels(codes, dtype, BITS, FLOATING, high)
        if BITS == 4:
            left = (inputs >> 16 * high).to(tl.int16).to(dtype, bitcast=True)
        total = tl.dot(left, right if scales is None else right * scales, total)
    return total


@triton.jit
def multiply_codes(
    left: tl.tensor,
    right: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    masks: tl.tuple,
    depth: tl.tensor,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    GRANULE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tensor:
    """Multiply the rows that `left` points to by the runs of codes at the offsets `right`, in float32.

    Each of SPLIT warps takes part of a step. In 4 bits, k counts pairs: of levels in a byte, and of inputs in a word.
    """
    PER: tl.constexpr = 8 // BITS
    STEP: tl.constexpr = BLOCK_K // PER
    PART: tl.constexpr = STEP // SPLIT
    dtype: tl.constexpr = left.dtype.element_ty
    if PER == 2:
        left = left.to(tl.pointer_type(tl.int32))
    if SPLIT == 1:
        k, firsts = tl.arange(0, STEP), tl.zeros((1, 1), tl.int32)
        left_k, right_k = k[None, :], k[:, None]
        left, left_mask, right, right_mask = left[:, None], masks[0][:, None], right[None, :], masks[1][None, :]
        total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    else:
        k, firsts = tl.arange(0, SPLIT)[:, None] * PART + tl.arange(0, PART), tl.arange(0, SPLIT)[:, None, None] * PART
        left_k, right_k = k[:, None, :], k[:, :, None]
        left, left_mask = left[None, :, None], masks[0][None, :, None]
        right, right_mask = right[None, None, :], masks[1][None, None, :]
        total = tl.zeros((SPLIT, left.shape[1], right.shape[2]), tl.float32)
    # A warp's part of a column has one scale if it cannot cross a granule, and that can wait for the product.
    LATE: tl.constexpr = GRANULE % (PART * PER) == 0
    scale_k = firsts if LATE else right_k
    left, stored, depth = left + left_k, codes + right // PER + right_k, depth // PER
    for done in range(0, depth, STEP):
        a = tl.load(left + done, mask=left_mask & (left_k < depth - done), other=0)
        b = tl.load(stored + done, mask=right_mask & (right_k < depth - done), other=0)
        if GROUP is None:
            total = _dot(a, b, None, total, BITS, FLOATING, dtype)
        else:
            groups = (right + (scale_k + done) * PER).to(tl.uint64) // GROUP
            scale = tl.load(scales + groups, mask=right_mask & (scale_k < depth - done), other=0.0)
            if LATE:
                total += _dot(a, b, None, tl.zeros_like(total), BITS, FLOATING, dtype) * scale
            else:
                total = _dot(a, b, scale, total, BITS, FLOATING, dtype)
    if SPLIT > 1:
        result = tl.sum(total, 0)
    else:
        result = total
    if GROUP is None:
        result *= tl.load(scales, mask=depth > 0, other=0.0).to(tl.float32)
    return result
