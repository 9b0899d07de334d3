"""Refining all of a block's tiles together by gradient descent, towards the dense block's output.

The fit of one layer treats the rest of the block as linear, and its two sides as independent. This step
drops both assumptions.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner
from blrinfer.converters.drift import Streams
from blrinfer.converters.settings import Method, Settings
from blrinfer.converters.tiles import LayerFit
from blrinfer.converters.trainable import TrainableTiles, optimizer_for, schedule
from blrinfer.models.walk import as_stored

_TOKENS_A_STEP = 4096
_TOKENS_TO_CHECK = 8192


def epochs_for(method: Method, hidden: Tensor) -> int:
    """One for every 8 tokens a hidden channel. On less text, more descent mostly learns that text by heart."""
    earned = hidden.shape[:2].numel() // (8 * hidden.shape[2])
    return min(method.refine_epochs, earned) if earned >= 2 else 0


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
    tiles = TrainableTiles(fits)
    if mean_error <= 0 or not any(change.numel() for change in tiles.parameters()):
        return

    def changed_block(*args: Any, **kwargs: Any) -> Any:
        weights = {f"{name}.weight": as_stored(block.get_submodule(name), w) for name, w in tiles().items()}
        return torch.func.functional_call(block, weights, args, kwargs)

    def loss(batch: Tensor) -> Tensor:
        error = runner.run(index, changed_block, streams.input[batch]) - streams.dense_output[batch]
        with runner.precision():
            return (error @ metric).float().square().sum(-1).mean() / mean_error

    windows, length = streams.input.shape[:2]
    epochs = epochs_for(method, streams.input)
    generator = torch.Generator().manual_seed(settings.seed + index)
    orders = [torch.randperm(windows, generator=generator).to(runner.device) for _ in range(epochs)]
    # Few steps are worse than noisy ones, so a small calibration set goes in smaller batches.
    size = max(1, min(_TOKENS_A_STEP // length, runner.batch_size, windows // 16))
    batches = [batch for order in orders for batch in order.split(size)]
    checked = orders[0][: max(1, min(windows // 4, _TOKENS_TO_CHECK // length))].split(runner.batch_size)

    before = sum(loss(batch).item() for batch in checked)
    rate = method.refine_rate * math.sqrt(mean_error)
    optimizer = optimizer_for(tiles, rate)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate * schedule(step, len(batches), warm_up=4)
        with torch.enable_grad():
            loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    if sum(loss(batch).item() for batch in checked) < before:
        tiles.write_back()
