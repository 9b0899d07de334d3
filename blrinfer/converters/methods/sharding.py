"""Where tensor parallelism will cut a block's layers, by the scheme of Megatron-LM (Shoeybi et al., 2019).

A layer that gives the hidden state is cut along its inputs, and the layers that feed it along their outputs.
"""

from itertools import zip_longest

from torch import nn

from blrinfer.formats.grid import Shards
from blrinfer.models.layers import shape_of


def _members(height: int, consumed: int, hidden_size: int) -> tuple[int, ...]:
    """Return the sizes of the projections that one layer fuses, given how many inputs the next layer takes."""
    if height <= consumed:
        return (height,)
    if height == 2 * consumed and consumed > hidden_size:
        return consumed, consumed  # gate and up
    return 2 * consumed, height - consumed, height - consumed  # q, k and v, in halves of a channel


def plan_shards(block: nn.Module, groups: list[list[str]], hidden_size: int, count: int) -> dict[str, Shards]:
    """Return each layer's `count` shards, or none for a count of 1. The groups are in the order in which they run."""
    plan: dict[str, Shards] = {}
    shapes = [shape_of(block.get_submodule(group[0])) for group in groups]
    for group, (height, _), following in zip_longest(groups, shapes, shapes[1:]):
        if len(group) > 1:
            shards = Shards(count, 0)
        elif height == hidden_size:
            shards = Shards(count, 1)
        else:
            shards = Shards(count, 0, _members(height, following[1] if following else height, hidden_size))
        plan |= dict.fromkeys(group, shards)
    return plan if count > 1 else {}
