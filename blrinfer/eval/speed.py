"""Prefill and decode times of whole models, and the memory that a prefill takes."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache

from blrinfer.compat import recompile_limit
from blrinfer.errors import BlrinferError
from blrinfer.eval.timing import time_in_turn
from blrinfer.kernels.backends import requested_backend
from blrinfer.models.checkpoint.load import load_to_run, require
from blrinfer.models.devices import pick_device
from blrinfer.models.generation.graphs import replaying, static_cache
from blrinfer.models.layers import cache_keyword, compressed_layers, context_length, tensor_bytes

DECODE_PROMPT = 32
DECODE_STEPS = 16  # in each timed round


def random_tokens(model: Any, count: int) -> Tensor:
    vocabulary, generator = model.get_input_embeddings().num_embeddings, torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (1, count), generator=generator).to(model.device)


def _forward(model: Any, compiled: bool) -> Callable[..., Any]:
    return torch.compile(model.forward, fullgraph=True, dynamic=False) if compiled else model.forward


def prefill(model: Any, count: int, compiled: bool = False) -> Callable[[], Tensor]:
    """Return a function that fills a new KV cache from `count` tokens and returns the last token's logits."""
    tokens, forward = random_tokens(model, count), _forward(model, compiled)
    return lambda: forward(input_ids=tokens, use_cache=True, logits_to_keep=1).logits


def decode(model: Any, rounds: int, graph: bool, compiled: bool = False) -> Callable[[], Tensor]:
    """Return a function that takes DECODE_STEPS greedy steps at batch 1. It may be called `rounds` times."""
    prompt, forward = random_tokens(model, DECODE_PROMPT), _forward(model, compiled)
    if graph:
        cache, forward = static_cache(model, DECODE_PROMPT + DECODE_STEPS * rounds), replaying(forward)
    else:
        cache = DynamicCache(config=model.config)
    caching = {cache_keyword(model): cache, "use_cache": True}
    token = model(input_ids=prompt, **caching, logits_to_keep=1).logits.argmax(-1)

    def steps() -> Tensor:
        nonlocal token
        for _ in range(DECODE_STEPS):
            logits = forward(input_ids=token, **caching).logits
            token = logits.argmax(-1)
        return logits

    return steps


def peak_bytes(model: Any, call: Callable[[], object]) -> int | None:
    """Return the model's bytes plus the call's peak allocation, or None off a GPU. Other models do not count."""
    if model.device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(model.device)
    before = torch.cuda.memory_allocated(model.device)
    call()
    return tensor_bytes(model) + torch.cuda.max_memory_allocated(model.device) - before


@torch.no_grad()
def compare(models: Mapping[str, Any], counts: Sequence[int], compiled: bool, rounds: int) -> dict[str, Any]:
    """Time models that are on one device, in turn. Decoding uses a CUDA graph if all of them can."""
    device = next(iter(models.values())).device

    def rates(calls: Mapping[str, Callable[[], Tensor]], tokens: int, per_step: int) -> dict[str, dict[str, Any]]:
        metrics = {}
        for name, seconds in time_in_turn(calls, device, rounds).items():
            layers = compressed_layers(models[name]).values()
            stages = Counter(kernel for layer in layers for kernel in layer.kernels(per_step))
            metrics[name] = {"seconds": seconds, "tokens_per_second": tokens / seconds, "kernels": dict(stages)}
        return metrics

    prefills = []
    for count in counts:
        calls = {name: prefill(model, count, compiled) for name, model in models.items()}
        metrics = rates(calls, count, count)
        for name, call in calls.items():
            metrics[name]["peak_bytes"] = peak_bytes(models[name], call)
        prefills.append({"tokens": count, **metrics})
    length = DECODE_PROMPT + DECODE_STEPS * (rounds + 1)
    graph = all(static_cache(model, length) is not None for model in models.values())
    calls = {name: decode(model, rounds + 1, graph, compiled and graph) for name, model in models.items()}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "compiled": compiled,
        "prefill": prefills,
        "decode": {"cuda_graph": graph, "tokens": DECODE_STEPS, **rates(calls, DECODE_STEPS, 1)},
    }


def _random_dense_model(model: Any) -> Any:
    """Build the dense architecture with random weights. Speed does not depend on their values."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with model.device:
        return AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()


def bench(
    name: str, baseline: str | None, counts: list[int] | None, compiled: bool, device: str | None
) -> dict[str, Any]:
    backend, target = requested_backend(), pick_device(device)
    limit = min(context_length(require(source, "language")) or 2**31 for source in filter(None, (name, baseline)))
    counts = counts or sorted({min(limit, count) for count in ((512, 2048) if target.type == "cuda" else (256,))})
    if max(counts) > limit:
        raise BlrinferError(f"--tokens {max(counts)} is longer than the model's context of {limit} tokens")
    rounds = min(9 if target.type == "cuda" else 3, (limit - DECODE_PROMPT) // DECODE_STEPS - 1)
    if rounds < 1:
        raise BlrinferError(f"timing a decode needs a context of {DECODE_PROMPT + 2 * DECODE_STEPS}, not {limit}")

    model = load_to_run(name, target)
    models = {"model": model, "baseline": load_to_run(baseline, target) if baseline else _random_dense_model(model)}
    with recompile_limit(2 * len(counts) + 8):
        result = compare(models, counts, compiled, rounds)
    for row in (*result["prefill"], result["decode"]):
        row["speed_up"] = row["baseline"]["seconds"] / row["model"]["seconds"]
    return {
        "model": name,
        "baseline": baseline or "a dense model of the same shape, with random weights",
        "backend": backend,
        "dtype": str(model.dtype).removeprefix("torch."),
        "weight_bytes": {role: tensor_bytes(timed) for role, timed in models.items()},
        **result,
    }
