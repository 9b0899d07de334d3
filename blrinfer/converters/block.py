"""Compressing one block: fit its layers in the order they run, reconstruct its output, and pack them."""

import copy

from torch import nn

from blrinfer.converters.allocation.budget import Budget
from blrinfer.converters.calibration.drift import Streams, corrected, drift_moments
from blrinfer.converters.calibration.statistics import block_statistics
from blrinfer.converters.calibration.survey import BlockSurvey
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.packing import pack_fit
from blrinfer.converters.methods.structures import start_fit
from blrinfer.converters.methods.tlr import TLRFit, fit_together, one_tile_if_better
from blrinfer.converters.training.reconstruction import Reconstruction
from blrinfer.errors import BlrinferError
from blrinfer.formats.codecs import CODECS
from blrinfer.models.layers import NEURON_ORDER, bias_of, free_parameter, set_dense, weight_of
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.memory import HOST


class BlockCompressor:
    def __init__(self, run: Conversion, budget: Budget, index: int, survey: BlockSurvey, streams: Streams) -> None:
        self.run, self.budget, self.index, self.wiring, self.streams = run, budget, index, survey.wiring, streams
        kept = {mlp.consumer: budget.chosen[index, mlp.consumer] for mlp in survey.mlps}
        self.mlps = [mlp._replace(order=mlp.order[: kept[mlp.consumer].neurons]) for mlp in survey.mlps]
        self.loss = sum(candidate.loss for candidate in kept.values())  # of pruning, and then of each fit
        self.gradient = run.scratch.load_stream(f"gradient-{index}", run.adapter.home)
        self.corrects_drift = run.config.method.correct_drift and run.config.calibrates

    def compress(self) -> dict[str, nn.Module]:
        """Return the block's new layers, by their names within it."""
        block, fits, tokens = self._fit_layers()
        for name in fits:
            free_parameter(block.get_parameter(f"{name}.weight"))
        Reconstruction(self.run, self.index, self.streams, self.gradient, tokens).improve(block, fits, self.loss)
        layers = {name: self._pack(name, block.get_submodule(name), fits.pop(name)) for name in list(fits)}
        for mlp in self.mlps:
            layers[mlp.consumer].register_buffer(NEURON_ORDER, mlp.order.int())
        return layers

    def _fit_layers(self) -> tuple[nn.Module, dict[str, TLRFit], int]:
        """Return the block with the fitted weights, the fits, which rest on the host, and the rows of calibration."""
        run, index, wiring = self.run, self.index, self.wiring
        dense, passes = run.adapter.block(index), (self.streams.dense_input, self.gradient)
        statistics = block_statistics(run, index, dense, wiring, passes, hessians=not self.corrects_drift)[0]
        pruned = run.adapter.copy(dense)
        for mlp in self.mlps:
            mlp.apply(pruned)
            mlp.apply_to(statistics.fishers, statistics.hessians)
        block, fits = run.adapter.copy(pruned), {}

        def start(names: list[str]) -> dict[str, TLRFit]:
            targets = {name: weight_of(pruned.get_submodule(name)) for name in names}
            config, hessian = run.config_for(statistics.rows.get(names[0], 0)), statistics.hessians.get(names[0])
            # The two streams send different tokens to an expert, so its drift cannot be measured.
            if self.corrects_drift and names not in wiring.experts:
                # An MLP's last layer aims at the output of all neurons, the pruned ones too.
                blocks = pruned if any(names == mlp.producers for mlp in self.mlps) else dense, block
                hessian, errors = drift_moments(run, index, blocks, self.streams, names, names == [wiring.residual])
                damping = config.method.hessian_damping
                targets = {name: corrected(own, hessian, errors.pop(name), damping) for name, own in targets.items()}
            return {
                name: start_fit(config, run.adapter.hidden_size, target, statistics.fishers.pop(name, None), hessian)
                for name, target in targets.items()
            }

        for names in wiring.experts + wiring.groups:
            for name, fit in self._fit_group(start(names)).items():
                set_dense(layer := block.get_submodule(name), fit.weight, bias_of(layer))
                self.loss += fit.finish()
                fit.move(HOST)
                fits[name] = fit
        return block, fits, max(statistics.rows.values(), default=0)

    def _fit_group(self, group: dict[str, TLRFit]) -> dict[str, TLRFit]:
        """Fit layers that read one input. Under global allocation, those of one codec trade values."""
        config, budget, pools = self.run.config, self.budget, dict[str, list[str]]()
        for name, fit in group.items():
            fit.codec = CODECS[budget.shares[self.index, name].encoding.codec]
            pools.setdefault(fit.codec.name if config.global_allocation else name, []).append(name)
        for names in pools.values():
            ranks, values = budget.draw([(self.index, name) for name in names])
            sweeps = config.method.sweeps if config.calibrates else 1
            multiplier = fit_together([group[name] for name in names], ranks, values, sweeps)
            if config.chooses_grid:
                group |= {name: one_tile_if_better(group[name], multiplier) for name in names}
                if not budget.undrawn and all(len(group[name].whiteners) == 1 for name in names):
                    # No later layer can use what one tile saves over strips, so it goes into rank here.
                    fit_together([group[name] for name in names], [], values, sweeps=1)
            for name in names:
                budget.spend((self.index, name), sum(group[name].values))
        return group

    def _pack(self, name: str, dense: nn.Module, fit: TLRFit) -> nn.Module:
        """Return the new layer, in the stored type. One that gains nothing stays dense."""
        dtype = self.run.adapter.stored_dtype(self.index, name)
        fit.move(self.run.device)
        bias = None if (old := bias_of(dense)) is None else old.to(dtype, copy=True)
        weight = None if fit.is_dense and not fit.codec.quantized else pack_fit(fit, dtype)
        if weight is not None and (fit.codec.quantized or weight.layout.values < fit.weight.numel()):
            layer: nn.Module = CompressedLinear(weight, bias)
            values = weight.layout.values
        else:
            layer, values = copy.deepcopy(dense), fit.weight.numel()
            set_dense(layer, fit.weight.to(dtype), bias)
        self.budget.spend((self.index, name), values - sum(fit.values))
        if not all(parameter.isfinite().all() for parameter in layer.parameters()):
            raise BlrinferError(f"the fit of {self.run.adapter.record_name(self.index, name)} is not finite in {dtype}")
        return layer
