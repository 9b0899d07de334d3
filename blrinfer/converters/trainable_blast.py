"""BLAST factors that gradient descent can move, in the whitened coordinates of their tile rows and columns."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from blrinfer.converters.blast import normalized
from blrinfer.converters.tiles import Tiled
from blrinfer.formats.blast import Blast


class BlastBatch(nn.Module):
    """BLAST layers of one shape and grid, padded to one rank with components that cannot move."""

    def __init__(self, layers: list[Tiled]) -> None:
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
    def _whitened(layer: Tiled) -> Blast:
        assert layer.blast is not None
        left, right = (torch.stack([root.lower for root in roots]) for roots in (layer.row_roots, layer.column_roots))
        return normalized(Blast(left.mT @ layer.blast.outer, layer.blast.inner @ right, layer.blast.mixing))

    def _moved(self) -> tuple[Tensor, Tensor, Tensor]:
        """The change of the outer factors, and the new inner factors and mixing."""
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
