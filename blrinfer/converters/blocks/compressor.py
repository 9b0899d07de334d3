"""Compressing one block: fit its layers in the order they run, reconstruct its output, and encode them."""

import copy

from torch import Tensor, nn

from blrinfer.converters.allocation.budget import Budget
from blrinfer.converters.blocks.coding import Drafts, drafts_on, encode_layers
from blrinfer.converters.blocks.working import WorkingBlock
from blrinfer.converters.calibration.drift import Streams
from blrinfer.converters.calibration.survey import BlockSurvey
from blrinfer.converters.context import Conversion
from blrinfer.converters.methods.packing import pack_fit
from blrinfer.converters.methods.structures import start_fit
from blrinfer.converters.methods.tlr import TLRFit, fit_together, one_tile_if_better
from blrinfer.converters.methods.trellis import draft
from blrinfer.converters.training.reconstruction import Reconstruction
from blrinfer.errors import BlrinferError
from blrinfer.formats.codecs import CODECS
from blrinfer.models.layers import NEURON_ORDER, bias_of, set_dense, weight_of
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.memory import HOST


class BlockCompressor:
    def __init__(self, run: Conversion, budget: Budget, index: int, survey: BlockSurvey, streams: Streams) -> None:
        self.run, self.budget, self.index, self.wiring, self.streams = run, budget, index, survey.wiring, streams
        kept = {mlp.consumer: budget.chosen[index, mlp.consumer] for mlp in survey.mlps}
        self.mlps = [mlp._replace(order=mlp.order[mlp.first(kept[mlp.consumer].neurons).order]) for mlp in survey.mlps]
        self.loss = sum(candidate.loss for candidate in kept.values())  # of pruning, and then of each fit
        self.gradient = streams.gradient
        self.shares = {name: budget.shares[index, name] for name in self.wiring.names}
        self.coded = {name: share for name, share in self.shares.items() if share.bits}  # by the trellis code

    def compress(self) -> dict[str, nn.Module]:
        """Return the block's new layers, by their names within it."""
        work = WorkingBlock(self.run, self.index, self.wiring, self.mlps, self.streams, self.gradient)
        training = Reconstruction(self.run, self.index, self.streams, self.gradient, max(work.rows.values(), default=0))
        layers, drafts = self._fit_and_train(work, training) if self._trains_tiles(work.source_weights) else ({}, {})
        if self.coded:
            weights = encode_layers(work, self.coded, drafts)
            work.drop_teachers()
            training.improve_scales(work.without(weights), weights, sum(share.loss for share in self.shares.values()))
            for name, weight in weights.items():
                layers[name] = self._checked(
                    name, CompressedLinear(weight, self._bias(name, work.block.get_submodule(name)))
                )
        for mlp in self.mlps:
            layers[mlp.consumer].register_buffer(NEURON_ORDER, mlp.order.int())
        return layers

    def _trains_tiles(self, weights: int) -> bool:
        """Return whether the tiles take a pass before the trellis code's. It has little to mend if few are cut."""
        if self.coded.keys() != self.shares.keys():
            return True
        return sum(share.values for share in self.coded.values()) < self.run.config.method.trained_below * weights

    def _fit_and_train(self, work: WorkingBlock, training: Reconstruction) -> tuple[dict[str, nn.Module], Drafts]:
        """Return the layers that are finished, and the tiles of those that are yet to be trellis coded."""
        fits, layers, drafts = self._fit_layers(work), {}, Drafts()
        work.drop_teachers()
        if not self.coded:
            work.hessians.clear()
        training.improve(work.without(fits), fits, self.loss)
        for name in list(fits):
            (fit := fits.pop(name)).move(self.run.device)
            if name in self.coded:
                drafts[name] = drafts_on(self.run.shelf, draft(fit))
            else:
                layers[name] = self._pack(name, work.block.get_submodule(name), fit)
            if self.coded:
                work.set_weight(name, fit.weight)
        if self.coded:
            work.follow_itself()
            for name, layer in layers.items():
                stored = layer.compressed_weight.to_dense() if isinstance(layer, CompressedLinear) else weight_of(layer)
                work.set_weight(name, stored.float())
        return layers, drafts

    def _fit_layers(self, work: WorkingBlock) -> dict[str, TLRFit]:
        """Give the block the fitted weights, and return the fits, which rest on the host unless there is room."""
        fits, hidden_size = {}, self.run.adapter.hidden_size
        rest = self.run.device if self.run.keep_fits_on_device else HOST

        def start(names: list[str]) -> dict[str, TLRFit]:
            (targets, hessian), group = work.targets(names), {}
            for name, target in targets.items():
                group[name] = start_fit(work.config(names[0]), hidden_size, target, work.fishers.get(name), hessian)
                if (fisher := work.fishers.pop(name, None)) is not None and name in self.coded:
                    work.fishers[name] = fisher.to(rest)
                del fisher
                if len(names) > 1:
                    group[name].rest_on(self.run.shelf)
            return group

        for names in work.groups:
            for name, fit in self._fit_group(start(names)).items():
                work.set_weight(name, fit.weight)
                with fit.at_work():
                    self.loss += fit.finish()
                    fit.rest_on(rest)
                fits[name] = fit
        return fits

    def _fit_group(self, group: dict[str, TLRFit]) -> dict[str, TLRFit]:
        """Fit layers that read one input. Under global allocation, those of one codec trade values."""
        config, budget, pools = self.run.config, self.budget, dict[str, list[str]]()
        sweeps = config.method.sweeps if config.calibrates else 1
        for name, fit in group.items():
            fit.codec = CODECS[self.shares[name].encoding.codec]
            if name not in self.coded:
                pools.setdefault(fit.codec.name if config.global_allocation else name, []).append(name)
            elif self.coded[name].truncates:
                fit.settle(self.coded[name].ranks, sweeps)
        for names in pools.values():
            ranks, values = budget.draw([(self.index, name) for name in names])
            multiplier = fit_together([group[name] for name in names], ranks, values, sweeps)
            if config.chooses_grid and config.tensor_parallel == 1:
                group |= {name: one_tile_if_better(group[name], multiplier) for name in names}
                if not budget.undrawn and all(len(group[name].whiteners) == 1 for name in names):
                    # No later layer can use what one tile saves over strips, so it goes into rank here.
                    fit_together([group[name] for name in names], [], values, sweeps=1)
            for name in names:
                budget.spend((self.index, name), sum(group[name].values))
        return group

    def _pack(self, name: str, dense: nn.Module, fit: TLRFit) -> nn.Module:
        """Return the new layer, in the stored type. One that gains nothing stays dense."""
        dtype, bias = self.run.adapter.stored_dtype(self.index, name), self._bias(name, dense)
        weight = None if fit.is_dense and not fit.codec.quantized else pack_fit(fit, dtype)
        if weight is not None and (fit.codec.quantized or weight.layout.values < fit.weight.numel()):
            layer: nn.Module = CompressedLinear(weight, bias)
            values = weight.layout.values
        else:
            layer, values = copy.deepcopy(dense), fit.weight.numel()
            set_dense(layer, fit.weight.to(dtype), bias)
        self.budget.spend((self.index, name), values - sum(fit.values))
        return self._checked(name, layer)

    def _bias(self, name: str, dense: nn.Module) -> Tensor | None:
        bias = bias_of(dense)
        return (
            None
            if bias is None
            else bias.to(self.run.device, self.run.adapter.stored_dtype(self.index, name), copy=True)
        )

    def _checked(self, name: str, layer: nn.Module) -> nn.Module:
        if not all(parameter.isfinite().all() for parameter in layer.parameters()):
            dtype = self.run.adapter.stored_dtype(self.index, name)
            raise BlrinferError(f"the fit of {self.run.adapter.record_name(self.index, name)} is not finite in {dtype}")
        return layer
