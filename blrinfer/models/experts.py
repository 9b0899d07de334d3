"""Experts as linear layers. transformers stacks a block's experts in a few tensors, where each can have only one size.

Each class here stands in for one way of stacking and calling them, which is told from a module's parameters.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from blrinfer.compat import after_expert, apply_gate, has_plain_gate, without_parameters
from blrinfer.kernels.experts.grouped import GroupedExperts
from blrinfer.models.grouping import Grouping


class _Part(NamedTuple):
    """Where a layer of each expert lies: in which stack, and in which of how many parts of its outputs."""

    stack: str
    transposed: bool = False  # stored as [in, out]
    number: int = 0
    of: int = 1


class Stack(NamedTuple):
    """One of the dense model's stacked parameters, and the layers of each expert whose outputs make it up."""

    shape: torch.Size
    layers: list[str]
    transposed: bool


def _fused(transposed: bool) -> dict[str, _Part]:
    # These names must match none of the patterns by which transformers renames or merges tensors as it loads them.
    halves = {name: _Part("gate_up_proj", transposed, number, 2) for number, name in enumerate(("gating", "upward"))}
    return halves | {"out": _Part("down_proj", transposed)}


class SplitExperts(nn.Module):
    """Experts that are called with the tokens and their routing, as nearly all of transformers' are."""

    def __init__(self, stacked: Any, parts: dict[str, _Part], count: int) -> None:
        """Create the linear layers of each stacked expert, on the meta device."""
        super().__init__()
        self._parts, self._has_bias = parts, getattr(stacked, "has_bias", False)
        self._shapes = {part.stack: stacked.get_parameter(part.stack).shape for part in parts.values()}

        def layer(part: _Part) -> nn.Linear:
            stack = stacked.get_parameter(part.stack)
            height, width = self._cut(stack.to("meta"), part, 0, count).shape
            return nn.Linear(width, height, bias=self._has_bias, device="meta", dtype=stack.dtype)

        self.each: Any = nn.ModuleList(
            nn.ModuleDict({name: layer(part) for name, part in parts.items()}) for _ in range(count)
        )
        # Kept for its activation. The tuple hides it from loaders, which would look in it for weights.
        self._original: tuple[Any] = (without_parameters(stacked),)
        self._grouping = Grouping()
        for name, child in stacked.named_children():
            if child.state_dict() and not any(stack.startswith(f"{name}.") for stack in self._shapes):
                self.add_module(name, child)  # such as a norm after each expert

    @staticmethod
    def _cut(stack: Tensor, part: _Part, expert: int, count: int) -> Tensor:
        whole = stack.view(count, -1, stack.shape[-1])[expert]
        return (whole.t() if part.transposed else whole).chunk(part.of)[part.number]

    @property
    def is_transposed(self) -> bool:
        """What the stacked module says of itself, which peft reads."""
        return getattr(self._original[0], "is_transposed", False)

    def stack(self, name: str) -> Stack:
        layers = [layer for layer, part in self._parts.items() if part.stack == name]
        return Stack(self._shapes[name], layers, self._parts[layers[0]].transposed)

    def stack_names(self) -> list[str]:
        return list(self._shapes)

    def groups(self) -> Iterator[list[str]]:
        """Yield the names of each group of layers that share an input."""
        *first, last = self._parts
        for number in range(len(self.each)):
            yield from ([f"each.{number}.{name}" for name in names] for names in (first, [last]) if names)

    def part_of(self, name: str, stacks: Callable[[str], Tensor]) -> Tensor:
        """Slice the parameter `name` out of the stacked module's, which `stacks` returns by name."""
        if not name.startswith("each."):
            return stacks(name)
        _, number, layer, kind = name.split(".")
        part = self._parts[layer]
        if kind == "bias":
            return stacks(f"{part.stack}_bias")[int(number)].chunk(part.of)[part.number].contiguous()
        return self._cut(stacks(part.stack), part, int(number), len(self.each)).contiguous()

    def stacks(self, own: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Rebuild the stacked parameters from this module's dense ones, which `own` returns by name."""

        def joined(layers: list[str], kind: str) -> Tensor:
            experts = range(len(self.each))
            return torch.stack([torch.cat([own(f"each.{n}.{layer}.{kind}") for layer in layers]) for n in experts])

        found = {}
        for stack in self._shapes:
            shape, layers, transposed = self.stack(stack)
            weights = joined(layers, "weight")
            found[stack] = (weights.mT if transposed else weights).reshape(shape)
            found |= {f"{stack}_bias": joined(layers, "bias")} if self._has_bias else {}
        return found

    def _activate(self, outputs: Tensor) -> Tensor:
        """Return the neurons, from the outputs of the layers that read the input, side by side."""
        original = self._original[0]
        if "gating" not in self._parts:
            return original.act_fn(outputs)
        if hasattr(original, "has_gate"):
            return apply_gate(original, outputs)
        activation = original.act_fn if hasattr(original, "act_fn") else original.mlp.activation_fn
        gate, up = outputs.chunk(2, 1)
        return activation(gate) * up

    def _expert(self, number: int, x: Tensor) -> Tensor:
        expert, (*first, last) = self.each[number], self._parts
        neurons = self._activate(torch.cat([expert[name](x) for name in first], 1))
        return after_expert(self._original[0], expert[last](neurons), number)

    @property
    def activation(self) -> Callable[[Tensor], Tensor] | None:
        """What a grouped launch runs between its stages. None is SwiGLU, which its kernels have within them."""
        original = self._original[0]
        silu = type(getattr(original, "act_fn", None)).__name__ in ("SiLU", "SiLUActivation")
        plain = "gating" in self._parts and (has_plain_gate(original) or not hasattr(original, "has_gate"))
        return None if silu and plain else self._activate

    def grouped(self) -> GroupedExperts | str:
        """Return what runs all experts together when no gradient is needed, or why they run one after another."""
        if getattr(self._original[0], "has_post_expert_norm", False):
            return "each is followed by a norm"
        return self._grouping.of(self.each)

    def kernels(self, tokens: int, top_k: int) -> tuple[str, ...]:
        """Return the names of the kernels that run each stage of the experts when no gradient is needed."""
        if isinstance(grouped := self.grouped(), str):
            return (f"one after another, because {grouped}",)
        return grouped.kernels(tokens, top_k)

    def _grouped_for(self, x: Tensor) -> GroupedExperts | None:
        if is_compiling() or type(x) is not Tensor:
            return None
        if torch.is_grad_enabled():
            self._grouping.doubt_scales()
            return None
        if isinstance(grouped := self.grouped(), str) or (x.device, x.dtype) != grouped.variant[:2]:
            return None
        kind = x.device.type
        return None if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype else grouped

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sum the routed experts' weighted outputs. hidden_states: [..., hidden]; the others: [tokens, top_k]."""
        if grouped := self._grouped_for(rows := hidden_states.flatten(0, -2)):
            return grouped(rows, top_k_index, top_k_weights, self.activation).view_as(hidden_states)
        total = torch.zeros_like(rows)
        for number in top_k_index.unique().tolist():
            if 0 <= number < len(self.each):  # any other index stands for no expert
                tokens, slots = torch.where(top_k_index == number)
                y = self._expert(number, rows[tokens]) * top_k_weights[tokens, slots, None]
                total.index_add_(0, tokens, y.to(total.dtype))
        return total.view_as(hidden_states)


class MaskedExperts(SplitExperts):
    """Experts that are each given all tokens, with zeros for those that are routed elsewhere, as Llama 4's are."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        """hidden_states: [experts × tokens, hidden]. Zeros give zeros, so those rows are skipped."""
        routed = hidden_states.view(len(self.each), -1, hidden_states.shape[-1]).any(-1)
        choices = torch.where(routed, torch.arange(len(routed), device=routed.device)[:, None], -1).view(-1, 1)
        return super().forward(hidden_states, choices, hidden_states.new_ones(choices.shape))


class SortedExperts(SplitExperts):
    """One layer of each expert, given the tokens in the order of their experts, as JetMoE's are."""

    def grouped(self) -> str:
        return "the model counts each one's tokens on the host"

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:  # type: ignore[override]
        pairs = zip(self.each, inputs.split(expert_size), strict=True)
        return torch.cat([expert["out"](rows) for expert, rows in pairs if len(rows)])


def _split(module: Any) -> SplitExperts | None:
    """Return what stands in for a module of stacked experts, or None for any other module."""
    if not hasattr(module, "num_experts") and not hasattr(module, "has_gate"):
        return None
    stacks = {name: own for name, own in module.named_parameters() if own.dim() > 1 and not name.endswith("_bias")}
    own = {name: stack for name, stack in stacks.items() if "." not in name and stack.dim() == 3}
    arguments, transposed = len(inspect.signature(module.forward).parameters), getattr(module, "is_transposed", False)
    if own.keys() == {"gate_up_proj", "down_proj"}:
        masked = arguments == 1
        return (MaskedExperts if masked else SplitExperts)(module, _fused(transposed or masked), len(own["down_proj"]))
    if own.keys() == {"up_proj", "down_proj"} and hasattr(module, "has_gate"):
        parts = {"upward": _Part("up_proj", transposed), "out": _Part("down_proj", transposed)}
        return SplitExperts(module, parts, len(own["down_proj"]))
    if own.keys() == {"weight"} and arguments == 2:
        return SortedExperts(module, {"out": _Part("weight")}, len(own["weight"]))
    if stacks.keys() == {"mlp.w1", "mlp.v1", "mlp.w2"}:  # DBRX's, which are [experts × neurons, hidden]
        parts = {"gating": _Part("mlp.w1"), "upward": _Part("mlp.v1"), "out": _Part("mlp.w2", transposed=True)}
        return SplitExperts(module, parts, module.num_experts)
    return None


def experts_in(module: nn.Module) -> dict[str, SplitExperts]:
    return {name: child for name, child in module.named_modules() if isinstance(child, SplitExperts)}


def expert_groups(block: nn.Module) -> list[list[str]]:
    """Return the names of the layers that see only the tokens routed to them, in groups that read one input.

    Experts that are modules of their own, in a list of that name, are not traced, so each layer is a group.
    """
    groups = [[f"{at}.{name}" for name in group] for at, own in experts_in(block).items() for group in own.groups()]
    for at, own in block.named_modules():
        if at.rpartition(".")[2] == "experts" and isinstance(own, nn.ModuleList | nn.ModuleDict):
            groups += [[name] for name, layer in own.named_modules(prefix=at) if isinstance(layer, nn.Linear)]
    return groups


def split_experts(model: nn.Module) -> None:
    """Replace stacked experts with `SplitExperts`, in a model whose blocks are on the meta device."""
    for name, module in list(model.named_modules()):
        if (split := _split(module)) is not None:
            model.set_submodule(name, split)
