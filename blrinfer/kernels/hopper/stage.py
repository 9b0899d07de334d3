"""Launching the Hopper kernel, for one stage or two that overlap, in 16 bits or in fp8."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from blrinfer.formats.codecs import Tensors
from blrinfer.kernels.hopper.kernel import hopper_stage
from blrinfer.kernels.hopper.primitives import descriptor
from blrinfer.kernels.launch import Launcher, LayerKernel, StageKernel, Variant
from blrinfer.kernels.plan import CHUNK, MAX_MATRICES, Placed, Plan
from blrinfer.kernels.quantized.kernel import Rounder
from blrinfer.kernels.tuning import HOPPER_BLOCK_M, HopperConfig, Request, row_group


class HopperStage:
    """One stage, bound to one configuration of the kernel."""

    def __init__(self, placed: Placed, config: HopperConfig, processors: int, variant: object) -> None:
        stage, listed = placed.stage, placed.jobs[config.width]
        constants = {
            "INNER": stage.inner,
            "BY_WIDTH": stage.by_width,
            "CARRY": any(job.carry for job in listed.jobs),
            "CHUNKS": config.chunks,
            "SLOTS": config.slots,
        }
        options = {"num_warps": 4, "launch_pdl": True}
        self.launcher = Launcher(hopper_stage, constants, options, (variant, len(placed.matrices) > 1, placed.paired))
        self._config, self._matrices, self._processors = config, placed.matrices, processors
        self._work = max(len(listed.jobs), placed.copy_count)
        self._lists = (listed.at, len(listed.jobs), placed.copies_at, placed.copy_count)
        self._widths, self._paired = (stage.source_width, stage.target_width), placed.paired

    def _arguments(
        self,
        source: Tensor,
        factor: Tensor,
        bias: Tensor | None,
        target: Tensor,
        table: Tensor,
        counter: Tensor | None,
        rounded: Tensors | None,
    ) -> tuple[object, ...]:
        config, (source_width, target_width) = self._config, self._widths
        tokens = source.numel() // source_width
        row_blocks = -(-tokens // HOPPER_BLOCK_M)
        group = row_group(row_blocks, config.overlap)
        early = 0 if counter is None else (row_blocks - 1) // group * group * HOPPER_BLOCK_M
        matrices = [
            descriptor(factor[offset:] if offset else factor, rows, columns, CHUNK)
            for offset, rows, columns in self._matrices
        ]
        return (
            descriptor(source, tokens, source_width, config.block_rows),
            descriptor(target, tokens, target_width, config.block_rows),
            *matrices,
            *[matrices[0] if len(matrices) > 1 else None] * (MAX_MATRICES - len(matrices)),
            None if rounded is None else descriptor(rounded[0], tokens, source_width // 2, config.block_rows),
            None if rounded is None else rounded[1],
            *(source, target, bias, table, table if counter is None else counter),
            *(tokens, group, early, *self._lists, *self._widths),
        )

    def __call__(
        self,
        source: Tensor,
        factor: Tensor,
        bias: Tensor | None,
        target: Tensor,
        table: Tensor,
        counter: Tensor | None = None,
        rounded: Tensors | None = None,
    ) -> None:
        """Two stages overlap if they are given one `counter`, which the first sets and the second draws from.

        A paired stage also takes its source `rounded` to fp8, as codes and scales. All codes are viewed in 16 bits.
        """
        row_blocks = -(-source.numel() // (self._widths[0] * HOPPER_BLOCK_M))
        programs = min(self._processors, self._work * row_blocks)
        arguments = self._arguments(source, factor, bias, target, table, counter, rounded)
        self.launcher(programs, source.get_device(), *arguments)

    def build(self, dtype: torch.dtype, bias: bool) -> None:
        values, table = (torch.empty(0, dtype=kind, device="cpu") for kind in (dtype, torch.int64))
        source, rounded = values.new_empty(self._widths[0]), (values, values.float()) if self._paired else None
        self.launcher.build(*self._arguments(source, values, values if bias else None, values, table, None, rounded))


def bind_stage(request: Request, config: HopperConfig) -> StageKernel:
    """Return the stage's call. A factor in fp8 goes to the tensor cores, after a pass that rounds the source too."""
    if not request.codec.quantized:
        return HopperStage(request.placed, config, request.processors, request.variant)
    kernel = HopperStage(request.plan.paired[request.number], config, request.processors, request.variant)
    rounder = Rounder(request.placed.stage.source_width, request.variant)
    return lambda x, fp8, bias, y, table: kernel(x, fp8[0].view(x.dtype), bias, y, table, None, rounder(x, fp8[1]))


def hopper_layer(request: Request, configs: Sequence[HopperConfig]) -> LayerKernel:
    """Return the call of two stages. In fp8 the first writes the intermediate so, under scales known before it runs."""
    fp8, plain, overlap = request.codec.quantized, request.variant._replace(bias=False), configs[0].overlap
    stages = request.plan.paired if fp8 else request.plan.stages
    first = HopperStage(stages[0], configs[0], request.processors, (plain, torch.float8_e4m3fn) if fp8 else plain)
    second = HopperStage(stages[1], configs[1], request.processors, request.variant)
    rounder = Rounder(request.plan.shape[1], plain, stages=2) if fp8 else None
    one, two = (placed.stage.factor for placed in stages)

    def run(buffers: Sequence[Tensor], factors: Sequence[Any], bias: Tensor | None, table: Tensor) -> None:
        (x, z, y), inner, outer, counter = buffers, factors[one], factors[two], table.new_empty(1) if overlap else None
        if rounder is None:
            first(x, inner, None, z, table, counter)
            second(z, outer, bias, y, table, counter)
        else:
            codes, before, after = rounder(x, inner[1], outer[1])
            first(x, inner[0].view(x.dtype), None, z.view(torch.float8_e4m3fn), table, counter, (codes, before))
            second(z, outer[0].view(x.dtype), bias, y, table, counter, (z, after))

    return run


@lru_cache(maxsize=8192)
def build_all(plan: Plan, variant: Variant) -> None:
    """Compile, side by side, every variant that some token count may need. Each takes seconds."""
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        for placed in plan.stages:
            bias = variant.bias and placed is plan.stages[-1] and not plan.interleaved
            for width in placed.jobs.keys() & {4, 2, 1}:
                HopperStage(placed, HopperConfig(width), 1, variant._replace(bias=bias)).build(variant.dtype, bias)
