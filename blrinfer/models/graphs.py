"""Decoding from a CUDA graph.

A step launches hundreds of small kernels, and the host cannot do that as fast as the GPU runs them. A capture
costs about two steps, where torch.compile takes a minute, so it is worthwhile for all but the shortest answers.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticCache, StaticLayer

from blrinfer.compat import can_compile_fullgraph


def _on_one_gpu(model: Any) -> bool:
    return model.device.type == "cuda" and len(set(getattr(model, "hf_device_map", {}).values())) <= 1


def static_cache(model: Any, length: int) -> StaticCache | None:
    """Return a KV cache with which the model's decode step can be captured, or None if it cannot be."""
    config = model.config.get_text_config()
    # These rotary embeddings, and sliding windows, choose a branch on the host from the position.
    branches = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    has_experts = any("experts" in name for name, _ in model.named_modules())
    if not _on_one_gpu(model) or branches or has_experts or not can_compile_fullgraph(model):
        return None
    cache = StaticCache(config=model.config, max_cache_len=length)
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "is_sliding", False) and layer.max_cache_len >= length:
            cache.layers[number] = StaticLayer(max_cache_len=length)
    return cache if all(type(layer) is StaticLayer for layer in cache.layers) else None


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one capture stream of a device. cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _tensors(arguments: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among the arguments, in a fixed order. Attention masks can come as a dictionary."""
    found = []
    for value in arguments.values():
        found += _tensors(value) if isinstance(value, dict) else [value] if isinstance(value, Tensor) else []
    return found


def _cloned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _cloned(member) for name, member in value.items()}
    return value.clone() if isinstance(value, Tensor) else value


def replaying(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a model's forward, for use with one static cache. Each step's output overwrites the last one's.

    Calls run eagerly until the same shapes have come twice in a row with one token. That call is captured.
    """
    graph = torch.cuda.CUDAGraph()
    last = captured = output = None
    inputs: list[Tensor] = []

    @wraps(forward)  # `generate` reads the signature
    def step(**arguments: Any) -> Any:
        nonlocal last, captured, output, inputs
        shapes = [tensor.shape for tensor in _tensors(arguments)]
        if captured is None and shapes == last and arguments["input_ids"].shape[1] == 1:
            static = _cloned(arguments)
            with torch.cuda.graph(graph, stream=_capture_stream(arguments["input_ids"].device)):
                output = forward(**static)
            captured, inputs = shapes, _tensors(static)
        last = shapes
        if shapes != captured:
            return forward(**arguments)
        for static_input, new in zip(inputs, _tensors(arguments), strict=True):
            static_input.copy_(new)
        graph.replay()
        return output

    return step
