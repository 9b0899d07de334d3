"""A TLR matrix as one safetensors file: the tensors and the record of a compressed layer, and its diagonal."""

import json
import os
import tempfile
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from blrinfer.errors import BlrinferError, CheckpointError
from blrinfer.formats.tlr import PackedTLR, TLRLayout
from blrinfer.linalg.tiles import DTYPES

_KEY, _VERSION = "blrinfer.tlr", 1


def write(path: Path, packed: PackedTLR, diagonal: Tensor | None) -> None:
    """Write the file atomically, so that it appears only once it is whole."""
    tensors = {"outer": packed.outer, "inner": packed.inner} | ({} if diagonal is None else {"diagonal": diagonal})
    record = {"format_version": _VERSION, "dense_diagonal": diagonal is not None, **packed.layout.to_record()}
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            save_file(tensors, Path(folder) / "new", {_KEY: json.dumps(record)})
            os.replace(Path(folder) / "new", path)
    except (OSError, SafetensorError) as error:
        raise BlrinferError(f"cannot write {path}: {error}") from error


def _parse(text: str | None) -> tuple[TLRLayout, dict[str, int]]:
    """Return the layout, and the length that each tensor must have."""
    try:
        record = json.loads(text or "")
        version, diagonal = record["format_version"], record["dense_diagonal"]
    except (ValueError, KeyError, TypeError):
        raise BlrinferError("it has no record of a TLRMatrix") from None
    if version != _VERSION:
        raise BlrinferError(f"it has format version {version!r}, which this release does not know; upgrade blrinfer")
    layout = TLRLayout.from_record(record)
    layout.check_stored()
    if any(map(any, layout.pivots)) or layout.interleaved:
        raise BlrinferError("it has pivoted tiles or interleaved rows")
    sizes = {"outer": layout.outer_size, "inner": layout.inner_size}
    if diagonal:
        if any(tile.rank for tile in layout.tiles if tile.row == tile.column):
            raise BlrinferError("it has factors on its dense diagonal")
        sizes["diagonal"] = sum(tile.height * tile.width for tile in layout.tiles if tile.row == tile.column)
    return layout, sizes


def read(path: Path, device: torch.device) -> tuple[PackedTLR, Tensor | None]:
    try:
        with safe_open(path, "pt") as file:
            layout, sizes = _parse((file.metadata() or {}).get(_KEY))
            for name, size in sizes.items():
                if (shape := file.get_slice(name).get_shape()) != [size]:
                    raise BlrinferError(f"its tensor {name} has shape {shape}, and the ranks need {[size]}")
            # A copy is aligned, and does not change with the file.
            tensors = {name: file.get_tensor(name).to(device, copy=True) for name in sizes}
        if len(types := {tensor.dtype for tensor in tensors.values()}) > 1 or not types <= set(DTYPES):
            raise BlrinferError("its tensors do not have one floating-point type")
    except (OSError, SafetensorError, BlrinferError) as error:
        raise CheckpointError(f"cannot load {path}: {error}") from None
    return PackedTLR(layout, tensors["outer"], tensors["inner"]), tensors.get("diagonal")
