"""Perplexity of a stored model, by a protocol that the result names."""

from typing import Any

from blrinfer.errors import BlrinferError
from blrinfer.eval.quality import evaluate
from blrinfer.eval.text import WIKITEXT, read_text, source_name, window_length, windows_of
from blrinfer.models.checkpoint import load_config, load_to_run, load_tokenizer
from blrinfer.models.devices import pick_device


def measure(
    model: str,
    text: str | None,
    seq_len: int | None = None,
    max_windows: int | None = None,
    baseline: str | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Without `text`, by the papers' protocol: WikiText-2's test split, with the tokenizer's special tokens."""
    where, tokenizer = pick_device(device), load_tokenizer(model)
    length = min(window_length(load_config(name), seq_len, 2048) for name in filter(None, (model, baseline)))
    if baseline and load_tokenizer(baseline).get_vocab() != tokenizer.get_vocab():
        raise BlrinferError(f"{baseline} has another tokenizer than {model}, so they cannot be compared")
    source, special = (WIKITEXT, True) if text is None else (text, False)
    windows = windows_of(read_text(source, "test", "--text"), tokenizer, length, special)
    scored = windows[:max_windows]
    result = evaluate(load_to_run(model, where), scored, load_to_run(baseline, where) if baseline else None, True)
    protocol = (
        f"{source_name(source)} as one string, {'with' if special else 'without'} special tokens, "
        f"{len(scored)} of {len(windows)} non-overlapping windows of {length}"
    )
    return {**result, "model": model, "baseline": baseline, "seq_len": length, "protocol": protocol}
