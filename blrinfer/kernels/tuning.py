"""The kernels' configurations, and the rules that choose one. Nothing is tuned at run time.

`kernels/tune.py` times every candidate and shows how far each rule's choice is from the best.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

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

    @property
    def chunks(self) -> int:
        """What a slot of the ring holds. Each value is a kernel of its own."""
        return 4 if self.width > 2 else int(self.width)

    @property
    def slots(self) -> int:
        return {4: 4, 2: 6, 1: 8}[self.chunks]


def _blocks(stage: Stage, tokens: int, config: PortableConfig) -> int:
    return -(-tokens // config.block_m) * sum(-(-product.width // config.block_n) for product in stage.fused)


def portable_config(stage: Stage, tokens: int, processors: int) -> PortableConfig:
    """The widest block that still gives most multiprocessors one. All fit in 99 KB of shared memory."""
    if tokens <= DECODE_TOKENS and stage.inner:
        ladder = [(PortableConfig(16, 32, 256, 4, 4, 4), 1.05), (PortableConfig(16, 16, 256, 4, 5, 4), 0)]
    elif tokens <= DECODE_TOKENS:
        # An outer panel's rows run along the block's width, so a wide block reads whole cache lines.
        ladder = [
            (PortableConfig(16, 128, 64, 4, 5, 1, 256), 0.7),
            (PortableConfig(16, 64, 128, 4, 5), 0.4),
            (PortableConfig(16, 16, 256, 4, 5, 4), 0),
        ]
    else:
        ladder = [
            # Half the depth a step makes this one fit. Inner panels would then be read in runs of only 64 bytes.
            (PortableConfig(128, 256, 32, 8, 4), np.inf if stage.inner or tokens <= 64 else 1.8),
            (PortableConfig(128, 128, 64, 8, 3), 0.7 if tokens > 64 else np.inf),
            (PortableConfig(64, 64, 64, 4, 5, 1, 512), 0.7),
            (PortableConfig(64, 32, 128, 4, 4, 1, 1024), 0),
        ]
    return next(config for config, share in ladder if _blocks(stage, tokens, config) >= share * processors)


def row_group(row_blocks: int) -> int:
    """Token blocks that take each job together. Their inputs should stay in the L2 cache for the next job."""
    return -(-row_blocks // -(-row_blocks // 32))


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
    group = row_group(row_blocks)
    parts = [times.repeat(min(group, row_blocks - first)) for first in range(0, row_blocks, group)]
    idle = np.zeros(-len(times) * row_blocks % (2 * processors))
    there, back = np.concatenate([*parts, idle]).reshape(-1, 2, processors).sum(0)
    return float((there + back[::-1]).max())


def hopper_config(placed: Placed, tokens: int, processors: int) -> HopperConfig | PortableConfig:
    stage = placed.stage
    # The Hopper kernel's narrowest jobs are 128 tokens by one chunk, and too few of those leave the card idle.
    if placed.jobs and tokens > 64 and -(-tokens // HOPPER_BLOCK_M) * len(placed.jobs[1].jobs) > processors // 4:
        return min(map(HopperConfig, placed.jobs), key=lambda c: predicted_time(placed, c, tokens, processors))
    config = portable_config(stage, tokens, processors)
    # With few blocks and a long depth, only the larger shared memory keeps enough loads in flight.
    if (
        config.block_m == 64
        and _blocks(stage, tokens, config) <= processors
        and stage.values >= 2048 * stage.target_width
    ):
        return config._replace(block_k=2 * config.block_k)
    return config


def prefers_cublas(stage: Stage, tokens: int) -> bool:
    """One GEMM goes to cuBLAS, which can split a long depth. With few tokens that pays for adding a carry too."""
    single = len(stage.joined) == 1 and stage.joined[0].depth > 0
    return single and tokens > DECODE_TOKENS and (not stage.joined[0].carry or tokens <= 256)
