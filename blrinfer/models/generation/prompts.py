"""Turning a text, or the messages of a chat, into a model's inputs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from blrinfer.errors import BlrinferError, explained

Messages = list[dict[str, Any]]  # each with a role, and its content as one string


def _in_parts(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _rendered(tokenizer: Any, messages: Messages, to_answer: bool = False) -> str:
    with explained("the model's chat template refuses the messages"):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=to_answer, tokenize=False)


@lru_cache(maxsize=2)
def _needs_parts(tokenizer: Any, _template: str) -> bool:
    """Return whether the template shows only content that is a list of parts, as those of some vision models do."""
    probe, shown = [{"role": "user", "content": (word := "blrinfer")}], [False, False]
    for form, messages in enumerate((probe, _in_parts(probe))):
        with suppress(BlrinferError):
            shown[form] = word in _rendered(tokenizer, messages)
    return shown == [False, True]


def chat_text(tokenizer: Any, messages: Messages, to_answer: bool = False) -> str:
    in_parts = _needs_parts(tokenizer, str(tokenizer.chat_template))
    return _rendered(tokenizer, _in_parts(messages) if in_parts else messages, to_answer)


def _tokens(tokenizer: Any, text: str, **options: Any) -> Tensor:
    with explained("the prompt is not valid UTF-8"):
        text.encode()
    if not (tokens := tokenizer(text, verbose=False, **options)["input_ids"]):
        raise BlrinferError("the prompt is empty; give --prompt some text")
    return torch.tensor([tokens])


def chat_inputs(preprocessor: Any, messages: Messages, images: Sequence[Any] = ()) -> dict[str, Tensor]:
    """Return a model's inputs for messages that await an answer. `input_ids` is [1, length].

    Images go before the text of the user's first message. They need a processor, and text alone a tokenizer.
    """
    if not images:
        return {"input_ids": _tokens(preprocessor, chat_text(preprocessor, messages, True), add_special_tokens=False)}
    messages = _in_parts(messages)
    first = next(message for message in messages if message["role"] == "user")
    first["content"][:0] = ({"type": "image", "image": image} for image in images)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    with explained("the model's processor refuses the messages"):
        return dict(preprocessor.apply_chat_template(messages, **options))


def image_prompt(processor: Any, prompt: str, images: Sequence[Any]) -> dict[str, Tensor]:
    """Return a vision-language model's inputs for one message of a user."""
    return chat_inputs(processor, [{"role": "user", "content": prompt}], images)


def prompt_tokens(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    """Tokenize a prompt to [1, length]. With `chat`, it becomes a user's message in the model's chat template."""
    if not chat:
        return _tokens(tokenizer, prompt)
    if not tokenizer.chat_template:
        raise BlrinferError("this model has no chat template; drop --chat, or use its instruct version")
    return chat_inputs(tokenizer, [{"role": "user", "content": prompt}])["input_ids"]
