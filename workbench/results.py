"""The files in which the workbenches record their figures."""

import json
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path

import torch


def machine() -> dict[str, str]:
    """What a recorded figure was measured on."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    return {"gpu": gpu, **{name: version(name) for name in ("torch", "triton", "transformers")}}


def write_results(path: Path, head: Mapping[str, object], rows: Iterable[Mapping[str, object]]) -> None:
    """JSON with a line for each row, which keeps its history readable."""
    path.write_text(json.dumps({**head, "rows": []})[:-2] + "\n" + ",\n".join(map(json.dumps, rows)) + "\n]}\n")
