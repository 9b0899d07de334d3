"""A block's two-sided statistics: second moments of each layer's inputs and of the gradients at its outputs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner, watching
from blrinfer.eval.scores import ROWS_AT_ONCE
from blrinfer.models.experts import experts_in
from blrinfer.models.layers import dense_layers, shape_of

_PRIOR = 0.25  # of an average expert's tokens


def moment(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`left.T @ right` over all tokens, from operands of the given type, summed in float32."""
    left, right = left.flatten(0, -2).to(dtype), right.flatten(0, -2).to(dtype)
    if dtype == torch.float32:
        return left.T @ right
    if left.is_cuda:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    # On a CPU this setting is the one way to a float32 sum. The operands are already rounded, so it loses nothing.
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        return left.float().T @ right.float()
    finally:
        matmul.fp32_precision = earlier


def accumulate(sums: dict[str, Tensor], name: str, term: Tensor) -> None:
    sums[name] = sums[name].add_(term) if name in sums else term


@dataclass(frozen=True)
class Wiring:
    """How a block uses its linear layers."""

    groups: list[list[str]]  # in the order they run; the layers of a group read the same tensor
    residual: str | None  # the last layer, if its output is simply added to the block's
    routed: list[list[str]] = field(default_factory=list)  # groups of experts' layers, which see only some tokens

    @property
    def names(self) -> list[str]:
        return [name for group in self.routed + self.groups for name in group]

    def only(self, wanted: Callable[[str], bool]) -> "Wiring":
        groups, routed = (
            [kept for g in both if (kept := list(filter(wanted, g)))] for both in (self.groups, self.routed)
        )
        return Wiring(groups, self.residual if self.residual and wanted(self.residual) else None, routed)


def trace(runner: Runner, index: int, block: nn.Module, hidden: Tensor) -> Wiring:
    """Other layers than experts' that do not run exactly once on every token are left out, and so stay dense."""
    routed = [[f"{at}.{name}" for name in group] for at, own in experts_in(block).items() for group in own.groups()]
    others = {name: layer for name, layer in dense_layers(block).items() if not any(name in group for group in routed)}
    calls: list[tuple[str, Tensor, Tensor]] = []
    with torch.enable_grad(), watching(others, lambda *call: calls.append(call)):
        output = runner.run(index, block, hidden[:1].to(runner.device).detach().float().requires_grad_())
    names = [name for name, _, _ in calls]
    calls = [
        call
        for call in calls
        if names.count(call[0]) == 1 and call[1].shape[:-1].numel() == hidden.shape[1] and call[2].requires_grad
    ]
    groups: dict[int, list[str]] = {}
    for name, layer_input, _ in calls:
        groups.setdefault(id(layer_input), []).append(name)
    residual = None
    if calls and calls[-1][2].numel() == output.numel():
        probe = torch.arange(output.numel(), device=output.device).remainder(7).float().view_as(output)
        (reached,) = torch.autograd.grad(output, calls[-1][2], probe)
        residual = calls[-1][0] if torch.equal(reached.float().view_as(probe), probe) else None
    return Wiring(list(groups.values()), residual, routed)


@dataclass
class Statistics:
    """Means over tokens. Layers that read the same input share one tensor in `inputs`."""

    inputs: dict[str, Tensor] = field(default_factory=dict)  # H: [in, in]
    gradients: dict[str, Tensor] = field(default_factory=dict)  # G: [out, out]


def _add_prior(statistics: Statistics, routed: list[list[str]], shares: dict[str, float]) -> None:
    """Give every expert some tokens of the usual size and no direction, and make H a mean over its own tokens.

    An expert that calibration never reaches would otherwise seem worthless, and be emptied.
    """
    roles: dict[str, list[list[str]]] = {}
    for group in routed:
        roles.setdefault(re.sub(r"\d+", "", group[0]), []).append(group)
    for groups in roles.values():
        inputs = [statistics.inputs[group[0]] for group in groups]
        for moments in (inputs, [statistics.gradients[name] for group in groups for name in group]):
            usual = torch.stack([own.diagonal().mean() for own in moments]).mean()
            for own in moments:
                own.diagonal().add_(_PRIOR * usual)
        usual_share = sum(shares[group[0]] for group in groups) / len(groups)
        for own, group in zip(inputs, groups, strict=True):
            own /= max(1e-12, shares[group[0]] + _PRIOR * usual_share)


def backward_pass(
    runner: Runner,
    index: int,
    block: nn.Module,
    wiring: Wiring,
    hidden: Tensor,
    gradient: Tensor,
    with_inputs: bool,
) -> tuple[Statistics, Tensor]:
    """Run a block forward from `hidden` and backward from `gradient`, the loss's at its output.

    Gives its statistics and the gradient at its input. H is gathered only `with_inputs`, and for experts.
    """
    layers = {name: block.get_submodule(name) for name in wiring.names}
    statistics, dtype, groups = Statistics(), runner.scratch_dtype, wiring.routed + wiring.groups * with_inputs
    counts = {group[0]: 0 for group in wiring.routed}
    for group in wiring.routed:  # an expert may never run
        statistics.inputs[group[0]] = torch.zeros(2 * [shape_of(layers[group[0]])[1]], device=runner.device)
        statistics.gradients |= {n: torch.zeros(2 * [shape_of(layers[n])[0]], device=runner.device) for n in group}

    def one_batch(part: Tensor, part_gradient: Tensor) -> Tensor:
        part, seen = part.detach().float().requires_grad_(), dict[str, tuple[Tensor, Tensor]]()
        with torch.enable_grad(), watching(layers, lambda name, x, y: seen.update({name: (x.detach(), y)})):
            output = runner.run(index, block, part)
        ends = [part, *(y for _, y in seen.values())]
        found = torch.autograd.grad(output, ends, part_gradient.float(), materialize_grads=True)
        for name, layer_gradient in zip(seen, found[1:], strict=True):
            accumulate(statistics.gradients, name, moment(layer_gradient, layer_gradient, dtype))
        for name in (group[0] for group in groups if group[0] in seen):
            x = seen[name][0].to(dtype)
            accumulate(statistics.inputs, name, moment(x, x, dtype))
            if name in counts:
                counts[name] += len(x)
        return found[0].to(dtype)

    input_gradient = runner.stream(starmap(one_batch, runner.batches(hidden, gradient)), len(hidden))
    shares = torch.tensor(list(counts.values()), dtype=torch.float32).to(runner.device)
    runner.average((*statistics.inputs.values(), *statistics.gradients.values(), *[shares] * bool(counts)), hidden)
    _add_prior(statistics, wiring.routed, dict(zip(counts, shares.tolist(), strict=True)))
    statistics.inputs = {name: statistics.inputs[group[0]] for group in groups for name in group}
    return statistics, input_gradient


def loss_gradient(runner: Runner, tokens: Tensor, hidden: Tensor) -> Tensor:
    """The gradient of the summed next-token loss at the last block's output."""

    def one_window(window: Tensor, part: Tensor) -> Tensor:
        part = part.to(runner.device).detach().requires_grad_()
        with torch.enable_grad():
            logits = runner.logits(window, part)
        # By hand, because autograd would hold four float32 copies of the logits.
        pull, labels = torch.zeros_like(logits), window[0, 1:, None].to(runner.device)
        rows = (side.split(ROWS_AT_ONCE) for side in (logits.detach()[0, :-1], labels, pull[0, :-1]))
        for ours, wanted, out in zip(*rows, strict=True):
            out.copy_(ours.softmax(-1, dtype=torch.float32).scatter_add_(1, wanted, -torch.ones_like(wanted).float()))
        return torch.autograd.grad(logits, part, pull)[0].to(runner.scratch_dtype)

    return runner.stream(map(one_window, tokens.split(1), hidden.split(1)), len(tokens))
