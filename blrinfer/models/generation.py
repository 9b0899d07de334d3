"""Generating text from a prompt, and streaming it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from blrinfer.errors import BlrinferError, explained, option
from blrinfer.models.graphs import replaying, static_cache
from blrinfer.models.layers import cache_keyword, check_tokens, context_length

# With fewer new tokens, the capture and the eager steps before it take most of the run.
_MIN_TOKENS_FOR_GRAPH = 8
_GREEDY_BELOW = 1e-6  # a temperature. Dividing by less can overflow


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


def chat_text(tokenizer: Any, messages: list[Any], to_answer: bool = False) -> str:
    with explained("the model's chat template refuses the messages"):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=to_answer, tokenize=False)


def prompt_tokens(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    """Tokenize a prompt to [1, length]. With `chat`, it becomes a user's message in the model's chat template."""
    with explained("the prompt is not valid UTF-8"):
        prompt.encode()
    if chat:
        if not tokenizer.chat_template:
            raise BlrinferError("this model has no chat template; drop --chat, or use its instruct version")
        prompt = chat_text(tokenizer, [{"role": "user", "content": prompt}], to_answer=True)
    if not (tokens := tokenizer(prompt, add_special_tokens=not chat, verbose=False)["input_ids"]):
        raise BlrinferError("the prompt is empty; give --prompt some text")
    return torch.tensor([tokens])


def generate(model: Any, prompt: Tensor, max_new_tokens: int, **options: Any) -> Tensor:
    """Call the model's `generate` on unpadded prompts, decoding from a CUDA graph where possible."""
    prompt, length, limit = (prompt.to(model.device), prompt.shape[1] + max_new_tokens, context_length(model.config))
    if limit and length > limit:
        raise BlrinferError(
            f"a prompt of {prompt.shape[1]} tokens and {max_new_tokens} new ones exceed the model's context of "
            f"{limit}; shorten the prompt or lower {option('max_new_tokens')}"
        )
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": max_new_tokens}
    cache = static_cache(model, length) if max_new_tokens >= _MIN_TOKENS_FOR_GRAPH else None
    if cache is None:
        return model.generate(prompt, **options)
    options |= {cache_keyword(model): cache, "cache_implementation": None, "disable_compile": True}
    patched = vars(model).get("forward")
    with torch.cuda.device(model.device):
        model.forward = replaying(model.forward)
        try:
            return model.generate(prompt, **options)
        finally:
            del model.forward  # its own bound method would be a cycle, and keep a deleted model on the GPU
            if patched is not None:
                model.forward = patched


def stream(
    model: Any, tokenizer: Any, prompt: Tensor, max_new_tokens: int, temperature: float, write: Callable[[str], object]
) -> None:
    """Stream one completion to `write`. Temperature 0 is greedy whatever the generation config; its stops apply."""
    check_tokens(model, prompt)
    options = {"do_sample": True, "temperature": temperature} if temperature >= _GREEDY_BELOW else {"do_sample": False}
    options |= {"num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "tokenizer": tokenizer}
    generate(model, prompt, max_new_tokens, streamer=_Streamer(tokenizer, write), **options)
