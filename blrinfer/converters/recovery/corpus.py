"""The windows that a recovery trains on: the user's text, and text that the teacher samples."""

from typing import Any

import torch
from accelerate import Accelerator

from blrinfer.converters.calibration import Windows, from_text
from blrinfer.converters.recovery.settings import Recovery
from blrinfer.converters.sampling import bare_prompts, sample
from blrinfer.errors import BlrinferError

_HELD_OUT = 16
# Continuations of a text come in pieces, several to a window. A cache has room for more short ones at once, they
# stay nearer to the text, and the text itself supplies long contexts.
_PIECE_TOKENS = 256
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
        own, pieces = torch.empty(0, length, dtype=torch.long), 1
        prompts = bare_prompts(teacher, tokenizer, held_out + count)
    else:
        # `compress` calibrates on the start of this order, and the model is too good there. So hold out its end.
        own = from_text(settings.text, tokenizer, 2 * wanted + _HELD_OUT, length, settings.seed, "--text").flip(0)
        if len(own) < 2:
            raise BlrinferError(
                f"{settings.text} fills one window of {length} tokens, and another is needed to hold out; "
                "give more text or a smaller --seq-len"
            )
        held_out = max(1, min(_HELD_OUT, len(own) // 16))
        count = max(0, wanted - len(own) + held_out) if settings.samples is None else settings.samples
        pieces = -(-length // _PIECE_TOKENS)
        excerpts = own[held_out:].flatten().unfold(0, max(1, length // pieces // 4), 1)
        generator = torch.Generator().manual_seed(settings.seed)
        prompts = excerpts[torch.randint(len(excerpts), (count * pieces,), generator=generator)]

    if len(prompts):
        processes, index = accelerator.num_processes, accelerator.process_index
        share = -(-len(prompts) // processes)
        mine = prompts[torch.arange(index * share, (index + 1) * share) % len(prompts)]
        seed = settings.seed + _SEED_OFFSET + index
        sampled = sample(teacher, mine, -(-length // pieces), seed, accelerator.is_main_process)
        sampled = accelerator.gather(sampled.to(accelerator.device)).cpu()[: len(prompts)]
        own = torch.cat([own, sampled.view(len(prompts) // pieces, -1)[:, :length]])
    return Windows(own[held_out:], own[:held_out])
