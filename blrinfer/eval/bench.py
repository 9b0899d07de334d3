"""The speed of a stored model, beside a dense one."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from blrinfer.errors import BlrinferError
from blrinfer.eval.speed import DECODE_PROMPT, DECODE_STEPS, compare
from blrinfer.kernels.dispatch import requested_backend
from blrinfer.models.checkpoint import load_to_run, require
from blrinfer.models.devices import pick_device
from blrinfer.models.summary import tensor_bytes
from blrinfer.models.walk import context_length


def _dense_twin(model: Any) -> Any:
    """Speed does not depend on the weights' values, so nothing needs to be downloaded."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with model.device:
        return AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()


def bench(
    name: str, baseline: str | None, counts: list[int] | None, compiled: bool, device: str | None
) -> dict[str, Any]:
    backend, where = requested_backend(), pick_device(device)
    limit = min(context_length(require(source, "language")) or 2**31 for source in filter(None, (name, baseline)))
    counts = counts or sorted({min(limit, count) for count in ((512, 2048) if where.type == "cuda" else (256,))})
    if max(counts) > limit:
        raise BlrinferError(f"--tokens {max(counts)} is longer than the model's context of {limit} tokens")
    rounds = min(9 if where.type == "cuda" else 3, (limit - DECODE_PROMPT) // DECODE_STEPS - 1)
    if rounds < 1:
        raise BlrinferError(f"timing a decode needs a context of {DECODE_PROMPT + 2 * DECODE_STEPS}, not {limit}")

    model = load_to_run(name, where)
    models = {"model": model, "baseline": load_to_run(baseline, where) if baseline else _dense_twin(model)}
    with torch._dynamo.config.patch(recompile_limit=2 * len(counts) + 8):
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
