"""The kernels before and after the experts: one sorts the pairs by expert, and one sums each token's results."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blrinfer.kernels.launch import Launcher
from blrinfer.kernels.trellis.layer import Routes

_SORTED, _SUMMED = 4096, 1024  # the most pairs in one step of a program, and its outputs


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    choices: tl.tensor,
    blocks: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    pairs: tl.int32,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Give one expert's pairs their rows, and cut those into blocks of TOKENS.

    `blocks` starts with a zero, which becomes their count. It then has each one's expert, first row and last row plus
    one, with the experts in any order. `order` gets the token of each row, and `places` the row of each pair. Every
    program counts all pairs, so none waits for another, and each lane counts its own, so the loops need no barrier.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, STEP)
    earlier, counts = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32)
    for start in tl.range(0, pairs, STEP, loop_unroll_factor=4):
        choice = tl.load(choices + start + lanes, mask=start + lanes < pairs, other=-1)
        earlier += ((choice >= 0) & (choice < expert)).to(tl.int32)
        counts += (choice == expert).to(tl.int32)
    row, count = tl.sum(earlier), tl.sum(counts)
    block = blocks + 1 + 3 * tl.atomic_add(blocks, tl.cdiv(count, TOKENS), sem="relaxed")
    for first in range(row, row + count, TOKENS):
        tl.store(block, expert)
        tl.store(block + 1, first)
        tl.store(block + 2, tl.minimum(first + TOKENS, row + count))
        block += 3
    rows = row + tl.cumsum(counts, 0) - counts
    for start in range(0, tl.where(count > 0, pairs, 0), STEP):
        pair = start + lanes
        own = tl.load(choices + pair, mask=pair < pairs, other=-1) == expert
        tl.store(order + rows, pair // TOP_K, mask=own)
        tl.store(places + pair, rows, mask=own)
        rows += own.to(tl.int32)


@triton.jit(do_not_specialize=["experts", "width"])
def sum_pairs(
    results: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    places: tl.tensor,
    target: tl.tensor,
    experts: tl.int32,
    width: tl.int32,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    GRANULE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write some columns of a token's weighted sum. Without `places`, each pair's row has the pair's number."""
    # Rounding to the granule changes no value, and shows the compiler that it may move whole vectors.
    token, width = tl.program_id(0), width // GRANULE * GRANULE
    column, slot = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, SLOTS)[:, None]
    pair = token * TOP_K + slot
    choice = tl.load(choices + pair, mask=slot < TOP_K, other=-1)
    known = (choice >= 0) & (choice < experts)
    row = pair if places is None else tl.load(places + pair, mask=known, other=0)
    weight = tl.load(weights + pair, mask=known, other=0.0).to(tl.float32)
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    found = tl.load(results + row.to(tl.int64) * width + column, mask=known & (column < width), other=0.0)
    tl.store(target + token.to(tl.int64) * width + column, tl.sum(found * weight, 0), mask=column < width)


class Router:
    """Both kernels, for blocks of `tokens`. With blocks of one token the pairs are not sorted."""

    def __init__(self, experts: int, top_k: int, tokens: int, hopper: bool, variant: Any) -> None:
        self._experts, self._top_k, self._tokens, self._hopper = experts, top_k, tokens, hopper
        self._variant, step = (variant, tokens > 1), _SORTED if tokens > 16 else _SORTED // 8
        constants = {"TOP_K": top_k, "TOKENS": tokens, "STEP": step}
        self._sort = Launcher(sort_pairs, constants, {"num_warps": step // 128}, variant)
        self._sum: Launcher | None = None

    def sort(self, choices: Tensor) -> tuple[Routes, Tensor | None]:
        """Return the blocks of these choices [tokens, top_k], and the row of each pair."""
        pairs = choices.numel()
        if self._tokens == 1:
            return Routes(choices, pairs, 1, None, self._top_k), None
        most = min(pairs, self._experts + pairs // self._tokens)
        blocks = choices.new_zeros(1 + 3 * most, dtype=torch.int32)
        order, places = (choices.new_empty(pairs, dtype=torch.int32) for _ in range(2))
        self._sort(self._experts, choices.get_device(), choices, blocks, order, places, pairs)
        return Routes(blocks, most, self._tokens, order, self._top_k), places

    def experts_of_rows(self, choices: Tensor, places: Tensor | None) -> Tensor:
        """Return each row's expert. A row that has none gets some expert's number."""
        flat = choices.flatten()
        if places is not None:
            flat = torch.where(flat < 0, self._experts, flat).sort().values
        return flat.clamp(0, self._experts - 1)

    def combine(self, results: Tensor, choices: Tensor, weights: Tensor, places: Tensor | None, y: Tensor) -> None:
        tokens, width = y.shape
        if self._sum is None:
            constants = {"TOP_K": self._top_k, "SLOTS": triton.next_power_of_2(self._top_k), "COLUMNS": _SUMMED}
            constants |= {"GRANULE": min(8, width & -width), "OVERLAP": self._hopper}
            self._sum = Launcher(sum_pairs, constants, {"num_warps": 4, "launch_pdl": self._hopper}, self._variant)
        grid = tokens, -(-width // _SUMMED)
        self._sum(grid, y.get_device(), results, choices, weights, places, y, self._experts, width)
