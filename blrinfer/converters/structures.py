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
from blrinfer.formats.codecs import CODECS
from blrinfer.formats.quantized import QuantizedTLR
from blrinfer.formats.tlr import MonarchLayout
from blrinfer.formats.weight import Weight


def as_weight(matrix: Any, monarch: bool = False) -> Weight:
    layout = MonarchLayout.from_record(matrix.layout.to_record()) if monarch else matrix.layout
    if isinstance(matrix, QuantizedTLR):
        stored = [(matrix.outer, matrix.outer_scales), (matrix.inner, matrix.inner_scales)]
        return Weight(layout, CODECS[matrix.storage.name], stored)
    return Weight.encode(layout, [part for part in matrix if isinstance(part, Tensor)])


class Structure(NamedTuple):
    fit: type[LayerFit]
    pack: Callable[[LayerFit, torch.dtype], Any]


_TLR = Structure(LayerFit, packed)
_OTHERS = {
    "monarch": Structure(MonarchFit, packed),
    "blast": Structure(BlastFit, packed_blast),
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
