"""Launching the kernel."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from torch import Tensor

from blrinfer.formats.quantized import Codes
from blrinfer.kernels.hopper.kernel import hopper_stage
from blrinfer.kernels.hopper.primitives import descriptor
from blrinfer.kernels.launch import Launcher, Variant
from blrinfer.kernels.tables import CHUNK, MAX_MATRICES, Placed
from blrinfer.kernels.tuning import HOPPER_BLOCK_M, HopperConfig, row_group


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
        rounded: Codes | None,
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
            None if rounded is None else descriptor(rounded.codes, tokens, source_width // 2, config.block_rows),
            None if rounded is None else rounded.scales,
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
        rounded: Codes | None = None,
    ) -> None:
        """Two stages overlap if they are given one `counter`, which the first sets and the second draws from.

        A paired stage also takes its source `rounded` to fp8. Its codes and the factor's are viewed in 16 bits.
        """
        row_blocks = -(-source.numel() // (self._widths[0] * HOPPER_BLOCK_M))
        programs = min(self._processors, self._work * row_blocks)
        arguments = self._arguments(source, factor, bias, target, table, counter, rounded)
        self.launcher(programs, source.get_device(), *arguments)

    def build(self, dtype: torch.dtype, bias: bool) -> None:
        values, table = (torch.empty(0, dtype=kind, device="cpu") for kind in (dtype, torch.int64))
        source, rounded = values.new_empty(self._widths[0]), Codes(values, values.float()) if self._paired else None
        self.launcher.build(*self._arguments(source, values, values if bias else None, values, table, None, rounded))


def overlapped(first: HopperStage, second: HopperStage) -> Callable[..., None]:
    """A layer's two stages as one call."""

    def run(x: Tensor, inner: Tensor, outer: Tensor, bias: Tensor | None, z: Tensor, y: Tensor, table: Tensor) -> None:
        counter = table.new_empty(1)
        first(x, inner, None, z, table, counter)
        second(z, outer, bias, y, table, counter)

    return run


def build_all(stages: Iterable[tuple[Placed, Variant]]) -> None:
    """Compile, side by side, every variant that some token count may need. Each takes seconds."""
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        for placed, variant in stages:
            for width in placed.jobs.keys() & {4, 2, 1}:
                HopperStage(placed, HopperConfig(width), 1, variant).build(variant.dtype, variant.bias)
