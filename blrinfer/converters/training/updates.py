"""Low-rank updates of many matrices, as in LoRA (Hu et al., 2021, arXiv:2106.09685), in nearly whitened coordinates.

An update is `left @ right.T`, and each of those two *sides* has the second moment of the matrix's gradient along its
rows or columns, as in Shampoo (Gupta et al., 2018, arXiv:1802.09568). Whole moments would be larger than the model, so
a side is whitened by its moment's diagonal and leading eigenvectors, which subspace iteration finds.

All sides lie in one tensor, in chunks of rows. A side at a time, the host could not keep a GPU busy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from blrinfer.distributed import ProcessGroup

ROUNDS = 3  # of measuring: the first gives the diagonal, and each other one is a step of the iteration
RANKS = (64, 32)  # a recovery takes the first that fits
_DIRECTIONS, _CHUNK = 32, 64
_RIGHT_PACE = 3  # of a right side's steps, which turn it from its random start. Ten times is too noisy for a deep model
_DAMPING = 0.1  # of a diagonal's median
_SHRINKAGE = 0.2  # of a moment towards its diagonal
_GAIN = 1.4  # exact eigenvectors, with no shrinkage, give steps this much larger on SmolLM2-135M
_LEAST_SHARE = 1e-4  # of a trace. Smaller eigenvalues are lost in the rounding of their squares


def inverse_roots(fisher: Tensor) -> Tensor:
    """Return the inverse roots of a Fisher diagonal. What had no gradient, such as a rank's padding, cannot move."""
    used = (fisher > 0) & fisher.isfinite()
    median = fisher[used].sort().values[int(used.sum()) // 2] if used.any() else 0
    return torch.where(used, (fisher + _DAMPING * median).rsqrt(), 0)


class LowRankUpdates(nn.Module):
    """The updates of matrices of these shapes, made on the default device. They are measured before they are used."""

    owners: Tensor  # [chunks]: the number of each one's side
    units: Tensor  # [chunks, rows, 1]
    basis: Tensor  # [chunks, rows, directions]: the leading eigenvectors

    def __init__(self, shapes: Sequence[tuple[int, ...]], rank: int) -> None:
        super().__init__()
        self._sizes = [size for shape in shapes for size in shape]
        self._cuts = [rows for size in self._sizes for rows in (size, -size % _CHUNK)]
        owners = [side for side, size in enumerate(self._sizes) for _ in range(0, size, _CHUNK)]
        self.moving = rank * sum(self._sizes[::2])  # only the left sides' values move at first
        self.sides = nn.Parameter(torch.zeros(len(owners), _CHUNK, rank))
        self.register_buffer("owners", torch.tensor(owners, dtype=torch.long))
        self.register_buffer("units", torch.zeros(len(owners), _CHUNK, 1))
        self.register_buffer("basis", torch.zeros(len(owners), _CHUNK, _DIRECTIONS))
        self._fisher = torch.zeros_like(self.units)
        self._factors: Sequence[Tensor] = ()
        self._shares = torch.zeros(len(self._sizes), 1, _DIRECTIONS)  # eigenvalues, divided by their moment's trace
        self._start_round()

    def _split(self, values: Tensor) -> Sequence[Tensor]:
        """Return a view of each side's rows."""
        return values.flatten(0, 1).split(self._cuts)[::2] if self._cuts else ()

    def _totals(self, values: Tensor) -> Tensor:
        """Add up the values of each side's chunks."""
        return values.new_zeros(len(self._sizes), *values.shape[1:]).index_add(0, self.owners, values)

    def _start_round(self) -> None:
        self._sums = [torch.zeros_like(self.units), torch.zeros_like(self.basis)]
        self._views = list(zip(*map(self._split, (self.units * self.basis, *self._sums)), strict=True))

    def note(self, number: int, gradient: Tensor) -> None:
        """Add one sample's gradient of the numbered matrix to the moments' diagonals, and to their products."""
        for side, own in enumerate((gradient, gradient.T), 2 * number):
            vectors, squares, products = self._views[side]
            squares += own.square().sum(1, True)
            products += own @ (own.T @ vectors)

    def end_round(self, processes: ProcessGroup, generator: torch.Generator | None) -> None:
        """Take a step of subspace iteration with the gradients that were noted.

        The first round gives a `generator` instead. Its random sides start both the iteration and the training.
        """
        squares, products = map(processes.all_reduce, self._sums)
        self._fisher += squares
        if generator:
            self.sides.copy_(torch.randn(self.sides.shape, generator=generator))
            self.basis.copy_(self.sides[..., :_DIRECTIONS])
        else:
            self._iterate(*(own.nan_to_num(0, 0, 0) for own in (self.units**2 * squares, self.units * products)))
        for units, fisher in zip(self._split(self.units), self._split(self._fisher), strict=True):
            units.copy_(inverse_roots(fisher))
        self._start_round()

    def _iterate(self, diagonals: Tensor, products: Tensor) -> None:
        """Make the basis the left singular vectors of its products with the moments."""
        traces = self._totals(diagonals.sum(1, True))
        products *= torch.where(traces > 0, 1 / traces, 0)[self.owners]
        squares, vectors = torch.linalg.eigh(self._totals(products.mT @ products).double())
        values = squares.sqrt().nan_to_num().clamp_min(_LEAST_SHARE)[:, None].float()
        # The new basis is fitted to these samples, and would claim too much of the trace. The old one never saw them.
        captured = self._totals((self.basis * products).sum((1, 2), True)).clamp(0, 1)
        self._shares = captured * values / values.sum(2, True)
        self.basis = products @ (vectors.float() / values)[self.owners]

    def set_units(self, error: float, limits: Sequence[Tensor]) -> None:
        """End the measuring. A step of 1 in a left side then costs about `error`, or moves a matrix by its limit."""
        del self._sums, self._views
        shares = (1 - _SHRINKAGE) * self._shares
        rest, leading = 1 - shares.sum(2, True), shares * shares.new_tensor(self._sizes).view(-1, 1, 1)
        self.basis *= (1 - (rest / (rest + leading)).sqrt()).sqrt()[self.owners]
        self.units *= rest.rsqrt()[self.owners]
        units, fishers, sides = map(self._split, (self.units, self._fisher, self.sides))
        for rows, columns, fisher, left, limit in zip(
            units[::2], units[1::2], fishers[1::2], sides[::2], limits, strict=True
        ):
            rows.copy_((_GAIN * error * rows).minimum(limit))
            columns.mul_(_RIGHT_PACE * fisher.nan_to_num(0, 0, 0).mean().sqrt())
            left.zero_()
        self.sides.detach().div_(_RIGHT_PACE)

    def refresh(self, dtype: torch.dtype) -> None:
        """Work out the factors, in that type, for the products of one pass."""
        leading = self._totals(self.basis.mT @ self.sides).index_select(0, self.owners)
        self._factors = self._split((self.units * self.sides.baddbmm(self.basis, leading, alpha=-1)).to(dtype))

    def product(self, number: int) -> Tensor:
        return self._factors[2 * number] @ self._factors[2 * number + 1].T
