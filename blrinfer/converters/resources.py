"""What a conversion needs of memory and disk, and how it is arranged to fit. The meta model is enough for that."""

import math
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from blrinfer.converters.allocation.solver import INDEX_BYTES
from blrinfer.converters.calibration.sampling import HOST_CACHE_BYTES, sequence_bytes
from blrinfer.converters.config import Config, Offload
from blrinfer.converters.methods.embeddings import embedding_savings
from blrinfer.converters.methods.whitening import WIDE
from blrinfer.data.text import window_length
from blrinfer.errors import BlrinferError, option
from blrinfer.eval.perplexity import least_bytes
from blrinfer.eval.scores import ROWS_AT_ONCE
from blrinfer.models.checkpoint.schema import WIDENED, quantization_method
from blrinfer.models.checkpoint.summary import VALUES_AN_INDEX
from blrinfer.models.devices import bfloat16_pays
from blrinfer.models.experts import experts_in
from blrinfer.models.footprint import Footprint, footprint, running_memory
from blrinfer.models.layers import shape_of, target_layers, tensor_bytes, weight_of
from blrinfer.models.memory import HOST, LIBRARY_BYTES, MemoryBudget
from blrinfer.sizes import size as show_size

# A modest machine's rates. They only choose between plans, so one seed gives one text on a fast machine too.
_RESIDENT_BYTES_A_SECOND = 3e11
_STREAMED_BYTES_A_SECOND = 5e9
_SECONDS_A_BLOCK = 5e-4
_MOST_SAMPLING_SECONDS = 300
_SHORTEST_TEXT = 16
_FEWEST_BITS = 1
_HARMLESS_TEXT = 512  # tokens. Rather than cut a text shorter, sampling takes more memory than the other steps
_MARGIN = 1.1  # over the bytes of live tensors, for gaps between them and the solvers' workspaces
_BYTES_A_TRAINED_WEIGHT = 40  # its start, its change, that one's gradient and Adam's moments, and the whiteners
# Bounds on what config.json, the model card and the files' headers take, beside the names in them.
_BYTES_A_CHECKPOINT, _BYTES_A_LAYER, _BYTES_A_TENSOR, _BYTES_A_TILE_ROW, _BYTES_A_TILE = 12_000, 600, 105, 80, 75
_BYTES_IN_AN_INDEX = 45
_ONE_FILE = 10**8  # bytes. A smaller checkpoint has no index
_TENSORS_A_LAYER = 5  # at the most: two factors, their scales, and those of the inputs


class Sampling(NamedTuple):
    resident: int  # blocks that stay on the device. Every step reads the others again
    length: int  # of one text
    batch: int


class Plan(NamedTuple):
    """The fields from `held_out` to `keep_fits_on_device` are for a language model. Others' memory is not planned."""

    samples: int  # windows or images to calibrate on
    output_bytes: int
    scratch_bytes: int
    held_out: int = 0
    length: int = 0  # of a window
    least_bytes: int = 0  # of device memory
    home: torch.device = HOST  # of the streams
    sampling: Sampling = Sampling(0, 0, 0)
    sampling_seconds: float = 0.0
    offload: Offload | None = None
    keep_fits_on_device: bool = False  # whether it has room for a block's finished fits beside the streams
    extra_bytes: int = 0  # of the files and tensors that are carried over, for any model


def batch_tokens(device: torch.device, hidden_size: int) -> int:
    """Return the tokens in a batch. A GPU needs millions of values in an operation to outlast the next launch."""
    return 2048 if device.type == "cpu" else min(2**13, max(2**12, 2**23 // hidden_size))


def _unavoidable(model: Any, config: Config) -> tuple[int, int]:
    """Return the values and bytes that linear layers take at any size: those left dense, and sorted MLPs' indices."""
    weights = {name: weight_of(layer) for name, layer in target_layers(model).items()}
    hidden = min(own.shape[1] for own in weights.values())
    excluded = [weights.pop(name) for name in list(weights) if not config.recipe.selects(name)]
    sorts = isinstance(model, PreTrainedModel) and config.calibrates
    neurons = sum(own.shape[1] for own in weights.values() if sorts and own.shape[1] > max(hidden, len(own)))
    values, nbytes = sum(map(torch.numel, excluded)), sum(own.nbytes for own in excluded)
    return values + VALUES_AN_INDEX * neurons, nbytes + INDEX_BYTES * neurons


def _check_keep(model: Any, config: Config) -> None:
    least = _unavoidable(model, config)[0] / linear_values(model, config)[1]
    if config.keep < 1 and config.keep <= least < 1 and not config.recipe.ranks:
        raise BlrinferError(
            f"{option('keep')} is too small: the layers and indices that cannot be compressed take {least:.3g} alone"
        )


def _bytes_at(bits: float, model: Any, config: Config) -> int:
    count = linear_values(model, config)[1]
    if (least := 8 * _unavoidable(model, config)[1] / count) >= bits:
        raise BlrinferError(
            f"{option('bits')} is {bits:g}, and the layers that the recipe leaves dense take {least:.3g} alone"
        )
    return math.floor(Fraction(str(bits)) * count / 8)


def _record_bytes(model: Any, config: Config) -> int:
    """Return a bound on the bytes that describe the model. A header names a tensor twice, once for its checksum."""
    total, layers = _BYTES_A_CHECKPOINT, target_layers(model)
    if isinstance(model, PreTrainedModel):
        total += len(model.config.to_json_string())  # a classifier's labels can take megabytes
    weights, indexed = {id(layer.weight) for layer in layers.values()}, (config.max_size or 0) >= _ONE_FILE
    for name, tensor in model.state_dict(keep_vars=True).items():
        listed = 2 * len(name) + _BYTES_A_TENSOR + (len(name) + _BYTES_IN_AN_INDEX) * indexed
        total += listed * (_TENSORS_A_LAYER if id(tensor) in weights else 1)
    shards = 3 * config.tensor_parallel if config.tensor_parallel > 1 else 1  # those of q, k and v in one layer
    for name, layer in layers.items():
        heights, widths, _ = config.tiling(*shape_of(layer), 1)  # a hidden size of 1 gives the most tiles
        tiles = shards * len(heights) * (_BYTES_A_TILE_ROW + _BYTES_A_TILE * len(widths))
        total += 3 * len(name) + _BYTES_A_LAYER + tiles
    return total


def bytes_for_layers(model: Any, extra_bytes: int, config: Config) -> float:
    """Return what `bits` allows, or `max_size` leaves, for the weights of the linear layers that keep counts."""
    if config.bits is not None:
        return _bytes_at(config.bits, model, config)
    if config.max_size is None:
        return math.inf
    weights = [weight_of(layer) for layer in target_layers(model).values()]
    other = tensor_bytes(model) - sum(weight.nbytes for weight in weights) - embedding_savings(model, config)
    other += _record_bytes(model, config) + extra_bytes
    if config.fit_gpu is not None and config.max_size - other < sum(map(torch.numel, weights)) * _FEWEST_BITS / 8:
        beside = running_memory(model, 0, config.context)
        raise BlrinferError(
            f"{option('fit_gpu')} is {show_size(config.fit_gpu)}, which leaves the blocks under {_FEWEST_BITS} bit a "
            f"weight: {beside['context']} tokens take {show_size(beside['total'])} with the CUDA context, and what is "
            f"not compressed {show_size(other)}. Give a shorter {option('context')}, or a smaller model"
        )
    if config.max_size <= (least := other + _unavoidable(model, config)[1]):
        raise BlrinferError(
            f"{option('max_size')} is {show_size(config.max_size)}, and what is not compressed takes "
            f"{show_size(least)} alone: embeddings, norms, the tokenizer, the records and any layers left dense"
        )
    return config.max_size - other


def fitting_gpu(model: Any, config: Config) -> Config:
    """Return the config with the `max_size` that its card leaves."""
    assert config.fit_gpu is not None
    beside = running_memory(model, 0, config.context)
    return replace(config, max_size=config.fit_gpu - beside["total"], context=beside["context"])


def changes_layers(model: Any, config: Config, most_bytes: float) -> bool:
    """Return whether the linear layers must change at all. Those that fit `most_bytes` are best as they are."""
    dense_bytes = sum(weight_of(layer).nbytes for layer in target_layers(model).values())
    return config.keep < 1 or config.factor_dtype != "auto" or most_bytes < dense_bytes


def _activation_bytes(size: Footprint, tokens: int, itemsize: int) -> int:
    return tokens * (8 * size.widest * itemsize + 60 * size.hidden)


def _block_bytes(size: Footprint, tokens: int, itemsize: int) -> int:
    """Return the peak of a block's survey, fit or reconstruction. `itemsize` is that of the activations."""
    weights, linear = 4 * size.block, 4 * sum(map(math.prod, size.layers))
    moments, largest = 4 * sum(height**2 for height, _ in size.layers), 4 * size.widest**2
    moments += max(0, 4 * sum(width**2 for _, width in size.layers) - 2 * largest)  # with experts, Hessians count too
    activations = _activation_bytes(size, tokens, itemsize)
    return int(_MARGIN * (weights + max(3 * linear + moments + 6 * largest, 7.5 * linear + activations)))


def _offloaded(size: Footprint, tokens: int, itemsize: int, memory: float) -> tuple[int, Offload]:
    """Return a block's least peak if all that is not in use rests on the host, and how it then uses that memory."""
    weights, layer, largest = 4 * size.block, max(map(math.prod, size.layers)), 4 * size.widest**2
    # A pass holds the weights once more, in the type of its products.
    a_pass = _activation_bytes(size, tokens, itemsize) + itemsize * size.block
    widths = (width for width, _ in groupby(width for _, width in size.layers))  # neighbours share their Hessian
    moments = 4 * sum(side**2 for side in (*widths, *(height for height, _ in size.layers)))
    statistics, drift = weights + moments + a_pass, 2 * weights + largest + 8 * layer + a_pass
    coding = 4 * largest + 4 * min(largest, 4 * WIDE**2) + 28 * layer
    least = max(statistics, drift, coding, a_pass + _BYTES_A_TRAINED_WEIGHT * layer)
    return int(_MARGIN * least), Offload(int((memory / _MARGIN - a_pass) / _BYTES_A_TRAINED_WEIGHT))


def _sampling(
    config: Any, size: Footprint, windows: int, length: int, memory: float, most_resident: int
) -> tuple[float, Sampling]:
    """Return the seconds and the plan for the longest texts that take minutes. A step costs the same at any batch."""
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


def linear_values(model: Any, config: Config) -> tuple[float, int]:
    """Return the values in the linear layers that keep counts, after and before."""
    shapes, recipe = {name: shape_of(layer) for name, layer in target_layers(model).items()}, config.recipe
    dense = sum(map(math.prod, shapes.values()))
    if not recipe.ranks:
        return config.keep * dense, dense
    ranks = {name: recipe.rank_of(name) if recipe.selects(name) else None for name in shapes}
    return sum(min(math.prod(shape), (ranks[name] or math.inf) * sum(shape)) for name, shape in shapes.items()), dense


def _check_heads(model: Any, shards: int) -> None:
    text_config = model.config.get_text_config() if hasattr(getattr(model, "config", None), "get_text_config") else None
    if type(heads := getattr(text_config, "num_attention_heads", 0)) is int and heads % shards:
        raise BlrinferError(f"{option('tensor_parallel', shards)} does not divide the model's {heads} attention heads")


def plan_conversion(model: Any, config: Config, memory: MemoryBudget, processes: int = 1, on_text: bool = True) -> Plan:
    """Plan the conversion of a meta model, and refuse one that the device's memory cannot hold."""
    _check_heads(model, config.tensor_parallel)
    _check_keep(model, config)
    (stored, linear), weights = linear_values(model, config), map(weight_of, target_layers(model).values())
    dense_bytes = sum(weight.nbytes for weight in weights)
    fitted = min(stored * config.codecs[0].bytes_per_value(dense_bytes // linear), bytes_for_layers(model, 0, config))
    output = tensor_bytes(model) - embedding_savings(model, config) - int(dense_bytes - fitted)
    # transformers stacks a source's experts on disk, and widens there the blocks of one in FP8 or MXFP4.
    widened = quantization_method(getattr(model, "config", None)) in WIDENED
    copied = dense_bytes if widened else sum(map(tensor_bytes, experts_in(model).values()))
    if not on_text:
        return Plan(config.samples or (32 if memory.device.type == "cpu" else 256), output, int(fitted) + copied)

    device, size = memory.device, footprint(model, memory.device)
    on_cpu, itemsize = device.type == "cpu", 2 if bfloat16_pays(device, size.hidden) else 4
    length = window_length(model.config, config.seq_len, 512 if on_cpu else 1024)
    count = config.samples or (32 if on_cpu else 128)
    if count < processes:
        raise BlrinferError(f"{processes} processes need a window each, and {option('samples')} is {count}")
    count, held_out = count * config.calibrates, max(1, min(8, count // 8))

    batch = max(length, min(batch_tokens(device, size.hidden), count * length))
    # BLAST holds the roots of whole moments as well as those of its tiles.
    block = _block_bytes(size, batch, itemsize) * (9 if config.structure == "blast" else 8) // 8
    ends = size.end_bytes + 8 * ROWS_AT_ONCE * size.vocabulary
    head = ends + size.vocabulary * (2 * size.hidden + 3 * length * itemsize) + 8 * size.block
    offload = None
    if LIBRARY_BYTES + block > memory.bytes and not on_cpu and config.structure != "blast":
        block, offload = _offloaded(size, batch, itemsize, memory.bytes - LIBRARY_BYTES)
    least = max(LIBRARY_BYTES + max(block, head), least_bytes([size, size], length))
    advice = f"; it needs no GPU with {option('device', 'cpu')}" * (not on_cpu)
    memory.require(least, "compressing this model", advice)
    streams = 5 * 4 * -(-count // processes) * length * size.hidden
    home = device if least + streams <= 0.9 * memory.bytes and not offload else HOST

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

    # A block's gradients make way for its fitted layers.
    gradients = (size.blocks + 2) * count * length * size.hidden * itemsize
    scratch = int(max(gradients, fitted) + 2 * size.block_bytes + copied)
    keep_fits_on_device = home == device and 2 * least + streams <= 0.9 * memory.bytes
    return Plan(count, output, scratch, held_out, length, least, home, sampling, seconds, offload, keep_fits_on_device)
