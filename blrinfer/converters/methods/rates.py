"""What a layer's tiles would store and lose under each codec, before any of them is encoded.

The trellis code's loss is its distortion times a geometric mean, since feedback brings the noise down to that. The
other terms allow for what feedback by blocks falls short, most at low rates. They are a regression on 21 layers of
SmolLM2-135M at 1 to 4 bits, and miss a tile's loss by about 15%.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blrinfer.converters.allocation.solver import DENSE, Encoding, Options
from blrinfer.converters.methods.ldlq import distortion
from blrinfer.converters.methods.tlr import TLRFit
from blrinfer.converters.methods.whitening import Whitener
from blrinfer.formats.codecs import Codec
from blrinfer.formats.trellis import BITS, panel_bytes


def _floored(values: Tensor) -> Tensor:
    return values.double() + 1e-6 * values.mean() + 1e-100


def _noise_levels(tile: Tensor, whitener: Whitener) -> tuple[float, float]:
    """Return a dense tile's loss at unit distortion under ideal feedback, and the log of what that feedback gains."""
    squares = tile.square()
    columns = _floored((squares / squares.mean(1, keepdim=True).clamp_min(1e-30)).mean(0))
    rows = _floored((squares / columns.float().clamp_min(1e-30)).mean(1))
    ideal, plain = float(tile.numel()), float(tile.numel())
    for variances, root in ((rows, whitener.left), (columns, whitener.right)):
        ideal *= (variances * root.lower.diagonal().square()).log().mean().exp().item()
        plain *= (variances * root.lower.square().sum(1)).mean().item()
    return ideal, math.log(plain / ideal) if ideal else 0.0


def _at_each_rate(options: Options, squares: Tensor, tile: Tensor, whitener: Whitener, itemsize: int) -> Options:
    """Return a tile's options, whose losses are those of truncation alone, at every rate of the trellis code."""
    (height, width), (ideal, gain) = tile.shape, _noise_levels(tile, whitener)
    values = _floored(squares).sqrt()
    logs, sums, energies = (own.cumsum(0).tolist() for own in (values.log(), values, values.square()))
    found = []
    for rank, count, loss in zip(options.ranks, options.values.tolist(), options.losses.tolist(), strict=True):
        for bits in BITS if rank else (0,):
            if rank == DENSE:
                noise, size = 0.87 * ideal * math.exp(gain * (0.29 + 0.71 * 4**-bits)), panel_bytes(height, width, bits)
            elif rank:
                mixed = math.exp(logs[rank - 1] / rank) * sums[rank - 1]
                noise = 1.18 * mixed**0.64 * ideal**0.26 * energies[rank - 1] ** 0.1 * math.exp(4**-bits)
                size = panel_bytes(height, rank, bits) + panel_bytes(rank, width, bits) + rank * itemsize
            else:
                noise, size = 0.0, 0
            found.append((rank, bits, (count, loss + distortion(bits) * noise, size)))
    counts, losses, sizes = torch.tensor([own for _, _, own in found], dtype=torch.float64).T.contiguous()
    return Options([rank for rank, _, _ in found], counts, losses, [bits for _, bits, _ in found], sizes)


def encoding(fit: TLRFit, spectra: Sequence[Tensor], codec: Codec, itemsize: int) -> Encoding:
    """Return the options of a layer's tiles under a codec, in a model whose type has that size."""
    tiles = fit.options(spectra, codec)
    if codec.searched:
        every = zip(tiles, spectra, fit.whiteners, strict=True)
        tiles = [_at_each_rate(tile, squares, fit.target[own.span], own, itemsize) for tile, squares, own in every]
        return Encoding(codec.name, 0.0, tiles, itemsize * sum(fit.target.shape))  # a scale for each output and input
    width = codec.bytes_per_value(itemsize)
    last_group = math.ceil(width * (getattr(codec, "group", None) or 1)) + itemsize  # which each factor may fill up
    return Encoding(codec.name, width, tiles, 2 * last_group * codec.quantized)
