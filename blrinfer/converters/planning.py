"""What a conversion needs of memory and disk, and how it is arranged to fit. The model's structure is enough for it."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from blrinfer.converters.blocks import batch_tokens
from blrinfer.converters.sampling import HOST_CACHE_BYTES, sequence_bytes
from blrinfer.converters.settings import Settings
from blrinfer.converters.sizing import bytes_for_layers, embedding_savings
from blrinfer.converters.source import check_dense, check_merged, check_structure
from blrinfer.data.text import window_length
from blrinfer.errors import BlrinferError
from blrinfer.eval.perplexity import least_bytes
from blrinfer.eval.scores import ROWS_AT_ONCE
from blrinfer.formats.quantized import bytes_a_value
from blrinfer.models.adapter import family_of
from blrinfer.models.checkpoint.load import load_config, load_meta_model
from blrinfer.models.checkpoint.modules import module_config
from blrinfer.models.checkpoint.sources import Source
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.experts import experts_in, split_experts
from blrinfer.models.footprint import Footprint, footprint
from blrinfer.models.layers import shape_of, target_layers, tensor_bytes
from blrinfer.models.memory import HOST, LIBRARY_BYTES, MemoryBudget

# A modest machine's rates. They only choose between plans, so one seed gives one text on a fast machine too.
_RESIDENT_BYTES_A_SECOND = 3e11
_STREAMED_BYTES_A_SECOND = 5e9
_SECONDS_A_BLOCK = 5e-4
_MOST_SAMPLING_SECONDS = 300
_SHORTEST_TEXT = 16
_HARMLESS_TEXT = 512  # tokens. Rather than cut a text shorter, sampling takes more memory than the other steps
_MARGIN = 1.1  # over the bytes of live tensors, for gaps between them and the solvers' workspaces


class Sampling(NamedTuple):
    resident: int  # blocks that stay on the device. Every step reads the others again
    length: int  # of one text
    batch: int


class Plan(NamedTuple):
    memory: MemoryBudget
    samples: int  # windows to calibrate on
    held_out: int
    length: int
    least_bytes: int  # of device memory
    scratch_bytes: int
    output_bytes: int
    home: torch.device  # of the streams
    sampling: Sampling
    sampling_seconds: float


def _block_bytes(size: Footprint, tokens: int, itemsize: int) -> int:
    """The peak of a block's survey, fit or refinement. `itemsize` is that of the activations."""
    weights, linear = 4 * size.block, 4 * sum(map(math.prod, size.layers))
    moments, largest = 4 * sum(height**2 for height, _ in size.layers), 4 * size.widest**2
    moments += max(0, 4 * sum(width**2 for _, width in size.layers) - 2 * largest)  # with experts, H counts too
    activations = tokens * (8 * size.widest * itemsize + 60 * size.hidden)
    return int(_MARGIN * (weights + max(3 * linear + moments + 6 * largest, 7.5 * linear + activations)))


def _sampling(
    config: Any, size: Footprint, windows: int, length: int, memory: float, most_resident: int
) -> tuple[float, Sampling]:
    """The seconds and the plan for the longest texts that take minutes. A step costs the same at any batch."""
    block, piece = size.block_bytes, length

    def timed(resident: int) -> tuple[float, Sampling]:
        texts, cache = windows * -(-length // piece), memory - min(size.blocks, resident + 1) * block
        batch = min(texts, int(0.8 * cache // sequence_bytes(config, size.itemsize, piece)))
        step = block * (resident / _RESIDENT_BYTES_A_SECOND + (size.blocks - resident) / _STREAMED_BYTES_A_SECOND)
        steps = piece * -(-texts // batch) if batch > 0 else math.inf
        return steps * (step + size.blocks * _SECONDS_A_BLOCK), Sampling(resident, piece, max(1, batch))

    while True:
        seconds, best = min(map(timed, range(most_resident + 1)))
        if seconds <= _MOST_SAMPLING_SECONDS or piece < 2 * _SHORTEST_TEXT:
            return seconds, best
        piece = -(-piece // 2)


def linear_values(model: Any, settings: Settings) -> tuple[float, int]:
    """Of the blocks' linear layers: after and before."""
    shapes, recipe = {name: shape_of(layer) for name, layer in target_layers(model).items()}, settings.recipe
    dense = sum(map(math.prod, shapes.values()))
    if not recipe.ranks:
        return settings.keep * dense, dense
    ranks = {name: recipe.rank_of(name) if recipe.selects(name) else None for name in shapes}
    return sum(min(math.prod(shape), (ranks[name] or math.inf) * sum(shape)) for name, shape in shapes.items()), dense


def plan_conversion(model: Any, settings: Settings, memory: MemoryBudget, processes: int = 1) -> Plan:
    """`model` may be on the meta device."""
    device, size = memory.device, footprint(model, memory.device)
    on_cpu, itemsize = device.type == "cpu", 2 if bfloat16_pays(device, size.hidden) else 4
    length = window_length(model.config, settings.seq_len, 512 if on_cpu else 1024)
    count = settings.samples or (32 if on_cpu else 128)
    if count < processes:
        raise BlrinferError(f"{processes} processes need a window each, and --samples is {count}")
    count, held_out = 0 if settings.calibration == "none" else count, max(1, min(8, count // 8))

    batch = max(length, min(batch_tokens(device, size.hidden), count * length))
    # BLAST holds the roots of whole moments as well as those of its tiles.
    block = _block_bytes(size, batch, itemsize) * (9 if settings.structure == "blast" else 8) // 8
    ends = size.end_bytes + 8 * ROWS_AT_ONCE * size.vocabulary
    head = ends + size.vocabulary * (2 * size.hidden + 3 * length * itemsize) + 8 * size.block
    least = max(LIBRARY_BYTES + max(block, head), least_bytes([size, size], length))
    streams = 5 * 4 * -(-count // processes) * length * size.hidden
    home = device if least + streams <= 0.9 * memory.bytes else HOST

    sampling_in = partial(_sampling, model.config, size, -(-(count + held_out) // processes), length)
    taken = LIBRARY_BYTES + ends
    if on_cpu:  # which maps the weights from their files, and holds no more of them than would raise its peak
        most = min(size.blocks, least // size.block_bytes)
        seconds, sampling = sampling_in(
            min(memory.bytes - taken, HOST_CACHE_BYTES + (most + 1) * size.block_bytes), most
        )
    else:
        seconds, sampling = sampling_in(least + streams * (home == device) - taken, size.blocks)
        if seconds > _MOST_SAMPLING_SECONDS or sampling.length < min(length, _HARMLESS_TEXT):
            seconds, sampling = sampling_in(memory.bytes - taken, size.blocks)

    # A block's gradients make way for its fitted layers. transformers stacks a source's experts on disk.
    stored, linear = linear_values(model, settings)
    gradients = (size.blocks + 2) * count * length * size.hidden * itemsize
    itemsize = model.dtype.itemsize
    fitted = min(stored * bytes_a_value(settings.storages[0], itemsize), bytes_for_layers(model, None, settings))
    rearranged = sum(map(tensor_bytes, experts_in(model).values()))
    scratch = int(max(gradients, fitted) + 2 * size.block_bytes + rearranged)
    output = tensor_bytes(model) - embedding_savings(model, settings) - int(linear * itemsize - fitted)
    return Plan(memory, count, held_out, length, least, scratch, output, home, sampling, seconds)


def require_memory(plan: Plan) -> None:
    advice = "; it needs no GPU with --device cpu" if plan.memory.device.type == "cuda" else ""
    plan.memory.require(plan.least_bytes, "compressing this model", advice)


def stored_language_model(source: Source, settings: Settings) -> Any:
    """Its checked structure on the meta device, or None for any other kind of model. No weight is downloaded."""
    if module_config(source) is not None:
        return None
    check_dense(load_config(source))
    check_merged(source)
    if family_of(model := load_meta_model(source)) != "language":
        return None
    split_experts(model)
    check_structure(model, settings.recipe)
    return model
