"""Perplexity of a stored model, by a protocol that the result names."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from blrinfer.errors import BlrinferError
from blrinfer.eval.capped import evaluate_within
from blrinfer.eval.quality import evaluate
from blrinfer.eval.text import WIKITEXT, read_windows, source_name, window_length
from blrinfer.models.checkpoint import load_config, load_to_run, load_tokenizer
from blrinfer.models.devices import pick_device
from blrinfer.models.memory import Room, held_to, room_on
from blrinfer.models.records import METHOD, quantization_method
from blrinfer.models.streaming import opened
from blrinfer.team import Team, launched


def _scored(names: list[str], windows: Tensor, room: Room, team: Team) -> dict[str, float]:
    with held_to(room), ExitStack() as stack:
        if all(quantization_method(load_config(name)) in (None, METHOD) for name in names):
            models = [stack.enter_context(opened(name)) for name in names]
            return evaluate_within(room, models, windows, team.leads, team)
        # The layers of other quantizers cannot be read a block at a time.
        model, baseline, *_ = *(load_to_run(name, room.device) for name in names), None
        return evaluate(model, windows, baseline, team.leads, team)


def measure(
    model: str,
    text: str | None,
    seq_len: int | None = None,
    max_windows: int | None = None,
    baseline: str | None = None,
    device: str | None = None,
    cap: int | None = None,
) -> dict[str, Any] | None:
    """Without `text`, by the papers' protocol: WikiText-2's test split, with the tokenizer's special tokens.

    `cap` is on device memory. Of several processes, the first alone gets the result.
    """
    where, tokenizer = pick_device(device), load_tokenizer(model)
    length = min(window_length(load_config(name), seq_len, 2048) for name in filter(None, (model, baseline)))
    if baseline and load_tokenizer(baseline).get_vocab() != tokenizer.get_vocab():
        raise BlrinferError(f"{baseline} has another tokenizer than {model}, so they cannot be compared")
    source, special = (WIKITEXT, True) if text is None else (text, False)
    windows, whole = read_windows(source, "test", "--text", tokenizer, length, max_windows, special)
    scored = windows[:max_windows]
    with launched(where) as (team, where):
        result = _scored(list(filter(None, (model, baseline))), scored, room_on(where, cap), team)
    if not team.leads:
        return None
    protocol = (
        f"{source_name(source)} as one string, {'with' if special else 'without'} special tokens, "
        f"{len(scored)} of {'' if whole else 'over '}{len(windows)} non-overlapping windows of {length}"
    )
    return {**result, "model": model, "baseline": baseline, "seq_len": length, "protocol": protocol}
