"""The sizes that determine how much memory a language model needs. Its meta model is enough to find them."""

import math
from typing import Any, NamedTuple

import torch

from blrinfer.errors import BlrinferError, option
from blrinfer.kernels.experts.grouped import workspace_values
from blrinfer.kernels.plan import WORKSPACE_BYTES
from blrinfer.models.devices import running_dtype
from blrinfer.models.layers import context_length, find_blocks, is_dense, shape_of, source_shape_of, target_layers
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.memory import LIBRARY_BYTES

CUDA_CONTEXT_BYTES = 600_000_000  # an allowance. It depends on the card and the driver, and torch does not count it
_CONTEXT = 8192
_FRAGMENTATION = 1.5  # bytes reserved for one of activations. With 1, Qwen3-14B's shape overflows a card of 12 GB


class Footprint(NamedTuple):
    blocks: int
    block: int  # values in the largest
    block_bytes: int
    end_bytes: int  # outside the blocks
    layers: list[tuple[int, int]]  # the largest block's linear layers, [out, in]
    hidden: int
    vocabulary: int
    itemsize: int  # of the type that it runs in
    bytes: int  # of the whole model

    @property
    def widest(self) -> int:
        return max(map(max, self.layers))


def footprint(model: Any, device: torch.device) -> Footprint:
    blocks, config = find_blocks(model)[1], model.config.get_text_config()
    itemsize = (running_dtype(model.dtype, device) or torch.float32).itemsize

    def bytes_of(module: Any) -> int:
        return sum(p.numel() * itemsize if p.is_floating_point() else p.nbytes for p in module.parameters())

    largest = max(blocks, key=bytes_of)
    layers = [shape_of(layer) for layer in largest.modules() if is_dense(layer) or isinstance(layer, CompressedLinear)]
    sizes = sum(p.numel() for p in largest.parameters()), bytes_of(largest), bytes_of(model) - bytes_of(blocks)
    return Footprint(len(blocks), *sizes, layers, config.hidden_size, config.vocab_size, itemsize, bytes_of(model))


def cached_values(block: Any, length: int) -> int:
    """Return the values that a block of that config caches for a sequence. Without attention it has Mamba 2's state."""
    if not (heads := getattr(block, "num_attention_heads", None)):
        return 512 * block.hidden_size
    head_size = getattr(block, "head_dim", None) or block.hidden_size // heads
    keys, values = (getattr(block, name, None) or head_size for name in ("qk_head_dim", "v_head_dim"))
    return length * (keys + values) * (getattr(block, "num_key_value_heads", None) or heads)


def _attention_bytes(config: Any, context: int, itemsize: int) -> tuple[int, int]:
    """Return the bytes of one sequence's KV cache, and of the masks that windows need."""
    blocks = list(config.per_layer_config)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(blocks)
    # A layer with a window keeps a view of the prompt's keys until the next token, so it counts in full.
    recurrent = [any(word in str(kind) for word in ("linear", "mamba", "conv")) for kind in kinds]
    pairs = zip(blocks, recurrent, strict=False)
    values = sum(512 * block.hidden_size if state else cached_values(block, context) for block, state in pairs)
    windows = (getattr(blocks[0], name, None) for name in ("sliding_window", "attention_chunk_size"))
    masked = any(type(window) is int and 0 < window < context for window in windows)
    return values * itemsize, masked * context**2 * (1 + itemsize)


def running_memory(model: Any, weights: int, context: int | None) -> dict[str, int]:
    """Return the bytes of a GPU that a language model takes, by their use, for one prompt of `context` tokens.

    `weights` is the bytes of its tensors. The context is by default 8192, or the model's own if that is shorter.
    """
    limit, config, itemsize = context_length(model.config), model.config.get_text_config(), model.dtype.itemsize
    if limit and context and context > limit:
        raise BlrinferError(f"{option('context')} is {context}, and the model reads at most {limit} tokens")
    context = context or min(_CONTEXT, limit or _CONTEXT)
    shapes = [source_shape_of(layer) for layer in target_layers(model).values()]
    cache, masks = _attention_bytes(config, context, itemsize)
    # A gated MLP holds three results of its width at once, and a coded layer is unpacked for a long input.
    mlp = context * 3 * max(map(max, shapes))
    if type(top_k := getattr(config, "num_experts_per_tok", None)) is int:
        neurons = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        mlp = max(mlp, workspace_values(context, top_k, config.hidden_size, neurons if type(neurons) is int else 0))
    activations = mlp + context * 4 * config.hidden_size + max(map(math.prod, shapes))
    workspace = int(_FRAGMENTATION * activations * itemsize) + masks + WORKSPACE_BYTES + LIBRARY_BYTES
    parts = {"weights": weights, "kv_cache": cache, "workspace": workspace, "cuda_context": CUDA_CONTEXT_BYTES}
    return {"context": context, **parts, "total": sum(parts.values())}
