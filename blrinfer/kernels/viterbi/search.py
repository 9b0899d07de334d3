"""The Viterbi algorithm on a tail-biting bitshift trellis, in NumPy and on a GPU.

A state is a window of the code, whose low bits are the oldest. A step drops `bits` of them, and the rest, the
*overlap*, are the low bits of the next state. Costs run from a sequence's end to its start, and the path back again.
The last state must overlap the first, so a short pass across that seam chooses the overlap there, as in QTIP.
"""

import numpy as np
import torch
from torch import Tensor

from blrinfer.kernels.backends import obstacle_to

SEAM = 24  # steps on each side of the seam. Paths have merged well within that


def _best_path(values: np.ndarray, table: np.ndarray, bits: int, overlap: np.ndarray | None) -> np.ndarray:
    """Return the states [steps, count] for values of that shape. With an `overlap`, the path starts and ends in it."""
    (steps, count), ways, kept = values.shape, 1 << bits, len(table) >> bits
    # The squared error, less the value's own square, for each step, state and sequence.
    costs = np.stack([table * table, -2 * table], 1) @ np.stack([np.ones_like(values), values], 1)
    best, sequences = np.zeros((kept, 1, count), np.float32), np.arange(count)
    if overlap is not None:
        best[:] = np.inf
        best[overlap, 0, sequences] = 0
    by_overlap, by_way, flat = costs.reshape(steps, kept, ways, count), costs.reshape(steps, ways, -1), best.reshape(-1)
    for step in range(steps - 1, -1, -1):
        by_overlap[step] += best
        np.minimum.reduce(by_way[step], 0, out=flat)
    overlap, states = best[:, 0].argmin(0) if overlap is None else overlap, np.empty((steps, count), np.int64)
    for step in range(steps):
        states[step] = state = by_way[step].take(overlap * count + sequences, 1).argmin(0) * kept + overlap
        overlap = state >> bits
    return states


def searches_on(device: torch.device) -> bool:
    """Return whether the search runs on the device as a kernel, and not on the host."""
    return not obstacle_to("triton", device, torch.bfloat16)


def search(values: Tensor, bits: Tensor, table: Tensor) -> Tensor:
    """Return the states [count, length] whose entries in `table` are nearest to values of that shape, all float32.

    `bits` [count] are each sequence's bits a step. A sequence with 0 is skipped, and gets state 0.
    """
    if searches_on(values.device):
        from blrinfer.kernels.viterbi.kernel import search_on_gpu

        return search_on_gpu(values, bits, table, SEAM)
    rates, levels, states = bits.cpu().numpy(), table.cpu().numpy(), np.zeros(values.shape, np.int64)
    for rate in set(rates.tolist()) - {0}:
        own = values.cpu().numpy()[rates == rate].T
        across = _best_path(np.concatenate([own[-SEAM:], own[:SEAM]]), levels, rate, None)
        states[rates == rate] = _best_path(own, levels, rate, across[SEAM - 1] >> rate).T
    return torch.from_numpy(states).to(values.device)
