"""The one pipeline for every model: calibrate, survey, allocate, compress block by block, and measure what was lost."""

import math
import warnings

import torch

from blrinfer.converters.activations import round_activations
from blrinfer.converters.allocation.budget import Budget, at_least, trellis_or_empty
from blrinfer.converters.blocks.compressor import BlockCompressor
from blrinfer.converters.calibration.data import Split
from blrinfer.converters.calibration.drift import Streams
from blrinfer.converters.calibration.survey import BlockSurvey, survey
from blrinfer.converters.config import Config
from blrinfer.converters.context import Conversion, Run, repeatably
from blrinfer.converters.estimate import step_seconds
from blrinfer.converters.methods.embeddings import quantize_embeddings
from blrinfer.converters.resources import Plan, bytes_for_layers, changes_layers
from blrinfer.converters.result import Result
from blrinfer.converters.tasks.base import NOTHING_LEFT, Task
from blrinfer.converters.validation import check_finite
from blrinfer.errors import BlrinferError, option
from blrinfer.models.adapter.blockwise import tower_layers
from blrinfer.models.checkpoint.schema import BlrinferConfig
from blrinfer.models.devices import start_backward_thread
from blrinfer.models.layers import target_layers, weight_of
from blrinfer.models.memory import enforcing, release_pinned_memory
from blrinfer.models.streaming import StreamedModel
from blrinfer.sizes import duration

Limits = tuple[float, float]  # values and bytes
_GROUPED_BITS = 5  # a value, up to which experts take the trellis code alone. One in another codec would part them all
_STARVED_SHARE = 0.75  # of the mean size. Other text will reach an expert that calibration missed, so it keeps this


def _limits(source: StreamedModel, config: Config, most_bytes: float) -> dict[int, Limits]:
    """Return the values and bytes for each tower's selected layers. All towers get one keep and one number of bits."""
    weights = {name: weight_of(layer) for name, layer in target_layers(source.meta_model).items()}
    excluded = [weight for name, weight in weights.items() if not config.recipe.selects(name)]
    values = config.keep * sum(map(torch.numel, weights.values())) - sum(map(torch.numel, excluded))
    values = math.inf if config.keep == 1 and config.counts_bytes else values
    nbytes = most_bytes - sum(weight.nbytes for weight in excluded)
    towers = [filter(config.recipe.selects, tower_layers(source, tower)) for tower in range(len(source.towers) or 1)]
    if not (total := sum(counts := [sum(weights[name].numel() for name in names) for names in towers])):
        raise BlrinferError(NOTHING_LEFT)
    return {tower: (values * (own / total), nbytes * (own / total)) for tower, own in enumerate(counts) if own}


def _allocate(run: Conversion, tower: int, surveys: dict[int, BlockSurvey], limits: Limits) -> Budget:
    """Return the budget for the surveyed layers, which get what the tower's layers that stay dense leave."""
    config, layers = run.config, tower_layers(run.adapter.source, tower)
    surveyed = {run.adapter.record_name(index, name) for index, own in surveys.items() for name in own.wiring.names}
    others = [weight_of(layers[name]) for name in layers.keys() - surveyed if config.recipe.selects(name)]
    units = {(index, name): unit for index, own in surveys.items() for name, unit in own.units.items()}
    sizes = {(index, name): size for index, own in surveys.items() for name, size in own.sizes.items()}
    limits = limits[0] - sum(map(torch.numel, others)), limits[1] - sum(weight.nbytes for weight in others)
    nbytes = limits[1] < math.inf
    dense = max(1, sum(weight_of(layers[name]).numel() for name in surveyed))
    floor, low_rate = _STARVED_SHARE * limits[nbytes] / dense, 8 * limits[1] <= _GROUPED_BITS * min(dense, limits[0])
    for own in surveys.values():
        found = own.units[""][0].layers
        for name in (name for group in own.wiring.experts for name in group if low_rate):
            found[name] = trellis_or_empty(found[name])
        found |= {name: [at_least(encoding, floor, nbytes) for encoding in found[name]] for name in own.starved}
    return Budget(units, limits, config.global_allocation, sizes, config.size_flag)


def _compress_blocks(run: Conversion, surveys: dict[int, BlockSurvey], budget: Budget, result: Result) -> None:
    """Compress the blocks in turn. A run that resumes computes its streams again, from those that are finished."""
    adapter = run.adapter
    dense = hidden = adapter.embed()
    with adapter.without_embeddings():
        for index, own in run.track(list(surveys.items()), "Fit"):
            streams = Streams(dense, dense := adapter.run_all(index, adapter.block(index), dense), hidden, [])
            if not run.scratch.done(f"fit-{index}"):
                streams = streams._replace(gradient=run.scratch.load_stream(f"gradient-{index}", adapter.home))
                compressor = BlockCompressor(run, budget, index, own, streams)
                result.save_block(run, index, compressor.compress(), compressor.mlps, budget.spare)
                del compressor
            del streams
            run.scratch.drop_stream(f"gradient-{index}")
            budget.finish_block(index, result.load_block(index))
            if index + 1 in adapter.indices:  # the next block sees what the stored weights give, quantization included
                hidden = adapter.run_all(index, adapter.block(index, result.model), hidden)


def _convert(run: Run, task: Task, source: StreamedModel, plan: Plan) -> tuple[StreamedModel, BlrinferConfig]:
    config, result = task.config, Result(source, run.scratch)
    limits = _limits(source, config, most_bytes := bytes_for_layers(source.meta_model, plan.extra_bytes, config))
    if resumes := run.scratch.done("checked"):
        run.say(f"Going on from what is finished in {run.scratch.folder}")
    else:
        length = f", which takes roughly {duration(sum(run.forecast.values()))}" if run.forecast else ""
        run.say(f"Compressing on {run.device}{length}")
        check_finite((name, source.value(name, tensor, None)) for name, tensor in source.meta_model.named_parameters())
    split: Split = task.samples(run, source, plan)
    if config.calibrates and len(split.calibration) < run.processes.size:
        raise BlrinferError(
            f"{run.processes.size} processes need a sample each, and there are {len(split.calibration)}"
        )
    if not resumes:
        run.scratch.save("checked")
    result.embeddings = quantize_embeddings(result.model.meta_model, source, config, split.calibration, run.device)
    wirings = {}  # of each tower's blocks
    if changes_layers(source.meta_model, config, most_bytes):
        # Without calibration, one sample still serves to trace the blocks.
        samples = (
            split.calibration
            if config.calibrates
            else (split.held_out if len(split.held_out) else split.calibration)[:1]
        )
        task.probe(run, source, samples)
        for tower, own in limits.items():
            conversion = Conversion(
                **vars(run),
                config=config,
                adapter=task.adapter(run, source, samples, plan, tower),
                offload=plan.offload,
                keep_fits_on_device=plan.keep_fits_on_device,
            )
            found = survey(conversion, lambda outputs, number: task.loss_gradient(outputs, split.calibration, number))
            surveys = dict(zip(conversion.adapter.indices, found, strict=True))
            _compress_blocks(conversion, surveys, _allocate(conversion, tower, surveys, own), result)
            wirings[tower] = {index: block.wiring for index, block in surveys.items()}
            del conversion
            release_pinned_memory(run.device)
    elif config.counts_bytes:
        run.say(f"The linear layers already fit {option(config.size_flag)}, so they are stored as they are")
    round_activations(run, task, result.model, split, plan, wirings)
    return result.model, result.records(config, task.figures(run, result.model, source, split))


@torch.no_grad()
def convert(run: Run, task: Task, source: StreamedModel, plan: Plan) -> tuple[StreamedModel, BlrinferConfig]:
    """Return the compressed model, which reads from the scratch folder, and its records. Finished steps are skipped."""
    if not task.config.calibrates:
        warnings.warn(f"without calibration the tiles are plain SVDs, {task.UNCALIBRATED}", stacklevel=2)
    with enforcing(run.memory):
        start_backward_thread(run.device)
        if run.progress and plan.length and task.config.images is None:
            run.forecast = step_seconds(source.meta_model, task.config, plan, run.device, run.processes.size)
        return repeatably(run.device, lambda: _convert(run, task, source, plan))
