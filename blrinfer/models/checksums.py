"""A CRC-32 for each tensor, kept in the header of the safetensors file that holds it."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from blrinfer.errors import CheckpointError

_FIELD = "blrinfer_crc32"


def _checksum(tensor: Tensor) -> int:
    return (
        zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0
    )


def header_for(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The metadata of a file with these tensors, or some of them. Offloaded ones get no checksum."""
    sums = {name: _checksum(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
    return {"format": "pt", _FIELD: json.dumps(sums, separators=(",", ":"))}


def sort_headers(folder: Path) -> None:
    """safetensors writes the metadata in a random order, and one seed should give the same bytes."""
    for path in folder.glob("model*.safetensors"):
        with path.open("r+b") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
            header["__metadata__"] = dict(sorted(header.get("__metadata__", {}).items()))
            if len(text := json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()) <= length:
                file.seek(8)
                file.write(text.ljust(length))


def verify(files: Iterable[Path]) -> int:
    """Gives the number of tensors that were checked."""
    count = 0
    for path in files:
        with safe_open(path, "pt") as file:
            names = file.keys()
            try:
                sums = dict(json.loads(file.metadata()[_FIELD]))
            except (KeyError, TypeError, ValueError):
                raise CheckpointError(f"{path} has no checksums: it is damaged, or another tool wrote it") from None
            for name in names:
                if name not in sums:
                    raise CheckpointError(f"the tensor {name} in {path} has no checksum")
                if sums[name] != _checksum(file.get_tensor(name)):
                    raise CheckpointError(f"the tensor {name} in {path} is damaged: its checksum differs")
        count += len(names)
    return count
