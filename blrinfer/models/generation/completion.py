"""Generating text from a prompt, and streaming it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from blrinfer.errors import BlrinferError, option
from blrinfer.models.examples import call
from blrinfer.models.generation.graphs import generate_with, static_cache
from blrinfer.models.layers import check_tokens, context_length

# With fewer new tokens, the capture and the eager steps before it take most of the run.
_MIN_TOKENS_FOR_GRAPH = 8
_GREEDY_BELOW = 1e-6  # a temperature. Dividing by less can overflow
_SAMPLING = {"temperature", "top_p", "top_k", "min_p"}


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


def generate(model: Any, prompt: Tensor, max_new_tokens: int, **options: Any) -> Tensor:
    """Call the model's `generate` on unpadded prompts, decoding from a CUDA graph where possible."""
    prompt, length, limit = (prompt.to(model.device), prompt.shape[1] + max_new_tokens, context_length(model.config))
    if limit and length > limit:
        raise BlrinferError(
            f"a prompt of {prompt.shape[1]} tokens and {max_new_tokens} new ones exceed the model's context of "
            f"{limit}; shorten the prompt or lower {option('max_new_tokens')}"
        )
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": max_new_tokens}
    replays = max_new_tokens >= _MIN_TOKENS_FOR_GRAPH and "pixel_values" not in options
    cache = static_cache(model, length) if replays else None
    return generate_with(model, cache, prompt, **options)


def streaming_options(tokenizer: Any, write: Callable[[str], object], **sampling: float | None) -> dict[str, Any]:
    """Return the keywords with which `generate` streams one completion to `write`.

    A `sampling` setting of None is the generation config's. Temperature 0 is greedy whatever that says.
    """
    options: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if options.get("temperature", 1) < _GREEDY_BELOW:
        options = {name: options[name] for name in options.keys() - _SAMPLING} | {"do_sample": False}
    elif options.keys() & _SAMPLING:
        options["do_sample"] = True
    one = {"num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0}
    return options | one | {"tokenizer": tokenizer, "streamer": _Streamer(tokenizer, write)}


def stream(
    model: Any,
    tokenizer: Any,
    prompt: Tensor,
    max_new_tokens: int,
    temperature: float,
    write: Callable[[str], object],
    **inputs: Any,
) -> None:
    """Stream one completion to `write`. The stops of the model's generation config apply.

    `inputs` are what a processor gives beside the prompt's tokens, such as the pixels of images.
    """
    check_tokens(model, prompt)
    options = streaming_options(tokenizer, write, temperature=temperature)
    call(partial(generate, model, prompt, max_new_tokens, **options), inputs, model.device, model.dtype)
