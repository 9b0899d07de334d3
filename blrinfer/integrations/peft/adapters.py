"""Using a saved LoRA adapter: beside a loaded model's layers, or merged into a dense model's weights."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.errors import BlrinferError, explained
from blrinfer.models.checkpoint.load import load_complete, open_streamed
from blrinfer.models.checkpoint.sources import Source
from blrinfer.models.layers import copy_module, named_tensors
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel

Folder = str | os.PathLike[str]


def adapter_config(folder: Folder) -> Any:
    """Return the config of a folder with a plain LoRA adapter, and refuse any other. It reads no weights."""
    if not Path(folder, "adapter_config.json").is_file():
        raise BlrinferError(f"{folder} has no adapter_config.json; give a folder that peft's save_pretrained wrote")
    if not any(Path(folder, f"adapter_model.{suffix}").is_file() for suffix in ("safetensors", "bin")):
        raise BlrinferError(f"{folder} has no adapter_model.safetensors")  # peft would look for it on the hub
    if find_spec("peft") is None:
        raise BlrinferError("an adapter needs peft: pip install 'blrinfer[lora]'")
    from peft import PeftConfig

    from blrinfer.integrations.peft.injection import check_config

    with explained(f"the adapter_config.json of {folder} cannot be read"):
        config = PeftConfig.from_pretrained(os.fspath(folder))
    check_config(config)
    return config


def _tuned(model: nn.Module, folder: Folder) -> Any:
    config = adapter_config(folder)
    from peft import PeftModel

    with explained(f"the adapter {folder} does not fit this model"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft corrects for each layer
        # By default peft only warns of tensors that it could not place, and runs without them.
        options = {"config": config, "torch_device": "cpu", "strict_adapter_check": "error"}
        return PeftModel.from_pretrained(model, os.fspath(folder), **options)


def with_adapter(model: Any, folder: Folder | None) -> Any:
    """Put the folder's LoRA adapter on a loaded model, compressed or dense, and return that same model.

    It stays a transformers model, with peft's layers inside it. Without a folder it is left as it is.
    """
    return model if folder is None else _tuned(model, folder).get_base_model()


@contextmanager
def open_adapted(source: Source, folder: Folder | None) -> Iterator[StreamedModel]:
    """Open a model to run a block at a time. With an adapter, the host holds the whole of it, as it is stored."""
    if folder is None:
        with open_streamed(source) as model:
            yield model
    else:
        adapter_config(folder)
        yield StreamedModel.of(with_adapter(load_complete(source), folder))


def _untie(model: Any) -> None:
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())


def merged(dense: StreamedModel, folder: Folder) -> StreamedModel:
    """Return the dense model with the adapter merged in. The blocks' matrices are still read one at a time."""
    inside = (pair for own in zip(dense.blocks, dense.paths, strict=True) for pair in named_tensors(*own).items())
    unread = {name for name, own in inside if own.dim() > 1 and own.is_meta}

    def value(name: str, tensor: Tensor) -> Tensor:
        # Memory that is never written takes no pages.
        return torch.empty_like(tensor, device=HOST) if name in unread else dense.value(name, tensor, HOST).clone()

    shell, result = copy_module(dense.meta_model, value), copy_module(dense.meta_model)
    head, blank = shell.get_output_embeddings(), named_tensors(shell)
    if tied := head is not None and head.weight is shell.get_input_embeddings().weight:
        _untie(shell)  # an update of one end must not reach the other
    tuned, updates = _tuned(shell, folder), {}
    from peft.tuners.tuners_utils import BaseTunerLayer

    for path, layer in shell.named_modules():
        name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
        if isinstance(layer, BaseTunerLayer) and name in unread:
            updates[name], layer.merge = layer, lambda **_: None  # its update is added when the weight is read
    shell.config.tie_word_embeddings = False  # or peft would warn of that
    tensors = named_tensors(shell := tuned.merge_and_unload())
    if tied and not torch.equal(shell.get_output_embeddings().weight, shell.get_input_embeddings().weight):
        _untie(result)
        result.config.tie_word_embeddings = result.config.get_text_config().tie_word_embeddings = False

    def read(name: str) -> Tensor:
        if name not in unread or tensors[name] is not blank[name]:  # the adapter may bring whole modules
            return tensors[name]
        weight = dense.read(name)
        return weight.float() + updates[name].get_delta_weight("default") if name in updates else weight

    def outside_blocks(name: str, tensor: Tensor) -> Tensor:
        return tensors[name].to(tensor.dtype) if dense.index_of(name) is None else tensor.to("meta")

    return StreamedModel(copy_module(result, outside_blocks), read)
