"""Calling any module on an example input, whatever the form of its arguments and outputs."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

Example = Tensor | tuple[Any, ...] | Mapping[str, Any]  # one argument, positional ones, or keywords


def _moved(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        # A copy, because a module may change its input in place.
        return value.detach().to(device, dtype if value.is_floating_point() else None, copy=True)
    if isinstance(value, Mapping):
        return {key: _moved(part, device, dtype) for key, part in value.items()}
    return type(value)(_moved(part, device, dtype) for part in value) if type(value) in (list, tuple) else value


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return nested arguments with each tensor changed, in new containers of the same types."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, MutableMapping):
        (new := copy.copy(value)).update({key: map_tensors(part, change) for key, part in value.items()})
        return new
    return type(value)(map_tensors(part, change) for part in value) if type(value) in (list, tuple) else value


def call(model: Callable[..., Any], example: Example, device: torch.device, dtype: torch.dtype) -> Any:
    moved = _moved(example, device, dtype)
    if isinstance(moved, Mapping):
        return model(**moved)
    return model(*moved) if isinstance(moved, tuple) else model(moved)


def float_outputs(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = vars(output)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [tensor for part in parts for tensor in float_outputs(part)]


def outputs_of(model: nn.Module, example: Example) -> list[Tensor]:
    like = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    return [part.double() for part in float_outputs(call(model, example, like.device, like.dtype))]
