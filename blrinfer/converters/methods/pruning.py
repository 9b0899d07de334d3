"""Structured pruning of an MLP's hidden neurons, after sorting them by importance.

Sorting also makes the MLP's strips differ, so that they can take different ranks. Tile by tile, pruning never looks
cheap, because each layer is charged for the same neurons. So a whole MLP chooses its width before its tiles' ranks.
For tensor parallelism the sorted neurons are dealt out to the shards in turn, so that all shards need about as much.
"""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.config import Method
from blrinfer.converters.methods.whitening import cholesky, damped, submatrix
from blrinfer.formats.layout import cut
from blrinfer.models.layers import bias_of, set_dense, shape_of, weight_of

_WIDTHS = 8  # to choose from; each costs the survey another set of spectra

Moments = dict[str, Tensor]  # by layer


def _dealt(count: int, shards: int) -> Tensor:
    """Return the place in the order of importance of each of `count` neurons that have been dealt out to the shards."""
    return torch.arange(count).view(-1, shards).T.flatten()


class NeuronOrder(NamedTuple):
    """`order[new] = old`, for the outputs of the producers and the inputs of the consumer. It may leave some out."""

    producers: list[str]
    consumer: str
    order: Tensor
    neurons: int  # before any are pruned
    shards: int = 1

    def rows(self, height: int) -> Tensor:
        """Return the order of a producer's rows. One that fuses gate and up holds the neurons twice."""
        return torch.cat([self.order + start for start in range(0, height, self.neurons)])

    def first(self, count: int) -> "NeuronOrder":
        """Return the order that keeps the first neurons of each shard of an MLP that is already sorted."""
        return self._replace(
            order=torch.arange(self.neurons).view(self.shards, -1)[:, : count // self.shards].flatten()
        )

    def widths(self) -> list[int]:
        """Return the neuron counts below the whole that the MLP may be pruned to."""
        each = self.neurons // self.shards
        step = max(8, math.gcd(each, 64)) if self.shards > 1 or each % 64 == 0 else 8  # a shard holds whole rotations
        return [count * self.shards for count in accumulate(cut(each, _WIDTHS, step)[:-1])]

    def apply(self, block: nn.Module) -> None:
        for layer in map(block.get_submodule, self.producers):
            weight, bias = weight_of(layer), bias_of(layer)
            rows = self.rows(len(weight)).to(weight.device)
            set_dense(layer, weight[rows], None if bias is None else bias[rows])
        weight = weight_of(layer := block.get_submodule(self.consumer))
        set_dense(layer, weight[:, self.order.to(weight.device)], bias_of(layer))

    def apply_to(self, fishers: Moments, hessians: Moments) -> None:
        for name in self.producers:
            fishers[name] = submatrix(fishers[name], self.rows(len(fishers[name])))
        if self.consumer in hessians:
            hessians[self.consumer] = submatrix(hessians[self.consumer], self.order)


def sorted_mlps(
    block: nn.Module, groups: list[list[str]], fishers: Moments, hessians: Moments, shards: int = 1
) -> Iterator[NeuronOrder]:
    """Yield an order for all that looks like an MLP: a layer with more inputs than outputs, after layers that wide."""
    for producers, (consumer, *others) in pairwise(groups):
        height, neurons = (weight := weight_of(block.get_submodule(consumer))).shape
        heights = {shape_of(block.get_submodule(name))[0] for name in producers}
        if not others and neurons > height and heights <= {neurons, 2 * neurons} and neurons % shards == 0:
            energies, fisher = hessians[consumer].diagonal().to(weight.device), fishers[consumer].to(weight.device)
            importance = energies * (weight * (fisher @ weight)).sum(0)
            order = importance.argsort(descending=True, stable=True).cpu()
            yield NeuronOrder(producers, consumer, order[_dealt(neurons, shards)], neurons, shards)


class PrunedConsumer:
    """An MLP's last layer, refitted by least squares to its first neurons as in Optimal Brain Surgeon."""

    def __init__(self, weight: Tensor, fisher: Tensor, hessian: Tensor, method: Method, shards: int = 1) -> None:
        self._shards = shards
        if shards > 1:
            by_importance = _dealt(len(hessian), shards).argsort().to(weight.device)
            weight, hessian = weight[:, by_importance], submatrix(hessian, by_importance)
        self._root = cholesky(damped(hessian, method.hessian_damping, weight.device)).float()
        # Column j is what neuron j adds to the output that the neurons before it cannot.
        self._whitened = weight @ self._root
        weighted = damped(fisher, method.fisher_damping, weight.device) @ self._whitened
        self._losses = (self._whitened * weighted).sum(0) * method.pruning_penalty

    def weight(self, count: int) -> Tensor:
        root = self._root[:count, :count]
        weight = torch.linalg.solve_triangular(root, self._whitened[:, :count], upper=False, left=False)
        return weight[:, _dealt(count, self._shards).to(weight.device)]

    def loss(self, count: int) -> float:
        return self._losses[count:].sum().item()
