"""The layers that the benchmark and the tuner time."""

import math
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # for workbench/

import torch

from blrinfer.formats.grid import Grid
from blrinfer.formats.tlr import TLRLayout
from blrinfer.formats.trellis import Trellis
from blrinfer.formats.weight import Weight
from workbench.synthetic import random_weight, rotated_layout, varied_layout

LLAMA_3_8B = ((4096, 4096), (14336, 4096), (4096, 14336))  # (out, in)
GRIDS = ("strips:4", "2x2", "4x4", "pivoted")

# Several times any L2 cache, so that a call finds nothing of its own there when its turn comes again.
COLD_BYTES = 200e6


def layout_of(shape: tuple[int, int], grid: str, keep: float) -> TLRLayout:
    """`pivoted` is what the converter makes by default: strips along a longer side, else one tile."""
    if grid == "pivoted":
        return varied_layout(*shape, Grid(1 if shape[0] == shape[1] else 4, strips=True), keep, pivoted=True)
    return varied_layout(*shape, Grid.parse(grid), keep)


def trellis_weight(shape: tuple[int, int], keep: float, activations: str, device: torch.device) -> Weight:
    """Return random 4-bit codes."""
    layout = rotated_layout(*shape, min(shape), keep)
    bits = tuple(tuple(rank and 4 for rank in row) for row in layout.ranks)
    return random_weight(layout, torch.bfloat16, device, Trellis(bits=bits, activations=activations))


def copies_for(bytes_a_call: float) -> int:
    return max(2, math.ceil(COLD_BYTES / bytes_a_call))
