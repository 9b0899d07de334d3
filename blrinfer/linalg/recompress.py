"""α op(A) op(B) + β C as a TLR matrix, made one tile at a time."""

from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.tlr import Tile
from blrinfer.kernels.dispatch import requested_backend
from blrinfer.kernels.gemm.program import Program
from blrinfer.kernels.gemm.schedule import Scheduler
from blrinfer.linalg.checks import Matrix, check_kind, describe
from blrinfer.linalg.matrix import TLRMatrix, approximate
from blrinfer.linalg.product import on_device, scalar, target_of
from blrinfer.linalg.tiles import empty_layout
from blrinfer.linalg.truncation import Truncator


def gemm_compressed(
    a: Matrix,
    b: Matrix,
    c: TLRMatrix | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    tol: float,
    dense_diagonal: bool = False,
    method: str = "auto",
    seed: int = 0,
) -> TLRMatrix:
    """`alpha * op(a) @ op(b) + beta * c` as a new TLRMatrix. No more than one of its tiles is ever dense.

    It has the tile rows of op(a) and the tile columns of op(b), and so must `c`. The keywords are those of
    `TLRMatrix.from_dense`, and `tol` is relative to the product as `gemm` computes it.
    """
    problem, tensors = describe(a, b, None, trans_a, trans_b)
    alpha, beta, grid = scalar(alpha, "alpha"), scalar(beta, "beta"), empty_layout(*problem.c[:2])
    if c is None and beta != 0:
        raise BlrinferError(f"beta is {beta:g}, and there is no c for it to scale")
    if c is not None:
        if not isinstance(c, TLRMatrix) or (c.heights, c.widths) != (grid.heights, grid.widths):
            raise BlrinferError("c must be a TLRMatrix with the tile rows of op(a) and the tile columns of op(b)")
        check_kind(c, "c", a)
    scheduler, target = Scheduler(problem.a, problem.b), target_of(problem, requested_backend(), False)

    def values_of(tile: Tile) -> Tensor:
        rectangle = scheduler.whole(range(tile.row, tile.row + 1), range(tile.column, tile.column + 1))
        place = problem.c._replace(stride=tile.width)
        program = Program(problem.a, problem.b, place, [rectangle], target, corner=True)
        out = tensors[0].new_empty(tile.height, tile.width)
        if c is not None and beta != 0:
            out.copy_(c._dense_tile(tile))
        program((*tensors, out), [out.new_empty(scheduler.cost(rectangle).elements)], alpha, beta)
        return out

    with on_device(problem.device):
        return approximate(values_of, grid, Truncator(a.dtype, a.device, method, seed), None, tol, dense_diagonal)
