"""What is checked of a dense model before any work is done on it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blrinfer.converters.config import Config
from blrinfer.errors import BlrinferError, option
from blrinfer.models.checkpoint.load import load_complete, load_config, load_meta_model
from blrinfer.models.checkpoint.modules import module_config
from blrinfer.models.checkpoint.schema import METHOD, WIDENED, quantization_method
from blrinfer.models.checkpoint.sources import MERGE_ADAPTER
from blrinfer.models.experts import split_experts
from blrinfer.models.families import modality_of
from blrinfer.models.layers import (
    compressed_layers,
    dense_layers,
    find_blocks,
    find_towers,
    select_towers,
    target_layers,
)
from blrinfer.models.streaming import StreamedModel


def _towers(model: Any, config: Config) -> list[str]:
    """Return the towers to compress, the main one first: both of an encoder-decoder, and others on request."""
    if not isinstance(model, PreTrainedModel):
        return []
    main, towers = find_blocks(model)[0], find_towers(model)
    if not (config.towers or model.config.is_encoder_decoder):
        return [main]
    if model.config.is_encoder_decoder and modality_of(model) == "text":  # text does not reach a vision tower
        parts = (own for own in model.modules() if isinstance(own, PreTrainedModel) and modality_of(own) != "text")
        unreached = {module for own in parts for module in own.modules()}
        towers = {name: own for name, own in towers.items() if own not in unreached} or towers
        main = main if main in towers else next(iter(towers))
    # Images reach only their own tower. A list of small heads or projections is none.
    within = set((model if config.images is None else model.get_encoder(modality="image")).modules())
    others = [name for name, own in towers.items() if own in within and len(dense_layers(own)) >= 3 * len(own)]
    if config.towers and not set(others) - {main}:
        raise BlrinferError(f"the {type(model).__name__} has no tower beside {main}; drop {option('towers', True)}")
    return list(dict.fromkeys([main, *others]))


def prepared(source: StreamedModel, towers: list[str]) -> StreamedModel:
    """Return a transformers model as the pipeline takes it: with these target towers, and with split experts."""
    return (source.with_towers(towers) if len(towers) > 1 else source).with_split_experts()


def check_source(source: Any, config: Config) -> tuple[StreamedModel | None, Any]:
    """Check a module, a folder or a hub id. Return it if it is in memory, and its meta model with split experts."""
    if not isinstance(source, nn.Module) and module_config(source) is not None:
        source = load_complete(source)  # only transformers' models can be read a block at a time
    given = isinstance(source, nn.Module)
    method = quantization_method(getattr(source, "config", None) if given else load_config(source))
    if (method and (given or method not in WIDENED)) or (given and compressed_layers(source)):
        done = "compressed" if method in (METHOD, None) else f"quantized with {method}"
        instead = (
            "pass its folder or its hub id" if method in WIDENED else "compress the dense model that it was made from"
        )
        raise BlrinferError(f"the model is already {done}; {instead}")
    # With peft, transformers would save the adapter in place of the result. Without it, it ignores the adapter.
    adapted = given and any(type(module).__module__.startswith("peft.") for module in source.modules())
    if adapted or (not given and Path(source, "adapter_config.json").exists()):
        raise BlrinferError(f"the model has an adapter; {MERGE_ADAPTER}")
    if offloaded := given and next((name for name, own in source.named_parameters() if own.is_meta), None):
        raise BlrinferError(f"{offloaded} is offloaded; load the model without a device_map, or pass its folder")
    if not target_layers(model := source if given else load_meta_model(source)):
        raise BlrinferError(f"the {type(model).__name__} has no linear layers inside it")
    towers = _towers(model, config)
    if streamed := StreamedModel.of(model) if given else None:
        model = (streamed := prepared(streamed, towers) if streamed.config else streamed).meta_model
    else:
        select_towers(model, towers)
        split_experts(model)
    config.recipe.check(target_layers(model))
    return streamed, model


def check_finite(parameters: Iterable[tuple[str, Tensor]]) -> None:
    for name, parameter in parameters:
        if parameter.numel() and not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise BlrinferError(f"the source's {name} has values that are not finite")
