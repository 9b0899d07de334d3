"""Cutting a text into windows of tokens."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blrinfer.data.sources import pieces, without_column
from blrinfer.errors import BlrinferError
from blrinfer.models.layers import context_length

WIKITEXT = "Salesforce/wikitext:wikitext-2-raw-v1"
_CHARACTERS_AT_ONCE = 2**22  # a tokenizer takes some hundred bytes for each


class Text(NamedTuple):
    windows: Tensor  # [windows, length]
    whole: bool  # read to its end


def source_name(source: str) -> str:
    """How a report names a text: a file or a folder without the folders that led to it."""
    path = Path(name := without_column(source)[0])
    return path.resolve().name + source.removeprefix(name) if path.exists() else source


def window_length(config: Any, asked: int | None, default: int) -> int:
    limit = context_length(config)
    if asked is None:
        return min(default, limit or default)
    if asked < 2:
        raise BlrinferError(f"a window needs at least 2 tokens, and --seq-len is {asked}")
    if limit and asked > limit:
        raise BlrinferError(f"--seq-len {asked} is longer than the model's context of {limit} tokens")
    return asked


def _parts(strings: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The text in long parts that end before a line or a word, and for each whether it is the last."""
    held, count = [], 0
    for string in strings:
        held.append(string)
        if (count := count + len(string)) > _CHARACTERS_AT_ONCE:
            text = "".join(held)
            end = next((at for gap in "\n " if (at := text.rfind(gap, len(text) // 2)) > 0), len(text))
            yield text[:end], False
            held, count = [text[end:]], len(text) - end
    yield "".join(held), True


def read_windows(
    source: str, split: str, flag: str, tokenizer: Any, length: int, enough: int | None = None, special: bool = False
) -> Text:
    """The tail is dropped. Reading stops after the part that brings it to `enough` windows.

    `special` adds the tokenizer's special tokens, once.
    """
    found: list[Tensor] = []
    for part, whole in _parts(pieces(source, split, flag, tokenizer)):  # noqa: B007
        tokens = tokenizer(part, add_special_tokens=special and not found, verbose=False)["input_ids"]
        found.append(torch.tensor(tokens, dtype=torch.long))
        if (count := sum(map(len, found))) // length >= (enough or sys.maxsize):
            break
    if count < length:
        raise BlrinferError(
            f"the text has {count} tokens, fewer than one window of {length}; give more text or a smaller --seq-len"
        )
    return Text(torch.cat(found)[: count // length * length].view(-1, length), whole)
