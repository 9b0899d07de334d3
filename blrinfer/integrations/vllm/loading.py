"""Loading a checkpoint into the model that vLLM has built."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

from blrinfer.errors import BlrinferError
from blrinfer.formats.codecs import FLOAT
from blrinfer.integrations.vllm.embeddings import give_embeddings
from blrinfer.integrations.vllm.experts import give_experts
from blrinfer.integrations.vllm.probes import Probes
from blrinfer.models.checkpoint.load import load_meta_model, trusting
from blrinfer.models.checkpoint.schema import METHOD, BlrinferConfig
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.checkpoint.verify import verify, weight_files


def check_settings() -> None:
    """Refuse those of vLLM's settings under which the layers would not be loaded, or not be offloaded."""
    config = get_current_vllm_config()
    if not isinstance(get_model_loader(config.load_config), DefaultModelLoader):
        raise BlrinferError(f"--load-format {config.load_config.load_format} cannot load compressed layers; drop it")
    if config.offload_config.uva.cpu_offload_gb or config.offload_config.prefetch.offload_group_size:
        raise BlrinferError("compressed layers cannot be offloaded; drop --cpu-offload-gb and --offload-group-size")


@cache
def take_over_loading() -> None:
    """Have vLLM's usual loader hand our checkpoints to `_load`. A quantization config has no way to choose a loader."""
    usual = DefaultModelLoader.load_weights

    def load_weights(loader: Any, model: nn.Module, model_config: Any) -> None:
        (_load if model_config.quantization == METHOD else usual)(loader, model, model_config)

    DefaultModelLoader.load_weights = load_weights


def _checked_model(loader: Any, model_config: Any) -> Any:
    """Check the files, since vLLM leaves a quantized model's missing tensors as they are, and return its meta model."""
    folder = model_config.model
    if not Path(folder).is_dir():
        place = {"revision": model_config.revision, "cache_dir": loader.load_config.download_dir}
        folder = snapshot_download(folder, allow_patterns=["*.safetensors", "*.json", "*.py"], **place)
    with trusting(model_config.trust_remote_code):
        inspect(folder)
        if torch.distributed.get_rank() == 0:
            verify(weight_files(Path(folder)), required=False)
        return load_meta_model(folder)


def _receive(probes: Probes, usual: Callable[..., None], probe: Tensor, tensor: Tensor, *args: Any, **kw: Any) -> None:
    usual(probe, probes.for_dense(tensor) if tensor.is_floating_point() else tensor, *args, **kw)


def _expand(probes: Probes, usual: Callable[..., None], weight: Tensor, tensor: Tensor, *args: Any, **kw: Any) -> None:
    usual(weight, tensor if tensor.is_floating_point() else probes.to_dense(tensor), *args, **kw)


def _load(loader: Any, model: Any, model_config: Any) -> None:
    stored = _checked_model(loader, model_config)
    records = BlrinferConfig(**stored.config.quantization_config)
    with_lora = get_current_vllm_config().lora_config is not None
    probes = Probes(stored, records, get_tensor_model_parallel_world_size(), dense_order=with_lora)
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "shard")}
    for layer in layers.values():
        layer.weight.weight_loader = partial(_receive, probes, layer.weight.weight_loader)
    for layer in model.modules():  # vLLM keeps some small layers dense, such as the gate of a shared expert
        if isinstance(layer, ReplicatedLinear) and not hasattr(layer, "shard"):
            layer.weight.weight_loader = partial(_expand, probes, layer.weight.weight_loader)
    model.load_weights(probes.translate(loader.get_all_weights(model_config, model)))

    for name, layer in layers.items():
        if layer.weight.min() < 0:
            raise BlrinferError(f"the checkpoint has no weight for vLLM's layer {name}")
        like = layer.weight.new_empty(0, dtype=layer.params_dtype)
        layer.shard, given = probes.shard(layer.weight[:, 0].cpu(), layer.quant_method.inputs, layer.tp_rank, like)
        layer.weight = nn.Parameter(like, requires_grad=False)  # vLLM's LoRA looks here for the device
        if layer.bias is not None:
            layer.bias.data = layer.bias.data[given.to(like.device)]
    if records.embeddings != FLOAT.name:
        give_embeddings(model, stored, probes.held)
    probes.unused |= give_experts(model, stored, probes.held)

    stages: list[Any] = [None] * get_pp_group().world_size
    torch.distributed.all_gather_object(stages, probes.unused, get_pp_group().cpu_group)
    if unused := set.intersection(*stages):
        raise BlrinferError(f"vLLM's {type(model).__name__} keeps {min(unused)} in a layer that cannot be compressed")
