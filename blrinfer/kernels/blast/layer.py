"""A BLAST layer's three stages, forward and backward.

The intermediate is [blocks, rank, tokens]. With tokens as its contiguous axis, the inner factors, the mixing and the
outer factors are three batched products, with no permutation between them.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.layout import cut
from blrinfer.kernels.launch import Variant
from blrinfer.kernels.plan import Plan
from blrinfer.kernels.tuning import Request

_DECODE_TOKENS = 4  # the decode kernels read the factors again for each token
_LEAST_RUN = 256  # tokens; a shorter run would wait for its factors


@cache
def _cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 2**25


def runs(layout: BlastLayout, tokens: int, variant: Variant) -> tuple[int, ...]:
    """Cut the tokens into runs whose intermediate is no larger than the L2 cache."""
    a_token = max(layout.grid) * max(1, layout.rank) * variant.dtype.itemsize
    most = max(_LEAST_RUN, _cache_bytes(variant.device) // a_token)
    return cut(tokens, -(-tokens // most), 128)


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


class BlastLayer:
    """Without Triton's `kernels`, the mixing is a batched GEMM like the other two products."""

    def __init__(self, request: Request, kernels: Any) -> None:
        self._layout, self._variant, self._kernels = cast(BlastLayout, request.plan.layout), request.variant, kernels

    def __call__(self, buffers: Sequence[Tensor], factors: Sequence[Tensor], bias: Tensor | None, _: Tensor) -> None:
        (x, y), (height, width), matrix, kernels = buffers, self._layout.shape, Blast(*factors), self._kernels
        source, shape = x.view(-1, width), y.shape
        if kernels is not None and len(source) <= _DECODE_TOKENS:
            kernels.decode(source, matrix, bias, y)
            return
        if kernels is not None and len(source) % 8:
            # cuBLAS is several times slower unless the contiguous axis is whole vectors. The output gets new storage
            # with room for the padding, which saves copying it.
            source = torch.nn.functional.pad(source, (0, 0, 0, -len(source) % 8))
            y.set_(x.new_empty(0).untyped_storage()).resize_(len(source), height)
        lengths = runs(self._layout, len(source), self._variant)
        for rows, out in zip(source.split(lengths), y.view(-1, height).split(lengths), strict=True):
            _prefill(rows, matrix, bias, out, kernels)
        y.resize_(shape)


def gradients(
    plan: Plan, x: Tensor, factors: Sequence[Tensor], grad: Tensor, for_x: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, list[Tensor | None]]:
    """Return the gradients of x [tokens, in] and of the factors, where they are wanted, from grad [tokens, out]."""
    (outer, inner, mixing), (for_outer, for_inner, for_mixing) = factors, wanted
    mixed_grad = outer.mT @ (target := _blocks(grad, len(outer))).mT
    middle_grad = _mixed(mixing.mT, mixed_grad)
    x_grad = (middle_grad.mT @ inner).transpose(0, 1).flatten(1) if for_x else None
    if not any(wanted):
        return x_grad, [None] * len(factors)
    middle = inner @ (source := _blocks(x, len(inner))).mT
    return x_grad, [
        target.mT @ _mixed(mixing, middle).mT if for_outer else None,
        middle_grad @ source if for_inner else None,
        mixed_grad.transpose(0, 1) @ middle.permute(1, 2, 0) if for_mixing else None,
    ]
