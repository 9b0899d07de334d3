"""C ← α op(A) op(B) + β C, into a dense C."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels.dispatch import requested_backend
from blrinfer.kernels.gemm.program import Program, Target
from blrinfer.linalg.checks import Matrix, Problem, describe
from blrinfer.linalg.workspace import GemmWorkspace, positive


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
        """`gemm` with the analysis's transposes and budget."""
        problem, tensors = describe(a, b, out, *self._transposes)
        if problem != self._problem:
            causes = (
                "ranks, tiles or strides of a",
                "ranks, tiles or strides of b",
                "strides of out",
                "device",
                "type",
            )
            pairs = zip((*causes, "alignment"), problem, self._problem, strict=True)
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
    """`alpha * op(a) @ op(b) + beta * out`, where a, b or both are a TLRMatrix.

    Args:
        out: The dense result, which is changed in place. By default a new tensor. With beta = 0 it is never read.
        trans_a, trans_b: Whether op transposes that operand. Nothing is copied.
        workspace_bytes: The most memory to use beside the operands and the result. By default 1 GiB, or the least
            that the product needs if that is more.
        tf32: Whether float32 may be multiplied as TF32. torch's own setting is ignored.
    """
    problem, tensors = describe(a, b, out, trans_a, trans_b)
    budget = None if workspace_bytes is None else positive(workspace_bytes, "workspace_bytes", 0)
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
    """The budgets of a `gemm`: `.least`, `.most` and `.for_runs(n)`, in bytes."""
    return GemmWorkspace(describe(a, b, None, trans_a, trans_b)[0], overlap)
