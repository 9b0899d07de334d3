"""Choosing the type of the embeddings and the head, and rounding them to it.

Under 8 bits the head is rounded with the error feedback of GPTQ (Frantar et al., 2022, arXiv:2210.17323). Its inputs
lie mostly along a few directions, so that removes most of the loss.
"""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.config import Config
from blrinfer.converters.methods.whitening import cholesky
from blrinfer.formats.codecs import FLOAT
from blrinfer.models.adapter import require_blockwise
from blrinfer.models.embeddings import QuantizedRows, pack, quantized_ends, row_chunks, swap_embeddings
from blrinfer.models.examples import outputs_of
from blrinfer.models.families import family_of
from blrinfer.models.layers import target_layers, tensor_bytes, weight_of
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel
from blrinfer.models.tracing import Stop

# The KL divergence that each type adds to SmolLM2-135M. Its blocks add 0.017 at 4 bits, times 3.9 for each bit less.
_DIVERGENCE = {"int8": 0.001, "int6": 0.0024, "int5": 0.0088, "int4": 0.032}
_BLOCKS_AT_4_BITS, _GROWTH_A_BIT = 0.017, 3.9
_GAUSSIAN_SCALE = {4: 0.1676, 5: 0.0941, 6: 0.0520}  # half the step with the least squared error, for a unit Gaussian
_CLIPS = (0.9, 1.0, 1.15, 1.4, 1.8)  # multiples of that to try for each row
_DAMPING = 0.03  # of the Hessian's mean diagonal. It also bounds the error that tied embeddings get from the feedback
_TOKENS_A_CHANNEL = 8  # for the Hessian
_BATCH_TOKENS = 2048
_COLUMNS_AT_ONCE = 32


def _savings(model: Any, storage: str) -> int:
    if storage == FLOAT.name:
        return 0
    ends = quantized_ends(model, storage)
    return tensor_bytes(nn.ModuleList(ends)) - tensor_bytes(nn.ModuleList(ends.values()))


def embedding_storage(model: Any, config: Config, tokenizer_bytes: int = 0) -> str:
    """Return the embeddings' type. Under a tight size, `auto` minimizes their divergence plus that of the blocks."""
    if family_of(model) != "language":
        return FLOAT.name
    if config.embedding_dtype != "auto":
        return config.embedding_dtype
    if config.max_size is None or config.max_size >= 0.9 * tensor_bytes(model):
        return FLOAT.name
    weights = [weight_of(layer) for layer in target_layers(model).values()]
    room = config.max_size - tokenizer_bytes - tensor_bytes(model) + sum(weight.nbytes for weight in weights)

    def divergence(storage: str) -> float:
        bits = 8 * (room + _savings(model, storage)) / sum(map(torch.numel, weights))
        return _DIVERGENCE[storage] + _BLOCKS_AT_4_BITS * _GROWTH_A_BIT ** min(4 - bits, 100)

    return min(_DIVERGENCE, key=divergence)


def embedding_savings(model: Any, config: Config) -> int:
    """Return the bytes that quantized embeddings save, or 0 if they stay as they are."""
    return _savings(model, embedding_storage(model, config))


def head_hessian(source: StreamedModel, samples: Any, device: torch.device) -> Tensor:
    """Return XᵀX for the dense head's inputs X, on the first few windows of text or on a list of examples."""
    width = source.meta_model.get_output_embeddings().weight.shape[1]
    hessian = torch.zeros(width, width, device=device)

    def collect(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].reshape(-1, width).float()
        hessian.addmm_(rows.T, rows)
        raise Stop  # the logits are not needed

    if isinstance(samples, Tensor):
        windows = samples[: math.ceil(_TOKENS_A_CHANNEL * width / samples.shape[1])]
        kind = require_blockwise(source, device)
        adapter = kind(source, device, windows, max(1, _BATCH_TOKENS // samples.shape[1]), HOST)
        stream = adapter.through_blocks(windows)
        adapter.model.get_output_embeddings().register_forward_pre_hook(collect)
        for batch in adapter.batches(stream):
            with suppress(Stop):
                adapter.outputs(*batch)
    else:
        (model := source.on(device, len(source.blocks))).get_output_embeddings().register_forward_pre_hook(collect)
        for example in samples:
            with suppress(Stop):
                outputs_of(model, example)
    return hessian


def _nearest(ratios: Tensor, bits: int) -> Tensor:
    """Return the nearest odd levels."""
    return (ratios / 2).floor_().clamp_(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).mul_(2).add_(1)


def _row_scales(rows: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Return the scales [rows, 1] at which the nearest levels have the least squared error."""
    gaussian = rows.square().mean(1, keepdim=True).sqrt() * _GAUSSIAN_SCALE[bits]
    trials = [(gaussian * clip).to(dtype).float() for clip in _CLIPS]
    errors = [(_nearest(rows / own.clamp_min(1e-30), bits) * own - rows).norm(dim=1) for own in trials]
    return torch.cat(trials, 1).gather(1, torch.stack(errors, 1).argmin(1, keepdim=True))


def _with_feedback(ratios: Tensor, lower: Tensor, bits: int) -> Tensor:
    """Return levels for ratios [rows, width] whose error E has a small `E @ lower`. The last column goes first."""
    columns = ratios.T.contiguous()
    levels, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in reversed(range(0, len(columns), _COLUMNS_AT_ONCE)):
        stop = start + _COLUMNS_AT_ONCE
        wanted = torch.addmm(columns[start:stop], lower[stop:, start:stop].T, errors[stop:])
        for at in reversed(range(start, stop)):
            levels[at] = _nearest(wanted[at - start].addmv_(errors[at + 1 : stop].T, lower[at + 1 : stop, at]), bits)
            torch.sub(columns[at], levels[at], out=errors[at])
    return levels.T


def _channel_scales(weight: Tensor, device: torch.device) -> Tensor:
    """Return the root of each channel's standard deviation, relative to their mean. The mean row does not count."""
    parts = (weight[part].to(device).float() for part in row_chunks(*weight.shape))
    spread = torch.stack([len(part) * part.var(0, correction=0) for part in parts]).sum(0).sqrt()
    return (spread / spread.mean().clamp_min(1e-30)).clamp_min(1e-2).sqrt().to(weight.dtype)


def _encode_packed(weight: Tensor, layer: QuantizedRows, hessian: Tensor | None, device: torch.device) -> list[Tensor]:
    channels, lower, codes, scales = _channel_scales(weight, device), None, [], []
    if hessian is not None:
        hessian = layer.rotated(layer.rotated(hessian * channels * channels[:, None]).T)
        hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-30)
        lower = cholesky(hessian).float()
        lower = lower / lower.diagonal()
    for part in row_chunks(*weight.shape):
        rows = layer.rotated(weight[part].to(device).float() / channels)
        ratios = rows / (own := _row_scales(rows, layer.bits, weight.dtype)).clamp_min(1e-30)
        levels = _nearest(ratios, layer.bits) if lower is None else _with_feedback(ratios, lower, layer.bits)
        codes.append(pack(levels.to(torch.int8).contiguous(), layer.bits).to(weight.device))
        scales.append(own[:, 0].to(weight))
    return [torch.cat(codes), torch.cat(scales), channels.to(weight.device)]


def _encode_int8(weight: Tensor) -> list[Tensor]:
    """Scale each row by its largest magnitude."""
    codes, scales = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(len(weight))
    for part in row_chunks(*weight.shape):
        scales[part] = weight[part].abs().amax(1).float() / 127
        divisors = torch.where(scales[part] > 0, scales[part], 1).float()
        codes[part] = (weight[part] / divisors[:, None]).round().clamp(-128, 127)
    return [codes, scales]


def round_embeddings(model: Any, storage: str, hessian: Tensor | None, device: torch.device) -> None:
    """Replace the model's embeddings and head. Without the head's Hessian, each value takes its nearest level."""
    head, encoded = model.get_output_embeddings().weight, {}
    for dense, layer in swap_embeddings(model, storage).items():
        if id(weight := dense.weight) not in encoded:
            own = hessian if weight is head else None
            codes, *scales = _encode_packed(weight, layer, own, device) if layer.packed else _encode_int8(weight)
            encoded[id(weight)] = nn.Parameter(codes, False), scales
        layer.weight, scales = encoded[id(weight)]
        for name, tensor in zip(("scales", "channel_scales"), scales, strict=False):
            setattr(layer, name, nn.Parameter(tensor.clone()))


def quantize_embeddings(model: Any, source: StreamedModel, config: Config, samples: Any, device: torch.device) -> str:
    """Give `model`, a copy of the source's meta model, the embeddings that the config asks for. Return their type."""
    if (storage := embedding_storage(source.meta_model, config)) != FLOAT.name:
        hessian = head_hessian(source, samples, device) if storage != "int8" and config.calibrates else None
        round_embeddings(model, storage, hessian, device)
    return storage
