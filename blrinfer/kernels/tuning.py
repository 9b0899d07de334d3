"""The kernels' configurations, and the rules that choose one. Nothing is tuned at run time.

`kernels/tune.py` times every candidate and shows how far each rule's choice is from the best.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from blrinfer.formats.quantized import Storage
from blrinfer.formats.tlr import TLRLayout
from blrinfer.kernels.plan import Stage
from blrinfer.kernels.tables import Placed

HOPPER_BLOCK_M = 128
DECODE_TOKENS = 16


class PortableConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    split: int = 1  # warps that share the depth between them
    prefetch: int = 0  # depth to fetch into L2 while the kernel before this one ends


class HopperConfig(NamedTuple):
    width: float  # which list of jobs
    overlap: bool = False  # stage 2 may start before stage 1 has ended; the same for both

    @property
    def chunks(self) -> int:
        """What a slot of the ring holds. Each value is a kernel of its own."""
        return 4 if self.width > 2 else int(self.width)

    @property
    def slots(self) -> int:
        return {4: 4, 2: 6, 1: 8}[self.chunks]

    @property
    def block_rows(self) -> int:
        """Tokens in a TMA block. The narrowest jobs also serve inputs of fewer than 128."""
        return HOPPER_BLOCK_M // 2 if self.chunks == 1 else HOPPER_BLOCK_M


class StepConfig(NamedTuple):
    block_n: int
    threads: int  # that share a column's depth
    warps: int = 4


class MonarchConfig(NamedTuple):
    rank: int
    block_n: int
    slots: int
    outer_slots: int

    @property
    def parts(self) -> tuple[int, int]:
        """Components in the first product's two blocks, whose sides are powers of two."""
        if self.rank in (48, 96):
            return self.rank // 3 * 2, self.rank // 3
        return 1 << (self.rank - 1).bit_length(), 0

    @property
    def piece(self) -> int:
        """Components in one product with an outer factor."""
        return 16 if self.rank % 32 else 32


Config = StepConfig | PortableConfig | HopperConfig | None  # None is plain torch

_SQUARE = PortableConfig(64, 64, 64, 4, 5, 1, 512)
_NARROW = PortableConfig(64, 32, 128, 4, 4, 1, 1024)


def _blocks(stage: Stage, tokens: int, config: PortableConfig) -> int:
    return -(-tokens // config.block_m) * sum(-(-product.width // config.block_n) for product in stage.fused)


def portable_config(stage: Stage, tokens: int, processors: int) -> PortableConfig:
    """The widest block that still gives most multiprocessors one. All fit in 99 KB of shared memory."""
    if tokens <= DECODE_TOKENS and stage.by_width:
        ladder = [
            # Monarch's first stage has many columns, and too little depth to share among warps.
            (PortableConfig(16, 64, 64, 4, 4), 1.8 if stage.values < 768 * stage.target_width else np.inf),
            (PortableConfig(16, 32, 256, 4, 4, 4), 1.05),
            (PortableConfig(16, 16, 256, 4, 5, 4, 4096 if _is_narrow_and_deep(stage) else 0), 0),
        ]
    elif tokens <= DECODE_TOKENS:
        multiplied = sum(product.width for product in stage.fused if product.depth)  # pivot columns are only copied
        # An outer panel's rows run along the block's width, so a wide block reads whole cache lines.
        ladder = [
            (PortableConfig(16, 128, 64, 4, 5, 1, 256), 0.7),
            (PortableConfig(16, 64, 128, 4, 5), 0.4 if multiplied >= 0.4 * 64 * processors else np.inf),
            (PortableConfig(16, 32, 256, 4, 4, 4), 0.9),
            (PortableConfig(16, 16, 256, 4, 5, 4), 0),
        ]
    else:
        ladder = [
            # Half the depth a step makes this one fit. Panels by width would then be read in runs of only 64 bytes.
            (PortableConfig(128, 256, 32, 8, 4), np.inf if stage.by_width or tokens <= 64 else 1.8),
            (PortableConfig(128, 128, 64, 8, 3), 0.7 if tokens > 64 else np.inf),
            (_SQUARE, 0.7),
            (_NARROW, 0),
        ]
    return next(config for config, share in ladder if _blocks(stage, tokens, config) >= share * processors)


def code_config(stage: Stage, storage: Storage, tokens: int, processors: int) -> StepConfig | PortableConfig:
    """For a stage that unpacks its codes as it goes."""
    if tokens > 2 or stage.granule < 64:
        return portable_config(stage, tokens, processors)._replace(prefetch=0)
    # The threads that share a column should each have one or two runs of 16 bytes.
    runs = stage.values * storage.bits // (128 * max(1, sum(p.width for p in stage.fused if p.depth)))
    if runs >= 100:
        return StepConfig(4, 128)
    wide = stage.target_width > 64 * processors
    return StepConfig(16, 32 if runs > 48 else 16) if wide else StepConfig(4, 64) if runs > 24 else StepConfig(8, 32)


def row_group(row_blocks: int, overlap: bool) -> int:
    """Token blocks that take each job together. Their inputs should stay in the L2 cache for the next job."""
    groups = max(2, -(-row_blocks // 16)) if overlap else -(-row_blocks // 32)
    return -(-row_blocks // groups)


# Microseconds on a busy H100, by chunks: for one step of a job, and for the job's result.
_STEP = np.array([0, 0.27, 0.35, 0.49, 0.61])
_RESULT = np.array([0, 0.4, 0.6, 0.8, 1.0])


@lru_cache(maxsize=2**14)
def _job_times(placed: Placed, config: HopperConfig) -> np.ndarray:
    steps, chunks = np.array([(job.steps, job.chunks) for job in placed.jobs[config.width].jobs]).T
    chunks = np.maximum(chunks, config.chunks // 2)
    return steps * _STEP[chunks] + _RESULT[chunks]


def predicted_time(placed: Placed, config: HopperConfig, tokens: int, processors: int) -> float:
    """The time of the multiprocessor that ends last, when items are dealt out as the kernel deals them."""
    times, row_blocks = _job_times(placed, config), -(-tokens // HOPPER_BLOCK_M)
    group = row_group(row_blocks, config.overlap)
    parts = [times.repeat(min(group, row_blocks - first)) for first in range(0, row_blocks, group)]
    idle = np.zeros(-len(times) * row_blocks % (2 * processors))
    there, back = np.concatenate([*parts, idle]).reshape(-1, 2, processors).sum(0)
    return float((there + back[::-1]).max())


def _items(placed: Placed, width: float, tokens: int) -> int:
    return -(-tokens // HOPPER_BLOCK_M) * len(placed.jobs[width].jobs) if placed.jobs else 0


def best_jobs(placed: Placed, tokens: int, processors: int) -> HopperConfig:
    return min(map(HopperConfig, placed.jobs), key=lambda c: predicted_time(placed, c, tokens, processors))


def hopper_config(placed: Placed, tokens: int, processors: int) -> HopperConfig | PortableConfig:
    stage = placed.stage
    # The Hopper kernel's narrowest jobs are 128 tokens by one chunk, and too few of those leave the card idle.
    if tokens > 64 and _items(placed, 1, tokens) > processors // 5:
        return best_jobs(placed, tokens, processors)
    config = portable_config(stage, tokens, processors)
    # Few blocks need the larger shared memory to keep enough loads in flight. It leaves no room for the next kernel
    # to start beside them, which counts for more in a small stage.
    if config.block_m == 64 and _blocks(stage, tokens, config) <= processors and stage.values > 5e6:
        return config._replace(block_k=2 * config.block_k)
    return config


def monarch_config(layout: TLRLayout, tokens: int, processors: int) -> MonarchConfig | None:
    """Where one kernel for both stages can run and pays."""
    tile, (rows, columns) = layout.tiles[0], layout.grid
    rank, alike = tile.stored_rank, {(t.height, t.width, t.stored_rank, t.kind) for t in layout.tiles}
    if len(alike) > 1 or tile.kind != "low-rank" or min(rows, columns) == 1:
        return None
    if rank > 128 or rank % 16 or tile.height % 8 or tile.width % 8:
        return None
    block_n = 256 if tile.height > 128 else 128
    if tile.height > 2 * block_n:  # each block of outputs repeats the first product
        return None
    if rows * -(-tile.height // block_n) * -(-tokens // HOPPER_BLOCK_M) < 0.6 * processors:
        return None
    return MonarchConfig(rank, block_n, 4, 2 if rank <= 96 else 1)


def _is_narrow_and_deep(stage: Stage) -> bool:
    """Blocks of 16 columns, the least for tensor cores, would leave much of the card idle."""
    return stage.inner and stage.granule == 64 and 1024 * stage.target_width <= stage.values <= 3.5e6


def _is_one_gemm(stage: Stage) -> bool:
    return len(stage.joined) == 1 and stage.joined[0].depth > 0


def _prefers_cublas(placed: Placed, tokens: int, processors: int, hopper: bool) -> bool:
    """One GEMM, plain or batched, goes to cuBLAS, which can split a long depth and has more shapes of block."""
    if placed.stage.uniform and not (hopper and placed.jobs):
        return tokens > HOPPER_BLOCK_M
    # For a narrow result of three or four token blocks, cuBLAS's choice is a poor one.
    narrow = hopper and 256 < tokens <= 512 and processors // 2 < _items(placed, 1, tokens) <= processors
    return _is_one_gemm(placed.stage) and tokens > DECODE_TOKENS and not narrow


def overlap_pays(first: Placed, second: Placed, tokens: int, processors: int, cublas: bool) -> bool:
    """Stage 1 must end raggedly, and stage 2 have items to fill the gaps. The copier takes no part in the order."""
    waves = [_items(placed, 4, tokens) / processors for placed in (first, second)]
    if cublas and (_is_one_gemm(first.stage) or _is_one_gemm(second.stage)) and (tokens <= 3072 or waves[0] < 1.5):
        return False
    return waves[0] > 1 and waves[1] >= 2 and not first.copy_count and tokens > HOPPER_BLOCK_M


def overlapped_configs(
    first: Placed, second: Placed, tokens: int, processors: int
) -> tuple[HopperConfig, HopperConfig]:
    row_blocks, wide = -(-tokens // HOPPER_BLOCK_M), HopperConfig(4, True)
    later = _job_times(second, wide).sum() / processors

    def predicted(config: HopperConfig) -> float:
        """Either every multiprocessor stays busy, or the last group waits for the end of stage 1."""
        busy = row_blocks * (_job_times(first, config).sum() / processors + later)
        return max(busy, predicted_time(first, config, tokens, processors) + row_group(row_blocks, True) * later)

    return min((HopperConfig(width, True) for width in first.jobs), key=predicted), wide


def configs(
    first: Placed, second: Placed, tokens: int, processors: int, hopper: bool, cublas: bool
) -> tuple[Config, Config]:
    """`hopper` allows the kernels that need that card, and `cublas` plain GEMMs."""
    if hopper and overlap_pays(first, second, tokens, processors, cublas):
        return overlapped_configs(first, second, tokens, processors)

    def alone(placed: Placed) -> Config:
        if cublas and _prefers_cublas(placed, tokens, processors, hopper):
            return None
        # Before a narrow second stage, as in a layer of keys, this kernel is the slower one.
        if hopper and tokens == 1 and _is_narrow_and_deep(placed.stage) and second.stage.target_width >= 4096:
            return StepConfig(2, 256, 8)
        if hopper:
            return hopper_config(placed, tokens, processors)
        return portable_config(placed.stage, tokens, processors)

    one, two = alone(first), alone(second)
    # After cuBLAS the narrow block is erratic: up to 15% slower at some token counts, and never much faster.
    return one, _SQUARE if hopper and one is None and two == _NARROW else two
