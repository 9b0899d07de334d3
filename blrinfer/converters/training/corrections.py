"""Small trainable changes to a frozen compressed model, which fold back into the tensors that it already stores.

Scales, norms and biases move freely. Each matrix of floating-point values, whether a tile's factor or a dense layer,
takes a low-rank update as in LoRA (Hu et al., 2021, arXiv:2106.09685), so no tile's rank grows. Codes never change.
Each change is counted in units from the diagonal of its Fisher matrix, where one learning rate suits all of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from blrinfer.converters.training.loop import Trainable
from blrinfer.distributed import ProcessGroup
from blrinfer.formats.blast import BlastLayout
from blrinfer.formats.layout import Layout
from blrinfer.formats.tlr import TLRLayout
from blrinfer.models.embeddings import QuantizedRows
from blrinfer.models.layers import copy_module, is_dense, named_tensors, target_layers
from blrinfer.models.linear import CompressedLinear

_RANK = 32
_DAMPING = 0.1  # of the median
_RIGHT_UNIT = 1.0

Shape = tuple[int, ...]


def _units(fisher: Tensor) -> Tensor:
    """Return the inverse roots of a Fisher diagonal. What had no gradient, such as a rank's padding, cannot move."""
    used = (fisher > 0) & fisher.isfinite()
    median = fisher[used].sort().values[int(used.sum()) // 2] if used.any() else 0
    return torch.where(used, (fisher + _DAMPING * median).rsqrt(), 0)


def _rms(values: Tensor) -> Tensor:
    return values.float().square().mean().sqrt()


class _Change(nn.Module, ABC):
    """A change to one tensor. While it is `measuring`, its buffer `units` sums the squares of gradients."""

    units: Tensor

    def __init__(self, units: int) -> None:
        super().__init__()
        self.register_buffer("units", torch.zeros(units))
        self.measuring = True

    def forward(self, value: Tensor) -> Tensor:
        if not self.measuring:
            return value + self._change().view_as(value).to(value.dtype)
        (probed := value.detach().requires_grad_().view_as(value)).register_hook(self._note)
        return probed

    def _note(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None:
            self.units += self._summed(gradient.flatten().float().square())
        return None

    @abstractmethod
    def _summed(self, squares: Tensor) -> Tensor:
        """Return what the squares of the tensor's gradient add to `units`."""

    @abstractmethod
    def _change(self) -> Tensor: ...

    @abstractmethod
    def set_units(self, value: Tensor, error: float, generator: torch.Generator) -> None:
        """Turn the Fisher diagonal into units in which a step of 1 costs `error`.

        No unit exceeds the tensor's own size, so that one with no effect on the outputs cannot grow without bound.
        """


class _Shift(_Change):
    """A change of each value."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.left = nn.Parameter(torch.zeros(count))

    def _summed(self, squares: Tensor) -> Tensor:
        return squares

    def _change(self) -> Tensor:
        return self.units * self.left

    def set_units(self, value: Tensor, error: float, generator: torch.Generator) -> None:
        self.units = (error * _units(self.units)).minimum(_rms(value))


class _LowRank(_Change):
    """An update `left @ right` of each of the matrices that lie one after another in a tensor.

    Its units are a row's times a column's, as in Adafactor (Shazeer and Stern, 2018, arXiv:1804.04235).
    """

    start: Tensor

    def __init__(self, shapes: Sequence[Shape]) -> None:
        super().__init__(sum(map(sum, shapes)))
        self._shapes = [(height, width, min(_RANK, height, width)) for height, width in shapes]
        self.left = nn.Parameter(torch.zeros(sum(height * rank for height, _, rank in self._shapes)))
        self.right = nn.Parameter(torch.zeros(sum(width * rank for _, width, rank in self._shapes)))
        self.register_buffer("start", torch.zeros_like(self.right))

    def _matrices(self, values: Tensor) -> list[Tensor]:
        parts = values.flatten().split([height * width for height, width, _ in self._shapes])
        return [part.view(shape[:2]) for part, shape in zip(parts, self._shapes, strict=True)]

    def _sides(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield views of each matrix's units for its rows and for its columns."""
        parts = self.units.split([size for shape in self._shapes for size in shape[:2]])
        return zip(parts[::2], parts[1::2], strict=True)

    def _summed(self, squares: Tensor) -> Tensor:
        return torch.cat([matrix.mean(dim) for matrix in self._matrices(squares) for dim in (1, 0)])

    def _change(self) -> Tensor:
        lefts = self.left.split([height * rank for height, _, rank in self._shapes])
        rights = (self.start + _RIGHT_UNIT * self.right).split([width * rank for _, width, rank in self._shapes])
        updates = (
            (rows[:, None] * left.view(len(rows), -1)) @ (right.view(-1, len(columns)) * columns)
            for left, right, (rows, columns) in zip(lefts, rights, self._sides(), strict=True)
        )
        return torch.cat([update.flatten() for update in updates])

    def set_units(self, value: Tensor, error: float, generator: torch.Generator) -> None:
        self.start.copy_(torch.randn(len(self.start), generator=generator))
        for matrix, (rows, columns) in zip(self._matrices(value), self._sides(), strict=True):
            columns.copy_(_units(columns / columns.mean()))
            rows.copy_((error * _units(rows) / math.sqrt(len(columns))).minimum(_rms(matrix)))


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

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        found: dict[Hashable, tuple[_Change, list[str]]] = {}
        targets = set(target_layers(model).values())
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
                    if key not in found:
                        found[key] = _LowRank(matrices[name]) if name in matrices else _Shift(tensor.numel()), []
                    found[key][1].append(f"{path}.{name}".removeprefix("."))
        self.changes: Any = nn.ModuleList(change for change, _ in found.values())
        self.names = [names for _, names in found.values()]

    def attach(self, model: nn.Module) -> None:
        """Make a copy of the model compute each changed tensor when it uses it, so that none of them is kept."""
        for change, names in zip(self.changes, self.names, strict=True):
            for path, _, name in (own.rpartition(".") for own in names):
                if not parametrize.is_parametrized(module := model.get_submodule(path), name):
                    parametrize.register_parametrization(module, name, change, unsafe=True)

    def set_units(self, model: nn.Module, processes: ProcessGroup, rows: int, divergence: float, seed: int) -> None:
        """End the measuring, of `rows` in all. A step of 1 in every change then costs about the whole `divergence`."""
        tensors, generator = named_tensors(model), torch.Generator().manual_seed(seed)
        error = math.sqrt(2 * max(divergence, 1e-20) / sum(change.left.numel() for change in self.changes))
        for change, (name, *_) in zip(self.changes, self.names, strict=True):
            processes.all_reduce(change.units).div_(rows)
            change.set_units(tensors[name].detach().to(change.units.device), error, generator)
            change.measuring = False

    def write_back(self) -> None:
        """There is nothing to do until `folded_into`."""

    def folded_into(self, model: nn.Module) -> Any:
        """Return a copy of the model with the changes in its tensors."""
        changes = {name: change for change, names in zip(self.changes, self.names, strict=True) for name in names}

        def value(name: str, tensor: Tensor) -> Tensor:
            return changes[name](tensor.to(changes[name].units.device)).to(tensor.device) if name in changes else tensor

        return copy_module(model, value)
