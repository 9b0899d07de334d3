"""The model that a recovery trains, under each method."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from blrinfer.converters.calibration.statistics import Statistics
from blrinfer.converters.config import Method
from blrinfer.converters.context import Run
from blrinfer.converters.methods.packing import repack
from blrinfer.converters.methods.tlr import TiledWeight
from blrinfer.converters.methods.whitening import damped, submatrix, tile_whiteners, truncate
from blrinfer.converters.training.corrections import Corrections
from blrinfer.converters.training.objective import Objective
from blrinfer.converters.training.parameters import TrainableTiles
from blrinfer.converters.training.planning import RecoveryPlan
from blrinfer.converters.training.updates import ROUNDS
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.grid import Grid, Tiling
from blrinfer.formats.tlr import TLRLayout
from blrinfer.models.layers import base_of, bias_of, copy_module, find_towers, set_dense, target_layers, weight_of
from blrinfer.models.linear import CompressedLinear
from blrinfer.models.streaming import StreamedModel
from blrinfer.models.tracing import differentiable

_FROZEN_PROBES = 32  # samples, at most
_FROZEN_STEP = 4.0
_STEP_WITH_UPDATES = 2.64  # smaller, since both sides of a low-rank update move


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a block again in the backward pass. Its hidden state has a gradient, so both runs keep the same tensors."""
    if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        args = (differentiable(args[0]), *args[1:])
    elif "hidden_states" in kwargs:
        kwargs["hidden_states"] = differentiable(kwargs["hidden_states"])
    # A student draws no random numbers, and a CUDA graph could not save their state.
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)


class Student(ABC):
    """A copy of a compressed model on the device, whose `changes` are trained. The model itself is left as it is."""

    TRAINS: ClassVar[str]
    changes: Any

    def __init__(
        self, run: Run, source: Any, objective: Objective, precision: torch.dtype, plan: RecoveryPlan, probes: int
    ) -> None:
        """`precision` is that of mixed precision, and `probes` samples give the statistics that scale the steps."""
        self.run, self.source, self.objective, self._precision = run, source, objective, precision
        self._plan, self.model = plan, self._copy().eval().requires_grad_(False)
        self._stored_dtype = next(own.dtype for own in self.model.parameters() if own.is_floating_point())
        self.dtype = self._stored_dtype if precision == torch.float32 else precision  # that it computes in
        for tower in find_towers(self.model).values() if plan.checkpointing else ():
            for block in tower:
                block.forward = partial(_checkpointed, block.forward)
        self._prepare(probes)

    @abstractmethod
    def _copy(self) -> Any: ...

    @abstractmethod
    def _prepare(self, probes: int) -> None:
        """Measure the statistics, and make the changes."""

    @abstractmethod
    def step_size(self, divergence: float) -> float:
        """Return Adam's step at a rate of 1, for the divergence at the start. It is called once, before training."""

    @abstractmethod
    def stored(self) -> Any:
        """Return a copy of the compressed model with the changes, in its own layouts, codecs and type."""

    def _autocast(self) -> AbstractContextManager[Any]:
        half = self._precision != torch.float32
        return torch.autocast(self.run.device.type, self._precision if half else None, enabled=half)

    def outputs(self, batch: Any) -> list[Tensor]:
        with self._autocast():
            return self.objective.outputs(self.model, batch, self._stored_dtype)

    def _spread(self, count: int) -> range:
        """Return the numbers of that many samples. Any but windows are spread out, since one kind may come first."""
        samples = len(self.objective.training)
        return range(0, samples, 1 if self.objective.is_text else max(1, samples // count))[:count]

    @torch.enable_grad()
    def _probe(self, numbers: range, outputs: Callable[[Any], list[Tensor]]) -> int:
        """Run those samples forward and backward, over all processes, and return the rows that they count as."""
        for number in self.run.processes.shard(numbers):
            self.objective.probe(outputs(*self.objective.batches(self.objective.training, [number])), number)
        return len(numbers) * self.objective.sample_size


class FrozenStudent(Student):
    """The compressed layers run as they are stored, so no dense copy of them is ever held."""

    TRAINS = "scales, norms, biases and corrections of rank {rank} to floating-point factors"

    def _copy(self) -> Any:
        streamed = StreamedModel.of(self.source)
        return streamed.on(self.run.device, len(streamed.blocks))

    def _prepare(self, probes: int) -> None:
        with self.run.device:
            self.changes = Corrections(self.source, self._plan.rank)
        self.changes.attach(self.model)
        numbers, self._rows = self._spread(min(probes, _FROZEN_PROBES)), 0
        generator = torch.Generator().manual_seed(self.objective.task.config.seed)
        for number in range(ROUNDS):
            self._rows += self._probe(numbers[number::ROUNDS], super().outputs)
            self.changes.updates.end_round(self.run.processes, None if number else generator)

    def step_size(self, divergence: float) -> float:
        self.changes.set_units(self.source, self.run.processes, self._rows, divergence)
        return _STEP_WITH_UPDATES if self.changes.updates.moving else _FROZEN_STEP

    def outputs(self, batch: Any) -> list[Tensor]:
        self.changes.updates.refresh(self._precision)
        return super().outputs(batch)

    def stored(self) -> Any:
        return self.changes.folded_into(self.source)


class _StudentLinear(nn.Module):
    """A linear layer whose weight is set from outside, before each forward pass."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias, self.stored = (
            bias_of(layer),
            layer.compressed_weight if isinstance(layer, CompressedLinear) else None,
        )
        self.weight = weight_of(layer).detach().clone() if self.stored is None else self.stored.to_dense()
        self.outputs = self.rows = torch.arange(len(self.weight), device=self.weight.device)
        if (layout := getattr(layer, "layout", None)) and getattr(layout, "interleaved", False):
            self.outputs, self.rows = layout.in_output_order(self.rows), layout.by_tile_rows(self.rows)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def set_tiles(self, weight: Tensor) -> None:
        """Take a weight that comes tile row by tile row."""
        self.weight = weight if self.outputs is self.rows else weight[self.outputs]

    def tiled(self, fisher: Tensor, hessian: Tensor, method: Method) -> TiledWeight:
        layout, weight, blast = self.stored and self.stored.layout, self.weight[self.rows], None
        tiling, ranks = Grid().over(*weight.shape), list[int | None]([None])
        if isinstance(layout, TLRLayout):
            tiling = Tiling(layout.heights, layout.widths, layout.alignment)
            ranks = [None if tile.kind == "dense" else tile.rank for tile in layout.tiles]
        elif isinstance(layout, BlastLayout) and self.stored:
            tiling = Tiling((layout.height,) * layout.rows, (layout.width,) * layout.columns, 1)
            blast, ranks = Blast(*self.stored.factors()), ranks * math.prod(layout.grid)
        fisher = damped(submatrix(fisher, self.rows), method.fisher_damping)
        whiteners = tile_whiteners(fisher, damped(hessian, method.hessian_damping), tiling)
        pairs = zip(whiteners, ranks, strict=True)
        tiles = [None if rank is None else truncate(own.whiten(weight[own.span]), rank)[0] for own, rank in pairs]
        return TiledWeight(tiling, whiteners, tiles, weight, blast)


class TileStudent(Student):
    """Every value of every tile is trained, in float32.

    The stored factors are differentiable too, but a pivoted basis is badly scaled, and Adam moves slowly in it. So this
    student holds whitened tiles, and multiplies them out at each step.
    """

    TRAINS = "every value of every tile"

    def _copy(self) -> Any:
        wide = copy_module(self.source, lambda _, own: own.float() if own.is_floating_point() else own)
        return wide.to(self.run.device)

    def _prepare(self, probes: int) -> None:
        owners = Counter(id(own) for _, own in self.model.named_parameters(remove_duplicate=False))
        layers = target_layers(self.model).items()  # of which one with a tied weight stays, or it would be stored twice
        self.layers = {name: _StudentLinear(layer) for name, layer in layers if owners[id(layer.weight)] < 2}
        for name, layer in self.layers.items():
            base_of(self.model).set_submodule(name, layer)
        statistics = Statistics(self.layers, [[name] for name in self.layers], self.dtype)

        def collected(batch: Any) -> list[Tensor]:
            with statistics.collecting():
                return Student.outputs(self, batch)

        rows = self._probe(self._spread(probes), collected)
        statistics.reduce(self.run.processes, rows)
        tiled, config = {}, self.objective.task.config
        width = max((min(layer.weight.shape) for layer in self.layers.values()), default=0)
        statistics.add_priors(lambda seen: config.damped_for(seen, width, True).method)
        for name, layer in self.layers.items():
            if seen := statistics.rows[name]:
                own = config if self.objective.is_text else config.damped_for(seen, min(layer.weight.shape), True)
                tiled[name] = layer.tiled(statistics.fishers.pop(name), statistics.hessians.pop(name), own.method)
        self.changes = TrainableTiles(tiled, self.run.device)

    def step_size(self, divergence: float) -> float:
        # In whitened coordinates the divergence is about half the squared error.
        return math.sqrt(2 * max(divergence, 1e-20) / sum(own.weight.numel() for own in self.changes.layers.values()))

    def outputs(self, batch: Any) -> list[Tensor]:
        with self._autocast():
            for name, weight in self.changes().items():
                self.layers[name].set_tiles(weight)
        return super().outputs(batch)

    def stored(self) -> Any:
        layers = target_layers(result := copy_module(self.source))
        for name, tiled in self.changes.layers.items():
            if isinstance(layer := layers[name], CompressedLinear):
                for part, tensor in repack(tiled, layer.compressed_weight).tensors.items():
                    layer.get_parameter(part).data = tensor.to(layer.weight.device)
            else:
                set_dense(layer, tiled.weight.to(weight_of(layer)), bias_of(layer))
        return result


STUDENTS: dict[str, type[Student]] = {"tiles": TileStudent, "frozen": FrozenStudent}
