"""Finding the linear layers of a module that read one input, by watching a copy of it start on zeros.

This needs no inputs of the model's own, so it serves any module that is loaded. `tracing.py` has real ones.
"""

import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from blrinfer.compat import attention_implementation, version_of, with_children
from blrinfer.models.linear import CompressedLinear, JoinedLinear


def _required_arguments(module: nn.Module) -> dict[str, None]:
    """Return None for each argument that the module's forward needs after its input."""
    rest = list(inspect.signature(type(module).forward).parameters.values())[2:]
    named = (own for own in rest if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY))
    return {own.name: None for own in named if own.default is own.empty}


class _Call(NamedTuple):
    layer: Any
    x: Tensor
    version: int | None  # of the input
    y: Tensor


def _watch(module: nn.Module, x: Tensor, sliced: Container[Any], rotary: bool) -> tuple[list[_Call], Any]:
    """Return each call that the module makes of its linear layers, and its result, or None if it fails.

    No layer multiplies, and those that are `sliced` return a part of a wider tensor. An attention or an MLP projects
    its input first, so it does not matter that many then fail for lack of their other arguments.
    """
    calls, result = list[_Call](), None

    def note(layer: Any, given: Tensor) -> Tensor:
        y = given.new_zeros((*given.shape[:-1], layer.out_features * (1 + (layer in sliced))))
        calls.append(_Call(layer, given, version_of(given), y[..., : layer.out_features]))
        return calls[-1].y

    stubs = {name: copy.copy(layer) for name, layer in _linear_children(module).items()}
    for name, stub in stubs.items():
        stub.forward = partial(note, getattr(module, name))
    more = {"position_embeddings": (x[..., :1],) * 2} if rotary else {}  # the cosines and sines of transformers
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        result = type(module).forward(with_children(module, stubs), x, **_required_arguments(module) | more)
    return calls, result


def _linear_children(module: nn.Module) -> dict[str, Any]:
    return {
        name: own for name, own in module.named_children() if type(own) in (CompressedLinear, JoinedLinear, nn.Linear)
    }


def _takes_slices(module: nn.Module, x: Tensor, members: list[Any]) -> bool:
    """Return whether the module runs to its end on sliced outputs of the members, and returns another layer's."""
    if attention_implementation(getattr(module, "config", None)) == "flex_attention":  # which would be compiled
        return False
    for rotary in (False, True):
        calls, result = _watch(module, x, members, rotary)
        if calls and calls[-1].layer not in members:
            return calls[-1].y is (result[0] if isinstance(result, tuple) and result else result)
    return False


def sharing_layers(module: nn.Module) -> tuple[list[list[nn.Module]], bool]:
    """Return the sets of the module's children that are given one unchanged tensor. Each has a compressed layer.

    Return too whether their outputs may be slices of one tensor. Some modules `view` them in ways that need a copy.
    """
    layers = _linear_children(module).values()
    widths = Counter(layer.in_features for layer in layers)
    compressed = [own for own in layers if type(own) is CompressedLinear and widths[own.in_features] > 1]
    if not compressed or any(parameter.is_meta for own in layers for parameter in own.parameters()):
        return [], False
    first, readers = compressed[0], dict[tuple[int, int | None], list[nn.Module]]()
    with torch.inference_mode(False), torch.no_grad():
        x = torch.zeros(2, 3, first.in_features, dtype=first.dtype, device=next(first.parameters()).device)
        calls = _watch(module, x, (), False)[0] or _watch(module, x, (), True)[0]
        counts = Counter(call.layer for call in calls)
        for call in calls:
            if counts[call.layer] == 1:
                readers.setdefault((id(call.x), call.version), []).append(call.layer)
        sets = [own for own in readers.values() if len(own) > 1 and CompressedLinear in map(type, own)]
        return sets, bool(sets) and _takes_slices(module, x, [layer for own in sets for layer in own])
