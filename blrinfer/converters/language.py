"""A language model's converter from end to end: calibrate, survey, allocate, fit, and measure what was lost."""

import hashlib
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from blrinfer.converters.blocks import Runner
from blrinfer.converters.budget import budget_for
from blrinfer.converters.calibration import Windows, gather
from blrinfer.converters.determinism import repeatably
from blrinfer.converters.drift import Streams
from blrinfer.converters.fit import Fitter
from blrinfer.converters.fitted import Fitted
from blrinfer.converters.planning import Plan
from blrinfer.converters.report import described
from blrinfer.converters.scratch import Scratch
from blrinfer.converters.settings import Settings
from blrinfer.converters.sizing import bytes_for_layers, embedding_savings
from blrinfer.converters.source import check_finite
from blrinfer.converters.spending import Spender
from blrinfer.converters.survey import BlockSurvey, survey, survey_weights
from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup
from blrinfer.errors import BlrinferError
from blrinfer.eval.perplexity import evaluate_within
from blrinfer.models.adapter import require_blockwise
from blrinfer.models.layers import dense_layers, weight_of
from blrinfer.models.memory import enforcing, release_pinned_memory
from blrinfer.models.streaming import StreamedModel
from blrinfer.progress import say, track


def _allocate(
    runner: Runner, surveys: list[BlockSurvey], settings: Settings, most_bytes: float = math.inf
) -> tuple[list[BlockSurvey], Fitter]:
    sizes = [{n: weight_of(layer).numel() for n, layer in dense_layers(block).items()} for block in runner.blocks]
    fitted = sum(block[name] for block, found in zip(sizes, surveys, strict=True) for name in found.options)
    total, dtype = sum(sum(block.values()) for block in sizes), runner.source.dtype
    surveys, budget = budget_for(surveys, total, fitted, settings, most_bytes, dtype.itemsize)
    return surveys, Fitter(runner, Spender(settings, budget, dtype))


def _fit_without_data(runner: Runner, tokens: Tensor, settings: Settings, result: Fitted, progress: bool) -> None:
    surveys, fitter = _allocate(runner, survey_weights(runner, tokens, settings, progress), settings)
    budget = fitter.spender.budget
    with runner.without_ends():
        for index, found in enumerate(track(surveys, "Fit", progress)):
            if not result.has(index):
                result.write(index, fitter.without_data(index, found), [], budget.spare)
            budget.go_past(index, result.take(index))


def _fit(
    runner: Runner,
    tokens: Tensor,
    settings: Settings,
    most_bytes: float,
    scratch: Scratch,
    result: Fitted,
    progress: bool,
) -> None:
    """The streams are never saved. A run that goes on gets them again from the blocks that are finished."""
    surveys, fitter = _allocate(runner, survey(runner, tokens, settings, scratch, progress), settings, most_bytes)
    budget = fitter.spender.budget
    dense = hidden = runner.embed(tokens)
    with runner.without_ends():
        for index, found in enumerate(track(surveys, "Fit", progress)):
            streams = Streams(dense, dense := runner.run_all(index, runner.block(index), dense), hidden)
            if not result.has(index):
                layers = fitter.calibrated(index, found, streams, scratch.stream(f"gradient-{index}", runner.home))
                result.write(index, layers, found.reorderings, budget.spare)
                del layers
            del streams
            scratch.drop_stream(f"gradient-{index}")
            budget.go_past(index, result.take(index))
            # The next block sees what the stored factors give, rounding included.
            hidden = runner.run_all(index, runner.block(index, result.model), hidden)


def _windows(
    model: StreamedModel,
    tokenizer: Any,
    settings: Settings,
    plan: Plan,
    scratch: Scratch,
    processes: ProcessGroup,
    progress: bool,
) -> Windows:
    if scratch.done("windows"):
        say(f"Going on from what is finished in {scratch.folder}", progress)
    else:
        check_finite((name, model.value(name, tensor, None)) for name, tensor in model.meta_model.named_parameters())
        require_blockwise(model, plan.memory.device)
        windows = gather(model, tokenizer, settings, plan, processes, progress)
        if 0 < len(windows.calibration) < processes.size:
            raise BlrinferError(f"{processes.size} processes need a window each, and the text is too short for that")
        scratch.finish("windows", {name: part.clone() for name, part in windows._asdict().items()})
    return Windows(*(scratch.tensor("windows", name).clone() for name in Windows._fields))


def _convert(
    model: StreamedModel,
    tokenizer: Any,
    settings: Settings,
    plan: Plan,
    scratch: Scratch,
    progress: bool,
    processes: ProcessGroup,
) -> StreamedModel:
    most_bytes, result = bytes_for_layers(model.meta_model, tokenizer, settings), Fitted(model, scratch)
    if embedding_savings(model.meta_model, settings):
        result.round_embeddings()
    with enforcing(plan.memory):
        windows = _windows(model, tokenizer, settings, plan, scratch, processes, progress)
        runner = Runner(model, plan.memory.device, plan.length, plan.home, processes)
        settings = settings.for_tokens(windows.calibration.numel(), runner.hidden_size)
        if settings.changes_layers and settings.calibration == "none":
            _fit_without_data(runner, windows.held_out, settings, result, progress)
        elif settings.changes_layers:
            _fit(runner, processes.shard(windows.calibration), settings, most_bytes, scratch, result, progress)
        del runner
        release_pinned_memory(plan.memory.device)
        more = {
            "calibration_windows": list(windows.calibration.shape),
            "calibration_sha256": hashlib.sha256(windows.calibration.numpy().tobytes()).hexdigest(),
            "held_out": evaluate_within(plan.memory, [result.model, model], windows.held_out, processes=processes),
        }
    records = described(result.model.meta_model, model.meta_model, settings, result.reordered, more)
    result.model.config.quantization_config = records
    return result.model


@torch.no_grad()
def convert(
    model: StreamedModel,
    tokenizer: Any,
    settings: Settings,
    plan: Plan,
    scratch: Scratch,
    progress: bool,
    processes: ProcessGroup = SINGLE_PROCESS,
) -> StreamedModel:
    """The compressed model, which reads its blocks from `scratch`. Steps that are finished there are not repeated."""
    if settings.calibration == "none":
        warnings.warn(
            "without calibration the tiles are plain SVDs, and a language model comes out unusable: its "
            "perplexity runs to thousands or millions. The default calibration needs no data set either",
            stacklevel=2,
        )
    return repeatably(
        plan.memory.device, lambda: _convert(model, tokenizer, settings, plan, scratch, progress, processes)
    )
