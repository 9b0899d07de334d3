"""Scoring models that need not fit the device: many windows go through one block before the next is read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from blrinfer.eval.quality import ROWS_AT_ONCE, Scores, evaluate, windows_at_once
from blrinfer.models.blockwise import Blockwise, require_blockwise
from blrinfer.models.footprint import Footprint, footprint
from blrinfer.models.memory import LIBRARY_BYTES, Room
from blrinfer.models.streaming import Streamed
from blrinfer.models.walk import check_tokens
from blrinfer.progress import track
from blrinfer.team import ALONE, Team

_BATCH_TOKENS = 4096
_MOST_STREAM_BYTES = 2**28


def _working_bytes(size: Footprint, tokens: int) -> int:
    """Beside the weights: the logits of that many tokens, and the larger of a block's work and that of the losses."""
    unpacked = 2 * max(map(math.prod, size.layers))
    block = (max(tokens, _BATCH_TOKENS) * (4 * size.widest + 12 * size.hidden) + unpacked) * size.itemsize
    return tokens * size.vocabulary * size.itemsize + max(block, 12 * min(tokens, ROWS_AT_ONCE) * size.vocabulary)


def least_bytes(sizes: Sequence[Footprint], length: int) -> int:
    """For a model, or a model and its baseline."""
    own = sum(
        size.end_bytes + 2 * length * size.hidden * size.itemsize + _working_bytes(size, length) for size in sizes
    )
    return LIBRARY_BYTES + own + max(size.block_bytes for size in sizes)


@torch.no_grad()
def evaluate_within(
    room: Room, models: Sequence[Streamed], windows: Tensor, progress: bool = False, team: Team = ALONE
) -> dict[str, float]:
    """`evaluate`, for a model and perhaps a baseline. The device holds a model whole only if it is the one alone."""
    device, length, first = room.device, windows.shape[1], models[0]
    sizes = [footprint(model.outline, device) for model in models]
    needed = least_bytes(sizes, length)
    room.require(needed, "evaluation", "; a smaller --seq-len needs less")
    whole = LIBRARY_BYTES + sizes[0].bytes + 2 * _working_bytes(sizes[0], windows_at_once(first, length) * length)
    if len(models) == 1 and whole <= room.bytes:
        return evaluate(first.on(device, len(first.blocks)), windows, None, progress, team)

    for model in models:
        check_tokens(model.outline, windows)
    # A baseline answers for a model of its own architecture, whose kernels then need not compile for the probe.
    for model in {(type(model.outline), len(model.blocks)): model for model in models}.values():
        require_blockwise(model, device)
    a_window = length * max(size.hidden * size.itemsize for size in sizes)
    together = 1 + int(min(_MOST_STREAM_BYTES, (room.bytes - needed) / 6) // a_window)
    runners, scores = [Blockwise(model, device, length, _BATCH_TOKENS, device) for model in models], Scores()
    for tokens in track(list(filter(len, team.share(windows).split(together))), "Evaluating", progress):
        streams = [runner.through_blocks(tokens).split(1) for runner in runners]
        for window, *lasts in zip(tokens.split(1), *streams, strict=True):
            scores.add(window, *(runner.logits(window, last) for runner, last in zip(runners, lasts, strict=True)))
    return scores.result(team)
