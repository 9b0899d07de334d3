"""The sampler's decode steps: replayed from a CUDA graph where that is possible, or else called one by one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer, StaticCache

from blrinfer.compat import using_attention
from blrinfer.converters.context import deterministic_mode
from blrinfer.errors import BlrinferError, option
from blrinfer.models.generation.graphs import known_to_replay, replaying, static_cache
from blrinfer.models.layers import cache_keyword

# From a batch's new tokens, and whether they begin its texts, to the next token's logits.
Step = Callable[[Tensor, bool], Tensor]

_MOST_REPLAYED = 256  # texts. A larger batch keeps the GPU busy, and a graph would read all of the cache at each step
_ATTENTION = "blrinfer_one_token"


class _ReservedLayer(DynamicLayer):
    """A cache layer that grows within room that it takes once. Growing by copies would be most of a step's traffic."""

    def __init__(self, begun: Any, length: int) -> None:
        super().__init__()
        self.lazy_initialization(begun.keys, begun.values)
        self._rooms = [old.new_empty(*old.shape[:2], length, old.shape[3]) for old in (begun.keys, begun.values)]
        self.update(begun.keys, begun.values)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        end = (start := self.get_seq_length()) + keys.shape[2]
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values


def _called(model: Any, length: int) -> Step:
    """Return a step that calls the model. It begins its cache itself, as it may have a kind of its own."""
    keyword, cache = cache_keyword(model), None

    def step(tokens: Tensor, begins: bool) -> Tensor:
        nonlocal cache
        cache = None if begins else cache
        output = model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{keyword: cache})
        if (cache := output.get(keyword)) is None:
            raise BlrinferError(
                f"{type(model).__name__} returns no cache, so sampling fails; give a {option('calibration')} text"
            )
        for number, layer in enumerate(getattr(cache, "layers", ()) if begins else ()):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                cache.layers[number] = _ReservedLayer(layer, length)
        return output.logits[:, -1]

    return step


def _one_token_attention(
    _: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float | None = None, **__: Any
) -> tuple[Tensor, None]:
    """Attend with heads that share keys as the tokens of one head. With a mask, transformers would copy the keys."""
    batch, heads, _length, size = query.shape
    folded = query.reshape(batch, key.shape[1], -1, size)
    output = nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=scaling)
    return output.reshape(batch, 1, heads, -1), None


@contextmanager
def _replayed(model: Any, cache: StaticCache, size: int) -> Iterator[Step]:
    """Yield a step that replays a CUDA graph. All batches share it, so the last is padded."""
    AttentionInterface.register(_ATTENTION, _one_token_attention)
    AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
    forward, caching = replaying(model.forward), {cache_keyword(model): cache, "use_cache": True}

    def step(tokens: Tensor, begins: bool) -> Tensor:
        if begins:
            cache.reset()
        padded = nn.functional.pad(tokens, (0, 0, 0, size - len(tokens)))
        attention = _ATTENTION if tokens.shape[1] == 1 else "sdpa"
        # A cache's writes never collide, and torch's deterministic mode would sort each of them.
        with deterministic_mode("default"), using_attention(model.config, attention):
            return forward(input_ids=padded, logits_to_keep=1, **caching).logits[: len(tokens), -1]

    with torch.cuda.device(model.device):
        yield step


def stepper(model: Any, size: int, length: int) -> AbstractContextManager[Step]:
    """Return the step for batches of up to `size` texts, which grow to `length` tokens."""
    # A block that is read at each call has a forward of its own.
    whole = not any("forward" in vars(module) for module in model.modules())
    suits = whole and size <= _MOST_REPLAYED and known_to_replay(model, length)
    if suits and (cache := static_cache(model, length)) is not None:
        return _replayed(model, cache, size)
    return nullcontext(_called(model, length))
