"""End-to-end distillation: all the blocks' tiles are trained at once, to lower KL(teacher || student).

The stored factors are differentiable too, but a pivoted basis is badly scaled, and Adam moves slowly in it. So the
student holds whitened tiles, and multiplies them out at each step. Trellis codes would lose more in a second search
than training wins, so only their scales are trained.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from blrinfer.converters.calibration.data import Split
from blrinfer.converters.calibration.statistics import Statistics
from blrinfer.converters.config import Method, RecoveryConfig
from blrinfer.converters.context import Run
from blrinfer.converters.methods.packing import repack
from blrinfer.converters.methods.tlr import TiledWeight
from blrinfer.converters.methods.whitening import damped, tile_whiteners, truncate
from blrinfer.converters.training.loop import Schedule, Trainable, epochs, train
from blrinfer.converters.training.parameters import TrainableTiles
from blrinfer.converters.training.scales import TrainableScales
from blrinfer.eval.scores import logits_of
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.grid import Grid, Tiling
from blrinfer.formats.tlr import TLRLayout
from blrinfer.models.layers import base_of, bias_of, copy_module, find_blocks, set_dense, target_layers, weight_of
from blrinfer.models.linear import CompressedLinear

_VALIDATIONS = 8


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

    def tiled(self, fisher: Tensor, hessian: Tensor) -> TiledWeight:
        layout, weight, blast = self.stored and self.stored.layout, self.weight[self.rows], None
        tiling, ranks = Grid().over(*weight.shape), list[int | None]([None])
        if isinstance(layout, TLRLayout):
            tiling = Tiling(layout.heights, layout.widths, layout.alignment)
            ranks = [None if tile.kind == "dense" else tile.rank for tile in layout.tiles]
        elif isinstance(layout, BlastLayout) and self.stored:
            tiling = Tiling((layout.height,) * layout.rows, (layout.width,) * layout.columns, 1)
            blast, ranks = Blast(*self.stored.factors()), ranks * math.prod(layout.grid)
        fisher = damped(fisher[self.rows[:, None], self.rows], Method.fisher_damping)
        whiteners = tile_whiteners(fisher, damped(hessian, Method.hessian_damping), tiling)
        pairs = zip(whiteners, ranks, strict=True)
        tiles = [None if rank is None else truncate(own.whiten(weight[own.span]), rank)[0] for own, rank in pairs]
        return TiledWeight(tiling, whiteners, tiles, weight, blast)


class _Changes(Trainable):
    def __init__(self, tiles: TrainableTiles, scales: TrainableScales) -> None:
        super().__init__()
        self.tiles, self.scales = tiles, scales

    def forward(self) -> dict[str, Tensor]:
        return self.tiles() | self.scales()

    def write_back(self) -> None:
        self.tiles.write_back()
        self.scales.write_back()


class Student:
    """A float32 copy of a compressed model that computes in `dtype`, with changes to its layers as parameters."""

    def __init__(
        self,
        run: Run,
        model: Any,
        batches: Sequence[Tensor],
        dtype: torch.dtype,
        checkpointing: bool,
        divergence: float,
    ) -> None:
        """`batches` of tokens give the statistics. With `checkpointing`, blocks run again in the backward pass.

        The model's `divergence` from its teacher sets the size of a step.
        """
        self.run, self.dtype = run, dtype
        self.model = copy_module(model).to(run.device, torch.float32).eval().requires_grad_(False)
        for block in find_blocks(self.model)[1] if checkpointing else ():
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self.layers = {name: _StudentLinear(layer) for name, layer in target_layers(self.model).items()}
        for name, layer in self.layers.items():
            base_of(self.model).set_submodule(name, layer)
        coded = {name: own.stored for name, own in self.layers.items() if own.stored and own.stored.codec.searched}
        others = {name: layer for name, layer in self.layers.items() if name not in coded}
        statistics = Statistics(others, [[name] for name in others], dtype)
        with self.model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_()):
            for tokens in batches if others else ():
                with torch.enable_grad():
                    with statistics.collecting(), self._autocast():
                        logits = logits_of(self.model, tokens)[:, :-1].flatten(0, 1)
                    nn.functional.cross_entropy(logits.float(), tokens[:, 1:].flatten(), reduction="sum").backward()
        statistics.reduce(run.processes, sum(run.processes.all_gather(sum(tokens.numel() for tokens in batches))))
        tiled = {
            name: layer.tiled(statistics.fishers.pop(name), statistics.hessians.pop(name))
            for name, layer in others.items()
            if statistics.rows[name]
        }
        # In whitened coordinates the divergence is about half the squared error.
        count = sum(self.layers[name].weight.numel() for name in (*tiled, *coded))
        self.error = math.sqrt(2 * max(divergence, 1e-20) / count)
        self.changes = _Changes(TrainableTiles(tiled, run.device), TrainableScales(coded, 1 / self.error))

    def _autocast(self) -> AbstractContextManager[Any]:
        half = self.dtype != torch.float32
        return torch.autocast(self.run.device.type, self.dtype if half else None, enabled=half)

    def logits(self, tokens: Tensor) -> Tensor:
        with self._autocast():
            for name, weight in self.changes().items():
                self.layers[name].set_tiles(weight)
            return logits_of(self.model, tokens)

    def stored(self, model: Any) -> Any:
        """Return a copy of the compressed model with the trained tiles, in its own layouts, codecs and type."""
        layers = target_layers(result := copy_module(model))
        for name, weight in self.changes.scales.weights.items():
            for part, tensor in weight.tensors.items():
                layers[name].get_parameter(part).data = tensor.to(layers[name].get_parameter(part))
        for name, tiled in self.changes.tiles.layers.items():
            if isinstance(layer := layers[name], CompressedLinear):
                for part, tensor in repack(tiled, layer.compressed_weight).tensors.items():
                    layer.get_parameter(part).data = tensor.to(model.device)
            else:
                set_dense(layer, tiled.weight.to(weight_of(layer)), bias_of(layer))
        return result


def distil(student: Student, teacher: Any, windows: Split, config: RecoveryConfig) -> bool:
    """Train the student, and return whether its held-out divergence fell."""
    assert config.steps and config.batch_size
    run, size = student.run, config.batch_size * student.run.processes.size
    training = windows.calibration.to(run.device)

    def loss(batch: list[int]) -> Tensor:
        """Return a scalar with the divergence's gradient. Autograd would keep four float32 copies of the logits."""
        with torch.no_grad():
            wanted = logits_of(teacher, tokens := training[run.processes.shard(batch)])
        gradient = torch.empty_like(logits := student.logits(tokens))
        for ours, theirs, out in zip(logits.detach(), wanted, gradient, strict=True):
            torch.sub(ours.softmax(-1, dtype=torch.float32), theirs.softmax(-1, dtype=torch.float32), out=out)
        return (logits * gradient).sum(dtype=torch.float32) / (size * tokens.shape[1])

    def validate() -> float:
        total = torch.zeros((), device=run.device)
        for tokens in filter(len, run.processes.shard(windows.held_out).split(config.batch_size)):
            for pair in zip(student.logits(tokens), logits_of(teacher, tokens), strict=True):
                ours, theirs = (side.float().log_softmax(-1) for side in pair)
                total += nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        return run.processes.all_reduce(total).item() / len(windows.held_out)

    order = torch.cat(epochs(len(training), -(-config.steps * size // len(training)), config.seed))
    rate = config.rate * student.error
    batches, warm_up = order[: config.steps * size].view(-1, size).tolist(), max(1, min(20, config.steps // 10))
    plan = Schedule(batches, rate, warm_up, _VALIDATIONS, "Distilling", student.dtype == torch.float16)
    return train(run, student.changes, loss, validate, plan)
