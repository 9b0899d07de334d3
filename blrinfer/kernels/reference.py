"""Stages in plain torch, forward and backward. They run on any device and in any floating-point type."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.plan import Plan, Product, Stage


def panel(stage: Stage, product: Product, factor: Tensor) -> Tensor:
    """Return a view [depth, width] of the product's part of the packed factor."""
    values = factor.flatten()[product.offset : product.offset + product.width * product.depth]
    if stage.by_width:
        return values.view(product.width, product.depth).T
    return values.view(product.depth, product.width)


def add_carry(product: Product, source: Tensor, target: Tensor) -> None:
    if product.carry:
        carried = source.narrow(1, product.carry_from, product.carry)
        target.narrow(1, product.target, product.carry).add_(carried)


def _run_batched(stage: Stage, source: Tensor, factor: Tensor, bias: Tensor | None, target: Tensor) -> None:
    count, (width, depth, *_) = len(stage.products), stage.products[0]
    left, out = (matrix.unflatten(1, (count, -1)).transpose(0, 1) for matrix in (source, target))
    values = factor[: stage.values]
    right = values.view(count, width, depth).mT if stage.by_width else values.view(count, depth, width)
    if bias is None:
        torch.bmm(left, right, out=out)
    else:
        torch.baddbmm(bias.view(count, 1, width), left, right, out=out)


def run(stage: Stage, source: Tensor, factor: Tensor, bias: Tensor | None, target: Tensor, _: Tensor) -> None:
    """Fill target: [tokens, target_width] from source: [tokens, source_width]."""
    if stage.uniform:
        _run_batched(stage, source, factor, bias, target)
        return
    for product in stage.joined:
        left, right = source.narrow(1, product.source, product.depth), panel(stage, product, factor)
        out = target.narrow(1, product.target, product.width)
        if bias is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(bias.narrow(0, product.target, product.width), left, right, out=out)
        add_carry(product, source, target)


def on_matrices(
    kernel: Callable[..., None], stage: Stage, x: Tensor, factor: Tensor, bias: Tensor | None, y: Tensor, table: Tensor
) -> None:
    """Run a stage on a kernel that takes activations with one leading dimension."""
    tokens = x.shape[:-1].numel()
    kernel(stage, x.view(tokens, stage.source_width), factor, bias, y.view(tokens, stage.target_width), table)


def interleave(layout: TLRLayout, source: Tensor, bias: Tensor | None, target: Tensor) -> None:
    target.copy_(layout.in_output_order(source) if bias is None else layout.in_output_order(source) + bias)


def forward(stage: Stage, source: Tensor, factor: Tensor) -> Tensor:
    """Return the stage's target, from operations that autograd and torch.compile can trace."""
    pieces = [source[:, :0]]
    for product in sorted(stage.joined, key=lambda p: p.target):
        piece = source.narrow(1, product.source, product.depth) @ panel(stage, product, factor)
        if product.carry:
            carried = source.narrow(1, product.carry_from, product.carry)
            piece = piece + torch.nn.functional.pad(carried, (0, product.width - product.carry))
        pieces.append(piece)
    return torch.cat(pieces, dim=1)


def source_gradient(stage: Stage, factor: Tensor, grad: Tensor) -> Tensor:
    """Return the gradient of the source, from grad: [tokens, target_width]."""
    if len(stage.joined) == 1:  # as in a dense layer, where filling and adding would cost the most
        (only,) = stage.joined
        if only.depth == stage.source_width and not only.carry:
            return grad @ panel(stage, only, factor).T
        if only.carry == stage.source_width == only.width and not only.depth:
            return grad
    result = grad.new_zeros(grad.shape[0], stage.source_width)
    for product in stage.joined:
        part = grad.narrow(1, product.target, product.width)
        if product.depth:
            result.narrow(1, product.source, product.depth).add_(part @ panel(stage, product, factor).T)
        if product.carry:
            result.narrow(1, product.carry_from, product.carry).add_(part[:, : product.carry])
    return result


def factor_gradient(stage: Stage, source: Tensor, grad: Tensor) -> Tensor:
    """Return the gradient of the packed factor, from grad: [tokens, target_width]."""
    pieces = [grad.new_zeros(0)]
    for product in stage.joined:
        left = source.narrow(1, product.source, product.depth)
        right = grad.narrow(1, product.target, product.width)
        pieces.append((right.T @ left if stage.by_width else left.T @ right).flatten())
    return torch.cat(pieces)


def gradients(
    plan: Plan, x: Tensor, factors: Sequence[Tensor], grad: Tensor, for_x: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, list[Tensor | None]]:
    """Return the gradients of x [tokens, in] and of the factors, where they are wanted, from grad [tokens, out]."""
    stages, sources = plan.gradient_stages, [x]
    pairs = zip(factors, wanted, strict=True)  # a factor with no values may have no stage
    found = [torch.zeros_like(own) if asked and not own.numel() else None for own, asked in pairs]
    for stage in stages[: max((n for n, own in enumerate(stages) if wanted[own.factor]), default=0)]:
        sources.append(forward(stage, sources[-1], factors[stage.factor]))
    grad = plan.layout.by_tile_rows(grad) if isinstance(plan.layout, TLRLayout) else grad
    for number, stage in reversed(list(enumerate(stages))):
        if wanted[stage.factor]:
            found[stage.factor] = factor_gradient(stage, sources[number], grad).view_as(factors[stage.factor])
        if number or for_x:
            grad = source_gradient(stage, factors[stage.factor], grad)
    return grad if for_x else None, found
