"""The windows that a recovery trains on: the user's text, and text that the teacher samples."""

import sys
from typing import Any

import torch
from accelerate import Accelerator

from blrinfer.converters.calibration import Windows, bare_prompts, from_text, sample
from blrinfer.converters.recovery.settings import Recovery
from blrinfer.errors import BlrinferError

_HELD_OUT = 16
_PROMPT_TOKENS = 32
# Keeps the sampled text apart from what `compress` sampled, and calibrated on, under the same seed.
_SEED_OFFSET = 2**32


def gather(
    teacher: Any, tokenizer: Any, settings: Recovery, length: int, wanted: int, accelerator: Accelerator
) -> Windows:
    """By default the teacher samples what the text lacks of `wanted` windows. The processes share that work.

    It continues short excerpts of the user's text, so that what it writes is of the same kind.
    """
    if settings.text == "self":
        count = settings.samples or wanted
        held_out = max(1, min(_HELD_OUT, count // 8))
        own = torch.empty(0, length, dtype=torch.long)
        prompts = bare_prompts(teacher, tokenizer, held_out + count)
    else:
        own = from_text(settings.text, tokenizer, sys.maxsize, length, settings.seed, "--text")
        if len(own) < 2:
            raise BlrinferError(
                f"{settings.text} fills one window of {length} tokens, and another is needed to hold out; "
                "give more text or a smaller --seq-len"
            )
        held_out = max(1, min(_HELD_OUT, len(own) // 16))
        count = max(0, wanted - len(own) + held_out) if settings.samples is None else settings.samples
        excerpts = own[held_out:].flatten().unfold(0, min(_PROMPT_TOKENS, length // 2), 1)
        prompts = excerpts[
            torch.randint(len(excerpts), (count,), generator=torch.Generator().manual_seed(settings.seed))
        ]

    if len(prompts):
        processes, index = accelerator.num_processes, accelerator.process_index
        share = -(-len(prompts) // processes)
        mine = prompts[torch.arange(index * share, (index + 1) * share) % len(prompts)]
        sampled = sample(teacher, mine, length, settings.seed + _SEED_OFFSET + index, accelerator.is_main_process)
        own = torch.cat([own, accelerator.gather(sampled.to(accelerator.device)).cpu()[: len(prompts)]])
    return Windows(own[held_out:], own[:held_out])
