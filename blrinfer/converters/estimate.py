"""`--dry-run`: what a conversion would take and give, from the model's config alone."""

from collections.abc import Callable
from typing import Any

import torch

from blrinfer.converters.config import Config
from blrinfer.converters.job import Job
from blrinfer.converters.methods.embeddings import embedding_savings, embedding_storage
from blrinfer.converters.resources import Plan, linear_values
from blrinfer.converters.training.reconstruction import epochs_for
from blrinfer.eval.timing import time_in_turn
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.footprint import Footprint, footprint
from blrinfer.models.layers import target_layers, tensor_bytes, weight_of

_PROCESS_BYTES = 10**9  # Python with torch and transformers
_PASSES = 12  # through a block, as forward passes, reconstruction aside
_DECOMPOSITIONS = 12  # of each tile
_BESIDE_PRODUCTS = 2  # a whole pass, over its matrix products


def _seconds(size: Footprint, config: Config, plan: Plan, device: torch.device) -> float:
    """Estimate the time from a count of the work, and a short trial of the two operations that are most of it."""
    tokens = plan.samples * plan.length
    side = min(size.hidden, 1024 if device.type == "cpu" else 4096)
    matrix = torch.randn(max(side, 512), side, device=device)
    half = matrix.bfloat16() if bfloat16_pays(device, size.hidden) else matrix
    gram = (matrix.T @ matrix).double()
    calls: dict[str, Callable[[], object]] = {"product": lambda: half.T @ half, "eigh": lambda: torch.linalg.eigh(gram)}
    trial = time_in_turn(calls, device, rounds=3)
    a_product = _BESIDE_PRODUCTS * trial["product"] / (matrix.numel() * side)
    passes = _PASSES + 3 * epochs_for(config.method, tokens, size.hidden)
    products = tokens * (passes * size.block + sum(2 * height**2 + width**2 for height, width in size.layers))
    cubes = sum(min(4, max(shape) / min(shape)) * (min(shape) / side) ** 3 for shape in size.layers)
    block = products * a_product + _DECOMPOSITIONS * cubes * trial["eigh"]
    return size.blocks * block + (0 if config.calibration != "self" else plan.sampling_seconds)


def _resources(model: Any, config: Config, plan: Plan, device: torch.device) -> dict[str, Any]:
    """Return the memory and the time, which are planned only for a language model that calibrates on text alone."""
    if not plan.length or config.images is not None:
        return dict.fromkeys(("device_bytes", "host_bytes", "seconds"))
    size, on_cpu = footprint(model, device), device.type == "cpu"
    stream = 4 * plan.samples * plan.length * size.hidden if plan.home.type == "cpu" else 0
    streams = 5 * (1 << (stream - 1).bit_length() if stream and not on_cpu else stream)  # torch pins powers of two
    return {
        "device_bytes": None if on_cpu else plan.least_bytes,
        # On a GPU a block's finished fits rest on the host, which is about half of the device's need.
        "host_bytes": _PROCESS_BYTES + size.end_bytes + streams + plan.least_bytes // (1 if on_cpu else 2),
        "seconds": _seconds(size, config, plan, device),
    }


def estimate(job: Job) -> dict[str, Any]:
    model, config, plan, extra = job.meta_model, job.task.config, job.plan, job.extras.tensor_bytes
    stored, dense = linear_values(model, config)
    others = tensor_bytes(model) - sum(weight_of(layer).nbytes for layer in target_layers(model).values())
    return {
        "device": str(job.memory.device),
        "keep": stored / dense,
        "bits": 8 * (plan.output_bytes - others + embedding_savings(model, config)) / dense,
        "embedding_dtype": embedding_storage(model, config),
        "dense_bytes": tensor_bytes(model) + extra,
        "bytes": plan.output_bytes + extra,
        "scratch_bytes": plan.scratch_bytes,
        **_resources(model, config, plan, job.memory.device),
    }
