"""The sensitivity survey: forward, then backward, a block at a time, to find each tile's rate-distortion curve."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.converters.allocation.solver import Candidate, Encoding, Options
from blrinfer.converters.calibration.statistics import Statistics, block_statistics
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.pruning import NeuronOrder, PrunedConsumer, sorted_mlps
from blrinfer.converters.methods.rates import encoding
from blrinfer.converters.methods.sharding import plan_shards
from blrinfer.converters.methods.structures import start_fit
from blrinfer.converters.methods.whitening import submatrix
from blrinfer.errors import BlrinferError, is_out_of_memory, option
from blrinfer.models.adapter import Stream
from blrinfer.models.layers import bias_of, set_dense, shape_of, weight_of
from blrinfer.models.tracing import Wiring

# From a sample's outputs and its index among all processes' samples, to the loss's gradient at the first outputs.
LossGradient = Callable[[list[Tensor], int], list[Tensor]]


class BlockSurvey(NamedTuple):
    wiring: Wiring
    mlps: list[NeuronOrder]
    units: dict[str, list[Candidate]]  # each sorted MLP under its last layer's name, and all other layers under ""
    sizes: dict[str, int]  # the values of the layers that a recipe gives a rank
    starved: list[str]  # the layers of experts that calibration hardly reached


class _Surveyor:
    def __init__(self, run: Conversion, index: int) -> None:
        self.run, self.index, self.block = run, index, run.adapter.block(index)
        self.hidden: Stream = run.scratch.load_stream(f"input-{index}", run.adapter.home)
        self.wiring = run.adapter.wiring(index, self.block, self.hidden, run.config.recipe.selects)
        self.groups = self.wiring.experts + self.wiring.groups
        self.shards = plan_shards(self.block, self.groups, run.adapter.hidden_size, run.config.tensor_parallel)

    def _statistics(self) -> Statistics:
        run, index = self.run, self.index
        gradient = run.scratch.load_stream(f"gradient-{index}", run.adapter.home)
        statistics, gradient = block_statistics(run, index, self.block, self.wiring, (self.hidden, gradient), True)
        for name, fisher in statistics.fishers.items():
            if not statistics.hessians[name].diagonal().isfinite().all():
                raise BlrinferError(
                    f"the dense model's values are not finite at {run.adapter.record_name(index, name)}"
                )
            if not fisher.diagonal().isfinite().all():
                raise BlrinferError(
                    f"the dense model's gradients overflow at {run.adapter.record_name(index, name)}, as they do if a "
                    f"window starts with a token whose embedding is zero; try another {option('seed')}"
                )
        if index - 1 in run.adapter.indices:
            run.scratch.save_stream(f"gradient-{index - 1}", gradient)
        return statistics

    def _same_output(self, block: nn.Module, mlp: NeuronOrder) -> bool:
        """Return whether the block keeps its output under the order, beside what it adds to its input."""
        adapter = self.run.adapter
        mlp.apply(trial := adapter.copy(self.block))
        before = adapter.run(self.index, block, [0], hidden := adapter.load(self.hidden, [0]).float())
        try:
            change = (adapter.run(self.index, trial, [0], hidden) - before).norm(dim=-1) / (before - hidden).norm(
                dim=-1
            )
        except RuntimeError as error:  # the model's code relies on the width
            if is_out_of_memory(error):
                raise
            return False
        return self.run.processes.all_gather(bool(change.nan_to_num().mean() < (1e-2 if adapter.half else 1e-3)))[0]

    def _sort_neurons(self) -> list[NeuronOrder]:
        """Sort the block's MLPs and their statistics. A model that runs whole may expose its neurons, so it is not."""
        config, statistics, done = self.run.config, self.statistics, []
        shapes = (shape_of(self.block.get_submodule(name)) for name in self.wiring.names)
        tilings = (config.tiling(*shape, self.run.adapter.hidden_size) for shape in shapes)
        useful = config.prunes or any(len(tiling.heights) * len(tiling.widths) > 1 for tiling in tilings)
        if useful and config.truncates and config.calibrates and self.run.adapter.path(self.index):
            moments = statistics.fishers, statistics.hessians
            for mlp in list(sorted_mlps(self.block, self.wiring.groups, *moments, config.tensor_parallel)):
                if self._same_output(self.block, mlp):
                    mlp.apply(self.block)
                    mlp.apply_to(*moments)
                    done.append(mlp)
        return done

    def _encodings(self, name: str, weight: Tensor, *moments: Tensor | None) -> tuple[list[Encoding], int | None]:
        """Return a layer's options under each codec, and its size if a recipe gives it a rank."""
        adapter, config = (
            self.run.adapter,
            self.run.config_for(self.statistics.rows.get(name, 0), self.shards.get(name)),
        )
        spectra = (fit := start_fit(config, adapter.hidden_size, weight, *moments)).spectra()
        itemsize = adapter.stored_dtype(self.index, name).itemsize
        encodings = [encoding(fit, spectra, codec, itemsize) for codec in config.codecs]
        rank = config.recipe.rank_of(adapter.record_name(self.index, name))
        return encodings, rank and fit.values_at(rank)

    def _pruned(self, mlp: NeuronOrder) -> list[Candidate]:
        """Return the MLP at each smaller width, if pruning neurons is the same as ignoring them."""
        fishers, hessians, half = self.statistics.fishers, self.statistics.hessians, mlp.first(mlp.neurons // 2)
        weight = weight_of(layer := (ignoring := self.run.adapter.copy(self.block)).get_submodule(last := mlp.consumer))
        set_dense(layer, weight * torch.isin(torch.arange(mlp.neurons), half.order).to(weight.device), bias_of(layer))
        if not self._same_output(ignoring, half):  # as where they are normalised together
            return []
        del ignoring, layer
        method = self.run.config_for(self.statistics.rows[last]).method
        consumer = PrunedConsumer(weight, fishers[last], hessians[last], method, mlp.shards)

        def candidate(count: int) -> Candidate:
            layers, kept = {}, mlp.first(count)
            for name in mlp.producers:
                rows = kept.rows(len(whole := weight_of(self.block.get_submodule(name)))).to(whole.device)
                layers[name] = self._encodings(name, whole[rows], submatrix(fishers[name], rows), hessians[name])[0]
            hessian = submatrix(hessians[last], kept.order) if mlp.shards > 1 else hessians[last][:count, :count]
            layers[last] = self._encodings(last, consumer.weight(count), fishers[last], hessian)[0]
            return Candidate(layers, count, consumer.loss(count), [mlp.producers])

        return self.run.processes.map(candidate, mlp.widths())

    def survey(self) -> BlockSurvey:
        statistics = self.statistics = self._statistics()
        mlps, names, units = self._sort_neurons(), self.wiring.names, {}

        def whole(name: str) -> tuple[list[Encoding], int | None]:
            weight = weight_of(self.block.get_submodule(name))
            return self._encodings(name, weight, statistics.fishers.get(name), statistics.hessians.get(name))

        found = dict(zip(names, self.run.processes.map(whole, names), strict=True))
        others = {name: encodings for name, (encodings, _) in found.items()}
        for mlp in mlps:
            layers = {name: others.pop(name) for name in (*mlp.producers, mlp.consumer)}
            unpruned = Candidate(layers, mlp.neurons, groups=[mlp.producers])
            units[mlp.consumer] = [unpruned, *(self._pruned(mlp) if self.run.config.prunes else ())]
        sizes = {name: size for name, (_, size) in found.items() if size}
        units = {"": [Candidate(others, groups=self.groups)], **units}
        return BlockSurvey(self.wiring, mlps, units, sizes, statistics.starved)


def forward_pass(run: Conversion, loss_gradient: LossGradient, description: str) -> None:
    """Save the stream at each block's input, and the loss's gradient at the last one's output."""
    adapter, hidden = run.adapter, run.adapter.embed()
    for index in run.track(adapter.indices, description):
        run.scratch.save_stream(
            f"input-{index}", adapter.stream(x.to(run.compute_dtype) for _, x in adapter.batches(hidden))
        )
        hidden = adapter.run_all(index, adapter.block(index), hidden)
        if adapter.path(index) and not all(part.isfinite().all() for _, part in adapter.batches(hidden)):
            raise BlrinferError(f"the dense model's block {index} gives values that are not finite")

    def backward(number: int) -> Tensor:
        with torch.enable_grad():
            outputs = adapter.outputs([number], last := adapter.load(hidden, [number]).detach().requires_grad_())
        outputs = [output for output in outputs if output.requires_grad]
        gradients = loss_gradient([own.detach() for own in outputs], number * run.processes.size + run.processes.rank)
        return torch.autograd.grad(outputs[: len(gradients)], last, gradients)[0].to(run.compute_dtype)

    gradient = adapter.stream(map(backward, range(len(hidden) * run.config.calibrates)))
    run.scratch.save_stream(f"gradient-{adapter.indices[-1]}", gradient)


def survey(run: Conversion, loss_gradient: LossGradient) -> list[BlockSurvey]:
    """Survey every block. The gradient at each one's output stays on disk, for the fit's Fisher matrices."""
    indices = run.adapter.indices
    if not run.scratch.done(step := f"forward-{indices[0]}" if indices[0] else "forward"):
        forward_pass(run, loss_gradient, "Survey, forward")
        run.scratch.save(step)
    with run.adapter.without_embeddings():
        for index in run.track(
            [n for n in reversed(indices) if not run.scratch.done(f"survey-{n}")], "Survey, backward"
        ):
            run.scratch.save(f"survey-{index}", _Surveyor(run, index).survey())
            run.scratch.drop_stream(f"input-{index}")
    classes = (BlockSurvey, Wiring, NeuronOrder, Candidate, Encoding, Options)
    return [run.scratch.load(f"survey-{index}", classes) for index in indices]
