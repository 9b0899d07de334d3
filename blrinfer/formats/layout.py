"""What every structure has in common. A *layout* is a structure with its sizes: all about a matrix but its values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError

MAX_FEATURES = 2**24
MAX_TILES = 2**16


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def cut(length: int, parts: int, alignment: int) -> tuple[int, ...]:
    """Cut `length` into at most `parts` near-equal pieces, each starting at a multiple of `alignment`."""
    units = -(-length // alignment)
    parts = min(parts, units)
    bounds = [min(length, -(-units * part // parts) * alignment) for part in range(parts + 1)]
    return tuple(end - start for start, end in pairwise(bounds))


def overlaps(sizes: Sequence[int], start: int, stop: int) -> dict[int, range]:
    """For consecutive pieces of these sizes, map each that meets `start:stop` to its own part of that span."""
    bounds = enumerate(pairwise(accumulate(sizes, initial=0)))
    return {n: own for n, (low, high) in bounds if (own := range(max(start, low) - low, min(stop, high) - low))}


class Layout(ABC):
    """A frozen dataclass that says how some factors make up a matrix [out, in]. An instance is always valid.

    `slice`, `join` and `by_depth` only move values about, so they serve a codec's levels and scales too.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]  # the structure's name in a checkpoint

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def factor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each factor's name and shape, in the order in which the methods take them."""

    @property
    def coded_shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the leading factors, which a codec stores. Any others stay in the model's type."""
        return tuple(self.factor_shapes.values())

    @property
    def values(self) -> int:
        """The number of values that a codec stores, padding included."""
        return sum(map(math.prod, self.coded_shapes))

    @abstractmethod
    def to_dense(self, factors: Sequence[Tensor]) -> Tensor:
        """Multiply the factors out, in float32 or wider."""

    @abstractmethod
    def slice(self, factors: Sequence[Tensor], dim: int, start: int, stop: int) -> tuple["Layout", list[Tensor]]:
        """Return the layout and factors of outputs (`dim` 0) or inputs (`dim` 1) `start:stop`."""

    def edges(self, dim: int) -> Sequence[int]:
        """Return the places, in order, at which outputs (`dim` 0) or inputs (`dim` 1) can be sliced."""
        return range(self.shape[dim] + 1)

    def join(self, factors: Sequence[Tensor], other: "Layout", others: Sequence[Tensor]) -> Any:
        """Return the layout and factors of this matrix above another, or None if no one layout holds both."""
        return None

    def stacked(self, other: "Layout") -> "Layout | None":
        """Return the layout of this matrix above another, if its coded factors are simply theirs end to end."""
        return None

    def by_depth(self, factors: Sequence[Tensor], back: bool = False) -> list[Tensor]:
        """Order the factors so that each product reads along its depth, as tensor cores need of codes, or `back`."""
        return list(factors)

    def check_stored(self) -> None:  # noqa: B027
        """Refuse a layout that only slicing can give, and so no file should hold."""

    def summary(self) -> dict[str, Any]:
        """Return the fields that `inspect` shows beside the record."""
        return {}

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Any:
        try:
            return cls(*(record[field.name] for field in fields(cls)))
        except KeyError as error:
            raise BlrinferError(f"the field {error} is missing") from None


@dataclass(frozen=True)
class DenseLayout(Layout):
    """An ordinary matrix. It exists so that a dense layer can be sliced, and joined with compressed ones."""

    kind: ClassVar[str] = "dense"

    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def factor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"matrix": self.shape}

    def to_dense(self, factors: Sequence[Tensor]) -> Tensor:
        return factors[0].to(torch.promote_types(factors[0].dtype, torch.float32))

    def slice(self, factors: Sequence[Tensor], dim: int, start: int, stop: int) -> tuple[Layout, list[Tensor]]:
        return DenseLayout(*(part := factors[0].narrow(dim, start, stop - start)).shape), [part]

    def join(self, factors: Sequence[Tensor], other: Layout, others: Sequence[Tensor]) -> Any:
        if not isinstance(other, DenseLayout):
            return None
        return DenseLayout(self.height + other.height, self.width), [torch.cat([*factors, *others])]

    def check_stored(self) -> None:
        raise BlrinferError("a checkpoint holds a dense layer without a record, or as one dense tile")
