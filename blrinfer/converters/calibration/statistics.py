"""Each layer's Hessian, the second moment of its inputs, and Fisher matrix, that of the gradients at its outputs.

Their Kronecker product approximates the curvature of the model's loss in that layer's weights, as in K-FAC (Martens
and Grosse, 2015, arXiv:1503.05671). GPTQ and SVD-LLM use the Hessian alone.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.config import Method
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.whitening import panel_size
from blrinfer.distributed import ProcessGroup
from blrinfer.models.adapter import Stream
from blrinfer.models.layers import weight_of
from blrinfer.models.tracing import Wiring, differentiable, watching

_PRIOR = 0.25  # of an average expert's tokens


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, summed in float32."""
    if left.dtype == torch.float32:
        return left @ right
    if left.is_cuda:
        return torch.mm(left, right, out_dtype=torch.float32)
    # On a CPU this setting is the one way to a float32 sum. The operands are already rounded, so it loses nothing.
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        return left.float() @ right.float()
    finally:
        matmul.fp32_precision = earlier


def add_moment(total: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
    """Add `left.T @ right` over all rows to a float32 total, from operands rounded to `dtype`."""
    left, right = (side.detach().reshape(-1, side.shape[-1]).to(dtype) for side in (left, right))
    with torch.autocast(left.device.type, enabled=False):  # a moment rounded to 16 bits is not definite
        for rows, own in zip(total.split(step := panel_size(len(total))), left.T.split(step), strict=True):
            rows += _product(own, right)


def add_prior(moment: Tensor, share: float) -> Tensor:
    """Give every channel a share of the mean diagonal, in place.

    A classifier's last neurons each fire for a few classes. With a few images the median neuron never does, so damping
    alone would leave most of them worthless.
    """
    if share:
        moment.diagonal().add_(share * moment.diagonal().mean())
    return moment


def row_scales(run: Conversion, gradient: Stream, ids: Sequence[int]) -> Tensor | None:
    """Return the scales [samples, tokens, 1] of those samples' rows in a loss, or None if all count alike.

    An image classifier's answer hangs on one token in hundreds, whose inputs are unlike the others'. Weighing rows by
    the squared `gradient` at the block's output gives it its due.
    """
    if not (share := run.config.method.gradient_share) or gradient[ids[0]].dim() != 3:
        return None
    squares = run.adapter.load(gradient, ids).float().square().sum(-1, keepdim=True).add_(1e-30)
    return (1 - share + share * squares / squares.mean(1, keepdim=True)).sqrt()


def scaled(rows: Tensor, scales: Tensor | None) -> Tensor:
    """Return the rows under their scales, or as they are if a layer sees other rows than its block's."""
    return rows if scales is None or rows.shape[:-1] != scales.shape[:-1] else rows * scales


class Statistics:
    """Sums over forward and backward passes, which `reduce` turns into means. Each layer gets a Fisher matrix.

    Only the layers in `groups` get a Hessian, and those of one group share it.
    """

    def __init__(self, layers: Mapping[str, Any], groups: Sequence[Sequence[str]], dtype: torch.dtype) -> None:
        """`layers` have weights [out, in] or are GPT-2's, and `dtype` is that of the products' operands."""
        self._layers, self._groups, self._dtype = layers, groups, dtype

        def zeros(name: str, side: int) -> Tensor:
            return weight_of(layers[name]).new_zeros(2 * [weight_of(layers[name]).shape[side]], dtype=torch.float32)

        self.fishers = {name: zeros(name, 0) for name in layers}  # [out, out]
        self.hessians = {group[0]: zeros(group[0], 1) for group in groups}  # [in, in]
        self.rows = dict.fromkeys(layers, 0)
        self.starved: list[str] = []  # the layers of experts whose own tokens count for less than the prior

    def collecting(self, scales: Tensor | None = None) -> AbstractContextManager[None]:
        """Return a context for a forward pass. Its backward pass then adds to the Fisher matrices."""

        def note(name: str, x: Tensor, y: Tensor) -> Tensor:
            self.rows[name] += y.shape[:-1].numel()
            if name in self.hessians:
                add_moment(self.hessians[name], x := scaled(x, scales).to(self._dtype), x, self._dtype)
            (y := differentiable(y)).register_hook(lambda g: add_moment(self.fishers[name], g, g, self._dtype))
            return y.clone()

        return watching(self._layers, note)

    def reduce(self, processes: ProcessGroup, tokens: int, experts: Sequence[Sequence[str]] = ()) -> None:
        """Average each Hessian over its own rows, and each Fisher matrix over the `tokens` of all processes.

        So a layer that sees fewer rows counts for less. Every expert also gets some tokens of the usual size and no
        direction: one that calibration never reaches would otherwise seem worthless, and be emptied.
        """
        counts = processes.all_gather(self.rows)
        self.rows = {name: sum(own[name] for own in counts) for name in self.rows}
        for total in (*self.hessians.values(), *self.fishers.values()):
            processes.all_reduce(total).div_(tokens)
        shares, roles = {name: rows / tokens for name, rows in self.rows.items()}, dict[str, list[Sequence[str]]]()
        for group in experts:
            roles.setdefault(re.sub(r"\d+", "", group[0]), []).append(group)
        for groups in roles.values():
            names = [name for group in groups for name in group]
            for moments in ([self.hessians[group[0]] for group in groups], [self.fishers[name] for name in names]):
                usual = torch.stack([moment.diagonal().mean() for moment in moments]).mean()
                for moment in moments:
                    moment.diagonal().add_(_PRIOR * usual)
            average = sum(shares[name] for name in names) / len(names)
            self.starved += [name for name in names if shares[name] <= _PRIOR * average]
            shares |= {name: shares[name] + _PRIOR * average for name in names}
            self.rows |= dict.fromkeys(names, tokens)  # the prior stands in for more damping
        for first, *others in self._groups:
            self.hessians |= dict.fromkeys(others, self.hessians[first].div_(max(1e-12, shares[first])))

    def add_priors(self, method_for: Callable[[int], Method]) -> None:
        """Add the priors of the method that suits each layer's number of rows."""
        for name, fisher in self.fishers.items():
            add_prior(fisher, method_for(self.rows[name]).fisher_prior)
        for first, *_ in self._groups:
            add_prior(self.hessians[first], method_for(self.rows[first]).hessian_prior)

    def move(self, device: torch.device) -> None:
        """Move the moments to a device. Layers that share a Hessian go on doing so."""
        for name, fisher in self.fishers.items():
            self.fishers[name] = fisher.to(device)
        for group in self._groups:
            self.hessians |= dict.fromkeys(group, self.hessians[group[0]].to(device))


def count_rows(run: Conversion, stream: Stream) -> int:
    """Return the number of hidden states in a stream, over all processes."""
    return sum(run.processes.all_gather(sum(sample.shape[:-1].numel() for sample in stream)))


def block_statistics(
    run: Conversion, index: int, block: nn.Module, wiring: Wiring, streams: tuple[Stream, Stream], hessians: bool
) -> tuple[Statistics, Stream]:
    """Return a block's statistics and the gradient at its input, from its input and the gradient at its output.

    Without `hessians`, only experts get those. Without calibration there are none at all. They rest on the run's shelf.
    """
    if not run.config.calibrates:
        return Statistics({}, [], run.compute_dtype), []
    layers = {name: block.get_submodule(name) for name in wiring.names}
    statistics = Statistics(layers, wiring.experts + wiring.groups * hessians, run.compute_dtype)

    def backward(ids: range, hidden: Tensor, gradient: Tensor) -> Tensor:
        hidden = hidden.detach().float().requires_grad_()
        with torch.enable_grad(), statistics.collecting(row_scales(run, streams[1], ids)):
            output = run.adapter.run(index, block, ids, hidden)
        if output.requires_grad:
            output.backward(gradient.float())
        return (torch.zeros_like(hidden) if hidden.grad is None else hidden.grad).to(run.compute_dtype)

    input_gradient = run.adapter.stream(backward(*batch) for batch in run.adapter.batches(*streams))
    statistics.reduce(run.processes, count_rows(run, streams[1]), wiring.experts)
    statistics.add_priors(lambda rows: run.config_for(rows).method)
    statistics.move(run.shelf)
    return statistics, input_gradient
