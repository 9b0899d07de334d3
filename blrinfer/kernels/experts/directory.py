"""Directories, which tell the trellis kernels where each expert's tensors are and what they hold.

A directory has a row for each expert, and a last one for no expert. A row is an `Entry` followed by the table of the
expert's layers that read one input. Tensors stay where they are: the table has their offsets from one `origin`.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple, cast

import torch
from torch import Tensor

from blrinfer.formats.rotated import RotatedLayout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.formats.weight import Weight
from blrinfer.kernels.bands import (
    FIELDS,
    VECTOR_BYTES,
    Bands,
    Entry,
    Member,
    Schedule,
    Spans,
    intermediate_width,
    place_schedule,
)

Stage = Sequence[Sequence[Weight]]  # each expert's layers that read one input


class Kind(NamedTuple):
    """What a kernel is compiled for. Experts that differ in it need launches of their own."""

    rotation: int
    codec: Trellis  # without bits


class Directory(NamedTuple):
    """The experts of one kind. To the kernels' launchers it is the plan of a layer as large as any of them."""

    table: Tensor
    shape: tuple[int, int]
    rotation: int
    codec: Trellis
    schedule: Schedule  # whose places are fields of an entry


def coded(layers: Sequence[Weight]) -> list[Weight]:
    """Return the layers that are not empty."""
    return [weight for weight in layers if weight.layout.values or not isinstance(weight.layout, TLRLayout)]


def _kind(weight: Weight, rounds: bool) -> Kind:
    codec = cast(Trellis, weight.codec)
    activations = codec.activations if rounds else "float"
    return Kind(cast(RotatedLayout, weight.layout).rotation, Trellis(codec.state_bits, (), activations))


def obstacle(stage: Stage) -> str | None:
    """Return why no directory can describe these layers, or None. Their input scales are not compared."""
    if len({tuple(weight.shape for weight in layers) for layers in stage}) > 1:
        return "they differ in shape"
    for layers in map(coded, stage):
        if other := [weight.codec.name for weight in layers if type(weight.codec) is not Trellis]:
            return f"one is stored as {other[0]}, and not in the trellis code"
        if len({(_kind(weight, True), cast(TLRLayout, weight.layout).widths) for weight in layers}) > 1:
            return "the gate of one reads its input in another way than the layer beside it"
        tensors = (tensor for weight in layers for parts in weight.stored for tensor in parts if tensor.numel())
        if any(tensor.data_ptr() % VECTOR_BYTES or not tensor.is_contiguous() for tensor in tensors):
            return f"a tensor of one is not contiguous and aligned to {VECTOR_BYTES} bytes"
    return None


def _offset(tensor: Tensor, origin: Tensor, unit: int) -> int:
    return (tensor.data_ptr() - origin.data_ptr()) // unit if tensor.numel() else 0


def _member(weight: Weight, origin: Tensor) -> Member:
    layout = cast(TLRLayout, weight.layout)
    if not layout.values:
        return Member(layout, {}, {}, (0,) * 4)
    offsets = [_offset(tensor, origin, tensor.itemsize) for parts in weight.stored[:2] for tensor in parts]
    return Member.of(layout, [cast(Trellis, weight.codec).for_factor(layout, number) for number in range(2)], offsets)


def _widest_bands(every: Sequence[Bands], at: int) -> Bands:
    rows = tuple(map(max, zip_longest(*(sorted(own.rows, reverse=True) for own in every), fillvalue=0)))
    depth = max((depth for own in every for depth in own.depths), default=0)
    return Bands(at, rows, (depth,) * len(rows), math.gcd(*(own.granule for own in every)), 0)


def _widest_spans(every: Sequence[Spans], at: int) -> Spans:
    sizes = max(own.size for own in every), max(own.chunks for own in every)
    return Spans(at, every[0].first, *sizes, math.gcd(*(own.granule for own in every)))


def _directory(stage: Stage, kind: Kind, origin: Tensor) -> Directory:
    """Describe the experts that have layers in `stage`. Programs that are given any other have nothing to do."""
    members = [[_member(weight, origin) for weight in layers] for layers in [*stage, ()]]
    like = next(filter(None, stage))
    shape, middle = (sum(weight.shape[0] for weight in like), like[0].shape[1]), max(map(intermediate_width, members))
    rows, schedules = [], []
    for layers, own in zip([*stage, ()], members, strict=True):
        first, row = next(iter(coded(layers)), None), [0] * len(FIELDS)
        widths = cast(TLRLayout, first.layout).widths if first else shape[1:]
        schedules.append(placed := place_schedule(own, widths, middle, row))
        spans = placed.inputs.at, int(bool(layers)), placed.intermediates.at, placed.intermediates.size
        scales = _offset(first.stored[2][0], origin, VECTOR_BYTES) if first else 0
        row[: len(FIELDS)] = Entry(placed.inner.at, placed.outer.at, *spans, placed.chunks_at, scales)
        rows.append(row)
    inner, outer, inputs, intermediates, _, _, source_widths = zip(*schedules, strict=True)
    bands = _widest_bands(inner, FIELDS.inner), _widest_bands(outer, FIELDS.outer)
    passes = _widest_spans(inputs, FIELDS.inputs), _widest_spans(intermediates, FIELDS.intermediates)
    stride = max(map(len, rows))
    table = torch.tensor([row + [0] * (stride - len(row)) for row in rows], dtype=torch.int64, device=origin.device)
    return Directory(table, shape, *kind, Schedule(*bands, *passes, FIELDS.chunks, middle, max(source_widths)))


def directories(stage: Stage, origin: Tensor) -> dict[bool, list[Directory]]:
    """Return a stage's directories for calls that may round their activations, and for those that may not.

    An empty expert joins any kind, and writes zeros. Its input scales are `origin`, which must have as many zeros.
    """
    found, firsts = dict[bool, list[Directory]](), [next(iter(coded(layers)), None) for layers in stage]
    made: dict[tuple[int, ...], Directory] = {}  # by their experts
    for rounds in (False, True):
        given = [first and _kind(first, rounds) for first in firsts]
        kinds = [kind or next(filter(None, given), Kind(1, Trellis())) for kind in given]
        for kind in dict.fromkeys(kinds):
            if (numbers := tuple(n for n, own in enumerate(kinds) if own == kind)) not in made:
                own_layers = [layers if own == kind else () for layers, own in zip(stage, kinds, strict=True)]
                made[numbers] = _directory(own_layers, kind, origin)
            found.setdefault(rounds, []).append(made[numbers]._replace(codec=kind.codec))
    return found
