"""The layers that the benchmark and the tuner time."""

import math
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

from blrinfer.formats.grid import Grid
from blrinfer.formats.tlr import TLRLayout
from workbench.synthetic import varied_layout

LLAMA_3_8B = ((4096, 4096), (14336, 4096), (4096, 14336))  # (out, in)
GRIDS = ("strips:4", "2x2", "4x4", "pivoted")

# Several times any L2 cache, so that a call finds nothing of its own there when its turn comes again.
COLD_BYTES = 200e6


def layout_of(shape: tuple[int, int], grid: str, keep: float) -> TLRLayout:
    """`pivoted` is what the converter makes by default: strips along a longer side, else one tile."""
    if grid == "pivoted":
        return varied_layout(*shape, Grid(1 if shape[0] == shape[1] else 4, strips=True), keep, pivoted=True)
    return varied_layout(*shape, Grid.parse(grid), keep)


def copies_for(bytes_a_call: float) -> int:
    return max(2, math.ceil(COLD_BYTES / bytes_a_call))
