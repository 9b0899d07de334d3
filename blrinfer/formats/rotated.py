"""The rotated structure: `W = T @ R @ diag(input_scales)`, where T is a TLR matrix and R a blockwise Hadamard rotation.

The rotation spreads outliers, so that the values to be coded are near Gaussian. This is the incoherence processing of
QuIP# (Tseng et al., 2024, arXiv:2402.04396), on the inputs alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import Layout
from blrinfer.formats.tlr import TLRLayout

ROTATIONS = (1, 2, 4, 8, 16, 32, 64, 128)

_matrices: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def _hadamard(size: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """Return Sylvester's orthonormal matrix, whose entry (i, j) is negative if i and j share an odd number of bits."""
    bits = (torch.arange(size, device=device)[:, None] >> torch.arange(size.bit_length(), device=device)) & 1
    return (1 - (bits[:, None] * bits).sum(2) % 2 * 2).to(dtype) * size**-0.5


def _matrix_for(x: Tensor, size: int) -> Tensor:
    """Return the matrix, which is kept between calls unless a trace or a CUDA graph would own it."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return _hadamard(size, x.dtype, x.device)
    if (matrix := _matrices.get(key := (size, x.dtype, x.device))) is None:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return _hadamard(size, x.dtype, x.device)
        with torch.inference_mode(False):
            matrix = _hadamard(size, x.dtype, "cpu").to(x.device)  # the copy waits, so any stream may read it
        if type(matrix) is Tensor:
            _matrices[key] = matrix
    return matrix


def rotate(x: Tensor, size: int) -> Tensor:
    """Multiply the last axis by Hadamard blocks of this size. The rotation is symmetric, and its own inverse."""
    if size not in ROTATIONS or x.shape[-1] % size:
        raise BlrinferError(f"rotation {size!r} is not one of {ROTATIONS} that divides the {x.shape[-1]} channels")
    return x if size == 1 else (x.reshape(-1, size) @ _matrix_for(x, size)).view(x.shape)


@dataclass(frozen=True)
class RotatedLayout(TLRLayout):
    """Empty, low-rank and dense tiles that read a scaled and rotated input. The third factor is `input_scales`."""

    kind: ClassVar[str] = "rotated"

    rotation: int = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.rotation) is not int or self.rotation not in ROTATIONS:
            raise BlrinferError(f"rotation {self.rotation!r} is not one of {ROTATIONS}")
        if any(width % self.rotation for width in self.widths):
            raise BlrinferError(f"rotation {self.rotation} does not divide the tile widths {list(self.widths)}")
        if self.pivot_side != "inner" or self.interleaved:
            raise BlrinferError("a rotated layer has the pivot side 'inner', and is not interleaved")
        if tile := next((tile for tile in self.tiles if tile.kind == "pivoted"), None):
            raise BlrinferError(f"tile {tile[:2]} has {tile.inner_pivots} pivots; a rotated one has 0 or {tile.width}")

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def factor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"outer": (self.outer_size,), "inner": (self.inner_size,), "input_scales": (self.shape[1],)}

    @property
    def coded_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.outer_size,), (self.inner_size,)

    def to_dense(self, factors: Sequence[Tensor]) -> Tensor:
        return rotate(super().to_dense(factors[:2]), self.rotation) * factors[2]

    def by_depth(self, factors: Sequence[Tensor], back: bool = False) -> list[Tensor]:
        return [*super().by_depth(factors[:2], back), *factors[2:]]

    def edges(self, dim: int) -> Sequence[int]:
        return range(0, self.shape[dim] + 1, self.rotation if dim else 1)

    def slice(self, factors: Sequence[Tensor], dim: int, start: int, stop: int) -> tuple[Layout, list[Tensor]]:
        if dim and (start % self.rotation or stop % self.rotation):
            raise BlrinferError(f"rotated inputs are sliced at multiples of {self.rotation}, not at {start} and {stop}")
        layout, parts = super().slice(factors[:2], dim, start, stop)
        return self._rotated(layout, self.rotation), [*parts, factors[2][start:stop] if dim else factors[2]]

    def shares_input(self, scales: Tensor, other: Layout, other_scales: Tensor) -> bool:
        """Return whether the tiles of another layout read the same slices of the same rotated input."""
        alike = isinstance(other, RotatedLayout) and (other.rotation, other.widths) == (self.rotation, self.widths)
        return alike and torch.equal(scales, other_scales)

    def join(self, factors: Sequence[Tensor], other: Layout, others: Sequence[Tensor]) -> Any:
        if not self.shares_input(factors[2], other, others[-1]):
            return None
        layout, parts = super().join(factors[:2], other, others[:2])
        return self._rotated(layout, self.rotation), [*parts, factors[2]]

    def stacked(self, other: Layout) -> Layout | None:
        if not isinstance(other, RotatedLayout) or other.rotation != self.rotation:
            return None
        return (layout := self._above(other)) and self._rotated(layout, self.rotation)

    def to_record(self) -> dict[str, Any]:
        return {**super().to_record(), "rotation": self.rotation}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "RotatedLayout":
        if "rotation" not in record:
            raise BlrinferError("the field 'rotation' is missing")
        return cls._rotated(TLRLayout.from_record(record), record["rotation"])

    @classmethod
    def _rotated(cls, tlr: Any, rotation: int) -> "RotatedLayout":
        fields = tlr.heights, tlr.widths, tlr.ranks, tlr.pivots, tlr.pivot_side, tlr.alignment, tlr.interleaved
        return cls(*fields, rotation=rotation)
