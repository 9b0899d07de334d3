"""Checkpoints of the original BLAST and Monarch code, as blrinfer's. None of their own code is run."""

import json
import pickle
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig

from blrinfer.errors import BlrinferError, explained
from blrinfer.formats.blast import Blast
from blrinfer.formats.tlr import Factors, MonarchLayout, pack
from blrinfer.formats.weight import Weight
from blrinfer.models.checkpoint.card import card_text, write_card
from blrinfer.models.checkpoint.folder import check_destination, staged
from blrinfer.models.checkpoint.load import build_meta_model
from blrinfer.models.checkpoint.schema import FORMAT_VERSION, BlrinferConfig
from blrinfer.models.checkpoint.summary import inspect
from blrinfer.models.checkpoint.verify import header_for, sort_headers
from blrinfer.models.layers import shape_of, target_layers
from blrinfer.models.linear import CompressedLinear

_BLAST, _MONARCH = ("B", "C", "D"), ("blkdiag1", "blkdiag2")
_BLAST_FIELDS = ("blast_rank", "blast_num_blocks", "target_modules", "indices", "precompute_matrix")
_COMPANIONS = (
    *("tokenizer*.json", "tokenizer.model", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "generation_config.json", "preprocessor_config.json"),
)


def _folder(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    try:
        folder = Path(snapshot_download(source, allow_patterns=["*.json", "*.safetensors", *_COMPANIONS]))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(source, allow_patterns="pytorch_model*.bin")
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise BlrinferError(f"{source} is no folder here, and cannot be had from the hub: {reason}") from None
    return folder


def _config(folder: Path) -> tuple[Any, dict[str, Any]]:
    """Return the config of the dense architecture, and BLAST's own fields."""
    with explained(f"cannot use {folder / 'config.json'}"):
        fields = json.loads((folder / "config.json").read_text("utf-8"))
        if "quantization_config" in fields:
            raise BlrinferError(f"{folder} is quantized, or is already a blrinfer checkpoint")
        own = {name: fields.pop(name) for name in (*_BLAST_FIELDS, "auto_map", "architectures") if name in fields}
        kind = fields.pop("model_type").removeprefix("blast_").removeprefix("monarch_")
        return AutoConfig.for_model(kind, **fields), own


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Map the checkpoint's tensors into memory, without reading them."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            pickled = file.suffix == ".bin"
            tensors |= torch.load(file, "cpu", weights_only=True, mmap=True) if pickled else load_file(file)
        except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise BlrinferError(f"cannot read {file} as plain tensors: {str(error).splitlines()[0]}") from None
    return tensors


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(part)
    else:
        yield value


def _blast(fields: Mapping[str, Any], outer: Tensor, inner: Tensor, diagonals: Tensor) -> Weight:
    matrix = Blast(outer, inner, diagonals.permute(2, 0, 1)).to(outer.dtype)
    layout = matrix.layout
    if tuple(factor.shape for factor in matrix) != tuple(layout.factor_shapes.values()):
        raise BlrinferError("B, C and D disagree in their rank or their blocks")
    for name, sizes in (("blast_rank", {layout.rank}), ("blast_num_blocks", set(layout.grid))):
        if name in fields and not sizes <= set(_numbers(fields[name])):
            raise BlrinferError(f"its tensors have {min(sizes)}, and the config's {name} is {fields[name]}")
    return Weight.encode(layout, matrix)


def _monarch(first: Tensor, second: Tensor) -> Weight:
    """Repack the two block-diagonal factors, whose rank axis runs over (component, output block), tile by tile."""
    (columns, middle, width), (rows, height, depth) = first.shape, second.shape
    if (rank := middle // rows) * rows != middle or rank * columns != depth:
        raise BlrinferError("blkdiag1 and blkdiag2 disagree in their rank or their blocks")
    inner, outer = first.reshape(columns, rank, rows, width), second.reshape(rows, height, columns, rank)
    ranks, pivots = (((value,) * columns,) * rows for value in (rank, 0))
    layout = MonarchLayout(
        (height,) * rows, (width,) * columns, ranks, pivots, alignment=1 if rank % 8 else 8, interleaved=True
    )
    tiles = [Factors(outer[i, :, j].T, inner[j, :, i]) for i in range(rows) for j in range(columns)]
    return Weight.encode(layout, pack(layout, tiles)[1:])


def _converted(key: str, dense: nn.Module, tensors: dict[str, Tensor], fields: Mapping[str, Any]) -> Weight | None:
    """Take the tensors under `key` out of `tensors`, and return the weight that they make up, or None."""
    parts = next((parts for parts in (_BLAST, _MONARCH) if any(f"{key}.{part}" in tensors for part in parts)), None)
    if parts is None:
        return None
    try:
        found = [tensors.pop(f"{key}.{part}") for part in parts]
        if any(part.dim() != 3 or not part.numel() or not part.float().isfinite().all() for part in found):
            raise BlrinferError("each factor must have three axes and finite values")
        weight = _blast(fields, *found) if parts is _BLAST else _monarch(*found)
        if weight.shape != shape_of(dense):
            raise BlrinferError(f"its factors make {weight.shape}, and the config gives it {shape_of(dense)}")
    except KeyError as error:
        raise BlrinferError(f"the tensor {error} is missing") from None
    except BlrinferError as error:
        raise BlrinferError(f"cannot import {key}: {error}") from None
    return weight


@torch.no_grad()
def import_checkpoint(source: str, output: Path, overwrite: bool) -> dict[str, Any]:
    """Write `source` as a blrinfer checkpoint, and return what `inspect` finds in it."""
    check_destination(output, overwrite, source=source)
    folder = _folder(source)
    (config, fields), tensors, records = _config(folder), _tensors(folder), {}
    with explained(f"cannot load the architecture of {source}"):
        model = build_meta_model(config)
    for name, dense in target_layers(model).items():
        for key in (f"{model.base_model_prefix}.{name}", name):
            if weight := _converted(key, dense, tensors, fields):
                tensors |= {
                    f"{key}.{part}": tensor for part, tensor in CompressedLinear(weight, None).state_dict().items()
                }
                records[name], config.dtype = weight.to_record(), weight.dtype
    if not records:
        raise BlrinferError(
            f"{source} has no layer with BLAST's tensors B, C and D, or Monarch's blkdiag1 and blkdiag2"
        )
    config.architectures = [type(model).__name__]
    config.quantization_config = BlrinferConfig(
        format_version=FORMAT_VERSION, layers=records, reordered={}, report={"imported_from": source}
    )
    with staged(output, overwrite) as new:
        config.save_pretrained(new)
        tied = [name for name in model.all_tied_weights_keys if name in tensors]
        save_torch_state_dict(tensors, new, shared_tensors_to_discard=tied, metadata=header_for(tensors))
        sort_headers(new)
        found, report = inspect(new), config.quantization_config.report
        report |= {name: found[name] for name in ("keep", "bits")}
        config.save_pretrained(new)
        write_card(new, card_text(report))
        for file in (file for pattern in _COMPANIONS for file in folder.glob(pattern)):
            shutil.copyfile(file, new / file.name)
        return found | {"report": report}
