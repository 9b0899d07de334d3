"""Quantized embeddings and heads, with one scale for each token's row. A tied pair still shares its `weight`.

In int8 a row is its levels times its scale. In fewer bits the levels are packed, and that product is then rotated by
Hadamard blocks and multiplied by `channel_scales`. The head applies those two steps to its input instead.
"""

import math
import warnings
from typing import Any

import torch
from accelerate.hooks import attach_align_device_hook
from torch import Tensor, nn
from torch.nn.functional import pad

from blrinfer.compat import without_parameters
from blrinfer.errors import BlrinferError, option
from blrinfer.formats.codecs import FLOAT
from blrinfer.formats.rotated import rotate
from blrinfer.kernels.backends import BACKENDS, obstacle_to, requested_backend

EMBEDDING_BITS = {"int8": 8, "int6": 6, "int5": 5, "int4": 4}

_VALUES_AT_ONCE = 2**24
_KERNEL_TOKENS = 1024  # at most. Each block of 64 unpacks the codes again, so a long input unpacks them once, in torch
_LEAST_ROTATION, _MOST_ROTATION = 32, 128  # packed rows are padded to a multiple of the first


def row_chunks(rows: int, width: int) -> list[slice]:
    """Cut a matrix's rows into parts that are small enough to hold in floating point."""
    step = max(1, _VALUES_AT_ONCE // width)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def _pack_fields(fields: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    return (fields.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def _unpack_fields(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)


def pack(levels: Tensor, bits: int) -> Tensor:
    """Pack odd levels [..., width] into uint8 [..., width * bits / 8]: the codes' low four bits, and then the rest."""
    codes = ((levels + (2**bits - 1)) // 2).to(torch.uint8)
    low = _pack_fields(codes & 15, 4)
    return low if bits == 4 else torch.cat([low, _pack_fields(codes >> 4, bits - 4)], -1)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Undo `pack`, to int8 levels."""
    low = packed.shape[-1] * 4 // bits
    codes = _unpack_fields(packed[..., :low], 4)
    if bits > 4:
        codes = codes | _unpack_fields(packed[..., low:], bits - 4) << 4
    return codes.to(torch.int8) * 2 - (2**bits - 1)


def _scaled_levels(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    return (unpack(codes, bits) if bits < 8 else codes) * scales[..., None]


def _multiply_in_torch(x: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return x [..., width] times the scaled levels, as [..., rows]. One chunk of rows is dequantized at a time."""
    logits = x.new_empty(*x.shape[:-1], len(codes))
    for part in row_chunks(len(codes), x.shape[-1]):
        logits[..., part] = x @ _scaled_levels(codes[part], scales[part], bits).T
    return logits


def _multiply(x: Tensor, codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Return the same product from the Triton kernel, if the back end allows it and it takes these tensors."""
    width, alike = x.shape[-1], x.device == codes.device == scales.device and x.dtype == scales.dtype
    fits = codes.shape == (len(scales), width * bits // 8) and width % 4 == 0 and alike
    allowed = "triton" in BACKENDS[requested_backend()] and not obstacle_to("triton", x.device, x.dtype)
    if not (allowed and fits and 0 < x.numel() <= _KERNEL_TOKENS * width):
        return _multiply_in_torch(x, codes, scales, bits)
    from blrinfer.kernels.quantized.head import multiply

    with torch.cuda.device(x.get_device()):
        return multiply(x, codes, scales, bits)


_operator = torch.library.custom_op("blrinfer::head", _multiply, mutates_args=())
_operator.register_fake(lambda x, codes, scales, bits: x.new_empty(*x.shape[:-1], len(codes)))


class QuantizedRows(nn.Module):
    """The codes and scales for a dense module's weight [vocabulary, width], created on the meta device."""

    def __init__(self, dense: Any, storage: str) -> None:
        super().__init__()
        self.bits, (rows, self.width) = EMBEDDING_BITS[storage], dense.weight.shape
        self.packed = self.bits < 8
        vars(self)["_shell"] = without_parameters(dense)  # which is no submodule
        self.padded_width = self.width + (-self.width % _LEAST_ROTATION if self.packed else 0)
        self.rotation = math.gcd(self.padded_width, _MOST_ROTATION)
        dtype = torch.uint8 if self.packed else torch.int8
        codes = torch.empty(rows, self.padded_width * self.bits // 8, dtype=dtype, device="meta")
        self.weight = nn.Parameter(codes, False)
        self.scales = nn.Parameter(dense.weight.new_empty(rows, device="meta"))
        if self.packed:
            self.channel_scales = nn.Parameter(dense.weight.new_empty(self.width, device="meta"))

    def rotated(self, x: Tensor) -> Tensor:
        """Pad and rotate x [..., width], to the float32 [..., padded_width] that packed levels are in."""
        return rotate(pad(x.float(), (0, self.padded_width - self.width)), self.rotation)

    def decode(self, index: Tensor | slice) -> Tensor:
        """Return these rows of the matrix, and decode no others."""
        rows = _scaled_levels(self.weight[index], self.scales[index], self.bits)
        if not self.packed:
            return rows
        return (rotate(rows.float(), self.rotation)[..., : self.width] * self.channel_scales).to(rows.dtype)

    def to_dense(self) -> Tensor:
        return torch.cat([self.decode(part) for part in row_chunks(len(self.weight), self.width)])

    def restored(self, weight: nn.Parameter) -> nn.Module:
        """Return a module of the dense one's class, with this weight."""
        dense = without_parameters(vars(self)["_shell"])
        dense.weight = weight
        return dense.train(self.training)


class QuantizedEmbedding(QuantizedRows):
    def __init__(self, dense: Any, storage: str) -> None:
        super().__init__(dense, storage)
        self.num_embeddings, self.embedding_dim = dense.weight.shape
        self.padding_idx = dense.padding_idx
        self._factor = getattr(dense, "scalar_embed_scale", None)  # Gemma's embeddings multiply their rows
        if type(dense).forward is not nn.Embedding.forward and self._factor is None:
            advice = f"pass {option('embedding_dtype', 'float')}"
            raise BlrinferError(f"a {type(dense).__name__} cannot be stored in {self.bits} bits; {advice}")

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.decode(tokens)
        return rows if self._factor is None else rows * rows.new_full((), self._factor)

    def restored(self, weight: nn.Parameter) -> nn.Module:
        dense = super().restored(weight)
        if self._factor is not None:  # a load leaves this buffer without a value
            dense.embed_scale = torch.tensor(self._factor, device=weight.device)
        return dense


class QuantizedHead(QuantizedRows):
    def __init__(self, dense: Any, storage: str) -> None:
        super().__init__(dense, storage)
        self.out_features, self.in_features = dense.weight.shape
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            advice = f"compress it with {option('embedding_dtype', 'float')}"
            raise BlrinferError(f"this model casts its hidden state to the type of its head's codes; {advice}")
        if self.packed:
            x = self.rotated(x.float() * self.channel_scales).to(x.dtype)
        trained = torch.is_grad_enabled() and (x.requires_grad or self.scales.requires_grad)
        logits = (_multiply_in_torch if trained else _operator)(x, self.weight, self.scales, self.bits)
        return logits if self.bias is None else logits + self.bias

    def restored(self, weight: nn.Parameter) -> nn.Module:
        (dense := super().restored(weight)).register_parameter("bias", self.bias)
        return dense


def quantized_ends(model: Any, storage: str) -> dict[Any, QuantizedRows]:
    """Map the model's embeddings, and its head if it has one, to quantized modules on the meta device."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends: dict[Any, QuantizedRows] = {embedding: QuantizedEmbedding(embedding, storage)}
    if head is not None:
        ends[head] = QuantizedHead(head, storage)
        if head.weight is embedding.weight:
            ends[head].weight = ends[embedding].weight
    return ends


def swap_embeddings(model: Any, storage: str) -> dict[Any, QuantizedRows]:
    """Put `quantized_ends` into the model, and return them."""
    names, ends = {module: name for name, module in model.named_modules()}, quantized_ends(model, storage)
    for dense, quantized in ends.items():
        model.set_submodule(names[dense], quantized)
    return ends


@torch.no_grad()
def restore_embeddings(model: Any) -> None:
    """Decode a model's quantized embeddings and head into ordinary modules, whose rows can be added to and trained."""
    ends = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedRows)}
    if any(end.weight.is_meta for end in ends.values()):
        raise BlrinferError("quantized embeddings cannot be resized while they are offloaded; drop the device_map")
    warnings.warn("the embeddings and the head become floating point, so that new rows can be trained", stacklevel=3)
    weights: dict[int, nn.Parameter] = {}
    for name, end in ends.items():
        if id(end.weight) not in weights:
            weights[id(end.weight)] = nn.Parameter(end.to_dense(), end.scales.requires_grad)
        model.set_submodule(name, dense := end.restored(weights[id(end.weight)]))
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            attach_align_device_hook(dense, end.weight.device)
    model.config.quantization_config.embeddings = FLOAT.name
