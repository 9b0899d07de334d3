"""C ← α op(A) op(B) + β C into a dense C, within a budget of bytes for what it allocates beside them."""

from bisect import bisect_right
from contextlib import nullcontext
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.formats.layout import round_up
from blrinfer.kernels.backends import requested_backend
from blrinfer.kernels.gemm.program import Program, Target
from blrinfer.kernels.gemm.schedule import PADDING, Rectangle, Scheduler
from blrinfer.kernels.gemm.steps import most_bytes
from blrinfer.linalg.checks import Matrix, Problem, describe

_DEFAULT_BYTES = 2**30


def scalar(value: Any, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise BlrinferError(f"{name} must be a real number, and {value!r} was given") from None


def target_of(problem: Problem, backend: str, tf32: bool) -> Target:
    if tf32 and (problem.dtype != torch.float32 or problem.device.type != "cuda"):
        raise BlrinferError(f"TF32 needs float32 on a GPU, and the operands are {problem.dtype} on {problem.device}")
    return Target(problem.device, problem.dtype, backend, tf32, problem.aligned)


def on_device(device: torch.device) -> Any:
    current = device.type != "cuda" or device.index == torch.cuda.current_device()
    return nullcontext() if current else torch.cuda.device(device)


def _allocated(size: int) -> int:
    """Return the most that torch's CUDA allocator counts for a request. It splits off no rest of 1 MiB or less."""
    return round_up(size, 512) + (2**20 if size > 2**20 else 0)


def _whole_number(value: Any, name: str, least: int) -> int:
    if not (isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())) or int(value) < least:
        raise BlrinferError(f"{name} must be a whole number from {least} up, and {value!r} was given")
    return int(value)


class GemmWorkspace:
    """The values of `workspace_bytes` that matter for one product. `gemm_workspace` makes it."""

    def __init__(self, problem: Problem, overlap: bool) -> None:
        self._problem, self._arenas = problem, 1 + overlap
        self._empty = not problem.c.heights or not problem.c.widths
        # The kernels' table stays on a GPU, and a grouped call makes a second tensor of part of it.
        table = most_bytes(problem.a, problem.b)
        self._fixed = 2 * _allocated(table) - table + 512 if problem.device.type == "cuda" else 0

    @cached_property
    def _scheduler(self) -> Scheduler:
        return Scheduler(self._problem.a, self._problem.b)

    def _bytes(self, elements: int) -> int:
        size = self._arenas * round_up(elements, PADDING) * self._problem.dtype.itemsize
        return self._fixed + (_allocated(size) if self._fixed else size)

    @cached_property
    def least(self) -> int:
        """The smallest budget that is accepted: enough for any one tile of C."""
        return 0 if self._empty else self._bytes(self._scheduler.least())

    @cached_property
    def most(self) -> int:
        """The budget that takes all of C in one run. More is never used."""
        return 0 if self._empty else self._bytes(self._scheduler.most())

    def for_runs(self, runs: int) -> int:
        """Return a budget, as small as a bisection finds, with which C takes at most that many runs."""
        runs = _whole_number(runs, "runs", 1)
        return 0 if self._empty else self._bytes(self._scheduler.for_runs(runs))

    def _schedule(self, budget: Any) -> tuple[list[Rectangle], int]:
        """Return the rectangles within a budget, and the elements of an arena for them."""
        budget = max(self.least, _DEFAULT_BYTES) if budget is None else _whole_number(budget, "workspace_bytes", 0)
        if budget < self.least:
            raise BlrinferError(f"workspace_bytes is {budget}, and this product needs at least {self.least}")
        if self._empty:
            return [], 0
        elements = bisect_right(range(self._scheduler.most() + 1), budget, key=self._bytes) - 1
        rectangles = self._scheduler.rectangles(elements)
        return rectangles, round_up(max(self._scheduler.cost(r).elements for r in rectangles), PADDING)


class GemmAnalysis:
    """The plan of a product, for any operands of the same ranks, strides, type and device. `analyze_gemm` makes it.

    A call plans nothing, uploads nothing and never waits for the GPU, so it can be captured in a CUDA graph. Keep
    the analysis for as long as the graph.

    Attributes:
        runs: The number of rectangles into which C is cut.
        workspace_bytes: The most memory that it holds and a call allocates, beside the result.
    """

    def __init__(
        self, problem: Problem, transposes: tuple[bool, bool], budget: Any, backend: str, tf32: bool, overlap: bool
    ) -> None:
        if overlap and problem.device.type != "cuda":
            raise BlrinferError(f"overlap needs the streams of a GPU, and the operands are on {problem.device}")
        workspace = GemmWorkspace(problem, overlap)
        rectangles, self._elements = workspace._schedule(budget)
        self._problem, self._transposes, self._arenas = problem, transposes, 1 + (overlap and len(rectangles) > 1)
        self._program = Program(problem.a, problem.b, problem.c, rectangles, target_of(problem, backend, tf32))
        self.runs, self.workspace_bytes = len(rectangles), workspace._bytes(self._elements) if rectangles else 0

    def __call__(
        self, a: Matrix, b: Matrix, out: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
    ) -> Tensor:
        """Run `gemm` with the analysis's transposes and budget."""
        problem, tensors = describe(a, b, out, *self._transposes)
        if problem != self._problem:
            layouts = "ranks, tiles or strides of"
            causes = (f"{layouts} a", f"{layouts} b", "strides of out", "device", "type", "alignment")
            pairs = zip(causes, problem, self._problem, strict=True)
            cause = next(cause for cause, given, analyzed in pairs if given != analyzed)
            raise BlrinferError(f"the analysis was made for other {cause}; make one for these operands")
        return self._run(tensors, out, alpha, beta)

    def _run(self, tensors: list[Tensor], out: Tensor | None, alpha: float, beta: float) -> Tensor:
        alpha, beta, c = scalar(alpha, "alpha"), scalar(beta, "beta"), self._problem.c
        if out is None and beta != 0:
            raise BlrinferError(f"beta is {beta:g}, and there is no out for it to scale")
        out = tensors[0].new_empty(sum(c.heights), sum(c.widths)) if out is None else out
        # Each call has its own workspace from torch's allocator, so threads and streams share nothing.
        arenas = out.new_empty(self._arenas, self._elements).unbind()
        with on_device(out.device):
            self._program((*tensors, out), arenas, alpha, beta)
        return out


_recent_analysis = lru_cache(maxsize=16)(GemmAnalysis)
_captured: set[GemmAnalysis] = set()  # a CUDA graph reads their tables for as long as it lives


def gemm(
    a: Matrix,
    b: Matrix,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    workspace_bytes: int | None = None,
    *,
    tf32: bool = False,
) -> Tensor:
    """Return `alpha * op(a) @ op(b) + beta * out`, where a, b or both are a TLRMatrix.

    Args:
        out: The dense result, which is changed in place. By default a new tensor. With beta = 0 it is never read.
        trans_a, trans_b: Whether op transposes that operand. Nothing is copied.
        workspace_bytes: The most memory to use beside the operands and the result. By default 1 GiB, or the least
            that the product needs if that is more.
        tf32: Whether float32 may be multiplied as TF32. torch's own setting is ignored.
    """
    problem, tensors = describe(a, b, out, trans_a, trans_b)
    budget = None if workspace_bytes is None else _whole_number(workspace_bytes, "workspace_bytes", 0)
    analysis = _recent_analysis(problem, (trans_a, trans_b), budget, requested_backend(), tf32, False)
    if a.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured.add(analysis)
    return analysis._run(tensors, out, alpha, beta)


def analyze_gemm(
    a: Matrix,
    b: Matrix,
    out: Tensor | None = None,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    workspace_bytes: int | None = None,
    tf32: bool = False,
    overlap: bool = False,
) -> GemmAnalysis:
    """Plan a `gemm` once, to call it many times. `out` is needed only if it is not contiguous.

    With `overlap`, the workspace is two arenas, and one run's first stages go on a second stream beside the last
    stage of the run before it.
    """
    problem, _ = describe(a, b, out, trans_a, trans_b)
    return GemmAnalysis(problem, (trans_a, trans_b), workspace_bytes, requested_backend(), tf32, overlap)


def gemm_workspace(
    a: Matrix, b: Matrix, *, trans_a: bool = False, trans_b: bool = False, overlap: bool = False
) -> GemmWorkspace:
    """Return the budgets of a `gemm`: `.least`, `.most` and `.for_runs(n)`, in bytes."""
    return GemmWorkspace(describe(a, b, None, trans_a, trans_b)[0], overlap)
