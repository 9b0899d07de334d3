"""The first pass: forward, then backward, a block at a time, to learn what each tile's rank is worth."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from blrinfer.converters.allocate import Options
from blrinfer.converters.blocks import Runner
from blrinfer.converters.narrowing import Width, narrower
from blrinfer.converters.neurons import Reordering, can_narrow, sort_neurons
from blrinfer.converters.settings import Settings
from blrinfer.converters.statistics import Wiring, backward_pass, loss_gradient, trace
from blrinfer.converters.structures import start_fit
from blrinfer.converters.tiles import LayerFit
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
    sizes: dict[str, int] = field(default_factory=dict)  # the values of the layers that a recipe gives a rank

    def add(self, name: str, fit: LayerFit, rank: int | None) -> None:
        self.options[name] = fit.independent_options()
        if rank is not None:
            self.sizes[name] = fit.values_at(rank)

    def narrowed(self, widths: dict[str, Width]) -> "BlockSurvey":
        """The survey once each of those MLPs has chosen its width."""
        reorderings = [
            mlp._replace(order=mlp.order[: widths[mlp.consumer].neurons]) if mlp.consumer in widths else mlp
            for mlp in self.reorderings
        ]
        options = self.options | {name: tiles for width in widths.values() for name, tiles in width.options.items()}
        loss = sum(width.loss for width in widths.values())
        return replace(self, reorderings=reorderings, options=options, widths={}, narrowing_loss=loss)


def _wiring(runner: Runner, index: int, block: nn.Module, hidden: Tensor, settings: Settings) -> Wiring:
    wiring = trace(runner, index, block, hidden)
    return wiring.only(lambda name: settings.recipe.selects(f"{runner.prefix}.{index}.{name}"))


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
        wiring = _wiring(runner, index, block, hidden[:1].float(), settings)
        statistics, _, gradient = backward_pass(runner, index, block, wiring, hidden, gradient, with_inputs=True)
        sorts = _sorts_neurons(settings, block, wiring, runner.hidden_size)
        reorderings = sort_neurons(runner, index, block, wiring, statistics, hidden) if sorts else []
        start = partial(start_fit, settings, runner.hidden_size)
        found.append(own := BlockSurvey(wiring, reorderings, {}))
        for name in wiring.names:
            fit = start(weight_of(block.get_submodule(name)), statistics.gradients[name], statistics.inputs[name])
            own.add(name, fit, settings.recipe.rank_of(f"{runner.prefix}.{index}.{name}"))
        for mlp in reorderings:
            if settings.narrows and can_narrow(runner, index, block, mlp, hidden):
                whole = Width(mlp.neurons, 0.0, {name: own.options[name] for name in (*mlp.producers, mlp.consumer)})
                own.widths[mlp.consumer] = [whole, *narrower(block, mlp, statistics, settings.method, start)]
    return found[::-1]


def survey_weights(runner: Runner, tokens: Tensor, settings: Settings, progress: bool) -> list[BlockSurvey]:
    """The survey without calibration, from the plain spectra of the tiles. `tokens` serve only for tracing."""
    hidden, found = runner.embed(tokens[:1]), []
    for index in track(range(len(runner.blocks)), "Survey", progress):
        block = runner.block(index)
        found.append(own := BlockSurvey(_wiring(runner, index, block, hidden, settings), [], {}))
        for name in own.wiring.names:
            fit = start_fit(settings, runner.hidden_size, weight_of(block.get_submodule(name)), None, None)
            own.add(name, fit, settings.recipe.rank_of(f"{runner.prefix}.{index}.{name}"))
    return found
