"""The search as a Triton kernel: one program for each sequence, with the costs of all states in its registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_BITS = tl.constexpr(6)


@triton.jit
def _best_path(
    pointers: tl.tuple,
    first: tl.tensor,
    steps: tl.tensor,
    overlap: tl.tensor,
    BITS: tl.constexpr,
    STATES: tl.constexpr,
    LENGTH: tl.constexpr,
    traced: tl.tensor,
) -> tl.tensor:
    """Search `steps` positions from `first` on, store the first `traced` states, and return the overlap after them.

    The path starts and ends in `overlap`, or anywhere if that is negative.
    """
    values, table, choices, states = pointers
    WAYS: tl.constexpr = 1 << BITS
    KEPT: tl.constexpr = STATES >> BITS
    kept = tl.arange(0, KEPT)
    levels = tl.load(table + kept[:, None] * WAYS + tl.arange(0, WAYS)[None, :])
    best = tl.where((overlap < 0) | (kept == overlap), 0.0, 1e30)
    value = tl.load(values + (first + steps - 1) % LENGTH)
    for done in range(steps):
        step = steps - 1 - done
        error = levels - value
        value = tl.load(values + (first + step + LENGTH - 1) % LENGTH)  # for the next step, which need not wait for it
        best, way = tl.min((best[:, None] + error * error).reshape(WAYS, KEPT), 0, return_indices=True)
        tl.store(choices + step * KEPT + kept, way.to(tl.int8))
    tl.debug_barrier()
    overlap = tl.where(overlap < 0, tl.argmin(best, 0).to(tl.int32), overlap)
    for position in range(traced):
        state = tl.load(choices + position * KEPT + overlap, volatile=True).to(tl.int32) * KEPT + overlap
        tl.store(states + position, state)
        overlap = state >> BITS
    tl.debug_barrier()
    return overlap


@triton.jit
def viterbi(
    values: tl.tensor,
    bits: tl.tensor,
    table: tl.tensor,
    choices: tl.tensor,
    states: tl.tensor,
    STATES: tl.constexpr,
    LENGTH: tl.constexpr,
    SEAM: tl.constexpr,
) -> None:
    start, rate = tl.program_id(0).to(tl.int64) * LENGTH, tl.load(bits + tl.program_id(0))
    pointers = (values + start, table, choices + start * (STATES // 2), states + start)
    for BITS in tl.static_range(1, _MOST_BITS + 1):
        if rate == BITS:
            overlap = tl.full([], -1, tl.int32)
            for whole in range(2):  # across the seam, and then from it all the way round
                first, steps = tl.where(whole == 1, 0, LENGTH - SEAM), tl.where(whole == 1, LENGTH, 2 * SEAM)
                traced = tl.where(whole == 1, LENGTH, SEAM)
                overlap = _best_path(pointers, first, steps, overlap, BITS, STATES, LENGTH, traced)


def search_on_gpu(values: Tensor, bits: Tensor, table: Tensor, seam: int) -> Tensor:
    (count, length), states = values.shape, torch.zeros_like(values, dtype=torch.int32)
    choices = values.new_empty(values.numel() * len(table) // 2, dtype=torch.int8)
    with torch.cuda.device_of(values):
        viterbi[count,](
            values.contiguous(), bits.clone(), table, choices, states, len(table), length, seam, num_warps=8
        )
    return states.long()
