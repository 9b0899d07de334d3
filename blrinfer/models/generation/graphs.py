"""Decoding from a CUDA graph.

A step launches hundreds of small kernels, and the host cannot do that as fast as the GPU runs them. A capture
costs about two steps, where torch.compile takes a minute, so it is worthwhile for all but the shortest answers.
"""

import copy
import threading
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.cache_utils import StaticCache, StaticLayer

from blrinfer.compat import attention_implementation, can_compile_fullgraph
from blrinfer.models.experts import SplitExperts
from blrinfer.models.layers import cache_keyword
from blrinfer.models.patching import OwnMethods, shallow_copy

# Those that the converter captures unasked. Their passes are tested never to wait for the device.
REPLAYED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3", "gpt_neox", "gpt2")
_ONE_CAPTURE = threading.RLock()  # a capture fails if another thread uses the GPU meanwhile
_DEFAULT_NEW_TOKENS = 20  # transformers'
# With these, `generate` has a cache or passes of its own, or keeps outputs that a replay would overwrite.
_OWN_CACHE = ("cache", "past_key_values", "cache_implementation", "inputs_embeds", "custom_generate", "guidance_scale")
_KEPT_OUTPUTS = ("output_attentions", "output_hidden_states")


def _on_one_gpu(model: Any) -> bool:
    return model.device.type == "cuda" and len(set(getattr(model, "hf_device_map", {}).values())) <= 1


def _new_cache(model: Any, length: int) -> StaticCache:
    cache = StaticCache(config=model.config, max_cache_len=length)
    for number, layer in enumerate(cache.layers):
        if getattr(layer, "is_sliding", False) and layer.max_cache_len >= length:
            cache.layers[number] = StaticLayer(max_cache_len=length)
    return cache


def obstacle(model: Any, length: int) -> str | None:
    """Return why the model's decode steps cannot be captured up to this many tokens, or None if they can."""
    config = model.config.get_text_config()
    if not _on_one_gpu(model):
        return "the model is not whole on one GPU"
    # Each of the following chooses a branch on the host, from the position or from a tensor's values.
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "the model's rotary embedding changes with the length"
    for name, module in model.named_modules():
        if isinstance(module, SplitExperts):
            if isinstance(reason := module.grouped(), str):
                return f"the experts run one after another, since {reason}"
        elif name.endswith("experts") and not name.endswith("shared_experts"):
            return "the model routes its tokens to experts that are dense or have an adapter"
    if (attention := attention_implementation(config)) not in ("sdpa", "eager"):
        return f"the model's attention is {attention}, not sdpa"
    if model.config.is_encoder_decoder or not can_compile_fullgraph(model):
        return f"a step of {type(model).__name__} cannot be captured"
    if any(type(layer) is not StaticLayer for layer in _new_cache(model, length).layers):
        return f"the model has a recurrent layer, or a sliding window of under {length} tokens"
    return None


def known_to_replay(model: Any, length: int) -> bool:
    """Return whether the model is of a tested type, and its attention is SDPA over all of this many tokens."""
    known = model.config.model_type in REPLAYED_TYPES and type(model).__module__.startswith("transformers.")
    return known and attention_implementation(model.config) == "sdpa" and not obstacle(model, length)


def static_cache(model: Any, length: int) -> StaticCache | None:
    """Return a KV cache with which the model's decode step can be captured, or None if it cannot be."""
    return None if obstacle(model, length) else _new_cache(model, length)


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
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
            with torch.cuda.graph(graph, stream=capture_stream(arguments["input_ids"].device)):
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


def generate_with(model: Any, cache: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call transformers' `generate` with this cache, or None. If `static_cache` made it, a graph runs the steps.

    Each call captures its own graph, so none outlives a move of the weights or a change of adapter.
    """
    if cache is None:
        return type(model).generate(model, *arguments, **options)
    twin, options[cache_keyword(model)] = shallow_copy(model), cache
    twin.generation_config = config = copy.copy(model.generation_config)
    config.cache_implementation, config.disable_compile = None, True
    if not isinstance(cache, StaticCache):
        return twin.generate(*arguments, **options)
    with _ONE_CAPTURE, torch.cuda.device(model.device):
        twin.forward = replaying(model.forward)
        return twin.generate(*arguments, **options)


def _unsuitable(config: GenerationConfig, options: dict[str, Any]) -> str | None:
    """Return why a call of `generate` with these settings and other keywords is not a plain loop of steps."""
    if (mode := config.get_generation_mode(options.get("assistant_model"))) not in ("greedy_search", "sample"):
        return f"the call asks for {mode.value.replace('_', ' ')}"
    given = vars(config) | options
    names = [name for name in _OWN_CACHE if given.get(name) is not None] + [*filter(given.get, _KEPT_OUTPUTS)]
    names += ["use_cache=False"] * (config.use_cache is False) + ["no input_ids"] * (given["input_ids"] is None)
    return f"the call has {names[0]}" if names else None


class GraphDecoding(OwnMethods):
    """The `generate` of a model that was loaded with `cuda_graphs=True`."""

    NAMES = ("generate",)

    def generate(self, inputs: Any = None, generation_config: Any = None, *arguments: Any, **options: Any) -> Any:
        model, config = self.model, copy.deepcopy(generation_config or GenerationConfig())
        config.update(**model.generation_config.to_dict() | {"cache_implementation": None}, defaults_only=True)
        others, cache = {"input_ids": inputs} | config.update(**options), None
        if (reason := _unsuitable(config, others)) is None:
            length = others["input_ids"].shape[1] + (config.max_new_tokens or _DEFAULT_NEW_TOKENS)
            length = length if config.max_new_tokens else max(length, config.max_length or 0)
            reason, cache = obstacle(model, length), static_cache(model, length)
        if reason is not None:
            warnings.warn(f"decoding without a CUDA graph, because {reason}", stacklevel=2)
        return generate_with(model, cache, inputs, generation_config, *arguments, **options)
