"""`--max-size`: each layer's storage, each MLP's width and each tile's rank, at one price for a byte.

A cap on keep adds a second price, for a value.
"""

import math
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from blrinfer.converters.allocate import Options, least_price, padded
from blrinfer.converters.narrowing import Width
from blrinfer.converters.settings import Settings
from blrinfer.errors import BlrinferError
from blrinfer.formats.quantized import bytes_a_value
from blrinfer.models.checkpoint.summary import VALUES_AN_INDEX
from blrinfer.models.layers import shape_of, target_layers, tensor_bytes
from blrinfer.sizes import size

# Bounds on what config.json, the model card, the files' headers and the padding of groups take.
_BYTES_A_CHECKPOINT = 2**14
_BYTES_A_LAYER = 2000
_BYTES_A_TILE = 60


def _ends(model: Any) -> list[torch.Tensor]:
    weights = (layer.weight for layer in (model.get_input_embeddings(), model.get_output_embeddings()))
    return list({id(weight): weight for weight in weights}.values())


def embedding_savings(model: Any, settings: Settings) -> int:
    """The bytes that 8-bit embeddings save, or 0 if they stay as they are."""
    wanted = settings.embedding_dtype == "int8" or (
        settings.embedding_dtype == "auto" and (settings.max_size or math.inf) < 0.9 * tensor_bytes(model)
    )
    scales = 2 * len(_ends(model)[0]) * model.dtype.itemsize
    return sum(weight.nbytes - weight.numel() for weight in _ends(model)) - scales if wanted else 0


def bytes_for_layers(model: Any, tokenizer: Any, settings: Settings) -> float:
    """What `max_size` leaves for the blocks' linear weights. `model` may be on the meta device."""
    if settings.max_size is None:
        return math.inf
    shapes = [shape_of(layer) for layer in target_layers(model).values()]
    tilings = (settings.tiling(*shape, model.config.get_text_config().hidden_size) for shape in shapes)
    tiles = sum(len(tiling.heights) * len(tiling.widths) for tiling in tilings)
    other = tensor_bytes(model) - sum(map(math.prod, shapes)) * model.dtype.itemsize
    other += _BYTES_A_CHECKPOINT + _BYTES_A_LAYER * len(shapes) + _BYTES_A_TILE * tiles
    other -= embedding_savings(model, settings)
    if tokenizer is not None:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            other += sum(file.stat().st_size for file in Path(folder).rglob("*"))
    if settings.max_size <= other:
        raise BlrinferError(
            f"--max-size is {size(settings.max_size)}, and what is not compressed takes {size(other)} alone: "
            "embeddings, norms, the tokenizer and the records"
        )
    return settings.max_size - other


class Choice(NamedTuple):
    """Of one layer."""

    storage: str
    ranks: list[int]
    values: int


class Sized(NamedTuple):
    width: Width
    layers: dict[str, Choice]


def choose(
    units: Sequence[Sequence[Width]], storages: Sequence[str], itemsize: int, most_bytes: float, most_values: float
) -> list[Sized]:
    """One of each unit's widths. A unit is an MLP, or other layers as one width with no neurons."""
    widths = [width for unit in units for width in unit]
    layers = [(number, name) for number, width in enumerate(widths) for name in width.options]
    groups: list[list[Options]] = [
        [tile.stored_as(storage) for tile in widths[number].options[name]]
        for number, name in layers
        for storage in storages
    ]
    values, losses = padded([tile for tiles in groups for tile in tiles])
    owners = torch.tensor([number for number, tiles in enumerate(groups) for _ in tiles])
    costs = torch.tensor([bytes_a_value(storage, itemsize) for storage in storages]).double().repeat(len(layers))
    widths_of_layers = torch.tensor([number for number, _ in layers])
    fixed = torch.tensor([(w.loss, 4 * w.neurons, VALUES_AN_INDEX * w.neurons) for w in widths], dtype=torch.float64)
    starts = list(accumulate(map(len, units), initial=0))

    def at(byte: float, value: float) -> tuple[list[int], torch.Tensor, torch.Tensor, list[float]]:
        """Each unit's width, each layer's storage, each tile's option, and the loss, bytes and values in all."""
        prices = torch.tensor([1, byte, value], dtype=torch.float64)
        options = (losses + (byte * costs[owners] + value)[:, None] * values).argmin(1, keepdim=True)
        stored = values.gather(1, options)[:, 0]
        tiles = torch.stack([losses.gather(1, options)[:, 0], costs[owners] * stored, stored], 1)
        ways = tiles.new_zeros(len(groups), 3).index_add(0, owners, tiles).view(len(layers), len(storages), 3)
        kinds = (ways @ prices).argmin(1)
        whole = fixed.index_add(0, widths_of_layers, ways[torch.arange(len(layers)), kinds])
        each = (whole @ prices).split([len(unit) for unit in units])
        chosen = [start + int(cost.argmin()) for start, cost in zip(starts, each, strict=False)]
        return chosen, kinds, options[:, 0], whole[chosen].sum(0).tolist()

    def within_bytes(value: float) -> tuple[list[int], torch.Tensor, torch.Tensor, list[float]]:
        return at(least_price(lambda byte: at(byte, value)[3][1] <= most_bytes), value)

    if (found := within_bytes(0))[3][2] > most_values:
        found = within_bytes(least_price(lambda value: within_bytes(value)[3][2] <= most_values))
    chosen, kinds, options, (_, total_bytes, total_values) = found
    if total_bytes > most_bytes or total_values > most_values:
        raise BlrinferError("--max-size or keep is too small for the layers that cannot be compressed; raise it")

    picks = options.split([len(tiles) for tiles in groups])
    result = {number: Sized(widths[number], {}) for number in chosen}
    for layer, ((number, name), kind) in enumerate(zip(layers, kinds.tolist(), strict=True)):
        if number in result:
            group = layer * len(storages) + kind
            pairs = list(zip(groups[group], picks[group].tolist(), strict=True))
            ranks, count = [tile.ranks[pick] for tile, pick in pairs], sum(tile.values[pick] for tile, pick in pairs)
            result[number].layers[name] = Choice(storages[kind], ranks, int(count))
    return list(result.values())
