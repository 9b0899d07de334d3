"""A conversation of many turns, which keeps its KV cache between them."""

from collections.abc import Callable, Sequence
from functools import partial
from threading import Event
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from blrinfer.errors import BlrinferError, option
from blrinfer.models.examples import call
from blrinfer.models.generation.completion import streaming_options
from blrinfer.models.generation.graphs import generate_with, static_cache
from blrinfer.models.generation.prompts import Messages, chat_inputs
from blrinfer.models.layers import cache_keyword, check_tokens, context_length

_ANSWER_SHARE = 0.25  # of the context: old turns give way when they would leave an answer less
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer)  # a recurrent state cannot be resumed


def _common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())


class Conversation:
    """Answers one message after another. `sampling` has keywords of `generate`, and `notify` takes notices.

    With `images`, the `preprocessor` is a processor, and else a tokenizer. Setting `interrupted` ends the answer at its
    next token.
    """

    def __init__(
        self,
        model: Any,
        preprocessor: Any,
        system: str | None,
        images: Sequence[Any],
        max_new_tokens: int,
        sampling: dict[str, Any],
        notify: Callable[[str], object],
    ) -> None:
        self._model, self._preprocessor, self._images = model, preprocessor, images
        self._tokenizer = preprocessor.tokenizer if images else preprocessor
        self._sampling, self._notify = sampling, notify
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._max_new_tokens, self._context = max_new_tokens, context_length(model.config) or 2**62
        self.interrupted = Event()
        self.clear()
        self._fitting("Hello")  # a system prompt that the template or the context refuses must fail now

    def clear(self) -> None:
        """Forget all but the system prompt and the images."""
        self.turns: Messages = []
        self._cache: Any = None
        self._cached = torch.empty(0, dtype=torch.long)  # the tokens whose keys and values the cache holds

    def _fitting(self, message: str) -> tuple[Messages, dict[str, Tensor]]:
        """Return the latest turns that leave room for an answer, this message last, and the model's inputs."""
        turns = [*self.turns, {"role": "user", "content": message}]
        most = self._context - min(self._max_new_tokens, int(_ANSWER_SHARE * self._context))
        while True:
            inputs = chat_inputs(self._preprocessor, [*self._system, *turns], self._images)
            if (length := inputs["input_ids"].shape[1]) <= most or len(turns) == 1:
                break
            del turns[:2]
        if length >= self._context:
            parts = ["the system prompt"] * bool(self._system) + ["the images"] * bool(self._images)
            what = f"{', '.join(parts)} and this message take" if parts else "this message takes"
            raise BlrinferError(f"{what} {length} tokens, and the model's context is {self._context}")
        check_tokens(self._model, inputs["input_ids"])
        return turns, inputs

    def _cache_for(self, tokens: Tensor, length: int) -> Any:
        """Return a cache, or None, that holds as much of the prompt as is known, and can grow to `length` tokens.

        A template may rewrite earlier turns, and an answer may tokenize in another way, so the prompt can part from
        what was cached at any place.
        """
        old, cached, self._cache = self._cache, self._cached, None
        new, common = static_cache(self._model, length), _common_length(cached, tokens[:-1])
        layers = getattr(old, "layers", [None])
        if not common or any(type(layer) not in _ATTENTION_LAYERS for layer in layers):
            return new
        if new is None and common == len(cached) and isinstance(old, DynamicCache):
            return old
        if any(layer.keys.shape[2] < len(cached) for layer in layers):  # a sliding window has dropped the start
            return new
        new = DynamicCache(config=self._model.config) if new is None else new
        for number in range(len(layers)):
            layer, layers[number] = layers[number], None  # so that only one layer is held twice
            new.update(layer.keys[:, :, :common], layer.values[:, :, :common], number)
        return new

    def answer(self, message: str, write: Callable[[str], object]) -> None:
        """Stream the answer to a message, and remember both. A message that is refused changes nothing."""
        turns, inputs = self._fitting(message)
        tokens = inputs["input_ids"][0]
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            count = "exchange is" if dropped == 1 else f"{dropped} exchanges are"
            self._notify(f"The context of {self._context} tokens is full, so the oldest {count} forgotten.")
        room = min(self._max_new_tokens, self._context - len(tokens))
        # Each architecture places images in its own way, and takes them only with the whole prompt.
        cache = None if self._images else self._cache_for(tokens, len(tokens) + room)
        options = streaming_options(self._tokenizer, write, **self._sampling)
        options |= {"max_new_tokens": room, "stopping_criteria": [lambda *_, **__: self.interrupted.is_set()]}
        generate = partial(generate_with, self._model, cache, return_dict_in_generate=True, **options)
        self.interrupted.clear()
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        output = call(generate, inputs, self._model.device, self._model.dtype)
        sequence = output.sequences[0].cpu()
        if not self._images:
            self._cache, self._cached = output.get(cache_keyword(self._model)), sequence[:-1]
        text = self._tokenizer.decode(sequence[len(tokens) :], skip_special_tokens=True)
        self.turns = [*turns, {"role": "assistant", "content": text}]
        write("\n")
        if len(sequence) == len(tokens) + room and int(sequence[-1]) not in self._tokenizer.all_special_ids:
            full = room < self._max_new_tokens
            limit = "the end of the context" if full else option("max_new_tokens", room)
            self._notify(f"The answer was cut off at {limit}.")
