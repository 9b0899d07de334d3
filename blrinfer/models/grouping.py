"""Keeping a block's grouped launch in step with the layers of its experts, which stay ordinary modules."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.compat import has_hooks, own_modules, own_parameters, version_of
from blrinfer.kernels.experts import directory
from blrinfer.kernels.experts.grouped import GroupedExperts, obstacle_on
from blrinfer.kernels.launch import Variant
from blrinfer.models.linear import CompressedLinear


def _bind(experts: Sequence[Sequence[Any]], variant: Variant) -> GroupedExperts | str:
    stages = [layers[:-1] for layers in experts], [layers[-1:] for layers in experts]
    for layer in chain(*experts):
        tensors = [*layer.parameters()]
        if any(type(own) is not nn.Parameter or own.device != variant.device for own in tensors):
            return "they are not whole on one device"
        if any(own.is_floating_point() and own.dtype != variant.dtype for own in tensors):
            return "they differ in type"
    weights = [[[layer.compressed_weight for layer in layers] for layers in stage] for stage in stages]
    if reason := next(filter(None, map(directory.obstacle, weights)), None):
        return reason
    biases = [[layer.bias for layers in stage for layer in layers] for stage in stages]
    if any(len({bias is None for bias in own}) > 1 for own in biases):
        return "only some have a bias"
    return GroupedExperts(weights, [[] if own[0] is None else own for own in biases], variant)


def _share_scales(experts: Sequence[Sequence[Any]]) -> bool:
    """Return whether each expert's layers that read its input scale it alike. This waits for the device once."""
    readers = (directory.coded([layer.compressed_weight for layer in layers[:-1]]) for layers in experts)
    pairs = [(first.stored[2][0], own.stored[2][0]) for first, *rest in filter(None, readers) for own in rest]
    return not pairs or torch.equal(*map(torch.cat, zip(*pairs, strict=True)))


class Grouping:
    """The grouped launch of some experts. It is made again when their layers are no longer what they were."""

    def __init__(self) -> None:
        self._state: Any = None  # what the launch was made from, which keeps no weight alive
        self._found: GroupedExperts | str = ""
        self._versions: list[int | None] | None = None  # of the input scales, when they were last compared
        self._shared = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Grouping, ()

    def doubt_scales(self) -> None:
        """Have the input scales compared again. Some ways of changing a tensor leave its version as it is."""
        self._versions = None

    def of(self, each: Any) -> GroupedExperts | str:
        """Return the launch for these experts' layers as they now are, or why they cannot have one.

        Each eager call comes through here, and a block has hundreds of layers, so the loops are kept short.
        """
        if not isinstance(each, nn.ModuleList):
            return "they have an adapter"
        if type(first := own_modules(each[0])["out"]) is CompressedLinear:
            variant = Variant(next(first.parameters()).device, first.dtype, False)
            if reason := obstacle_on(*variant[:2]):
                return reason
        experts = [[*own_modules(expert).values()] for expert in own_modules(each).values()]
        if {*map(type, layers := [*chain(*experts)])} != {CompressedLinear}:
            return "a layer of one is dense or has an adapter"
        if has_hooks(layers, True) or any("forward" in vars(layer) for layer in layers):
            return "a layer of one has a hook"
        held = [*map(own_parameters, layers)]
        tensors = [tensor for own in held for tensor in own.values() if tensor is not None]
        if {*map(type, tensors)} != {nn.Parameter}:
            return "they are not whole on one device"
        if (state := (variant, [layer.key for layer in layers], [*map(Tensor.data_ptr, tensors)])) != self._state:
            self._state, self._found, self._versions = state, _bind(experts, variant), None
        if isinstance(self._found, str):
            return self._found
        if (versions := [version_of(own["input_scales"]) for own in held if "input_scales" in own]) != self._versions:
            self._shared, self._versions = _share_scales(experts), versions
        return self._found if self._shared else "training has given a gate other input scales than the layer beside it"
