"""Trellis-coded quantization of one matrix, with error feedback along both sides.

The code is QTIP's (Tseng et al., 2024, arXiv:2406.11235), and the feedback is block LDLQ on both sides, as in YAQA.
Feedback adds to the variance of what remains to be coded, and so to the error, until at low rates it diverges. So it
is damped by the code's own distortion, and the scales allow for what is added.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from blrinfer.converters.methods.whitening import cholesky, panel_size, submatrix
from blrinfer.formats.trellis import BLOCK, levels
from blrinfer.kernels.viterbi.search import search

# By bits, for unit Gaussians: the best RMS of the levels, and the squared error over its bound 4**-bits.
_GAINS = (0.0, 0.87, 1.0, 1.08, 1.12, 1.15, 1.2)
_EXCESS = (1.0, 1.10, 1.14, 1.18, 1.22, 1.26, 1.45)
_MOST_GROWTH = 4.0  # of a row's variance. Levels are bounded, so errors then are too, whatever the feedback
_DAMPING = 2.0  # times the distortion. At one bit it takes a third off the loss
_CLIPPED_ROW, _CLIPPED_MATRIX = 3.0, 1.3  # times the loss of rounding, above which each counts as clipped
_WIDENING, _MOST_SEARCHES = 1.4, 5  # of a clipped row's scale, and for one matrix


def distortion(bits: int) -> float:
    """Return the code's squared error on unit Gaussians, with 14 bits of state."""
    return _EXCESS[bits] * 4.0**-bits


class Coded(NamedTuple):
    symbols: Tensor  # uint8, padded to whole blocks
    scales: Tensor  # [rows], in the model's type
    values: Tensor  # float32: each level times its row's scale


def _by_blocks(order: Tensor) -> Tensor:
    return (order[:, None] * BLOCK + torch.arange(BLOCK, device=order.device)).flatten()


class _Side:
    """One side's damped moment, as `unit @ blocks @ unit.T` in an order whose last block is quantized first."""

    def __init__(self, moment: Tensor, variances: Tensor, distortions: Tensor) -> None:
        """`variances` are the channels', and `distortions` their blocks'. The costliest block goes first."""
        count, extra, mean = len(moment), -len(moment) % BLOCK, moment.diagonal().mean().clamp_min(1e-30)
        variances = pad(variances / variances.mean().clamp_min(1e-30), (0, extra)) + 1e-6
        costs = pad(moment.diagonal(), (0, extra)) * variances
        self.blocks = (costs.view(-1, BLOCK).sum(1) * distortions).argsort(stable=True)
        self.order = order = _by_blocks(self.blocks)
        moment, variances = submatrix(pad(moment, (0, extra, 0, extra)), order).div_(mean), variances[order]
        moment.diagonal().mul_(1 + 1e-5).add_(1e-6)
        # A channel whose errors cost less than the usual noise would be fed more than it can hold, as in water-filling.
        usual = (cholesky(moment).diagonal().square().float() * variances)[order < count].mean()
        moment.diagonal().add_(_DAMPING * distortions[self.blocks].repeat_interleave(BLOCK) * usual / variances)
        self._root = cholesky(moment).float()
        own = self._root.view(len(self.blocks), BLOCK, -1, BLOCK).diagonal(0, 0, 2)
        self.roots = own.permute(2, 0, 1).clone()  # [blocks, BLOCK, BLOCK], which weigh the errors left by feedback

    def feedback(self) -> Tensor:
        """Return `unit.T` as [blocks, BLOCK, channels]: what each block takes on of the errors of the others."""
        unit = vars(self).pop("_root").T.reshape(len(self.blocks), BLOCK, -1)
        unit = torch.linalg.solve_triangular(self.roots.mT, unit, upper=True)
        return unit.contiguous()


def _variances_to_cover(variances: Tensor, costs: Tensor) -> Tensor:
    """Return the variance to set each row's scale for, from those of its blocks and what an error costs in each.

    Values beyond the code's range get large errors, so a row with a huge weight on a huge input must cover that weight.
    The mean variance alone gives the few layers that have such rows up to a thousand times the loss.
    """
    return torch.maximum(variances.mean(1), 0.9 * (variances.square() @ (costs / costs.sum())).sqrt())


def _noise_gains(feedback: Tensor) -> Tensor:
    """Return [channels, channels]: the variance of each channel's error, for unit noise from the search in each.

    The errors that are fed back are correlated, and the search's noise is not. Beside a massive activation the
    feedback's own coefficients are huge and cancel, so their squares would overstate this many times.
    """
    unit = feedback.flatten(0, 1)
    inverse = torch.eye(len(unit), device=unit.device)
    for columns in inverse.split(panel_size(len(unit)), 1):
        columns.copy_(torch.linalg.solve_triangular(unit, columns, upper=True))
    return inverse.square_()


def _row_variances(own: Tensor, above: Tensor, along: Tensor, distortions: Tensor) -> Tensor:
    """Return the variance of what each row's search will be given: its own values, and the errors fed into it."""
    variances, spread = own, _noise_gains(along).sum(1).mean()
    gains = _noise_gains(above).mul_(spread)
    gains.diagonal().sub_(1)
    for _ in range(8):
        variances = (own + gains @ (distortions * variances)).clamp(max=_MOST_GROWTH * (own + own.median()))
    return variances


def _search_blocks(
    target: Tensor, above: Tensor, along: Tensor, bits: Tensor, table: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the states and the search's own errors, both [rows, columns]. The columns come in reverse order of blocks.

    With both moments factored, the loss is a sum of squares, each of which depends only on errors below and to the
    left. So a whole diagonal of blocks is searched at once.
    """
    (high, wide), scales = bits.shape, scales.view(-1, BLOCK, 1)
    inverses = torch.where(scales > 0, 1 / scales, 0)
    errors, passed = torch.zeros_like(target).view(high, BLOCK, -1), target.new_zeros(wide, BLOCK, high * BLOCK)
    states = torch.empty(high, BLOCK, wide, BLOCK, dtype=torch.int32, device=target.device)
    for offset in range(1 - high, wide):
        top, first = max(0, -offset), max(0, offset)
        down, across = slice(top, top + (count := min(high - top, wide - first))), slice(first, first + count)
        done, below = slice(BLOCK * across.stop), slice(BLOCK * top, None)
        wanted, error, state = (
            own.view(high, BLOCK, wide, BLOCK).diagonal(offset, 0, 2).permute(2, 0, 1)
            for own in (target, errors, states)
        )
        fed = torch.baddbmm(wanted, errors[down, :, done], along[across, :, done].mT)
        given = torch.baddbmm(fed, above[down, :, below], passed[across, :, below].mT) * inverses[down]
        found = search(given.view(count, -1), bits.diagonal(offset), table).view_as(given)
        state.copy_(found)
        torch.sub(wanted, value := table[found] * scales[down], out=error)
        torch.sub(fed, value, out=passed.view(wide, BLOCK, high, BLOCK).diagonal(-offset, 0, 2).permute(2, 1, 0))
    return states.view_as(target), torch.mm(above.flatten(0, 1), passed.flatten(0, 1).T, out=errors.view_as(target))


def _overloaded(losses: Tensor, expected: Tensor) -> Tensor:
    """Return which rows need a larger scale, from each one's loss and the loss of its rounding alone.

    A row that is clipped feeds its errors on, and so clips more. Beside a massive activation that can multiply the
    loss by thousands, at any rate, and no estimate from the weights foresees all such rows.
    """
    expected = expected * (losses / expected).nanmedian().clamp_min(1)  # a small trellis rounds more coarsely
    excess = losses - _CLIPPED_ROW * expected
    return (excess > 0.02 * excess.max().clamp_min(0)) & (losses.sum() > _CLIPPED_MATRIX * expected.sum())


def quantize_matrix(
    target: Tensor, left: Tensor, right: Tensor, bits: Tensor, state_bits: int, dtype: torch.dtype
) -> Coded:
    """Encode target [m, n], whose columns have one variance, so that tr(left E right Eᵀ) of the error E is small.

    `bits` has an entry for each block. If clipping adds much to the loss, the search runs again with larger scales for
    the rows at fault, and the best run is kept.
    """
    (m, n), (high, wide), device = target.shape, bits.shape, target.device
    distortions, gains = (torch.tensor(own, device=device)[bits] for own in ([*map(distortion, range(7))], _GAINS))
    rows = _Side(left, target.square().mean(1), distortions.mean(1))
    columns = _Side(right, target.new_ones(n), distortions.mean(0))
    target = submatrix(pad(target, (0, -n % BLOCK, 0, -m % BLOCK)), rows.order, columns.order)
    above, along = rows.feedback(), columns.feedback()

    table, costs = levels(state_bits).to(device).float(), columns.roots.square().sum((1, 2))
    noises = (distortions[rows.blocks[:, None], columns.blocks] @ costs).repeat_interleave(BLOCK)
    distortions, gains = (own.mean(1)[rows.blocks].repeat_interleave(BLOCK) for own in (distortions, gains))
    own = _variances_to_cover(target.view(-1, wide, BLOCK).square().mean(2), costs)
    variances, row_costs = _row_variances(own, above, along, distortions), rows.roots.square().sum(2).flatten()

    # The columns now go in reverse, so that a diagonal's rows and columns are both slices.
    reverse = _by_blocks(torch.arange(wide, device=device).flip(0))
    target, along, roots = target[:, reverse], along.flip(0), columns.roots.flip(0)
    along = along[..., reverse]
    bits, best = bits[rows.blocks[:, None], columns.blocks.flip(0)], None
    for _ in range(_MOST_SEARCHES):
        scales = (variances.sqrt() * gains / table.square().mean().sqrt()).to(dtype).float()
        states, errors = _search_blocks(target, above, along, bits, table, scales)
        losses = row_costs * (errors.view(-1, wide, BLOCK).transpose(0, 1) @ roots).square_().sum((0, 2))
        del errors
        if best is None or losses.sum() < best[0]:
            best = losses.sum(), states, scales
        if not (clipped := _overloaded(losses, row_costs * variances * noises)).any():
            break
        variances = torch.where(clipped, _WIDENING**2 * variances, variances)

    assert best is not None
    _, states, scales = best
    symbols = (states.view(high, BLOCK, wide, BLOCK) & ((1 << bits) - 1)[:, None, :, None]).to(torch.uint8)
    back = rows.order.argsort(), columns.order[reverse].argsort()
    values = submatrix(table[states] * scales[:, None], *back)
    return Coded(submatrix(symbols.view_as(target), *back), scales[back[0][:m]].to(dtype), values[:m])
