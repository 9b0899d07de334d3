"""Small trainable changes to a frozen compressed model, which fold back into the tensors that it already stores.

Scales, norms and biases move freely. Each matrix of floating-point values, whether a tile's factor or a dense layer,
takes a low-rank update, so no tile's rank grows. Codes never change. Each change is counted in units from its Fisher
matrix, where one learning rate suits all of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from blrinfer.converters.training.loop import Trainable
from blrinfer.converters.training.updates import LowRankUpdates, inverse_roots
from blrinfer.distributed import ProcessGroup
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.layout import Layout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.models.embeddings import QuantizedRows
from blrinfer.models.layers import copy_module, is_dense, named_tensors, target_layers
from blrinfer.models.linear import CompressedLinear

Shape = tuple[int, ...]


def _rms(values: Tensor) -> Tensor:
    return values.float().square().mean().sqrt()


class _Change(nn.Module, ABC):
    """A change to one tensor. While it is `measuring`, it notes the tensor's gradients and changes nothing."""

    measuring = True

    def forward(self, value: Tensor) -> Tensor:
        if not self.measuring:
            return value + self._change().view_as(value).to(value.dtype)
        (probed := value.detach().requires_grad_().view_as(value)).register_hook(self._on_gradient)
        return probed

    def _on_gradient(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._note(gradient.flatten().float())

    @abstractmethod
    def _note(self, gradient: Tensor) -> None: ...

    @abstractmethod
    def _change(self) -> Tensor: ...


class _Shift(_Change):
    """A change of each value. Until its `units` are set, they sum the squares of gradients."""

    units: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("units", torch.zeros(count))
        self.steps = nn.Parameter(torch.zeros(count))

    def _note(self, gradient: Tensor) -> None:
        self.units += gradient.square()

    def _change(self) -> Tensor:
        return self.units * self.steps


class _LowRank(_Change):
    """An update of each of the matrices that lie one after another in a tensor."""

    def __init__(self, shapes: Sequence[Shape], first: int, updates: Callable[[], LowRankUpdates]) -> None:
        """The matrices are numbered from `first` among all the `updates`, which are no part of this module."""
        super().__init__()
        self._shapes, self._numbers, self._updates = shapes, range(first, first + len(shapes)), updates

    def matrices(self, values: Tensor) -> list[Tensor]:
        parts = values.flatten().split(list(map(math.prod, self._shapes)))
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _note(self, gradient: Tensor) -> None:
        for number, matrix in zip(self._numbers, self.matrices(gradient), strict=True):
            self._updates().note(number, matrix)

    def _change(self) -> Tensor:
        return torch.cat([self._updates().product(number).flatten() for number in self._numbers])


def _factor_matrices(layout: Layout) -> dict[str, list[Shape]]:
    """Return the shapes of the matrices in each of a layout's factors, in the order in which they are stored."""
    if isinstance(layout, BlastLayout):
        outer, inner = (layout.height, layout.rank), (layout.rank, layout.width)
        return {"outer": [outer] * layout.rows, "inner": [inner] * layout.columns}
    assert isinstance(layout, TLRLayout)
    by_column = sorted(layout.tiles, key=lambda tile: tile.column)
    shapes = {"outer": [tile.outer_shape for tile in layout.tiles], "inner": [tile.inner_shape for tile in by_column]}
    return {name: list(filter(all, own)) for name, own in shapes.items()}


class Corrections(Trainable):
    """The changes to one model, made on the default device. `names` has the tensors that each of them changes."""

    def __init__(self, model: nn.Module, rank: int) -> None:
        super().__init__()
        found: dict[Hashable, tuple[_Change, list[str]]] = {}
        targets, shapes = set(target_layers(model).values()), list[Shape]()
        for path, module in model.named_modules(remove_duplicate=False):
            matrices: dict[str, list[Shape]] = {}
            if isinstance(module, CompressedLinear) and not module.codec.quantized:
                matrices = _factor_matrices(module.layout)
            elif module in targets and is_dense(module):
                matrices = {"weight": [tuple(module.get_parameter("weight").shape)]}
            for name, tensor in () if isinstance(module, QuantizedRows) else module.named_parameters(recurse=False):
                free = tensor.dim() == 1 or isinstance(module, CompressedLinear)
                if tensor.is_floating_point() and tensor.numel() and (free or name in matrices):
                    # Layers that share their input scales go on doing so, which lets them merge.
                    key = tuple(tensor.tolist()) if name == "input_scales" and not tensor.is_meta else id(tensor)
                    if key not in found and name in matrices:
                        found[key] = _LowRank(matrices[name], len(shapes), lambda: self.updates), []
                        shapes += matrices[name]
                    elif key not in found:
                        found[key] = _Shift(tensor.numel()), []
                    found[key][1].append(f"{path}.{name}".removeprefix("."))
        self.changes: Any = nn.ModuleList(change for change, _ in found.values())
        self.names = [names for _, names in found.values()]
        self.updates = LowRankUpdates(shapes, rank)

    def attach(self, model: nn.Module) -> None:
        """Make a copy of the model compute each changed tensor when it uses it, so that none of them is kept."""
        for change, names in zip(self.changes, self.names, strict=True):
            for path, _, name in (own.rpartition(".") for own in names):
                if not parametrize.is_parametrized(module := model.get_submodule(path), name):
                    parametrize.register_parametrization(module, name, change, unsafe=True)

    def set_units(self, model: nn.Module, processes: ProcessGroup, rows: int, divergence: float) -> None:
        """End the measuring, of `rows` in all. A step of 1 in every change then costs about the whole `divergence`.

        No unit exceeds its tensor's own size, so that one with no effect on the outputs cannot grow without bound.
        """
        tensors, limits = named_tensors(model), list[Tensor]()
        count = self.updates.moving + sum(own.numel() for own in self.changes.parameters())
        error = math.sqrt(2 * max(divergence, 1e-20) * rows / count)
        for change, (name, *_) in zip(self.changes, self.names, strict=True):
            value, change.measuring = tensors[name].detach().to(self.updates.units.device), False
            if isinstance(change, _Shift):
                change.units = (error * inverse_roots(processes.all_reduce(change.units))).minimum(_rms(value))
            else:
                limits += map(_rms, change.matrices(value))
        self.updates.set_units(error, limits)

    def write_back(self) -> None:
        """There is nothing to do until `folded_into`."""

    def folded_into(self, model: nn.Module) -> Any:
        """Return a copy of the model with the changes in its tensors."""
        changes = {name: change for change, names in zip(self.changes, self.names, strict=True) for name in names}
        self.updates.refresh(torch.float32)

        def value(name: str, tensor: Tensor) -> Tensor:
            return changes[name](tensor.to(self.updates.units.device)).to(tensor.device) if name in changes else tensor

        return copy_module(model, value)
