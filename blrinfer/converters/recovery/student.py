"""A compressed model in the form in which it trains: whitened tiles that are multiplied out at each step.

The stored factors are differentiable too, but a pivoted basis is badly scaled, and Adam moves slowly in it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from blrinfer.converters.blast import packed_blast
from blrinfer.converters.blocks import watching
from blrinfer.converters.settings import Method
from blrinfer.converters.statistics import accumulate, moment
from blrinfer.converters.storing import repacked
from blrinfer.converters.tiles import Tiled
from blrinfer.converters.trainable import TrainableTiles
from blrinfer.converters.whitening import damped, frames, truncate
from blrinfer.formats.blast import Blast, BlastLayout
from blrinfer.formats.grid import Grid, Tiling
from blrinfer.formats.tlr import TLRLayout
from blrinfer.models.layers import bias_of, copy_module, find_blocks, is_dense, set_dense, weight_of
from blrinfer.models.linear import CompressedLinear


class _Shell(nn.Module):
    """A linear layer whose weight is set from outside, before each forward pass."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.bias, self.blast = bias_of(layer), None
        if isinstance(getattr(layer, "layout", None), TLRLayout):
            layout = layer.layout
            self.weight = layout.by_tile_rows(layer.compressed_weight.to_dense().T).T
            self.bias = None if self.bias is None else nn.Parameter(layout.by_tile_rows(self.bias), False)
            self.tiling = Tiling(layout.heights, layout.widths, layout.alignment)
            self.ranks = [None if tile.kind == "dense" else tile.rank for tile in layout.tiles]
        elif isinstance(getattr(layer, "layout", None), BlastLayout):
            (rows, height, _), (columns, _, width) = layer.outer.shape, layer.inner.shape
            self.blast, self.weight = Blast(*layer.compressed_weight.factors()), layer.compressed_weight.to_dense()
            self.tiling, self.ranks = Tiling((height,) * rows, (width,) * columns, 1), [None] * (rows * columns)
        else:
            self.weight = weight_of(layer).detach().clone()
            self.tiling, self.ranks = Grid().over(*self.weight.shape), [None]

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def tiled(self, gradients: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tiled:
        found = frames(
            [damped(block, Method.gradient_damping) for block in gradients],
            [damped(block, Method.input_damping) for block in inputs],
        )
        tiles = [
            None if rank is None else truncate(frame.whiten(self.weight[frame.rows, frame.columns]), rank)[0]
            for frame, rank in zip(found, self.ranks, strict=True)
        ]
        return Tiled(self.tiling, found, tiles, self.weight, self.blast)


class _Interleaved(nn.Module):
    """A shell works tile row by tile row, and this puts its outputs in their order."""

    def __init__(self, shell: _Shell, layout: TLRLayout) -> None:
        super().__init__()
        self.shell, self.layout = shell, layout

    def forward(self, x: Tensor) -> Tensor:
        return self.layout.in_output_order(self.shell(x))


def _whiten(
    model: Any, shells: dict[str, _Shell], batches: Sequence[Tensor], accelerator: Accelerator
) -> dict[str, Tiled]:
    """The layers' tiles, in the frames of G and H over the batches of all processes."""
    sums: dict[str, Tensor] = {}
    dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32

    def add(name: str, side: str, tensor: Tensor) -> None:
        for number, part in enumerate(tensor.detach().split(getattr(shells[name].tiling, side), -1)):
            with torch.autocast(part.device.type, enabled=False):  # a moment rounded to 16 bits is not definite
                accumulate(sums, f"{name} {side} {number}", moment(part, part, dtype))

    def note(name: str, x: Tensor, y: Tensor) -> None:
        add(name, "widths", x)
        y.register_hook(partial(add, name, "heights"))

    def blocks(name: str, side: str) -> list[Tensor]:
        count, tokens = len(getattr(shells[name].tiling, side)), sum(batch.numel() for batch in batches)
        return [accelerator.reduce(sums.pop(f"{name} {side} {n}") / tokens, "mean") for n in range(count)]

    handle = model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
    for tokens in batches:
        with torch.enable_grad():
            with watching(shells, note), accelerator.autocast():
                logits = model(input_ids=tokens, use_cache=False).logits[:, :-1].flatten(0, 1)
            nn.functional.cross_entropy(logits.float(), tokens[:, 1:].flatten(), reduction="sum").backward()
    handle.remove()
    used = [name for name in shells if f"{name} heights 0" in sums]
    return {name: shells[name].tiled(blocks(name, "heights"), blocks(name, "widths")) for name in used}


class Student(nn.Module):
    """Its parameters are the changes to the tiles, and nothing else."""

    def __init__(
        self, compressed: Any, batches: Sequence[Tensor], accelerator: Accelerator, checkpointing: bool
    ) -> None:
        """`batches` of tokens give the statistics. With `checkpointing`, blocks run again in the backward pass."""
        super().__init__()
        model = copy_module(compressed, accelerator.device, torch.float32).eval().requires_grad_(False)
        blocks = find_blocks(model)[1]
        layers = {n: m for n, m in blocks.named_modules() if is_dense(m) or isinstance(m, CompressedLinear)}
        self._shells = {name: _Shell(layer) for name, layer in layers.items()}
        for name, shell in self._shells.items():
            interleaved = (
                isinstance(getattr(layer := layers[name], "layout", None), TLRLayout) and layer.layout.interleaved
            )
            blocks.set_submodule(name, _Interleaved(shell, layer.layout) if interleaved else shell)
        if checkpointing:
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        self.tiles = TrainableTiles(_whiten(model, self._shells, batches, accelerator), accelerator.device)
        # A closure, so that the frozen model is neither saved with the training state nor put in training mode.
        self._logits: Callable[[Tensor], Tensor] = lambda tokens: model(input_ids=tokens, use_cache=False).logits

    def forward(self, tokens: Tensor, score: Callable[[Tensor], Tensor]) -> Tensor:
        """The score of the logits. Were they returned, accelerate would copy them to float32."""
        for name, weight in self.tiles().items():
            self._shells[name].weight = weight
        return score(self._logits(tokens))

    def stored(self, compressed: Any) -> Any:
        """A copy of the compressed model, with the trained tiles in its own layouts and type."""
        self.tiles.write_back()
        result = copy_module(compressed, compressed.device)
        blocks = find_blocks(result)[1]
        for name, tiled in self.tiles.layers.items():
            layer: Any = blocks.get_submodule(name)
            if isinstance(getattr(layer, "layout", None), TLRLayout):
                matrix = repacked(tiled, layer.layout, layer.codec.name, layer.dtype)
                for part, parameter in layer.named_parameters():
                    parameter.data = getattr(matrix, part, parameter).to(result.device)
            elif isinstance(getattr(layer, "layout", None), BlastLayout):
                factors = packed_blast(tiled, layer.outer.dtype)
                layer.outer, layer.inner, layer.mixing = (nn.Parameter(part.to(result.device)) for part in factors)
            else:
                set_dense(layer, tiled.weight.to(weight_of(layer)), bias_of(layer))
        return result
