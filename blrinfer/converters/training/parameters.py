"""Tiles as trainable parameters, in whitened coordinates, where one learning rate suits all of them."""

import operator
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from blrinfer.converters.methods.blast import normalized
from blrinfer.converters.methods.tlr import TiledWeight
from blrinfer.converters.methods.whitening import Whitener, truncate
from blrinfer.converters.training.loop import Trainable
from blrinfer.formats.blast import Blast
from blrinfer.formats.grid import Tiling

_MOST_TO_KEEP = 2**23  # weights in a layer


class _Member(NamedTuple):
    """A tile of a layer that may rest on another device than the one that trains it."""

    layer: TiledWeight
    number: int

    @property
    def whitener(self) -> Whitener:
        return self.layer.whiteners[self.number]

    @property
    def weight(self) -> Tensor:
        return self.layer.weight[self.whitener.span]


class _DenseBatch(nn.Module):
    """Dense tiles of one shape. A tile at a time, the host could not keep a GPU busy."""

    def __init__(self, members: list[_Member], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.members = members
        self.start = torch.stack([member.weight.to(device) for member in members])
        self.left = torch.stack([member.whitener.left.inverse.to(device).to(dtype) for member in members])
        self.right = torch.stack([member.whitener.right.inverse.to(device).to(dtype) for member in members])
        self._add_parameters()

    def _add_parameters(self) -> None:
        self.change = nn.Parameter(torch.zeros_like(self.start))

    def _change(self) -> Tensor:
        return self.left.mT @ self.change @ self.right

    def forward(self) -> tuple[Tensor, ...]:
        # Under autocast only the change is rounded, not the tile that it is added to.
        change = self._change()
        return (self.start + change).to(change.dtype).unbind()


class _FactoredBatch(_DenseBatch):
    """Low-rank tiles of one shape, padded to one rank with components that cannot move."""

    outer: Tensor
    inner: Tensor
    scale: Tensor

    def _add_parameters(self) -> None:
        roots, factors = [], []
        for member in self.members:
            tile = member.layer.tiles[member.number]
            assert tile is not None
            tile, whitener = tile.to(self.start.device), member.whitener.to(self.start.device)
            roots.append(root := tile.values.sqrt()[:, None])
            factors.append(whitener.unwhiten_factors(root * tile.left, root * tile.right))
        root = pad_sequence(roots, batch_first=True)
        # These are saved with the changes, which mean nothing in another basis of singular vectors.
        self.register_buffer("outer", pad_sequence([pair.outer for pair in factors], batch_first=True))
        self.register_buffer("inner", pad_sequence([pair.inner for pair in factors], batch_first=True))
        # With this scale, a change has the norm that it gives the whitened tile.
        self.register_buffer("scale", torch.where(root > 0, 1 / root, 0))
        self.outer_change = nn.Parameter(torch.zeros_like(self.outer))
        self.inner_change = nn.Parameter(torch.zeros_like(self.inner))

    def _change(self) -> Tensor:
        outer, inner = ((self.scale * self.outer_change) @ self.left, (self.scale * self.inner_change) @ self.right)
        return torch.baddbmm(self.outer.mT @ inner, outer.mT, self.inner + inner)


class _BlastBatch(nn.Module):
    """BLAST layers of one shape and grid, padded to one rank with components that cannot move."""

    def __init__(self, layers: list[TiledWeight]) -> None:
        super().__init__()
        self.layers, self.start = layers, torch.stack([layer.weight for layer in layers])
        self.left = torch.stack([torch.stack([root.inverse for root in layer.row_roots]) for layer in layers])
        self.right = torch.stack([torch.stack([root.inverse for root in layer.column_roots]) for layer in layers])
        whitened = [self._whitened(layer) for layer in layers]
        # [layers, rank, rows, height], [layers, rank, columns, width] and [layers, rank, rows, columns]
        outer = pad_sequence([matrix.outer.permute(2, 0, 1) for matrix in whitened], batch_first=True)
        inner = pad_sequence([matrix.inner.transpose(0, 1) for matrix in whitened], batch_first=True)
        self.mixing = pad_sequence([matrix.mixing for matrix in whitened], batch_first=True)
        self.outer, self.inner = outer.transpose(1, 2) @ self.left, inner.transpose(1, 2) @ self.right
        # With these scales, a change has the norm that it gives the whitened tiles.
        sizes = (self.mixing.norm(dim=dim).mT[..., None] for dim in (3, 2))
        self.scales = [torch.where(size > 0, 1 / size, 0) for size in sizes]
        self.changes = nn.ParameterList(map(torch.zeros_like, (self.outer, self.inner, self.mixing)))

    @staticmethod
    def _whitened(layer: TiledWeight) -> Blast:
        assert layer.blast is not None
        left, right = (torch.stack([root.lower for root in roots]) for roots in (layer.row_roots, layer.column_roots))
        return normalized(Blast(left.mT @ layer.blast.outer, layer.blast.inner @ right, layer.blast.mixing))

    def _moved(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the change of the outer factors, and the new inner factors and mixing."""
        outer, inner, mixing = self.changes
        inner = self.inner + (self.scales[1] * inner) @ self.right
        return (self.scales[0] * outer) @ self.left, inner, self.mixing + mixing

    def forward(self) -> tuple[Tensor, ...]:
        outer, *moved = self._moved()
        old, new = (
            (mixing.transpose(1, 2)[..., None] * inner.transpose(1, 2)[:, None]).flatten(3)
            for inner, mixing in ((self.inner, self.mixing), moved)
        )
        change = (outer.mT @ new + self.outer.mT @ (new - old)).flatten(1, 2)
        return (self.start + change).to(change.dtype).unbind()

    def write_back(self) -> None:
        change, inners, mixings = self._moved()
        for layer, outer, inner, mixing in zip(self.layers, self.outer + change, inners, mixings, strict=True):
            assert layer.blast is not None
            rank = len(layer.blast.mixing)
            layer.blast = Blast(outer[:, :rank].mT, inner[:, :rank], mixing[:rank])
            layer.weight.copy_(layer.blast.to_dense())


class TrainableTiles(Trainable):
    """Layers' tiles plus changes that start at zero and keep every rank. Calling it gives their weights."""

    def __init__(
        self, layers: Mapping[str, TiledWeight], device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        """`dtype` is that of the autocast under which it will be called."""
        super().__init__()
        self.layers = dict(layers)
        # Keeping the products for the backward pass would double the memory of large tiles.
        self._recompute = any(layer.weight.numel() > _MOST_TO_KEEP for layer in layers.values())
        groups: dict[tuple[bool, torch.Size], list[_Member]] = {}
        blasts: dict[Tiling, list[TiledWeight]] = {}
        for layer in layers.values():
            if layer.blast is not None:
                blasts.setdefault(layer.tiling, []).append(layer)
                continue
            for number, tile in enumerate(layer.tiles):
                member = _Member(layer, number)
                groups.setdefault((tile is None, member.weight.shape), []).append(member)
        self._members = [member for members in groups.values() for member in members]
        self.batches: Any = nn.ModuleList(
            (_DenseBatch if dense else _FactoredBatch)(members, device, dtype) for (dense, _), members in groups.items()
        )
        self.blasts: Any = nn.ModuleList(map(_BlastBatch, blasts.values()))

    def forward(self) -> dict[str, Tensor]:
        """Return each layer's weight, [out, in]."""
        call = partial(checkpoint, use_reentrant=False, preserve_rng_state=False) if self._recompute else operator.call
        tiles = (tile for batch in self.batches for tile in call(batch))
        placed = dict(zip(self._members, tiles, strict=True))
        whole = {layer: w for batch in self.blasts for layer, w in zip(batch.layers, batch(), strict=True)}
        weights = {name: whole[layer] for name, layer in self.layers.items() if layer in whole}
        for name, layer in self.layers.items():
            if layer in whole:
                continue
            own, columns = ([placed[_Member(layer, n)] for n in range(len(layer.tiles))], len(layer.tiling.widths))
            weights[name] = _joined([_joined(own[n : n + columns], 1) for n in range(0, len(own), columns)], 0)
        return weights

    @torch.no_grad()
    def write_back(self) -> None:
        for blasts in self.blasts:
            blasts.write_back()
        for batch in self.batches:
            batch.left, batch.right = batch.left.float(), batch.right.float()
            tiles = batch()
            del batch.left, batch.right
            for member, weight in zip(batch.members, tiles, strict=True):
                member.weight.copy_(weight)
                if (old := member.layer.tiles[member.number]) is not None:
                    whitened = member.whitener.to(weight.device).whiten(weight)
                    member.layer.tiles[member.number] = truncate(whitened, len(old.values))[0].to(old.values.device)


def _joined(tiles: list[Tensor], dim: int) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, dim)
