"""`blrinfer export`: an ordinary dense checkpoint of the source's shapes, written a block at a time."""

import copy
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from blrinfer.converters.methods.pruning import NeuronOrder
from blrinfer.errors import BlrinferError
from blrinfer.integrations.peft.adapters import merged
from blrinfer.models.checkpoint.card import card_text
from blrinfer.models.checkpoint.extras import Extras
from blrinfer.models.checkpoint.folder import EXPORTED, check_destination
from blrinfer.models.checkpoint.load import build_meta_model, open_streamed, preprocessor_to_save
from blrinfer.models.checkpoint.modules import module_config
from blrinfer.models.checkpoint.save import save_streamed
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.embeddings import QuantizedRows
from blrinfer.models.experts import experts_in
from blrinfer.models.layers import (
    NEURON_ORDER,
    as_stored,
    bias_of,
    select_towers,
    shape_of,
    target_towers,
    tensor_bytes,
    weight_of,
)
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.memory import HOST
from blrinfer.models.streaming import StreamedModel, named_tensors

_MEASURED = ("held_out", "recoveries", "activation_dtype", "int8_activations")


def _spread(values: Tensor, places: Tensor, count: int, dim: int = 0) -> Tensor:
    """Put neurons back in their original places along `dim`, with zeros for those that were pruned."""
    whole = values.new_zeros(*values.shape[:dim], count, *values.shape[dim + 1 :])
    return whole.index_copy_(dim, places.long(), values)


def _under(tensors: dict[str, Tensor], prefix: str, name: str) -> Tensor:
    return tensors[f"{prefix}.{name}"].float()


def _dense_block(block: nn.Module, meta_model: nn.Module, mlps: dict[str, list[str]]) -> dict[str, Tensor]:
    """Return the block's tensors in `meta_model`'s shapes. `mlps` maps each pruned MLP's last layer to its others."""
    tensors, layers = named_tensors(block), dict(block.named_modules())
    weights = {n: m.compressed_weight.to_dense() for n, m in layers.items() if isinstance(m, CompressedLinear)}
    for consumer, producers in mlps.items():
        order, neurons = getattr(layers[consumer], NEURON_ORDER), shape_of(meta_model.get_submodule(consumer))[1]
        weights[consumer] = _spread(weights.get(consumer, weight_of(layers[consumer])), order, neurons, 1)
        for name in producers:
            height = shape_of(meta_model.get_submodule(name))[0]
            rows = NeuronOrder(producers, consumer, order, neurons).rows(height)
            weights[name] = _spread(weights.get(name, weight_of(layers[name])), rows, height)
            if (bias := bias_of(layers[name])) is not None:
                tensors[f"{name}.bias"] = _spread(bias, rows, height)
    dense = dict(meta_model.named_modules())
    tensors |= {f"{name}.weight": as_stored(dense.get(name), weight) for name, weight in weights.items()}
    for at, experts in experts_in(block).items():
        tensors |= {f"{at}.{name}": stack for name, stack in experts.stacks(partial(_under, tensors, at)).items()}
    return tensors


def densified(model: StreamedModel) -> StreamedModel:
    config, towers = copy.deepcopy(model.config), target_towers(model.meta_model)
    reordered = vars(config).pop("quantization_config").reordered
    setattr(config, EXPORTED, True)
    meta_model, ends = build_meta_model(config).to(model.dtype), named_tensors(model.meta_model)
    meta_model.generation_config = getattr(model.meta_model, "generation_config", None)
    select_towers(meta_model, list(towers))
    for name, first in meta_model.all_tied_weights_keys.items():
        if ends.get(name) is not ends.get(first):  # the config says tied, and the file has a tensor of its own
            owner, _, attribute = name.rpartition(".")
            setattr(meta_model.get_submodule(owner), attribute, copy.deepcopy(meta_model.get_parameter(name)))
    starts = [f"{name}.{number}." for name, tower in towers.items() for number, _ in enumerate(tower.children())]

    @lru_cache(maxsize=1)
    def block(index: int) -> dict[str, Tensor]:
        start = starts[index]
        mlps = {
            name.removeprefix(start): [producer.removeprefix(start) for producer in record["producers"]]
            for name, record in reordered.items()
            if name.startswith(start)
        }
        return _dense_block(model.block(index, HOST, model.dtype), meta_model.get_submodule(model.paths[index]), mlps)

    def read(name: str) -> Tensor:
        if (index := model.index_of(name)) is not None:
            return block(index)[name.removeprefix(f"{model.paths[index]}.")]
        owner, _, attribute = name.rpartition(".")
        layer = model.meta_model.get_submodule(owner)
        return layer.to_dense() if isinstance(layer, QuantizedRows) and attribute == "weight" else ends[name]

    return StreamedModel(meta_model, read)


@torch.no_grad()
def export(folder: Path, output: Path, overwrite: bool, adapter: Path | None = None) -> int:
    """Write a compressed checkpoint as a dense one, with any adapter merged in, and return the bytes of its weights."""
    report = (found := inspect(folder))["report"]
    if module_config(folder) is not None:
        raise BlrinferError(f"export is for transformers models, and {folder} holds another module")
    check_destination(output, overwrite, source=folder, adapter=adapter)
    with open_streamed(folder) as model:
        extras = (preprocessor_to_save(folder) or Extras()).with_tensors(folder, model.meta_model)
        dense = densified(model)
        dense = dense if adapter is None else merged(dense, adapter)
        if adapter is not None or found["int8_activations"]:  # the report's figures are then of another model
            report = {key: value for key, value in report.items() if key not in _MEASURED}
        save_streamed(dense, extras, card_text(report, dense=True), output, overwrite)
    return tensor_bytes(dense.meta_model) + extras.tensor_bytes
