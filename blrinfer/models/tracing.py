"""Learning how a block uses its linear layers by watching it run, so that no architecture needs code of its own."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.models.experts import expert_groups

Hook = Callable[[str, Tensor, Tensor], Tensor | None]  # from a layer's name, input and output to any new output


class Stop(Exception):
    """Raised by a hook that has seen all it needs of a forward pass."""


@contextmanager
def watching(layers: Mapping[str, nn.Module], hook: Hook) -> Iterator[None]:
    """Call the hook after each of the layers runs, and end the forward pass quietly if it raises `Stop`."""

    def hook_for(name: str) -> Callable[..., Tensor | None]:
        return lambda _, args, kwargs, output: hook(name, (*args, *kwargs.values())[0], output)

    handles = [layer.register_forward_hook(hook_for(name), with_kwargs=True) for name, layer in layers.items()]
    try:
        yield
    except Stop as stop:
        stop.__traceback__ = None  # from Python 3.12 it is part of a cycle, which would keep the pass's activations
    finally:
        for handle in handles:
            handle.remove()


def differentiable(output: Tensor) -> Tensor:
    """Return a layer's output as one that has a gradient. Pass on a clone, which the model may change in place."""
    return output if output.requires_grad else output.detach().requires_grad_()


class Wiring(NamedTuple):
    """The linear layers of a block that can be compressed, in groups that each read one input."""

    groups: list[list[str]]  # in the order they run
    experts: list[list[str]]  # the groups that see only the tokens routed to them
    residual: str | None = None  # the last layer, if its output is simply added to the block's

    @property
    def names(self) -> list[str]:
        return [name for group in self.experts + self.groups for name in group]


def trace(block: nn.Module, layers: Mapping[str, nn.Module], forward: Callable[[], Tensor], rows: int | None) -> Wiring:
    """Return the wiring of those `layers` that are experts', or run once in `forward` and reach its output.

    With `rows`, a layer must also see that many rows. One that sees fewer is routed in a way that is not known.
    """
    experts = expert_groups(block)
    calls: list[tuple[str, Tensor, Tensor]] = []

    def note(name: str, x: Tensor, y: Tensor) -> Tensor:
        calls.append((name, x, y := differentiable(y)))
        return y.clone()

    routed = {name for group in experts for name in group}
    with torch.enable_grad(), watching({name: layer for name, layer in layers.items() if name not in routed}, note):
        output = forward()
    counts = Counter(name for name, _, _ in calls)
    calls = [(name, x, y) for name, x, y in calls if counts[name] == 1 and rows in (None, x.shape[:-1].numel())]
    groups: dict[int, list[str]] = {}
    residual = None
    if calls and output.requires_grad:
        probe = torch.arange(output.numel(), device=output.device).remainder(7).float().view_as(output)
        gradients = torch.autograd.grad(output, [y for _, _, y in calls], probe, allow_unused=True)
        for (name, x, _), gradient in zip(calls, gradients, strict=True):
            if gradient is not None:
                groups.setdefault(id(x), []).append(name)
                residual = name if torch.equal(gradient.float().flatten(), probe.flatten()) else None
    experts = [kept for group in experts if (kept := [name for name in group if name in layers])]
    return Wiring(list(groups.values()), experts, residual)
