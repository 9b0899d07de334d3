"""Sampling many windows of text from a model at once."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from blrinfer.converters.calibration.decoding import stepper
from blrinfer.converters.context import Run
from blrinfer.eval.scores import ROWS_AT_ONCE
from blrinfer.models.footprint import cached_values
from blrinfer.models.memory import memory_budget

HOST_CACHE_BYTES = 4 * 2**30


def _first_token(model: Any, tokenizer: Any) -> int:
    """Return the token that starts a text. Its embedding is never zero, as norms would make its gradient overflow."""
    owners, rows = (tokenizer, model.config.get_text_config()), model.get_input_embeddings().weight
    marks = [getattr(owner, name, None) for owner in owners for name in ("bos_token_id", "eos_token_id")]
    # Without them a text starts after a line's end. Any other token would serve, as one in a window of hundreds.
    marks.append(None if tokenizer is None else tokenizer("\n", add_special_tokens=False)["input_ids"])
    tokens = chain(*(mark[:1] if isinstance(mark, list) else [mark] for mark in marks), range(len(rows)))
    return next((token for token in tokens if token is not None and token < len(rows) and rows[token].any()), 0)


def sequence_bytes(config: Any, itemsize: int, length: int) -> int:
    """Return the bytes of one sequence's cache and logits."""
    config = config.get_text_config()
    cache = sum(cached_values(block, length) for block in config.per_layer_config)
    return (cache + 2 * config.vocab_size + 16 * config.hidden_size) * itemsize


def _batch_size(model: Any, length: int) -> int:
    """Return as many sequences as there is room for: a step reads all weights, whatever its batch."""
    memory = memory_budget(model.device).bytes / 2 if model.device.type == "cuda" else HOST_CACHE_BYTES
    return max(1, int(memory // sequence_bytes(model.config, model.dtype.itemsize, length)))


def bare_prompts(model: Any, tokenizer: Any, count: int) -> Tensor:
    """Return prompts [count, 1] that say only that a text begins."""
    return torch.full((count, 1), _first_token(model, tokenizer))


def _drawn(logits: Tensor, draws: Tensor) -> Tensor:
    totals = logits.softmax(-1, dtype=torch.float32).cumsum(-1)
    return torch.searchsorted(totals, draws[:, None] * totals[:, -1:])[:, 0].clamp(max=totals.shape[1] - 1)


# Not cuDNN's attention, which makes a new plan for each length of the cache and triples the time of a step.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
@torch.no_grad()
def sample(run: Run, model: Any, prompts: Tensor, length: int, seed: int, size: int | None = None) -> Tensor:
    """Continue prompts: [count, given] to [count, length] at temperature 1, running on through ends of text.

    Each process takes its shard of them, `size` at a time, and all get the whole result.
    """
    # All the randomness is drawn first, so the text depends neither on the batch nor on the number of processes.
    draws = torch.rand(len(prompts), length, generator=torch.Generator().manual_seed(seed))
    draws, prompts = run.processes.shard(draws).to(model.device), run.processes.shard(prompts)
    count, given = prompts.shape
    tokens = torch.nn.functional.pad(prompts, (0, length - given)).to(model.device)
    size = min(max(1, count), size or _batch_size(model, length))
    steps = [(start, position) for start in range(0, count, size) for position in range(given, length)]
    with stepper(model, size, length) as step:
        for start, position in run.track(steps, "Sampling text"):
            rows, begins = slice(start, start + size), position == given
            logits = step(tokens[rows, 0 if begins else position - 1 : position], begins)
            parts = map(_drawn, logits.split(ROWS_AT_ONCE), draws[rows, position].split(ROWS_AT_ONCE))
            tokens[rows, position] = torch.cat(list(parts))
    return torch.tensor(run.processes.unshard(tokens.tolist()))
