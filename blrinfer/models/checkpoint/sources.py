"""Naming the cause when transformers cannot open a source."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from blrinfer.errors import BlrinferError, explained, option
from blrinfer.models.checkpoint.verify import check_module_counts, stored_shapes

Source = str | os.PathLike[str]

MERGE_ADAPTER = "merge it with peft's merge_and_unload, and save that model in a new folder"
_POINTER_BYTES = 1024  # Git LFS's limit
# For each part, transformers reads the files of the first pattern that matches any.
_LARGE_FILES = {"weights": ("*.safetensors", "pytorch_model*.bin"), "tokenizer": ("tokenizer.json", "*.model")}


def _check_folder(source: Source) -> None:
    path = Path(source)
    if path.is_file():
        raise BlrinferError(f"{source} is a file; give the model's folder, or its hub id")
    if path.is_dir() and not (path / "config.json").is_file():
        if (path / "adapter_config.json").is_file():
            raise BlrinferError(f"{source} is an adapter; {MERGE_ADAPTER}")
        raise BlrinferError(f"{source} has no config.json, so it is not a model's folder")
    if not path.exists() and (path.is_absolute() or len(path.parts) > 2 or str(source).startswith(".")):
        raise BlrinferError(f"the folder {source} does not exist")


def _is_pointer(file: Path) -> bool:
    small = file.is_file() and file.stat().st_size < _POINTER_BYTES
    return small and file.read_bytes().startswith(b"version https://git-lfs")


def _advice(source: Source, what: str, error: Exception) -> str | None:
    if "trust_remote_code" in str(error):
        return f"{source} runs code of its own; read that code, then pass {option('trust_remote_code', True)}"
    if "gated repo" in str(error):
        return f"{source} is gated; ask for access on its page on the hub, then run `hf auth login`"
    files = next(filter(None, (list(Path(source).glob(pattern)) for pattern in _LARGE_FILES.get(what, ()))), [])
    if pointer := min(filter(_is_pointer, files), default=None):
        return f"{pointer} is only a Git LFS pointer; run `git lfs pull` in its folder"
    return None


@contextmanager
def opening(source: Source, what: str) -> Iterator[None]:
    """Explain any failure to read one part of a model, such as its "config" or "weights", within the context."""
    _check_folder(source)
    if what == "config":
        with suppress(OSError, ValueError, AttributeError, RecursionError):  # transformers finds these, and says why
            check_module_counts(json.loads(Path(source, "config.json").read_text("utf-8")))
    where = "" if Path(source).exists() else ", which is not a local folder, from the hub"
    with explained(f"cannot load the {what} of {source}{where}"):
        try:
            yield
        except Exception as error:
            if advice := _advice(source, what, error):
                raise BlrinferError(advice) from error
            if isinstance(error, SafetensorError):
                stored_shapes(sorted(Path(source).glob("*.safetensors")))  # which names the file
            raise
