"""The last pass, for one block: fit its layers in the order they run, refine them together, and pack them."""

from dataclasses import dataclass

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
from blrinfer.models.walk import NEURON_ORDER, bias_of, set_dense, weight_of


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

    def calibrated(
        self, index: int, survey: BlockSurvey, dense_input: Tensor, hidden: Tensor, gradient: Tensor
    ) -> tuple[dict[str, nn.Module], Tensor]:
        """The block's new layers, and the dense block's output.

        `hidden` is what the compressed blocks before it give, and `gradient` the loss's at its output.
        """
        runner, method, wiring = self.runner, self.settings.method, survey.wiring
        dense = runner.block(index)
        statistics, dense_output, _ = backward_pass(
            runner, index, dense, wiring, dense_input, gradient, with_inputs=not method.correct_drift
        )
        streams, reordered = Streams(dense_input, dense_output, hidden), runner.copy(dense)
        for reordering in survey.reorderings:
            reordering.apply(reordered)
            reordering.apply_to(statistics)
        block, producers = runner.copy(reordered), [reordering.producers for reordering in survey.reorderings]

        fits: dict[str, LayerFit] = {}
        for names in wiring.groups:
            targets = {name: weight_of(reordered.get_submodule(name)) for name in names}
            if method.correct_drift:
                # An MLP's last layer aims at the output of all neurons, those that are left out too.
                blocks = (reordered if names in producers else dense, block)
                inputs, errors = drift_moments(runner, index, blocks, streams, names, names == [wiring.residual])
                targets = {n: corrected(w, inputs, errors[n], method.input_damping) for n, w in targets.items()}
            else:
                inputs = statistics.inputs[names[0]]
            group = {
                name: start_fit(self.settings, runner.hidden_size, target, statistics.gradients.pop(name), inputs)
                for name, target in targets.items()
            }
            fits |= self.spender.fit(index, group, method.sweeps)
            for name in names:
                layer = block.get_submodule(name)
                set_dense(layer, fits[name].weight, bias_of(layer))

        if fits and epochs_for(method, hidden):
            metric = moment(gradient, gradient, runner.scratch_dtype) / gradient.shape[:2].numel()
            if not method.two_sided:
                metric = torch.eye(len(metric), device=runner.device)
            root = Root.of(damped(metric, method.gradient_damping)).lower
            loss = survey.narrowing_loss + sum(fit.loss() for fit in fits.values())
            refine(runner, index, block, fits, loss, streams, root, self.settings)

        layers = self._store(index, block, fits)
        for reordering in survey.reorderings:
            layers[reordering.consumer].register_buffer(NEURON_ORDER, reordering.order.int())
        return layers, dense_output
