"""`x @ W.T + bias` for a BLAST matrix W, as a torch operator with a gradient.

The intermediate is [blocks, rank, tokens]. With tokens as its contiguous axis, the inner factors, the mixing and the
outer factors are three batched products, with no permutation between them.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.layout import cut
from blrinfer.kernels.dispatch import card_of, obstacle_to, requested_backend
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.operators import autocast, check_operands, is_traced, vector_ready

_DECODE_TOKENS = 4  # the decode kernels read the factors again for each token
_MOST_BLOCKS = 32  # a side, in the Triton kernels
_LEAST_RUN = 256  # tokens; a shorter run would wait for its factors


@cache
def _cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 2**25


def runs(layout: BlastLayout, tokens: int, variant: Variant) -> tuple[int, ...]:
    """Tokens that go through all three products together. Their intermediate is no larger than the L2 cache."""
    a_token = max(layout.grid) * max(1, layout.rank) * variant.dtype.itemsize
    most = max(_LEAST_RUN, _cache_bytes(variant.device) // a_token)
    return cut(tokens, -(-tokens // most), 128)


def backend_for(layout: BlastLayout, variant: Variant) -> str:
    """Without Triton, the mixing is a batched GEMM like the other two products."""
    asked = requested_backend()
    obstacle = obstacle_to(asked.replace("auto", "triton"), variant.device, variant.dtype)
    if asked not in ("cublas", "torch") and max(layout.grid) > _MOST_BLOCKS:
        obstacle = obstacle or f"its BLAST kernels take at most {_MOST_BLOCKS} blocks a side"
    if obstacle and asked != "auto":
        raise BlrinferError(f"BLRINFER_BACKEND={asked} cannot run: {obstacle}")
    card = card_of(variant.device)
    if obstacle or card is None or asked in ("cublas", "torch") or not layout.rank:
        return "torch"
    return "triton" if card.major == 9 and asked != "triton-portable" else "triton-portable"


def _blocks(matrix: Tensor, count: int) -> Tensor:
    """[tokens, features] -> [count, tokens, features / count]"""
    return matrix.unflatten(1, (count, -1)).transpose(0, 1)


def _mixed(mixing: Tensor, middle: Tensor) -> Tensor:
    return (mixing @ middle.transpose(0, 1)).transpose(0, 1)


def _prefill(x: Tensor, matrix: Blast, bias: Tensor | None, y: Tensor, kernels: Any) -> None:
    rank, rows, columns = matrix.mixing.shape
    left = _blocks(x, columns).mT
    if kernels is None:
        mixed = _mixed(matrix.mixing, matrix.inner @ left)
    else:
        middle = x.new_empty(max(rows, columns), rank, len(x))
        torch.bmm(matrix.inner, left, out=middle[:columns])
        kernels.mix(middle, matrix.mixing)
        mixed = middle[:rows]
    if bias is None:
        torch.bmm(mixed.mT, matrix.outer.mT, out=_blocks(y, rows))
    else:
        torch.baddbmm(bias.view(rows, 1, -1), mixed.mT, matrix.outer.mT, out=_blocks(y, rows))


def _run(x: Tensor, outer: Tensor, inner: Tensor, mixing: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cuda and x.device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(x.device):
            return _run(x, outer, inner, mixing, bias)
    matrix = Blast(*map(vector_ready, (outer, inner, mixing)))
    layout, variant = matrix.layout, Variant(x.device, x.dtype, bias is not None)
    (height, width), sizes = layout.shape, (a * b * c for a, b, c in layout.factor_shapes.values())
    check_operands(x, width, zip((*matrix, bias), (*sizes, height), strict=True))
    source, kernels = vector_ready(x).view(-1, width), None
    bias = None if bias is None else vector_ready(bias)
    if (backend := backend_for(layout, variant)) != "torch":
        # Imported here, because Triton is slow to import and exists on Linux alone.
        from blrinfer.kernels.blast.kernel import kernels_for

        kernels = kernels_for(layout, backend == "triton", variant)
    tokens = len(source)
    if kernels is not None and tokens > _DECODE_TOKENS and tokens % 8:
        # cuBLAS is several times slower unless the contiguous axis is whole vectors.
        source = torch.nn.functional.pad(source, (0, 0, 0, -tokens % 8))
    target = x.new_empty(len(source), height)
    if kernels is not None and 0 < tokens <= _DECODE_TOKENS:
        kernels.decode(source, matrix, bias, target)
    elif tokens:
        lengths = runs(layout, len(source), variant)
        for rows, out in zip(source.split(lengths), target.split(lengths), strict=True):
            _prefill(rows, matrix, bias, out, kernels)
    return target[:tokens].view(*x.shape[:-1], height)


_operator = torch.library.custom_op("blrinfer::blast_linear", _run, mutates_args=())


@_operator.register_fake
def _output_like(x: Tensor, outer: Tensor, inner: Tensor, mixing: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], outer.shape[0] * outer.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The intermediates are computed again, not kept: they are many times the input."""
    x, outer, inner, mixing = ctx.saved_tensors
    source, grad = _blocks(x.reshape(-1, x.shape[-1]), len(inner)), grad.reshape(-1, grad.shape[-1])
    target = _blocks(grad, len(outer))
    middle, mixed_grad = inner @ source.mT, outer.mT @ target.mT
    middle_grad = _mixed(mixing.mT, mixed_grad)
    for_x, for_outer, for_inner, for_mixing, for_bias = ctx.needs_input_grad
    return (
        (middle_grad.mT @ inner).transpose(0, 1).reshape(x.shape) if for_x else None,
        target.mT @ _mixed(mixing, middle).mT if for_outer else None,
        middle_grad @ source if for_inner else None,
        mixed_grad.transpose(0, 1) @ middle.permute(1, 2, 0) if for_mixing else None,
        grad.sum(0) if for_bias else None,
    )


_operator.register_autograd(_backward, setup_context=_save)


def blast_linear(x: Tensor, outer: Tensor, inner: Tensor, mixing: Tensor, bias: Tensor | None) -> Tensor:
    """x: [..., in_features] -> [..., out_features]"""
    return (_operator if is_traced(x) else _run)(*autocast(x, outer, inner, mixing, bias))
