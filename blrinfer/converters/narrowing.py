"""Narrowing an MLP: its last strip of sorted neurons is left empty in all of its layers at once.

Tile by tile that never looks cheap, because each layer is charged for the loss of the same neurons. So a whole
MLP chooses its width, at the global price, before its tiles choose their ranks.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.allocate import Options, cheapest, least_price
from blrinfer.converters.neurons import Reordering, submatrix
from blrinfer.converters.settings import Method
from blrinfer.converters.statistics import Statistics
from blrinfer.converters.tiles import LayerFit
from blrinfer.converters.whitening import cholesky, damped
from blrinfer.distributed import ProcessGroup
from blrinfer.formats.layout import cut
from blrinfer.models.checkpoint.summary import VALUES_AN_INDEX
from blrinfer.models.layers import weight_of

_STEPS = 8  # widths to choose from; each costs the survey another set of spectra

StartFit = Callable[[Tensor, Tensor, Tensor], LayerFit]  # from a weight, G and H


class Width(NamedTuple):
    """An MLP with its first `neurons` alone: the loss of the others, and the options of its layers' tiles."""

    neurons: int
    loss: float
    options: dict[str, list[Options]]


def narrower(
    block: nn.Module, mlp: Reordering, statistics: Statistics, method: Method, start: StartFit, processes: ProcessGroup
) -> list[Width]:
    """The widths below the whole, for a block and statistics that are already sorted."""
    weight, inputs = weight_of(block.get_submodule(mlp.consumer)), statistics.inputs[mlp.consumer]
    gradients = statistics.gradients[mlp.consumer]
    # Column j of `whitened` is what neuron j adds to the output that the neurons before it cannot.
    root = cholesky(damped(inputs, method.input_damping)).float()
    whitened = weight @ root
    losses = (whitened * (damped(gradients, method.gradient_damping) @ whitened)).sum(0)

    def width(count: int) -> Width:
        refitted = torch.linalg.solve_triangular(root[:count, :count], whitened[:, :count], upper=False, left=False)
        options = {mlp.consumer: start(refitted, gradients, inputs[:count, :count]).independent_options()}
        for name in mlp.producers:
            whole = weight_of(block.get_submodule(name))
            rows = mlp._replace(order=torch.arange(count, device=whole.device)).rows(len(whole))
            moments = submatrix(statistics.gradients[name], rows), statistics.inputs[name]
            options[name] = start(whole[rows], *moments).independent_options()
        return Width(count, method.narrowing_cost * losses[count:].sum().item(), options)

    return processes.map(width, list(accumulate(cut(mlp.neurons, _STEPS, 8 if mlp.neurons % 64 else 64)[:-1])))


def choose_widths(mlps: Sequence[Sequence[Width]], others: Sequence[Options], budget: float) -> list[Width]:
    """One width for each MLP, at the price that holds them and all other tiles to the budget."""
    widths = [width for mlp in mlps for width in mlp]
    groups = [*([tile for tiles in width.options.values() for tile in tiles] for width in widths), others]
    owners = torch.tensor([number for number, tiles in enumerate(groups) for _ in tiles])
    best_tiles = cheapest([tile for tiles in groups for tile in tiles])
    fixed = torch.tensor([*((VALUES_AN_INDEX * w.neurons, w.loss) for w in widths), (0, 0)], dtype=torch.float64)
    starts = list(accumulate(map(len, mlps), initial=0))

    def at(price: float) -> tuple[list[int], float]:
        values, losses = fixed.index_add(0, owners, torch.stack(best_tiles(price), 1)).T
        costs = (losses + price * values)[:-1].split([len(mlp) for mlp in mlps])
        chosen = [start + int(cost.argmin()) for start, cost in zip(starts, costs, strict=False)]
        return chosen, values[[*chosen, -1]].sum().item()

    return [widths[number] for number in at(least_price(lambda price: at(price)[1] <= budget))[0]]
