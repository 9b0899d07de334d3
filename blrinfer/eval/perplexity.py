"""Perplexity of stored models, which need not fit the device: many windows go through a block before the next."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blrinfer.data.text import WIKITEXT, leading_bos, read_windows, source_name, window_length
from blrinfer.distributed import SINGLE_PROCESS, ProcessGroup, process_group
from blrinfer.errors import BlrinferError, option
from blrinfer.eval.scores import ROWS_AT_ONCE, Scores, evaluate, windows_at_once
from blrinfer.integrations.peft.adapters import open_adapted, with_adapter
from blrinfer.models.adapter import require_blockwise
from blrinfer.models.checkpoint.load import load_config, load_to_run, load_tokenizer
from blrinfer.models.checkpoint.schema import METHOD, quantization_method
from blrinfer.models.devices import pick_device
from blrinfer.models.footprint import Footprint, footprint
from blrinfer.models.layers import check_tokens
from blrinfer.models.memory import LIBRARY_BYTES, MemoryBudget, enforcing, memory_budget
from blrinfer.models.streaming import StreamedModel
from blrinfer.progress import track

_BATCH_TOKENS = 4096
_MOST_STREAM_BYTES = 2**28


def _working_bytes(size: Footprint, tokens: int) -> int:
    """Return the memory for that many tokens' logits, plus the larger of a block's work and that of the losses."""
    unpacked = 2 * max(map(math.prod, size.layers))
    block = (max(tokens, _BATCH_TOKENS) * (4 * size.widest + 12 * size.hidden) + unpacked) * size.itemsize
    return tokens * size.vocabulary * size.itemsize + max(block, 12 * min(tokens, ROWS_AT_ONCE) * size.vocabulary)


def least_bytes(sizes: Sequence[Footprint], length: int) -> int:
    """Return the least device memory in which a model, or a model and its baseline, can be evaluated."""
    own = sum(
        size.end_bytes + 2 * length * size.hidden * size.itemsize + _working_bytes(size, length) for size in sizes
    )
    return LIBRARY_BYTES + own + max(size.block_bytes for size in sizes)


@torch.no_grad()
def evaluate_within(
    memory: MemoryBudget,
    models: Sequence[StreamedModel],
    windows: Tensor,
    progress: bool = False,
    processes: ProcessGroup = SINGLE_PROCESS,
) -> dict[str, float]:
    """Score a model and perhaps a baseline within the budget. Only a model on its own is ever whole on the device."""
    device, length, first = memory.device, windows.shape[1], models[0]
    sizes = [footprint(model.meta_model, device) for model in models]
    needed = least_bytes(sizes, length)
    memory.require(needed, "evaluation", f"; a smaller {option('seq_len')} needs less")
    whole = LIBRARY_BYTES + sizes[0].bytes + 2 * _working_bytes(sizes[0], windows_at_once(first, length) * length)
    if len(models) == 1 and whole <= memory.bytes:
        return evaluate(first.on(device, len(first.blocks)), windows, None, progress, processes)

    for model in models:
        check_tokens(model.meta_model, windows)
    # A baseline answers for a model of its own architecture, whose kernels then need not compile for the probe.
    keys = [(type(model.meta_model), len(model.blocks)) for model in models]
    kinds = {key: require_blockwise(model, device) for key, model in dict(zip(keys, models, strict=True)).items()}
    a_window = length * max(size.hidden * size.itemsize for size in sizes)
    together = 1 + int(min(_MOST_STREAM_BYTES, (memory.bytes - needed) / 6) // a_window)
    batch_size = max(1, _BATCH_TOKENS // length)
    adapters = [kinds[key](model, device, windows, batch_size) for key, model in zip(keys, models, strict=True)]
    scores = Scores()
    for tokens in track(list(filter(len, processes.shard(windows).split(together))), "Evaluating", progress):
        streams = [(adapter, adapter.through_blocks(tokens)) for adapter in adapters]
        for number, window in enumerate(tokens.split(1)):
            scores.add(window, *(adapter.outputs([number], stream[number])[0] for adapter, stream in streams))
    return scores.result(processes)


def _scored(
    names: list[str], adapter: Path | None, windows: Tensor, memory: MemoryBudget, processes: ProcessGroup
) -> dict[str, float]:
    with enforcing(memory), ExitStack() as stack:
        if all(quantization_method(load_config(name)) in (None, METHOD) for name in names):
            models = [stack.enter_context(open_adapted(*pair)) for pair in zip(names, (adapter, None), strict=False)]
            return evaluate_within(memory, models, windows, processes.is_main, processes)
        # The layers of other quantizers cannot be read a block at a time.
        model, baseline, *_ = *(load_to_run(name, memory.device) for name in names), None
        return evaluate(with_adapter(model, adapter), windows, baseline, processes.is_main, processes)


def measure(
    model: str,
    text: str | None,
    seq_len: int | None = None,
    max_windows: int | None = None,
    baseline: str | None = None,
    device: str | None = None,
    cap: int | None = None,
    adapter: Path | None = None,
) -> dict[str, Any] | None:
    """Return a stored model's perplexity in the main process, and None in the others. `cap` is on device memory.

    Without `text` it follows the papers' protocol: WikiText-2's test split, with the tokenizer's special tokens.
    """
    where, tokenizer = pick_device(device), load_tokenizer(model)
    length = min(window_length(load_config(name), seq_len, 2048) for name in filter(None, (model, baseline)))
    if baseline and load_tokenizer(baseline).get_vocab() != tokenizer.get_vocab():
        raise BlrinferError(f"{baseline} has another tokenizer than {model}, so they cannot be compared")
    source, special = (WIKITEXT, True) if text is None else (text, False)
    windows, whole = read_windows(source, "test", "--text", tokenizer, length, max_windows, special)
    scored = windows[:max_windows]
    with process_group(where) as (processes, where):
        result = _scored(list(filter(None, (model, baseline))), adapter, scored, memory_budget(where, cap), processes)
    if not processes.is_main:
        return None
    tokens = "with BOS at the start of each window" if leading_bos(tokenizer) else "without special tokens"
    protocol = (
        f"{source_name(source)} as one string, {'with special tokens' if special else tokens}, "
        f"{len(scored)} of {'' if whole else 'over '}{len(windows)} non-overlapping windows of {length}"
    )
    return {**result, "model": model, "baseline": baseline, "seq_len": length, "protocol": protocol}
