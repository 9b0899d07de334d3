"""Sorting an MLP's hidden neurons by importance, so that its strips differ and can take different ranks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner
from blrinfer.converters.statistics import Statistics, Wiring
from blrinfer.models.layers import bias_of, set_dense, weight_of


def submatrix(moment: Tensor, channels: Tensor) -> Tensor:
    channels = channels.to(moment.device)
    return moment[channels[:, None], channels]


class Reordering(NamedTuple):
    """`order[new] = old`, for the outputs of the producers and the inputs of the consumer. It may leave some out."""

    producers: list[str]
    consumer: str
    order: Tensor
    neurons: int  # before any are left out

    def rows(self, height: int) -> Tensor:
        """The order of a producer's rows. One that fuses gate and up holds the neurons twice."""
        return torch.cat([self.order + start for start in range(0, height, self.neurons)])

    def apply(self, block: nn.Module) -> None:
        for name in self.producers:
            layer = block.get_submodule(name)
            weight, bias = weight_of(layer), bias_of(layer)
            rows = self.rows(len(weight)).to(weight.device)
            set_dense(layer, weight[rows], None if bias is None else bias[rows])
        layer = block.get_submodule(self.consumer)
        weight = weight_of(layer)
        set_dense(layer, weight[:, self.order.to(weight.device)], bias_of(layer))

    def apply_to(self, statistics: Statistics) -> None:
        for name in self.producers:
            rows = self.rows(len(statistics.gradients[name]))
            statistics.gradients[name] = submatrix(statistics.gradients[name], rows)
        if self.consumer in statistics.inputs:
            statistics.inputs[self.consumer] = submatrix(statistics.inputs[self.consumer], self.order)


def _candidates(block: nn.Module, wiring: Wiring, statistics: Statistics) -> list[Reordering]:
    """A layer that narrows its input, after layers that all give that width, looks like an MLP."""
    found = []
    for producers, (consumer, *others) in zip(wiring.groups, wiring.groups[1:], strict=False):
        weight = weight_of(block.get_submodule(consumer))
        height, neurons = weight.shape
        heights = {len(weight_of(block.get_submodule(name))) for name in producers}
        if not others and neurons > height and heights <= {neurons, 2 * neurons}:
            reach = (weight * (statistics.gradients[consumer] @ weight)).sum(0)
            importance = statistics.inputs[consumer].diagonal() * reach
            order = importance.argsort(descending=True, stable=True).cpu()
            found.append(Reordering(producers, consumer, order, neurons))
    return found


def _same_output(runner: Runner, index: int, blocks: tuple[nn.Module, nn.Module], hidden: Tensor) -> bool:
    """Measured against what a block adds to its input, which can be a small part of its output."""
    hidden = hidden[:1].to(runner.device).float()
    before, after = (runner.run(index, block, hidden) for block in blocks)
    change = (after - before).norm(dim=-1) / (before - hidden).norm(dim=-1)
    return runner.processes.all_gather(bool(change.nan_to_num().mean() < (1e-2 if runner.half else 1e-3)))[0]


def sort_neurons(
    runner: Runner, index: int, block: nn.Module, wiring: Wiring, statistics: Statistics, hidden: Tensor
) -> list[Reordering]:
    """Reorder the block and its statistics, wherever that leaves the block's output as it was."""
    done = []
    for reordering in _candidates(block, wiring, statistics):
        trial = runner.copy(block)
        reordering.apply(trial)
        if _same_output(runner, index, (block, trial), hidden):
            reordering.apply(block)
            reordering.apply_to(statistics)
            done.append(reordering)
    return done


def can_narrow(runner: Runner, index: int, block: nn.Module, mlp: Reordering, hidden: Tensor) -> bool:
    """Whether leaving neurons out is the same as ignoring them. It is not where they are normalised together."""
    count, deaf, narrow = mlp.neurons // 2, runner.copy(block), runner.copy(block)
    layer = deaf.get_submodule(mlp.consumer)
    set_dense(layer, nn.functional.pad(weight_of(layer)[:, :count], (0, mlp.neurons - count)), bias_of(layer))
    mlp._replace(order=torch.arange(count)).apply(narrow)
    try:
        return _same_output(runner, index, (deaf, narrow), hidden)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the model's code relies on the width
        return False
