"""What a model stores: each layer's grid and ranks, the share of the dense values that is kept, and their bits."""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from torch import nn

from blrinfer.errors import BlrinferError, option
from blrinfer.models.checkpoint.load import load_config, load_meta_model
from blrinfer.models.checkpoint.modules import linear_layers_model, module_config
from blrinfer.models.checkpoint.schema import METHOD, BlrinferConfig, quantization_method
from blrinfer.models.checkpoint.sources import Source, opening
from blrinfer.models.checkpoint.verify import check_tensors, verify, weight_files
from blrinfer.models.families import family_of
from blrinfer.models.footprint import running_memory
from blrinfer.models.layers import NEURON_ORDER, shape_of, source_shape_of, target_layers, tensor_bytes
from blrinfer.models.linear import CompressedLinear

VALUES_AN_INDEX = 2  # an int32 index takes the bytes of two 16-bit values, and counts as that towards keep


def _layer(name: str, layer: nn.Module) -> dict[str, Any]:
    shape, source = shape_of(layer), source_shape_of(layer)
    if isinstance(layer, CompressedLinear):
        values = layer.layout.values
        fields = layer.compressed_weight.to_record() | layer.layout.summary()
    else:
        values, fields = math.prod(shape), {"kind": "dense"}
    values += VALUES_AN_INDEX * len(getattr(layer, NEURON_ORDER, ()))
    shapes = {"shape": list(shape), "source_shape": list(source)}
    stored = sum(tensor.nbytes for key, tensor in layer.state_dict().items() if key != "bias")
    # A record's own `bits` is a table of its tiles' rates, so the layer's figure has another name.
    sizes = {"values": values, "keep": values / math.prod(source), "bytes": stored}
    return {"name": name, **shapes, **sizes, "bits_per_weight": 8 * stored / math.prod(source), **fields}


def summarize(model: nn.Module) -> dict[str, Any]:
    """Return each layer's record and size, and the model's keep and bits. The model may be on the meta device.

    `int8_activations` is the share of the layers' values, and so of their arithmetic, whose inputs are rounded.
    """
    layers = [_layer(name, layer) for name, layer in target_layers(model).items()]
    values = sum(layer["values"] for layer in layers)
    dense_values = sum(math.prod(layer["source_shape"]) for layer in layers)
    shares = {"keep": values / dense_values, "bits": 8 * sum(layer["bytes"] for layer in layers) / dense_values}
    rounded = sum(layer["values"] for layer in layers if layer.get("activations") == "int8")
    shares["int8_activations"] = rounded / max(1, values)
    return {**shares, "values": values, "dense_values": dense_values, "layers": layers}


def uncompressed(model: nn.Module) -> list[str]:
    """Return the names of the matrices that stay dense, in floating point."""
    compressed = [m for m in model.modules() if isinstance(m, CompressedLinear)]
    factors = {id(parameter) for layer in compressed for parameter in layer.parameters()}
    return [n for n, p in model.named_parameters() if p.dim() > 1 and p.is_floating_point() and id(p) not in factors]


def _fitted_context(report: dict[str, Any]) -> int | None:
    context = running.get("context") if isinstance(running := report.get("running"), dict) else None
    return context if type(context) is int and context > 0 else None


def inspect_source(source: Source, checksums: bool = False, context: int | None = None) -> dict[str, Any]:
    """Inspect a folder or a model on the hub. Of that, the weights are downloaded only to compare their checksums."""
    if Path(source).exists():
        return inspect(source, checksums, context=context)
    with opening(source, "files"):
        folder = Path(hf_hub_download(str(source), "config.json")).parent
        # Any other module has its layers' shapes checked against its file.
        weights = checksums or module_config(folder) is not None
        patterns = ["*.py", *["model*.safetensors*"] * weights]
        if METHOD not in (folder / "config.json").read_text("utf-8"):
            raise BlrinferError(f"{source} is not a blrinfer checkpoint; make one with blrinfer compress")
        snapshot_download(str(source), revision=folder.name, allow_patterns=patterns)
    return inspect(folder, checksums, weights, context)


def inspect(
    folder: Source, checksums: bool = False, weights: bool = True, context: int | None = None
) -> dict[str, Any]:
    """Check and summarize a compressed checkpoint. Without `checksums`, its config and files' headers are enough.

    Without `weights`, only the config is read. A language model's GPU memory is counted for `context` tokens.
    """
    if not Path(folder).is_dir():
        raise BlrinferError(f"{folder} is not a folder; give the output of blrinfer compress")
    plain = module_config(folder)
    config = load_config(folder) if plain is None else SimpleNamespace(**plain)
    if quantization_method(config) != METHOD:
        raise BlrinferError(f"{folder} is not a blrinfer checkpoint; make one with blrinfer compress")
    records = BlrinferConfig(**config.quantization_config)
    files = weight_files(Path(folder)) if weights else []
    if plain is None:
        records.apply_to(model := load_meta_model(folder).to(config.dtype))
        if weights:
            check_tensors(model, files)
    else:
        model = linear_layers_model(Path(folder), plain, records)
    if context is not None and family_of(model) != "language":
        raise BlrinferError(f"{option('context')} is for causal language models, and {folder} holds another")
    context = context or _fitted_context(records.report)
    return {
        "format_version": records.format_version,
        "bytes": sum(file.stat().st_size for file in files) if weights else tensor_bytes(model),
        "dtype": str(config.dtype).removeprefix("torch."),
        "embeddings": records.embeddings,
        "verified_tensors": verify(files) if checksums else None,
        "running": running_memory(model, tensor_bytes(model), context) if family_of(model) == "language" else None,
        "report": records.report,
        **summarize(model),
    }
