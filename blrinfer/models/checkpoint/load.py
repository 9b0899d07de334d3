"""Opening a model, dense or compressed."""

import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from blrinfer.compat import offloaded_weights
from blrinfer.errors import BlrinferError, CheckpointError, explained
from blrinfer.models.adapter import Family
from blrinfer.models.checkpoint.modules import load_module, module_config
from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.checkpoint.sources import Source, opening
from blrinfer.models.checkpoint.verify import check_shapes
from blrinfer.models.devices import running_dtype
from blrinfer.models.streaming import StreamedModel, blocks_path

NAMES = {"language": "a causal language model", "image": "an image classifier"}
# The keywords of `from_pretrained` that also apply to reading the config.
_LOCATION_OPTIONS = ("revision", "subfolder", "gguf_file", "cache_dir")
_ACCESS_OPTIONS = ("token", "proxies", "force_download", "local_files_only", "trust_remote_code")
_PREPROCESSOR_FILES = ("token", "vocab", "processor")  # parts of their names


def stored_family(config: Any) -> Family:
    """Return whether a transformers config describes an image classifier or a language model."""
    image = type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return "image" if image else "language"


def model_class(config: Any) -> Any:
    """Return the class to load with: the saved one if the model is compressed, or else its family's auto class."""
    compressed = quantization_method(config) == METHOD and not getattr(config, "auto_map", None)
    saved = getattr(transformers, (config.architectures or [""])[0], None) if compressed else None
    if isinstance(saved, type) and issubclass(saved, PreTrainedModel):
        return saved
    return AutoModelForImageClassification if stored_family(config) == "image" else AutoModelForCausalLM


_trusted = ContextVar("trust_remote_code", default=False)


@contextmanager
def trusting(allowed: bool) -> Iterator[None]:
    """Set whether the models that are opened within the context may run remote code."""
    earlier = _trusted.set(allowed)
    try:
        yield
    finally:
        _trusted.reset(earlier)


def load_config(source: Source) -> Any:
    with opening(source, "config"):
        return AutoConfig.from_pretrained(source, trust_remote_code=_trusted.get())


def build_meta_model(config: Any) -> Any:
    """Build the dense model that a config describes, on the meta device."""
    kind = model_class(config)
    with torch.device("meta"):
        if issubclass(kind, PreTrainedModel):
            model = kind(config)
        else:
            model = kind.from_config(config, trust_remote_code=_trusted.get())
    return model.to("meta")  # some of torch's constructors ignore the default device


def load_meta_model(source: Source) -> Any:
    config = load_config(source)
    with opening(source, "architecture"):
        return build_meta_model(config)


def load(model: Source, *, like: nn.Module | None = None, **kwargs: Any) -> Any:
    """Open a language model, an image classifier or a DiT, compressed or dense, from a folder or the hub.

    Keywords go to transformers' `from_pretrained`: `device_map`, `dtype` and so on. For any other module, `like` is a
    dense one of its architecture, which is left as it is. That and a DiT take a folder, a `dtype` and one device.
    """
    if (config := module_config(model := os.path.expanduser(model))) is not None:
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
        hub = {name: options[name] for name in _LOCATION_OPTIONS + _ACCESS_OPTIONS if name in options}
        given = options.get("config")
        stored = given if isinstance(given, PreTrainedConfig) else AutoConfig.from_pretrained(model, **hub)
        return model_class(stored).from_pretrained(model, **options)


def load_complete(source: Source, **kwargs: Any) -> Any:
    """Load a model, and raise an error where transformers would initialize a tensor at random."""
    if module_config(source) is not None:
        return load(source, **kwargs)
    model, info = load(source, output_loading_info=True, ignore_mismatched_sizes=True, **kwargs)
    if missing := info["missing_keys"]:
        raise CheckpointError(
            f"the tensor {min(missing)} is missing from {source}, which opens as a {type(model).__name__}. If it was "
            "saved as another class, load it with that class in Python and pass the model to blrinfer.compress"
        )
    if mismatched := info["mismatched_keys"]:
        name, stored, needed = min(mismatched)
        raise CheckpointError(
            f"the tensor {name} of {source} has shape {list(stored)}; its config needs {list(needed)}"
        )
    if unused := info["unexpected_keys"]:
        warnings.warn(
            f"{source} opens as a {type(model).__name__}, which leaves out {len(unused)} of its tensors, "
            f"such as {min(unused)}",
            stacklevel=2,
        )
    return model


def require(source: Source, family: Family) -> Any:
    """Return a model's config, or raise an error if the model is of another family."""
    if module_config(source) is not None or stored_family(config := load_config(source)) != family:
        raise BlrinferError(f"this needs {NAMES[family]}, and {source} is not one")
    return config


def load_to_run(source: Source, device: torch.device, family: Family = "language") -> Any:
    dtype = running_dtype(require(source, family).dtype, device)
    return load_complete(source, device_map=device, dtype=dtype or "auto")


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
    """Return the source's tokenizer or image processor, or None. A failure only warns, so the weights are saved."""
    folder = Path(source)
    if (folder / "config.json").exists() and not any(any(folder.glob(f"*{part}*")) for part in _PREPROCESSOR_FILES):
        return None
    try:
        return load_preprocessor(source)
    except BlrinferError as error:
        warnings.warn(f"the model is saved without a tokenizer or image processor, because {error}", stacklevel=2)
        return None


def _blocks_on_disk(model: nn.Module) -> dict[str, str]:
    """Return a device map that leaves the blocks in their files, and puts all else on the host."""
    device_map, parents = {(path := blocks_path(model)): "disk"}, path.split(".")
    for depth, step in enumerate(parents):
        parent = model.get_submodule(".".join(parents[:depth]))
        members = chain(
            parent.named_children(), parent.named_parameters(recurse=False), parent.named_buffers("", False)
        )
        device_map |= {".".join([*parents[:depth], name]): "cpu" for name, _ in members if name != step}
    return device_map


@contextmanager
def _silenced_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    earlier, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = earlier


@contextmanager
def open_streamed(source: Source, scratch: Path | None = None) -> Iterator[StreamedModel]:
    """Open a model with its blocks left on disk. Weights that transformers rearranges pass through `scratch`."""
    with tempfile.TemporaryDirectory(prefix="rearranged-", dir=scratch) as folder:
        device_map = _blocks_on_disk(load_meta_model(source))
        with _silenced_logger("accelerate.big_modeling"):  # it warns that weights are on disk
            model = load_complete(source, device_map=device_map, offload_folder=folder)
        weights = offloaded_weights(model)
        on_disk = {name: tensor for name, tensor in model.named_parameters() if tensor.is_meta}
        check_shapes(on_disk, {name: tuple(weights[name].shape) for name in on_disk if name in weights.index})
        remove_hook_from_module(model, recurse=True)
        del model.hf_device_map
        for module in model.modules():
            # accelerate leaves each a bound method of its own, and that cycle would keep a block's copies in memory.
            vars(module).pop("forward", None)
        yield StreamedModel(model, weights.__getitem__)
