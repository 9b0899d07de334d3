"""A language model's converter from end to end: calibrate, survey, allocate, fit, and measure what was lost."""

import hashlib
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from blrinfer.converters.blocks import Runner
from blrinfer.converters.budget import Budget, budget_for
from blrinfer.converters.calibration import Windows, gather
from blrinfer.converters.fit import Fitter
from blrinfer.converters.report import described
from blrinfer.converters.settings import Settings
from blrinfer.converters.spending import Spender
from blrinfer.converters.survey import BlockSurvey, Scratch, survey, survey_weights
from blrinfer.eval.quality import evaluate
from blrinfer.models.walk import copy_module, dense_layers, find_blocks, replace_layer, unshare, weight_of, working_copy
from blrinfer.progress import track


def _allocate(runner: Runner, surveys: list[BlockSurvey], settings: Settings) -> tuple[list[BlockSurvey], Budget]:
    sizes = [{n: weight_of(layer).numel() for n, layer in dense_layers(block).items()} for block in runner.blocks]
    fitted = sum(block[name] for block, found in zip(sizes, surveys, strict=True) for name in found.options)
    return budget_for(surveys, sum(sum(block.values()) for block in sizes), fitted, settings)


def _fitted_blocks(
    runner: Runner, windows: Windows, settings: Settings, dtype: torch.dtype, progress: bool
) -> Iterator[tuple[BlockSurvey, dict[str, nn.Module]]]:
    """Each block's survey and new layers, first block to last."""
    if settings.calibration == "none":
        surveys, budget = _allocate(runner, survey_weights(runner, windows.held_out, settings, progress), settings)
        fitter = Fitter(runner, Spender(settings, budget, dtype))
        for index, found in enumerate(track(surveys, "Fit", progress)):
            yield found, fitter.without_data(index, found)
        return
    with tempfile.TemporaryDirectory(prefix="blrinfer-") as folder:
        scratch = Scratch(Path(folder), runner)
        surveys, budget = _allocate(runner, survey(runner, windows.calibration, settings, scratch, progress), settings)
        fitter = Fitter(runner, Spender(settings, budget, dtype))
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
    unshare(result, model)

    more = {
        "calibration_windows": list(windows.calibration.shape),
        "calibration_sha256": _digest(windows.calibration),
        "held_out": evaluate(working_copy(result, device), windows.held_out, dense),
    }
    result.config.quantization_config = described(result, model, settings, reordered, more)
    return result.eval()
