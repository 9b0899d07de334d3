"""The first pass: forward, then backward, a block at a time, to learn what each tile's rank is worth."""

from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor, nn

from blrinfer.converters.allocate import Options
from blrinfer.converters.blocks import Runner
from blrinfer.converters.narrowing import Width, narrower
from blrinfer.converters.neurons import Reordering, can_narrow, sort_neurons
from blrinfer.converters.scratch import Scratch
from blrinfer.converters.settings import Settings
from blrinfer.converters.statistics import Wiring, backward_pass, loss_gradient, trace
from blrinfer.converters.structures import start_fit
from blrinfer.converters.tiles import LayerFit
from blrinfer.errors import BlrinferError
from blrinfer.models.layers import weight_of
from blrinfer.progress import track


@dataclass
class BlockSurvey:
    wiring: Wiring
    reorderings: list[Reordering]
    options: dict[str, list[Options]]  # for each layer's tiles
    widths: dict[str, list[Width]] = field(default_factory=dict)  # of the MLPs that can narrow, by their last layer
    narrowing_loss: float = 0.0
    sizes: dict[str, int] = field(default_factory=dict)  # the values of the layers that a recipe gives a rank
    storages: dict[str, str] = field(default_factory=dict)  # where the budget has chosen among several

    @property
    def narrowable(self) -> set[str]:
        return {name for widths in self.widths.values() for name in widths[0].options}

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
    return settings.truncates and (settings.narrows or any(len(t.heights) * len(t.widths) > 1 for t in tilings))


def _survey_block(runner: Runner, index: int, settings: Settings, scratch: Scratch) -> BlockSurvey:
    block, hidden = runner.block(index), scratch.stream(f"input-{index}", runner.home)
    wiring, gradient = _wiring(runner, index, block, hidden, settings), scratch.stream(f"gradient-{index}", runner.home)
    statistics, gradient = backward_pass(runner, index, block, wiring, hidden, gradient, with_inputs=True)
    for name, moment in statistics.gradients.items():
        if not moment.diagonal().isfinite().all():
            raise BlrinferError(
                f"the dense model's gradients overflow at {runner.prefix}.{index}.{name}, "
                "as they do if a window starts with a token whose embedding is zero; try another --seed"
            )
    if index:
        scratch.put_stream(f"gradient-{index - 1}", gradient)
    sorts = _sorts_neurons(settings, block, wiring, runner.hidden_size)
    reorderings = sort_neurons(runner, index, block, wiring, statistics, hidden) if sorts else []
    start = partial(start_fit, settings, runner.hidden_size)

    def layer(name: str) -> BlockSurvey:
        fit = start(weight_of(block.get_submodule(name)), statistics.gradients[name], statistics.inputs[name])
        part = BlockSurvey(wiring, [], {})
        part.add(name, fit, settings.recipe.rank_of(f"{runner.prefix}.{index}.{name}"))
        return part

    found = BlockSurvey(wiring, reorderings, {})
    for part in runner.processes.map(layer, wiring.names):
        found.options |= part.options
        found.sizes |= part.sizes
    for mlp in reorderings:
        if settings.narrows and can_narrow(runner, index, block, mlp, hidden):
            whole = Width(mlp.neurons, 0.0, {name: found.options[name] for name in (*mlp.producers, mlp.consumer)})
            found.widths[mlp.consumer] = [
                whole,
                *narrower(block, mlp, statistics, settings.method, start, runner.processes),
            ]
    return found


def _forward(runner: Runner, tokens: Tensor, scratch: Scratch, progress: bool) -> None:
    hidden = runner.embed(tokens)
    for index in track(range(len(runner.blocks)), "Survey, forward", progress):
        rounded = (part.to(runner.scratch_dtype) for (part,) in runner.batches(hidden))
        scratch.put_stream(f"input-{index}", runner.stream(rounded, len(hidden)))
        hidden = runner.run_all(index, runner.block(index), hidden)
        if not all(part.isfinite().all() for (part,) in runner.batches(hidden)):
            raise BlrinferError(f"the dense model's block {index} gives values that are not finite")
    scratch.put_stream(f"gradient-{len(runner.blocks) - 1}", loss_gradient(runner, tokens, hidden))
    scratch.finish("forward")


def survey(runner: Runner, tokens: Tensor, settings: Settings, scratch: Scratch, progress: bool) -> list[BlockSurvey]:
    """Leaves the gradient at each block's output in `scratch`, from which the last pass gets G again."""
    if not scratch.done("forward"):
        _forward(runner, tokens, scratch, progress)
    indices = range(len(runner.blocks))
    left = [index for index in reversed(indices) if not scratch.done(f"survey-{index}")]
    with runner.without_ends():
        for index in track(left, "Survey, backward", progress):
            scratch.finish_with(f"survey-{index}", _survey_block(runner, index, settings, scratch))
            scratch.drop_stream(f"input-{index}")
    return [scratch.value(f"survey-{index}", (BlockSurvey, Wiring, Reordering, Options, Width)) for index in indices]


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
