"""A trellis-coded layer with int8 activations in plain torch: the definition that the kernels follow."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from blrinfer.formats.rotated import RotatedLayout, rotate
from blrinfer.kernels import reference
from blrinfer.kernels.plan import Plan

MOST_LEVEL = 127
LEAST_RANGE = 1e-30  # so that a token of zeros has a step


def _step(values: Tensor) -> Tensor:
    return values.abs().amax(1, keepdim=True).clamp_min(LEAST_RANGE) / MOST_LEVEL


def run_rounded(plan: Plan, buffers: Sequence[Tensor], stored: Sequence[Any], bias: Tensor | None, _: Tensor) -> None:
    """Fill the last buffer from the first. It works in float32 or wider, as the kernels' exact sums do."""
    layout, (x, y) = cast(RotatedLayout, plan.layout), buffers
    wide = torch.promote_types(x.dtype, torch.float32)
    coded = zip(plan.codecs, stored, plan.factor_shapes, strict=False)
    outer, inner = (codec.decode((codes, scales.to(wide)), shape) for codec, (codes, scales), shape in coded)
    rotated = rotate((x * stored[-1][0]).view(-1, layout.shape[1]).to(wide), layout.rotation)
    step = _step(rotated)
    middle = reference.forward(plan.stages[0].stage, rotated.div_(step).round_().mul_(step), inner)
    parts = middle.split([tile.stored_rank for tile in layout.tiles], 1)  # a dense tile's is a copy of its input
    for row in range(len(layout.heights)):
        kinds = [(tile.kind, part) for tile, part in zip(layout.tiles, parts, strict=True) if tile.row == row]
        if factored := [part.copy_(part.to(x.dtype)) for kind, part in kinds if kind == "low-rank"]:
            own = _step(torch.cat(factored, 1))
            own = torch.maximum(own, step) if any(kind == "dense" for kind, _ in kinds) else own
            for part in factored:
                part.div_(own).round_().mul_(own)
    outputs = reference.forward(plan.stages[1].stage, middle, outer)
    y.view(outputs.shape).copy_(outputs if bias is None else outputs + bias)
