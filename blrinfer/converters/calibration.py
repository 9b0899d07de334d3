"""The windows of tokens that the converter works on: sampled from the model itself, or cut from a text."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.converters.sampling import bare_prompts, sample
from blrinfer.converters.settings import Settings
from blrinfer.errors import BlrinferError
from blrinfer.eval.text import read_text, window_length, windows_of


class Windows(NamedTuple):
    """Both are [windows, length]. The held-out ones serve only to measure the result."""

    calibration: Tensor
    held_out: Tensor


def from_text(source: str, tokenizer: Any, count: int, length: int, seed: int, flag: str) -> Tensor:
    """Up to `count` of a text's windows, in random order."""
    if tokenizer is None:
        raise BlrinferError("reading text needs the model's tokenizer; pass it as tokenizer=")
    windows = windows_of(read_text(source, "train", flag), tokenizer, length)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))[:count]]


def gather(model: Any, tokenizer: Any, settings: Settings, progress: bool) -> Windows:
    on_cpu = model.device.type == "cpu"
    length = window_length(model.config, settings.seq_len, 512 if on_cpu else 1024)
    count = settings.samples or (32 if on_cpu else 128)
    held_out = max(1, min(8, count // 8))
    if settings.calibration in ("self", "none"):
        count = count if settings.calibration == "self" else 0
        windows = sample(model, bare_prompts(model, tokenizer, count + held_out), length, settings.seed, progress)
    else:
        windows = from_text(settings.calibration, tokenizer, count + held_out, length, settings.seed, "--calibration")
        needed = count + 1 if settings.samples else 2
        if len(windows) < needed:
            raise BlrinferError(
                f"{settings.calibration} fills {len(windows)} windows of {length} tokens, and {needed} are needed, "
                "one of them to hold out; give more text, or a smaller --samples or --seq-len"
            )
        count = min(count, len(windows) - 1) if settings.samples else min(count, len(windows) * 16 // 17)
    return Windows(windows[:count], windows[count:])
