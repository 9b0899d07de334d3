"""The records in a checkpoint's config: writing them from a model, and building its layers from them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.utils.quantization_config import QuantizationConfigMixin

from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.formats.codecs import CODECS, FLOAT
from blrinfer.formats.weight import STRUCTURES, Weight
from blrinfer.models.embeddings import EMBEDDING_BITS, swap_embeddings
from blrinfer.models.experts import split_experts
from blrinfer.models.layers import (
    NEURON_ORDER,
    base_of,
    bias_of,
    compressed_layers,
    find_towers,
    is_dense,
    replace_layer,
    resize,
    select_towers,
    shape_of,
    weight_of,
)
from blrinfer.models.linear import CompressedLinear

METHOD = "blrinfer"
WIDENED = ("fp8", "mxfp4")  # the methods of other quantizers whose models are read as dense ones
FORMAT_VERSION = 1
_UPGRADE = "which this release of blrinfer does not know; upgrade blrinfer"


def quantization_method(config: Any) -> str | None:
    fields = getattr(config, "quantization_config", None)
    return None if fields is None else dict(fields).get("quant_method", "an unnamed method")


def check_version(version: object) -> None:
    if type(version) is not int or version != FORMAT_VERSION:
        raise CheckpointError(f"the checkpoint has format version {version!r}, {_UPGRADE}")


def check_known(subject: str, value: object, known: tuple[str, ...]) -> None:
    if value not in known:
        raise CheckpointError(f"{subject} {value!r}, {_UPGRADE}")


def layer_records(model: nn.Module) -> dict[str, dict[str, Any]]:
    return {name: layer.compressed_weight.to_record() for name, layer in compressed_layers(base_of(model)).items()}


def _dense_layer(base: nn.Module, name: str) -> nn.Module:
    try:
        layer = base.get_submodule(name)
    except AttributeError:
        raise CheckpointError(f"the checkpoint names the layer {name}, which the model does not have") from None
    if not is_dense(layer):
        raise CheckpointError(f"the checkpoint names {name}, which is not a linear layer")
    return layer


def _build(name: str, record: Any, dense: nn.Module) -> CompressedLinear:
    if not isinstance(record, Mapping):
        raise CheckpointError(f"the record of layer {name} is not a JSON object")
    check_known(f"layer {name} has kind", record.get("kind"), tuple(STRUCTURES))
    check_known(f"layer {name} has storage", record.get("storage"), tuple(CODECS))
    shape = shape_of(dense)
    like = weight_of(dense).new_empty(shape[0], device="meta")
    try:
        weight = Weight.from_record(record, like)
        if weight.shape != shape:
            raise BlrinferError(f"its tiles cover {weight.shape}, and the layer is {shape}")
        return CompressedLinear(weight, None if bias_of(dense) is None else like)
    except BlrinferError as error:
        raise CheckpointError(f"the record of layer {name} is invalid: {error}") from None


def _resize_pruned(base: nn.Module, name: str, record: Any) -> int:
    """Resize the pruned MLP whose last layer is `name`, and return the number of neurons that it keeps."""
    consumer = _dense_layer(base, name)
    height, whole = shape_of(consumer)
    producers, count = (
        record.get(field) if isinstance(record, Mapping) else None for field in ("producers", "neurons")
    )
    if type(count) is not int or not 0 < count <= whole:
        raise CheckpointError(f"the checkpoint gives {name} {count!r} neurons, outside 1 to {whole}")
    if not isinstance(producers, list) or not all(isinstance(producer, str) for producer in producers):
        raise CheckpointError(f"the checkpoint has no list of the layers that feed {name}")
    resize(consumer, height, count)
    for producer in producers:
        layer = _dense_layer(base, producer)
        height, width = shape_of(layer)
        if height % whole:
            raise CheckpointError(f"the {height} outputs of {producer} cannot be the {whole} neurons of {name}")
        resize(layer, height // whole * count, width)
    return count


def apply_records(model: nn.Module, layers: Mapping[str, Any], reordered: Mapping[str, Any]) -> None:
    """Give a model on the meta device the layers and buffers that the records describe."""
    base = base_of(model)
    neurons = {name: _resize_pruned(base, name, record) for name, record in reordered.items()}
    for name, record in layers.items():
        replace_layer(base, name, _build(name, record, _dense_layer(base, name)))
    for name, count in neurons.items():
        order = torch.empty(count, dtype=torch.int32, device="meta")
        base.get_submodule(name).register_buffer(NEURON_ORDER, order)


class BlrinferConfig(QuantizationConfigMixin):
    """The `quantization_config` of a compressed model. docs/checkpoint.md describes the fields."""

    def __init__(self, /, **fields: Any) -> None:
        check_version(fields.get("format_version"))
        for name in ("layers", "reordered", "report"):
            if not isinstance(fields.get(name), dict):
                raise CheckpointError(f"the checkpoint's quantization_config has no JSON object {name!r}")
        self.quant_method = METHOD
        self.format_version: int = fields["format_version"]
        self.layers: dict[str, Any] = fields["layers"]
        self.reordered: dict[str, Any] = fields["reordered"]
        self.embeddings: str = fields.get("embeddings", FLOAT.name)
        check_known("the embeddings have storage", self.embeddings, (FLOAT.name, *EMBEDDING_BITS))
        self.experts: str = fields.get("experts", "stacked")
        check_known("the experts are", self.experts, ("stacked", "split"))
        self.report: dict[str, Any] = fields["report"]
        for name in ("towers", "carried"):  # which most checkpoints leave out
            if not isinstance(names := fields.get(name, []), list) or not all(isinstance(own, str) for own in names):
                raise CheckpointError(f"the checkpoint's quantization_config has no list of names {name!r}")
            if names:
                setattr(self, name, names)

    def carry(self, names: list[str], nbytes: int) -> None:
        """Record the tensors that are stored only as they were in the source, and count the bytes that they add."""
        if names:
            self.carried = names
        for total in ("dense_bytes", "bytes"):
            self.report[total] += nbytes

    def apply_to(self, model: Any) -> None:
        """Give a model on the meta device the structure that these records describe."""
        if towers := getattr(self, "towers", None):
            if unknown := set(towers) - find_towers(model).keys():
                raise CheckpointError(f"the checkpoint names the tower {min(unknown)}, which the model does not have")
            select_towers(model, towers)
        if self.experts == "split":
            split_experts(model)
        apply_records(model, self.layers, self.reordered)
        if self.embeddings != FLOAT.name:
            swap_embeddings(model, self.embeddings)
