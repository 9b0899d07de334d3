"""Unpacking a whole trellis-coded factor in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from blrinfer.formats import trellis
from blrinfer.formats.codecs import Tensors
from blrinfer.kernels.launch import Launcher, Variant
from blrinfer.kernels.plan import UNPACK_COLUMNS, Unpacking


@triton.jit(do_not_specialize=["at", "panels", "state_mask"])
def unpack_trellis(
    codes: tl.tensor,
    scales: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    at: tl.int32,
    panels: tl.int32,
    state_mask: tl.int32,
    MULTIPLIER: tl.constexpr,
    INCREMENT: tl.constexpr,
    GRANULE: tl.constexpr,
    FIELDS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write 16 rows and `COLUMNS` columns of one panel, which a binary search of the table finds."""
    program = tl.program_id(0)
    low, high = panels * 0, panels
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + at + middle * FIELDS) <= program
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    entry = table + at + low * FIELDS  # its first program, then the fields of `Panel`
    program -= tl.load(entry).to(tl.int32)
    # Rounding to the granule changes no value, and shows the compiler that it may store whole vectors.
    start = tl.load(entry + 3) // GRANULE * GRANULE
    stride = tl.load(entry + 4) // GRANULE * GRANULE
    rows, columns = tl.load(entry + 5).to(tl.int32), tl.load(entry + 6).to(tl.int32) // GRANULE * GRANULE
    used_rows, used_columns = tl.load(entry + 7).to(tl.int32), tl.load(entry + 8).to(tl.int32)
    bits = tl.load(entry + 9).to(tl.int32)

    # A thread takes eight symbols at a time. They start at a byte, and their states lie within three 32-bit words.
    eight, across = tl.arange(0, 2 * COLUMNS)[:, None], tl.cdiv(columns, COLUMNS)
    row = program // across * 16 + eight // (COLUMNS // 8)
    left = program % across * COLUMNS + eight % (COLUMNS // 8) * 8
    inside, length = (row < rows) & (left < columns), 8 * bits
    block = (row // 16).to(tl.int64) * tl.cdiv(columns, 16) + left // 16
    words = codes.to(tl.pointer_type(tl.uint32)) + tl.load(entry + 1) // 4 + block * length
    position = (row % 16 * 16 + left % 16) * bits
    word, shift = position // 32, (position % 32).to(tl.uint64)
    first = tl.load(words + word, mask=inside, other=0).to(tl.uint64)
    second = tl.load(words + tl.where(word + 1 < length, word + 1, 0), mask=inside, other=0).to(tl.uint64)
    third = tl.load(words + tl.where(word + 2 < length, word + 2, word + 2 - length), mask=inside, other=0)
    window = (first >> shift) | ((second | (third.to(tl.uint64) << 32)) << (32 - shift))

    symbol = tl.arange(0, 8)[None, :]
    states = (window >> (symbol * bits).to(tl.uint64)).to(tl.int32) & state_mask
    hashes = states * MULTIPLIER + INCREMENT
    levels = (((hashes & 0xFF00FF) + (hashes >> 8 & 0xFF00FF)) * 0x10001 - (509 << 16)) >> 18
    scale = tl.load(scales + tl.load(entry + 2) + row, mask=row < used_rows, other=0.0).to(tl.float32)
    column = left + symbol
    values = tl.where(column < used_columns, levels.to(tl.float32) * scale, 0.0).to(target.dtype.element_ty)
    tl.store(target + start + row * stride + column, values, mask=(row < rows) & (column < columns))


class TrellisUnpacker:
    """The pass that decodes one factor of `count` values. It reads the factor's panels from the layer's table."""

    def __init__(self, state_bits: int, unpacking: Unpacking, count: int, variant: Variant) -> None:
        constants = {
            "MULTIPLIER": trellis.as_int32(trellis.MULTIPLIER),
            "INCREMENT": trellis.as_int32(trellis.INCREMENT),
            "GRANULE": unpacking.granule,
            "FIELDS": 1 + len(trellis.Panel._fields),
            "COLUMNS": UNPACK_COLUMNS,
        }
        self._launcher, self._count = Launcher(unpack_trellis, constants, {}, variant), count
        self._programs, self._arguments = unpacking.programs, (unpacking.at, unpacking.panels, 2**state_bits - 1)

    def __call__(self, stored: Tensors, table: Tensor) -> Tensor:
        target = stored[1].new_empty(self._count)
        self._launcher(self._programs, target.get_device(), *stored, target, table, *self._arguments)
        return target
