"""The windows of tokens that the converter works on: sampled from the model itself, or cut from a text."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.converters.planning import Plan
from blrinfer.converters.sampling import bare_prompts, sample
from blrinfer.converters.settings import Settings
from blrinfer.data.text import read_windows
from blrinfer.distributed import ProcessGroup
from blrinfer.errors import BlrinferError
from blrinfer.models.layers import check_tokens
from blrinfer.models.streaming import StreamedModel
from blrinfer.progress import say

_POOL = 4  # windows to choose from, for each that is needed
_COSTLY_TEXT = 256  # tokens. Sampled texts that are shorter add over 1% to the perplexity


class Windows(NamedTuple):
    """Both are [windows, length]. The held-out ones serve only to measure the result."""

    calibration: Tensor
    held_out: Tensor


def from_text(source: str, tokenizer: Any, enough: int, length: int, seed: int, flag: str) -> Tensor:
    """A text's windows in random order. Of a long text, only as much is read as gives `enough`."""
    if tokenizer is None:
        raise BlrinferError("reading text needs the model's tokenizer; pass it as tokenizer=")
    windows = read_windows(source, "train", flag, tokenizer, length, enough).windows
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))]


def _sampled(
    model: StreamedModel, tokenizer: Any, plan: Plan, seed: int, processes: ProcessGroup, progress: bool
) -> Tensor:
    """A window may be several short texts, one after another."""
    (resident, piece, batch), count = plan.sampling, plan.samples + plan.held_out
    pieces = -(-plan.length // piece)
    advice = ". That costs quality, which a --calibration text would keep" if piece < _COSTLY_TEXT else ""
    say(f"To save memory and time, the model samples texts of {piece} tokens{advice}", progress and pieces > 1)
    prompts = bare_prompts(model.meta_model, tokenizer, count * pieces)
    texts = sample(model.on(plan.memory.device, resident), prompts, piece, seed, progress, batch, processes)
    return texts.view(count, -1)[:, : plan.length]


def gather(
    model: StreamedModel, tokenizer: Any, settings: Settings, plan: Plan, processes: ProcessGroup, progress: bool
) -> Windows:
    count, held_out, length = plan.samples, plan.held_out, plan.length
    if settings.calibration in ("self", "none"):
        windows = _sampled(model, tokenizer, plan, settings.seed, processes, progress)
    else:
        windows = from_text(settings.calibration, tokenizer, _POOL * count, length, settings.seed, "--calibration")
        check_tokens(model.meta_model, windows := windows[: count + held_out])
        needed = count + 1 if settings.samples else 2
        if len(windows) < needed:
            raise BlrinferError(
                f"{settings.calibration} fills {len(windows)} windows of {length} tokens, and {needed} are needed, "
                "one of them to hold out; give more text, or a smaller --samples or --seq-len"
            )
        count = min(count, len(windows) - 1) if settings.samples else min(count, len(windows) * 16 // 17)
    return Windows(windows[:count], windows[count:])
