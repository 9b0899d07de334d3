"""Refining all of a block's tiles together by gradient descent, towards the dense block's output.

The fit of one layer treats the rest of the block as linear, and its two sides as independent. This step
drops both assumptions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner
from blrinfer.converters.drift import Streams
from blrinfer.converters.settings import Method, Settings
from blrinfer.converters.tiles import LayerFit
from blrinfer.converters.trainable import TrainableTiles, optimizer_for, schedule
from blrinfer.distributed import ProcessGroup
from blrinfer.models.layers import as_stored

_TOKENS_A_STEP = 4096
_TOKENS_TO_CHECK = 8192


def epochs_for(method: Method, tokens: int, hidden_size: int) -> int:
    """One for every 8 tokens a hidden channel. On less text, more descent mostly learns that text by heart."""
    earned = tokens // (8 * hidden_size)
    return min(method.refine_epochs, earned) if earned >= 2 else 0


def _descend(
    tiles: TrainableTiles,
    loss: Callable[[Tensor], Tensor],
    batches: Sequence[Tensor],
    rate: float,
    processes: ProcessGroup,
) -> None:
    optimizer = optimizer_for(tiles, rate)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * schedule(step, len(batches), warm_up=4)
        with torch.enable_grad():
            loss(batch).backward()
        for change in optimizer.param_groups[0]["params"]:
            change.grad = processes.all_reduce(torch.zeros_like(change) if change.grad is None else change.grad)
        optimizer.step()
        optimizer.zero_grad()


def refine(
    runner: Runner,
    index: int,
    block: nn.Module,
    fits: Mapping[str, LayerFit],
    expected: float,
    streams: Streams,
    metric: Tensor,
    settings: Settings,
) -> None:
    """Improve `fits` in place, or leave them alone if descent does not lower the loss.

    The loss is the squared norm of the output's error times `metric`: [hidden, hidden]. `expected`, the sum of the
    layers' own losses, sets the size of a step.
    """
    method, mean_error = settings.method, expected / sum(fit.weight.numel() for fit in fits.values())
    tiles, processes = TrainableTiles(fits, runner.device, runner.scratch_dtype), runner.processes
    if mean_error <= 0 or not any(change.numel() for change in tiles.parameters()):
        return
    windows, length = runner.windows_in(streams.input), streams.input.shape[1]

    def changed_block(*args: Any, **kwargs: Any) -> Any:
        weights = {f"{name}.weight": as_stored(block.get_submodule(name), w) for name, w in tiles().items()}
        return torch.func.functional_call(block, weights, args, kwargs)

    def loss(batch: Tensor) -> Tensor:
        """This process's part of it."""
        if not len(own := torch.tensor(processes.local_indices(batch.tolist()))):
            return metric.new_zeros((), requires_grad=True)
        error = runner.run(index, changed_block, runner.picked(streams.input, own))
        error = error - runner.picked(streams.dense_output, own)
        with runner.precision():
            return (error @ metric).float().square().sum() / (len(batch) * length * mean_error)

    generator = torch.Generator().manual_seed(settings.seed + index)
    epochs = epochs_for(method, windows * length, runner.hidden_size)
    orders = [torch.randperm(windows, generator=generator).to(streams.input.device) for _ in range(epochs)]
    # Few steps are worse than noisy ones, so a small calibration set goes in smaller batches.
    size = max(1, min(_TOKENS_A_STEP // length, runner.batch_size, windows // 16))
    batches = [batch for order in orders for batch in order.split(size)]
    checked = orders[0][: max(1, min(windows // 4, _TOKENS_TO_CHECK // length))].split(runner.batch_size)

    def checked_loss() -> float:
        return processes.all_reduce(torch.stack([loss(batch).detach() for batch in checked]).sum()).item()

    before = checked_loss()
    _descend(tiles, loss, batches, method.refine_rate * math.sqrt(mean_error), processes)
    if checked_loss() < before:
        tiles.write_back()
