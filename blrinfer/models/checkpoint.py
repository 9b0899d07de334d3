"""Opening a model, dense or compressed."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from blrinfer.errors import BlrinferError, CheckpointError, explained
from blrinfer.models.devices import running_dtype
from blrinfer.models.families import NAMES, Family, model_class, stored_family
from blrinfer.models.modules import load_module, module_config
from blrinfer.models.opening import Source, opening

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
_PREPROCESSOR_FILES = ("token", "vocab", "processor")  # parts of their names

_trusted = ContextVar("trust_remote_code", default=False)


@contextmanager
def trusting(allowed: bool) -> Iterator[None]:
    """Whether the models that are opened within may run code of their own."""
    earlier = _trusted.set(allowed)
    try:
        yield
    finally:
        _trusted.reset(earlier)


def load_config(source: Source) -> Any:
    with opening(source, "config"):
        return AutoConfig.from_pretrained(source, trust_remote_code=_trusted.get())


def skeleton(config: Any) -> Any:
    """The dense model, on the meta device."""
    kind = model_class(config)
    with torch.device("meta"):
        if issubclass(kind, PreTrainedModel):
            model = kind(config)
        else:
            model = kind.from_config(config, trust_remote_code=_trusted.get())
    return model.to("meta")  # some of torch's constructors ignore the default device


def stored_skeleton(source: Source) -> Any:
    config = load_config(source)
    with opening(source, "architecture"):
        return skeleton(config)


def load(model: Source, *, like: nn.Module | None = None, **kwargs: Any) -> Any:
    """Open a language model, an image classifier or a DiT, compressed or dense, from a folder or the hub.

    Keywords go to transformers' `from_pretrained`: `device_map`, `dtype` and so on. For any other module, `like` is a
    dense one of its architecture, which is left as it is. That and a DiT take a folder, a `dtype` and one device.
    """
    if (config := module_config(model)) is not None:
        if unknown := kwargs.keys() - {"device_map", "dtype"}:
            raise BlrinferError(f"{min(unknown)} is for transformers models, and {model} holds another module")
        return load_module(Path(model), config, like, **kwargs)
    # By default, transformers 5.27 would fetch kernels from the hub for a GPU, and run them.
    options = {"trust_remote_code": _trusted.get(), "use_kernels": "kernel_config" in kwargs, **kwargs}
    folder = Path(model, kwargs["subfolder"]) if kwargs.get("subfolder") and Path(model).is_dir() else model
    if "generation_config" not in kwargs and (file := Path(folder, "generation_config.json")).is_file():
        with explained(f"{file} is not JSON"):  # transformers would go on without it, and lose the tokens that stop it
            json.loads(file.read_text("utf-8"))
    with opening(folder, "weights"):
        if like is not None:
            raise BlrinferError(f"{model} holds a transformers model, which loads without like=")
        where = {name: options[name] for name in _HUB_OPTIONS if name in options}
        given = options.get("config")
        stored = given if isinstance(given, PreTrainedConfig) else AutoConfig.from_pretrained(model, **where)
        return model_class(stored).from_pretrained(model, **options)


def load_complete(source: Source, **kwargs: Any) -> Any:
    """`load`, but where transformers would draw a tensor at random, it is an error."""
    if module_config(source) is not None:
        return load(source, **kwargs)
    model, found = load(source, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs)
    if found["missing_keys"]:
        raise CheckpointError(f"the tensor {min(found['missing_keys'])} is missing from {source}")
    if found["mismatched_keys"]:
        raise CheckpointError(
            f"the tensor {min(found['mismatched_keys'])[0]} of {source} has another shape than its config"
        )
    if unused := found["unexpected_keys"]:
        warnings.warn(
            f"{source} opens as a {type(model).__name__}, which leaves out {len(unused)} of its tensors, "
            f"such as {min(unused)}",
            stacklevel=2,
        )
    return model


def require(source: Source, family: Family) -> Any:
    """The config of a model that must be of that family."""
    if module_config(source) is not None or stored_family(config := load_config(source)) != family:
        raise BlrinferError(f"this needs {NAMES[family]}, and {source} is not one")
    return config


def load_to_run(source: Source, device: torch.device, family: Family = "language") -> Any:
    return load_complete(
        source, device_map=device, dtype=running_dtype(require(source, family).dtype, device) or "auto"
    )


def load_image_processor(source: Source) -> Any:
    if find_spec("PIL") is None:
        raise BlrinferError("an image model needs Pillow: pip install 'blrinfer[vision]'")
    # At transformers' top level, some releases give this class only with torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with opening(source, "image processor"):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=_trusted.get())


def load_tokenizer(source: Source) -> Any:
    require(source, "language")
    with opening(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=_trusted.get())
    # Given a folder without tokenizer files, transformers makes up one that has no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BlrinferError(f"{source} has no tokenizer; save one there with tokenizer.save_pretrained")
    return tokenizer


def load_preprocessor(source: Source) -> Any:
    return load_image_processor(source) if stored_family(load_config(source)) == "image" else load_tokenizer(source)


def preprocessor_to_save(source: Source) -> Any:
    """None if the source has none. One that cannot be loaded is a warning, as the weights are worth saving."""
    folder = Path(source)
    if (folder / "config.json").exists() and not any(any(folder.glob(f"*{part}*")) for part in _PREPROCESSOR_FILES):
        return None
    try:
        return load_preprocessor(source)
    except BlrinferError as error:
        warnings.warn(f"the model is saved without a tokenizer or image processor, because {error}", stacklevel=2)
        return None
