"""Reading the weights that transformers has left in their files."""

from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

_MOST_MAPPED = 2**26  # bytes that are read through one mapping, whose pages stay in memory for as long as it lives


class OffloadedReader:
    """Returns the tensors of accelerate's lazy mapping by name, but keeps a file open between small ones.

    accelerate maps a file and parses its whole header for each tensor. A shard of experts lists ten thousand.
    """

    def __init__(self, weights: Any) -> None:
        self._weights, self.index = weights, weights.index
        self._open: tuple[str | None, Any, int] = None, None, 0  # a path, its handle and the bytes that were read

    def __getitem__(self, name: str) -> Tensor:
        entry = {} if name in self._weights.state_dict else self.index[name]
        if (wanted := entry.get("safetensors_file")) is None:
            return self._weights[name]
        path, file, read = self._open
        if path != wanted or read >= _MOST_MAPPED:
            file, read = safe_open(wanted, "pt"), 0
        tensor: Tensor = file.get_tensor(entry.get("weight_name", name))
        self._open = wanted, file, read + tensor.nbytes
        return tensor.to(getattr(torch, entry["dtype"])) if "dtype" in entry else tensor
