"""Embeddings and a head in 8 bits, with one scale for each token's row. A tied pair still shares its `weight`."""

from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError, option

_VALUES_AT_ONCE = 2**24


def _row_chunks(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.split(max(1, _VALUES_AT_ONCE // matrix.shape[1]))


def in_8_bits(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize [vocabulary, hidden] by each row's absmax, to int8 codes and scales [vocabulary] of its dtype."""
    scales = torch.cat([part.abs().amax(1).float() / 127 for part in _row_chunks(weight)]).to(weight.dtype)
    codes, divisors = torch.empty_like(weight, dtype=torch.int8), torch.where(scales > 0, scales, 1).float()
    rows = len(_row_chunks(weight)[0])
    for part, divisor, out in zip(_row_chunks(weight), divisors.split(rows), _row_chunks(codes), strict=True):
        out.copy_((part / divisor[:, None]).round().clamp(-128, 127))
    return codes, scales


class _Int8Rows(nn.Module):
    """The int8 codes and row scales for a dense module's weight, created on the meta device."""

    def __init__(self, dense: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty_like(dense.weight, dtype=torch.int8, device="meta"), False)
        self.scales = nn.Parameter(dense.weight.new_empty(len(dense.weight), device="meta"))


class Int8Embedding(_Int8Rows):
    def __init__(self, dense: Any) -> None:
        super().__init__(dense)
        self.num_embeddings, self.embedding_dim = dense.weight.shape
        self.padding_idx = dense.padding_idx
        self._factor = getattr(dense, "scalar_embed_scale", None)  # Gemma's embeddings multiply their rows
        if type(dense).forward is not nn.Embedding.forward and self._factor is None:
            advice = f"pass {option('embedding_dtype', 'float')}"
            raise BlrinferError(f"a {type(dense).__name__} cannot be stored in 8 bits; {advice}")

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.weight[tokens] * self.scales[tokens][..., None]
        return rows if self._factor is None else rows * rows.new_full((), self._factor)


class Int8Head(_Int8Rows):
    def __init__(self, dense: Any) -> None:
        super().__init__(dense)
        self.out_features, self.in_features = dense.weight.shape
        self.bias = dense.bias

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits, dequantizing one chunk of rows at a time to save memory."""
        parts, logits = _row_chunks(self.weight), x.new_empty(*x.shape[:-1], self.out_features)
        for number, (codes, scales) in enumerate(zip(parts, self.scales.split(len(parts[0])), strict=True)):
            logits.narrow(-1, number * len(parts[0]), len(codes)).copy_(x @ (codes * scales[:, None]).T)
        return logits if self.bias is None else logits + self.bias


def swap_embeddings(model: Any) -> None:
    """Replace the model's embeddings and head with 8-bit modules on the meta device."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names, new = {module: name for name, module in model.named_modules()}, Int8Embedding(embedding)
    model.set_submodule(names[embedding], new)
    if head is not None:
        model.set_submodule(names[head], new_head := Int8Head(head))
        if head.weight is embedding.weight:
            new_head.weight = new.weight
