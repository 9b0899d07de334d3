"""One rank's part of a layer: any list of rows of some weights, read from any list of their columns."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from blrinfer.formats.layout import DenseLayout
from blrinfer.formats.weight import JoinedWeight, Weight, join
from blrinfer.models.linear import CompressedLinear

ABSENT = -1  # in place of the index of a pruned neuron, whose weights are zero
_MOST_RUNS = 3  # of q, k and v in one weight. Rows that are more scattered are taken with all that lies between them


def _spans(weight: Weight, dim: int, wanted: Tensor, most: int) -> list[tuple[int, int]]:
    """Return at most `most` slices, in order and apart, that the weight allows and that hold the wanted indices."""
    indices = wanted[wanted != ABSENT].unique().tolist() or [0]
    gaps = [gap for gap in pairwise(indices) if gap[1] - gap[0] > 1]
    bounds = [indices[0], *(index for gap in gaps if len(gaps) < most for index in gap), indices[-1]]
    spans: list[tuple[int, int]] = []
    for first, last in zip(bounds[::2], bounds[1::2], strict=True):
        start, stop = weight.enclosing(dim, first, last + 1)
        spans.append((spans.pop()[0] if spans and spans[-1][1] >= start else start, stop))
    return spans


def _sliced(weight: Weight, dim: int, start: int, stop: int) -> Weight:
    return weight if stop - start == weight.shape[dim] else weight.slice(dim, start, stop)


def _places(values: Tensor, among: Tensor) -> Tensor | None:
    """Return where each value is `among` others, or their count if it is not there. None means that they are equal."""
    if torch.equal(values, among):
        return None
    places = torch.full((max(int(values.max()), int(among.max())) + 2,), len(among))
    places[among] = torch.arange(len(among))
    places[ABSENT] = len(among)
    return places[values]


def _layer(weight: Weight) -> nn.Module:
    """Return a layer with copies of the weight's tensors. A view would keep the other ranks' parts in memory."""
    tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in weight.tensors.values()]
    if not isinstance(weight.layout, DenseLayout):
        return CompressedLinear(Weight.from_tensors(weight.layout, weight.codec, tensors), None)
    dense = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    dense.weight = nn.Parameter(tensors[0])
    return dense


class Shard(nn.Module):
    """Multiplies by the given rows of each weight in turn, with input `n` at their column `columns[n]`.

    Where a weight cannot be cut at the shard's edge, the shard holds a little more. It then fills the inputs that it
    lacks with zeros, or drops the outputs that it does not need.
    """

    gathered_inputs: Tensor | None
    gathered_outputs: Tensor | None

    def __init__(self, parts: Sequence[tuple[Weight, Tensor]], columns: Tensor) -> None:
        super().__init__()
        # Only a layer of one weight is cut along its inputs, so all weights agree on this span.
        ((left, right),), pieces, offset = _spans(parts[0][0], 1, columns, 1), [], 0
        held, wanted = [], []
        for weight, rows in parts:
            for start, stop in _spans(weight, 0, rows, _MOST_RUNS):
                pieces.append(_sliced(_sliced(weight, 0, start, stop), 1, left, right))
                held.append(torch.arange(start, stop) + offset)
            wanted.append(torch.where(rows == ABSENT, ABSENT, rows + offset))
            offset += weight.shape[0]
        joined = join(pieces)
        self.members = nn.ModuleList(map(_layer, joined.members if isinstance(joined, JoinedWeight) else [joined]))
        self.register_buffer("gathered_inputs", _places(torch.arange(left, right), columns), persistent=False)
        self.register_buffer("gathered_outputs", _places(torch.cat(wanted), torch.cat(held)), persistent=False)
        self.requires_grad_(False).to(pieces[0].stored[0][0].device)

    def forward(self, x: Tensor) -> Tensor:
        """x: [..., columns] -> [..., rows of all weights]"""
        if self.gathered_inputs is not None:
            x = pad(x, (0, 1)).index_select(-1, self.gathered_inputs)
        y = self.members[0](x) if len(self.members) == 1 else torch.cat([member(x) for member in self.members], -1)
        return y if self.gathered_outputs is None else pad(y, (0, 1)).index_select(-1, self.gathered_outputs)
