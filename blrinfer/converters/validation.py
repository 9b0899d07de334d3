"""What is checked of a dense model before any work is done on it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.recipe import Recipe
from blrinfer.errors import BlrinferError
from blrinfer.models.checkpoint.load import load_complete, load_config, load_meta_model
from blrinfer.models.checkpoint.modules import module_config
from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.checkpoint.sources import MERGE_ADAPTER
from blrinfer.models.experts import split_experts
from blrinfer.models.layers import compressed_layers, target_layers
from blrinfer.models.streaming import StreamedModel


def check_source(source: Any, recipe: Recipe) -> tuple[StreamedModel | None, Any]:
    """Check a module, a folder or a hub id. Return it if it is in memory, and its meta model with split experts."""
    if not isinstance(source, nn.Module) and module_config(source) is not None:
        source = load_complete(source)  # only transformers' models can be read a block at a time
    given = isinstance(source, nn.Module)
    method = quantization_method(getattr(source, "config", None) if given else load_config(source))
    if method or (given and compressed_layers(source)):
        done = "compressed" if method in (METHOD, None) else f"quantized with {method}"
        raise BlrinferError(f"the model is already {done}; compress the dense model that it was made from")
    # With peft, transformers would save the adapter in place of the result. Without it, it ignores the adapter.
    adapted = given and any(type(module).__module__.startswith("peft.") for module in source.modules())
    if adapted or (not given and Path(source, "adapter_config.json").exists()):
        raise BlrinferError(f"the model has an adapter; {MERGE_ADAPTER}")
    if offloaded := given and next((name for name, own in source.named_parameters() if own.is_meta), None):
        raise BlrinferError(f"{offloaded} is offloaded; load the model without a device_map, or pass its folder")
    if not target_layers(model := source if given else load_meta_model(source)):
        raise BlrinferError(f"the {type(model).__name__} has no linear layers inside it")
    if streamed := StreamedModel.of(model) if given else None:
        model = (streamed := streamed.with_split_experts() if streamed.config else streamed).meta_model
    else:
        split_experts(model)
    recipe.check(target_layers(model))
    return streamed, model


def check_finite(parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, parameter in parameters:
        if parameter.numel() and not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise BlrinferError(f"the source's {name} has values that are not finite")
