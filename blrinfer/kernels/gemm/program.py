"""A whole product as a list of launches: a back end for each step, and the streams that they run on."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.kernels.backends import BACKENDS, HALF_TYPES, card_of, obstacle_to
from blrinfer.kernels.gemm.batched import BatchedStep, GroupedStep, batches, float32_precision, has_aligned_offsets
from blrinfer.kernels.gemm.operands import Compressed, Dense, Operand
from blrinfer.kernels.gemm.schedule import Rectangle
from blrinfer.kernels.gemm.steps import Field, Step, Table, steps_of

StepKernel = Callable[[Sequence[Tensor], Tensor, float, float], None]  # (left, right, out), table, alpha, beta

_TRITON_TYPES = (*HALF_TYPES, torch.float32)
# Multiply-adds from which a GEMM fills an H100 for longer than the host takes to launch the next, by item size.
_LARGE = {2: 4e9, 4: 3e8, 8: 3e8}


class Target(NamedTuple):
    """What a program is made for, beside its operands' structure."""

    device: torch.device
    dtype: torch.dtype
    backend: str
    tf32: bool
    aligned: bool  # every tensor starts on a 16-byte boundary


def _obstacle(backend: str, step: Step, target: Target) -> str | None:
    obstacle = obstacle_to(BACKENDS[backend][-1], target.device, target.dtype, _TRITON_TYPES)
    if backend == "cublas" and not (target.aligned and has_aligned_offsets(step, target.dtype.itemsize)):
        return obstacle or "it needs tensors, tiles and rows that start on 16-byte boundaries"
    return obstacle


def choose_backend(step: Step, target: Target) -> str:
    """Return the step's back end. Torch is fastest where its calls are few or large, and otherwise one launch is."""
    if target.backend != "auto":
        if obstacle := _obstacle(target.backend, step, target):
            raise BlrinferError(f"BLRINFER_BACKEND={target.backend} cannot run: {obstacle}")
        return target.backend
    if target.device.type != "cuda":
        return "torch"
    calls, work = len(batches(step.gemms)), step.gemms[:, : Field.LEFT].astype(float).prod(1).sum()
    if calls == 1 or work / calls >= _LARGE[2 if target.tf32 else target.dtype.itemsize]:
        return "torch"
    return next(name for name in ("triton", "cublas", "torch") if not _obstacle(name, step, target))


def kernel_for(backend: str, step: Step, first: Operand, table: Table, target: Target) -> StepKernel:
    """`first` is the operand whose components are the rows of the terminal matrix."""
    if backend == "torch":
        return BatchedStep(step)
    if backend == "cublas":
        return GroupedStep(step, table, target.tf32)
    # Imported here, because Triton is slow to import and exists on Linux alone.
    from blrinfer.kernels.gemm.kernel import TritonStep, step_config

    card = card_of(target.device)
    assert isinstance(first, Compressed)
    config = step_config(step.gemms if step.fused is None else step.fused, target.dtype.itemsize, card.processors)
    scatter_at = 0 if step.fused is None else table.scatter_of(first)
    options = (target.aligned, target.tf32, card.major == 9 and "hopper" in BACKENDS[backend])
    return TritonStep(step, table, scatter_at, config, options, (target.device, target.dtype))


class Launch(NamedTuple):
    backend: str
    kernel: StepKernel
    buffers: tuple[int, int, int]
    mode: str


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Program:
    """For each rectangle, the launches that fill the workspace and those that write C."""

    def __init__(
        self, a: Operand, b: Operand, c: Dense, rectangles: Sequence[Rectangle], target: Target, corner: bool = False
    ) -> None:
        """With `corner`, C holds the one rectangle and no more."""
        self._target, table = target, Table()

        def launch(step: Step, first: Operand) -> Launch:
            backend = choose_backend(step, target)
            return Launch(backend, kernel_for(backend, step, first, table, target), step.buffers, step.mode)

        self.runs = [
            [[launch(step, b.T if run.left else a) for step in half] for half in steps_of(a, b, c, run, corner)]
            for run in rectangles
        ]
        self.table = table.to_tensor(target.device)

    def _launch(self, launches: list[Launch], tensors: Sequence[Tensor], alpha: float, beta: float) -> None:
        for _, kernel, (left, right, out), mode in launches:
            scalars = (1.0, 0.0) if mode == "set" else (alpha, beta if mode == "scale" else 1.0)
            kernel((tensors[left], tensors[right], tensors[out]), self.table, *scalars)

    def __call__(self, tensors: Sequence[Tensor], arenas: Sequence[Tensor], alpha: float, beta: float) -> None:
        """`tensors` are the buffers up to C. With two arenas, a second stream fills one while the other is read."""
        device, dtype, _, tf32, _ = self._target
        with float32_precision(device, dtype, tf32):
            if len(arenas) == 1:
                for first, last in self.runs:
                    self._launch(first + last, (*tensors, arenas[0]), alpha, beta)
                return
            main, side = torch.cuda.current_stream(), _side_stream(device)
            free = [main.record_event()] * 2
            for number, (first, last) in enumerate(self.runs):
                buffers = (*tensors, arenas[number % 2])
                with torch.cuda.stream(side):
                    side.wait_event(free[number % 2])
                    self._launch(first, buffers, alpha, beta)
                main.wait_stream(side)
                self._launch(last, buffers, alpha, beta)
                free[number % 2] = main.record_event()
