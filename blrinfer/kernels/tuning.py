"""The kernels' configurations, and the rules that choose one. Nothing is tuned at run time.

`kernels/tune.py` times every candidate and shows how far each rule's choice is from the best.
"""

from typing import NamedTuple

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
    chunks: int
    slots: int
    group: int = 16  # token blocks that take each job together


def portable_config(stage: Stage, tokens: int, processors: int) -> PortableConfig:
    if tokens <= DECODE_TOKENS:
        return PortableConfig(16, 32, 256, 4, 4, 4)
    if tokens <= 512:
        return PortableConfig(64, 64, 64, 4, 4)
    return PortableConfig(128, 128, 64, 8, 3)


def hopper_config(placed: Placed, tokens: int, processors: int) -> HopperConfig | PortableConfig:
    if tokens <= 256 or not placed.jobs:
        return portable_config(placed.stage, tokens, processors)
    return HopperConfig(4, 4)


HOPPER_CONFIGS = {4: HopperConfig(4, 4), 2: HopperConfig(2, 6), 1: HopperConfig(1, 8)}
