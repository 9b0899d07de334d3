"""The converter from end to end: calibrate, survey, allocate, fit, and measure what was lost."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from blrinfer.converters.blocks import Runner, copy_module, working_copy
from blrinfer.converters.budget import Budget, narrowed
from blrinfer.converters.calibration import Windows, gather
from blrinfer.converters.fit import Fitter
from blrinfer.converters.settings import Settings
from blrinfer.converters.survey import BlockSurvey, Scratch, survey, survey_weights
from blrinfer.errors import BlrinferError
from blrinfer.eval.quality import evaluate
from blrinfer.eval.text import source_name
from blrinfer.formats.grid import Grid
from blrinfer.models.checkpoint import (
    Source,
    load,
    load_config,
    load_tokenizer,
    quantization_method,
    save_tokenizer_too,
)
from blrinfer.models.devices import pick_device
from blrinfer.models.plugin import BlrinferConfig
from blrinfer.models.records import FORMAT_VERSION, METHOD, layer_records
from blrinfer.models.summary import summarize, tensor_bytes
from blrinfer.models.walk import dense_layers, find_blocks, replace_layer, weight_of
from blrinfer.progress import track


def compress(
    model: Source | PreTrainedModel,
    keep: float = 0.8,
    *,
    structure: str = "auto",
    grid: str | None = None,
    calibration: str | os.PathLike[str] = "self",
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    progress: bool = True,
) -> PreTrainedModel:
    """Compress a causal language model, and return the result as a new model. The source is not changed.

    Args:
        model: A hub id, a folder or a transformers model.
        keep: The share of the blocks' linear weights to store.
        structure: "auto" for pivoted tiles on the grid that suits each layer, or plain "tlr" or "lowrank".
        grid: "strips:N" or "ROWSxCOLS", for every layer. By default the MLP is cut into strips.
        calibration: "self" for text that the model samples, a file, a data set on the hub, or "none".
        samples: Windows to calibrate on: by default 128 on a GPU and 32 on a CPU.
        seq_len: Tokens in a window: by default 1024 on a GPU and 512 on a CPU.
        seed: Chooses the windows.
        device: Where to work: by default a GPU if there is one. A model object's result comes back on that
            object's device, and any other result on this one.
        tokenizer: By default the one stored with the model. `save_pretrained` on the result writes it too.
        progress: Whether to show progress on stderr.

    The sizes, and the divergence from the source, are in `result.config.quantization_config.report`.
    """
    cut = None if grid is None else Grid.parse(grid)
    settings = Settings(keep, structure, cut, os.fspath(calibration), samples, seq_len, seed)
    where = pick_device(device)
    if isinstance(model, str | os.PathLike):
        _check_dense(load_config(model))
        tokenizer = load_tokenizer(model) if tokenizer is None else tokenizer
        model = load(model, device_map=where)
    elif not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
        raise BlrinferError(f"compress takes a causal language model, and was given a {type(model).__name__}")
    elif tokenizer is None and model.name_or_path:
        # A model object may have come without one, and only calibration on a text needs it.
        with suppress(BlrinferError):
            tokenizer = load_tokenizer(model.name_or_path)
    result = convert(model, tokenizer, settings, where, progress)
    if tokenizer is not None:
        save_tokenizer_too(result, tokenizer)
    return result


def _check_dense(config: Any) -> None:
    if method := quantization_method(config):
        done = "compressed" if method == METHOD else f"quantized with {method}"
        raise BlrinferError(f"the model is already {done}; compress the dense model that it was made from")


def _check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise BlrinferError(f"{name} is offloaded; load the model without a device_map, or pass its folder")
        if not parameter.isfinite().all():
            raise BlrinferError(f"the source's {name} has values that are not finite")


def _allocate(runner: Runner, surveys: list[BlockSurvey], settings: Settings) -> tuple[list[BlockSurvey], Budget]:
    sizes = [{n: weight_of(layer).numel() for n, layer in dense_layers(block).items()} for block in runner.blocks]
    total = sum(sum(block.values()) for block in sizes)
    fitted = sum(block[name] for block, found in zip(sizes, surveys, strict=True) for name in found.options)
    # Without gradients the losses of different layers cannot be compared.
    global_price = settings.method.global_price and settings.calibration != "none"
    surveys = narrowed(surveys, settings.keep * total - (total - fitted))
    return surveys, Budget(surveys, settings.keep * total, total - fitted, global_price)


def _fitted_blocks(
    runner: Runner, windows: Windows, settings: Settings, dtype: torch.dtype, progress: bool
) -> Iterator[tuple[BlockSurvey, dict[str, nn.Module]]]:
    """Each block's survey and new layers, first block to last."""
    if settings.calibration == "none":
        surveys, budget = _allocate(runner, survey_weights(runner, windows.held_out, settings, progress), settings)
        fitter = Fitter(runner, settings, budget, dtype)
        for index, found in enumerate(track(surveys, "Fit", progress)):
            yield found, fitter.without_data(index, found)
        return
    with tempfile.TemporaryDirectory(prefix="blrinfer-") as folder:
        scratch = Scratch(Path(folder), runner)
        surveys, budget = _allocate(runner, survey(runner, windows.calibration, settings, scratch, progress), settings)
        fitter = Fitter(runner, settings, budget, dtype)
        dense = hidden = runner.embed(windows.calibration)
        for index, found in enumerate(track(surveys, "Fit", progress)):
            layers, dense = fitter.calibrated(index, found, dense, hidden, scratch[index])
            # The next block sees what the stored factors give, rounding included.
            block = runner.block(index)
            for name, layer in layers.items():
                block.set_submodule(name, copy_module(layer, runner.device, torch.float32))
            hidden = runner.run_all(index, block, hidden)
            yield found, layers


def _digest(tokens: Tensor) -> str:
    return hashlib.sha256(tokens.long().contiguous().numpy().tobytes()).hexdigest()


@torch.inference_mode(False)
@torch.no_grad()
def convert(
    model: Any, tokenizer: Any, settings: Settings, device: torch.device, progress: bool, windows: Windows | None = None
) -> Any:
    """The compressed model, on the source's device. `windows` replaces the calibration that `settings` names."""
    _check_dense(model.config)
    _check_weights(model)
    if settings.calibration == "none":
        warnings.warn(
            "without calibration the tiles are plain SVDs, and a language model comes out unusable: its "
            "perplexity runs to thousands or millions. The default calibration needs no data set either",
            stacklevel=2,
        )
    dense = working_copy(model, device)
    windows = windows or gather(dense, tokenizer, settings, progress)
    runner = Runner(dense, windows.held_out.shape[1])
    settings = settings.for_tokens(windows.calibration.numel(), runner.hidden_size)

    result = copy_module(model, model.device)
    blocks, reordered = find_blocks(result)[1], {}
    if settings.keep < 1:
        for index, (found, layers) in enumerate(_fitted_blocks(runner, windows, settings, model.dtype, progress)):
            for name, layer in layers.items():
                replace_layer(blocks[index], name, layer.to(model.device).requires_grad_())
            for mlp in found.reorderings:
                consumer, *producers = (f"{runner.prefix}.{index}.{name}" for name in (mlp.consumer, *mlp.producers))
                reordered[consumer] = {"producers": producers, "neurons": len(mlp.order)}
    shared = {parameter.data_ptr() for parameter in model.parameters()}
    for parameter in result.parameters():
        if parameter.data_ptr() in shared:
            parameter.data = parameter.data.clone()

    quality = evaluate(working_copy(result, device), windows.held_out, dense)
    report = {
        "source": model.name_or_path,
        "keep": summarize(result)["keep"],
        "structure": settings.structure,
        "seed": settings.seed,
        "calibration": source_name(settings.calibration),
        "calibration_windows": list(windows.calibration.shape),
        "calibration_sha256": _digest(windows.calibration),
        "dense_bytes": tensor_bytes(model),
        "bytes": tensor_bytes(result),
        "held_out": quality,
    }
    result.config.quantization_config = BlrinferConfig(
        format_version=FORMAT_VERSION, layers=layer_records(result), reordered=reordered, report=report
    )
    return result.eval()
