"""Fitting layers within their share of the budget, and making the modules that store them."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

from blrinfer.converters.budget import Budget
from blrinfer.converters.settings import Settings
from blrinfer.converters.structures import as_weight, structure_of
from blrinfer.converters.tiles import LayerFit, fit_together, whole_if_better
from blrinfer.errors import BlrinferError
from blrinfer.formats.quantized import FLOAT, bytes_a_value
from blrinfer.models.layers import bias_of, set_dense, weight_of
from blrinfer.models.linear import CompressedLinear


@dataclass
class Spender:
    settings: Settings
    budget: Budget
    dtype: torch.dtype  # of the stored values

    def fit(self, index: int, group: dict[str, LayerFit], sweeps: int) -> dict[str, LayerFit]:
        """Fit layers of a block that read one input. They trade values only at a global price, and in one storage."""
        pools: dict[str, dict[str, LayerFit]] = {}
        for name, fit in group.items():
            pools.setdefault(fit.storages[0] if self.settings.global_price else name, {})[name] = fit
        return {name: fit for pool in pools.values() for name, fit in self._fit_pool(index, pool, sweeps).items()}

    def _cost(self, fit: LayerFit) -> float:
        return bytes_a_value(fit.storages[0], self.dtype.itemsize)

    def _fit_pool(self, index: int, fits: dict[str, LayerFit], sweeps: int) -> dict[str, LayerFit]:
        cost = self._cost(next(iter(fits.values())))
        ranks, values = self.budget.draw(index, list(fits), cost)
        price = fit_together(list(fits.values()), ranks, values, sweeps)
        if self.settings.chooses_grid:
            fits = {name: whole_if_better(fit, price) for name, fit in fits.items()}
            if self.budget.all_drawn and all(len(fit.frames) == 1 for fit in fits.values()):
                # No later layer can use what one tile saves over strips, so it goes into rank here.
                fit_together(list(fits.values()), [], values, sweeps=1)
        self.budget.spend(sum(sum(fit.values) for fit in fits.values()), cost)
        return fits

    def store(self, block: nn.Module, fits: dict[str, LayerFit], prefix: str) -> dict[str, nn.Module]:
        """The block's new layers, in the stored type. A layer that gains nothing stays dense. It empties `fits`."""
        layers: dict[str, nn.Module] = {}
        structure = structure_of(self.settings)
        for name in list(fits):
            dense, fit = block.get_submodule(name), fits.pop(name)
            fit.move(weight_of(dense).device)
            bias = None if (old := bias_of(dense)) is None else old.to(self.dtype, copy=True)
            floats = fit.storages[0] == FLOAT
            matrix = None if floats and fit.is_dense else structure.pack(fit, self.dtype)
            if matrix is None or (floats and matrix.layout.values >= fit.weight.numel()):
                layers[name], values = copy.deepcopy(dense), fit.weight.numel()
                set_dense(layers[name], fit.weight.to(self.dtype), bias)
            else:
                weight = as_weight(matrix, self.settings.structure == "monarch" and not fit.is_dense)
                layers[name], values = CompressedLinear(weight, bias), matrix.layout.values
            self.budget.spend(values - sum(fit.values), self._cost(fit))
            if not all(parameter.isfinite().all() for parameter in layers[name].parameters()):
                raise BlrinferError(f"the fit of {prefix}{name} is not finite in {self.dtype}")
        return layers
