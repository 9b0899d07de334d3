"""The last pass, for one block: fit its layers in the order they run, refine them together, and pack them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner
from blrinfer.converters.drift import Streams, corrected, drift_moments
from blrinfer.converters.refine import epochs_for, refine
from blrinfer.converters.settings import Settings
from blrinfer.converters.spending import Spender
from blrinfer.converters.statistics import backward_pass, moment
from blrinfer.converters.structures import start_fit
from blrinfer.converters.survey import BlockSurvey
from blrinfer.converters.tiles import LayerFit
from blrinfer.converters.whitening import Root, damped
from blrinfer.errors import BlrinferError
from blrinfer.models.layers import NEURON_ORDER, bias_of, free_parameter, set_dense, weight_of
from blrinfer.models.memory import HOST


@dataclass
class Fitter:
    """What stays the same from block to block."""

    runner: Runner
    spender: Spender

    @property
    def settings(self) -> Settings:
        return self.spender.settings

    def _store(self, index: int, block: nn.Module, fits: dict[str, LayerFit]) -> dict[str, nn.Module]:
        return self.spender.store(block, fits, f"{self.runner.prefix}.{index}.")

    def without_data(self, index: int, survey: BlockSurvey) -> dict[str, nn.Module]:
        block = self.runner.block(index)
        fits: dict[str, LayerFit] = {}
        for name in survey.wiring.names:
            fit = start_fit(self.settings, self.runner.hidden_size, weight_of(block.get_submodule(name)), None, None)
            fits |= self.spender.fit(index, {name: fit}, sweeps=1)
        return self._store(index, block, fits)

    def calibrated(self, index: int, survey: BlockSurvey, streams: Streams, gradient: Tensor) -> dict[str, nn.Module]:
        """The block's new layers. `gradient` is the loss's at its output."""
        runner, method = self.runner, self.settings.method
        block, fits, loss = self._fit_layers(index, survey, streams, gradient)
        for name in fits:
            free_parameter(block.get_submodule(name).weight)  # type: ignore[arg-type]
        if fits and epochs_for(method, runner.windows_in(gradient) * gradient.shape[1], runner.hidden_size):
            self._require_agreement(fits)
            loss += survey.narrowing_loss
            refine(runner, index, block, fits, loss, streams, self._metric(gradient), self.settings)
        layers = self._store(index, block, fits)
        for reordering in survey.reorderings:
            layers[reordering.consumer].register_buffer(NEURON_ORDER, reordering.order.int())
        return layers

    def _fit_layers(
        self, index: int, survey: BlockSurvey, streams: Streams, gradient: Tensor
    ) -> tuple[nn.Module, dict[str, LayerFit], float]:
        """The block with the fitted weights, the fits, which rest on the host, and the sum of their losses."""
        runner, method, wiring = self.runner, self.settings.method, survey.wiring
        dense = runner.block(index)
        statistics = backward_pass(
            runner, index, dense, wiring, streams.dense_input, gradient, with_inputs=not method.correct_drift
        )[0]
        reordered = runner.copy(dense)
        for reordering in survey.reorderings:
            reordering.apply(reordered)
            reordering.apply_to(statistics)
        block, producers = runner.copy(reordered), [reordering.producers for reordering in survey.reorderings]

        def started(names: list[str]) -> dict[str, LayerFit]:
            targets = {name: weight_of(reordered.get_submodule(name)) for name in names}
            # The two streams send different tokens to an expert, so its drift cannot be measured.
            if method.correct_drift and names not in wiring.routed:
                # An MLP's last layer aims at the output of all neurons, those that are left out too.
                blocks = (reordered if names in producers else dense, block)
                inputs, errors = drift_moments(runner, index, blocks, streams, names, names == [wiring.residual])
                targets = {n: corrected(w, inputs, errors.pop(n), method.input_damping) for n, w in targets.items()}
            else:
                inputs = statistics.inputs[names[0]]
            start = partial(start_fit, self.settings, runner.hidden_size)
            return {
                n: start(w, statistics.gradients.pop(n), inputs, survey.storages.get(n)) for n, w in targets.items()
            }

        fits, loss = {}, 0.0
        for names in wiring.routed + wiring.groups:
            for name, fit in self.spender.fit(index, started(names), method.sweeps).items():
                layer = block.get_submodule(name)
                set_dense(layer, fit.weight, bias_of(layer))
                loss += fit.settle()
                fit.move(HOST)
                fits[name] = fit
        return block, fits, loss

    def _metric(self, gradient: Tensor) -> Tensor:
        """A root of G at the block's output."""
        runner, method = self.runner, self.settings.method
        metric = torch.eye(runner.hidden_size, device=runner.device)
        if method.two_sided:
            metric.zero_()
            for (part,) in runner.batches(gradient):
                metric += moment(part, part, runner.scratch_dtype)
            runner.average([metric], gradient)
        return Root.of(damped(metric, method.gradient_damping)).lower

    def _require_agreement(self, fits: dict[str, LayerFit]) -> None:
        """Each process has made the same fit from the same sums. If not, their gradients could not be added."""
        if self.runner.processes.size > 1:
            sums = [tile.left.sum().item() for fit in fits.values() for tile in fit.tiles if tile is not None]
            if any(theirs != sums for theirs in self.runner.processes.all_gather(sums)):
                raise BlrinferError("the processes' fits differ; give them all one kind of device, and one torch")
