"""Generating text from a prompt, and streaming it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from blrinfer.errors import BlrinferError, explained, option
from blrinfer.models.examples import call
from blrinfer.models.graphs import generate_with, static_cache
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


def chat_text(tokenizer: Any, messages: list[Any], to_answer: bool = False) -> str:
    with explained("the model's chat template refuses the messages"):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=to_answer, tokenize=False)


def _tokens(tokenizer: Any, text: str, **options: Any) -> Tensor:
    with explained("the prompt is not valid UTF-8"):
        text.encode()
    if not (tokens := tokenizer(text, verbose=False, **options)["input_ids"]):
        raise BlrinferError("the prompt is empty; give --prompt some text")
    return torch.tensor([tokens])


def chat_tokens(tokenizer: Any, messages: list[Any]) -> Tensor:
    """Tokenize messages that await an answer to [1, length], in the model's chat template."""
    return _tokens(tokenizer, chat_text(tokenizer, messages, to_answer=True), add_special_tokens=False)


def prompt_tokens(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    """Tokenize a prompt to [1, length]. With `chat`, it becomes a user's message in the model's chat template."""
    if chat and not tokenizer.chat_template:
        raise BlrinferError("this model has no chat template; drop --chat, or use its instruct version")
    return chat_tokens(tokenizer, [{"role": "user", "content": prompt}]) if chat else _tokens(tokenizer, prompt)


def image_prompt(processor: Any, prompt: str, images: Sequence[Any]) -> dict[str, Tensor]:
    """Return a vision-language model's inputs for one message of a user: the images, and then the text."""
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    with explained("the model's processor refuses the message"):
        return dict(processor.apply_chat_template([{"role": "user", "content": content}], **options))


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
