"""The converter's entrance: from a user's arguments to settings, and to the converter for that kind of model."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from blrinfer.converters import examples
from blrinfer.converters.examples import Examples
from blrinfer.converters.language import convert
from blrinfer.converters.others import convert_module
from blrinfer.converters.recipe import Recipe
from blrinfer.converters.settings import Settings
from blrinfer.converters.source import check_dense, check_source
from blrinfer.errors import BlrinferError
from blrinfer.eval.examples import Example
from blrinfer.formats.grid import Grid
from blrinfer.models.checkpoint import Source, load, load_config, load_image_processor, load_tokenizer, save_with
from blrinfer.models.devices import pick_device
from blrinfer.models.families import Family, family_of
from blrinfer.models.modules import module_config
from blrinfer.models.walk import working_copy


def compress(
    model: Source | nn.Module,
    keep: float | None = None,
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
) -> Any:
    """Compress a model, and return the result as a new one with a `save_pretrained`. The source is not changed.

    Args:
        model: A hub id, a folder or a module.
        keep: The share of the blocks' linear weights to store: by default 0.8.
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

    The sizes, and the divergence from the source, are in `result.config.quantization_config.report`. A module that
    is not a transformers model has them in `result.quantization_config.report`.
    """
    chosen = Recipe() if recipe is None else Recipe.read(recipe)
    if keep is not None and chosen.ranks:
        raise BlrinferError("the recipe's ranks set the size; drop keep")
    keep = next(share for share in (keep, chosen.keep, Settings.keep) if share is not None)
    cut = None if (text := chosen.grid if grid is None else grid) is None else Grid.parse(text)
    structure = (chosen.structure or Settings.structure) if structure is None else structure
    settings = Settings(keep, structure, cut, os.fspath(calibration), samples, seq_len, seed, recipe=chosen)
    where = pick_device(device)
    if not isinstance(model, str | os.PathLike | nn.Module):
        raise BlrinferError(f"compress takes a hub id, a folder or a module, and was given a {type(model).__name__}")
    if not isinstance(model, nn.Module) and module_config(model) is None:
        check_dense(load_config(model))
    dense = model if isinstance(model, nn.Module) else load(model, device_map=where)
    check_source(dense, chosen)
    family = family_of(dense)
    if tokenizer is None and family in _PREPROCESSORS and dense.name_or_path:
        # A model object may have come without one, and only some calibrations need it.
        with suppress(*([BlrinferError] if dense is model else [])):
            tokenizer = _PREPROCESSORS[family](dense.name_or_path)
    if family == "language" and example_inputs is None:
        result = convert(dense, tokenizer, settings, where, progress)
    else:
        inputs = _examples(dense, example_inputs, tokenizer, settings, where, progress)
        result = convert_module(dense, inputs, settings, where, progress)
    if tokenizer is not None and isinstance(result, PreTrainedModel):
        save_with(result, tokenizer)
    return result


_PREPROCESSORS: dict[Family, Callable[[Any], Any]] = {"language": load_tokenizer, "image": load_image_processor}


def _examples(
    model: nn.Module, inputs: Any, processor: Any, settings: Settings, device: torch.device, progress: bool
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
            raise BlrinferError("reading images needs the model's image processor; pass it as tokenizer=")
        return examples.from_images(processor, settings, device)
    if family == "diffusion" and calibration == "self":
        return examples.denoising(working_copy(model, device), settings, device, progress)
    raise BlrinferError(f"a {type(model).__name__} calibrates on example_inputs; pass them to blrinfer.compress")
