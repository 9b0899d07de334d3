"""Choosing how a recovery runs: the fullest method that fits in the device's memory, in the quickest way."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import torch

from blrinfer.converters.config import RECOVERY_METHODS, RecoveryConfig
from blrinfer.converters.training.corrections import Corrections
from blrinfer.converters.training.updates import RANKS
from blrinfer.distributed import ProcessGroup
from blrinfer.errors import BlrinferError, option
from blrinfer.eval.perplexity import least_bytes
from blrinfer.eval.scores import ROWS_AT_ONCE
from blrinfer.models.embeddings import QuantizedHead
from blrinfer.models.footprint import footprint
from blrinfer.models.layers import compressed_layers, shape_of, target_layers, tensor_bytes
from blrinfer.models.memory import LIBRARY_BYTES, MemoryBudget

_BYTES_A_WEIGHT = 80  # the student's tiles, roots and optimizer
_BYTES_A_CHANGE = 32  # in float32: its value, best value, gradient and eigenvector, Adam's moments, and two temporaries
_LAYER_COPIES = 4  # in float32, while one layer is decoded or corrected and takes its gradient
_HOST_SHARE = 0.6  # of a host's memory, which other programs need too
_MARGIN = 1.05


class RecoveryPlan(NamedTuple):
    method: str
    bytes: float  # of device memory
    checkpointing: bool
    windows_at_once: int = 1  # a step adds up the gradients of as many passes as its batch needs
    resident_teacher: bool = True
    teacher_samples: bool = True  # otherwise the compressed model writes the text
    rank: int = RANKS[-1]  # of the corrections, if the method is `frozen`


def _methods(model: Any, asked: str) -> list[str]:
    layers = compressed_layers(model).values()
    if (searched := any(layer.codec.searched for layer in layers)) and asked == "tiles":
        raise BlrinferError(f"trellis codes would lose more in a new search than they won; drop {option('method')}")
    # Where rounding is the only error, rounding the trained tiles brings it all back.
    rounded = all(layer.codec.quantized and layer.layout.values >= math.prod(shape_of(layer)) for layer in layers)
    return [asked] if asked != "auto" else ["frozen"] if searched or rounded else list(RECOVERY_METHODS)


def _student_bytes(model: Any, method: str, rank: int) -> int:
    """Return what a student takes beside its own weights and its activations."""
    weights = [math.prod(shape_of(layer)) for layer in target_layers(model).values()]
    if method == "tiles":
        return _BYTES_A_WEIGHT * sum(weights)
    with torch.device("meta"):
        changes = sum(change.numel() for change in Corrections(model, rank).parameters())
    return _BYTES_A_CHANGE * changes + 4 * _LAYER_COPIES * max(weights)


def _text_plans(
    model: Any, teacher: Any, config: Any, method: str, rank: int, device: torch.device
) -> Iterator[RecoveryPlan]:
    """Yield a language model's plans."""
    size, dense = footprint(model, device), footprint(teacher, device)
    student = _student_bytes(model, method, rank) + (4 * size.end_bytes if method == "tiles" else size.bytes)
    if isinstance(model.get_output_embeddings(), QuantizedHead):  # whose decoded rows stay for the backward pass
        student += size.vocabulary * size.hidden * size.itemsize
    fixed = student + dense.end_bytes + 12 * min(config.seq_len, ROWS_AT_ONCE) * size.vocabulary
    # A block keeps its corrected factors for the backward pass, but not a second copy of its codes.
    corrected = method == "frozen" and not all(own.codec.quantized for own in compressed_layers(model).values())
    halves = dict.fromkeys(-(-config.batch_size // 2**n) for n in range(config.batch_size.bit_length() + 1))
    for checkpointing, windows in [(config.gradient_checkpointing, config.batch_size), *((True, n) for n in halves)]:
        kept = min(2, size.blocks) if checkpointing else size.blocks
        logits, activations = 3 * size.vocabulary, kept * (4 * size.widest + 16 * size.hidden)
        # The logits are gone by the time that a block runs again.
        a_token = size.blocks * size.hidden + (max(logits, activations) if checkpointing else logits + activations)
        working = windows * config.seq_len * a_token * size.itemsize + corrected * kept * size.block_bytes
        for blocks in (dense.blocks, 1):
            needed = LIBRARY_BYTES + _MARGIN * (fixed + working + blocks * dense.block_bytes)
            needed = max(needed, least_bytes([size, dense], config.seq_len))
            yield RecoveryPlan(method, needed, checkpointing, windows, blocks == dense.blocks, rank=rank)


def _slowness(plan: RecoveryPlan) -> tuple[float, bool]:
    """Order one method's plans. Reading the teacher, which also rules out a CUDA graph, about doubles a step's time."""
    return (1 if plan.resident_teacher else 2) / plan.windows_at_once, not plan.resident_teacher


def plan_recovery(
    model: Any,
    teacher: Any,
    config: RecoveryConfig,
    memory: MemoryBudget,
    processes: ProcessGroup,
    on_text: bool,
    saved_rank: int | None = None,
) -> RecoveryPlan:
    """Return the first plan that fits in every process, or refuse. Only a language model's activations are counted."""
    plans, both = list[RecoveryPlan](), LIBRARY_BYTES + tensor_bytes(model) + tensor_bytes(teacher)
    for method in _methods(model, config.method):
        for rank in [saved_rank] if saved_rank else RANKS if method == "frozen" else RANKS[-1:]:
            if on_text:
                plans += sorted(_text_plans(model, teacher, config, method, rank, memory.device), key=_slowness)
            else:
                needed = both + _student_bytes(model, method, rank)
                plans.append(RecoveryPlan(method, needed, config.gradient_checkpointing, rank=rank))
    memory = memory._replace(bytes=min(processes.all_gather(memory.bytes)))
    least = min(plans, key=lambda plan: plan.bytes)
    memory.require(least.bytes, "recovering this model", f"; a smaller {option('seq_len')} needs less" * on_text)
    room = memory.bytes
    if math.isinf(room):
        room = _HOST_SHARE * min(processes.all_gather(psutil.virtual_memory().total)) / processes.size
    plan = next((plan for plan in plans if plan.bytes <= room), least)
    # Sampling reads every weight for each token, which no streamed model could bear, and its cache needs room too.
    return plan._replace(teacher_samples=not on_text or footprint(teacher, memory.device).bytes <= 0.7 * room)
