"""Block-wise reconstruction, as in BRECQ (Li et al., 2021, arXiv:2102.05426).

A block's tiles are trained together towards the dense block's output. The fit of one layer treats the rest of the
block as linear, and its two sides as independent. This step drops both assumptions. Once tiles are trellis coded,
their scales are trained in the same way.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.calibration.drift import Streams, token_weights
from blrinfer.converters.calibration.statistics import add_moment, add_prior, count_rows, row_scales, scaled
from blrinfer.converters.config import Method
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.tlr import TLRFit
from blrinfer.converters.methods.whitening import Root, damped
from blrinfer.converters.training.loop import Schedule, Trainable, epochs, train
from blrinfer.converters.training.parameters import TrainableTiles
from blrinfer.converters.training.scales import TrainableScales
from blrinfer.errors import BlrinferError
from blrinfer.formats.weight import Weight
from blrinfer.models.adapter import Stream
from blrinfer.models.layers import as_stored, bias_of, free_parameter, set_dense

_TOKENS_A_STEP = 4096
_TOKENS_TO_VALIDATE = 8192


def epochs_for(method: Method, tokens: int, hidden_size: int) -> int:
    """Return the number of epochs: one for each 8 calibration tokens per hidden channel. More would overfit."""
    earned = tokens // (8 * hidden_size)
    return min(method.reconstruction_epochs, earned) if earned >= 2 else 0


def _output_metric(run: Conversion, gradient: Stream) -> Tensor:
    """Return a Cholesky factor of the Fisher matrix at the block's output."""
    fisher, method = torch.eye(gradient[0].shape[-1], device=run.device), run.config.method
    if method.use_fisher:
        fisher.zero_()
        for _, part in run.adapter.batches(gradient):
            add_moment(fisher, part, part, run.compute_dtype)
        run.processes.all_reduce(fisher).div_(rows := count_rows(run, gradient))
        add_prior(fisher, run.config_for(rows).method.fisher_prior)
    return Root.of(damped(fisher, method.fisher_damping)).lower


def _parts(fits: Mapping[str, TLRFit], most: float) -> list[dict[str, TLRFit]]:
    """Divide the layers, in their order, into parts of at most that many weights, which are trained in turn."""
    parts, count = [dict[str, TLRFit]()], 0
    for name, fit in fits.items():
        if (count := count + fit.weight.numel()) > most and parts[-1]:
            parts, count = [*parts, {}], fit.weight.numel()
        parts[-1][name] = fit
    return parts


class Reconstruction:
    """One block's training problem. `gradient` is the loss's at its output, and its layers see `tokens` rows."""

    def __init__(self, run: Conversion, index: int, streams: Streams, gradient: Stream, tokens: int) -> None:
        self.run, self.index, self.streams, self.gradient = run, index, streams, gradient
        self.samples = sum(run.processes.all_gather(len(streams.input)))
        self.epochs, self.tokens = epochs_for(run.config.method, tokens, run.adapter.hidden_size), tokens

    def improve(self, block: nn.Module, fits: Mapping[str, TLRFit], expected_loss: float) -> None:
        """Improve the fits in place, if training lowers the loss. The sum of their own losses sets the step size."""
        run, processes = self.run, self.run.processes
        if not (self.epochs and fits and expected_loss > 0):
            return
        if processes.size > 1:  # if their fits differed, their gradients could not be added
            sums = [tile.left.sum().item() for fit in fits.values() for tile in fit.tiles if tile is not None]
            if any(theirs != sums for theirs in processes.all_gather(sums)):
                raise BlrinferError("the processes' fits differ; give them all one kind of device, and one torch")
        mean_error = expected_loss / sum(fit.weight.numel() for fit in fits.values())
        rate = run.config.method.reconstruction_rate * math.sqrt(mean_error)
        most = min(processes.all_gather(run.offload.most_trained if run.offload else math.inf))
        for part in _parts(fits, most):
            for name in fits.keys() - part.keys():
                layer = block.get_submodule(name)
                set_dense(layer, fits[name].weight.to(run.device).to(run.compute_dtype), bias_of(layer))
            for name in part:
                free_parameter(block.get_parameter(f"{name}.weight"))
            self._train(block, TrainableTiles(part, run.device, run.compute_dtype), mean_error, rate, self.epochs)

    def improve_scales(self, block: nn.Module, weights: Mapping[str, Weight], expected_loss: float) -> None:
        """Improve the scales of trellis-coded weights in place, if training lowers the loss."""
        if count := min(self.epochs, self.run.config.method.scale_epochs):
            scales = TrainableScales(weights)
            self._train(block, scales, max(expected_loss, 1e-20), self.run.config.method.scale_rate, count)

    def _train(self, block: nn.Module, tiles: Trainable, unit: float, rate: float, count: int) -> None:
        """Train for `count` epochs. The loss is counted in a `unit` that keeps its gradients in range."""
        run, adapter, processes, streams = self.run, self.run.adapter, self.run.processes, self.streams
        if not any(change.numel() for change in tiles.parameters()):
            return
        metric, length = _output_metric(run, self.gradient), self.tokens / self.samples

        def changed_block(*args: Any, **kwargs: Any) -> Any:
            weights = {f"{name}.weight": as_stored(block.get_submodule(name), own) for name, own in tiles().items()}
            return torch.func.functional_call(block, weights, args, kwargs)

        def loss(batch: list[int]) -> Tensor:
            if not (ids := processes.local_indices(batch)):
                return metric.new_zeros((), requires_grad=True)
            output = adapter.run(self.index, changed_block, ids, adapter.load(streams.input, ids))
            with adapter.precision():
                error = (output - adapter.load(streams.dense_output, ids)) @ metric
            weighted = scaled(error.float(), row_scales(run, self.gradient, ids)).square() * token_weights(run, error)
            return weighted.sum() / (len(batch) * length * unit)

        orders = epochs(self.samples, count, run.config.seed + self.index)
        checked = orders[0][: max(1, min(self.samples // 4, int(_TOKENS_TO_VALIDATE / length)))].split(
            adapter.batch_size
        )

        def validate() -> float:
            return processes.all_reduce(torch.stack([loss(part.tolist()).detach() for part in checked]).sum()).item()

        # Few steps are worse than noisy ones, so a small calibration set goes in smaller batches.
        size = max(1, min(int(_TOKENS_A_STEP / length), adapter.batch_size, self.samples // 16))
        batches = [batch.tolist() for order in orders for batch in order.split(size)]
        train(run, tiles, loss, validate, Schedule(batches, rate, warm_up=4))
