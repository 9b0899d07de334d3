"""Trellis coding of a block's layers in the order they run, so that each makes up for the rounding before it."""

from collections.abc import Mapping, Sequence

import torch

from blrinfer.converters.allocation.budget import Share
from blrinfer.converters.blocks.working import WorkingBlock
from blrinfer.converters.methods.structures import damped_fisher, start_fit
from blrinfer.converters.methods.trellis import LayerEncoder, draft, input_scales, rotate_hessian
from blrinfer.converters.methods.whitening import damped
from blrinfer.converters.training.scales import in_float32
from blrinfer.formats.grid import rotation_for
from blrinfer.formats.tlr import Factors
from blrinfer.formats.weight import Weight

Drafts = dict[str, Sequence[Factors | None]]  # by layer, each tile's factors, or None for a dense one


def drafts_on(device: torch.device, tiles: Sequence[Factors | None]) -> list[Factors | None]:
    return [tile and Factors(*(factor.to(device) for factor in tile)) for tile in tiles]


def _encode_group(work: WorkingBlock, shares: Mapping[str, Share], drafts: Drafts) -> dict[str, Weight]:
    adapter, names, weights = work.run.adapter, list(shares), {}
    (targets, hessian), config = work.targets(names), work.config(names[0])
    fitted = {name: work.weight(name) if name in drafts else targets[name] for name in names}
    for name, share in shares.items():
        if name not in drafts and share.truncates:
            fit = start_fit(config, adapter.hidden_size, targets[name], work.fishers[name], hessian)
            fit.settle(share.ranks, config.method.sweeps)
            drafts[name], fitted[name] = drafts_on(work.run.shelf, draft(fit)), fit.weight
            del fit
    hessian = damped(hessian, config.method.hessian_damping, work.run.device)
    tilings = {name: config.tiling(len(own), own.shape[1], adapter.hidden_size) for name, own in fitted.items()}
    rotation = rotation_for(*(width for tiling in tilings.values() for width in tiling.widths))
    scales = input_scales(list(fitted.values()), hessian, rotation, adapter.stored_dtype(work.index, names[0]))
    rotate_hessian(hessian, scales, rotation)
    top = max(max(share.bits) for share in shares.values())
    for name, share in shares.items():
        fisher = damped_fisher(config.method, work.fishers.pop(name), work.run.device)
        encoder = LayerEncoder(targets.pop(name), fitted.pop(name), fisher, hessian, scales, rotation, config.method)
        factors = drafts_on(work.run.device, drafts.pop(name, [None] * len(share.bits)))
        weights[name] = encoder.encode(tilings[name], factors, share.bits, top)
        del encoder, fisher, factors
        work.set_weight(name, in_float32(weights[name]))
    return weights


def encode_layers(work: WorkingBlock, shares: Mapping[str, Share], drafts: Drafts) -> dict[str, Weight]:
    """Return the coded weights, which the block gets too. A layer that has no draft yet is fitted in its turn."""
    weights: dict[str, Weight] = {}
    for group in work.groups:
        if own := {name: shares[name] for name in group if name in shares}:
            weights |= _encode_group(work, own, drafts)
    return weights
