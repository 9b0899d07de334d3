"""Sampling many windows of text from a model at once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import DynamicCache, DynamicLayer

from blrinfer.eval.quality import ROWS_AT_ONCE
from blrinfer.models.memory import room_on
from blrinfer.models.walk import cache_keyword
from blrinfer.progress import track
from blrinfer.team import ALONE, Team

HOST_CACHE_BYTES = 4 * 2**30


class _ReservedLayer(DynamicLayer):
    """A cache layer that grows within room that it takes once. Growing by copies would be most of a step's traffic."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._rooms = [new.new_empty(*new.shape[:2], self._length, new.shape[3]) for new in (keys, values)]
        end = start + keys.shape[2]
        for room, new in zip(self._rooms, (keys, values), strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values


def _new_cache(model: Any, length: int) -> DynamicCache:
    cache = DynamicCache(config=model.config)
    cache.layers = [_ReservedLayer(length) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


def _first_token(model: Any, tokenizer: Any) -> int:
    for owner in (tokenizer, model.config.get_text_config()):
        for name in ("bos_token_id", "eos_token_id"):
            token = getattr(owner, name, None)
            token = token[0] if isinstance(token, list) else token
            if token is not None and token < model.get_input_embeddings().num_embeddings:
                return token
    # Without them a text starts after a line's end. Any other token would serve, as one in a window of hundreds.
    newline = [] if tokenizer is None else tokenizer("\n", add_special_tokens=False)["input_ids"]
    return newline[0] if newline else 0


def sequence_bytes(config: Any, itemsize: int, length: int) -> int:
    """Of one sequence's cache and logits."""
    config = config.get_text_config()
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = 2 * head_size * (getattr(config, "num_key_value_heads", None) or heads)
    return (length * width * config.num_hidden_layers + 2 * config.vocab_size + 16 * config.hidden_size) * itemsize


def _batch_size(model: Any, length: int) -> int:
    """As many sequences as there is room for: a step reads all weights, whatever its batch."""
    room = room_on(model.device).bytes / 2 if model.device.type == "cuda" else HOST_CACHE_BYTES
    return max(1, int(room // sequence_bytes(model.config, model.dtype.itemsize, length)))


def bare_prompts(model: Any, tokenizer: Any, count: int) -> Tensor:
    """Prompts [count, 1] that say only that a text begins."""
    return torch.full((count, 1), _first_token(model, tokenizer))


def _drawn(logits: Tensor, draws: Tensor) -> Tensor:
    totals = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
    return torch.searchsorted(totals, draws[:, None] * totals[:, -1:])[:, 0].clamp(max=totals.shape[1] - 1)


# Not cuDNN's attention, which makes a new plan for each length of the cache and triples the time of a step.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
@torch.no_grad()
def sample(
    model: Any, prompts: Tensor, length: int, seed: int, progress: bool, size: int | None = None, team: Team = ALONE
) -> Tensor:
    """Continue prompts: [count, given] to [count, length] at temperature 1, running on through ends of text.

    Each process takes its share of them, `size` at a time, and all get the whole result.
    """
    # All the randomness is drawn first, so the text depends neither on the batch nor on the team.
    draws = torch.rand(len(prompts), length, generator=torch.Generator().manual_seed(seed))
    draws, prompts = team.share(draws).to(model.device), team.share(prompts)
    count, given = prompts.shape
    tokens = torch.nn.functional.pad(prompts, (0, length - given)).to(model.device)
    size, keyword = size or _batch_size(model, length), cache_keyword(model)
    steps = [(start, position) for start in range(0, count, size) for position in range(given, length)]
    for start, position in track(steps, "Sampling text", progress):
        if position == given:
            cache, seen = _new_cache(model, length), 0
        rows = slice(start, start + size)
        new, seen = tokens[rows, seen:position], position
        logits = model(input_ids=new, use_cache=True, logits_to_keep=1, **{keyword: cache}).logits[:, -1]
        parts = map(_drawn, logits.split(ROWS_AT_ONCE), draws[rows, position].split(ROWS_AT_ONCE))
        tokens[rows, position] = torch.cat(list(parts))
    return torch.tensor(team.joined(tokens.tolist()))
