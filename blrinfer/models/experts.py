"""Experts as linear layers. transformers stacks a block's experts in two tensors, where each can have only one size."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.compat import apply_gate, without_parameters

# An expert's layer, the stack that it comes from, and which of how many parts of its rows. These names must match none
# of the patterns by which transformers renames or merges tensors as it loads them.
_LAYERS = {"gating": ("gate_up_proj", 0, 2), "upward": ("gate_up_proj", 1, 2), "out": ("down_proj", 0, 1)}


class SplitExperts(nn.Module):
    def __init__(self, stacked: Any) -> None:
        """Create three linear layers for each stacked expert, on the meta device."""
        super().__init__()
        count, neurons, hidden = (stacked.down_proj if stacked.is_transposed else stacked.down_proj.mT).shape
        like = {"bias": stacked.has_bias, "device": "meta", "dtype": stacked.down_proj.dtype}
        shapes = ((hidden, neurons), (hidden, neurons), (neurons, hidden))
        self.each: Any = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*shape, **like) for name, shape in zip(_LAYERS, shapes, strict=True)})
            for _ in range(count)
        )
        # Kept for its activation. The tuple hides it from loaders, which would look in it for weights.
        self._original: tuple[Any] = (without_parameters(stacked),)

    def groups(self) -> Iterator[list[str]]:
        """Yield the names of each group of layers that share an input."""
        for number in range(len(self.each)):
            yield from ([f"each.{number}.{name}" for name in names] for names in (("gating", "upward"), ("out",)))

    def part_of(self, name: str, stacks: Callable[[str], Tensor]) -> Tensor:
        """Slice the parameter `name` out of the stacked parameters, which `stacks` returns by name."""
        _, number, layer, kind = name.split(".")
        stack, part, parts = _LAYERS[layer]
        whole = stacks(stack + "_bias" * (kind == "bias"))[int(number)]
        return (whole.t() if self._original[0].is_transposed else whole).chunk(parts)[part].contiguous()

    def stacks(self, own: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Rebuild the stacked parameters from this module's dense ones, which `own` returns by name."""
        original, found = self._original[0], {}
        for stack in ("gate_up_proj", "down_proj"):
            layers = [layer for layer, (source, *_) in _LAYERS.items() if source == stack]
            for kind in ("weight", "bias")[: 1 + original.has_bias]:
                each = (torch.cat([own(f"each.{n}.{layer}.{kind}") for layer in layers]) for n in range(len(self.each)))
                found[stack + "_bias" * (kind == "bias")] = torch.stack(
                    [e.t() if original.is_transposed else e for e in each]
                )
        return found

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sum the routed experts' weighted outputs. hidden_states: [tokens, hidden]; the others: [tokens, top_k]."""
        total = torch.zeros_like(hidden_states)
        for number in top_k_index.unique().tolist():
            (tokens, slots), expert = torch.where(top_k_index == number), self.each[number]
            x = hidden_states[tokens]
            y = expert["out"](apply_gate(self._original[0], torch.cat([expert["gating"](x), expert["upward"](x)], 1)))
            total.index_add_(0, tokens, (y * top_k_weights[tokens, slots, None]).to(total.dtype))
        return total


def experts_in(module: nn.Module) -> dict[str, SplitExperts]:
    return {name: child for name, child in module.named_modules() if isinstance(child, SplitExperts)}


def split_experts(model: nn.Module) -> None:
    """Replace stacked experts with `SplitExperts`, in a model whose blocks are on the meta device."""
    for name, module in list(model.named_modules()):
        # These attributes are transformers' common interface for gated experts.
        if getattr(module, "has_gate", False) and isinstance(getattr(module, "gate_up_proj", None), nn.Parameter):
            model.set_submodule(name, SplitExperts(module))
