"""The first pass: forward, then backward, a block at a time, to learn what each tile's rank is worth."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from blrinfer.converters.allocate import Options
from blrinfer.converters.blocks import Runner
from blrinfer.converters.narrowing import Width, narrower
from blrinfer.converters.neurons import Reordering, can_narrow, sort_neurons
from blrinfer.converters.settings import Settings
from blrinfer.converters.statistics import Wiring, backward_pass, loss_gradient, trace
from blrinfer.converters.tiles import LayerFit
from blrinfer.converters.whitening import damped
from blrinfer.errors import BlrinferError
from blrinfer.models.walk import weight_of
from blrinfer.progress import track


class Scratch:
    """One tensor a block, on disk: its input after the forward pass, then the gradient at its output."""

    def __init__(self, folder: Path, runner: Runner) -> None:
        self._folder, self._runner = folder, runner

    def __setitem__(self, index: int, tensor: Tensor) -> None:
        try:
            save_file({"tensor": tensor.to(self._runner.scratch_dtype)}, self._folder / str(index))
        except (OSError, SafetensorError) as error:
            raise BlrinferError(f"cannot write to {self._folder} ({error}); set TMPDIR to a disk with room") from None

    def __getitem__(self, index: int) -> Tensor:
        # A copy, because the file is mapped and will be written again.
        return load_file(self._folder / str(index))["tensor"].to(self._runner.device, copy=True)


@dataclass
class BlockSurvey:
    wiring: Wiring
    reorderings: list[Reordering]
    options: dict[str, list[Options]]  # for each layer's tiles
    widths: dict[str, list[Width]] = field(default_factory=dict)  # of the MLPs that can narrow, by their last layer
    narrowing_loss: float = 0.0

    def narrowed(self, widths: dict[str, Width]) -> "BlockSurvey":
        """The survey once each of those MLPs has chosen its width."""
        reorderings = [
            mlp._replace(order=mlp.order[: widths[mlp.consumer].neurons]) if mlp.consumer in widths else mlp
            for mlp in self.reorderings
        ]
        options = self.options | {name: tiles for width in widths.values() for name, tiles in width.options.items()}
        loss = sum(width.loss for width in widths.values())
        return replace(self, reorderings=reorderings, options=options, widths={}, narrowing_loss=loss)


def start_fit(
    settings: Settings, hidden_size: int, target: Tensor, gradients: Tensor | None, inputs: Tensor | None
) -> LayerFit:
    """A layer's fit, from its raw moments. A side without one weighs all its channels alike."""
    method, (height, width) = settings.method, target.shape
    if gradients is None or not method.two_sided:
        gradients = torch.eye(height, device=target.device)
    inputs = torch.eye(width, device=target.device) if inputs is None else inputs
    tiling = settings.tiling(height, width, hidden_size)
    moments = damped(gradients, method.gradient_damping), damped(inputs, method.input_damping)
    return LayerFit(
        target, *moments, tiling, settings.pivots(tiling), method.most_kept if settings.chooses_grid else 1.0
    )


def _sorts_neurons(settings: Settings, block: nn.Module, wiring: Wiring, hidden_size: int) -> bool:
    shapes = (weight_of(block.get_submodule(name)).shape for name in wiring.names)
    tilings = (settings.tiling(height, width, hidden_size) for height, width in shapes)
    return settings.narrows or any(len(t.heights) * len(t.widths) > 1 for t in tilings)


def survey(runner: Runner, tokens: Tensor, settings: Settings, scratch: Scratch, progress: bool) -> list[BlockSurvey]:
    """Leaves the gradient at each block's output in `scratch`, from which the last pass gets G again."""
    indices = range(len(runner.blocks))
    hidden = runner.embed(tokens)
    for index in track(indices, "Survey, forward", progress):
        scratch[index] = hidden
        hidden = runner.run_all(index, runner.block(index), hidden)
        if not hidden.isfinite().all():
            raise BlrinferError(f"the dense model's block {index} gives values that are not finite")

    gradient, found = loss_gradient(runner, tokens, hidden), []
    for index in track(indices[::-1], "Survey, backward", progress):
        block, hidden = runner.block(index), scratch[index]
        scratch[index] = gradient
        wiring = trace(runner, index, block, hidden[:1].float())
        statistics, _, gradient = backward_pass(runner, index, block, wiring, hidden, gradient, with_inputs=True)
        sorts = _sorts_neurons(settings, block, wiring, runner.hidden_size)
        reorderings = sort_neurons(runner, index, block, wiring, statistics, hidden) if sorts else []
        options, widths, start = {}, {}, partial(start_fit, settings, runner.hidden_size)
        for name in wiring.names:
            fit = start(weight_of(block.get_submodule(name)), statistics.gradients[name], statistics.inputs[name])
            options[name] = fit.independent_options()
        for mlp in reorderings:
            if settings.narrows and can_narrow(runner, index, block, mlp, hidden):
                whole = Width(mlp.neurons, 0.0, {name: options[name] for name in (*mlp.producers, mlp.consumer)})
                widths[mlp.consumer] = [whole, *narrower(block, mlp, statistics, settings.method, start)]
        found.append(BlockSurvey(wiring, reorderings, options, widths))
    return found[::-1]


def survey_weights(runner: Runner, tokens: Tensor, settings: Settings, progress: bool) -> list[BlockSurvey]:
    """The survey without calibration, from the plain spectra of the tiles. `tokens` serve only for tracing."""
    hidden, found = runner.embed(tokens[:1]), []
    for index in track(range(len(runner.blocks)), "Survey", progress):
        block = runner.block(index)
        wiring = trace(runner, index, block, hidden)
        weights = {name: weight_of(block.get_submodule(name)) for name in wiring.names}
        options = {
            name: start_fit(settings, runner.hidden_size, weight, None, None).independent_options()
            for name, weight in weights.items()
        }
        found.append(BlockSurvey(wiring, [], options))
    return found
