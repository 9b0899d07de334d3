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
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers import AutoConfig, AutoFeatureExtractor, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from blrinfer.compat import forget_loading, offloaded_weights
from blrinfer.errors import BlrinferError, CheckpointError, explained, option
from blrinfer.models.checkpoint.classes import model_class, stored_family, stored_modality
from blrinfer.models.checkpoint.extras import Extras, folder_of
from blrinfer.models.checkpoint.modules import load_module, module_config
from blrinfer.models.checkpoint.offloaded import OffloadedReader
from blrinfer.models.checkpoint.schema import WIDENED, quantization_method
from blrinfer.models.checkpoint.sources import Source, opening
from blrinfer.models.checkpoint.verify import check_shapes
from blrinfer.models.devices import running_dtype
from blrinfer.models.families import Family
from blrinfer.models.generation.graphs import GraphDecoding
from blrinfer.models.streaming import StreamedModel, tower_paths

NAMES = {"language": "a causal language model", "image": "an image classifier"}
# The keywords of `from_pretrained` that also apply to reading the config.
_LOCATION_OPTIONS = ("revision", "subfolder", "gguf_file", "cache_dir")
_ACCESS_OPTIONS = ("token", "proxies", "force_download", "local_files_only", "trust_remote_code")
_PREPROCESSOR_FILES = ("token", "vocab", "processor")  # parts of their names

_trusted = ContextVar("trust_remote_code", default=False)
_commits: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def trusting(allowed: bool) -> Iterator[None]:
    """Set whether the models that are opened within the context may run remote code."""
    earlier = _trusted.set(allowed)
    try:
        yield
    finally:
        _trusted.reset(earlier)


@contextmanager
def pinned(source: Any, revision: str | None) -> Iterator[None]:
    """Read all of a hub model from one commit within the context: the revision's, or else the newest."""
    commits = _commits.get({})
    if not isinstance(source, nn.Module) and not Path(source).exists():
        with opening(source, "config"):
            file = cached_file(source, "config.json", revision=revision)
        commits = commits | {str(source): Path(file).parent.name}
    elif revision is not None:
        raise BlrinferError(f"{option('revision')} is for a model on the hub, and this one is local")
    earlier = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(earlier)


def commit_of(source: Any) -> str | None:
    """Return the commit that a hub model is pinned to."""
    return _commits.get({}).get(str(source))


def _reading(source: Source) -> dict[str, Any]:
    """Return the keywords with which every part of a source is read."""
    return {"trust_remote_code": _trusted.get()} | ({"revision": commit} if (commit := commit_of(source)) else {})


def load_config(source: Source) -> Any:
    with opening(source, "config"):
        return AutoConfig.from_pretrained(source, **_reading(source))


def build_meta_model(config: Any) -> Any:
    """Build the dense model that a config describes, on the meta device."""
    kind = model_class(config)
    with torch.device("meta"):
        if issubclass(kind, PreTrainedModel):
            model = kind(config).to(config.dtype)
        else:
            model = kind.from_config(config, trust_remote_code=_trusted.get())
    return model.to("meta")  # some of torch's constructors ignore the default device


def load_meta_model(source: Source) -> Any:
    config = load_config(source)
    with opening(source, "architecture"):
        return build_meta_model(config)


def load(model: Source, *, like: nn.Module | None = None, cuda_graphs: bool = False, **kwargs: Any) -> Any:
    """Open a transformers model as the class that it was saved as, or a DiT, compressed or dense.

    Keywords go to transformers' `from_pretrained`: `device_map`, `dtype` and so on. For any other module, `like` is a
    dense one of its architecture, which is left as it is. That and a DiT take a folder, a `dtype` and one device.
    With `cuda_graphs`, the model's `generate`, and so a pipeline, replays its decode steps from a CUDA graph.
    """
    if cuda_graphs:
        loaded = load(model, like=like, **kwargs)
        if not hasattr(own := loaded[0] if kwargs.get("output_loading_info") else loaded, "generate"):
            raise BlrinferError(f"cuda_graphs is for models that generate, and a {type(own).__name__} does not")
        GraphDecoding.give_to(own)
        return loaded
    if (config := module_config(model := os.path.expanduser(model))) is not None:
        if unknown := kwargs.keys() - {"device_map", "dtype"}:
            raise BlrinferError(f"{min(unknown)} is for transformers models, and {model} holds another module")
        return load_module(Path(model), config, like, **kwargs)
    # By default, transformers 5.27 would fetch kernels from the hub for a GPU, and run them.
    options = {**_reading(model), "use_kernels": "kernel_config" in kwargs, **kwargs}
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
            f"such as {min(unused)}; compress and export copy those as they are",
            stacklevel=2,
        )
    return model


def load_as_dense(source: Source, **kwargs: Any) -> Any:
    """Load a model whose weights may be stored in FP8 or MXFP4. transformers widens those one at a time."""
    if quantization_method(config := load_config(source)) not in WIDENED:
        return load_complete(source, **kwargs)
    config.quantization_config = dict(config.quantization_config) | {"dequantize": True}
    forget_loading(model := load_complete(source, config=config, **kwargs))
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
        return AutoImageProcessor.from_pretrained(source, **_reading(source))


def load_tokenizer(source: Source) -> Any:
    require(source, "language")
    return _any_tokenizer(source)


def _any_tokenizer(source: Source) -> Any:
    with opening(source, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(source, **_reading(source))
    # Given a folder without tokenizer files, transformers makes up one that has no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BlrinferError(f"{source} has no tokenizer; save one there with tokenizer.save_pretrained")
    return tokenizer


def load_processor(source: Source) -> Any:
    """Return the processor of a vision-language model, whose chat template takes images beside the text."""
    if find_spec("PIL") is None:
        raise BlrinferError("images need Pillow: pip install 'blrinfer[vision]'")
    from transformers import AutoProcessor

    with opening(source, "processor"):
        processor = AutoProcessor.from_pretrained(source, **_reading(source))
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise BlrinferError(f"{source} has no processor for images and text, so it takes no images")
    return processor


def load_preprocessor(source: Source) -> Any:
    """Return what makes the model's first input: its tokenizer, image processor or feature extractor."""
    if (modality := stored_modality(load_config(source))) == "audio":
        with opening(source, "feature extractor"):
            return AutoFeatureExtractor.from_pretrained(source, **_reading(source))
    return load_image_processor(source) if modality == "image" else _any_tokenizer(source)


def preprocessor_to_save(source: Source) -> Extras | None:
    """Return what a new save carries over from a model's folder. A failure only warns, so the weights are saved."""
    extras = None
    try:
        config, folder = load_config(source), folder_of(source, commit_of(source))
        carried = dict(getattr(config, "quantization_config", None) or {}).get("carried", ())
        extras = Extras.of(folder).with_named_tensors(folder, carried)
        if any(part in name for name in extras.files for part in _PREPROCESSOR_FILES):
            load_preprocessor(source)
    except BlrinferError as error:
        warnings.warn(f"the model is saved without a tokenizer or processor that loads, because {error}", stacklevel=2)
    return extras


def _blocks_on_disk(model: nn.Module) -> dict[str, str]:
    """Return a device map that leaves the blocks in their files, and puts all else on the host."""
    device_map, parents = {(path := tower_paths(model)[0]): "disk"}, path.split(".")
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
    """Open a model with its blocks left on disk. Weights that transformers rearranges or widens go to `scratch`."""
    with tempfile.TemporaryDirectory(prefix="rearranged-", dir=scratch) as folder:
        device_map = _blocks_on_disk(load_meta_model(source))
        with _silenced_logger("accelerate.big_modeling"):  # it warns that weights are on disk
            model = load_as_dense(source, device_map=device_map, offload_folder=folder)
        weights = offloaded_weights(model, OffloadedReader)
        on_disk = {name: tensor for name, tensor in model.named_parameters() if tensor.is_meta}
        check_shapes(on_disk, {name: tuple(weights[name].shape) for name in on_disk if name in weights.index})
        remove_hook_from_module(model, recurse=True)
        del model.hf_device_map
        for module in model.modules():
            # accelerate leaves each a bound method of its own, and that cycle would keep a block's copies in memory.
            vars(module).pop("forward", None)
        yield StreamedModel(model, weights.__getitem__)
