"""What a conversion will take and give: the figures of `--dry-run`, and the time left in a run."""

from collections.abc import Callable
from typing import Any

import torch

from blrinfer.converters.config import TRELLIS, Config
from blrinfer.converters.methods.embeddings import embedding_savings, embedding_storage
from blrinfer.converters.resources import Plan, linear_values
from blrinfer.converters.training.reconstruction import epochs_for
from blrinfer.eval.timing import time_in_turn
from blrinfer.formats.trellis import BLOCK, levels
from blrinfer.kernels.viterbi.search import search, searches_on
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.families import family_of
from blrinfer.models.footprint import footprint, running_memory
from blrinfer.models.layers import target_layers, tensor_bytes, weight_of

_PROCESS_BYTES = 10**9  # Python with torch and transformers
_BESIDE_PRODUCTS = 2  # a whole pass, over its matrix products


def _trial(config: Config, side: int, hidden: int, device: torch.device) -> dict[str, float]:
    """Return the seconds for one term of a product, for a decomposition of that side, and for coding one weight."""
    matrix = torch.randn(max(side, 512), side, generator=torch.Generator().manual_seed(0)).to(device)
    half = matrix.bfloat16() if bfloat16_pays(device, hidden) else matrix
    gram = (matrix.T @ matrix).double()
    calls: dict[str, Callable[[], object]] = {"product": lambda: half.T @ half, "eigh": lambda: torch.linalg.eigh(gram)}
    diagonal = matrix[:BLOCK, : side // BLOCK * BLOCK].reshape(-1, BLOCK**2)  # as many blocks as one search takes
    if TRELLIS in config.codecs and len(diagonal):
        table = levels(config.method.state_bits if searches_on(device) else config.method.host_state_bits).float()
        table, bits = (table / table.std()).to(device), torch.full((len(diagonal),), 3, device=device)
        calls["search"] = lambda: search(diagonal, bits, table)
    seconds = time_in_turn(calls, device, rounds=3)
    return {
        "term": _BESIDE_PRODUCTS * seconds["product"] / (matrix.numel() * side),
        "eigh": seconds["eigh"],
        "weight": seconds.get("search", 0) / max(1, diagonal.numel()),
    }


def step_seconds(model: Any, config: Config, plan: Plan, device: torch.device, processes: int = 1) -> dict[str, float]:
    """Return rough seconds for each step of a language model's conversion, in order, by its name in the progress."""
    size, tokens = footprint(model, device), plan.samples * plan.length
    side = min(size.hidden, 1024 if device.type == "cpu" else 4096)
    trial = _trial(config, side, size.hidden, device)
    a_token = tokens / processes * trial["term"]
    a_pass, a_head = a_token * size.block, a_token * size.hidden * size.vocabulary
    fishers, hessians = (a_token * sum(shape[axis] ** 2 for shape in size.layers) for axis in (0, 1))
    a_sweep = trial["eigh"] * sum(min(4, max(own) / min(own)) * (min(own) / side) ** 3 for own in size.layers)
    forward = size.blocks * a_pass + 2 * a_head
    passes = 8 + 3 * epochs_for(config.method, tokens, size.hidden)
    return {
        "Sampling text": max(plan.sampling_seconds, forward) * (config.calibration == "self"),
        "Survey, forward": forward,
        "Survey, backward": size.blocks * (3 * a_pass + fishers + hessians + 4 * a_sweep),
        "Fit": size.blocks * (passes * a_pass + fishers + hessians + 8 * a_sweep + size.block * trial["weight"]),
    }


def _resources(model: Any, config: Config, plan: Plan, device: torch.device) -> dict[str, Any]:
    """Return the memory and the time, which are planned only for a language model that calibrates on text alone."""
    if not plan.length or config.images is not None:
        return dict.fromkeys(("device_bytes", "host_bytes", "seconds"))
    size, on_cpu = footprint(model, device), device.type == "cpu"
    stream = 4 * plan.samples * plan.length * size.hidden if plan.home.type == "cpu" else 0
    streams = 5 * (1 << (stream - 1).bit_length() if stream and not on_cpu else stream)  # torch pins powers of two
    # On a GPU a block's finished fits may rest on the host, which is about half of the device's need.
    block = plan.least_bytes * (1 if on_cpu else 3 if plan.offload else 0.5)
    return {
        "device_bytes": None if on_cpu else plan.least_bytes,
        "host_bytes": _PROCESS_BYTES + size.end_bytes + streams + int(block),
        "seconds": sum(step_seconds(model, config, plan, device).values()),
    }


def estimate(model: Any, config: Config, plan: Plan, device: torch.device, extra: int) -> dict[str, Any]:
    """Return a dry run's figures, from the meta model. `extra` is the bytes of the tensors that are carried over."""
    stored, dense = linear_values(model, config)
    others = tensor_bytes(model) - sum(weight_of(layer).nbytes for layer in target_layers(model).values())
    return {
        "device": str(device),
        "keep": stored / dense,
        "bits": 8 * (plan.output_bytes - others + embedding_savings(model, config)) / dense,
        "embedding_dtype": embedding_storage(model, config),
        "dense_bytes": tensor_bytes(model) + extra,
        "bytes": plan.output_bytes + extra,
        "scratch_bytes": plan.scratch_bytes,
        "running": running_memory(model, plan.output_bytes, config.context) if family_of(model) == "language" else None,
        **_resources(model, config, plan, device),
    }
