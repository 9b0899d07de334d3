"""The last pass, for one block: fit its layers in the order they run, refine them together, and pack them."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner
from blrinfer.converters.budget import Budget
from blrinfer.converters.drift import Streams, corrected, drift_moments
from blrinfer.converters.refine import epochs_for, refine
from blrinfer.converters.settings import Settings
from blrinfer.converters.statistics import backward_pass, moment
from blrinfer.converters.storing import packed
from blrinfer.converters.survey import BlockSurvey, start_fit
from blrinfer.converters.tiles import LayerFit, fit_together, whole_if_better
from blrinfer.converters.whitening import Root, damped
from blrinfer.errors import BlrinferError
from blrinfer.models.layer import TLRLinear
from blrinfer.models.walk import NEURON_ORDER, bias_of, set_dense, weight_of


@dataclass
class Fitter:
    """What stays the same from block to block."""

    runner: Runner
    settings: Settings
    budget: Budget
    dtype: torch.dtype  # of the stored values

    def _fit_group(self, index: int, fits: dict[str, LayerFit], sweeps: int) -> dict[str, LayerFit]:
        ranks, values = self.budget.draw(index, list(fits))
        price = fit_together(list(fits.values()), ranks, values, sweeps)
        if self.settings.chooses_grid:
            fits = {name: whole_if_better(fit, price) for name, fit in fits.items()}
            if self.budget.all_drawn and all(len(fit.frames) == 1 for fit in fits.values()):
                # No later layer can use what one tile saves over strips, so it goes into rank here.
                fit_together(list(fits.values()), [], values, sweeps=1)
        self.budget.spend(sum(sum(fit.values) for fit in fits.values()))
        return fits

    def _store(self, index: int, block: nn.Module, fits: dict[str, LayerFit]) -> dict[str, nn.Module]:
        """The block's new layers, in the stored type. A layer that gains nothing stays dense."""
        layers: dict[str, nn.Module] = {}
        for name, fit in fits.items():
            dense = block.get_submodule(name)
            bias = None if (old := bias_of(dense)) is None else old.to(self.dtype, copy=True)
            matrix = None if fit.is_dense else packed(fit, self.dtype)
            if matrix is None or matrix.layout.values >= fit.weight.numel():
                layers[name], values = copy.deepcopy(dense), fit.weight.numel()
                set_dense(layers[name], fit.weight.to(self.dtype), bias)
            else:
                layers[name], values = TLRLinear(matrix, bias), matrix.layout.values
            self.budget.spend(values - sum(fit.values))
            if not all(parameter.isfinite().all() for parameter in layers[name].parameters()):
                raise BlrinferError(f"the fit of {self.runner.prefix}.{index}.{name} is not finite in {self.dtype}")
        return layers

    def without_data(self, index: int, survey: BlockSurvey) -> dict[str, nn.Module]:
        block = self.runner.block(index)
        fits: dict[str, LayerFit] = {}
        for name in survey.wiring.names:
            fit = start_fit(self.settings, self.runner.hidden_size, weight_of(block.get_submodule(name)), None, None)
            fits |= self._fit_group(index, {name: fit}, sweeps=1)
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
            # Without a global price, the layers of a group must not trade values either.
            for pool in [group] if method.global_price else [{name: fit} for name, fit in group.items()]:
                fits |= self._fit_group(index, pool, method.sweeps)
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
