"""Each structure's fit, the way to pack its result, and the layer that holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.converters.blast import BlastFit, packed_blast
from blrinfer.converters.monarch import MonarchFit
from blrinfer.converters.settings import Settings
from blrinfer.converters.storing import packed
from blrinfer.converters.tiles import LayerFit
from blrinfer.converters.whitening import damped
from blrinfer.models.linear import BlastLinear, CompressedLinear, MonarchLinear, TLRLinear


class Structure(NamedTuple):
    fit: type[LayerFit]
    pack: Callable[[LayerFit, torch.dtype], Any]
    layer: type[CompressedLinear]


_TLR = Structure(LayerFit, packed, TLRLinear)
_OTHERS = {
    "monarch": Structure(MonarchFit, packed, MonarchLinear),
    "blast": Structure(BlastFit, packed_blast, BlastLinear),
}


def structure_of(settings: Settings) -> Structure:
    return _OTHERS.get(settings.structure, _TLR)


def start_fit(
    settings: Settings,
    hidden_size: int,
    target: Tensor,
    gradients: Tensor | None,
    inputs: Tensor | None,
    storage: str | None = None,
) -> LayerFit:
    """A layer's fit, from its raw moments. A side without one weighs all its channels alike."""
    method, (height, width) = settings.method, target.shape
    if gradients is None or not method.two_sided:
        gradients = torch.eye(height, device=target.device)
    inputs = torch.eye(width, device=target.device) if inputs is None else inputs
    tiling, most = settings.tiling(height, width, hidden_size), method.most_kept if settings.chooses_grid else 1.0
    moments = damped(gradients, method.gradient_damping), damped(inputs, method.input_damping)
    fit = structure_of(settings).fit(target, *moments, tiling, settings.pivots(tiling), most)
    fit.storages = settings.storages if storage is None else (storage,)
    return fit
