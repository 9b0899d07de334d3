"""Opening a model, dense or compressed, and writing one so that a failure leaves nothing half done."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from blrinfer.errors import BlrinferError
from blrinfer.models.devices import running_dtype
from blrinfer.models.families import NAMES, Family, model_class, stored_family
from blrinfer.models.modules import load_module, module_config
from blrinfer.models.records import METHOD

Source = str | os.PathLike[str]

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "gguf_file",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


@contextmanager
def _opening(source: Source, what: str) -> Iterator[None]:
    """Turn the many ways in which transformers fails to open a source into one that names the cause."""
    path = Path(source)
    if path.is_file():
        raise BlrinferError(f"{source} is a file; give the model's folder, or its hub id")
    if path.is_dir() and not (path / "config.json").is_file():
        raise BlrinferError(f"{source} has no config.json, so it is not a model's folder")
    if not path.exists() and (path.is_absolute() or len(path.parts) > 2 or str(source).startswith(".")):
        raise BlrinferError(f"the folder {source} does not exist")
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = " ".join(str(error).split("\n")[:2])
        where = "" if path.exists() else ", which is no folder here, from the hub"
        raise BlrinferError(f"cannot load the {what} of {source}{where}: {reason}") from error


def load_config(source: Source) -> Any:
    with _opening(source, "config"):
        return AutoConfig.from_pretrained(source, trust_remote_code=False)


def skeleton(config: Any) -> Any:
    """The dense model, on the meta device."""
    kind = model_class(config)
    with torch.device("meta"):
        return kind(config) if issubclass(kind, PreTrainedModel) else kind.from_config(config)


def load(model: Source, *, like: nn.Module | None = None, **kwargs: Any) -> Any:
    """Open a language model, an image classifier or a DiT, compressed or dense, from a folder or the hub.

    Keywords go to transformers' `from_pretrained`: `device_map`, `dtype` and so on. For any other module, `like` is a
    dense one of its architecture, which is left as it is. That and a DiT take a folder, a `dtype` and one device.
    """
    if (config := module_config(model)) is not None:
        if unknown := kwargs.keys() - {"device_map", "dtype"}:
            raise BlrinferError(f"{min(unknown)} is for transformers models, and {model} holds another module")
        return load_module(Path(model), config, like, **kwargs)
    options = {"trust_remote_code": False, **kwargs}
    with _opening(model, "weights"):
        if like is not None:
            raise BlrinferError(f"{model} holds a transformers model, which loads without like=")
        where = {name: options[name] for name in _HUB_OPTIONS if name in options}
        given = options.get("config")
        stored = given if isinstance(given, PreTrainedConfig) else AutoConfig.from_pretrained(model, **where)
        return model_class(stored).from_pretrained(model, **options)


def require(source: Source, family: Family) -> Any:
    """The config of a model that must be of that family."""
    if module_config(source) is not None or stored_family(config := load_config(source)) != family:
        raise BlrinferError(f"this needs {NAMES[family]}, and {source} is not one")
    return config


def load_to_run(source: Source, device: torch.device, family: Family = "language") -> Any:
    return load(source, device_map=device, dtype=running_dtype(require(source, family).dtype, device) or "auto")


def load_image_processor(source: Source) -> Any:
    if find_spec("PIL") is None:
        raise BlrinferError("an image model needs Pillow: pip install 'blrinfer[vision]'")
    # At transformers' top level, some releases give this class only with torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with _opening(source, "image processor"):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)


def load_tokenizer(source: Source) -> Any:
    require(source, "language")
    with _opening(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Given a folder without tokenizer files, transformers makes up one that has no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BlrinferError(f"{source} has no tokenizer; save one there with tokenizer.save_pretrained")
    return tokenizer


def _save_both(model: Any, tokenizer: Any, save_directory: Source, *args: Any, **kwargs: Any) -> None:
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    if kwargs.get("is_main_process", True):
        tokenizer.save_pretrained(save_directory)


def save_with(model: Any, tokenizer: Any) -> None:
    """Make the model's `save_pretrained` write a whole checkpoint: its caller may never have seen the tokenizer.

    An image processor serves as one.
    """
    model.save_pretrained = partial(_save_both, model, tokenizer)


def _is_output(folder: Path) -> bool:
    try:
        return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == METHOD
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_destination(folder: Path, overwrite: bool, source: Source | None = None) -> None:
    """Refuse a destination that `save` would refuse, or that would replace the source, before the work is done."""
    if source is not None and Path(source).exists() and Path(source).resolve().is_relative_to(folder.resolve()):
        raise BlrinferError(f"{folder} holds the source; choose another folder for the output")
    if folder.exists() and not folder.is_dir():
        raise BlrinferError(f"{folder} is a file; choose a folder for the output")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise BlrinferError(f"{folder} holds the working directory; choose a new folder for the output")
    if folder.is_dir() and any(folder.iterdir()):
        if not _is_output(folder):
            raise BlrinferError(f"{folder} is not empty and is no blrinfer checkpoint; choose another folder")
        if not overwrite:
            raise BlrinferError(f"{folder} already holds a checkpoint; pass --overwrite to replace it")
    parent = next(path for path in folder.resolve().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BlrinferError(f"cannot write {folder}: {parent} is not a writable folder")


@contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A path beside the destination to write to. The result moves into place only once it is whole."""
    check_destination(folder, overwrite)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        yield staging / "new"
        if folder.exists():
            folder.rename(staging / "old")
        (staging / "new").rename(folder)
    except (OSError, SafetensorError) as error:
        raise BlrinferError(f"cannot write {folder}: {error}") from error
    finally:
        if (staging / "old").exists() and not folder.exists():
            (staging / "old").rename(folder)
        shutil.rmtree(staging)


def save(model: Any, folder: Path, overwrite: bool) -> None:
    with staged(folder, overwrite) as new:
        model.save_pretrained(new)
