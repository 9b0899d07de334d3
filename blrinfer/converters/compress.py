"""The converter's entrance: from a user's arguments to settings, and to the converter for that kind of model."""

import operator
import os
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from blrinfer.converters import examples
from blrinfer.converters.examples import Examples
from blrinfer.converters.language import convert
from blrinfer.converters.others import convert_module
from blrinfer.converters.planning import plan_conversion, require_memory, stored_language_model
from blrinfer.converters.scratch import temporary
from blrinfer.converters.settings import Settings
from blrinfer.converters.source import check_dense, check_finite, check_in_memory, check_merged, check_structure
from blrinfer.errors import BlrinferError
from blrinfer.integrations.transformers.plugin import publishable
from blrinfer.models.adapter import family_of
from blrinfer.models.checkpoint.load import (
    load_complete,
    load_image_processor,
    load_preprocessor,
    load_tokenizer,
    open_streamed,
    trusting,
)
from blrinfer.models.checkpoint.sources import Source
from blrinfer.models.devices import pick_device
from blrinfer.models.examples import Example
from blrinfer.models.layers import tensor_bytes, working_copy
from blrinfer.models.memory import HOST, LIBRARY_BYTES, MemoryBudget, enforcing, memory_budget
from blrinfer.models.streaming import StreamedModel
from blrinfer.sizes import parse_share, parse_size


def compress(
    model: Source | nn.Module,
    keep: float | str | None = None,
    *,
    structure: str | None = None,
    grid: str | None = None,
    calibration: str | os.PathLike[str] = "self",
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    progress: bool = True,
    recipe: str | os.PathLike[str] | None = None,
    example_inputs: Example | list[Example] | None = None,
    factor_dtype: str = "auto",
    embedding_dtype: str = "auto",
    max_size: str | int | None = None,
    max_gpu_memory: str | int | None = None,
    scratch_dir: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Compress a model, and return the result as a new one with a `save_pretrained`. The source is not changed.

    Args:
        model: A hub id, a folder or a module.
        keep: The share of the blocks' linear weights to store, as 0.8 or "80%": by default 0.8.
        structure: "auto", the default, for pivoted tiles on the grid that suits each layer; plain "tlr" or
            "lowrank"; "monarch" or "blast".
        grid: "strips:N" or "ROWSxCOLS", for every layer. By default the MLP is cut into strips, and Monarch and
            BLAST have 4x4.
        calibration: "self" for inputs that the model samples, a text, a folder of images, or "none".
        samples: Windows to calibrate on: by default 128 on a GPU and 32 on a CPU. Of images, 256 and 32.
        seq_len: Tokens in a window: by default 1024 on a GPU and 512 on a CPU.
        seed: Chooses the windows.
        device: Where to work: by default a GPU if there is one. A model object's result comes back on that
            object's device, and any other result on this one.
        tokenizer: The tokenizer or image processor: by default the one stored with the model. `save_pretrained`
            on the result writes it too.
        progress: Whether to show progress on stderr.
        recipe: A TOML file with a structure, a grid, layers to leave out, or ranks. Arguments override it.
        example_inputs: What any other module calibrates on: a tensor, a tuple of arguments or a dict of keywords,
            or a list of such batches.
        factor_dtype: "int8", "fp8" or "int4" for every layer. "auto" is the model's own type, or with `max_size`
            the best for each layer.
        embedding_dtype: "int8" for the embeddings and the head, or "float". "auto" is int8 with a `max_size` under
            nine tenths of the source.
        max_size: A cap on all the checkpoint's files, in bytes or as "5GB". Then keep has no default, and is a cap.
        max_gpu_memory: A cap on the device's memory, in bytes or as "8GB". A result that is larger than the cap, or
            than what is free, comes back on the CPU.
        scratch_dir: Where to keep files while it works: by default the system's temporary folder.
        trust_remote_code: Whether a stored model may run code of its own.

    The sizes, and the divergence from the source, are in `result.config.quantization_config.report`. A module that
    is not a transformers model has them in `result.quantization_config.report`.
    """
    if not isinstance(calibration, str | os.PathLike):
        raise BlrinferError(
            f"calibration takes a name or a path, and was given a {type(calibration).__name__}; save texts to a file"
        )
    if not isinstance(grid, str | None):
        raise BlrinferError(f'grid takes a string such as "strips:4" or "4x4", and {grid!r} was given')
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise BlrinferError(f"tokenizer takes what AutoTokenizer loads, and was given a {type(tokenizer).__name__}")
    windows = {
        "calibration": os.fspath(calibration),
        "samples": None if samples is None else _whole(samples, "samples"),
        "seq_len": None if seq_len is None else _whole(seq_len, "seq_len"),
        "seed": _whole(seed, "seed"),
    }
    sizes = {
        "factor_dtype": factor_dtype,
        "embedding_dtype": embedding_dtype,
        "max_size": parse_size(max_size, "max_size"),
    }
    settings = Settings.asked(parse_share(keep, "keep"), structure, grid, recipe, **windows, **sizes)
    memory = memory_budget(pick_device(device), parse_size(max_gpu_memory, "max_gpu_memory"))
    with trusting(trust_remote_code):
        uncompiled = getattr(model, "_orig_mod", model)
        return _compress(uncompiled, tokenizer, example_inputs, settings, memory, scratch_dir, progress)


def _whole(number: Any, name: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise BlrinferError(f"{name} takes a whole number, and {number!r} was given") from None


def _compress(
    model: Any,
    tokenizer: Any,
    example_inputs: Any,
    settings: Settings,
    memory: MemoryBudget,
    scratch_dir: Any,
    progress: bool,
) -> Any:
    if isinstance(model, nn.Module):
        check_dense(getattr(model, "config", None))
        check_in_memory(model)
        check_merged(model)
        language = family_of(model) == "language"
    elif isinstance(model, str | os.PathLike):
        language = stored_language_model(model, settings) is not None
    else:
        raise BlrinferError(f"compress takes a hub id, a folder or a module, and was given a {type(model).__name__}")
    if language and example_inputs is None:
        return compress_language(model, tokenizer, settings, memory, scratch_dir, progress)
    with enforcing(memory):
        dense = model if isinstance(model, nn.Module) else load_complete(model, device_map=memory.device)
        return compress_other(dense, tokenizer, example_inputs, settings, memory.device, progress)


def _preprocessor(model: Any) -> Any:
    """The one stored with a model object. It may have come without, and only some calibrations need one."""
    with suppress(BlrinferError):  # saving the result warns of it
        if isinstance(model, PreTrainedModel) and model.name_or_path:
            return load_preprocessor(model.name_or_path)
    return None


@torch.inference_mode(False)
@torch.no_grad()
def compress_language(
    model: Any, tokenizer: Any, settings: Settings, memory: MemoryBudget, scratch_dir: Any, progress: bool
) -> Any:
    given = StreamedModel.of(model).with_split_experts() if isinstance(model, nn.Module) else None
    meta_model = given.meta_model if given else stored_language_model(model, settings)
    check_structure(meta_model, settings.recipe)
    require_memory(plan := plan_conversion(meta_model, settings, memory))
    if tokenizer is None:
        tokenizer = _preprocessor(model) if given else load_tokenizer(model)
    with temporary(scratch_dir) as scratch, ExitStack() as stack:
        scratch.require(plan.scratch_bytes)
        dense = given or stack.enter_context(open_streamed(model, scratch.folder)).with_split_experts()
        streamed = convert(dense, tokenizer, settings, plan, scratch, progress)
        fits = tensor_bytes(streamed.meta_model) + LIBRARY_BYTES <= memory.bytes
        result = streamed.whole(model.device if given else memory.device if fits else HOST)
    return publishable(result, tokenizer)


def compress_other(
    model: nn.Module, processor: Any, inputs: Any, settings: Settings, device: torch.device, progress: bool
) -> Any:
    """A model that calibrates on anything but text, and that runs whole."""
    check_structure(model, settings.recipe)
    check_finite(model.named_parameters())
    processor = _preprocessor(model) if processor is None else processor
    batches = _examples(model, inputs, processor, settings, device, progress)
    result = convert_module(model, batches, settings, device, progress)
    return publishable(result, processor) if isinstance(result, PreTrainedModel) else result


def _examples(
    model: Any, inputs: Any, processor: Any, settings: Settings, device: torch.device, progress: bool
) -> Examples:
    family, calibration = family_of(model), settings.calibration
    if settings.seq_len is not None:
        raise BlrinferError("seq_len is for a language model that calibrates on text")
    if inputs is not None:
        if calibration not in ("self", "none") or settings.samples is not None:
            raise BlrinferError("example_inputs are the calibration; drop calibration and samples")
        return examples.given(inputs)
    if calibration == "none":
        return Examples([], [])
    if family == "image":
        if processor is None:
            if model.name_or_path:
                load_image_processor(model.name_or_path)  # which names the cause
            raise BlrinferError("reading images needs the model's image processor; pass it as tokenizer=")
        return examples.from_images(processor, settings, device)
    if family == "diffusion" and calibration == "self":
        return examples.denoising(working_copy(model, device), settings, device, progress)
    raise BlrinferError(f"a {type(model).__name__} calibrates on example_inputs; pass them to blrinfer.compress")
