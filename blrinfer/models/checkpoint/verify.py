"""Checking a checkpoint's safetensors files against the model that its config describes.

transformers would load a model with a tensor missing, and fill the gap with random values.
"""

import json
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from blrinfer.compat import to_stored_layout
from blrinfer.errors import CheckpointError
from blrinfer.models.layers import NEURON_ORDER, base_of, source_shape_of

_CHECKSUMS_KEY = "blrinfer_crc32"
_PENDING = 2**32  # no CRC-32, and as long as any in JSON
_COUNTS = re.compile(r"(num|n)_\w*(layers?|blocks)|(en|de)coder_layers|depth")
_MOST_MODULES = 4096


def check_module_counts(fields: Mapping[str, Any]) -> None:
    """Refuse a config with more layers than any model has. Building it would take hours."""
    for name, value in fields.items():
        if isinstance(value, Mapping) and name != "quantization_config":
            check_module_counts(value)
        elif type(value) is int and value > _MOST_MODULES and _COUNTS.fullmatch(str(name)):
            raise CheckpointError(f"the config is damaged: its {name} is {value}, and {_MOST_MODULES} is the limit")


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files that transformers would read from the folder."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    try:
        names = json.loads((folder / "model.safetensors.index.json").read_text("utf-8"))["weight_map"].values()
        return [folder / name for name in sorted(set(names))]
    except FileNotFoundError:
        raise CheckpointError(f"{folder} has neither model.safetensors nor an index of shards") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"the index of shards in {folder} is damaged") from None


def stored_shapes(files: Iterable[str | Path]) -> dict[str, tuple[int, ...]]:
    """Return the shape of every tensor in the files, reading only their headers."""
    shapes: dict[str, tuple[int, ...]] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as shard:
                names = shard.keys()
                shapes |= {name: tuple(shard.get_slice(name).get_shape()) for name in names}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{file} is missing, truncated or damaged: {error}") from None
    return shapes


def _required_tensors(model: Any) -> dict[str, Tensor]:
    """Return the tensors that must be stored: the base model's, and those of the saved head or an LM head."""
    saved = model if type(model).__name__ in (model.config.architectures or ()) else base_of(model)
    owners = {id(module) for module in (*saved.modules(), model.get_output_embeddings())}
    return {
        name: tensor
        for name, tensor in model.state_dict().items()
        if id(model.get_submodule(name.rpartition(".")[0])) in owners and name not in model.all_tied_weights_keys
    }


def _check_neuron_orders(model: Any, files: Iterable[str | Path]) -> None:
    """Check that each `neuron_order` holds distinct indices of neurons in the MLP before pruning."""
    layers = (layer for layer in model.modules() if hasattr(layer, NEURON_ORDER))
    width = max((source_shape_of(layer)[1] for layer in layers), default=0)
    for file in files:
        with safe_open(file, "pt") as shard:
            names = shard.keys()
            orders = {name: shard.get_tensor(name) for name in names if name.endswith(NEURON_ORDER)}
        for name, order in orders.items():
            distinct = order.dtype == torch.int32 and len(order.unique()) == order.numel()
            if not distinct or not all(0 <= n < width for n in order.tolist()):
                raise CheckpointError(f"the tensor {name} has indices that repeat, or lie outside 0 to {width - 1}")


def check_tensors(model: Any, files: Sequence[str | Path]) -> None:
    prefix = f"{model.base_model_prefix}."
    stored = {name.removeprefix(prefix): shape for name, shape in stored_shapes(files).items()}
    needed = _required_tensors(model)
    # Some architectures are saved under the names and shapes of an earlier version of their code.
    renamed = {name: needed.pop(name) for name in list(needed) if name.removeprefix(prefix) not in stored}
    needed |= to_stored_layout(model, renamed)
    check_shapes(needed, {name: stored[short] for name in needed if (short := name.removeprefix(prefix)) in stored})
    _check_neuron_orders(model, files)


def check_shapes(needed: Mapping[str, Tensor], stored: Mapping[str, tuple[int, ...]]) -> None:
    for name, tensor in needed.items():
        if (shape := stored.get(name)) is None:
            raise CheckpointError(f"the tensor {name} is missing from the checkpoint")
        if shape != tensor.shape:
            raise CheckpointError(
                f"the tensor {name} has shape {list(shape)}, and the config's sizes and ranks need {list(tensor.shape)}"
            )


def _checksum(tensor: Tensor) -> int:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if len(flat) else 0


def header_for(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Return safetensors metadata with the CRC-32 of each tensor. `sort_headers` adds those of offloaded ones."""
    sums = {name: _PENDING if tensor.is_meta else _checksum(tensor) for name, tensor in tensors.items()}
    return {"format": "pt", _CHECKSUMS_KEY: json.dumps(sums, separators=(",", ":"))}


def _completed(path: Path) -> dict[str, str]:
    """Return a file's metadata, with the checksums that were pending taken from its tensors."""
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, set(file.keys())
        if _CHECKSUMS_KEY in metadata:
            sums = json.loads(metadata[_CHECKSUMS_KEY])
            sums |= {name: _checksum(file.get_tensor(name)) for name in names if sums.get(name) == _PENDING}
            metadata[_CHECKSUMS_KEY] = json.dumps(sums, separators=(",", ":"))
    return metadata


def sort_headers(folder: Path) -> None:
    """Complete and sort the weight files' metadata in place. safetensors' order is random, and saves must repeat."""
    for path in folder.glob("model*.safetensors"):
        metadata = _completed(path)
        with path.open("r+b") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            header["__metadata__"] = dict(sorted(metadata.items()))
            if len(text := json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()) <= length:
                file.seek(8)
                file.write(text.ljust(length))


def verify(files: Iterable[Path], required: bool = True) -> int:
    """Compare every tensor with its stored checksum, and return the number of tensors.

    Unless checksums are `required`, a file or a tensor that was saved without one passes.
    """
    count = 0
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            if not required and _CHECKSUMS_KEY not in (file.metadata() or {}):
                continue
            try:
                sums = dict(json.loads(file.metadata()[_CHECKSUMS_KEY]))
            except (KeyError, TypeError, ValueError):
                raise CheckpointError(f"{path} has no checksums: it is damaged, or another tool wrote it") from None
            for name in names:
                if required and name not in sums:
                    raise CheckpointError(f"the tensor {name} in {path} has no checksum")
                if name in sums and sums[name] != _checksum(file.get_tensor(name)):
                    raise CheckpointError(f"the tensor {name} in {path} is damaged: its checksum differs")
        count += len(names)
    return count
