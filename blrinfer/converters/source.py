"""What is checked of a dense model before any work is done on it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.recipe import Recipe
from blrinfer.errors import BlrinferError
from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.checkpoint.sources import MERGE_ADAPTER, Source
from blrinfer.models.layers import compressed_layers, target_layers


def _refuse(done: str) -> BlrinferError:
    return BlrinferError(f"the model is already {done}; compress the dense model that it was made from")


def check_dense(config: Any) -> None:
    if method := quantization_method(config):
        raise _refuse("compressed" if method == METHOD else f"quantized with {method}")


def check_merged(model: Source | nn.Module) -> None:
    """With peft, transformers would save the adapter in place of the result. Without it, it ignores the adapter."""
    if isinstance(model, nn.Module):
        adapted = any(type(module).__module__.startswith("peft.") for module in model.modules())
    else:
        adapted = Path(model, "adapter_config.json").exists()
    if adapted:
        raise BlrinferError(f"the model has an adapter; {MERGE_ADAPTER}")


def check_structure(model: nn.Module, recipe: Recipe) -> None:
    """Works on the meta device too."""
    check_dense(getattr(model, "config", None))
    if compressed_layers(model):
        raise _refuse("compressed")
    if not (layers := target_layers(model)):
        raise BlrinferError(f"the {type(model).__name__} has no linear layers inside it")
    recipe.check(layers)


def check_in_memory(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise BlrinferError(f"{name} is offloaded; load the model without a device_map, or pass its folder")


def check_finite(parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, parameter in parameters:
        if parameter.numel() and not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise BlrinferError(f"the source's {name} has values that are not finite")
