"""Sorting an MLP's hidden neurons by importance, so that its strips differ and can take different ranks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner, copy_module
from blrinfer.converters.statistics import Statistics, Wiring
from blrinfer.models.walk import bias_of, set_dense, weight_of


class Reordering(NamedTuple):
    """`order[new] = old`, for the outputs of the producers and the inputs of the consumer."""

    producers: list[str]
    consumer: str
    order: Tensor

    def rows(self, height: int) -> Tensor:
        """The order of a producer's rows. One that fuses gate and up holds the neurons twice."""
        return torch.cat([self.order + start for start in range(0, height, len(self.order))])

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
            statistics.gradients[name] = statistics.gradients[name][rows][:, rows]
        statistics.inputs[self.consumer] = statistics.inputs[self.consumer][self.order][:, self.order]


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
            found.append(Reordering(producers, consumer, importance.argsort(descending=True, stable=True)))
    return found


def sort_neurons(
    runner: Runner, index: int, block: nn.Module, wiring: Wiring, statistics: Statistics, hidden: Tensor
) -> list[Reordering]:
    """Reorder the block and its statistics, wherever that leaves the block's output as it was."""
    hidden, done = hidden[:1].float(), []
    before = runner.run(index, block, hidden)
    for reordering in _candidates(block, wiring, statistics):
        trial = copy_module(block, runner.device, keep=(runner.model.config,))
        reordering.apply(trial)
        # Measured against what the block adds to its input, which can be a small part of its output.
        change = (runner.run(index, trial, hidden) - before).norm(dim=-1) / (before - hidden).norm(dim=-1)
        if change.nan_to_num().mean() < (1e-3 if runner.scratch_dtype == torch.float32 else 1e-2):
            reordering.apply(block)
            reordering.apply_to(statistics)
            done.append(reordering)
    return done
